"""Finds the GGUF files that a name stands for, on disk or on the Hub, and reads their headers."""

import contextlib
import re
from collections.abc import Generator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from shardwise.models.gguf.header import GgufHeader, read_header
from shardwise.models.gguf.names import hub_parts, local_path
from shardwise.models.hub import hub_chunks, hub_sizes
from shardwise.spec.errors import InputError, shown, unknown
from shardwise.spec.gguf import QUANT_ALIASES
from shardwise.spec.units import MiB

_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf", re.IGNORECASE | re.DOTALL)
_QUANT = re.compile(
    r"(?:^|[-._/])((?:ud-)?(?:[it]?q\d(?:_[a-z0-9]{1,3}){1,2}|bf16|fp?16|fp?32|mxfp4(?:_moe)?))(?=[-.])"
)
_SPELT = QUANT_ALIASES | {"fp32": "f32"}
_BESIDE_MODEL = ("mmproj", "imatrix")
_PREFERRED = ("q4_k_m", "q8_0")  # by llama.cpp's `-hf`, where no quant is named


class Shelf(NamedTuple):
    """A shelf is a folder or a Hub repository, with the size of each GGUF file on it."""

    sizes: dict[str, int]
    folder: Path | None = None
    hub_id: str | None = None
    revision: str | None = None

    def firsts(self) -> list[str]:
        """Return the file of each model, or its first part."""
        firsts = sorted({_parts(name)[0] for name in self.sizes})
        return [name for name in firsts if not any(word in Path(name).name.lower() for word in _BESIDE_MODEL)]

    def models(self) -> dict[str, str]:
        """Return those files by their quants, as their names spell them."""
        return {quant_in(name) or Path(name).stem.lower(): name for name in reversed(self.firsts())}

    def model_bytes(self, first: str) -> int:
        return sum(self.sizes.get(name, 0) for name in _parts(first))

    def words(self, first: str) -> tuple[str, ...]:
        """Return the words by which llama.cpp finds a model."""
        if self.folder:
            return "-m", str(self.folder / first)
        assert self.hub_id
        return "-hf", self.hub_id, "-hff", first

    def origin(self, name: str) -> str:
        return str(self.folder / name) if self.folder else f"{self.hub_id}/{name}"

    def header(self, first: str) -> GgufHeader:
        """Read a model's header. That of a split one has the first part's keys, and the tensors of all."""
        if absent := [name for name in _parts(first) if name not in self.sizes]:
            raise InputError(f"{self.origin(absent[0])} is missing", "a split model needs all its parts side by side")
        headers = []
        for name in _parts(first):
            with contextlib.closing(self._chunks(name)) as chunks:
                headers.append(read_header(chunks, self.sizes[name], self.origin(name)))
        if (count := headers[0].metadata.get("split.count", 0)) not in (0, len(headers)):
            raise InputError(
                f"{self.origin(first)} is one of {shown(count)} parts, and its name does not say so",
                "keep the parts side by side, under names that end like -00001-of-00003.gguf",
            )
        tensors = [tensor for header in headers for tensor in header.tensors]
        return GgufHeader(headers[0].metadata, tensors, sum(header.missing_bytes for header in headers))

    def _chunks(self, name: str) -> Generator[bytes, None, None]:
        if self.hub_id:
            yield from hub_chunks(self.hub_id, name, self.revision)
            return
        try:
            with Path(self.origin(name)).open("rb") as file:
                yield from iter(partial(file.read, MiB), b"")
        except OSError as error:
            raise InputError(f"cannot read {self.origin(name)}: {error.strerror}", "check its permissions") from error


class FoundModel(NamedTuple):
    shelf: Shelf
    first: str  # its file, or the first of its parts
    is_named: bool  # the user chose it among those on the shelf


def find_model(name: str, revision: str | None, quant: str | None) -> FoundModel:
    """Find the model that a name stands for. `quant` picks among the files of a folder or a repository."""
    path, parts = local_path(name), hub_parts(name)
    if path and not path.is_dir():
        beside = {part: path.with_name(part) for part in _parts(path.name)}
        sizes = {part: file.stat().st_size for part, file in beside.items() if file.exists()}
        return FoundModel(Shelf(sizes, path.parent), _parts(path.name)[0], is_named=True)
    if path:
        files = (file for pattern in ("*.gguf", "*/*.gguf") for file in path.glob(pattern) if file.is_file())
        return _picked(
            Shelf({file.relative_to(path).as_posix(): file.stat().st_size for file in files}, path), name, quant
        )
    if parts is None:
        raise InputError(f"there is no file {shown(name)}", "give a GGUF file's path, or OWNER/NAME:Q4_K_M for the Hub")
    revision = revision or parts.revision
    sizes = {file: size for file, size in hub_sizes(parts.hub_id, revision).items() if file.endswith(".gguf")}
    shelf = Shelf(sizes, hub_id=parts.hub_id, revision=revision)
    if parts.file and parts.file not in sizes:
        raise unknown(f"file in {parts.hub_id}:", parts.file, sizes)
    if parts.file:
        return FoundModel(shelf, _parts(parts.file)[0], is_named=True)
    return _picked(shelf, parts.hub_id, parts.tag or quant)


def quant_in(file: str) -> str | None:
    found = _QUANT.findall(file.lower())
    return str(found[-1]) if found else None


def spellings(quant: str) -> tuple[str, ...]:
    """Return what file names may call a quant. `UD` marks Unsloth's own mix."""
    aliases = (alias for alias, meant in _SPELT.items() if meant == quant)
    return quant, f"ud-{quant}", _SPELT.get(quant, quant), *aliases


def _picked(shelf: Shelf, place: str, quant: str | None) -> FoundModel:
    if not (models := shelf.models()):
        raise InputError(
            f"{place} holds no GGUF model", "for a model's own config, leave out the tag and give --quantize"
        )
    if shelf.folder and len(set(map(_model_name, shelf.firsts()))) > 1:
        raise InputError(f"{place} holds several models", f"name one of its files, such as {shelf.firsts()[0]}")
    if quant is None:
        usual = next((models[each] for each in _PREFERRED if each in models), min(models.values()))
        return FoundModel(shelf, usual, is_named=len(models) == 1)
    for spelling in spellings(quant.lower()):
        if spelling in models:
            return FoundModel(shelf, models[spelling], is_named=True)
    raise unknown(f"quant in {place}:", quant, sorted(each.upper() for each in models))


def _model_name(file: str) -> str:
    return _QUANT.split(Path(file).name.lower())[0]


def _parts(name: str) -> list[str]:
    if (part := _PART.fullmatch(name)) is None or not int(part[3]):
        return [name]
    return [f"{part[1]}-{number:05}-of-{part[3]}{name[-5:]}" for number in range(1, int(part[3]) + 1)]
