"""Runs one launched rank from start to end, and reports its events and outcome to the launcher."""

import io
import marshal
import os
import pickle
import shutil
import signal
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from types import CodeType
from typing import Any, NoReturn

import cloudpickle

from shardwise.launcher.allocator import expand_segments
from shardwise.launcher.failure import describe_failure
from shardwise.launcher.rank import STOP_SIGNALS, LaunchConfig, Rank, StopRequest, join_group, running, take_device
from shardwise.spec.streams import guarded_streams

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_TORCHRUN_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT")


@dataclass(frozen=True)
class Assignment:
    ranks: LaunchConfig
    folder: Path  # holds the pickled call and the file store
    environment: dict[str, str]  # the fork server's own dates from the first launch

    @property
    def call_file(self) -> Path:
        return self.folder / "call"


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):  # cloudpickle drops the file's name, and a traceback would show no lines
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def dumps(value: Any) -> bytes:
    """Pickle a value with cloudpickle, which takes the functions of a script or a notebook too."""
    buffer = io.BytesIO()
    _Pickler(buffer).dump(value)
    return buffer.getvalue()


@guarded_streams()
def serve(assignment: Assignment, index: int, launcher: Connection) -> NoReturn:
    stop, sending, joined = StopRequest(), threading.Lock(), threading.Event()
    for number in STOP_SIGNALS:
        signal.signal(
            number, (lambda number, frame: stop.request(number)) if assignment.ranks.graceful else signal.SIG_DFL
        )
    threading.Thread(target=_listen, args=(launcher, stop, assignment.folder, joined), daemon=True).start()

    def send(kind: str, value: Any) -> None:
        message = dumps((kind, value))
        with sending:
            launcher.send_bytes(message)

    try:
        _prepare_process(assignment)
        if assignment.ranks.kind == "gpu":
            expand_segments()  # before the call is unpickled, as its arguments may lie on a GPU
        function, args = pickle.loads(assignment.call_file.read_bytes())
        device = take_device(assignment.ranks.kind, index)
        join_group(assignment.ranks, index, f"file://{assignment.folder / 'store'}")
        joined.set()
        with running(
            assignment.ranks, Rank(index, assignment.ranks.count, device, partial(send, "event"), stop)
        ) as rank:
            outcome = function(rank, *args)
        _flush()
        send("result", outcome)
    except BaseException as error:
        _flush()
        send("failure", describe_failure(index, error))
    # Leaving now would break connections that slower peers still read from. The launcher ends all ranks together.
    while True:
        signal.pause()


def _prepare_process(assignment: Assignment) -> None:
    os.environ.clear()
    os.environ.update(
        {name: value for name, value in assignment.environment.items() if name not in _TORCHRUN_VARIABLES}
    )
    os.environ.update(GLOO_SOCKET_IFNAME=LOOPBACK, NCCL_SOCKET_IFNAME=LOOPBACK)
    if not assignment.ranks.keep_stdout:
        os.dup2(2, 1)
    if assignment.ranks.kind == "cpu" and assignment.ranks.count > 1:
        # A thread that wakes then no longer preempts the one that woke it. Otherwise gloo's event loop spins on a lock
        # whose holder it displaced, which triples a collective's latency, and its workers free their buffers late.
        with suppress(AttributeError, OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    import torch

    torch.set_num_threads(assignment.ranks.threads_each)


def _listen(launcher: Connection, stop: StopRequest, folder: Path, joined: threading.Event) -> NoReturn:
    """Take stop requests, and end this rank when the launcher is gone, however it went."""
    with suppress(EOFError, OSError):
        while True:
            stop.request(launcher.recv())
    # torch's file store waits minutes for a missing folder, holding the GIL, so a rank on its way there could not end.
    # Until all have met, the folder is left for the next launch to clear.
    if joined.is_set():
        shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
