"""Writes the files that `shardwise demo` works on."""

from pathlib import Path

from shardwise.spec.errors import InputError, require_extra
from shardwise.spec.files import PathLike


def write_demo(folder: PathLike, *, model: str, text: str) -> Path:
    """Put a tiny model and a text, under these names, into a folder that is new or empty."""
    require_extra("run", "the demo")
    from shardwise.training.demo import write_model, write_text

    path = Path(folder).expanduser()
    try:
        path.mkdir(parents=True, exist_ok=True)
        if any(path.iterdir()):
            raise InputError(f"{folder} is not empty", "name a new folder, or leave out --out")
        write_model(path / model)
        write_text(path / text)
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}", "name another folder") from error
    return path
