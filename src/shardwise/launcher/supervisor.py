"""Starts local ranks and watches them until all have answered or one has failed."""

import multiprocessing
import pickle
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from types import ModuleType
from typing import Any

import psutil

from shardwise.launcher.failure import Failure
from shardwise.launcher.rank import on_stop_signal
from shardwise.launcher.worker import Assignment, serve
from shardwise.spec.errors import RunError, ShardwiseError

POLL_SECONDS = 0.5
SETTLE_SECONDS = 0.2  # after a failure, how long to listen for an earlier one
STRAGGLER_SECONDS = 2.0  # after a timeout, how long the other waiting ranks have to report theirs
_SIGNAL_NAMES = {number.value: number.name for number in signal.Signals}


class Supervisor:
    def __init__(self, assignment: Assignment, on_event: Callable[[Any], None]) -> None:
        self._assignment = assignment
        self._on_event = on_event
        self._processes: list[BaseProcess] = []
        self._lines: list[Connection] = []
        self._results: dict[int, Any] = {}
        self._failures: dict[int, Failure] = {}
        self._stop_signal = 0

    def run(self, preload: Sequence[str]) -> list[Any]:
        """Run the ranks, and return each one's result. No rank outlives this call."""
        try:
            with on_stop_signal(self._interrupt):
                self._start(preload)
                self._watch()
        finally:
            for process in self._processes:
                process.kill()
            for line in self._lines:
                line.close()
            for process in self._processes:
                process.join()
        return [self._results[index] for index in range(self._assignment.ranks.count)]

    def _start(self, preload: Sequence[str]) -> None:
        # Libraries start CUDA while they are imported, and it does not survive a fork.
        context: Any = multiprocessing.get_context("spawn" if self._assignment.ranks.kind == "gpu" else "forkserver")
        context.set_forkserver_preload(["shardwise.launcher.preload", *preload])
        with _main_module_hidden():
            for index in range(self._assignment.ranks.count):
                ours, theirs = context.Pipe()
                process = context.Process(target=serve, args=(self._assignment, index, theirs), name=f"rank {index}")
                process.start()
                theirs.close()
                self._processes.append(process)
                self._lines.append(ours)
        self._pass_stop_on()

    def _interrupt(self, number: int) -> None:
        if self._stop_signal or not self._assignment.ranks.graceful:
            raise KeyboardInterrupt
        self._stop_signal = number
        self._pass_stop_on()

    def _pass_stop_on(self) -> None:
        if not self._stop_signal:
            return
        for line in self._lines:
            with suppress(OSError):
                line.send(self._stop_signal)

    def _watch(self) -> None:
        deadline = float("inf")
        while self._silent() and time.monotonic() < deadline:
            wait([self._lines[index] for index in self._silent()], min(POLL_SECONDS, deadline - time.monotonic()))
            for index in self._silent():
                self._hear(index)
            if self._failures:
                waiting = all(failure.waiting for failure in self._failures.values())
                deadline = min(deadline, time.monotonic() + (STRAGGLER_SECONDS if waiting else SETTLE_SECONDS))
            elif self._results:
                deadline = min(deadline, time.monotonic() + self._assignment.ranks.timeout)
        if self._failures or self._silent():
            raise self._first_error()

    def _silent(self) -> list[int]:
        return [i for i in range(self._assignment.ranks.count) if i not in self._results and i not in self._failures]

    def _hear(self, index: int) -> None:
        line = self._lines[index]
        try:
            message = line.recv_bytes() if line.poll() else None
        except (EOFError, OSError):
            self._note_death(index)
            return
        if message is None:
            if not _is_running(self._processes[index]):  # its own children may keep the line open
                self._note_death(index)
            return
        kind, value = pickle.loads(message)
        if kind == "event":
            self._on_event(value)
        else:
            (self._results if kind == "result" else self._failures)[index] = value

    def _note_death(self, index: int) -> None:
        process = self._processes[index]
        process.join(POLL_SECONDS)
        code, hint = process.exitcode, None
        if code is not None and code < 0:
            cause = f"was killed by {_SIGNAL_NAMES.get(-code, f'signal {-code}')}"
            if code == -signal.SIGKILL:
                hint = "if nobody killed it, the system ran out of memory: try a smaller --batch or --recompute full"
            elif code == -signal.SIGABRT and self._assignment.ranks.kind == "gpu":
                hint = "NCCL aborts a rank that has waited too long for another; its log above names the collective"
        else:
            cause = "ended before it had finished" + (f", with exit status {code}" if code is not None else "")
        # Ranks never end of their own accord, so a death comes before any error that it caused in the others.
        self._failures[index] = Failure(index, float("-inf"), RunError(f"rank {index} {cause}", hint))

    def _first_error(self) -> ShardwiseError:
        first = min(self._failures.values(), key=lambda failure: failure.at, default=None)
        if first is not None and not (first.waiting and self._silent()):
            return first.error
        names = ", ".join(map(str, self._silent()))
        return RunError(
            f"rank {names} hung: the others timed out after {self._assignment.ranks.timeout:g} s",
            "if it was only slow, set SHARDWISE_TIMEOUT to more seconds",
        )


def _is_running(process: BaseProcess) -> bool:
    """Ask the system whether a rank runs. `is_alive` asks the fork server, and takes its death for the rank's."""
    try:
        # A spawned rank that has died stays a zombie until it is joined.
        return bool(psutil.Process(process.pid).status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False


@contextmanager
def _main_module_hidden() -> Iterator[None]:
    """Keep multiprocessing from running the user's script again in each rank. Its functions travel by value."""
    main = sys.modules["__main__"]
    sys.modules["__main__"] = ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main
