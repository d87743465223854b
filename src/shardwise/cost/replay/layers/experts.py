"""Replays routed experts as transformers runs them, with grouped matmuls. Shapes do not depend on the routing."""

from shardwise.cost.replay.autograd.tape import FP32, InputGradients, Tensor
from shardwise.cost.replay.config import Replay
from shardwise.cost.replay.layers.dispatch import among_all, held_here, on_their_ranks, own_slice, returned, sent
from shardwise.cost.replay.layers.grouped import dispatched, expert_matrices, grouped_product, merged_with_adapter
from shardwise.cost.replay.layers.linear import affine, copy_to_tp_region, linear, reduce_from_tp_region
from shardwise.cost.replay.layers.mlp import activate, gate, local_mlp, mlp
from shardwise.cost.replay.layers.norms import norm
from shardwise.spec.shape import Experts, Linear

_SUM_CHUNK_BYTES = 2**28  # `_weighted_sum` in transformers' integrations/moe.py
_SORTING_KERNELS = 8  # sort, divide, cast, histogram, running sum and the inverse order


def experts(run: Replay, x: Tensor, spec: Experts) -> Tensor:
    """Replay a mixture. Its shared expert lies in the same tensor-parallel region, except in Megatron-LM."""
    if run.config.ep > 1 and run.config.layers.own_experts:
        return _on_own_positions(run, x, spec)
    is_apart = run.config.layers.fused_tensor_parallel and spec.shared
    whole = copy_to_tp_region(run, x)
    if run.quirks.dense_experts and not run.config.layers.own_experts:
        return reduce_from_tp_region(run, _all_experts(run, whole, spec))
    shared = local_mlp(run, whole, spec.shared) if spec.shared and spec.shared_gate and not is_apart else None
    shares, chosen = _route(run, whole, spec)
    out = _mix_whole(run, linear(run, whole, spec.latent[0]) if spec.latent else whole, shares, spec)
    if spec.latent:
        out = linear(run, out, spec.latent[1])
    if is_apart:
        out = reduce_from_tp_region(run, out)
    if spec.shared:
        shared = shared or (mlp(run, x, spec.shared) if is_apart else local_mlp(run, whole, spec.shared))
        if spec.shared_gate:
            shared = run.mul(
                run.unary(linear(run, x if is_apart else whole, spec.shared_gate), saves_output=True), shared
            )
        out = run.add(out, shared)
    del chosen
    return out if is_apart else reduce_from_tp_region(run, out)


def _on_own_positions(run: Replay, x: Tensor, spec: Experts) -> Tensor:
    """Replay expert parallelism where tensor-parallel peers route different positions, and so gather none."""
    is_divided = run.config.sequence_parallel
    own = x if is_divided else own_slice(run, x)
    shares, chosen = _route(run, own, spec)
    out = _mix(run, linear(run, own, spec.latent[0]) if spec.latent else own, shares, spec)
    out = linear(run, out, spec.latent[1]) if spec.latent else out
    out = out if is_divided else reduce_from_tp_region(run, among_all(run, out, x.count))
    if spec.shared:
        shared = mlp(run, x, spec.shared)
        if spec.shared_gate:
            shared = run.mul(run.unary(linear(run, x, spec.shared_gate), saves_output=True), shared)
        out = run.add(out, shared)
    del chosen
    return out


def normed_branches(run: Replay, residual: Tensor, dense: Tensor, spec: Experts, named: list[Tensor | None]) -> Tensor:
    """Replay Gemma 4's routed experts, which read the residual stream, and add them to the `dense` MLP's output."""
    after_dense, in_router, before, after = spec.norms
    named.append(first := norm(run, dense, after_dense))
    routed = norm(run, residual, in_router.replace(learned=False))
    routed = run.scale(run.mul(routed, run.parameter(in_router.width)))
    shares, chosen = _route(run, routed, spec)
    del routed
    shares = run.mul(shares, run.gather(run.parameter(spec.count), shares.count))
    second = _mix_whole(run, copy_to_tp_region(run, norm(run, residual, before)), shares, spec)
    second = norm(run, reduce_from_tp_region(run, second), after)
    named += (second, *chosen)
    return run.add(first, second)


def _all_experts(run: Replay, x: Tensor, spec: Experts) -> Tensor:
    """Replay Llama 4's mixture, which hands every expert a copy of every token, scaled by its share or by zero."""
    assert spec.shared
    logits = linear(run, x, spec.router)
    shares = run.cast(run.unary(run.cast(run.copy(logits), FP32), saves_output=True), logits.itemsize)
    copies = run.mul(run.copy(run.expand(x, x.count * spec.count)), run.copy(shares))

    def product(rows: Tensor, matrix: Linear) -> Tensor:
        (inputs, outputs), (weight, _) = run.sides(matrix), expert_matrices(run, matrix)
        dims = (spec.count, x.count // spec.router.inputs, outputs, inputs)
        return run.product(run.autocast_down(rows), run.autocast_weight(weight), dims)

    both = product(copies, spec.mlp.inputs[0])
    routed = product(gate(run, both, spec.mlp), spec.mlp.output)
    del both
    out, summed = local_mlp(run, x, spec.shared), run.reduce(routed, x.count)
    run.launch(3 * out.size_bytes, in_place=True)
    full = routed.count

    def backward(gradient: Tensor) -> InputGradients:
        return gradient, run.map(Tensor(None, full, gradient.itemsize))

    del summed
    return run.record(out.view(count=out.count), (out, routed), backward)


def _route(run: Replay, x: Tensor, spec: Experts) -> tuple[Tensor, list[Tensor]]:
    """Replay the router. Return each token's routing weight for each of its experts, and what else it returns."""
    fp32, hidden = spec.routing.endswith("-fp32"), spec.router.inputs
    picks = x.count // hidden * spec.active
    if spec.router.module:
        logits = linear(run, x, spec.router)
    else:
        weight = run.parameter(spec.count, hidden, itemsize=FP32 if fp32 else 0)
        bias = run.parameter(spec.count) if spec.router.bias else None
        weight = merged_with_adapter(run, weight, spec.router)
        logits = affine(run, run.cast(x, FP32) if fp32 else x, weight, bias, hidden)
    scores = logits if spec.routing == "top-softmax" else run.softmax(logits, fp32=spec.routing != "sigmoid-fp32")
    chosen = run.indices(picks)
    shares = run.unary(run.gather(scores, picks, chosen), saves_output=True)
    return run.cast(shares, logits.itemsize) if spec.routing == "softmax-cast" else shares, [logits, chosen]


def _mix_whole(run: Replay, x: Tensor, shares: Tensor, spec: Experts) -> Tensor:
    """Mix within a tensor-parallel region, where every peer has all positions."""
    if run.config.ep == 1:
        return _mix(run, x, shares, spec)
    own, shares = own_slice(run, x), own_slice(run, shares)
    if run.config.layers.own_experts:
        return among_all(run, _mix(run, own, shares, spec), x.count)
    single = spec.replace(active=1)
    out = on_their_ranks(run, own, shares, spec.active, lambda rows, weights: _mix(run, rows, weights, single))
    return among_all(run, out, x.count)


def _mix(run: Replay, x: Tensor, shares: Tensor, spec: Experts) -> Tensor:
    up, down = held_here(run, spec.mlp.inputs[0]), held_here(run, spec.mlp.output)
    picks = shares.count
    run.launch(0, _SORTING_KERNELS)
    sorted_ids, order = run.indices(picks), run.indices(picks)
    selected = run.gather(x, x.count * spec.active, run.indices(picks))
    selected, copies = dispatched(run, sent(run, selected, spec.active), spec)
    up_weight, bias = expert_matrices(run, up)
    bias = bias and run.gather(bias, picks * run.sides(up)[1], sorted_ids)
    rows = grouped_product(run, selected, up_weight, bias, up)
    rows = (gate if spec.mlp.gated else activate)(run, rows, spec.mlp)
    down_weight, bias = expert_matrices(run, down)
    bias = bias and run.gather(bias, picks * down.outputs, sorted_ids)
    rows = grouped_product(run, rows, down_weight, bias, down)
    del copies
    rows = returned(run, rows, spec.active)
    if run.config.layers.own_grouped_matmul:  # the shares were applied with the activation, so no output is kept
        full, picked = rows.count, shares.count
        run.launch(rows.size_bytes)
        return run.record(
            run.new(x.count, x.itemsize), (rows, shares), lambda g: (run.map(g.view(count=full)), run.new(picked, FP32))
        )
    if run.config.layers.own_experts:  # back in order, and then a product with the shares in fp32
        wide = run.cast(run.gather(rows, rows.count, order), FP32)
        return run.cast(
            run.product(run.cast(shares, FP32), wide, (picks // spec.active, 1, down.outputs, spec.active)), x.itemsize
        )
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
