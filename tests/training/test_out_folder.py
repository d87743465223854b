"""A run replaces only its own files in `--out`."""

import json
import shutil
from pathlib import Path

import pytest

from shardwise.checkpoint.formats.hf_writer import hf_folder, write_export
from shardwise.checkpoint.store.run_folder import RunFolder
from shardwise.checkpoint.store.saved_step import SavedStep
from tests.training.runs import log_of

STORED = Path(__file__).parents[1] / "release" / "fixtures" / "d2253c4"
NEW = "--on cpu --seq 16 --steps 1"
MODEL_FILES = ("config.json", "adapter_config.json", "generation_config.json", "tokenizer.json", "chat_template.jinja")
TRAINERS_LOG = '{"step": 1, "loss": 2.5}\n'


@pytest.fixture
def run(cli, tmp_path, monkeypatch):
    """Trains the stored model, which has a tokenizer, in a copy of the stored files."""
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))
    return lambda flags, data="text.txt": cli("train", "model", "--data", data, *flags.split(), "--json")


def put(files, folder="out"):
    for name, text in files.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text(text)


def exported_step(folder):
    return json.loads(Path(folder, "export.json").read_text())["step"]


@pytest.mark.parametrize("flags", ["", "--lora 2"])
@pytest.mark.parametrize("name", [*MODEL_FILES, "export.json", "log.jsonl"])
def test_a_file_in_the_way_is_named_before_the_data_is_read(run, name, flags):
    put({name: TRAINERS_LOG})
    result = run(f"{NEW} --out out {flags}")
    assert (result.status, "Reading the data" in result.err) == (2, False)
    assert f"error: out/{name} would be replaced" in result.err
    assert Path("out", name).read_text() == TRAINERS_LOG


def test_a_folder_with_the_name_of_a_step_to_come_is_named_before_the_first_step(run):
    put({"step-2/notes.txt": "mine"})
    result = run(f"{NEW} --steps 3 --out out")
    assert (result.status, "step 1/3" in result.err) == (2, False)
    assert "out/step-2 would be replaced by a checkpoint" in result.err


def test_data_under_the_logs_name_is_refused_before_it_is_read(run):
    put({"log.jsonl": '{"text": "One two three."}\n' * 20}, "lg")
    result = run(f"{NEW} --out lg", data="lg/log.jsonl")
    assert (result.status, "Reading the data" in result.err) == (2, False)
    assert "lg/log.jsonl would be replaced" in result.err
    assert Path("lg/log.jsonl").read_text() == '{"text": "One two three."}\n' * 20


def test_files_that_are_not_in_the_way_stay_through_a_run_and_its_extension(run):
    mine = {name: f"my {name}" for name in ("README.md", "plan.json", "tensorboard/events.mine", "step-9/notes.txt")}
    put(mine | {"text.txt": Path("text.txt").read_text()})
    assert run(f"{NEW} --keep 1 --out out", data="out/text.txt").status == 0
    with Path("out/log.jsonl").open("a") as log:
        log.write('{"step":2,"lo')  # as a kill leaves it
    assert run("--resume --steps 2 --set attention_dropout=0.1 --out out", data="out/text.txt").status == 0
    assert run("--resume --steps 3 --out out", data="out/text.txt").status == 0
    assert {name: Path("out", name).read_text() for name in mine} == mine
    assert ([line["step"] for line in log_of(Path("out"))], exported_step("out")) == ([1, 2, 3], 3)


def test_a_run_that_saved_nothing_starts_again_over_its_own_log(run):
    assert run("--on cpu --seq 16 --steps 9 --lr 1e30 --out out").status == 4
    assert log_of(Path("out"))
    assert run(f"{NEW} --out out").status == 0
    assert [line["step"] for line in log_of(Path("out"))] == [1]


@pytest.mark.parametrize("name", ["config.json", "tokenizer_config.json", "model.safetensors", "log.jsonl"])
def test_resuming_never_replaces_a_file_that_was_edited(run, name):
    assert run(f"{NEW} --out out").status == 0
    edited = Path("out", name).read_bytes() + b"mine\n"
    Path("out", name).write_bytes(edited)
    result = run("--resume --steps 2 --out out")
    assert (result.status, f"out/{name} would be replaced" in result.err) == (2, True)
    assert Path("out", name).read_bytes() == edited
    Path("out", name).rename("kept")
    assert (run("--resume --steps 2 --out out").status, exported_step("out")) == (0, 2)


@pytest.mark.parametrize(
    ("folder", "data", "config"),
    [("text-run", "text.txt", "config.json"), ("lora-run", "chats.jsonl", "adapter_config.json")],
)
def test_an_export_without_a_ledger_is_told_from_the_users_files(run, folder, data, config):
    output = hf_folder(SavedStep(Path(folder, "step-2")).weights(checksums=False))
    write_export(output, 2, Path(folder))  # as the first release ended a run
    ours = Path(folder, config).read_text()
    put({config: ours.replace("{", '{"mine": 1,', 1)}, folder)
    refused = run(f"--resume --keep 1 --on cpu:1GiB --out {folder}", data)
    assert (refused.status, f"{folder}/{config} would be replaced" in refused.err) == (2, True)
    put({config: ours}, folder)
    shutil.copy(Path(folder, "step-2", "plan.json"), folder)
    assert (run(f"--resume --keep 1 --on cpu:1GiB --out {folder}", data).status, exported_step(folder)) == (0, 5)
    assert Path(folder, "plan.json").is_file()


def test_a_file_that_appears_during_the_run_stops_the_export_alone(run):
    put({"tokenizer.json": "mine"}, "text-run")
    with pytest.raises(ValueError, match=r"(?s)text-run/tokenizer\.json would be replaced.*step-2 is saved"):
        RunFolder("text-run").export(SavedStep("text-run/step-2"))
    assert sorted(path.name for path in Path("text-run").iterdir()) == ["step-2", "tokenizer.json"]


def test_the_tokenizer_may_lie_in_the_folder_of_the_run(run):
    import transformers

    transformers.AutoTokenizer.from_pretrained("model").save_pretrained("first")
    transformers.AutoTokenizer.from_pretrained("first").save_pretrained("out")
    assert run(f"{NEW} --tokenizer out --out out").status == 0
