"""Replays TRL's fused head, which makes the logits a tile at a time, and again in the backward pass."""

from shardwise.cost.replay.autograd.allocator import LOGITS, TEMPORARIES
from shardwise.cost.replay.autograd.tape import FP32, InputGradients, Tensor
from shardwise.cost.replay.config import Replay, share
from shardwise.spec.shape import Shape

_TILE_ROWS, _TILE_COLUMNS = 4096, 32_768  # of TRL 1.20; the buffer has these columns, however small the vocabulary
# A GPU works on a tile in place. A CPU holds so many fp32 copies of it at once, and masks of a byte a logit.
_FORWARD_BYTES, _BACKWARD_BYTES = 4 * FP32 + 2, 7 * FP32 + 1


def tiled_loss(run: Replay, shape: Shape, x: Tensor, table: Tensor, bias: Tensor | None) -> Tensor:
    config, hidden = run.config, shape.embedding_dim or shape.hidden
    itemsize, vocab = config.compute_itemsize, table.count // hidden
    rows = max(x.count // hidden - config.batch, 1)  # a sequence's last position has no label
    x = run.copy(run.slice(x, rows * hidden))
    height, width = min(rows, _TILE_ROWS), min(vocab, _TILE_COLUMNS)
    tiles = share(rows, height) * share(vocab, width)
    operands = [(each.count, each.itemsize) if each and each.node else None for each in (x, table, bias)]
    cast_rows = height * (x.itemsize != itemsize) + width * (table.itemsize != itemsize)

    def sweep(products: int, cpu_bytes: int) -> Tensor:
        """Go through the tiles, and return their buffer."""
        buffer, casts = (
            run.new(height * _TILE_COLUMNS, itemsize, part=LOGITS),
            run.scratch(cast_rows * hidden * itemsize),
        )
        if not run.cuda:
            run.new(height * width, cpu_bytes, part=LOGITS)
        for _ in range(products):
            run.multiply((1, height, width, hidden), itemsize, 2 * rows * vocab * hidden, tiles, in_place=True)
        run.launch(2 * rows * vocab * (itemsize if run.cuda else cpu_bytes), tiles, in_place=True)
        del casts
        return buffer

    def backward(_: Tensor) -> InputGradients:
        sums = [each and run.new(each[0], FP32, part=TEMPORARIES) for each in operands]
        buffer = sweep(1 + sum(map(bool, sums[:2])), _BACKWARD_BYTES + FP32 * (shape.logits == "capped"))
        if itemsize < FP32 and not run.cuda:  # it adds to the sums from fp32 operands
            run.scratch(FP32 * width * (height + hidden))
        narrowed = [
            run.map(wide, itemsize=each[1]) if wide and each and each[1] < FP32 else wide
            for wide, each in zip(sums, operands, strict=True)
        ]
        del buffer
        return narrowed

    sweep(1, _FORWARD_BYTES)
    return run.record(run.new(1, FP32), (x, table, bias), backward, (x,))
