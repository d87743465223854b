"""Reads text files by lines, and cuts a long document into passages."""

import bz2
import gzip
import json
import lzma
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from shardwise.spec.errors import InputError
from shardwise.spec.files import refuse_lfs_pointer
from shardwise.training.data.items import Passage

PASSAGE_CHARS = 2**16  # a text file reaches the tokenizer in pieces of about this size

_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")  # undecodable bytes arrive as surrogates

Lines = Iterable[tuple[int, str]]


def numbered_lines(path: Path, limit: int = -1) -> Iterator[tuple[int, str]]:
    """Yield numbered lines without BOM or CR. One longer than `limit` comes in several pieces."""
    opener = _OPENERS.get(path.suffix.lower(), open)
    number = 1
    try:
        with opener(path, "rb") as raw:
            head = raw.read(64)
        refuse_lfs_pointer(path, head, "data")
        encoding = json.detect_encoding(head)
        file: IO[str]
        # Without a BOM, what looks like UTF-16 is as likely to be raw token ids.
        with opener(
            path, "rt", encoding="utf-8" if encoding.endswith("e") else encoding, errors="surrogateescape"
        ) as file:
            while line := file.readline(limit):
                if _NOT_TEXT.search(line):
                    raise UnicodeError
                yield number, line.lstrip("\ufeff")  # joined files have one at each seam
                if line.endswith("\n"):
                    number += 1
    except UnicodeError as error:
        raise InputError(
            f"{path}, line {number}: this is not UTF-8 text", "save the file as UTF-8, with no NUL bytes"
        ) from error
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read the data {path}: {reason}", "check that it is whole and readable") from error


def passages(path: Path, lines: Lines) -> Iterator[Passage]:
    """Yield the lines of a file as one document. One with nothing but white space gives none."""
    text, start, opens = "", 1, True
    for number, line in lines:
        if not text:
            start = number
        elif len(text) >= PASSAGE_CHARS:
            cut = _between_words(text)
            yield Passage(text=text[:cut], place=f"{path}, lines {start} to {number}", opens=opens, closes=False)
            text, start, opens = text[cut:], number, False
        text += line
    if text.strip() or not opens:
        yield Passage(text=text, place=f"{path}, from line {start}", opens=opens)


def _between_words(text: str) -> int:
    """Find where a cut leaves the tokens as they would be without it: before the last space that stands alone."""
    match = re.search(r".*\S(?= \S)", text, re.DOTALL) if re.search(r"\S \S", text) else None
    return match.end() if match else len(text)
