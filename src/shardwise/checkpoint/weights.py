"""Opens any checkpoint: finds out what a path is, and gives its weights as transformers names them."""

from dataclasses import replace
from pathlib import Path, PurePath

from shardwise.checkpoint.contents import Weights
from shardwise.checkpoint.errors import BadFileError, DamagedError, noting
from shardwise.checkpoint.formats.allamo.files import allamo_checkpoints, allamo_file, offering_prev, read_allamo
from shardwise.checkpoint.formats.allamo.llama import as_transformers
from shardwise.checkpoint.formats.dcp_reader import METADATA, is_dcp
from shardwise.checkpoint.formats.foreign_dcp import TRAINER_MODEL, read_foreign_dcp, read_trainer_step
from shardwise.checkpoint.formats.hf_reader import ADAPTER_CONFIG, read_file, read_folder, weight_sets
from shardwise.checkpoint.formats.torch_save import check_crcs
from shardwise.checkpoint.lora import keys
from shardwise.checkpoint.lora.faults import check_adapter
from shardwise.checkpoint.store.manifest import EXPORT_MANIFEST, MANIFEST, check_files, read_manifest
from shardwise.checkpoint.store.run_folder import RunFolder
from shardwise.checkpoint.store.saved_step import SavedStep, is_step
from shardwise.spec.errors import InputError, nearest
from shardwise.spec.files import PathLike

__all__ = ["Weights", "open_weights"]


def open_weights(path: PathLike, *, verify: bool = True, base: PathLike | None = None) -> Weights:
    """Open the whole model at `path`, from headers alone. Adapters come merged into `base`, or the base they name.

    With `verify`, files that have a recorded checksum are read through and compared with it.
    """
    weights = newest(path, checksums=verify)
    if weights.format == "allamo":
        return as_transformers(weights)
    return merged(weights, base) if weights.adapter is not None else weights


def existing(path: PathLike) -> Path:
    found = Path(path).expanduser()
    try:
        if str(path) and (found.exists() or found.is_symlink() or allamo_file(found)):
            return found
        close = nearest(found.name, [other.name for other in found.parent.glob("*")])
    except (OSError, ValueError):
        close = []
    guess = f"did you mean {found.with_name(close[0])}?" if close else "give a checkpoint's folder or file"
    raise InputError(f"there is no checkpoint at {str(path)!r}", guess)


def newest(path: PathLike, *, checksums: bool) -> Weights:
    """Open the checkpoint at `path` under its own names: a run's newest whole step, or the newest of allamo's."""
    place = existing(path)
    run = RunFolder(place)
    if not (steps := run.steps() if place.is_dir() else []):
        return survey(place, checksums=checksums)[-1].whole()
    if (place / EXPORT_MANIFEST).exists():  # it is a third of the step's size, and whole in its files
        export = _exported(place, checksums=checksums)
        if not export.faults and (export.step or 0) >= steps[-1].number:
            return export
    try:
        step, warnings = run.newest_whole(checksums=checksums)
    except DamagedError as error:
        raise BadFileError(place, error.message, error.hint) from error
    assert step is not None
    return replace(step.weights(checksums=False).whole(), warnings=warnings)


def survey(path: Path, *, checksums: bool) -> list[Weights]:
    """List every checkpoint at `path`, oldest first, each with what is wrong with it."""
    if files := allamo_file(path):
        return [read_allamo(files, checksums=checksums)]
    if not path.is_dir():
        of_step = path.name in (MANIFEST, METADATA) or path.suffix == ".distcp"
        if of_step or (path.suffix == ".json" and ".index" not in path.name and weight_sets(path.parent)):
            return survey(path.parent, checksums=checksums)
        return [read_file(path)]
    if is_step(path):
        return [SavedStep(path).weights(checksums=checksums)]
    if is_dcp(path):
        return [read_foreign_dcp(path, path.parent if path.name == TRAINER_MODEL else path)]
    if is_dcp(path / TRAINER_MODEL) and not weight_sets(path):
        return [read_trainer_step(path)]
    found = [step.weights(checksums=checksums) for step in RunFolder(path).steps()]
    if (path / EXPORT_MANIFEST).exists() and (found or _is_sealed(path)):
        return sorted([*found, _exported(path, checksums=checksums)], key=lambda one: one.step or 0)
    if found:
        return found
    if not any(name.startswith(("model.", "pytorch_model.")) for name in weight_sets(path)):
        found = [read_allamo(files, checksums=checksums) for files in allamo_checkpoints(path)]
    return sorted(found, key=lambda one: (one.step or 0, "last_eval" not in one.path.name)) or [read_folder(path)]


def _is_sealed(folder: Path) -> bool:
    try:
        read_manifest(folder / EXPORT_MANIFEST)
    except BadFileError:
        return False  # another program's file of that name
    return True


def _exported(folder: Path, *, checksums: bool) -> Weights:
    """Open the model that a finished run exported beside its steps."""
    found = Weights(path=folder, format="hf")
    with noting(found.faults, folder):
        manifest = read_manifest(folder / EXPORT_MANIFEST)
        found.step = manifest.step
        found.faults += check_files(folder / EXPORT_MANIFEST, manifest, checksums=checksums)
        if not found.faults:
            found = replace(read_folder(folder), step=manifest.step)
    return found


def merged(adapter: Weights, base: PathLike | None = None, above: tuple[Path, ...] = ()) -> Weights:
    """Return the adapter merged into `base`, or else into its own. `above` are the adapters that sit on this one."""
    from shardwise.checkpoint.lora.merge import merge  # transformers and peft take seconds to import
    from shardwise.checkpoint.lora.options import read_options
    from shardwise.checkpoint.lora.origin import as_trained_on

    options = read_options(adapter.adapter or {}, adapter.path)
    check_adapter(adapter)
    if base is None and adapter.config is not None and keys.holds_its_base(adapter):
        frozen = {name: one for name, one in keys.plain_names(adapter.tensors).items() if not keys.is_adapter(name)}
        under = replace(adapter, tensors=frozen, adapter=None, warnings=())
    else:
        under = as_trained_on(_base_of(adapter, base, (*above, adapter.path.resolve())), adapter)
    whole = merge(adapter, options, under)
    has_tokenizer = adapter.assets is not None and any(adapter.assets.glob("tokenizer*"))
    if not has_tokenizer and adapter.assets and any(adapter.assets.glob("chat_template*")):
        text = f"{adapter.assets} has a chat template and no tokenizer, so the base's tokenizer and template are used."
        whole = replace(whole, warnings=(*whole.warnings, text))
    return replace(
        whole,
        files=(*adapter.files, *under.files),
        assets=adapter.assets if has_tokenizer else under.assets,
        lineage=tuple(filter(None, (adapter.assets, *(under.lineage or [under.assets])))),
        merged_adapter=adapter.adapter,
        warnings=(*adapter.warnings, *whole.warnings),
    )


def _base_of(adapter: Weights, given: PathLike | None, adapters: tuple[Path, ...]) -> Weights:
    from shardwise.checkpoint.lora.merge import other_base
    from shardwise.models.hub import fetch
    from shardwise.models.read import read_model
    from shardwise.spec.settings import ModelRef

    config = adapter.adapter or {}
    name = given or config.get("base_model_name_or_path")
    if not (name and isinstance(name, str | PurePath)):
        raise InputError(f"{adapter.path / ADAPTER_CONFIG} names no base model", other_base(adapter, "its base"))
    if not Path(name).expanduser().exists():
        try:
            ref = ModelRef(name=name, revision=None if given else config.get("revision"))
            name = fetch(read_model(ref), weights=True)
        except InputError as error:
            message = f"cannot get {name}, the base of the adapter {adapter.path}: {error.message}"
            raise InputError(message, other_base(adapter, "its base's folder")) from error
    base = newest(name, checksums=True)
    if base.adapter is not None:
        if base.path.resolve() in adapters:
            raise InputError(f"the adapter {name} is its own base", other_base(adapter, "the model under it"))
        return merged(base, above=adapters)
    return as_transformers(base) if base.format == "allamo" else base


def check_archives(weights: Weights) -> set[Path]:
    """Read the files of torch.save through, add what is wrong to `weights`, and return those that have CRCs."""
    if weights.format in ("shardwise", "dcp"):
        return set()
    faulty = {fault.file for fault in weights.faults}
    checked = set()
    for file in weights.files:
        if str(file) not in faulty and not {".json", ".safetensors", ".distcp"} & {*file.suffixes}:
            with noting(weights.faults, file):
                if check_crcs(file):
                    checked.add(file)
    if weights.faults and weights.format == "allamo" and (files := allamo_file(weights.path)):
        offering_prev(weights, files)
    return checked
