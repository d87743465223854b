"""Defines `shardwise bench`."""

from collections.abc import Callable
from typing import Any

import click

from shardwise.cli.flags import Command, Decorator, flag, gathered, hardware_flags
from shardwise.cli.output import Output, check_output_flag, output_flags, save_measurement
from shardwise.spec.commands.bench import LmBenchmark, TpBenchmark
from shardwise.spec.outputs import MEASUREMENT
from shardwise.spec.settings import Hardware

# field: (flags, value, help). Defaults come from the record.
Flags = dict[str, tuple[str, str, str]]

_RUNS = ("--runs", "N", "Independent repeats; `gate` needs 3 for speed.")
_TP_FLAGS: Flags = {
    "batch": ("--bs --batch", "N", "Sequences in a step."),
    "seq": ("--seq-len --seq_len --seq", "N", "Their length."),
    "hidden": ("--hid-dim --hid_dim", "N", "The MLP's width."),
    "steps": ("--num-steps --num_steps --steps", "N", "Timed steps. Default: 2,000 on GPUs, 3 s a mode on CPUs."),
    "modes": ("--modes", "MODES", "Of 1d, 2d, 2.5d and 3d, with commas, on the largest grids that fit the devices."),
    "runs": _RUNS,
}
_LM_FLAGS: Flags = {
    "width": ("--width", "N", "Of the embedding."),
    "ffn": ("--ffn", "N", "Of the feed-forward layer."),
    "heads": ("--heads", "N", "Attention heads."),
    "layers": ("--layers", "N", "Transformer layers."),
    "batch": ("--batch", "N", "Sequences in a step, over all micro-batches."),
    "eval_batch": ("--eval-batch", "N", "Sequences in evaluation."),
    "seq": ("--seq", "N", "Words in a window."),
    "lr": ("--lr", "X", "Adam's learning rate."),
    "precision": ("--precision", "fp32|fp16", "Default: pure fp16 on GPUs, fp32 on CPUs."),
    "epochs": ("--epochs", "N", "Passes over the training text."),
    "steps": ("--steps", "N", "Stop after so many steps."),
    "eval_steps": ("--eval-steps", "N", "Evaluate only so many batches of each text."),
    "balance": ("--balance", "HOW", "cost, even, or the layers in each stage, like 1,1,2."),
    "micro_batches": ("--micro-batches", "N", "Default: one for each stage."),
    "seed": ("--seed", "N", "Of the weights."),
    "runs": _RUNS,
}


def _benchmark_flags(record: Callable[..., Any], table: Flags) -> Decorator:
    def build(**values: Any) -> Any:
        return record(**{name: value for name, value in values.items() if value is not None})

    flags = []
    for name, (names, value, text) in table.items():
        default = getattr(record(), name)
        text += "" if default in (None, ()) else f" Default: {default}."
        flags.append(flag(*names.split(), name, group="Benchmark", metavar=value, help=text))
    return gathered("benchmark", build, table, flags)


_file_flag = flag("-o", "--output", "file", group="Output", metavar="FILE", help="Save the result, for `gate`.")


def _deliver(run: Callable[[], Any], file: str | None, output: Output) -> int:
    check_output_flag("file", MEASUREMENT)
    result = run()
    from shardwise.launcher.rank import is_main

    if is_main():
        save_measurement(file, result)
        output.emit(result)
    return 0


EPILOG = """\b
Examples:
  shardwise bench tp --num-gpus 8
  shardwise bench lm --on 2xcpu --steps 20"""


@click.group("bench", epilog=EPILOG)
def command() -> None:
    """The two reference benchmarks, on GPUs or CPU processes."""


@command.command(
    "tp",
    cls=Command,
    short_help="Tensor parallelism in 1D, 2D, 2.5D and 3D",
    epilog="""\b
Examples:
  shardwise bench tp --num-gpus 8
  shardwise bench tp --on 4xcpu --hid-dim 256 --runs 10 -o golden.json
  shardwise bench tp --on 9xcpu --modes 1d,2d --bs 9 --hid-dim 144""",
)
@_benchmark_flags(TpBenchmark, _TP_FLAGS)
@hardware_flags
@_file_flag
@output_flags(html=True)
def tp(benchmark: TpBenchmark, hardware: Hardware, file: str | None, output: Output) -> int:
    """Check and time an MLP under 1D, 2D, 2.5D and 3D tensor parallelism.

    2 devices run 1D, 4 add 2D, and 8 add 2.5D and 3D.
    """
    from shardwise.api.benchmarks import bench_tp

    return _deliver(lambda: bench_tp(benchmark, hardware), file, output)


@command.command(
    "lm",
    cls=Command,
    short_help="A pipelined language model on WikiText-2",
    epilog="""\b
Examples:
  shardwise bench lm
  shardwise bench lm --on 2xcpu --data wikitext-2 --steps 20 -o run.json
  shardwise bench lm --on 3xcpu --balance 1,1,2""",
)
@flag("--data", group="Benchmark", metavar="DIR", help="With train.txt, valid.txt and test.txt. Default: the Hub's.")
@_benchmark_flags(LmBenchmark, _LM_FLAGS)
@hardware_flags
@_file_flag
@output_flags(html=True)
def lm(benchmark: LmBenchmark, data: str | None, hardware: Hardware, file: str | None, output: Output) -> int:
    """Train a small language model on WikiText-2, in a pipeline of up to four stages."""
    from shardwise.api.benchmarks import bench_lm

    return _deliver(lambda: bench_lm(benchmark, hardware, data=data), file, output)
