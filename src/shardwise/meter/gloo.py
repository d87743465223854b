"""Keeps gloo's threads from adding chance to a metered peak.

The thread that ran a collective wakes its waiter first, and lets go of the tensors after that. On a busy machine it
may lose the core between the two, and a gathered layer then outlives its use for as long as the scheduler pleases.
"""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch.distributed as dist

_THREAD_NAME = "pt_gloo_runloop"
_PAUSE_SECONDS = 1e-4


@contextlib.contextmanager
def prompt_frees() -> Iterator[None]:
    """Make each wait for a collective last until gloo's threads sleep again. Only Linux shows that."""
    threads = [stat for stat in Path("/proc/self/task").glob("*/stat") if f"({_THREAD_NAME})" in _read(stat)]
    if not threads:
        yield
        return
    wait = dist.Work.wait

    def wait_for_frees(work: dist.Work, *args: Any, **kwargs: Any) -> bool:
        done = wait(work, *args, **kwargs)
        while any(f"({_THREAD_NAME}) R" in _read(stat) for stat in threads):
            time.sleep(_PAUSE_SECONDS)
        return done

    dist.Work.wait = wait_for_frees  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        dist.Work.wait = wait  # type: ignore[method-assign]


def _read(stat: Path) -> str:
    try:
        return stat.read_text(errors="replace")
    except OSError:  # the thread has ended
        return ""
