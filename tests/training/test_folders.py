"""Folders, patterns and splits."""

from pathlib import Path

import pytest

from shardwise import InputError
from shardwise.spec.commands.training import DataRules
from shardwise.training.data.finder import find_data, split_of
from shardwise.training.data.samples import prepare_corpus
from shardwise.training.data.version_1 import Version1Encoder, find_version_1_data
from tests.training.chats import VOCAB, answer, byte_tokenizer, corpus_of, spelt_out, user, write_rows

TOKENIZER = byte_tokenizer()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def make(*names):
        for name in names:
            Path("d", name).parent.mkdir(parents=True, exist_ok=True)
            Path("d", name).write_text(f'{{"text": "{name}"}}\n' if name.endswith("jsonl") else name)
        return "d"

    return make


def names(sources):
    return [Path(source.name).relative_to("d").as_posix() for source in sources]


def test_a_folder_is_split_by_name(folder):
    found = find_data([folder("train.jsonl", "validation.jsonl", "test.jsonl", "README.md")])
    assert (names(found.sources), names(found.validation)) == (["train.jsonl"], ["validation.jsonl"])
    assert [note.text.partition(":")[0] for note in found.notes] == [str(Path("d/test.jsonl"))]
    assert names(find_data(["d"], split="validation").sources) == ["validation.jsonl"]


@pytest.mark.parametrize(
    "files",
    [
        ("my_training.jsonl", "dev-1.jsonl", "eval.jsonl", "other.jsonl"),
        ("train/a.jsonl", "train/b.jsonl", "val/a.jsonl", "testing/a.jsonl"),
        ("data/train-00000-of-00001.jsonl", "data/validation-00000-of-00001.jsonl"),
        ("train1.jsonl", "valid.2.jsonl", "constraints.jsonl", "latest.jsonl"),
    ],
)
def test_splits_are_those_that_datasets_finds(folder, files):
    data_files = pytest.importorskip("datasets.data_files")
    root = str(Path(folder(*files)).absolute())
    resolved = data_files.DataFilesDict.from_patterns(data_files.get_data_patterns(root), root)
    theirs = {Path(file).relative_to(root).as_posix(): str(split) for split, each in resolved.items() for file in each}
    assert {name: split for name in files if (split := split_of(Path(name)))} == theirs


def test_files_that_name_no_split_are_the_training_data_where_none_is_named(folder):
    found = find_data([folder("a.txt", "b.txt", "valid.txt")])
    assert (names(found.sources), names(found.validation)) == (["a.txt", "b.txt"], ["valid.txt"])


def test_only_files_that_hold_data_decide_the_splits(folder):
    folder("chats.jsonl", "training.md", "dev-setup.md")
    Path("d/training_args.json").write_text('{"lr": 1}')
    Path("d/validation.jsonl").write_text("\n")
    found = find_data(["d"])
    assert (names(found.sources), found.validation) == (["chats.jsonl", "dev-setup.md", "training.md"], ())


def test_splits_within_a_folder_that_is_named_as_one_are_warned_of(folder):
    found = find_data([folder("training_data/train.jsonl", "training_data/test.jsonl")])
    assert [note.code for note in found.notes] == ["splits-mixed"]


def test_what_is_left_out_of_a_folder_is_named(folder):
    folder("a.py", "b.rst", "notes.md")
    Path("d/empty.txt").touch()
    Path("d/sizes.csv").write_text("file,size\na,1\n")
    assert "a.py" in (note := find_data(["d"]).notes[0].text) and "b.rst" in note
    assert spelt_out(corpus_of("d", TOKENIZER), TOKENIZER) == ["⟦notes.md</s>⟧"]
    assert [Path(note.text.partition(":")[0]).name for note in find_data(["d"]).notes[1:]] == ["empty.txt", "sizes.csv"]
    assert spelt_out(corpus_of("d/**/*.py", TOKENIZER), TOKENIZER) == ["⟦a.py</s>⟧"]


def test_a_pattern_takes_the_files_of_the_folders_that_it_matches_once(folder):
    folder("x/a.txt", "y/z/b.txt")
    assert names(find_data(["d/*"]).sources) == names(find_data(["d/**"]).sources) == ["x/a.txt", "y/z/b.txt"]
    Path("e/empty").mkdir(parents=True)
    with pytest.raises(InputError, match="holds no data files"):
        find_data(["e/*"])


def test_a_pattern_over_several_splits_is_taken_with_a_warning(folder):
    found = find_data([folder("train.jsonl", "test.jsonl") + "/*.jsonl"])
    assert len(found.sources) == 2 and "test.jsonl: trained on" in found.notes[0].text


@pytest.mark.parametrize("data", ["d", "d/*", "d/**"])
def test_the_output_of_runs_is_never_data(folder, data):
    folder("a.txt", "run/log.jsonl", "earlier/log.jsonl", "earlier/step-1/manifest.json")
    assert names(find_data([data], out=Path("d/run")).sources) == ["a.txt"]


def test_a_run_that_began_under_the_first_rules_keeps_them(folder):
    folder("valid.txt", "a.csv")
    Path("d/train.txt").write_text("One.\n\n\nTwo.</s>")
    write_rows(Path("d/z.jsonl"), {"messages": [user("Q"), answer("A", weight=0)]})
    encoder = Version1Encoder(TOKENIZER, [], DataRules())
    assert spelt_out(prepare_corpus(find_version_1_data(["d"]).sources, lambda: encoder, VOCAB, int), TOKENIZER) == [
        "⟦One.\nTwo.</s>\n</s>valid.txt\n</s>⟧",
        "<|open|>user\nQ<|close|><|open|>assistant\n⟦A<|close|>⟧",
    ]
