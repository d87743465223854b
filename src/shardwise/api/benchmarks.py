"""Runs the two reference benchmarks."""

from shardwise.spec.commands.bench import LmBenchmark, LmResult, TpBenchmark, TpResult
from shardwise.spec.errors import require_extra
from shardwise.spec.files import PathLike
from shardwise.spec.settings import Hardware


def bench_tp(benchmark: TpBenchmark | None = None, on: str | Hardware | None = None) -> TpResult:
    """Check and time an MLP under each kind of tensor parallelism that the devices allow."""
    require_extra("run", "bench tp")
    from shardwise.bench.devices import benchmark_cluster
    from shardwise.bench.tp.compare import compare_modes

    return compare_modes(benchmark or TpBenchmark(), benchmark_cluster(on))


def bench_lm(
    benchmark: LmBenchmark | None = None, on: str | Hardware | None = None, *, data: PathLike | None = None
) -> LmResult:
    """Train a small language model in a pipeline, on the three texts in `data` or on the Hub's WikiText-2."""
    require_extra("run", "bench lm")
    from shardwise.bench.devices import benchmark_cluster
    from shardwise.bench.lm.run import train_language_model

    benchmark = benchmark or LmBenchmark()
    stages = 1 if isinstance(benchmark.balance, str) else len(benchmark.balance)
    return train_language_model(benchmark, benchmark_cluster(on, cpu_ranks=stages), data)
