"""Saves steps from every rank, while training goes on."""

import math
import shutil
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist

from shardwise.checkpoint.contents import split_aliases
from shardwise.checkpoint.errors import BadFileError, inside
from shardwise.checkpoint.formats.dcp_reader import METADATA, read_dcp
from shardwise.checkpoint.formats.dcp_writer import Offer, RankWriter, Written, write_metadata
from shardwise.checkpoint.store.atomic import draft_path, write_error
from shardwise.checkpoint.store.manifest import MANIFEST, Manifest, check_files, entry_of, read_manifest, write_manifest
from shardwise.checkpoint.store.run_folder import RunFolder
from shardwise.checkpoint.store.saved_step import EXTRA, MODEL, RANK_EXTRA, entries
from shardwise.modeling.names import cleaned
from shardwise.spec.drafts import scratch_folder
from shardwise.spec.errors import InputError, RunError, ShardwiseError, shown
from shardwise.spec.files import PathLike

T = TypeVar("T")


class SaveGroup:
    """A save group is a separate gloo group, as a thread's collectives on training's group would cross with its own."""

    def __init__(self) -> None:
        running = dist.is_available() and dist.is_initialized()
        self.rank, self.count = (dist.get_rank(), dist.get_world_size()) if running else (0, 1)
        self._group = dist.new_group(backend="gloo") if self.count > 1 else None

    def each(self, work: Callable[[], T]) -> list[T]:
        """Run `work` on every rank, and return all results. If any rank fails, all raise, so none is left waiting."""
        if self._group is None:
            return [work()]
        outcomes: list[Any] = [None] * self.count
        try:
            mine: Any = work()
        except Exception as error:
            sent = error if isinstance(error, ShardwiseError | OSError) else RunError(f"rank {self.rank}: {error!r}")
            dist.all_gather_object(outcomes, sent, self._group)
            raise
        dist.all_gather_object(outcomes, mine, self._group)
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
        return outcomes

    def first(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0, and return its result on every rank."""
        result: Any = self.each(work if self.rank == 0 else lambda: None)[0]
        return result  # type: ignore[no-any-return]

    def close(self) -> None:
        if self._group is not None and dist.is_initialized():
            dist.destroy_process_group(self._group)
        self._group = None


class Saver:
    """A saver writes a run's steps; make one on every rank.

    Ranks may hold different keys. What several hold is written once.
    """

    def __init__(
        self,
        run_path: PathLike,
        *,
        keep: int | None = None,
        assets: Mapping[str, bytes] | None = None,
        background: bool = True,
    ) -> None:
        if keep is not None and (type(keep) is not int or keep < 1):
            raise InputError(
                f"keep must be a whole number of at least 1, not {shown(keep)}", "leave it out to keep all"
            )
        self.run = RunFolder(Path(run_path).expanduser().absolute())
        self.assets = dict(assets or {})
        self.ranks = SaveGroup()
        self._keep = keep
        self._thread = ThreadPoolExecutor(1, "checkpoint") if background else None
        self._buffers: dict[Any, Any] | None = {} if background else None
        self._pending: Future[Path] | None = None
        self._newest: Path | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        try:
            self.wait()
        except Exception:
            if kind is None:  # otherwise the first error is the one to show
                raise
        finally:
            if self._thread:
                self._thread.shutdown()
            self._buffers = None
            self.ranks.close()

    def save(
        self,
        step: int,
        state: Mapping[str, Any],
        *,
        extra: Any = None,
        rank_extra: Any = None,
        validation_loss: float | None = None,
    ) -> None:
        """Save a step, after waiting for the save before. Every rank must call it.

        In the background, it returns once the state is copied.
        """
        if type(step) is not int or step < 0:
            raise InputError(f"the step must be a whole number, not {shown(step)}", "count steps from 0 or 1")
        self.wait()
        own = {RANK_EXTRA.format(self.ranks.rank): rank_extra} | ({EXTRA: extra} if self.ranks.rank == 0 else {})
        share: RankWriter

        def offer() -> tuple[Offer, dict[str, str], Path]:
            nonlocal share
            flat = cleaned({key: holder[name] for key, holder, name in entries(state)})
            weights = {key.partition(".")[2]: value for key, value in flat.items() if key.startswith(f"{MODEL}.")}
            _, aliases = split_aliases({name: value for name, value in weights.items() if torch.is_tensor(value)})
            for alias in aliases:
                del flat[f"{MODEL}.{alias}"]
            share = RankWriter(flat | own)
            return share.offer(), aliases, draft_path(self.run.path / f"step-{step}")

        offers, aliases, drafts = zip(*self.ranks.each(offer), strict=True)
        share.choose(offers, self.ranks.rank)
        share.capture(self._buffers)
        scored = validation_loss is not None and math.isfinite(validation_loss)
        manifest = Manifest(
            step=step,
            ranks=self.ranks.count,
            validation_loss=float(validation_loss or 0) if scored else None,
            aliases={alias: name for some in aliases for alias, name in some.items()},
            files={},
        )
        if self._thread:
            self._pending = self._thread.submit(self._write, share, drafts[0], manifest)
        else:
            self._newest = self._write(share, drafts[0], manifest)

    def wait(self) -> Path | None:
        """Wait for a save that is under way. Returns the newest step that this saver wrote."""
        if self._pending is not None:
            self._pending.exception()  # if this wait is interrupted, the save is still pending
            pending, self._pending = self._pending, None
            self._newest = pending.result()
        return self._newest

    def check(self) -> None:
        """Raise if a background save has failed, without waiting for one."""
        if self._pending is not None and self._pending.done():
            self.wait()

    def _write(self, share: RankWriter, draft: Path, manifest: Manifest) -> Path:
        def write_share() -> Written:
            draft.mkdir(parents=True, exist_ok=True)
            return share.write(draft, self.ranks.rank)

        destination = self.run.path / f"step-{manifest.step}"
        try:
            parts = self.ranks.each(write_share)
            return self.ranks.first(lambda: self._publish(draft, manifest, parts))
        except OSError as error:
            raise write_error(destination, error) from error
        except BadFileError as error:
            raise RunError(
                f"{destination} did not verify, and was not kept: {error.message}",
                "older steps are unharmed. Check the disk, and that every machine sees the same folder",
            ) from error
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def _publish(self, draft: Path, manifest: Manifest, parts: list[Written]) -> Path:
        write_metadata(draft, parts)
        for name, content in self.assets.items():
            path = inside(draft / MANIFEST, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        files = {name: entry_of(draft / name) for name in (METADATA, *self.assets)}
        files |= {name: entry for part in parts for name, entry in part.files.items()}
        write_manifest(draft / MANIFEST, manifest.replace(files=files))
        for fault in check_files(draft / MANIFEST, read_manifest(draft / MANIFEST), checksums=False):
            raise BadFileError(Path(fault.file), fault.message)  # each rank has checked its own file's checksum
        read_dcp(draft)
        step = self.run.add(draft, manifest.step)
        if self._keep is not None:
            self.run.rotate(step, self._keep)
        return step.path


def model_assets(config: Any, tokenizer: Any = None, generation_config: Any = None) -> dict[str, bytes]:
    """Return the files that `save_pretrained` writes for each argument, by name."""
    with scratch_folder("shardwise-") as folder:
        for part in (config, tokenizer, generation_config):
            if part is not None:
                part.save_pretrained(str(folder))
        files = (path for path in sorted(folder.rglob("*")) if path.is_file())
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}
