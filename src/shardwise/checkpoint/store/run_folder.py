"""Manages the folder of a run: its steps, its lock, and which steps to keep."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from shardwise.checkpoint.errors import BadFileError, DamagedError
from shardwise.checkpoint.formats.hf_reader import weight_sets
from shardwise.checkpoint.store.atomic import clear_leftovers, discard, publish
from shardwise.checkpoint.store.manifest import MANIFEST, Manifest
from shardwise.checkpoint.store.saved_step import PLAN_FILE, STEP_NAME, SavedStep, is_step
from shardwise.spec.errors import InputError
from shardwise.spec.files import PathLike

LOCK = ".lock"
_REPLACED = ".{}.replaced"  # a step's name for the moment in which another of the same number takes its place

# Steps that this process wrote or read through, so that rotation does not read them again.
_verified: dict[Path, Manifest] = {}


class Found(NamedTuple):
    step: SavedStep | None
    warnings: tuple[str, ...] = ()


class RunFolder:
    def __init__(self, path: PathLike) -> None:
        self.path = Path(path).expanduser()

    def steps(self) -> list[SavedStep]:
        """List the steps, damaged ones too, oldest first by their recorded number."""
        folders = [path for path in self.path.glob("step-*") if STEP_NAME.fullmatch(path.name) and path.is_dir()]
        folders += [path for path, name in self._replaced() if not name.exists()]
        ours = [SavedStep(path) for path in folders if _is_ours(path)]
        return sorted(ours, key=lambda step: (step.number, step.path.name))

    def _replaced(self) -> list[tuple[Path, Path]]:
        return [(path, self.path / path.stem[1:]) for path in self.path.glob(_REPLACED.format("step-*"))]

    @contextmanager
    def claim(self, *, resume: bool) -> Iterator["RunFolder"]:
        """Lock the folder, so that only this run writes here. The system frees the lock when its process dies."""
        lock = FileLock(self.path / LOCK, timeout=0, thread_local=False)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout as error:
            raise InputError(f"another run is writing to {self.path}", "wait for it, or give another folder") from error
        except OSError as error:
            raise InputError(
                f"cannot write to {self.path}: {error.strerror}", "give a folder that you can write to"
            ) from error
        try:
            self._check_use(resume=resume)
            self._clear_leftovers()
            yield self
        finally:
            lock.release()

    def _check_use(self, *, resume: bool) -> None:
        steps = self.steps()
        if steps and not resume:
            raise InputError(
                f"{self.path} already holds a run, saved up to step {steps[-1].number:,}",
                "continue it with --resume, or give another folder",
            )
        if not steps and any(
            name.startswith(("model.", "pytorch_model.", "adapter_model.")) for name in weight_sets(self.path)
        ):
            raise InputError(f"{self.path} holds a model, and no step to resume from", "give another folder")

    def _clear_leftovers(self) -> None:
        for path, name in self._replaced():
            if name.exists():
                discard(path)
            else:
                path.rename(name)
        clear_leftovers(self.path)

    def require_free(self, numbers: range) -> None:
        """Raise if anything but a step has the name that one of these steps would take."""
        for path in sorted(self.path.glob("step-*")):
            named = STEP_NAME.fullmatch(path.name)
            if named and int(named[1]) in numbers and not (path.is_dir() and _is_ours(path)):
                raise InputError(
                    f"{path} would be replaced by a checkpoint, and shardwise did not save it",
                    "rename it, or give another folder",
                )

    def newest_whole(self, *, checksums: bool = True) -> Found:
        """Find the step to resume from, with a warning for each later one that is damaged."""
        damage = []
        for step in reversed(self.steps()):
            if faults := step.faults(checksums=checksums):
                damage.append("; ".join(fault.message for fault in faults))
                continue
            if checksums:
                _verified[step.path.absolute()] = step.manifest
            return Found(step, tuple(f"{message}. Falling back to {step.path.name}." for message in damage))
        if damage:
            raise DamagedError(
                f"no checkpoint in {self.path} is whole: {'; '.join(damage)}",
                "restore a step from a copy, or start again in another folder",
            )
        return Found(None)

    def add(self, draft: Path, number: int) -> SavedStep:
        """Publish a verified draft. At no moment is a step that it replaces out of reach."""
        step = SavedStep(self.path / f"step-{number}")
        replaced = self.path / _REPLACED.format(step.path.name)
        self.require_free(range(number, number + 1))
        if step.path.exists():
            for path in _added_files(step, like=SavedStep(draft)):
                copy = draft / path.relative_to(step.path)
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(path, copy, follow_symlinks=False)
            if replaced.exists():
                discard(replaced)
            step.path.rename(replaced)
        publish(draft, step.path)
        if replaced.exists():
            discard(replaced)
        _verified[step.path.absolute()] = step.manifest
        return step

    def rotate(self, newest: SavedStep, keep: int) -> None:
        """Leave `keep` whole steps up to `newest`, and the best by validation loss. Damaged ones do not count."""
        older = [step for step in self.steps() if step.number < newest.number]
        kept = 1
        while older and kept < keep and len(older) > keep - kept:
            if _is_whole(older.pop()):
                kept += 1
        if kept < keep:
            return
        scored = [
            step for step in self.steps() if not step.faults(checksums=False) and step.validation_loss is not None
        ]
        ranked = sorted(scored, key=lambda step: (step.validation_loss, -step.number))
        best = next((step.path for step in ranked if _is_whole(step)), None)
        for step in older:
            if step.path != best:
                _remove(step, like=newest)
                _verified.pop(step.path.absolute(), None)

    def export(self, step: SavedStep) -> Path:
        """Write the step's model into this folder, for `from_pretrained` or peft."""
        from shardwise.checkpoint.store.run_export import RunExport  # brings in transformers, unlike saving

        RunExport(self.path).write(step)
        return self.path


def _is_ours(folder: Path) -> bool:
    """Say whether a folder with a step's name is one, however damaged, or else is empty."""
    return is_step(folder) or not any(folder.iterdir()) or ((folder / PLAN_FILE).exists() and not weight_sets(folder))


def _files_in(step: SavedStep) -> list[Path]:
    return [path for path in step.path.rglob("*") if path.is_symlink() or not path.is_dir()]


def _added_files(step: SavedStep, *, like: SavedStep) -> list[Path]:
    """List the files that others put into a step. `like` is a whole step of the run, for a manifest that is lost."""
    saved = {MANIFEST, *like.manifest.files}
    with suppress(BadFileError):
        saved |= step.manifest.files.keys()
    files = (path for path in _files_in(step) if path.suffix != ".distcp")
    return [path for path in files if path.relative_to(step.path).as_posix() not in saved]


def _remove(step: SavedStep, *, like: SavedStep) -> None:
    """Remove a step, but for the files that others put into it."""
    if step.path.is_symlink() or not (added := _added_files(step, like=like)):
        discard(step.path)
        return
    # The manifest goes last, so that the next rotation finishes what a kill cuts short.
    for path in sorted(set(_files_in(step)) - set(added), key=lambda path: path.name == MANIFEST):
        path.unlink()


def _is_whole(step: SavedStep) -> bool:
    if step.faults(checksums=False):
        return False
    if _verified.get(step.path.absolute()) != step.manifest and step.faults():
        return False
    _verified[step.path.absolute()] = step.manifest
    return True
