"""Renders a training run: the live line while it goes, and the summary when it ends."""

import math
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Group, RenderableType
from rich.live import Live
from rich.text import Text

from shardwise.console import LINE_EVERY_SECONDS, rich_console, say
from shardwise.report.measured import comparison, machine_line, stack_line
from shardwise.spec.commands.training import StepLog, TrainResult, Validation
from shardwise.spec.units import format_figure

FULL_SHARE = 0.99  # of a step's rows: less padding than this leaves is not worth a line


def step_line(entry: StepLog, steps: int, *, width: int | None = None) -> str:
    """Format every figure of a step. Past `width`, those about speed go on a second line."""
    learning = [
        f"step {entry.step}/{steps}",
        f"loss {entry.loss:.3f}",
        f"ppl {_figure(entry.perplexity)}",
        "overflow, skipped" if entry.grad_norm is None else f"norm {_figure(entry.grad_norm)}",
        entry.loss_scale is not None and f"scale {entry.loss_scale:.10g}",
    ]
    speed = [
        f"{entry.step_seconds * 1e3:,.0f} ms",
        f"{format_figure(entry.tokens_per_second)} tokens/s",
        entry.mfu is not None and f"MFU {entry.mfu:.1%}",
        f"{clock_time(entry.seconds_left)} left",
    ]
    halves = ["  ".join(figure for figure in half if figure) for half in (learning, speed)]
    return ("\n" if width and len("  ".join(halves)) > width else "  ").join(halves)


def clock_time(seconds: float) -> str:
    """Format seconds as h:mm:ss, with as many hours as it takes."""
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"


def _figure(value: float) -> str:
    return format_figure(value) if value < 1e6 else f"{value:.1e}"


class LiveLine:
    """A live line shows the latest step, and is rewritten in place on a terminal.

    When piped, it prints a line now and then, and always the first and the last.
    """

    def __init__(self, steps: int, live: Live | None) -> None:
        self._steps, self._live = steps, live
        self._printed_at = -math.inf

    def stepped(self, entry: StepLog) -> None:
        if self._live:
            self._live.update(Text(step_line(entry, self._steps, width=self._live.console.width)))
        elif entry.step == self._steps or time.monotonic() - self._printed_at >= LINE_EVERY_SECONDS:
            self._printed_at = time.monotonic()
            say(step_line(entry, self._steps))

    def validated(self, result: Validation) -> None:
        say(f"Validation at step {result.step}: {_quality(result)}")


@contextmanager
def live_line(steps: int) -> Iterator[LiveLine]:
    if not sys.stderr.isatty():
        yield LiveLine(steps, None)
        return
    with Live(Text("Loading the model..."), console=rich_console(stderr=True), redirect_stdout=False) as live:
        yield LiveLine(steps, live)


def _quality(result: Validation) -> str:
    return f"loss {result.loss:.3f}, perplexity {_figure(result.perplexity)}"


def training_view(result: TrainResult) -> RenderableType:
    parts: list[RenderableType] = [Text(_headline(result), style="bold"), *stack_line(result.prediction)]
    if result.validations:
        last, best = result.validations[-1], min(result.validations, key=lambda validation: validation.loss)
        aside = "" if best.loss == last.loss else f" (best: {best.loss:.3f} at step {best.step})"
        parts.append(Text(f"Validation: {_quality(last)}{aside}."))
    if result.runs:
        parts += [Text(), comparison(result.prediction, result.runs), *_speed_notes(result)]
    parts += [Text(), *(Text(f"Note: {note.removesuffix('.')}.", style="yellow") for note in result.notes)]
    if result.finished:
        what = "adapters are" if result.prediction and result.prediction.workload.lora else "model is"
        parts.append(Text(f"The {what} in {result.out}, beside the checkpoints and logs."))
    else:
        parts.append(Text(f"Saved {result.checkpoint}. To carry on, run the same command with --resume."))
    return Group(*parts, machine_line(result.machine))


def _headline(result: TrainResult) -> str:
    if not result.losses:
        return f"Nothing left to train: the run ended at step {result.steps}."
    losses = f"{result.losses[0]:.3f} to {result.losses[-1]:.3f}" if result.losses[1:] else f"{result.losses[0]:.3f}"
    if not result.finished:
        return f"Stopped after step {result.last_step} of {result.steps}: loss {losses}."
    steps = f"steps {result.first_step} to {result.last_step}" if result.losses[1:] else f"step {result.last_step}"
    return f"Trained {steps}: loss {losses}."


def _filled_share(result: TrainResult) -> float:
    run, prediction = result.runs[0], result.prediction
    if not (run.step_seconds and prediction and prediction.layout):
        return 1.0
    return run.tokens_per_second * run.step_seconds / (prediction.layout.global_batch * prediction.workload.seq)


def _speed_notes(result: TrainResult) -> Iterator[Text]:
    real, padded = result.real_tokens_per_second, result.runs[0].tokens_per_second
    if real is not None and format_figure(real) != format_figure(padded):
        yield Text(f"  Tokens/s counts padding; without it, {format_figure(real)} real tokens/s.")
    if real == padded and (share := _filled_share(result)) < FULL_SHARE:
        yield Text(
            f"  Tokens/s counts real tokens. The prediction is for full rows, and steps held {share:.0%} of that."
        )
    if result.mfu is not None and result.prediction and result.prediction.peak_flops:
        peak = format_figure(result.prediction.peak_flops / 1e12)
        yield Text(f"  MFU is {result.mfu:.1%} of a peak of {peak} TFLOP/s a device.")
