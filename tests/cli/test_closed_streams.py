"""A command does its work and keeps its exit status when nobody reads its output."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

COMMAND = [sys.executable, "-m", "shardwise"]
FITS = "plan tiny-llama --task train --on a100 --seq 64 --batch 1"


@pytest.fixture(params=["pipe", "descriptor", "terminal"])
def unread(request, tmp_path):
    """Runs a command whose stdout and stderr are closed in one of three ways, and returns its exit status."""

    def run(line, **environment):
        command, options = [*COMMAND, *line.split()], {"cwd": tmp_path, "env": os.environ | environment}
        if request.param == "descriptor":
            return subprocess.run(["sh", "-c", 'exec "$@" >&- 2>&-', "sh", *command], **options).returncode
        reader, writer = os.pipe() if request.param == "pipe" else os.openpty()
        os.close(reader)
        with os.fdopen(writer, "wb") as stream:
            return subprocess.run(command, stdout=stream, stderr=stream, **options).returncode

    return run


def test_every_file_is_written(unread, tmp_path):
    assert unread(f"{FITS} -o p.json --export out") == 0
    assert json.loads((tmp_path / "p.json").read_text())["kind"] == "training-plan"
    assert (tmp_path / "out" / "accelerate.yaml").is_file()


def test_the_exit_status_is_the_verdicts(unread):
    assert unread("estimate llama-3.1-70b --task generate --on 4090 --json", PYTHONIOENCODING="ascii") == 1
    assert unread("estimate ./no-such-model") == 2
    assert unread(f"{FITS} -o /dev/stdout") == 0


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_fails_the_command_under_stdout_and_not_under_stderr(tmp_path):
    command = [*COMMAND, *FITS.split(), "-o", tmp_path / "p.json"]
    with Path("/dev/full").open("w") as full:
        lost = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
        assert (lost.returncode, "No space left" in lost.stderr) == (4, True)
        assert subprocess.run(command, stdout=subprocess.PIPE, stderr=full).returncode == 0
