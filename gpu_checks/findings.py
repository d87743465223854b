"""Appends findings to the results file, one JSON line each, so that a check that dies loses none that it had made."""

import json
import os
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

# What the driver tells a check.
RESULTS, CHECK, REHEARSAL = "SHARDWISE_RESULTS", "SHARDWISE_CHECK", "SHARDWISE_REHEARSAL"

# measured: a figure with no limit to hold it to.
Status = Literal["passed", "failed", "measured", "skipped"]
Figures = dict[str, Any]

_MOST_ERROR_CHARACTERS = 600


def append(file: Path, check: str, name: str, status: Status, figures: Figures, *, rehearsal: bool) -> None:
    row = {"check": check, "name": name, "status": status, "on_gpu": not rehearsal, **figures}
    with file.open("a", encoding="utf-8") as stream:
        stream.write(json.dumps(row, default=str) + "\n")


def record(name: str, status: Status, **figures: Any) -> None:
    append(Path(os.environ[RESULTS]), os.environ[CHECK], name, status, figures, rehearsal=REHEARSAL in os.environ)


@contextmanager
def finding(name: str, status: Status = "passed") -> Iterator[Figures]:
    """Record the figures that the block gathers. If it raises, it has failed, and the check goes on to the next."""
    figures: Figures = {}
    start = time.monotonic()
    try:
        yield figures
    except Exception as error:
        traceback.print_exc()
        status, figures["error"] = "failed", f"{type(error).__name__}: {error}"[:_MOST_ERROR_CHARACTERS]
    record(name, status, **figures, seconds=round(time.monotonic() - start, 1))
