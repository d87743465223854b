"""Records which files of a folder shardwise wrote, so that it replaces those and no others."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from shardwise.spec.documents import Document, read_document, write_document
from shardwise.spec.errors import InputError


class WrittenFiles(Document, frozen=True, kw_only=True, tag="written-files"):
    sha256: dict[str, list[str]]  # by name. While a file is being replaced it has two, the old and the new


class Ledger:
    """A ledger lies in the folder whose files it lists. A file that was edited since is the user's.

    `recognise` gives the checksums of our files, by name, in a folder that has no ledger.
    """

    def __init__(self, path: Path, recognise: Callable[[Path], dict[str, list[str]]]) -> None:
        self.path, self.folder = path, path.parent
        if os.path.lexists(path):
            try:
                self._sha256: dict[str, list[str]] = read_document(path, WrittenFiles, "list of written files").sha256
            except InputError as error:
                raise InputError(error.message, "delete it, and it is made again") from error
        else:
            self._sha256 = recognise(self.folder)

    def users_files(self, names: Iterable[str], coming: Mapping[str, str] = {}) -> list[str]:
        """Return the paths of those files that exist, and neither are ours nor have the checksum that is `coming`."""
        return [
            str(self.folder / name)
            for name in sorted(set(names))
            if os.path.lexists(self.folder / name) and not self._holds(name, coming.get(name))
        ]

    def require_free(self, names: Iterable[str], hint: str, *, coming: Mapping[str, str] = {}) -> None:
        """Raise if writing these files would replace one of the user's."""
        if taken := self.users_files(names, coming):
            what = "it, or it was" if len(taken) == 1 else "them, or they were"
            raise InputError(f"{', '.join(taken)} would be replaced, and shardwise did not write {what} changed", hint)

    def edited(self) -> list[Path]:
        """List the files that we wrote, and that were changed since."""
        return [self.folder / name for name in self._sha256 if (self.folder / name).exists() and not self._holds(name)]

    def save(self) -> None:
        if self._sha256:
            write_document(self.path, WrittenFiles(sha256=self._sha256))

    @contextmanager
    def replacing(self, coming: Mapping[str, str]) -> Iterator[list[Path]]:
        """Yield our present files, and record the `coming` ones in their place. After a kill, both count as ours."""
        present = [self.folder / name for name in self._sha256 if self._holds(name)]
        for name, sha256 in coming.items():
            self._sha256[name] = [*self._sha256.get(name, ()), sha256]
        self.save()
        yield present
        self._sha256 = {name: [sha256] for name, sha256 in coming.items()}
        self.save()

    def _holds(self, name: str, also: str | None = None) -> bool:
        path = self.folder / name
        known = [*self._sha256.get(name, ()), *([also] if also else [])]
        is_inside = not Path(name).is_absolute() and ".." not in Path(name).parts
        return bool(known) and is_inside and path.is_file() and file_sha256(path) in known


def file_sha256(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
