"""Keeps work going when nobody reads stdout or stderr any more: a closed pipe or descriptor, or a hung-up terminal."""

import errno
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from typing import Any

READER_GONE = frozenset({errno.EPIPE, errno.ECONNRESET, errno.EBADF, errno.EIO})  # EIO is a hung-up terminal's


class GuardedStream:
    """A guarded stream discards its output once its reader is gone.

    Any other failure, such as a full disk, is raised only if the stream `holds_results`.
    """

    def __init__(self, stream: Any, *, holds_results: bool = False) -> None:
        self._stream = stream
        self._holds_results = holds_results

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    @property
    def buffer(self) -> "GuardedStream":
        return GuardedStream(self._stream.buffer, holds_results=self._holds_results)

    def write(self, data: Any) -> int:
        with self._guard():
            self._stream.write(data)
        return len(data)

    def flush(self) -> None:
        with self._guard():
            self._stream.flush()

    @contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            _point_at_null(self._stream.fileno())  # or Python's last flush fails too, and sets the exit status
            if self._holds_results and error.errno not in READER_GONE:
                raise


@contextmanager
def guarded_streams() -> Iterator[None]:
    """Guard `sys.stdout` and `sys.stderr`, whoever writes to them."""
    for descriptor in (0, 1, 2):
        try:
            os.fstat(descriptor)
        except OSError:  # the next file to be opened would take its number, and with it whatever is printed
            _point_at_null(descriptor)
    with ExitStack() as stack:
        for stream, redirect in ((sys.stdout, redirect_stdout), (sys.stderr, redirect_stderr)):
            if stream is None:
                stream = stack.enter_context(open(os.devnull, "w", encoding="utf-8"))  # noqa: PTH123 (no file's path)
            guarded: Any = GuardedStream(stream, holds_results=redirect is redirect_stdout)
            stack.enter_context(redirect(guarded))
            stack.callback(guarded.flush)
        yield


@contextmanager
def ignoring_hangup() -> Iterator[None]:
    """Outlive the terminal, as under `nohup`. Processes that start meanwhile inherit this."""
    with ExitStack() as stack:
        if sys.platform != "win32" and threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGHUP, signal.signal(signal.SIGHUP, signal.SIG_IGN))
        yield


def _point_at_null(descriptor: int) -> None:
    null = os.open(os.devnull, os.O_RDWR)
    if null == descriptor:
        os.set_inheritable(null, True)
    else:
        os.dup2(null, descriptor)
        os.close(null)
