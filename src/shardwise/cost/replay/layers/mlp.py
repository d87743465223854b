"""Replays feed-forward layers and their activation functions."""

from shardwise.cost.replay.autograd.tape import InputGradients, Tensor
from shardwise.cost.replay.config import Replay
from shardwise.cost.replay.layers.linear import copy_to_tp_region, joined, linear, reduce_from_tp_region
from shardwise.spec.shape import Mlp

# BLOOM writes its GELU and the derivative long-hand in one autograd function: (kernels, most tensors alive at once).
_BLOOM_FORWARD, _BLOOM_BACKWARD = (9, 4), (18, 5)


def mlp(run: Replay, x: Tensor, spec: Mlp) -> Tensor:
    return reduce_from_tp_region(run, local_mlp(run, copy_to_tp_region(run, x), spec))


def local_mlp(run: Replay, x: Tensor, spec: Mlp) -> Tensor:
    """Replay this rank's part of an MLP, with no collectives."""
    if run.config.is_lean and spec.gated and spec.activation in ("silu", "gelu"):
        halves = [linear(run, x, matrix) for matrix in spec.inputs]
        first, up = halves if len(halves) == 2 else run.split(halves[0], (halves[0].count // 2,) * 2)
        return linear(run, first, spec.output, up=up)
    is_separate = len(spec.inputs) == 2 and not run.config.layers.packed_projections
    if is_separate and run.config.layers.fused_elementwise:
        inner = _fused_gate(run, *(linear(run, x, matrix) for matrix in spec.inputs))
    elif is_separate:
        inner = run.mul(activate(run, linear(run, x, spec.inputs[0]), spec), linear(run, x, spec.inputs[1]))
    elif not spec.gated:
        inner = activate(run, linear(run, x, spec.inputs[0]), spec)
    else:
        both = linear(run, x, joined(spec.inputs))
        inner = gate(run, both, spec)
    return linear(run, inner, spec.output)


def _fused_gate(run: Replay, first: Tensor, up: Tensor) -> Tensor:
    """Replay a gated activation in one kernel. Liger's backward writes over what it saved, which is not counted on."""
    return run.record(run.map(first, up), (first, up), lambda g: (run.map(g, g), run.map(g)), (first, up))


def gate(run: Replay, both: Tensor, spec: Mlp) -> Tensor:
    """Replay a gated activation, from one tensor that holds the outputs of both the gate and the up projection."""
    full, half = both.count, both.count // 2
    if run.config.layers.fused_elementwise:
        out = run.map(both.view(count=half), both.view(count=half))
        return run.record(out, (both,), lambda g: (run.map(Tensor(None, full, g.itemsize), g),), (both,))
    if spec.activation != "clamped-swiglu":
        first, second = run.split(both, (half, half))
        return run.mul(second, activate(run, first, spec))
    first, second = run.slice(both, half), run.slice(both, half)
    first, second = run.unary(first), run.unary(second)
    glu = run.mul(first, run.unary(run.scale(first), saves_output=True))
    return run.mul(run.shift(second), glu)


def activate(run: Replay, x: Tensor, spec: Mlp) -> Tensor:
    if run.config.layers.fused_elementwise or spec.activation in ("silu", "gelu"):
        return run.unary(x)
    if spec.activation == "relu":
        return run.unary(x, saves_output=True)
    if spec.activation == "relu2":
        return run.power(run.unary(x, saves_output=True))
    if spec.activation == "gelu-bloom":
        out = _long_hand(run, x, *_BLOOM_FORWARD)
        return run.record(out, (x,), lambda gradient: _bloom_backward(run, gradient), (x,))
    half = run.scale(x)
    if spec.activation == "gelu_new":
        inner = run.scale(run.add(x, run.scale(run.power(x))))
    else:
        inner = run.mul(run.scale(x), run.shift(run.mul(run.scale(x), x)))
    inner = run.unary(inner, saves_output=True)
    inner = run.shift(inner)
    return run.mul(half, inner)


def _bloom_backward(run: Replay, gradient: Tensor) -> InputGradients:
    return (_long_hand(run, gradient, *_BLOOM_BACKWARD),)


def _long_hand(run: Replay, like: Tensor, kernels: int, alive: int) -> Tensor:
    run.scratch(alive * like.size_bytes)
    run.launch(2 * like.size_bytes * (kernels - 1), kernels - 1)
    return run.map(like)
