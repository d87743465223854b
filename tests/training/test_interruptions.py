"""Runs in processes of their own lose their reader, their terminal or a peer."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import psutil

from shardwise.launcher.launch import LaunchConfig, launch
from tests.training.runs import COMMAND, SEQ, saved_steps, train_args

SMALL = f"--seq {SEQ} --global-batch 4 --batch 2 --save-every 0"
# Makes stdout the controlling terminal, as a login does, and then becomes the command.
LOGIN = "import os, sys; os.login_tty(1); os.execv(sys.argv[1], sys.argv[1:])"


@contextmanager
def started(command, **options):
    with subprocess.Popen(command, **options) as job:
        try:
            yield job
        finally:
            kill_family(job)


def kill_family(job):
    if job.poll() is None:
        for process in (psutil.Process(job.pid), *psutil.Process(job.pid).children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                process.kill()


def logged_steps(out):
    return (out / "log.jsonl").read_bytes().count(b"\n") if (out / "log.jsonl").exists() else 0


def wait_for_steps(job, out, more):
    count, deadline = logged_steps(out) + more, time.monotonic() + 200
    while logged_steps(out) < count:
        assert job.poll() is None and time.monotonic() < deadline
        time.sleep(0.02)


def test_ctrl_c_through_tee_saves_and_exits_with_130(inputs, tmp_path):
    out = tmp_path / "run"
    command = [*COMMAND, *train_args(inputs, out, f"--on 2xcpu {SMALL} --steps 100000")]
    # A shell's background jobs, as this suite may be, hand on a SIGINT that is ignored.
    interruptible = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL), "stdout": subprocess.DEVNULL}
    with (
        started(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, process_group=0) as job,
        started(["tee", tmp_path / "log"], stdin=job.stdout, process_group=job.pid, **interruptible) as tee,
    ):
        job.stdout.close()
        wait_for_steps(job, out, 2)
        os.killpg(job.pid, signal.SIGINT)
        assert (tee.wait(60), job.wait(60)) == (-signal.SIGINT, 130)
    assert saved_steps(out) == [logged_steps(out)]


def test_a_run_outlives_its_terminal_and_an_interrupted_extension_names_the_old_model(train, inputs, tmp_path):
    out, page = tmp_path / "run", tmp_path / "page.html"
    train(out, f"--on cpu {SMALL} --steps 2")
    command = [*COMMAND, *train_args(inputs, out, f"--resume --steps 100000 --html {page}")]
    window, terminal = os.openpty()
    with started([sys.executable, "-c", LOGIN, *command], stdout=terminal) as job:
        os.close(terminal)
        shown = b""
        while b"/100000" not in shown:
            shown += os.read(window, 4096)
        os.close(window)
        wait_for_steps(job, out, 30)
        job.terminate()
        assert job.wait(60) == 130
    last = logged_steps(out)
    assert saved_steps(out) == [2, last]
    assert f"the exported model, {out}/model.safetensors, is still that of step 2".encode() in shown
    assert f"is still that of step 2. `--resume --steps {last}` replaces it" in page.read_text()
    train(out, f"--resume --steps {last}")
    assert json.loads((out / "export.json").read_text())["step"] == last


def test_a_rank_that_prints_to_a_closed_pipe_goes_on():
    def work(rank):
        reader, writer = os.pipe()
        os.close(reader)
        for descriptor in (1, 2):
            os.dup2(writer, descriptor)
        print("unread", flush=True)
        print("unread", file=sys.stderr, flush=True)
        return rank.index

    assert launch(work, ranks=LaunchConfig(count=2)) == [0, 1]


def test_a_killed_torchrun_node_is_reported_as_a_lost_peer(inputs, tmp_path):
    out = tmp_path / "run"
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = f"-m torch.distributed.run --nnodes 2 --nproc-per-node 1 --master-addr 127.0.0.1 --master-port {port}"
    args = ["-m", "shardwise", *train_args(inputs, out, f"{SMALL} --steps 100000 --save-every 1 --keep 1")]
    first, second = ([sys.executable, *torchrun.split(), "--node-rank", node, *args] for node in "01")
    options = {"env": os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, "stderr": subprocess.PIPE, "text": True}
    with started(first, **options) as survivor, started(second, **options) as victim:
        wait_for_steps(survivor, out, 3)
        kill_family(victim)
        errors = survivor.communicate(timeout=100)[1]
    assert "error: a peer was lost: another rank was killed, failed or can no longer be reached" in errors
    assert "rank 0 failed" not in errors
    assert [line for line in errors.splitlines() if 'File "' in line and "/shardwise/" in line] == []
    assert "exitcode: 4" in errors
