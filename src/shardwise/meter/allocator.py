"""Reads the running total of torch's CPU allocator. This layer's private torch APIs are here (tried on torch 2.13).

The profiler alone sees only its own thread, and only blocks that were allocated while it ran. That loses the frees on
gloo's threads, which under FSDP2 are whole gathered layers. But the allocator can keep a process-wide ledger, whose
total rides on every profiler event. Python has no switch for it, so it is reached through libc10's exported symbols.
Where those are absent, the total is the profiler's own, which can only be too high.
"""

import contextlib
import ctypes
import functools
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch._C import _autograd, _profiler

from shardwise.spec.errors import RunError

_MARK = "shardwise: "
_LOG_ERRORS_ONLY = 2  # c10's GLOG_ERROR
_KINETO_SILENT = "6"  # one past libkineto's highest level


class AllocatorReading(NamedTuple):
    phase: str
    change_bytes: int  # since the recording began


class _AllocatorLog:
    """The allocator log binds `c10::ProfiledCPUMemoryReporter`, and the flags that govern it, through ctypes."""

    def __init__(self) -> None:
        library = ctypes.CDLL(str(next((Path(torch.__file__).parent / "lib").glob("libc10.[sd]*"))))
        self.enabled = ctypes.c_bool.in_dll(library, "FLAGS_caffe2_report_cpu_memory_usage")
        self.log_level = ctypes.c_int.in_dll(library, "FLAGS_caffe2_log_level")
        reporter = ctypes.CFUNCTYPE(ctypes.c_void_p)(("_ZN3c1025profiledCPUMemoryReporterEv", library))()
        new = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)
        self.add = functools.partial(new(("_ZN3c1025ProfiledCPUMemoryReporter3NewEPvm", library)), reporter)


@functools.cache
def _ledger() -> _AllocatorLog | None:
    try:
        return _AllocatorLog()
    except (OSError, ValueError, AttributeError, StopIteration):
        return None


@contextlib.contextmanager
def _ledger_open(blocks: Mapping[int, int]) -> Iterator[None]:
    if (ledger := _ledger()) is None:
        yield
        return
    before = ledger.enabled.value, ledger.log_level.value
    ledger.enabled.value, ledger.log_level.value = True, max(_LOG_ERRORS_ONLY, before[1])  # it logs every block
    try:
        for address, size_bytes in blocks.items():
            ledger.add(address, size_bytes)
        yield
    finally:
        ledger.enabled.value, ledger.log_level.value = before


@contextlib.contextmanager
def recording(blocks: Mapping[int, int]) -> Iterator[list[AllocatorReading]]:
    """Yield a list that, afterwards, holds a reading for every allocation and mark.

    `blocks` gives the size of each existing block by its address, so that freeing one is noticed.
    """
    if _autograd._profiler_enabled():
        raise RunError("memory cannot be measured while torch's profiler is running", "stop the profiler first")
    os.environ.setdefault("KINETO_LOG_LEVEL", _KINETO_SILENT)
    activities = {_profiler.ProfilerActivity.CPU}
    config = torch.autograd.profiler.profile(profile_memory=True, use_kineto=True).config()
    readings: list[AllocatorReading] = []
    with _ledger_open(blocks):
        _autograd._prepare_profiler(config, activities)
        # Marks only: recording every operator costs more time and memory than a small model's step.
        _autograd._enable_profiler(config, activities, {_profiler.RecordScope.USER_SCOPE})  # type: ignore[call-arg]
        try:
            mark("")
            yield readings
        finally:
            result = _autograd._disable_profiler()
    readings.extend(_readings(result.experimental_event_tree()))


def mark(phase: str) -> None:
    with torch.autograd.profiler.record_function(_MARK + phase):
        torch.empty(1, dtype=torch.uint8, device="cpu")  # its events carry the total at this moment


def _readings(roots: list[Any]) -> Iterator[AllocatorReading]:
    events, pending = [], list(roots)
    while pending:
        event = pending.pop()
        if event.tag == _profiler._EventType.Allocation:
            if event.extra_fields.device.type == "cpu":
                events.append((event.start_time_ns, 1, event.extra_fields))
        elif event.name.startswith(_MARK):
            events.append((event.start_time_ns, 0, event.name.removeprefix(_MARK)))
        pending.extend(event.children)
    phase, origin, marked = "", None, False
    for _, is_block, detail in sorted(events, key=lambda event: event[:2]):
        if not is_block:
            phase, marked = detail, True
        elif detail.alloc_size > 0:
            total = detail.total_allocated
            if marked and detail.alloc_size == 1:  # the byte that `mark` allocates does not count
                total -= 1
            origin = total if origin is None else origin
            marked = False
            yield AllocatorReading(phase, total - origin)


def bucket_bytes(reducer: Any) -> int:
    """Return the bytes of DistributedDataParallel's gradient buckets, which live in C++ alone."""
    return sum(bucket.buffer().nbytes for bucket in reducer._get_zeros_like_grad_buckets())
