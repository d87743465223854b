"""Loads WikiText-2, or any three texts like it, from a folder or from the Hub."""

import hashlib
import io
from array import array
from importlib.util import find_spec
from json import detect_encoding
from pathlib import Path
from typing import NamedTuple

from shardwise.bench.lm.words import END, numbered, text_words, vocabulary_of
from shardwise.spec.errors import InputError, MissingExtraError, install_line
from shardwise.spec.files import PathLike, refuse_lfs_pointer

HUB_DATASET = "Salesforce/wikitext"
_HUB_FILE = "wikitext-2-v1/{split}-00000-of-00001.parquet"
_SPLITS = {"train": "train", "valid": "validation", "test": "test"}  # and their names on the Hub
# pytorch/examples' names, and those in the authors' archives.
_FILE_NAMES = ("{split}.txt", "wiki.{split}.tokens", "wiki.{split}.raw")
_FOLDER_HINT = "give --data a folder with train.txt, valid.txt and test.txt"


class WordCorpus(NamedTuple):
    vocabulary: int
    train: "array[int]"
    valid: "array[int]"
    test: "array[int]"

    @property
    def fingerprint(self) -> str:
        """Return a hash of the training words, whatever file they came from."""
        return hashlib.sha256(self.train).hexdigest()[:12]


def load_corpus(folder: PathLike | None) -> WordCorpus:
    texts = {}
    for split in _SPLITS:
        texts[split] = text_words(_hub_lines(split) if folder is None else _file_lines(_find(folder, split)))
        if all(word == END for word in texts[split]):
            raise InputError(f"the {split} text in {folder or HUB_DATASET} has no words", _FOLDER_HINT)
    vocabulary = vocabulary_of(texts["train"])
    return WordCorpus(len(vocabulary), *(numbered(words, vocabulary) for words in texts.values()))


def _find(folder: PathLike, split: str) -> Path:
    home = Path(folder).expanduser()
    if not home.is_dir():
        raise InputError(f"--data {folder} {'is not a folder' if home.exists() else 'does not exist'}", _FOLDER_HINT)
    names = [name.format(split=word) for word in (split, _SPLITS[split]) for name in _FILE_NAMES]
    for name in names:
        if (home / name).is_file():
            return home / name
    raise InputError(f"{folder} has no {names[0]} (or {names[1]})", _FOLDER_HINT)


def _file_lines(path: Path) -> list[str]:
    try:
        data = path.read_bytes()
        text = data.decode(detect_encoding(data))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}", _FOLDER_HINT) from error
    except UnicodeError as error:
        raise InputError(f"{path} is not Unicode text: {error}", "save it as UTF-8") from error
    refuse_lfs_pointer(path, data, "text")
    return list(io.StringIO(text, newline=None))


def _hub_lines(split: str) -> list[str]:
    if find_spec("pyarrow") is None:
        raise MissingExtraError("reading WikiText-2 from the Hub needs pyarrow", install_line("run"))
    from huggingface_hub import hf_hub_download
    from pyarrow import parquet

    try:
        path = hf_hub_download(HUB_DATASET, _HUB_FILE.format(split=_SPLITS[split]), repo_type="dataset")
    except Exception as error:  # each HTTP client that the Hub's library has used raises errors of its own
        raise InputError(
            f"cannot get {HUB_DATASET} from the Hub ({type(error).__name__})", f"check the network, or {_FOLDER_HINT}"
        ) from error
    lines: list[str] = parquet.read_table(path, columns=["text"])["text"].to_pylist()
    return lines
