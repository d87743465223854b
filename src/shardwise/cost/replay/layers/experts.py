"""Replays routed experts as transformers runs them, with grouped matmuls. Shapes do not depend on the routing."""

from shardwise.cost.replay.autograd.tape import FP32, InputGradients, Tensor
from shardwise.cost.replay.config import Replay
from shardwise.cost.replay.layers.grouped import expert_matrices, grouped_product, merged_with_adapter
from shardwise.cost.replay.layers.linear import affine, copy_to_tp_region, reduce_from_tp_region
from shardwise.cost.replay.layers.mlp import gate, mlp
from shardwise.spec.shape import Experts

_SUM_CHUNK_BYTES = 2**28  # `_weighted_sum` in transformers' integrations/moe.py
_SORTING_KERNELS = 8  # sort, divide, cast, histogram, running sum and the inverse order


def experts(run: Replay, x: Tensor, spec: Experts) -> Tensor:
    whole = copy_to_tp_region(run, x)
    shares, chosen = _route(run, whole, spec)
    out = reduce_from_tp_region(run, _mix(run, whole, shares, spec))
    if spec.shared:
        out = run.add(out, mlp(run, x, spec.shared))
    del chosen
    return out


def _route(run: Replay, x: Tensor, spec: Experts) -> tuple[Tensor, list[Tensor]]:
    """Replay the router. Return each token's routing weight for each of its experts, and what else it returns."""
    fp32, hidden = spec.routing.endswith("-fp32"), spec.router.inputs
    picks = x.count // hidden * spec.active
    weight = run.parameter(spec.count, hidden, itemsize=FP32 if fp32 else 0)
    bias = run.parameter(spec.count) if spec.router.bias else None
    weight = merged_with_adapter(run, weight, spec.router)
    logits = affine(run, run.cast(x, FP32) if fp32 else x, weight, bias, hidden)
    scores = logits if spec.routing == "top-softmax" else run.softmax(logits, fp32=spec.routing != "sigmoid-fp32")
    chosen = run.indices(picks)
    shares = run.unary(run.gather(scores, picks, chosen), saves_output=True)
    return shares, [logits, chosen]


def _mix(run: Replay, x: Tensor, shares: Tensor, spec: Experts) -> Tensor:
    up, down = spec.mlp.inputs[0], spec.mlp.output
    picks = shares.count
    run.launch(0, _SORTING_KERNELS)
    sorted_ids, order = run.indices(picks), run.indices(picks)
    selected = run.gather(x, x.count * spec.active, run.indices(picks))
    up_weight, bias = expert_matrices(run, up)
    bias = bias and run.gather(bias, picks * run.sides(up)[1], sorted_ids)
    rows = grouped_product(run, selected, up_weight, bias, up)
    rows = gate(run, rows, spec.mlp)
    down_weight, bias = expert_matrices(run, down)
    bias = bias and run.gather(bias, picks * down.outputs, sorted_ids)
    rows = grouped_product(run, rows, down_weight, bias, down)
    rows = run.record(run.map(rows), (rows,), lambda gradient: (run.map(gradient),), (order, rows))
    return run.cast(_weighted_sum(run, rows, shares, x.count), x.itemsize)


def _weighted_sum(run: Replay, rows: Tensor, shares: Tensor, count: int) -> Tensor:
    if not run.tracks(rows, shares) or rows.count * max(rows.itemsize, shares.itemsize) <= _SUM_CHUNK_BYTES:
        return run.cast(run.reduce(run.mul(rows, shares), count), rows.itemsize)
    full, picks, itemsize = rows.count, shares.count, rows.itemsize

    def backward(gradient: Tensor) -> InputGradients:
        pieces = run.map(Tensor(None, full, itemsize), gradient)
        run.scratch(2 * _SUM_CHUNK_BYTES)
        return run.map(pieces, pieces), run.new(picks, FP32)

    run.scratch(_SUM_CHUNK_BYTES + count * itemsize)
    run.launch(3 * rows.size_bytes, 2)
    return run.record(run.new(count, itemsize), (rows, shares), backward, (rows, shares))
