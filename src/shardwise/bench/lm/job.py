"""Defines the record of a language-model run with everything decided."""

from itertools import accumulate, pairwise

from shardwise.spec.commands.bench import LmBenchmark
from shardwise.spec.record import Record
from shardwise.spec.workload import Precision


class LmJob(Record, frozen=True, kw_only=True):
    benchmark: LmBenchmark
    vocabulary: int
    precision: Precision
    length: int  # of the first and longest window
    steps: int
    micro_batches: int
    balance: tuple[int, ...] = ()  # layers in each stage
    threads: tuple[int, ...] = ()  # of each stage, on CPUs

    @property
    def rows(self) -> int:
        """Return the number of sequences in the largest micro-batch."""
        return -(-self.benchmark.batch // self.micro_batches)

    @property
    def stages(self) -> list[slice]:
        return [slice(start, stop) for start, stop in pairwise(accumulate(self.balance, initial=0))]
