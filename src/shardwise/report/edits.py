"""Shows the edits of a job file as a small diff."""

import json
import re
from itertools import groupby
from typing import Any

from shardwise.spec.prediction import Fix

_PLAIN_WORD = re.compile(r"(?!(?:no|yes|on|off|true|false|null)$)[a-z][\w.,/-]*", re.IGNORECASE)


def diff_lines(fix: Fix) -> list[tuple[str, str]]:
    """Return each line with its style."""
    lines = []
    for file, edits in groupby(fix.diff, key=lambda edit: edit.file):
        lines.append((f"in {file}", "dim"))
        for edit in edits:
            if edit.old is not None:
                lines.append((f"- {edit.key}: {_spelt(edit.old, file)}", "red"))
            if edit.new is not None:
                lines.append((f"+ {edit.key}: {_spelt(edit.new, file)}", "green"))
    return [*lines, (f"with {fix.other_flags}", "")] if fix.diff and fix.other_flags else lines


def edit_words(fix: Fix) -> str:
    """Return the edits in one line, or the flags of a fix that has none."""
    edits = [f"{edit.key}: {_spelt(edit.new, edit.file)}" for edit in fix.diff]
    return "; ".join(filter(None, (*edits, fix.other_flags))) or fix.flags


def _spelt(value: Any, file: str) -> str:
    """Spell a value so that it can be pasted. JSON is YAML too, where a word needs no quotes."""
    is_word = isinstance(value, str) and _PLAIN_WORD.fullmatch(value) and not file.lower().endswith(".json")
    return str(value) if is_word else json.dumps(value, default=str)
