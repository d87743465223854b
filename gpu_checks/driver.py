"""Runs checks in order, each in its own process and within its time, and shows their findings as they come."""

import json
import os
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gpu_checks import findings

_POLL_SECONDS = 0.1
_MOST_LINE_CHARACTERS = 240


@dataclass(frozen=True)
class Check:
    name: str
    arguments: Sequence[str]  # Python's
    seconds: float  # after which it is taken to hang
    environment: Mapping[str, str] = field(default_factory=dict)
    optional: bool = False  # the run may pass without the time for it
    vital: bool = False  # if it records nothing, the others could not run either


class Driver:
    """A driver keeps `results.jsonl` and `log.txt` in a folder. Both are whole at any moment."""

    def __init__(self, out: Path, environment: Mapping[str, str], *, rehearsal: bool) -> None:
        out.mkdir(parents=True, exist_ok=True)
        self.results, self.log = out / "results.jsonl", out / "log.txt"
        self.results.write_bytes(b"")
        self.log.write_bytes(b"")
        self.rows: list[dict[str, Any]] = []
        self._rehearsal = rehearsal
        self._environment = {**environment, findings.RESULTS: str(self.results)}
        self._environment |= {findings.REHEARSAL: "1"} if rehearsal else {}

    def run(self, checks: Sequence[Check], seconds: float) -> bool:
        """Run `checks` within `seconds`, and say whether nothing failed."""
        deadline = time.monotonic() + seconds
        for check in checks:
            if not self._run(check, deadline) and check.vital:
                break
        failed = [row for row in self.rows if row["status"] == "failed"]
        counts = ", ".join(f"{count} {status}" for status, count in Counter(r["status"] for r in self.rows).items())
        print(f"\n{'Rehearsed on the CPU; no figure is of a GPU. ' * self._rehearsal}{counts}.")
        print(*(_line(row) for row in failed), f"See {self.results} and {self.log}", sep="\n", flush=True)
        return not failed

    def _run(self, check: Check, deadline: float) -> bool:
        """Run one check, and say whether it recorded anything."""
        start, before = time.monotonic(), len(self.rows)
        limit = min(check.seconds, deadline - start)
        status = self._wait(check, start + limit) if limit > 0 else None
        self._show_new()
        own = self.rows[before:]
        if status is None and limit < check.seconds:
            self._end(check, "skipped" if check.optional else "failed", "the run's time was up")
        elif status is None:
            self._end(check, "failed", f"it was stopped after {check.seconds:g} s")
        elif not own or (status and not any(row["status"] == "failed" for row in own)):
            last = self.log.read_text(encoding="utf-8", errors="replace").strip().rpartition("\n")[2]
            self._end(check, "failed", f"it ended with status {status} after {len(own)} findings: {last}")
        print(f"{'':9}{check.name} took {time.monotonic() - start:.0f} s", flush=True)
        return bool(own)

    def _wait(self, check: Check, until: float) -> int | None:
        """Return the check's exit status, or None if its time ran out."""
        with self.log.open("ab", buffering=0) as log:
            log.write(f"\n===== {check.name} =====\n".encode())
            process = subprocess.Popen(
                [sys.executable, *check.arguments],
                env={**self._environment, **check.environment, findings.CHECK: check.name},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        try:
            while process.poll() is None and time.monotonic() < until:
                time.sleep(_POLL_SECONDS)
                self._show_new()
            return process.poll()
        finally:
            with suppress(ProcessLookupError):  # its ranks too, which would keep their memory on the GPU
                os.killpg(process.pid, signal.SIGKILL)
            with suppress(subprocess.TimeoutExpired):  # one that is stuck in the driver cannot be killed
                process.wait(10)

    def _end(self, check: Check, status: findings.Status, reason: str) -> None:
        findings.append(self.results, check.name, "the check", status, {"error": reason}, rehearsal=self._rehearsal)
        self._show_new()

    def _show_new(self) -> None:
        *whole_lines, _ = self.results.read_text(encoding="utf-8").split("\n")
        for line in whole_lines[len(self.rows) :]:
            self.rows.append(row := json.loads(line))
            if not row.get("quiet"):
                print(_line(row), flush=True)


def _line(row: Mapping[str, Any]) -> str:
    figures = (_figure(key, value) for key, value in row.items() if key not in ("check", "name", "status", "on_gpu"))
    text = f"{row['status']:9}{row['check']}: {row['name']}  {', '.join(filter(None, figures))}"
    return " ".join(text.split("\n"))[:_MOST_LINE_CHARACTERS]


def _figure(key: str, value: Any) -> str:
    if key == "seconds" or value is None or isinstance(value, dict):
        return ""
    if key.endswith("_bytes"):
        return f"{key.removesuffix('_bytes')} {value / 2**20:,.0f} MiB"
    return f"{key} {value:.3g}" if isinstance(value, float) else f"{key} {value}"
