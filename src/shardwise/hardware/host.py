"""Detects this machine's processor, RAM and disk, within the limits of its container."""

import functools
import os
from collections.abc import Iterator
from pathlib import Path

from shardwise.spec.commands.detection import FoundHost
from shardwise.spec.paths import cache_folder


def find_host(root: Path = Path("/")) -> FoundHost:
    """Detect the cores and RAM that this process may use. `root` is where `proc` and `sys` are looked for."""
    import psutil

    memory = psutil.virtual_memory()
    total, free = memory.total, memory.available
    threads = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores, limited = float(threads), False
    for folder in _control_groups(root):
        if (limit := _number(folder, "memory.max", "memory.limit_in_bytes")) and limit < memory.total:
            total, free, limited = min(total, limit), min(free, max(0, limit - _held(folder))), True
        if (quota := _cpu_quota(folder)) and quota < cores:
            cores, limited = quota, True
    return FoundHost(name=processor_name(), cores=cores, total_bytes=total, free_bytes=free, limited=limited)


@functools.cache
def processor_name() -> str:
    for line in _text(Path("/proc/cpuinfo")).splitlines():
        if line.startswith("model name"):
            return " ".join(line.partition(":")[2].split())
    import platform

    return platform.processor() or platform.machine() or "CPU"


def disk_bytes() -> tuple[int, int]:
    """Return the size and the free space of the disk that holds our cache."""
    import shutil

    folder = cache_folder().absolute()
    usage = shutil.disk_usage(next(path for path in (folder, *folder.parents) if os.access(path, os.F_OK)))
    return usage.total, usage.free


def _control_groups(root: Path) -> Iterator[Path]:
    """Yield the folders of this process's cgroups (v1 or v2) and of all above them, since any may set a limit."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, group = (*line.split(":", 2), "", "")[:3]
        if not controllers or {"memory", "cpu"} & set(controllers.split(",")):
            inner = Path(group.strip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / part for part in (inner, *inner.parents))


def _held(folder: Path) -> int:
    """Return the bytes that the cgroup uses, less the file cache that the kernel would drop to make room."""
    stat = dict(line.split(" ", 1) for line in _text(folder / "memory.stat").splitlines() if " " in line)
    cache = sum(int(stat.get(f"total_{key}", stat.get(key, 0))) for key in ("inactive_file", "active_file"))
    return max(0, (_number(folder, "memory.current", "memory.usage_in_bytes") or 0) - cache)


def _cpu_quota(folder: Path) -> float | None:
    fields = (
        _text(folder / "cpu.max") or f"{_text(folder / 'cpu.cfs_quota_us')} {_text(folder / 'cpu.cfs_period_us')}"
    ).split()
    if len(fields) == 2 and all(field.isdigit() and int(field) for field in fields):
        return int(fields[0]) / int(fields[1])
    return None


def _number(folder: Path, *names: str) -> int | None:
    return next((int(text) for name in names if (text := _text(folder / name).strip()).isdigit()), None)


def _text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""
