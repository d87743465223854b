"""Turns a run's events into the live line, a JSON Lines log and TensorBoard curves."""

import json
import re
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from statistics import fmean

import msgspec
from tensorboard.compat.proto.event_pb2 import Event as BoardEvent
from tensorboard.compat.proto.event_pb2 import SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from shardwise.console import say, warn
from shardwise.report.training import LiveLine, live_line
from shardwise.spec.commands.training import StepLog, TrainConfig, Validation, perplexity
from shardwise.spec.prediction import Prediction
from shardwise.training.events import Event, Saving, Stepped, Stopping
from shardwise.training.throughput import throughput, timed_steps

LOG_FILE = "log.jsonl"
BOARD_FOLDER = "tensorboard"
RECENT_STEPS = 50  # the time left rests on the speed of so many
_OWN_KEYS = ({"step", "loss", "real_tokens_per_second", "seconds_left"}, {"step", "eval_loss", "eval_perplexity"})
_LINE_START = re.compile(rb'\{"step": ?[0-9]')


class Logs:
    """The logs write a run's metrics to JSON Lines and TensorBoard.

    Writes are unbuffered, so a kill loses nothing; a failed one never costs the run.
    """

    def __init__(self, out: Path, first_step: int, files: ExitStack) -> None:
        self.out, self.failed = out, False
        with self._writing():
            _drop_from(out / LOG_FILE, first_step)
            self.lines = files.enter_context((out / LOG_FILE).open("ab", buffering=0))
            (out / BOARD_FOLDER).mkdir(exist_ok=True)
            name = f"events.out.tfevents.{time.time_ns():020d}"  # TensorBoard reads files in the order of their names
            self.board = RecordWriter(files.enter_context((out / BOARD_FOLDER / name).open("wb", buffering=0)))
            self._chart(file_version="brain.Event:2")
            # Tells TensorBoard to forget steps that were taken after the checkpoint, and are about to be taken again.
            self._chart(step=first_step, session_log=SessionLog(status=SessionLog.START))

    def write(self, group: str, figures: dict[str, float | None]) -> None:
        if self.failed:
            return
        prefix = "" if group == "train" else f"{group}_"
        line = {name if name == "step" else prefix + name: value for name, value in figures.items()}
        curves = {name: value for name, value in figures.items() if name != "step" and value is not None}
        with self._writing():
            self.lines.write(msgspec.json.encode(line) + b"\n")
            values = [Summary.Value(tag=f"{group}/{name}", simple_value=value) for name, value in curves.items()]
            self._chart(step=figures["step"], summary=Summary(value=values))

    def _chart(self, **fields: object) -> None:
        self.board.write(BoardEvent(wall_time=time.time(), **fields).SerializeToString())

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.failed = True
            warn(f"cannot write the logs in {self.out}: {error.strerror}. Training goes on without them")


def is_run_log(log: Path) -> bool:
    """Say whether a run wrote every line of a file. A kill may have left the last one unfinished."""
    with log.open("rb") as file:
        for line in file:
            try:
                entry = json.loads(line)
            except (ValueError, RecursionError):
                start = line.rstrip(b"\0")  # a power cut leaves zeros
                return not line.endswith(b"\n") and bool(_LINE_START.match(start) or b'{"step":'.startswith(start))
            if not (isinstance(entry, dict) and any(keys <= entry.keys() for keys in _OWN_KEYS)):
                return False
    return True


def _drop_from(log: Path, first_step: int) -> None:
    """Cut off the steps that will be taken again, and a line that a kill left unfinished."""
    with suppress(FileNotFoundError), log.open("r+b") as file:
        kept = 0
        with suppress(ValueError, KeyError, TypeError):
            while (line := file.readline()).endswith(b"\n") and json.loads(line)["step"] < first_step:
                kept += len(line)
        file.truncate(kept)


class MetricsWriter:
    def __init__(self, logs: Logs, line: LiveLine, recipe: TrainConfig, prediction: Prediction) -> None:
        self.logs, self.line, self.recipe, self.prediction = logs, line, recipe, prediction
        self.unlogged: list[Stepped] = []
        self.recent: deque[Stepped] = deque(maxlen=RECENT_STEPS)

    def record(self, event: Event) -> None:
        if isinstance(event, Stepped):
            self.unlogged.append(event)
            self.recent.append(event)
            if event.step % self.recipe.log_every == 0 or event.step == self.recipe.steps:
                self._log_steps()
        elif isinstance(event, Validation):
            self.logs.write("eval", msgspec.structs.asdict(event))
            self.line.validated(event)
        elif isinstance(event, Saving):
            say(f"Saving step {event.step}")
        elif isinstance(event, Stopping):
            self._log_steps()
            say(f"Asked to stop: step {event.step} is the last")

    def _log_steps(self) -> None:
        """Log one entry for the steps since the last: their mean loss and speed, and the newest other figures."""
        steps, self.unlogged = self.unlogged, []
        if not steps:
            return
        last, loss = steps[-1], fmean(step.loss for step in steps)
        pace = fmean(step.seconds for step in timed_steps(self.recent))
        entry = StepLog(
            step=last.step,
            loss=loss,
            perplexity=perplexity(loss),
            grad_norm=last.grad_norm,
            lr=last.lr,
            loss_scale=last.loss_scale,
            seconds_left=pace * (self.recipe.steps - last.step),
            **msgspec.structs.asdict(throughput(steps, self.prediction)),
        )
        self.logs.write("train", msgspec.structs.asdict(entry))
        self.line.stepped(entry)


@contextmanager
def open_metrics(out: Path, first_step: int, recipe: TrainConfig, prediction: Prediction) -> Iterator[MetricsWriter]:
    with ExitStack() as files, live_line(recipe.steps) as line:
        yield MetricsWriter(Logs(out, first_step, files), line, recipe, prediction)
