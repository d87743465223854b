"""Runs a function on every rank: in this process, in local processes, or as one of torchrun's."""

import atexit
import os
import signal
import sys
from collections.abc import Callable
from contextlib import ExitStack, redirect_stdout
from typing import TYPE_CHECKING, Any, TypeVar

from shardwise.launcher.allocator import expand_segments, expanding_segments
from shardwise.launcher.failure import describe_failure, lost_peer
from shardwise.launcher.rank import (
    STOP_SIGNALS,
    LaunchConfig,
    Rank,
    StopRequest,
    from_all_ranks,
    is_main,
    join_group,
    launched_device,
    local_index,
    on_stop_signal,
    running,
    take_device,
    torchrun_world,
)
from shardwise.launcher.supervisor import Supervisor
from shardwise.launcher.worker import Assignment, dumps
from shardwise.spec.drafts import scratch_folder
from shardwise.spec.errors import InputError, ShardwiseError
from shardwise.spec.streams import guarded_streams

if TYPE_CHECKING:
    import torch

__all__ = ["LaunchConfig", "Rank", "is_main", "launch", "own_device", "torchrun_world"]

Result = TypeVar("Result")
OnEvent = Callable[[Any], None]


def launch(
    function: Callable[..., Result], *args: Any, ranks: LaunchConfig, on_event: OnEvent | None = None
) -> list[Result]:
    """Call `function(rank, *args)` on each rank, and return the results in rank order.

    A single rank runs in this process, with no process group. Our own errors come back as they were raised; any
    other failure becomes a `RunError` that names the first rank to fail.
    """
    emit = on_event or (lambda event: None)
    if torchrun_world() is not None or (ranks.count == 1 and not ranks.isolate):
        with guarded_streams():
            return _run_here(function, args, ranks, emit)
    with guarded_streams(), scratch_folder("shardwise-") as folder:
        assignment = Assignment(ranks.replace(timeout_seconds=ranks.timeout), folder, dict(os.environ))
        assignment.call_file.write_bytes(dumps((function, args)))
        home = getattr(function, "__module__", None) or ""
        return Supervisor(assignment, emit).run(preload=[home] if home.startswith("shardwise.") else [])


def own_device() -> "torch.device":
    """Return this process's device, however it was started. Under torchrun, join the other ranks if it has not."""
    import torch
    import torch.distributed as dist

    if (device := launched_device()) is not None:
        return device
    on_gpu = torch.cuda.is_available() and (not dist.is_initialized() or "nccl" in dist.get_backend_config())
    if on_gpu:
        expand_segments()  # for good, as the caller's own loop goes on allocating
    if world := torchrun_world():
        ranks = LaunchConfig(count=world[1], kind="gpu" if on_gpu else "cpu")
        _join_torchrun(ranks)
        return take_device(ranks.kind, local_index())
    return take_device("gpu", torch.cuda.current_device()) if on_gpu else torch.device("cpu")


def _join_torchrun(ranks: LaunchConfig) -> int:
    """Join the ranks that torchrun started, if this process has not yet, and return its rank."""
    import torch.distributed as dist

    world = torchrun_world()
    assert world is not None
    if world[1] != ranks.count:
        raise InputError(
            f"torchrun started {world[1]} ranks, and this set-up has {ranks.count}",
            f"make --nnodes × --nproc-per-node equal {ranks.count}, or plan for {world[1]} devices",
        )
    if not dist.is_initialized():
        take_device(ranks.kind, local_index())
        join_group(ranks, world[0])
        atexit.register(_leave_group)
    return world[0]


def _leave_group() -> None:
    import torch.distributed as dist

    if dist.is_initialized():
        dist.destroy_process_group()


def _run_here(
    function: Callable[..., Result], args: tuple[Any, ...], ranks: LaunchConfig, emit: OnEvent
) -> list[Result]:
    import torch

    stop = StopRequest()

    def interrupt(number: int) -> None:
        # torchrun repeats the terminal's Ctrl-C, so there a second signal does not mean "at once".
        if stop.signal and ranks.count == 1:
            raise KeyboardInterrupt
        stop.request(number)

    index = _join_torchrun(ranks) if torchrun_world() else 0
    with ExitStack() as stack:
        if ranks.graceful:
            # torchrun passes a hang-up on, and kills its ranks soon after: all that they can do is save.
            signals = (*STOP_SIGNALS, signal.SIGHUP) if torchrun_world() else STOP_SIGNALS
            stack.enter_context(on_stop_signal(interrupt, signals))
        if not ranks.keep_stdout:
            stack.enter_context(redirect_stdout(sys.stderr))
        if ranks.threads:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(ranks.threads)
        rank = Rank(index, ranks.count, take_device(ranks.kind, local_index()), emit, stop)
        if ranks.kind == "gpu":
            stack.enter_context(expanding_segments())
        stack.enter_context(running(ranks, rank))
        try:
            own = function(rank, *args)
            return from_all_ranks(own) if ranks.count > 1 else [own]
        except Exception as error:
            atexit.unregister(_leave_group)  # it could wait for ever on peers that are stuck
            if isinstance(error, ShardwiseError):
                raise
            if ranks.count > 1 and (lost := lost_peer(error, ranks.timeout)):
                raise lost from error
            raise describe_failure(index, error).error from error
