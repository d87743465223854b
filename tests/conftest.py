import contextlib
import gc
import io
import json
import os
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import settings

from shardwise.cli.main import main

if "PYTEST_XDIST_WORKER" in os.environ:  # workers fill the cores, and a second thread each would only spin
    os.environ.setdefault("OMP_NUM_THREADS", "1")

NO_REFERENCE = "SHARDWISE_REFERENCE_DATA does not name the folder of reference configs and runs"

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")


def pytest_runtest_setup(item):
    if item.get_closest_marker("pinned"):
        for name, least in (("torch", "2.13"), ("transformers", "5.27")):
            pytest.importorskip(name, minversion=least)
    if item.get_closest_marker("gpu"):
        torch = pytest.importorskip("torch")
        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


def pytest_terminal_summary(terminalreporter):
    skipped = [report for report in terminalreporter.stats.get("skipped", ()) if NO_REFERENCE in str(report.longrepr)]
    if skipped:
        terminalreporter.write_line(f"{len(skipped)} tests against published figures were skipped: {NO_REFERENCE}")


@pytest.fixture(scope="session", autouse=True)
def private_home(tmp_path_factory):
    """Keeps the developer's own calibration, devices and caches out of the tests."""
    os.environ["SHARDWISE_HOME"] = str(tmp_path_factory.mktemp("home"))


@pytest.fixture(autouse=True)
def frozen_heap():
    """Hides what earlier tests left from the collector. Each meter would otherwise wait seconds for it."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def reference_data():
    folder = os.environ.get("SHARDWISE_REFERENCE_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip(NO_REFERENCE)
    return Path(folder)


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture(scope="session")
def cli():
    """Runs the command in this process: `cli("estimate", folder, "--seq", 64)`."""

    def run(*args):
        out, err = io.StringIO(), io.StringIO()
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            status = main([str(arg) for arg in args])
        return Result(status, out.getvalue(), err.getvalue())

    return run
