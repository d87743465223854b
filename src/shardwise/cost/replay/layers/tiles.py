"""Replays an MLP that runs in tiles along the sequence. One tile stands for all."""

from shardwise.cost.replay.autograd.allocator import ACTIVATIONS, TEMPORARIES
from shardwise.cost.replay.autograd.loops import repeat_kernels
from shardwise.cost.replay.autograd.tape import InputGradients, Tensor
from shardwise.cost.replay.config import Replay, share
from shardwise.cost.replay.layers.mlp import mlp
from shardwise.spec.engine import mlp_tiles
from shardwise.spec.shape import Mlp


def tiled_mlp(run: Replay, x: Tensor, spec: Mlp) -> Tensor:
    width, whole, itemsize = spec.output.outputs, x.count, x.itemsize
    tiles = mlp_tiles(whole // width, "gpu" if run.cuda else "cpu")
    if tiles == 1:
        return mlp(run, x, spec)
    tile = share(whole // width, tiles) * width
    rows = run.record(x.view(count=whole), (x,), lambda gradient: (gradient.view(),), (x,))
    first_kernel, first_weight = len(run.allocator.kernels), len(run.weights)
    with run.no_grad():
        pieces = [run.new(whole - tile, run.config.compute_itemsize), mlp(run, x.view(count=tile), spec)]
        repeat_kernels(run, first_kernel, tiles)
        out = run.map(Tensor(None, whole, pieces[1].itemsize))
    trained_bytes = sum(weight.stored_bytes for weight in run.weights[first_weight:] if weight.trainable)

    def backward(gradient: Tensor) -> InputGradients:
        found, sums = run.new(whole, itemsize), run.scratch(trained_bytes)
        first_kernel, first_node = len(run.allocator.kernels), len(run.nodes)
        run.allocator.part = ACTIVATIONS
        again = mlp(run, run.outside(tile, itemsize), spec)
        run.allocator.part = TEMPORARIES
        assert again.node
        again.node.gradient = gradient.view(count=tile)
        run.backward_to(first_node)
        repeat_kernels(run, first_kernel, tiles)
        del sums
        return (found,)

    return run.record(out, (rows,), backward)
