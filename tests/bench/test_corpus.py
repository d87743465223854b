import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardwise import InputError
from shardwise.bench.lm.corpus import load_corpus
from shardwise.bench.lm.words import split_words

TEXTS = {"train": "The café, the end.\n\nThe cat\n", "valid": "the dog\n", "test": "cat\n"}
# <unk> <pad> <sos> <eos> the , . café cat end
NUMBERS = [[4, 7, 5, 4, 9, 6, 3, 3, 4, 8, 3], [4, 0, 3], [8, 3]]


def write(folder, name="{}.txt", **how):
    for split, text in TEXTS.items():
        (folder / name.format(split)).write_text(text, **{"encoding": "utf-8", **how})
    return folder


def numbers(corpus):
    return [list(words) for words in corpus[1:]]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("Don't PAY $3.50!", "don ' t pay $3 . 50 !"),
        ('a"b" (c),d?e', "ab ( c ) , d ? e"),
        ("one<BR />two;three:four<br/>", "one two three four<br/>"),
        (" well-known\t“a/b” <unk> @-@ ", "well-known “a/b” <unk> @-@"),
    ],
)
def test_basic_english(line, words):
    assert split_words(line) == words.split(" ")


@given(st.lists(st.sampled_from([*"aB'\".,()!?;:- \t", "<br", "/>", "<br />"])).map("".join))
def test_words_are_what_one_pattern_finds(line):
    plain = line.lower().replace('"', "").replace("<br />", " ")
    assert split_words(line) == re.findall(r"['.,()!?]|[^'.,()!?;:\s]+", plain)


@pytest.mark.parametrize(
    "how",
    [{}, {"name": "wiki.{}.tokens"}, {"encoding": "utf-8-sig", "newline": "\r\n"}, {"encoding": "utf-16"}],
)
def test_the_vocabulary_comes_from_the_training_text_however_it_was_saved(tmp_path, how):
    corpus = load_corpus(write(tmp_path, **how))
    assert (corpus.vocabulary, numbers(corpus)) == (10, NUMBERS)


@pytest.mark.parametrize(
    ("content", "cause"), [(None, "has no valid.txt"), (b" \n\n", "has no words"), (b"caf\xe9 au lait", "not Unicode")]
)
def test_a_bad_file_is_named(tmp_path, content, cause):
    (write(tmp_path) / "valid.txt").unlink()
    if content is not None:
        (tmp_path / "valid.txt").write_bytes(content)
    with pytest.raises(InputError, match=cause):
        load_corpus(tmp_path)


def test_the_hubs_files_are_read_from_its_cache_and_their_absence_points_to_data(tmp_path, monkeypatch):
    import pyarrow
    from huggingface_hub import constants
    from pyarrow import parquet

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(InputError, match=r"(?s)cannot get Salesforce/wikitext.*--data"):
        load_corpus(None)

    repository, commit = tmp_path / "datasets--Salesforce--wikitext", "0" * 40
    files = repository / "snapshots" / commit / "wikitext-2-v1"
    files.mkdir(parents=True)
    (repository / "refs").mkdir(exist_ok=True)
    (repository / "refs" / "main").write_text(commit)
    for name, text in zip(("train", "validation", "test"), TEXTS.values(), strict=True):
        parquet.write_table(pyarrow.table({"text": text.splitlines()}), files / f"{name}-00000-of-00001.parquet")
    assert numbers(load_corpus(None)) == NUMBERS


def test_wikitext_2_has_fairscales_vocabulary(reference_data):
    assert load_corpus(reference_data / "wikitext-2").vocabulary == 28_785
