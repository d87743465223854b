"""Replays one block: its two halves, and the norms and the residual stream that join them."""

from collections.abc import Callable

from shardwise.cost.replay.autograd.tape import FP32, Tensor
from shardwise.cost.replay.config import Replay
from shardwise.cost.replay.layers.experts import experts, normed_branches
from shardwise.cost.replay.layers.linear import linear
from shardwise.cost.replay.layers.mixers import MIXERS
from shardwise.cost.replay.layers.mlp import activate, mlp
from shardwise.cost.replay.layers.norms import norm
from shardwise.cost.replay.layers.positions import Positions
from shardwise.cost.replay.layers.tiles import tiled_mlp
from shardwise.spec.shape import Block, Experts, Mlp, NoMixer, Norm


def block(
    run: Replay, x: Tensor, spec: Block, positions: Positions, returned: list[Tensor], *, tiled: bool = False
) -> Tensor:
    """Replay one block. `returned` takes what the family's code hands back beside the output."""
    first = len(run.weights)
    out = _wired(run, x, spec, positions, returned, tiled)
    if spec.norms[0].kind != "layer" and spec.wiring != "post":
        run.weights.append(run.weights.pop(first))  # an optimizer meets these families' matrices first
    return out


def _wired(run: Replay, x: Tensor, spec: Block, positions: Positions, returned: list[Tensor], tiled: bool) -> Tensor:
    norms = iter(spec.norms)
    named: list[Tensor | None] = []  # alive until the block returns

    def mix(hidden: Tensor) -> Tensor:
        out, weights = MIXERS[type(spec.mixer)].forward(run, hidden, spec.mixer, positions)
        named.append(weights)
        if weights and run.quirks.keeps in ("weights", "everything"):
            returned.append(weights)
        return out

    def feed(hidden: Tensor) -> Tensor:
        assert spec.mlp
        if isinstance(spec.mlp, Experts):
            return experts(run, hidden, spec.mlp)
        return (tiled_mlp if tiled else mlp)(run, hidden, spec.mlp)

    def half(residual: Tensor, layer: Callable[[Tensor], Tensor]) -> Tensor:
        narrow = run.cast(residual, run.config.itemsize) if run.quirks.fp32_residual else residual
        normed = norm(run, narrow, next(norms)) if spec.wiring in ("pre", "sandwich") else residual
        del narrow
        if run.quirks.fp32_residual:
            residual = run.cast(residual, FP32)
        out = layer(normed)
        if run.quirks.keeps == "nothing":
            del normed
        if spec.wiring in ("post", "sandwich"):
            out = norm(run, out, next(norms))
        if run.quirks.keeps in ("outputs", "everything"):
            out = _dropped(run, out, spec)
            named.append(out)
            return run.add(residual, out)
        out = _dropped(run, out, spec)
        out = run.add(residual, out)
        return norm(run, out, next(norms)) if spec.wiring == "after-sum" else out

    def branches(residual: Tensor, mixture: Experts) -> Tensor:
        assert mixture.shared
        out = mlp(run, norm(run, residual, next(norms)), mixture.shared)
        out = normed_branches(run, residual, out, mixture, named)
        out = norm(run, out, next(norms))
        return run.add(residual, out)

    if spec.wiring != "parallel":
        if not isinstance(spec.mixer, NoMixer):
            x = half(x, mix)
        if isinstance(spec.mlp, Experts) and spec.mlp.norms:
            named.append(x)
            x = branches(x, spec.mlp)
        elif spec.mlp:
            x = half(x, feed)
        if spec.per_layer and positions.per_layer:
            x = run.add(x, _per_layer(run, x, spec.per_layer, positions.per_layer, next(norms)))
        return _scaled_in_place(run, x) if spec.output_scaled else x
    first = norm(run, x, next(norms))
    mixed = _dropped(run, mix(first), spec)
    if run.quirks.keeps == "everything" or len(spec.norms) == 1:
        named.append(first)
    second = first if len(spec.norms) == 1 else norm(run, x, next(norms))
    del first
    return run.add(run.add(_dropped(run, feed(second), spec), mixed), x)


def _per_layer(run: Replay, x: Tensor, spec: Mlp, inputs: Tensor, after: Norm) -> Tensor:
    """Replay the part that a block's own input gates. That is a slice of `inputs`, which holds those of all blocks."""
    whole = run.outside(inputs.count, inputs.itemsize, tracked=inputs.node is not None)
    inner = activate(run, linear(run, x, spec.inputs[0]), spec)
    inner = run.mul(inner, run.slice(whole, inner.count))
    return norm(run, linear(run, inner, spec.output), after)


def _scaled_in_place(run: Replay, x: Tensor) -> Tensor:
    run.launch(2 * x.size_bytes, in_place=True)
    return run.record(x.view(count=x.count), (x,), lambda gradient: (run.map(gradient),))


def _dropped(run: Replay, x: Tensor, spec: Block) -> Tensor:
    x = run.dropout(x, run.rate(spec.residual_dropout), fused=run.config.layers.fused_elementwise)
    return run.scale(x) if spec.residual_scaled and not run.config.layers.fused_elementwise else x
