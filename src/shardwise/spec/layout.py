"""How work is split: a layout for training, a placement for generation and forward passes."""

from itertools import accumulate, pairwise
from typing import Literal

from shardwise.spec.record import Record

Shard = Literal["none", "optimizer", "gradients", "full"]
Schedule = Literal["gpipe", "1f1b", "interleaved"]
Loss = Literal["plain", "chunked"]
Recompute = Literal["none", "attention", "full"] | int  # a number: the model's first so many blocks
Place = int | Literal["cpu", "disk"]  # a number: that one of the listed GPUs


class Layout(Record, frozen=True, kw_only=True):
    dp: int = 1
    tp: int = 1
    pp: int = 1
    batch: int = 1  # sequences in one micro-batch of one replica
    grad_accum: int = 1  # micro-batches per replica and step
    shard: Shard = "none"
    sequence_parallel: bool = False
    schedule: Schedule = "1f1b"
    virtual_stages: int = 1  # stages on each pipeline rank: stage i runs on rank i % pp
    recompute: Recompute = "none"
    loss: Loss = "plain"
    stages: tuple[int, ...] = ()  # blocks in each stage; none means even, with the extra blocks first

    @property
    def ranks(self) -> int:
        return self.dp * self.tp * self.pp

    @property
    def global_batch(self) -> int:
        return self.batch * self.grad_accum * self.dp

    def stage_blocks(self, blocks: int) -> list[range]:
        """The blocks of each stage. The first stage also holds the embedding, and the last the head."""
        count = self.pp * self.virtual_stages
        sizes = self.stages or [blocks // count + (i < blocks % count) for i in range(count)]
        return [range(start, stop) for start, stop in pairwise(accumulate(sizes, initial=0))]

    def recomputed_blocks(self, blocks: int) -> int:
        """How many of the model's blocks, counted from its first, are recomputed whole."""
        if isinstance(self.recompute, int):
            return min(self.recompute, blocks)
        return blocks if self.recompute == "full" else 0


class Placement(Record, frozen=True, kw_only=True):
    device_map: dict[str, Place]  # as transformers takes it
    batch: int = 1
    prefill_chunk: int = 0  # 0 takes the prompt whole
    tp: int = 1  # above 1, every device holds a slice of every block: described, but not run
