"""Steps and run folders: whole or absent, checked to the byte, rotated safely."""

import errno
import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from threading import Event

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import shardwise
from shardwise import InputError, ShardwiseError, checkpoint
from shardwise.checkpoint.errors import DamagedError
from shardwise.checkpoint.formats import dcp_writer
from shardwise.checkpoint.store import saver
from shardwise.checkpoint.store.manifest import write_manifest
from shardwise.checkpoint.store.run_folder import RunFolder
from shardwise.checkpoint.store.saved_step import SavedStep
from shardwise.checkpoint.store.saver import Saver
from shardwise.checkpoint.weights import open_weights
from tests import tiny
from tests.checkpoint.samples import contents, cut, flip, logits, pretrained, same_state, train

DATA = "__0_0.distcp"


def save(folder, *steps, losses=None, **options):
    with Saver(folder, assets={"config.json": b"{}"}, **options) as writer:
        for step in steps:
            state = {"model": {"weight": torch.full((3,), float(step))}}
            writer.save(step, state, validation_loss=(losses or {}).get(step))
    return folder


def numbers(folder):
    return sorted(int(path.name.removeprefix("step-")) for path in folder.glob("step-*"))


def test_every_flipped_byte_is_found_and_named(tmp_path):
    step = save(tmp_path, 1) / "step-1"
    files = sorted(step.iterdir())
    assert [file.name for file in files] == [".metadata", DATA, "config.json", "manifest.json"]
    for file in files:
        with file.open("r+b", buffering=0) as stream:
            for at, byte in enumerate(file.read_bytes()):
                os.pwrite(stream.fileno(), bytes([byte ^ 1 << at % 8]), at)
                assert [fault.file for fault in SavedStep(step).faults()] == [str(file)], at
                os.pwrite(stream.fileno(), bytes([byte]), at)
    assert not SavedStep(step).faults()


@pytest.mark.parametrize("damage", [flip, cut, Path.unlink, lambda path: path.write_bytes(path.read_bytes() + b"\n")])
def test_a_damaged_file_is_named_and_the_step_before_is_used(cli, tmp_path, damage):
    save(tmp_path / "clean", 1, 2)
    for number, name in enumerate(path.name for path in (tmp_path / "clean" / "step-2").iterdir()):
        run = shutil.copytree(tmp_path / "clean", tmp_path / str(number))
        damage(run / "step-2" / name)
        for place in (run, run / "step-2"):
            result = cli("checkpoint", "verify", place, "--json")
            assert result.status == 1
            assert [problem["file"] for problem in result.json["problems"]] == [str(run / "step-2" / name)]
        assert f"step-2/{name}" in cli("checkpoint", "verify", run).out
        step, (warning,) = RunFolder(run).newest_whole()
        assert (step.number, name in warning) == (1, True)
        assert open_weights(run).tensors["weight"].read().tolist() == [1, 1, 1]
        with pytest.raises(InputError, match=name):
            open_weights(run / "step-2")


def test_with_no_whole_step_nothing_starts_afresh(tmp_path):
    assert RunFolder(tmp_path).newest_whole().step is None
    save(tmp_path, 1, 2)
    flip(tmp_path / "step-1" / DATA)
    for file in (tmp_path / "step-2").iterdir():
        file.unlink()
    with pytest.raises(DamagedError, match=rf"step-2/manifest\.json is missing.*step-1/{DATA} is damaged"):
        RunFolder(tmp_path).newest_whole()


def test_a_later_format_is_not_taken_for_damage(cli, tmp_path):
    step = save(tmp_path, 1, 2) / "step-2"
    write_manifest(step / "manifest.json", SavedStep(step).manifest.replace(format=2))
    with pytest.raises(InputError, match="format 2"):
        RunFolder(tmp_path).newest_whole()
    assert cli("checkpoint", "verify", tmp_path).status == 2


def test_rotation_goes_by_recorded_step_not_by_name_or_time(tmp_path):
    for step in (200, 400, 600, 800, 1000):
        for path in tmp_path.rglob("*"):
            os.utime(path, (0, 0))
        save(tmp_path, step, keep=3)
    assert numbers(tmp_path) == [600, 800, 1000]
    (tmp_path / "step-600").rename(tmp_path / "step-9999")
    assert RunFolder(tmp_path).newest_whole().step.number == 1000
    assert numbers(save(tmp_path, 1200, keep=3)) == [800, 1000, 1200]


def test_rotation_spares_the_best(tmp_path):
    assert numbers(save(tmp_path, 1, 2, 3, 4, 5, keep=2, losses={1: float("nan"), 2: 1.0, 3: 2.0, 5: 1.5})) == [2, 4, 5]
    assert numbers(save(tmp_path, 6, keep=2, losses={6: 0.0})) == [5, 6]


def test_damaged_steps_are_replaced_and_never_count_as_kept(tmp_path):
    run = shutil.copytree(save(tmp_path / "before", 10, 20, 30), tmp_path / "run")
    for step in (20, 30):
        flip(run / f"step-{step}" / DATA)
    assert numbers(save(run, 25, keep=2)) == [10, 20, 25, 30]
    assert numbers(save(run, 30, keep=2)) == [25, 30]
    assert checkpoint.verify(run).ok


@pytest.mark.parametrize("background", [False, True])
def test_a_failed_write_harms_no_older_step(tmp_path, llama, file_limit, background):
    before = contents(save(tmp_path, 1))
    refused = pytest.raises(ShardwiseError, match=r"cannot write \S+step-2: File too large")
    with file_limit(100_000), refused as raised, Saver(tmp_path, keep=1, background=background) as writer:
        writer.save(2, {"model": llama.state_dict()})
    assert raised.value.exit_status == 4
    assert contents(tmp_path) == before
    assert [path.name for path in tmp_path.iterdir()] == ["step-1"]


def test_a_full_disk_is_called_that(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    save(tmp_path, 1)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(ShardwiseError, match="the disk is full"):
        save(tmp_path, 2, keep=1)
    assert numbers(tmp_path) == [1]


def test_a_step_that_reads_back_wrong_does_not_displace_the_one_before(tmp_path, monkeypatch):
    save(tmp_path, 1)
    check = dcp_writer.check_file
    monkeypatch.setattr(dcp_writer, "check_file", lambda file, *args, **kw: (flip(file), check(file, *args, **kw)))
    with pytest.raises(ShardwiseError, match="step-2 did not verify"):
        save(tmp_path, 2, keep=1)
    assert numbers(tmp_path) == [1]


@pytest.mark.parametrize("again", [1, 2], ids=["same step", "next step"])
def test_a_kill_at_any_call_that_changes_the_disk_leaves_a_whole_step(tmp_path, monkeypatch, again):
    """Copies the folder just before each such call: that is what a kill there would leave."""
    run, moments = save(tmp_path / "run", 1), []

    def watched(call):
        def before(*args, **kwargs):
            moments.append(shutil.copytree(run, tmp_path / str(len(moments))))
            return call(*args, **kwargs)

        return before

    with monkeypatch.context() as patch:
        for name in ("fsync", "rename", "unlink", "rmdir"):
            patch.setattr(os, name, watched(getattr(os, name)))
        save(run, again, keep=1)
    assert len(moments) > 12
    for moment in moments:
        assert checkpoint.verify(moment).ok
        with RunFolder(moment).claim(resume=True) as folder:
            step, warnings = folder.newest_whole()
        assert not warnings
        assert step.tensors["model.weight"].read().tolist() == [step.number] * 3
        assert {path.name for path in moment.iterdir()} <= {".lock", "step-1", "step-2"}


def test_a_folder_in_use_or_of_another_run_is_refused(tmp_path, sharded):
    run = RunFolder(save(tmp_path / "run", 5))
    with pytest.raises(InputError, match="already holds a run"), run.claim(resume=False):
        pass
    with pytest.raises(InputError, match="holds a model"), RunFolder(sharded).claim(resume=True):
        pass
    with pytest.raises(InputError, match="saved up to step 5; this is step 3"):
        checkpoint.save(run.path, nn.Linear(1, 1), step=3)
    script = "import sys, filelock; lock = filelock.FileLock(sys.argv[1]); lock.acquire(); print(flush=True); input()"
    command = [sys.executable, "-c", script, run.path / ".lock"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as live:
        live.stdout.readline()
        with pytest.raises(InputError, match="another run is writing"):
            checkpoint.save(run.path, nn.Linear(1, 1), step=6)
        live.send_signal(signal.SIGKILL)
    assert checkpoint.save(run.path, nn.Linear(1, 1), step=6).is_dir()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_background_save_holds_the_state_of_its_moment(tmp_path, monkeypatch, device):
    changed, write = Event(), saver.RankWriter.write
    monkeypatch.setattr(saver.RankWriter, "write", lambda *args: changed.wait(30) and write(*args))
    weight, position = torch.zeros(4, device=device), {"seen": [1]}
    with Saver(tmp_path) as writer:
        for step in (1, 2):  # the second reuses the buffers
            writer.save(step, {"model": {"weight": weight}}, extra=position)
            assert step not in numbers(tmp_path)
            weight += 1
            position["seen"].append(2)
            changed.set()
            writer.wait()
            changed.clear()
    assert [SavedStep(tmp_path / f"step-{n}").tensors["model.weight"].read()[0] for n in (1, 2)] == [0, 1]
    assert SavedStep(tmp_path / "step-1").extra() == {"seen": [1]}


def test_what_could_not_be_loaded_is_refused_when_saved(tmp_path):
    with pytest.raises(InputError, match="extra holds an object"):
        checkpoint.save(tmp_path, nn.Linear(1, 1), step=1, extra={"order": np.arange(3)})
    assert not numbers(tmp_path)


@pytest.mark.parametrize(
    "kind", [torch.optim.AdamW, torch.optim.Adafactor, lambda ps: torch.optim.SGD(ps, momentum=0.9)]
)
def test_a_loop_of_ones_own_resumes_bit_for_bit(tmp_path, kind):
    def start(seed):
        model = tiny.build(seed=seed, attention_dropout=0.1, tie_word_embeddings=True, num_hidden_layers=1)
        return model, kind(model.parameters())

    model, optimizer = start(0)
    checkpoint.save(tmp_path, model, optimizer, step=0)
    assert not optimizer.state
    train(model, optimizer, range(2))
    optimizer.param_groups[0]["lr"] = 0.004
    with checkpoint.Writer(tmp_path) as writer:
        writer.save(model, optimizer, step=2, extra={"epoch": 1})
        train(model, optimizer, range(2, 4))
    resumed, its_optimizer = start(1)
    loaded = checkpoint.load(tmp_path, resumed, its_optimizer)
    assert (loaded.step, loaded.extra) == (2, {"epoch": 1})
    train(resumed, its_optimizer, range(2, 4))
    assert same_state(resumed.state_dict(), model.state_dict())
    with pytest.raises(InputError, match="not of RMSprop"):
        checkpoint.load(tmp_path, resumed, torch.optim.RMSprop(resumed.parameters()))


def test_groups_that_were_apart_cannot_resume_as_one(tmp_path):
    model = nn.Linear(2, 2)
    groups = [{"params": [model.weight]}, {"params": [model.bias], "weight_decay": 0}]
    checkpoint.save(tmp_path, model, torch.optim.AdamW(groups), step=1)
    with pytest.raises(InputError, match="weight and bias share a group"):
        checkpoint.load(tmp_path, model, torch.optim.AdamW(model.parameters()))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_the_format_is_as_documented_and_torch_reads_it(tmp_path, llama):
    step = checkpoint.save(tmp_path, llama, step=7)
    text = (step / "manifest.json").read_bytes()
    manifest = json.loads(text)
    assert (manifest["format"], manifest["step"], manifest["sha256"]) == (1, 7, hashlib.sha256(text[79:]).hexdigest())
    files = {name.as_posix(): data for name, data in contents(step).items() if name.name != "manifest.json"}
    assert manifest["files"] == {
        name: {"bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()} for name, data in files.items()
    }
    state = {"model": tiny.build(seed=1).state_dict()}
    dcp.load(state, checkpoint_id=step)
    assert same_state(state["model"], llama.state_dict())


def test_load_into_changes_nothing_unless_all_fits(tmp_path):
    with Saver(tmp_path) as writer:
        writer.save(1, {"model": {"module.a": torch.ones(2), "b": torch.ones(3)}, "optimizer": {"lr": 0.5}})
    step, state = (
        SavedStep(tmp_path / "step-1"),
        {"model": {"a": torch.zeros(2), "b": torch.zeros(4)}, "optimizer": {"lr": 0}},
    )
    with pytest.raises(InputError, match=r"model\.b has the shape \[3\]"):
        step.load_into(state)
    with pytest.raises(InputError, match=r"lacks model\.c"):
        step.load_into({"model": {"a": state["model"]["a"], "c": torch.zeros(1)}})
    assert not state["model"]["a"].any()
    del state["model"]["b"]
    step.load_into(state)
    assert (state["model"]["a"].tolist(), state["optimizer"]) == ([1, 1], {"lr": 0.5})


def test_a_finished_runs_folder_is_a_checked_model(tmp_path, llama, cli):
    run, later = RunFolder(tmp_path), tiny.build(seed=1)
    later.config.dtype = torch.bfloat16  # as in a model published in bf16 and trained in fp32
    run.export(SavedStep(checkpoint.save(tmp_path, llama, step=1)))
    step = SavedStep(checkpoint.save(tmp_path, later, step=2))
    assert open_weights(tmp_path).path == step.path  # the export is out of date
    run.export(step)
    assert torch.equal(logits(pretrained(tmp_path)), logits(later))
    assert open_weights(tmp_path).files == (tmp_path / "model.safetensors",)
    assert cli("checkpoint", "verify", tmp_path).status == 0
    flip(tmp_path / "model.safetensors")
    assert [Path(fault.file).name for fault in checkpoint.verify(tmp_path).problems] == ["model.safetensors"]
    assert open_weights(tmp_path).path == step.path


def test_the_namespace_needs_no_torch_until_it_is_used():
    script = (
        "import sys, shardwise; names = shardwise.checkpoint.__all__; assert 'torch' not in sys.modules\n"
        "sys.modules['torch'] = None\n"
        "try: shardwise.checkpoint.verify\n"
        "except shardwise.InputError as error: print(error)"
    )
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "needs the `run` extra" in printed
    assert all(callable(getattr(shardwise.checkpoint, name)) for name in shardwise.checkpoint.__all__)
