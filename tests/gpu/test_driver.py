"""The driver of the GPU checks, on checks that need no GPU."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from gpu_checks.driver import Check, Driver

ROOT = Path(__file__).resolve().parents[2]
HEAD = "import os, subprocess, sys, time; from gpu_checks.findings import *\n"


def check(name, program, seconds=60, **options):
    return Check(name, ["-c", HEAD + program], seconds, **options)


def run(out, *checks, seconds=300):
    passed = Driver(out, os.environ | {"PYTHONPATH": str(ROOT)}, rehearsal=True).run(checks, seconds)
    rows = [json.loads(line) for line in (out / "results.jsonl").read_text().splitlines()]
    return passed, rows


def test_checks_run_in_order_and_outlive_those_that_fail(tmp_path, capsys):
    passed, rows = run(
        tmp_path,
        check("wrong", "with finding('a') as f: f['peak_bytes'] = 2**21; assert 0, 'too high'\nrecord('b', 'passed')"),
        check("crash", "record('c', 'passed'); print('last words', flush=True); os._exit(9)"),
        check("idle", "pass"),
        check("last", "record('d', 'measured', seen=len(open(os.environ[RESULTS]).readlines()))"),
    )
    assert not passed
    assert [(row["check"], row["status"]) for row in rows] == [
        *[("wrong", "failed"), ("wrong", "passed"), ("crash", "passed"), ("crash", "failed")],
        *[("idle", "failed"), ("last", "measured")],
    ]
    assert rows[-1]["seen"] == 5  # each was written as it came
    assert "last words" in rows[3]["error"]
    assert not any(row["on_gpu"] for row in rows)
    assert "peak 2 MiB, error AssertionError: too high" in capsys.readouterr().out
    assert "Traceback" in (tmp_path / "log.txt").read_text()


def test_a_check_that_hangs_is_stopped_with_its_ranks_and_keeps_its_findings(tmp_path):
    hangs = "record('rank', 'measured', pid=subprocess.Popen(['sleep', '60']).pid); time.sleep(60)"
    passed, rows = run(tmp_path, check("hang", hangs, 2), check("next", "record('a', 'passed')"))
    assert not passed
    assert [row["status"] for row in rows] == ["measured", "failed", "passed"]
    for _ in range(100):
        if not psutil.pid_exists(rows[0]["pid"]) or psutil.Process(rows[0]["pid"]).status() == psutil.STATUS_ZOMBIE:
            return
        time.sleep(0.05)
    pytest.fail("the rank lives on")


@pytest.mark.parametrize("optional", [False, True])
def test_only_an_optional_check_may_be_left_for_want_of_time(tmp_path, optional):
    passed, rows = run(tmp_path, check("late", "record('a', 'passed')", optional=optional), seconds=0)
    assert (passed, [row["status"] for row in rows]) == (optional, ["skipped" if optional else "failed"])


def test_nothing_follows_a_vital_check_that_could_not_start(tmp_path):
    _, rows = run(tmp_path, check("machine", "sys.exit('no GPU')", vital=True), check("next", "record('a', 'passed')"))
    assert [row["check"] for row in rows] == ["machine"]


def test_a_rehearsal_reaches_fsdp2_on_one_rank(tmp_path):
    """This check leans on the engine's inner names, so it is the one that would rot unseen."""
    command = [sys.executable, ROOT / "scripts/dev.py", "gpu", "training", "--rehearse", "--out", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "passed   training: FSDP2" in done.stdout
    assert "no figure is of a GPU" in done.stdout
    assert '"torch":' in (tmp_path / "results.jsonl").read_text()
