"""Says whether a model's name stands for GGUF files. Every command asks, so this imports next to nothing."""

import os
import re
from pathlib import Path
from typing import NamedTuple

_HUB_NAME = re.compile(
    r"(?:(?:https://)?(?:hf|huggingface)\.co/)?(?P<hub_id>\w[\w.-]*/[\w.-]+)"
    r"(?::(?P<tag>[\w.-]+)|/(?:(?:blob|resolve)/(?P<revision>[^/]+)/)?(?P<file>[^?]+\.gguf)(?:\?.*)?)?"
)


class HubParts(NamedTuple):
    hub_id: str
    tag: str | None
    revision: str | None
    file: str | None


def names_gguf(name: str) -> bool:
    """Say whether this is a GGUF file, a folder of them without a config, or such a repository on the Hub."""
    if (path := local_path(name)) is None:
        parts = hub_parts(name)
        return name.lower().endswith(".gguf") or bool(parts and (parts.tag or parts.file or "gguf" in name.lower()))
    try:
        if path.is_dir():
            return not (path / "config.json").exists() and any((*path.glob("*.gguf"), *path.glob("*/*.gguf")))
        if path.suffix.lower() == ".gguf" or not path.is_file():  # a pipe can be read only once
            return path.suffix.lower() == ".gguf"
        with path.open("rb") as file:  # Ollama's files have no suffix
            return file.read(4) == b"GGUF"
    except OSError:
        return False


def local_path(name: str) -> Path | None:
    path = os.path.expanduser(name)  # noqa: PTH111 (Path's own raises on an unknown user)
    return Path(path).absolute() if name and os.path.exists(path) else None  # noqa: PTH110 (and on a long name)


def hub_parts(name: str) -> HubParts | None:
    found = _HUB_NAME.fullmatch(name)
    is_path = not found or found["hub_id"].lower().endswith(".gguf") or os.path.isdir(name.partition("/")[0])  # noqa: PTH112
    return None if found is None or (is_path and not found["tag"]) else HubParts(**found.groupdict())
