"""The two ends of a model: from token ids to the first block, and from the last block to logits and loss."""

from shardwise.cost.replay.ledger import ACTIVATIONS, LOGITS, TEMPORARIES
from shardwise.cost.replay.linear import affine, enter_ranks, leave_ranks, linear
from shardwise.cost.replay.norms import norm
from shardwise.cost.replay.state import Replay, share
from shardwise.cost.replay.tape import FP32, Gradients, Node, Tensor
from shardwise.spec.engine import LOSS_CHUNK_ROWS
from shardwise.spec.shape import Linear, Shape


def token_table(run: Replay, shape: Shape) -> Tensor:
    return run.parameter(share(shape.vocab, run.of.tp), shape.embedding_dim or shape.hidden)


def embed(run: Replay, shape: Shape, table: Tensor, *, recomputing: bool) -> tuple[Tensor, list[Tensor]]:
    """The first block's input, and what the model's code keeps a name for until its blocks are done."""
    of = run.of
    x = leave_ranks(run, run.gather(table, of.rows * (shape.embedding_dim or shape.hidden)))
    x = run.scale(x) if shape.embedding_scaled else x
    if recomputing and x.node is None:  # transformers makes a frozen embedding's output a leaf, and it gets a gradient
        x.node = Node(x.count, x.width, lambda _: (), ())
        is_part = of.sequence_parallel and not of.fused  # and then the leaf is the whole, from which it was cut
        x.node.saved = [run.new(x.count * of.tp, x.width).storage if is_part else x.storage]
        run.nodes.append(x.node)
    x = run.scale(x) if shape.inputs_scaled else x
    if shape.embedding_dim:
        x = linear(run, x, Linear(name="project_in", inputs=shape.embedding_dim, outputs=shape.hidden))
    named = [x]
    if shape.position_rows:
        rows = of.residual_rows // (1 if shape.positions_per_row or of.cached else of.batch)
        named.append(run.gather(run.parameter(shape.position_rows, shape.hidden), rows * shape.hidden))
        x = run.add(x, named[-1])
    if shape.embedding_norm:
        x = norm(run, x, shape.embedding_norm)
    return run.dropout(x, run.rate(shape.embedding_dropout), fused=of.fused), named


def finish(run: Replay, shape: Shape, x: Tensor) -> Tensor:
    if shape.final_norm:
        x = norm(run, x, shape.final_norm)
    if shape.embedding_dim:
        x = linear(run, x, Linear(name="project_out", inputs=shape.hidden, outputs=shape.embedding_dim))
    return x


def head(run: Replay, shape: Shape, x: Tensor, table: Tensor) -> list[Tensor]:
    """The logits, then the loss in training."""
    of, hidden = run.of, shape.embedding_dim or shape.hidden
    bias = run.parameter(share(shape.vocab, of.tp)) if shape.head_bias else None
    x = enter_ranks(run, x.view(count=of.batch * hidden) if of.cached else x) if of.training or of.cached else x
    if of.chunked_loss:
        operands = run.lowered(x), run.lowered_weight(table, cached=False)
        return [_chunked_loss(run, shape, operands[0], (operands[1], bias and run.lowered(bias)))]
    table = run.lowered_weight(table)
    lowered = run.lowered(x)
    run.ledger.part = LOGITS
    logits = affine(run, lowered, table, bias, hidden)
    del lowered, table
    if shape.logits != "plain":
        logits = run.scale(logits)
    if shape.logits == "capped":
        logits = run.unary(logits, saves_output=True)
        logits = run.scale(logits)
    made = [logits]
    if of.training:
        made.append((_in_place_loss if of.tp > 1 or of.fused else _plain_loss)(run, logits))
    run.ledger.part = ACTIVATIONS
    return made


def _plain_loss(run: Replay, logits: Tensor) -> Tensor:
    """transformers' own: three fp32 copies of the logits are alive at once in backward."""
    count, width, rows = logits.count, logits.width, run.of.rows
    wide = run.map(logits, width=FP32) if width < FP32 else logits
    labels = run.indices(rows)
    log_probabilities = run.map(wide)

    def of_picking(_: Tensor) -> Gradients:
        run.launch(count * FP32, 2)
        return (run.new(count, FP32, part=LOGITS),)

    def of_softmax(gradient: Tensor) -> Gradients:
        run.launch(3 * gradient.size_bytes)
        return (run.new(count, FP32, part=LOGITS),)

    def of_cast(_: Tensor) -> Gradients:
        run.launch(count * (FP32 + width))
        return (run.new(count, width, part=LOGITS),)

    if width < FP32:
        run.record(wide, (logits,), of_cast)
    run.record(log_probabilities, (wide,), of_softmax, (log_probabilities,))
    return run.record(run.new(1, FP32), (log_probabilities,), of_picking, (labels,))


def _in_place_loss(run: Replay, logits: Tensor) -> Tensor:
    """Vocabulary-parallel: one fp32 copy of this rank's logits becomes the softmax, and then the gradient."""
    wide, width = run.map(logits, width=FP32), logits.width
    run.launch(6 * wide.size_bytes, 5, in_place=True)
    if run.of.tp > 1:
        for _ in ("maximum", "sum", "target"):
            run.communicate("all_reduce", run.of.rows * FP32)
    kept = [wide]

    def backward(_: Tensor) -> Gradients:
        gradient = kept.pop()
        run.launch(2 * gradient.size_bytes, 2, in_place=True)
        if width == FP32:
            return (gradient,)
        run.launch(gradient.count * (FP32 + width))
        return (run.new(gradient.count, width, part=LOGITS),)

    return run.record(run.new(1, FP32), (logits,), backward)


def _chunked_loss(run: Replay, shape: Shape, x: Tensor, weights: tuple[Tensor, Tensor | None]) -> Tensor:
    """Makes the gradients chunk by chunk as it goes, so that only one chunk's logits ever exist."""
    of, (table, _) = run.of, weights
    hidden, width = shape.embedding_dim or shape.hidden, of.compute_width
    vocab, rows = table.count // hidden, x.count // hidden
    chunk = min(rows, LOSS_CHUNK_ROWS["gpu" if of.cuda else "cpu"])
    chunks = share(rows, chunk)
    sizes = [tensor and tensor.node and tensor.count for tensor in (x, *weights)]
    per_logit = FP32 * (1 + (shape.logits == "capped")) + (width if width < FP32 else 0)

    def sweep(*, gradients: bool) -> list[Tensor | None]:
        made = [run.new(size, width, part=TEMPORARIES) if size and gradients else None for size in sizes]
        run.new(chunk * vocab, per_logit, part=LOGITS)
        products = ((1, chunk, vocab, hidden), (1, chunk, hidden, vocab), (1, vocab, hidden, chunk))
        for sides, needed in zip(products, (True, *made), strict=False):
            if needed:
                run.multiply(sides, width, 2 * rows * vocab * hidden, chunks, in_place=True)
        run.launch(rows * vocab * (6 * FP32 + 2 * width), 10 * chunks, in_place=True)
        return made

    kept = sweep(gradients=not of.deferred_loss)

    def backward(_: Tensor) -> Gradients:
        found = sweep(gradients=True) if of.deferred_loss else list(kept)
        kept.clear()
        return found

    return run.record(run.new(1, FP32), (x, *weights), backward, (x, table) if of.deferred_loss else ())
