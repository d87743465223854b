"""Replays the way from token ids to the first block."""

from shardwise.cost.replay.autograd.tape import Node, Tensor
from shardwise.cost.replay.config import Replay, share
from shardwise.cost.replay.layers.linear import affine, factors, linear, reduce_from_tp_region
from shardwise.cost.replay.layers.norms import norm
from shardwise.spec.lora_targets import projection
from shardwise.spec.shape import PerLayerInputs, Shape


def token_table(run: Replay, shape: Shape, extra_rows: int = 0) -> Tensor:
    return run.parameter(share(shape.vocab + extra_rows, run.config.tp), shape.embedding_dim or shape.hidden)


def embed(run: Replay, shape: Shape, table: Tensor, *, recomputing: bool) -> tuple[Tensor, list[Tensor]]:
    """Return the first block's input, and what the model's code keeps in variables until its blocks are done."""
    config = run.config
    x = reduce_from_tp_region(run, run.gather(table, config.rows * (shape.embedding_dim or shape.hidden)))
    x = run.scale(x) if shape.embedding_scaled else x
    if run.targets(shape.modules.before[0]):
        sides = share(shape.vocab, config.tp), shape.embedding_dim or shape.hidden
        x = _adapted(run, x, *sides, scaled=shape.embedding_scaled)
    if recomputing and x.node is None:  # transformers makes a frozen embedding's output a leaf, and it gets a gradient
        x.node = Node(x.count, x.itemsize, lambda _: (), ())
        # Where each rank cuts its positions from the whole, the leaf is that whole.
        is_part = config.sequence_parallel and not config.layers.fused_tensor_parallel
        x.node.saved = [run.new(x.count * config.tp, x.itemsize).storage if is_part else x.storage]
        run.nodes.append(x.node)
    x = run.scale(x) if shape.inputs_scaled else x
    if shape.embedding_dim:
        x = linear(run, x, projection(shape, "project_in", config.lora))
    named = [x]
    if shape.position_rows:
        rows = config.residual_rows // (1 if run.quirks.positions_per_row or config.cached else config.batch)
        named.append(run.gather(run.parameter(shape.position_rows, shape.hidden), rows * shape.hidden))
        if run.targets(shape.modules.positions):
            named[-1] = _adapted(run, named[-1], shape.position_rows, shape.hidden)
        x = run.add(x, named[-1])
    if shape.embedding_norm:
        x = norm(run, x, shape.embedding_norm)
    return run.dropout(x, run.rate(shape.embedding_dropout), fused=config.layers.fused_elementwise), named


def per_layer_inputs(run: Replay, x: Tensor, spec: PerLayerInputs, named: list[Tensor]) -> Tensor:
    """Return the inputs of all blocks, side by side."""
    width = spec.projection.outputs
    found = run.scale(run.gather(run.parameter(spec.vocab, width), run.config.rows * width))
    if run.quirks.keeps_lookup:
        named.append(found)
    projected = norm(run, run.scale(linear(run, x, spec.projection)), spec.norm)
    return run.scale(run.add(projected, found))


def _adapted(run: Replay, found: Tensor, entries: int, width: int, *, scaled: bool = False) -> Tensor:
    """Replay an embedding's adapter, which looks the ids up in its first matrix and multiplies by its second."""
    assert run.config.lora
    rank = run.config.lora.rank
    down, up = factors(run, entries, width)
    added = run.scale(affine(run, run.gather(down, found.count // width * rank), up, None, rank))
    if scaled:
        added = run.scale(added)
    return run.cast(run.add(found, added), found.itemsize)
