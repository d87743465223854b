"""Saving and converting clear what kills left, and spare what users and live processes have put there."""

import shutil
import subprocess
import sys

import pytest
from torch import nn

from shardwise import checkpoint
from shardwise.checkpoint.store.atomic import filling
from shardwise.spec.drafts import scratch_folder
from shardwise.spec.errors import InputError

HOLDER = """
import sys
from pathlib import Path
from shardwise.spec.drafts import {name}
with {call} as folder:
    (folder or Path(sys.argv[1])).joinpath("part").write_text("half")
    print(folder, flush=True)
    input()
"""


def holding(name, call, path):
    command = [sys.executable, "-c", HOLDER.format(name=name, call=call), path]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def save(run, step, **options):
    return checkpoint.save(run, nn.Linear(2, 2), step=step, **options)


def test_a_scratch_folder_goes_once_its_process_is_killed(tmp_path):
    with holding("scratch_folder", "scratch_folder('measure-', Path(sys.argv[1]))", tmp_path) as live:
        theirs = tmp_path / live.stdout.readline().strip()
        with scratch_folder("measure-", tmp_path) as ours:
            assert set(tmp_path.iterdir()) == {theirs, ours}
        live.kill()
    assert list(tmp_path.iterdir()) == [theirs]
    with scratch_folder("measure-", tmp_path) as ours:
        assert list(tmp_path.iterdir()) == [ours]


@pytest.mark.parametrize("next_run", ["save", "convert"])
def test_a_conversions_draft_goes_once_its_process_is_killed(tmp_path, next_run):
    step = save(tmp_path, 1)
    draft = tmp_path / ".model.0123abcd.partial"
    draft.mkdir()

    def run_again():
        if next_run == "save":
            save(tmp_path, 2)
        else:
            checkpoint.convert(step, tmp_path / "model")
            shutil.rmtree(tmp_path / "model")

    with holding("in_use", "in_use(Path(sys.argv[1]))", draft) as live:
        live.stdout.readline()
        run_again()
        assert (draft / "part").read_text() == "half"
        live.kill()
    run_again()
    assert not list(tmp_path.glob("*.partial"))


def test_the_draft_of_a_conversion_under_way_outlives_a_save_beside_it(tmp_path):
    with filling(tmp_path / "model", 0) as draft:
        save(tmp_path, 1)
        assert draft.is_dir()


def test_rotation_and_replacement_spare_what_was_added_to_a_step(tmp_path):
    (save(tmp_path, 1) / "scores.json").write_text("mine")
    save(tmp_path, 1)
    assert (tmp_path / "step-1" / "scores.json").read_text() == "mine"
    assert checkpoint.verify(tmp_path).ok
    for step in (2, 3):
        save(tmp_path, step, keep=1)
    assert [path.name for path in (tmp_path / "step-1").iterdir()] == ["scores.json"]
    assert sorted(path.name for path in tmp_path.glob("step-*")) == ["step-1", "step-3"]
    assert checkpoint.verify(tmp_path).ok


@pytest.mark.parametrize("name", ["step-2", "step-2/notes.txt", "step-2/model.safetensors"])
def test_what_only_has_the_name_of_a_step_is_neither_replaced_nor_rotated(tmp_path, name):
    mine = tmp_path / name
    mine.parent.mkdir(exist_ok=True)
    mine.write_text("mine")
    with pytest.raises(InputError, match="step-2 would be replaced by a checkpoint"):
        save(tmp_path, 2)
    for step in (3, 4):
        save(tmp_path, step, keep=1)
    assert mine.read_text() == "mine"
