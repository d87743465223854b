"""Lets a notebook show a record. Views are built on records, so the package's root hands the renderer down to here."""

from collections.abc import Callable

renderers: list[Callable[[object], dict[str, str]]] = []  # each gives a record's text by MIME type
