"""Output flags and export folders replace what shardwise wrote there, and nothing else."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import shardwise
from tests import tiny

STORED = Path(__file__).parents[1] / "release" / "fixtures" / "d2253c4"
PLAN = "plan model --task train --on a100 --seq 64"
GATE = "gate golden.json run.json"
# What the first release wrote for `plan --task train --on a100 --lora 4 --export`.
OLD_EXPORT = {
    "from_pretrained.json": '{\n  "dtype": "bfloat16"\n}\n',
    "lora_config.json": '{\n  "r": 4,\n  "target_modules": "all-linear",\n  "lora_dropout": 0.0\n}\n',
    "accelerate.yaml": 'compute_environment: "LOCAL_MACHINE"\ndistributed_type: "NO"\nmixed_precision: "no"\n'
    "num_processes: 1\nnum_machines: 1\nmachine_rank: 0\nuse_cpu: false\n",
    "training_arguments.json": '{\n  "per_device_train_batch_size": 64,\n  "gradient_accumulation_steps": 1,\n'
    '  "gradient_checkpointing": false,\n  "optim": "adamw_torch_fused",\n  "bf16": false,\n  "fp16": false,\n'
    '  "use_cpu": false\n}\n',
}
FULL_EXPORT = ["accelerate.yaml", "from_pretrained.json", "training_arguments.json"]


@pytest.fixture
def run(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.write_config(tmp_path / "model")
    for name in ("golden.json", "run.json"):
        shutil.copy(STORED / "measure.json", name)
    shutil.copy(STORED / "training-plan.json", "plan.json")
    Path("notes.md").write_text("# Notes\n")
    Path("index.html").write_text("<!doctype html>\n<p>Mine</p>\n")
    return lambda line: cli(*line.split())


def everything():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def shown(folder):
    return sorted(path.name for path in Path(folder).glob("[!.]*"))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{PLAN} -o model/config.json", "model/config.json would be replaced, and it is not a plan"),
        (f"{PLAN} -o golden.json", "golden.json would be replaced, and it is not a plan"),
        (f"{PLAN} -o both --html ./both", "--html and -o both name ./both"),
        (f"{PLAN} -o both --export both", "-o and --export both name both"),
        ("estimate model --html index.html", "index.html would be replaced, and it is not a page"),
        ("estimate model --plan plan.json --html plan.json", "plan.json would be replaced, and it is not a page"),
        ("measure model --plan plan.json -o plan.json", "plan.json would be replaced, and it is not a measurement"),
        ("bench tp -o notes.md", "notes.md would be replaced, and it is not a measurement"),
        ("bench lm --data . -o notes.md", "notes.md would be replaced, and it is not a measurement"),
        ("train model --data notes.md --out new --html notes.md", "notes.md would be replaced"),
        ("train model --data notes.md --out new --html new", "--html and --out both name new"),
        (f"{GATE} --markdown golden.json", "golden.json would be replaced, and it is not a summary"),
        (f"{GATE} --markdown notes.md", "notes.md would be replaced, and it is not a summary"),
    ],
)
def test_an_input_or_a_file_of_another_kind_is_refused_before_the_work(run, line, message):
    before = everything()
    result = run(line)
    assert (result.status, result.out) == (2, "")
    assert message in result.err and "hint: give" in result.err
    assert everything() == before


def test_the_plan_inside_a_checkpoint_is_not_replaced(run):
    shutil.copytree(STORED / "text-run", "text-run")
    result = run(f"{PLAN} -o text-run/step-2/plan.json")
    assert (result.status, "is part of a checkpoint" in result.err) == (2, True)


def test_python_refuses_as_the_command_does(run):
    with pytest.raises(shardwise.InputError, match=r"notes\.md would be replaced"):
        shardwise.write_plan(shardwise.read_plan("plan.json"), "notes.md")
    assert Path("notes.md").read_text() == "# Notes\n"


@pytest.mark.parametrize(
    ("line", "first", "second", "mark"),
    [
        (f"{PLAN} -o", "--batch 1", "--batch 3", '"batch": 3'),
        (f"{PLAN} --html", "--batch 1", "--batch 3", "--batch 3"),
        (f"{GATE} --markdown", "--only speed", "--only memory", "### Performance gate: pass"),
    ],
)
def test_an_empty_file_and_an_earlier_output_are_replaced(run, line, first, second, mark):
    Path("out").touch()
    run(f"{line} out {first}")
    assert Path("out").read_text() and mark not in Path("out").read_text()
    assert run(f"{line} out {second}").status == 0
    assert mark in Path("out").read_text()


def test_dev_stdout_adds_to_the_file_that_the_shell_opened(run):
    with Path("notes.md").open("a") as log:
        command = [sys.executable, "-m", "shardwise", *f"{PLAN} -o /dev/stdout".split()]
        assert subprocess.run(command, stdout=log).returncode == 0
    text = Path("notes.md").read_text()
    assert text.startswith("# Notes\n")
    assert json.loads(text[text.index("{\n") :])["kind"] == "training-plan"


def test_the_draft_of_a_killed_process_goes_and_a_live_one_stays(run):
    with subprocess.Popen([sys.executable, "-c", ""]) as ended:
        ended.wait()
    dead, live = (Path(f".p.json.{pid}.tmp") for pid in (ended.pid, os.getppid()))
    for draft in (dead, live):
        draft.write_text("{")
    assert run(f"{PLAN} -o p.json").status == 0
    assert list(Path().glob(".*.tmp")) == [live]


def test_an_export_folder_holds_one_plan_and_keeps_the_users_files(run):
    run(f"{PLAN} --lora 4 --export out")
    Path("out/train.py").write_text("mine")
    assert shown("out") == sorted([*FULL_EXPORT, "lora_config.json", "train.py"])
    assert run(f"{PLAN} --export out").status == 0
    assert shown("out") == sorted([*FULL_EXPORT, "train.py"])
    assert run("plan model --task generate --on a100 --export out").status == 0
    assert shown("out") == ["device_map.json", "from_pretrained.json", "train.py"]


def test_an_export_of_the_first_release_is_replaced_too(run):
    Path("out").mkdir()
    for name, text in OLD_EXPORT.items():
        Path("out", name).write_text(text)
    assert run("plan model --task generate --on a100 --export out").status == 0
    assert shown("out") == ["device_map.json", "from_pretrained.json"]


@pytest.mark.parametrize("name", FULL_EXPORT)
@pytest.mark.parametrize("earlier_export", [False, True])
def test_an_export_never_replaces_a_file_that_the_user_wrote_or_edited(run, name, earlier_export):
    Path("out").mkdir()
    if earlier_export:
        run(f"{PLAN} --lora 4 --export out")
    with Path("out", name).open("a") as file:
        file.write("# mine\n")
    before = everything()
    result = run(f"{PLAN} --export out -o new.json")
    assert (result.status, f"out/{name} would be replaced" in result.err) == (2, True)
    assert everything() == before


def test_an_edited_file_of_an_earlier_plan_stays_and_is_named(run):
    run(f"{PLAN} --lora 4 --export out")
    edited = Path("out/lora_config.json").read_text().replace('"r": 4', '"r": 8')
    Path("out/lora_config.json").write_text(edited)
    result = run(f"{PLAN} --export out")
    assert (result.status, "lora_config.json belongs to an earlier plan" in result.err) == (0, True)
    assert Path("out/lora_config.json").read_text() == edited
