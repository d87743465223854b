"""Splits text into words by the rules of torchtext's `basic_english`, and numbers them."""

from array import array
from collections import Counter
from collections.abc import Sequence

UNKNOWN, END = "<unk>", "<eos>"
# Padding and a start mark are never used. torchtext reserved them, so they count towards fairscale's 28,785 entries.
RESERVED = (UNKNOWN, "<pad>", "<sos>", END)

# In order: a dropped quote can complete a line-break tag.
_REWRITES = (
    ('"', ""),
    ("<br />", " "),
    *((mark, f" {mark} ") for mark in "'.,()!?"),
    *((mark, " ") for mark in ";:"),
)


def split_words(line: str) -> list[str]:
    line = line.lower()
    for old, new in _REWRITES:
        line = line.replace(old, new)
    return line.split()


def text_words(lines: Sequence[str]) -> list[str]:
    """Return the words of every line, with an end mark after each line."""
    return [word for line in lines for word in (*split_words(line), END)]


def vocabulary_of(words: Sequence[str]) -> dict[str, int]:
    """Number the words: reserved entries first, then by falling frequency, with ties in alphabetical order."""
    counts = Counter(words)
    ordered = dict.fromkeys((*RESERVED, *sorted(counts, key=lambda word: (-counts[word], word))))
    return {word: number for number, word in enumerate(ordered)}


def numbered(words: Sequence[str], vocabulary: dict[str, int]) -> "array[int]":
    unknown = vocabulary[UNKNOWN]
    return array("i", [vocabulary.get(word, unknown) for word in words])
