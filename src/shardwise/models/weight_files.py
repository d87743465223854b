"""Finds how many bytes of tensors a model's safetensors files hold, without reading them."""

import re
from collections.abc import Iterable
from pathlib import Path

_LENGTH_BYTES = 8  # a file begins with the length of its header
_SHARD = re.compile(r"model(?:\.safetensors)?-\d+-of-(\d+)\.safetensors")


def checkpoint_files(names: Iterable[str]) -> list[str]:
    """Pick the files that transformers would load, or none unless all of them are there."""
    names = list(names)
    if "model.safetensors" in names:
        return ["model.safetensors"]
    shards = {name: int(found[1]) for name in names if (found := _SHARD.fullmatch(name))}
    counts = set(shards.values())
    is_numbered_from_0 = any(re.search(r"-0+-of-", name) for name in shards)  # gpt-oss's last is 2-of-2 of three
    return list(shards) if len(counts) == 1 and len(shards) - counts.pop() in (0, is_numbered_from_0) else []


def tensor_bytes(folder: Path) -> int | None:
    """Return the bytes behind the headers of a folder's checkpoint, or None if it has none that is whole."""
    total = 0
    try:
        for name in checkpoint_files(file.name for file in folder.iterdir()):
            with (folder / name).open("rb") as stream:
                header_bytes = int.from_bytes(stream.read(_LENGTH_BYTES), "little")
            if (size := (folder / name).stat().st_size - _LENGTH_BYTES - header_bytes) < 0:  # a Git LFS pointer
                return None
            total += size
    except OSError:
        return None
    return total or None
