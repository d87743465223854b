"""Tells a rank's own failure from the loss of another rank, and describes each."""

import re
import time
import traceback
from dataclasses import dataclass

from shardwise.launcher.out_of_memory import out_of_memory
from shardwise.spec.errors import RunError, ShardwiseError

# torch has no exception class for these: gloo, NCCL and the store each raise a RuntimeError in words of their own.
_TIMED_OUT = re.compile(r"timed out|timeout", re.IGNORECASE)
_DISCONNECTED = re.compile(
    r"connection (closed|reset|refused|was likely closed)|broken pipe|socket (closed|unexpectedly closed)"
    r"|remote process exited|ncclRemoteError",
    re.IGNORECASE,
)
_WAITED_FOR_PEER = re.compile(r"Timed out waiting \d+ms for (send|recv)|collective operation timeout|wait timeout")


@dataclass(frozen=True)
class Failure:
    rank: int
    at: float  # peers fail a moment after the rank that caused it
    error: ShardwiseError
    waiting: bool = False  # it only gave up on another rank


def describe_failure(index: int, error: BaseException) -> Failure:
    if isinstance(error, ShardwiseError):
        return Failure(index, time.monotonic(), error)
    if exhausted := out_of_memory(error, index):
        return Failure(index, time.monotonic(), exhausted)
    summary = f"{type(error).__name__}: {error}".strip().splitlines()[0]
    trace = "".join(traceback.format_exception(error)).rstrip()
    waiting = isinstance(error, RuntimeError) and bool(_TIMED_OUT.search(summary))
    return Failure(index, time.monotonic(), RunError(f"rank {index} failed: {summary}\n\n{trace}"), waiting)


def lost_peer(error: BaseException, timeout_seconds: float) -> RunError | None:
    """Return the error to show if this one only says that another rank is gone or silent."""
    cause: BaseException | None = error
    while isinstance(cause, RuntimeError):
        if _DISCONNECTED.search(str(cause)):
            return RunError(
                "a peer was lost: another rank was killed, failed or can no longer be reached",
                "the cause is in the output of that rank's node. `train --resume` carries on from the last checkpoint",
            )
        if _WAITED_FOR_PEER.search(str(cause)):
            return RunError(
                f"a peer was lost: another rank has not answered for {timeout_seconds:g} s",
                "see the output of the other nodes. If it was only slow, set SHARDWISE_TIMEOUT to more seconds",
            )
        cause = cause.__cause__
    return None
