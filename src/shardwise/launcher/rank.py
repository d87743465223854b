"""Defines what one rank knows of its job, and how it joins the others."""

import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from functools import lru_cache
from typing import TYPE_CHECKING, Any, TypeVar

import psutil

from shardwise.launcher.gpu_support import require_usable_gpus
from shardwise.spec.errors import InputError
from shardwise.spec.hardware import DeviceKind
from shardwise.spec.record import Record
from shardwise.spec.units import parse_number

if TYPE_CHECKING:
    import torch
    from torch.distributed import ProcessGroup

Value = TypeVar("Value")

DEFAULT_TIMEOUT_SECONDS = 600.0  # torch's own default for NCCL
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class LaunchConfig(Record, frozen=True, kw_only=True):
    """A launch config says how many processes to run, on what kind of device, and how they wait and stop."""

    count: int = 1
    kind: DeviceKind = "cpu"
    threads: int | None = None  # for each; by default an equal share of the cores
    timeout_seconds: float | None = None  # how long a rank waits for another
    isolate: bool = False  # even a single rank gets a process of its own
    graceful: bool = False  # the first SIGTERM or Ctrl-C only sets `Rank.should_stop`
    keep_stdout: bool = False  # otherwise what ranks print goes to stderr

    @property
    def timeout(self) -> float:
        text = os.environ.get("SHARDWISE_TIMEOUT")
        given = self.timeout_seconds or (parse_number(text, "SHARDWISE_TIMEOUT", example="1800") if text else None)
        return given or DEFAULT_TIMEOUT_SECONDS

    @property
    def threads_each(self) -> int:
        limit = os.environ.get("OMP_NUM_THREADS", "")
        cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
        if hasattr(os, "sched_getaffinity"):
            cores = min(cores, len(os.sched_getaffinity(0)))
        return self.threads or (int(limit) if limit.isdecimal() else cores // self.count) or 1


@dataclass
class StopRequest:
    """A stop request remembers the first signal that asked a rank to stop."""

    signal: int = 0  # the one that made it; 0 until then

    def request(self, number: int) -> None:
        self.signal = self.signal or number


@dataclass(frozen=True)
class Rank:
    """A rank is one process of a job, and the first argument of a launched function."""

    index: int
    count: int
    device: "torch.device"
    emit: Callable[[Any], None] = field(repr=False)  # hands an event to the launcher's `on_event`
    stop: StopRequest = field(repr=False, default_factory=StopRequest)

    @property
    def stop_signal(self) -> int | None:
        """Return the signal that asked for a stop, if any. All ranks know it once `should_stop` has said yes."""
        return self.stop.signal or None

    def should_stop(self) -> bool:
        """Say whether any rank was asked to stop. All ranks must call it together, and get the same answer."""
        signal_number = int(self.highest(self.stop.signal))
        self.stop.request(signal_number)
        return bool(signal_number)

    def highest(self, value: float) -> float:
        """Return the highest of all ranks' values. All must call it together, so it is a barrier too."""
        if self.count == 1:
            return value
        import torch
        import torch.distributed as dist

        shared = torch.tensor(value, dtype=torch.float64)
        dist.all_reduce(shared, dist.ReduceOp.MAX, group=host_group())
        return shared.item()


def torchrun_world() -> tuple[int, int] | None:
    """Return this process's rank and the world size, if torchrun or its like started it."""
    if not all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")):
        return None
    rank, world = os.environ["RANK"], os.environ["WORLD_SIZE"]
    if not (rank.isdecimal() and world.isdecimal() and int(rank) < int(world)):
        raise InputError(f"RANK={rank} is not one of WORLD_SIZE={world} ranks", "unset both, or start with torchrun")
    return int(rank), int(world)


def is_main() -> bool:
    """Say whether this process speaks for the job. Under torchrun only rank 0 does."""
    world = torchrun_world()
    return world is None or world[0] == 0


def local_index() -> int:
    """Return this process's place among the ranks that torchrun started on this machine."""
    return int(os.environ.get("LOCAL_RANK", "0")) if torchrun_world() else 0


def take_device(kind: DeviceKind, index: int) -> "torch.device":
    import torch

    if kind != "gpu":
        return torch.device("cpu")
    require_usable_gpus([index])
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def join_group(ranks: LaunchConfig, index: int, address: str = "env://") -> None:
    """Start the default process group. CPU tensors go over gloo on GPUs too."""
    import torch
    import torch.distributed as dist

    # torchrun's group is made once, and a later launch in the same process may be for its GPUs.
    may_use_gpus = ranks.kind == "gpu" or (address == "env://" and torch.cuda.is_available())
    backend = "cpu:gloo,cuda:nccl" if may_use_gpus and dist.is_nccl_available() else "gloo"
    timeout = timedelta(seconds=ranks.timeout)
    dist.init_process_group(backend, init_method=address, rank=index, world_size=ranks.count, timeout=timeout)


def backend_of(device_type: str, group: "ProcessGroup | None" = None) -> str | None:
    """Return the backend by which a group, or the default one, carries a kind of device's tensors, if it can."""
    import torch.distributed as dist

    pairs = (pair.partition(":") for pair in dist.get_backend_config(group).split(","))
    return next((backend for device, _, backend in pairs if device == device_type), None)


def backend_for(device_type: str) -> str | None:
    """Return the backend that a group needs for a kind of device, or None where the default group's will do.

    A default group that the caller made often has NCCL alone.
    """
    import torch.distributed as dist

    if device_type == "cuda":  # gloo takes CUDA tensors too, but cannot send them
        return "nccl" if backend_of("cuda") in (None, "gloo") and dist.is_nccl_available() else None
    return None if backend_of("cpu") else "gloo"


def host_group() -> "ProcessGroup | None":
    """Return the group of all ranks for CPU tensors and objects, or None for the default group. All must call it."""
    import torch.distributed as dist

    return _gloo_beside(dist.group.WORLD) if backend_for("cpu") else None


@lru_cache(maxsize=1)
def _gloo_beside(default: "ProcessGroup") -> "ProcessGroup":
    import torch.distributed as dist

    group: ProcessGroup = dist.new_group(backend="gloo", timeout=group_timeout())
    return group


def from_all_ranks(own: Value) -> list[Value]:
    """Return each rank's value, in rank order. All ranks must call it."""
    import torch.distributed as dist

    values = [own] * (dist.get_world_size() if dist.is_initialized() else 1)
    if len(values) > 1:
        dist.all_gather_object(values, own, group=host_group())
    return values


_running: list[tuple[LaunchConfig, Rank]] = []


@contextmanager
def running(ranks: LaunchConfig, rank: Rank) -> Iterator[Rank]:
    """Mark this process as a launched rank."""
    _running.append((ranks, rank))
    try:
        yield rank
    finally:
        _running.pop()


def launched_device() -> "torch.device | None":
    return _running[-1][1].device if _running else None


def group_timeout() -> timedelta | None:
    """Return the running job's timeout, which torch does not pass on from the default group to new ones."""
    return timedelta(seconds=_running[-1][0].timeout) if _running else None


@contextmanager
def on_stop_signal(handle: Callable[[int], None], signals: Sequence[int] = STOP_SIGNALS) -> Iterator[None]:
    """Call `handle` on Ctrl-C or SIGTERM. Only the main thread can: elsewhere this does nothing."""
    signals = signals if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, lambda number, frame: handle(number)) for number in signals}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
