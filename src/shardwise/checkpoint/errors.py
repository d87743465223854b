"""Defines this package's errors, and the checks on files that raise them."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath

from shardwise.spec.commands.checkpoint import Fault
from shardwise.spec.errors import InputError, ShardwiseError, shown
from shardwise.spec.files import LFS_POINTER

FETCH_AGAIN = "copy or download it again"


class BadFileError(InputError):
    """A file of a checkpoint is missing, cut or not what it should be. `message` names it."""

    def __init__(self, file: Path, message: str, hint: str | None = FETCH_AGAIN) -> None:
        super().__init__(message, hint)
        self.args = (file, message, hint)  # so that it can be sent from a rank
        self.file = file


class DamagedError(ShardwiseError):
    """There is a checkpoint to resume from, but none that is whole."""

    exit_status = 1


@contextmanager
def noting(faults: list[Fault], file: Path) -> Iterator[None]:
    """Add what is wrong with `file` to `faults`, in place of raising it."""
    try:
        yield
    except InputError as error:
        faults.append(Fault(file=str(getattr(error, "file", file)), message=error.message, hint=error.hint))
    except OSError as error:
        faults.append(Fault(file=str(file), message=f"cannot read {file}: {error.strerror}", hint=FETCH_AGAIN))


def file_size(file: Path) -> int:
    """Return the size of a file that should hold weights, and refuse one that plainly does not."""
    if not file.is_file():
        what = "is not a file" if file.exists() else "is a link to nothing" if file.is_symlink() else "is missing"
        raise BadFileError(file, f"{file} {what}")
    try:
        with file.open("rb") as stream:
            start = stream.read(len(LFS_POINTER))
    except OSError as error:
        raise BadFileError(file, f"cannot read {file}: {error.strerror}", "check its permissions") from error
    if start == LFS_POINTER:
        raise BadFileError(file, f"{file} is a Git LFS pointer, not the weights", "run `git lfs pull` in its folder")
    if not start:
        raise BadFileError(file, f"{file} is empty")
    return file.stat().st_size


def listed(names: list[str], most: int = 3) -> str:
    rest = len(names) - most
    return ", ".join(names[:most]) + (f" and {rest:,} more" if rest > 0 else "")


def inside(index: Path, name: object) -> Path:
    """Return the file that `index` calls `name`, which must be in its folder. It may be a link, as in a Hub cache."""
    path = PureWindowsPath(name) if isinstance(name, str) and "\0" not in name else None  # knows both separators
    if path is None or not path.parts or path.anchor or ".." in path.parts:
        raise BadFileError(
            index,
            f"{index} names {shown(name)}, which is outside its folder",
            "put the file beside it, and mend the name",
        )
    return index.parent / str(name)
