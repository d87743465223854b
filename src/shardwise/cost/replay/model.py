"""Replays a whole model, with each kind of block replayed once."""

from collections.abc import Sequence
from typing import NamedTuple

from shardwise.cost.replay.autograd.allocator import TEMPORARIES, Interval
from shardwise.cost.replay.autograd.tape import FP32, Tensor
from shardwise.cost.replay.config import PassConfig, Replay
from shardwise.cost.replay.layers.blocks import block
from shardwise.cost.replay.layers.embedding import embed, per_layer_inputs, token_table
from shardwise.cost.replay.layers.head import finish, head
from shardwise.cost.replay.layers.linear import is_adapted
from shardwise.cost.replay.layers.positions import Positions, make_positions
from shardwise.cost.replay.layers.untrained import hold
from shardwise.cost.segments import Segment, Weight
from shardwise.cost.spans import Span
from shardwise.spec.engine import can_tile
from shardwise.spec.lora_targets import narrowed
from shardwise.spec.shape import Attention, Block, Experts, Mixer, Shape


class BlockKind(NamedTuple):
    block: Block
    recomputed: bool = False
    follows_adapter: bool = True  # only tells kinds apart: blocks before the first adapter need no backward pass


class _ForwardSegment(NamedTuple):
    """This record holds what is known of a segment after its forward pass."""

    forward: Interval
    weights: tuple[Weight, ...]
    first_node: int
    output_bytes: int
    keeps_input: bool
    offloaded_bytes: int


def replay(shape: Shape, kinds: Sequence[BlockKind], config: PassConfig) -> list[Segment]:
    """Replay a pass, and return the segments of the embedding, the masks and tables, each of `kinds` and the head."""
    run = Replay(config)
    pieces, outputs = _forward(run, shape, kinds)
    run.allocator.begin_release()
    loss = outputs.pop()
    outputs.clear()
    run.cached_casts = None
    released = run.allocator.end_release()
    run.allocator.part = TEMPORARIES
    if loss.node:
        loss.node.gradient = Tensor(None, 1, FP32)
    segments = []
    for index, piece in reversed(list(enumerate(pieces))):
        run.backward_to(piece.first_node)
        backward = run.allocator.cut()
        segments.append(
            Segment(
                weights=piece.weights,
                forward=piece.forward.span,
                forward_kernels=piece.forward.kernels,
                released=released.get(index, Span()),
                backward=backward.span,
                accumulating=backward.accumulating,
                backward_kernels=backward.kernels,
                output_bytes=piece.output_bytes,
                keeps_input=piece.keeps_input,
                offloaded_bytes=piece.offloaded_bytes,
                largest_bytes=run.allocator.largest_bytes,
            )
        )
    return segments[::-1]


def _forward(run: Replay, shape: Shape, kinds: Sequence[BlockKind]) -> tuple[list[_ForwardSegment], list[Tensor]]:
    """Replay the forward pass. Return its segments, and the tensors that outlive it, of which the loss is last."""
    pieces: list[_ForwardSegment] = []
    first_node = 0

    def cut(output_bytes: int = 0, keeps_input: bool = False, offloaded_bytes: int = 0) -> None:
        nonlocal first_node
        handed = output_bytes, keeps_input, offloaded_bytes
        pieces.append(_ForwardSegment(run.allocator.cut(), tuple(run.weights), first_node, *handed))
        run.weights.clear()
        first_node = len(run.nodes)

    table, recomputing = token_table(run, shape, shape.extra_rows), any(kind.recomputed for kind in kinds)
    x, named = embed(run, shape, table, recomputing=recomputing)
    targeted = narrowed(shape, run.config.lora.targets) if run.config.lora else shape
    per_layer = per_layer_inputs(run, x, targeted.per_layer, named) if targeted.per_layer else None
    hold(run, shape.other_parameters, targeted.other_linears)
    cut(x.size_bytes)

    attentions = [kind.block.mixer for kind in kinds if isinstance(kind.block.mixer, Attention)]
    positions = make_positions(run, shape, attentions, x.itemsize)
    if per_layer:
        positions = {window: made._replace(per_layer=per_layer) for window, made in positions.items()}
    run.nodes.append(run.shared)
    cut()

    returned: list[Tensor] = []
    whole_pass = run.config
    for kind, following in zip(kinds, (*kinds[1:], None), strict=True):
        offloaded_bytes = x.size_bytes if kind.recomputed and run.config.offloads_inputs else 0
        x, returned, keeps_input = _step(run, x, kind, _positions_of(run, whole_pass, kind.block.mixer, positions))
        if following and _skips_prompt(run.config, following.block.mixer):
            run.config = whole_pass._replace(tokens=1, past=whole_pass.past + whole_pass.tokens - 1)
            x = run.new(x.count // whole_pass.tokens, x.itemsize)
        cut(x.size_bytes, keeps_input, offloaded_bytes)
    context = [tensor for made in positions.values() for tensor in made.tensors()]
    saved = [tensor for tensor in context if tensor.storage and tensor.storage.saved]
    # What all blocks read is saved by them, and has one gradient, which the last of them makes.
    read = [*filter(None, [per_layer]), *(run.lent or ())]
    saved += [tensor for tensor in read if run.recording and (tensor.node or recomputing)]
    run.shared.saved = [tensor.storage for tensor in saved]
    _start_gradients(
        run, read if any(attention.kv == "borrowed" for attention in attentions) else read[: bool(per_layer)]
    )
    context += read
    run.lent = run.picks = None
    del read, saved, per_layer

    last = x.storage
    x = finish(run, shape, x)
    keeps_input = bool(last and last.saved)
    # A pipeline's stages each drop their own, so there these go when the pass ends.
    outputs = [*named, *context] if run.config.pipelined else []
    del last, named, positions, context, returned
    if run.config.pipelined or not shape.tied:
        table = token_table(run, shape)
    else:
        run.weights.append(pieces[0].weights[0])
    if shape.tied:
        run.weights[-1] = run.weights[-1]._replace(tied=True)
    outputs += head(run, shape, x, table)
    del x
    cut(0, keeps_input)
    return pieces, outputs


def _start_gradients(run: Replay, tensors: Sequence[Tensor]) -> None:
    nodes = [tensor.node for tensor in tensors if tensor.node]

    def start() -> None:
        for node in nodes:
            node.gradient = run.new(node.count, node.itemsize)

    if nodes:
        run.on_backward(start)


def _skips_prompt(config: PassConfig, mixer: Mixer) -> bool:
    """Say whether prefill runs only its last token from this block on, as it may once no block adds to the cache."""
    is_prefill = config.cached and config.tokens > 1 and config.attention != "flash"
    return is_prefill and isinstance(mixer, Attention) and mixer.kv == "borrowed"


def _positions_of(
    run: Replay, whole_pass: PassConfig, mixer: Mixer, positions: dict[int | None, Positions]
) -> Positions:
    if not isinstance(mixer, Attention):
        return Positions()
    if run.config is whole_pass:
        return positions[mixer.window]
    made = Positions(
        *(tensor and tensor.view(count=tensor.count // whole_pass.tokens) for tensor in positions[mixer.window])
    )
    return made._replace(mask=made.mask and made.mask.view(count=run.config.batch * run.config.visible(mixer.window)))


def _step(run: Replay, x: Tensor, kind: BlockKind, positions: Positions) -> tuple[Tensor, list[Tensor], bool]:
    """Replay one block, and return its output, what else it returns, and whether it saved its input."""
    returned: list[Tensor] = []
    if kind.block.other_parameters:
        hold(run, kind.block.other_parameters, kind.block.other_linears)
        return x, [], False
    if kind.recomputed:
        # Sizes only: the checkpoint's own hold on the real ones must be the only one.
        sizes = Positions(*(tensor and Tensor(None, tensor.count, tensor.itemsize) for tensor in positions))
        if positions.per_layer and sizes.per_layer:
            sizes.per_layer.node = positions.per_layer.node
        tiled = run.config.is_lean and run.config.lora is not None and run.config.tp == 1 and can_tile(kind.block)
        out = run.checkpoint(
            lambda again: block(run, again, kind.block, sizes, [] if run.recording else returned, tiled=tiled),
            (x,),
            [*positions.tensors(), *filter(None, [run.picks])],
            _early_bytes(run.config, kind.block, x),
            offload=run.config.offloads_inputs,
            selective=run.config.selective,
        )
    else:
        out = block(run, x, kind.block, positions, returned)
    beside = [] if run.config.pipelined else list(returned)
    returned.clear()
    return out, beside, bool(x.storage and x.storage.saved)


def _early_bytes(config: PassConfig, spec: Block, x: Tensor) -> int:
    """Return the bytes of gradients that a checkpointed block makes before its recomputation starts.

    An adapter on the block's last matrix splits and scales the gradient before it needs anything saved.
    """
    if (
        config.is_lean
        or isinstance(spec.mlp, Experts)
        or spec.wiring not in ("pre", "parallel")
        or spec.residual_dropout
    ):
        return 0
    if not is_adapted(spec.mlp.output if spec.mlp else spec.mixer.linears()[-1], config.lora):
        return 0
    if config.autocast:
        return x.count * 2 * config.compute_itemsize
    return x.count * (
        config.adapter_itemsize
        + (config.itemsize if spec.residual_scaled else 0)
        + (config.itemsize if config.itemsize != config.adapter_itemsize else 0)
    )
