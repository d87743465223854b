"""Keeps the manifest, which lists a checkpoint's files with sizes and checksums, and carries its own checksum too."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import msgspec

from shardwise.checkpoint.errors import BadFileError, inside, noting
from shardwise.spec.commands.checkpoint import Fault
from shardwise.spec.errors import InputError
from shardwise.spec.record import Record

FORMAT = 1
MANIFEST = "manifest.json"  # of a step
EXPORT_MANIFEST = "export.json"  # of the weights that a finished run leaves beside its steps
RESTORE = "restore it from a copy, or use an earlier step"

# Every format starts so. The digest is of all the bytes after it.
_SEAL_START = b'{\n  "sha256": "'
_SEAL_END = len(_SEAL_START) + 64
_HASHING_THREADS = 8  # hashlib releases the GIL, and one thread is slower than a fast disk
_THREADED_FROM_BYTES = 2**24


class NewerFormatError(InputError):
    """The checkpoint is whole, but from a later version. It must not be taken for a damaged one."""


class FileEntry(Record, frozen=True, kw_only=True):
    bytes: int
    sha256: str


class Manifest(Record, frozen=True, kw_only=True):
    format: int = FORMAT
    step: int
    ranks: int = 1
    validation_loss: float | None = None
    identity: dict[str, Any] = {}  # always empty; part of format 1
    aliases: dict[str, str] = {}  # the other names of tied weights, each with the stored one
    files: dict[str, FileEntry]


def write_manifest(path: Path, manifest: Manifest) -> None:
    rest = b'",' + json.dumps(manifest.to_dict(), indent=2).encode().removeprefix(b"{") + b"\n"
    path.write_bytes(_SEAL_START + hashlib.sha256(rest).hexdigest().encode() + rest)


def read_manifest(path: Path) -> Manifest:
    try:
        text = path.read_bytes()
    except OSError as error:
        state = "is missing" if isinstance(error, FileNotFoundError) else f"cannot be read: {error.strerror}"
        raise BadFileError(path, f"{path} {state}", RESTORE) from error
    if text[:_SEAL_END] != _SEAL_START + hashlib.sha256(text[_SEAL_END:]).hexdigest().encode():
        raise BadFileError(path, f"{path} is damaged: it does not match its own checksum", RESTORE)
    try:
        fields = msgspec.json.decode(text, type=dict)
        if isinstance(fields.get("format"), int) and fields["format"] > FORMAT:
            raise NewerFormatError(
                f"{path.parent} is in checkpoint format {fields['format']}, and this shardwise reads up to {FORMAT}",
                "upgrade shardwise",
            )
        return msgspec.convert(fields, Manifest)
    except msgspec.MsgspecError as error:
        raise BadFileError(path, f"{path} is not a manifest: {error}", RESTORE) from error


def digest(path: Path, algorithm: str = "sha256") -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, lambda: hashlib.new(algorithm, usedforsecurity=False)).hexdigest()


def entry_of(path: Path) -> FileEntry:
    return FileEntry(bytes=path.stat().st_size, sha256=digest(path))


def check_files(path: Path, manifest: Manifest, *, checksums: bool) -> list[Fault]:
    """List what is wrong with the files of the manifest at `path`. Without `checksums`, only sizes are compared."""

    def faults_of(name: str) -> list[Fault]:
        faults: list[Fault] = []
        with noting(faults, path.parent / name):
            check_file(inside(path, name), manifest.files[name], checksums=checksums)
        return faults

    large = checksums and sum(entry.bytes for entry in manifest.files.values()) > _THREADED_FROM_BYTES
    with ThreadPoolExecutor(_HASHING_THREADS) as pool:
        found = pool.map(faults_of, manifest.files) if large else map(faults_of, manifest.files)
        return [fault for faults in found for fault in faults]


def check_file(file: Path, entry: FileEntry, *, checksums: bool) -> None:
    if not file.is_file():
        raise BadFileError(file, f"{file} is missing", RESTORE)
    if (size := file.stat().st_size) != entry.bytes:
        state = "is cut short" if size < entry.bytes else "is too long"
        raise BadFileError(file, f"{file} {state}: it has {size:,} bytes, and was saved with {entry.bytes:,}", RESTORE)
    if checksums and digest(file) != entry.sha256:
        raise BadFileError(file, f"{file} is damaged: it does not match its SHA-256 checksum", RESTORE)
