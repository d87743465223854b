"""Replays the way from the last block to the logits and the loss."""

from shardwise.cost.replay.autograd.allocator import ACTIVATIONS, LOGITS, TEMPORARIES
from shardwise.cost.replay.autograd.tape import FP32, InputGradients, Tensor
from shardwise.cost.replay.config import Replay, share
from shardwise.cost.replay.layers.linear import adapter_output, affine, copy_to_tp_region, factors, linear
from shardwise.cost.replay.layers.norms import norm
from shardwise.cost.replay.layers.tiled_loss import tiled_loss
from shardwise.spec.engine import LOSS_CHUNK_ROWS
from shardwise.spec.lora_targets import projection
from shardwise.spec.shape import Shape


def finish(run: Replay, shape: Shape, x: Tensor) -> Tensor:
    if shape.final_norm:
        x = norm(run, x, shape.final_norm)
    if run.quirks.fp32_residual:
        x = run.cast(x, run.config.itemsize)
    if shape.embedding_dim:
        x = linear(run, x, projection(shape, "project_out", run.config.lora))
    return x


def head(run: Replay, shape: Shape, x: Tensor, table: Tensor) -> list[Tensor]:
    """Replay the head, and return the logits and then, in training, the loss. The chunked loss has no logits."""
    config, hidden = run.config, shape.embedding_dim or shape.hidden
    bias = run.parameter(share(shape.vocab, config.tp)) if shape.head_bias else None
    x = (
        copy_to_tp_region(run, x.view(count=config.batch * hidden) if config.cached else x)
        if config.training or config.cached
        else x
    )
    vocab, adapted = table.count // hidden, run.targets(shape.modules.after[-1])
    if config.chunked_loss:
        if adapted:  # such a loss takes one matrix, so the adapter is merged into a copy of the head
            down, up = (run.cast(factor, table.itemsize) for factor in factors(run, hidden, vocab))
            table = run.product(up, down, (1, vocab, hidden, down.count // hidden))
        if config.tiled_loss:
            return [tiled_loss(run, shape, x, table, bias)]
        operands = run.autocast_down(x), run.autocast_weight(table, cached=False)
        return [_chunked_loss(run, shape, operands[0], (operands[1], bias and run.autocast_down(bias)))]
    table = run.autocast_weight(table)
    autocast_down = run.autocast_down(x)
    run.allocator.part = LOGITS
    logits = affine(run, autocast_down, table, bias, hidden)
    del autocast_down, table
    if adapted:
        itemsize = logits.itemsize
        logits = run.add(logits, adapter_output(run, run.cast(x, config.adapter_itemsize), hidden, vocab))
        logits = run.cast(logits, itemsize)
    if shape.logits != "plain":
        logits = run.scale(logits)
    if shape.logits == "capped":
        logits = run.unary(logits, saves_output=True)
        logits = run.scale(logits)
    if run.quirks.fp32_logits and not config.layers.in_place_loss:
        logits = run.cast(logits, FP32)
    made = [logits]
    if config.training:
        made.append(_loss(run, logits))
    run.allocator.part = ACTIVATIONS
    return made


def _loss(run: Replay, logits: Tensor) -> Tensor:
    config, layers = run.config, run.config.layers
    if layers.in_place_loss or (config.tp > 1 and layers.shards_loss_in_place):
        return _in_place_loss(run, logits)
    return (_compiled_loss if config.compiled and layers.compiles_loss and config.tp == 1 else _plain_loss)(run, logits)


def _compiled_loss(run: Replay, logits: Tensor) -> Tensor:
    """Replay a cross-entropy in two kernels, which widen the logits as they read them."""
    count, itemsize = logits.count, logits.itemsize
    run.launch(2 * logits.size_bytes)

    def backward(_: Tensor) -> InputGradients:
        run.launch(2 * count * itemsize)
        return (run.new(count, itemsize, part=LOGITS),)

    return run.record(run.new(1, FP32), (logits,), backward, (logits,))


def _plain_loss(run: Replay, logits: Tensor) -> Tensor:
    """Replay transformers' own cross-entropy, whose backward pass holds three fp32 copies of the logits at once."""
    count, itemsize, rows = logits.count, logits.itemsize, run.config.rows
    wide = run.map(logits, itemsize=FP32) if itemsize < FP32 else logits
    labels = run.indices(rows)
    log_probabilities = run.map(wide)

    def of_picking(_: Tensor) -> InputGradients:
        run.launch(count * FP32, 2)
        if run.config.tp > 1:  # DTensor's `loss_parallel` writes the gradient out long-hand, with three more alive
            run.launch(7 * count * FP32, 3)
            run.new(3 * count, FP32, part=LOGITS)
        return (run.new(count, FP32, part=LOGITS),)

    def of_softmax(gradient: Tensor) -> InputGradients:
        run.launch(3 * gradient.size_bytes)
        return (run.new(count, FP32, part=LOGITS),)

    def of_cast(_: Tensor) -> InputGradients:
        run.launch(count * (FP32 + itemsize))
        return (run.new(count, itemsize, part=LOGITS),)

    if itemsize < FP32:
        run.record(wide, (logits,), of_cast)
    run.record(log_probabilities, (wide,), of_softmax, (log_probabilities,))
    return run.record(run.new(1, FP32), (log_probabilities,), of_picking, (labels,))


def _in_place_loss(run: Replay, logits: Tensor) -> Tensor:
    """Replay vocabulary-parallel cross-entropy, in which one fp32 copy of a rank's logits is reused in place.

    The copy becomes the softmax, and then the gradient.
    """
    wide, itemsize = run.map(logits, itemsize=FP32), logits.itemsize
    run.launch(6 * wide.size_bytes, 5, in_place=True)
    if run.config.tp > 1:
        for _ in ("maximum", "sum", "target"):
            run.communicate("all_reduce", run.config.rows * FP32)
    kept = [wide]

    def backward(_: Tensor) -> InputGradients:
        gradient = kept.pop()
        run.launch(2 * gradient.size_bytes, 2, in_place=True)
        if itemsize == FP32:
            return (gradient,)
        run.launch(gradient.count * (FP32 + itemsize))
        return (run.new(gradient.count, itemsize, part=LOGITS),)

    return run.record(run.new(1, FP32), (logits,), backward)


def _chunked_loss(run: Replay, shape: Shape, x: Tensor, weights: tuple[Tensor, Tensor | None]) -> Tensor:
    """Replay the chunked loss, which makes its gradients chunk by chunk, so only one chunk's logits ever exist."""
    config, (table, _) = run.config, weights
    hidden, itemsize = shape.embedding_dim or shape.hidden, config.compute_itemsize
    vocab, rows = table.count // hidden, x.count // hidden
    chunk = min(rows, LOSS_CHUNK_ROWS["gpu" if config.cuda else "cpu"])
    if like_hidden := config.layers.loss_chunks == "like-hidden":
        chunk = min(rows, 1 << (share(rows, share(vocab, hidden)) - 1).bit_length())
    chunks = share(rows, chunk)
    sizes = [tensor and tensor.node and tensor.count for tensor in (x, *weights)]
    per_logit = (2 * FP32 if shape.logits == "capped" else FP32) + (itemsize if itemsize < FP32 else 0)

    def sweep(*, gradients: bool) -> list[Tensor | None]:
        made = [run.new(size, itemsize, part=TEMPORARIES) if size and gradients else None for size in sizes]
        run.new(chunk * vocab, itemsize if like_hidden else per_logit, part=LOGITS)
        products = ((1, chunk, vocab, hidden), (1, chunk, hidden, vocab), (1, vocab, hidden, chunk))
        for sides, needed in zip(products, (True, *made), strict=False):
            if needed:
                run.multiply(sides, itemsize, 2 * rows * vocab * hidden, chunks, in_place=True)
        if like_hidden:  # one kernel turns logits into their gradient, and each chunk's share of the head's is added
            run.launch(3 * rows * vocab * itemsize + 2 * chunks * (sizes[1] or 0) * itemsize, 2 * chunks, in_place=True)
        else:
            run.launch(rows * vocab * (6 * FP32 + 2 * itemsize), 10 * chunks, in_place=True)
        return made

    kept = sweep(gradients=not config.deferred_loss)

    def backward(_: Tensor) -> InputGradients:
        found = sweep(gradients=True) if config.deferred_loss else list(kept)
        kept.clear()
        return found

    return run.record(run.new(1, FP32), (x, *weights), backward, (x, table) if config.deferred_loss else ())
