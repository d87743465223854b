"""Runs the suite's tests that are marked `gpu`, and records each as it ends. In a rehearsal all of them skip."""

import sys
from pathlib import Path

import pytest

from gpu_checks.findings import record

TESTS = Path(__file__).resolve().parents[2] / "tests"


class Recorder:
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            self._fail(report)
        elif report.skipped or report.when == "call":
            record(report.nodeid, "skipped" if report.skipped else "passed", quiet=True, seconds=report.duration)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._fail(report)

    def _fail(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        print(f"\n{report.nodeid}\n{report.longreprtext}")  # now, since pytest's summary is lost if it is stopped
        errors = [line[1:].strip() for line in report.longreprtext.splitlines() if line.startswith("E ")]
        record(report.nodeid, "failed", error=" ".join(errors[:3]))


def main() -> int:
    files = sorted(str(file) for file in TESTS.rglob("test_*.py") if "mark.gpu" in file.read_text(encoding="utf-8"))
    flags = [
        "-m",
        "gpu",
        "-q",
        "--tb=short",
        "--no-summary",
        "--continue-on-collection-errors",
        "-p",
        "no:cacheprovider",
    ]
    return pytest.main([*flags, *files], plugins=[Recorder()])


if __name__ == "__main__":
    sys.exit(main())
