import gzip
import json
import os
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from shardwise import InputError, RunError
from shardwise.training.data import encoder, text_files
from shardwise.training.data.finder import find_data
from shardwise.training.data.samples import NO_LOSS, Samples
from shardwise.training.data.shuffle import sample_at
from shardwise.training.data.sources import names_hub
from shardwise.training.demo import END, write_byte_tokenizer
from tests.training.chats import corpus_of

VOCAB = 257
TEMPLATE = "{% for m in messages %}[{{ m.role }}]{{ m.content | trim }}<|end|>\n{% endfor %}"
LINES = ["The café opens at nine.", "  Indented, with 漢字.", "The end."]
TEXT = "".join(line + "\n" for line in LINES)
ROWS = "".join(json.dumps({"text": line}, ensure_ascii=False) + "\n" for line in LINES)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    write_byte_tokenizer(folder)
    return folder


@pytest.fixture
def tokenizer(folder):
    return transformers.PreTrainedTokenizerFast.from_pretrained(folder, chat_template=TEMPLATE)


@pytest.fixture
def load(tmp_path, tokenizer):
    def load(name, content=None, *, vocab=VOCAB):
        path = tmp_path / name
        if isinstance(content, np.ndarray):
            np.save(path, content)
        elif content is not None:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return corpus_of(path, tokenizer, vocab=vocab)

    return load


def learnt(corpus, seq):
    """The labelled tokens of each sample."""
    samples = Samples(corpus, seq)
    return [row[row != NO_LOSS].tolist() for row in samples.rows(range(len(samples))).labels]


def chat(*turns):
    roles = ["user", "assistant"] * len(turns)
    return json.dumps({"messages": [{"role": r, "content": c} for r, c in zip(roles, turns, strict=False)]}) + "\n"


def test_a_text_file_is_one_document_cut_into_windows(load, tokenizer):
    windows = learnt(load("a.txt", TEXT), 16)
    assert {len(window) for window in windows[:-1]} == {16}
    assert tokenizer.decode([token for window in windows for token in window]) == TEXT + END


def test_each_json_line_is_a_document(load, tokenizer):
    [window] = learnt(load("a.jsonl", ROWS + '{"text": ""}\n'), 128)
    assert tokenizer.decode(window) == "".join(line + END for line in LINES)


SAVED = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "joined files": lambda text: b"".join(line.encode("utf-8-sig") for line in text.splitlines(keepends=True)),
}


@pytest.mark.parametrize("way", SAVED)
@pytest.mark.parametrize(("name", "text"), [("txt", TEXT), ("jsonl", ROWS)], ids=["txt", "jsonl"])
def test_the_way_a_file_was_saved_changes_nothing(load, name, text, way):
    clean, other = load(f"clean.{name}", text), load(f"other.{name}", SAVED[way](text))
    assert learnt(other, 16) == learnt(clean, 16)
    assert other.digest == clean.digest


@pytest.mark.parametrize("name", ["a.txt", "a.md"])
def test_text_is_learnt_as_written_and_blank_lines_mean_nothing_between_rows(load, tokenizer, name):
    for text in ("One.\n\n\nTwo.\n", "\n \t\nNo last newline"):
        assert tokenizer.decode(learnt(load(name, text), 64)[0]) == text + END
    assert load("a.jsonl", "\n" + ROWS.replace("\n", "\n\n \t\n").rstrip()).digest == load("b.jsonl", ROWS).digest


def test_ids_that_are_rewritten_during_a_run_stop_it_and_ids_that_are_replaced_do_not(load, tmp_path):
    rewritten, replaced = (Samples(load(name, np.arange(32)), 16) for name in ("a.npy", "b.npy"))
    np.save(tmp_path / "new.npy", np.zeros(32, int))
    (tmp_path / "new.npy").replace(tmp_path / "b.npy")
    assert replaced.rows([1]).input_ids[0].tolist() == list(range(16, 32))
    np.save(tmp_path / "a.npy", np.zeros(32, int))
    os.utime(tmp_path / "a.npy", (0, 0))  # the clock may not have ticked yet
    with pytest.raises(RunError, match=r"a\.npy has been rewritten"):
        rewritten.rows([1])


def test_an_entry_that_a_kill_left_is_cleared_and_one_that_is_being_written_is_not(load):
    from filelock import FileLock

    cache = Path(load("a.txt", TEXT).entry.folder).parent
    for name in ("killed", "live"):
        (cache / name).mkdir()
        (cache / name / "text").write_bytes(b"half")
    with FileLock(cache / "live.lock"):
        load("a.txt")
    assert [(cache / name).exists() for name in ("killed", "live")] == [False, True]


def test_other_containers_give_the_tokens_of_json_lines(load, tmp_path):
    datasets = pytest.importorskip("datasets")
    table = datasets.Dataset.from_dict({"text": LINES})
    table.to_parquet(tmp_path / "a.parquet")
    datasets.DatasetDict(train=table).save_to_disk(tmp_path / "saved")
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts" / "README.md").write_text("Not data.")
    for number, row in enumerate(ROWS.splitlines()):
        (tmp_path / "parts" / f"{number}.jsonl").write_bytes(row.encode())
    others = [
        load("a.parquet"),
        load("saved"),
        load("parts"),
        load("parts/*.jsonl"),
        load("a.JSONL.gz", gzip.compress(ROWS.encode())),
        load("misnamed.txt", ROWS),
        load("array.json", json.dumps([{"text": line} for line in LINES], indent=2)),
    ]
    assert {other.digest for other in others} == {load("a.jsonl", ROWS).digest}


def test_only_what_cannot_be_a_path_goes_to_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    assert all(map(names_hub, ["owner/name", "owner/name:config:test", "hf:name"]))
    for typo in ("data/train", "dta/train.jsonl", "train"):
        with pytest.raises(InputError, match="does not exist"):
            find_data([typo])


def test_a_long_file_is_tokenized_in_pieces_as_if_whole(tmp_path, monkeypatch):
    from tokenizers import ByteLevelBPETokenizer

    text = "one line of  words, \n" * 30 + "words without a break " * 50 + "\n"
    merging = ByteLevelBPETokenizer()
    merging.train_from_iterator([text], vocab_size=300, show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=merging._tokenizer)
    monkeypatch.setattr(text_files, "PASSAGE_CHARS", 50)
    (tmp_path / "a.txt").write_text(text)
    corpus = corpus_of(tmp_path / "a.txt", tokenizer)
    assert learnt(corpus, 4096) == [tokenizer.encode(text)]


BAD = [
    ("a.txt", b"", "a.txt is empty"),
    ("a.txt", b"\xef\xbb\xbf\r\n \n", "a.txt is empty"),
    ("a.txt", b"fine\n\ncaf\xe9\n", "a.txt, line 3: this is not UTF-8"),
    ("ids", np.arange(9, dtype="<u2").tobytes(), "line 1: this is not UTF-8"),
    ("a.txt", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ("a.txt.gz", gzip.compress(b"words " * 99)[:-9], "cannot read the data"),
    ("a.xlsx", b"PK", ".xlsx files are not read"),
    ("a.jsonl", '{"text": "a"}\n\n{"text": "b\n', "a.jsonl, line 3: not valid JSON"),
    ("a.jsonl", '{"text": "a"}\n{"txt": "b"}\n', "or `text`, only ['txt']"),
    ("a.jsonl", '{"text": null}\n', "line 1: `text` is None"),
    ("a.jsonl", '{"text": "\\ud83d"}\n', "line 1: the text holds half"),
    ("a.jsonl", "[1]\n", "line 1, item 1: 1 is not an object"),
    ("a.parquet", b"PAR1 cut", "as Parquet"),
    ("a.npy", np.array([1, 2, 257, 3]), "a.npy, index 2: the token id 257 is outside the model's vocabulary of 257"),
    ("a.npy", np.asfortranarray([[1, 2, 3], [4, -100, 5]]), "index 1, 1: the token id -100"),
    ("a.npy", np.array([1.0, 2.0]), "holds float64"),
    ("a.npy", np.array([[1], [2, 3]], dtype=object), "cannot read"),
    ("a.npy", np.array([], dtype=int), "a.npy"),
    ("a.npy", b"1 2 3", "cannot read"),
]


@pytest.mark.parametrize(("name", "content", "message"), BAD, ids=[case[2] for case in BAD])
def test_bad_data_is_named_with_its_place(load, name, content, message):
    with pytest.raises(InputError) as caught:
        load(name, content)
    assert message in caught.value.message


def test_a_tokenizer_larger_than_the_model_is_named_with_the_line(load):
    with pytest.raises(InputError, match=r"a\.jsonl, line 1: the token id 256"):
        load("a.jsonl", ROWS, vocab=256)


def test_token_ids_of_any_type_and_shape(load):
    ids = np.arange(22)
    assert learnt(load("a.npy", ids), 10) == [list(range(10)), list(range(10, 20)), [20, 21]]
    assert load("b.npy", ids.astype(">u2")).digest == load("c.npy", ids.astype("u1")).digest == load("a.npy").digest
    assert learnt(load("rows.npy", ids.reshape(2, 11)), 10) == [list(range(10)), list(range(11, 21))]
    with pytest.raises(InputError, match="no sequence of 2 tokens"):
        Samples(load("one.npy", ids[:1]), 10)


def test_only_answers_and_their_end_marks_are_learnt(load, tokenizer):
    corpus = load("a.jsonl", chat("Say yes", " yes ", "Again: yes", "yes, é"))
    assert tokenizer.decode(learnt(corpus, 128)[0]) == f"yes{END}yes, é{END}"
    rows = Samples(corpus, 128).rows([0])
    assert tokenizer.decode(rows.input_ids[0, : rows.real_tokens]) == (
        f"[user]Say yes{END}\n[assistant]yes{END}\n[user]Again: yes{END}\n[assistant]yes, é{END}\n"
    )


def test_answers_match_those_that_a_template_marks_itself(load, tokenizer):
    """This template, like Qwen3's, writes the last answer otherwise than earlier ones."""
    tokenizer.chat_template = (
        "{% for m in messages %}[{{ m.role }}]{% if m.role == 'assistant' %}{% if loop.last %}<think/>{% endif %}"
        "{% generation %}{{ m.content }}<|end|>{% endgeneration %}{% else %}{{ m.content }}<|end|>{% endif %} "
        "{% endfor %}"
    )
    line = chat("a", "a", "[assistant]", "b [user]")
    marked = tokenizer.apply_chat_template(json.loads(line)["messages"], return_assistant_tokens_mask=True)
    expected = np.array(marked["input_ids"])[np.array(marked["assistant_masks"], bool)]
    assert learnt(load("a.jsonl", line), 128) == [expected.tolist()]


def test_long_conversations_are_cut_or_left_out_and_counted(load, tokenizer):
    long = chat("q" * 50, "lost")
    corpus = load("a.jsonl", long + chat("q", "a") + long + long + chat("q", "b" * 50) + chat("q", "c") + long)
    assert [tokenizer.decode(ids) for ids in learnt(corpus, 24)] == [f"a{END}", "bbbb", f"c{END}"]
    assert "5 of 7 conversations are cut at --seq 24, and 4 with no answer" in Samples(corpus, 24).warning
    with pytest.raises(InputError, match="raise --seq"):
        Samples(corpus, 8)


def test_data_is_tokenized_once_until_it_or_the_tokenizer_changes(load, tokenizer, tmp_path):
    def tokens_made():
        counts = []
        corpus = corpus_of(tmp_path / "a.jsonl", tokenizer, vocab=VOCAB, advance=counts.append)
        return sum(counts), corpus

    first = load("a.jsonl", chat("q", "a"))
    assert tokens_made() == (0, first)
    os.truncate(f"{first.entry.folder}/chat", 8)
    assert tokens_made() == (23, first)
    tokenizer.chat_template = "!" + TEMPLATE
    assert tokens_made()[0] == 24
    assert tokenizer.decode(learnt(load("a.jsonl", chat("q", "b")), 32)[0]) == f"b{END}"


def test_memory_does_not_grow_with_the_corpus(load, monkeypatch, tmp_path):
    monkeypatch.setattr(text_files, "PASSAGE_CHARS", 2**11)
    monkeypatch.setattr(encoder, "BATCH_CHARS", 2**13)

    def peak(copies):
        (tmp_path / f"{copies}.txt").write_text(TEXT * copies, encoding="utf-8")
        tracemalloc.start()
        Samples(load(f"{copies}.txt"), 8).rows([0])
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    assert peak(5000) < 1.3 * peak(500)


@given(st.integers(1, 70), st.integers(0, 2**32 - 1), st.integers(0, 1000))
def test_an_epoch_sees_each_sample_once(count, seed, epoch):
    assert sorted(sample_at(epoch * count + index, count, seed) for index in range(count)) == list(range(count))


def test_the_order_is_well_mixed_and_differs_by_epoch_and_seed():
    orders = [
        [sample_at(start + index, 1000, seed) for index in range(1000)] for start, seed in [(0, 0), (1000, 0), (0, 1)]
    ]
    correlations = np.corrcoef([range(1000), *orders]) - np.eye(4)
    assert abs(correlations).max() < 0.12  # four standard errors


def test_the_order_is_the_one_that_saved_runs_rely_on():
    assert [sample_at(position, 10, 0) for position in range(12)] == [4, 7, 5, 0, 2, 9, 8, 1, 3, 6, 0, 4]
