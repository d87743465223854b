import multiprocessing
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from shardwise.launcher.launch import LaunchConfig, launch
from shardwise.spec.drafts import scratch_folder
from shardwise.spec.errors import InputError, RunError

TWO = LaunchConfig(count=2, timeout_seconds=60)


def is_running(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def fail_at_step_two(failure):
    """Rank 1 fails while the others wait for it in a collective."""

    def work(rank):
        rank.emit(os.getpid())
        for step in range(4):
            if (step, rank.index) == (2, 1):
                failure()
            rank.should_stop()

    return work


def test_results_and_events_come_back_and_output_goes_to_stderr(capsys):
    def work(rank, factor):
        rank.emit(f"from {rank.index}")
        print("chatter")
        return rank.index * factor, os.getpid() == launcher, os.path.sameopenfile(1, 2) or rank.count == 1

    events, launcher = [], os.getpid()
    assert launch(work, 10, ranks=TWO, on_event=events.append) == [(0, False, True), (10, False, True)]
    assert sorted(events) == ["from 0", "from 1"]
    assert launch(work, 10, ranks=LaunchConfig()) == [(0, True, True)]
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        (lambda: 1 / 0, r"(?s)rank 1 failed: ZeroDivisionError.*Traceback.*test_launch.py"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "rank 1 was killed by SIGKILL"),
        (lambda: os._exit(3), "rank 1 ended before it had finished, with exit status 3"),
    ],
)
def test_the_failed_rank_is_named_and_none_is_left(failure, message):
    pids, times = [], []
    with pytest.raises(RunError, match=f"^{message}".replace("^(?s)", "(?s)^")) as caught:
        launch(
            fail_at_step_two(failure),
            ranks=LaunchConfig(count=3),
            on_event=lambda pid: (pids.append(pid), times.append(time.monotonic())),
        )
    assert time.monotonic() - times[-1] < 10
    assert caught.value.exit_status == 4
    assert len(pids) == 3 and not any(map(is_running, pids))


def test_a_rank_that_dies_before_it_joins_is_named():
    class Fatal:
        def __reduce__(self):
            return die_on_rank_one, ()

    def die_on_rank_one():
        if multiprocessing.current_process().name == "rank 1":
            os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(RunError, match=r"^rank 1 was killed by SIGKILL"):
        launch(lambda rank, _: None, Fatal(), ranks=TWO)


def test_a_spawned_rank_is_missed_although_its_child_holds_the_line(monkeypatch):
    def work(rank):
        if not (child := os.fork()):
            time.sleep(60)
            os._exit(0)
        rank.emit(child)
        os.kill(os.getpid(), signal.SIGKILL)

    spawn, children = multiprocessing.get_context("spawn"), []  # as ranks on GPUs are started
    monkeypatch.setattr(multiprocessing, "get_context", lambda method: spawn)
    with pytest.raises(RunError, match=r"^rank 0 was killed by SIGKILL"):
        launch(work, ranks=LaunchConfig(isolate=True), on_event=children.append)
    assert is_running(children[0]), "the launcher waited for the child"
    os.kill(children[0], signal.SIGKILL)


def test_bad_input_comes_back_as_it_was_raised():
    def refuse():
        raise InputError("no such file", "give another")

    with pytest.raises(InputError) as caught:
        launch(fail_at_step_two(refuse), ranks=TWO)
    assert (caught.value.message, caught.value.hint) == ("no such file", "give another")


def test_a_hung_rank_times_out_and_is_named():
    with pytest.raises(RunError, match=r"^rank 1 hung"):
        launch(fail_at_step_two(lambda: time.sleep(600)), ranks=LaunchConfig(count=2, timeout_seconds=3))


def test_a_signal_asks_graceful_ranks_to_stop():
    def work(rank):
        rank.should_stop()
        if rank.index == 0:
            rank.emit("running")
        while not rank.should_stop():
            time.sleep(0.01)
        return rank.stop_signal

    def terminate(event):
        signal.raise_signal(signal.SIGTERM)

    assert launch(work, ranks=TWO.replace(graceful=True), on_event=terminate) == [signal.SIGTERM] * 2


def test_a_script_needs_no_main_guard_and_its_ranks_end_when_it_is_killed(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import os, time, shardwise\n"
        "print('started', flush=True)\n"
        "def work():\n"
        "    os.write(1, b'%d\\n' % os.getpid())\n"
        "    time.sleep(600)\n"
        "shardwise.launch(work, on='2xcpu')\n"
    )
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE, text=True, env=environment) as launcher:
        try:
            assert launcher.stdout.readline() == "started\n"
            ranks = {int(launcher.stdout.readline()) for _ in range(2)}
            family = {child.pid for child in psutil.Process(launcher.pid).children(recursive=True)}
        finally:
            launcher.kill()
        deadline = time.monotonic() + 10
        while any(map(is_running, family)) and time.monotonic() < deadline:
            time.sleep(0.05)
    assert ranks <= family and not any(map(is_running, family))
    assert not list(tmp_path.glob("shardwise-*"))


LATE_RANK = """
import multiprocessing, os, time
from shardwise.launcher.launch import LaunchConfig, launch

def arrive():
    os.write(1, b"%d\\n" % os.getpid())
    if multiprocessing.current_process().name == "rank 1":
        time.sleep(600)

class Late:
    def __reduce__(self):
        return arrive, ()

launch(lambda rank, late: None, Late(), ranks=LaunchConfig(count=2, keep_stdout=True))
"""


def test_ranks_that_have_not_met_leave_their_folder_to_the_next_launch(tmp_path, monkeypatch):
    """A rank that opened the file store of a removed folder would hang there, and outlive its launcher."""
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with subprocess.Popen([sys.executable, "-c", LATE_RANK], stdout=subprocess.PIPE) as launcher:
        ranks = [int(launcher.stdout.readline()) for _ in range(2)]
        launcher.kill()
    deadline = time.monotonic() + 60
    while any(map(is_running, ranks)):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    (folder,) = tmp_path.glob("shardwise-*")
    with scratch_folder("shardwise-", tmp_path):
        assert not folder.exists()
