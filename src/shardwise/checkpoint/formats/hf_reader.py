"""Finds the weights in a Hugging Face folder, and reads bare state dicts."""

import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shardwise.checkpoint.contents import Weights
from shardwise.checkpoint.errors import BadFileError, inside, listed, noting
from shardwise.checkpoint.formats.safetensors import read_safetensors
from shardwise.checkpoint.formats.torch_save import leaves, read_torch_file
from shardwise.checkpoint.lora.faults import check_adapter
from shardwise.checkpoint.tensors import StoredTensor
from shardwise.modeling.names import cleaned
from shardwise.spec.errors import InputError
from shardwise.spec.files import read_json
from shardwise.spec.limits import MAX_CONFIG_BYTES, MAX_DOCUMENT_BYTES

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
TRAINER_STATE = "trainer_state.json"
_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")  # in order of preference
_KNOWN_FILES = "give a .safetensors, .bin or .pt file, or a folder that has them, as model.safetensors"
_STEMS = ("model", "pytorch_model", "adapter_model")  # in order of preference
# Hidden files, and what a Trainer saves beside the weights.
_NOT_WEIGHTS = re.compile(r"\.|(training_args|optimizer|scheduler|scaler|rng_state)")
_SHARD = re.compile(r"-(\d{1,6})-of-(\d{1,6})")
_INDEX = re.compile(r"(?P<stem>.+?)(?P<suffix>\.safetensors|\.bin)(?P<before>\..+)?\.index(?P<after>\..+)?\.json")
_MODEL_KEYS = ("model", "state_dict", "model_state_dict", "module")  # where training loops put it, in a larger dict
_STEP_KEYS = ("step", "global_step", "iter_num")


def read_configs(folder: Path) -> tuple[dict[str, Any] | None, dict[str, Any] | None]:
    """Return transformers' config and peft's, or None for one that the folder lacks."""
    return _read_config(folder / CONFIG), _read_config(folder / ADAPTER_CONFIG)


def _read_config(path: Path) -> dict[str, Any] | None:
    try:
        return read_json(path, "config", limit_bytes=MAX_CONFIG_BYTES) if path.exists() or path.is_symlink() else None
    except InputError as error:
        raise BadFileError(path, error.message, error.hint) from error


def weight_sets(folder: Path) -> dict[str, list[Path]]:
    """Group shards and their index under the name that a single file would have, as `model.fp16.safetensors`."""
    sets = defaultdict(list)
    for path in sorted(folder.iterdir()):
        if name := _set_name(path):
            sets[name].append(path)
    return sets


def _set_name(path: Path) -> str | None:
    if index := _INDEX.fullmatch(path.name):
        return f"{index['stem']}{index['before'] or index['after'] or ''}{index['suffix']}"
    if path.suffix in _SUFFIXES and not _NOT_WEIGHTS.match(path.name) and not path.is_dir():
        return _SHARD.sub("", path.name)
    return None


def read_folder(folder: Path) -> Weights:
    sets = weight_sets(folder)
    if not sets:
        if any(folder.glob("*/*_model_states.pt")):
            hint = "gather them with the zero_to_fp32.py that DeepSpeed saves beside them, and give its output"
            raise InputError(f"{folder} holds its weights as DeepSpeed's shards", hint)
        marks = (CONFIG, ADAPTER_CONFIG, TRAINER_STATE)
        inner = sorted({str(path.parent) for name in marks for path in folder.glob(f"*/{name}")})
        hint = f"give one of the folders in it: {listed(inner)}" if inner else _KNOWN_FILES
        raise InputError(f"{folder} holds no weights", hint)

    def rank(name: str) -> tuple[int, bool, int]:
        stem = name.partition(".")[0]
        return (
            _STEMS.index(stem) if stem in _STEMS else len(_STEMS),
            name.count(".") > 1,
            _SUFFIXES.index(Path(name).suffix),
        )

    best, *others = sorted(sets, key=rank)
    if rivals := [name for name in others if rank(name) == rank(best)]:
        raise InputError(
            f"{folder} holds several sets of weights: {listed([best, *rivals], 6)}",
            f"give a file of the one that you mean, such as {sets[best][0]}",
        )
    whole = folder / best  # as in transformers, a single file goes before shards
    found = _read_set(folder, [whole] if whole in sets[best] else sets[best])
    if found.adapter is None and (adapters := [name for name in others if name.startswith("adapter_model.")]):
        found.warnings = (
            f"{folder} also holds an adapter, which is not used. "
            f"To merge it, give {sets[adapters[0]][0]} to `shardwise checkpoint convert`.",
        )
    return found


def read_file(path: Path) -> Weights:
    """Read the state dict in one file. An index or a shard stands for its whole set."""
    name = _set_name(path)
    if name is None or name == path.name:
        found = _read_set(path, [path])
        if found.faults and not {*path.suffixes} & {*_SUFFIXES} and not found.tensors:
            raise InputError(f"{path} is not a checkpoint that can be read", _KNOWN_FILES)
        return found
    return _read_set(path, [other for other in weight_sets(path.parent)[name] if other.name != name])


def _read_set(path: Path, files: list[Path]) -> Weights:
    folder = files[0].parent
    found = Weights(path=path, format="hf", assets=folder)
    with noting(found.faults, folder):
        found.config, adapter = read_configs(folder)
        found.adapter = adapter if files[0].name.startswith("adapter_model") else None
    index = next((file for file in files if _INDEX.fullmatch(file.name)), None)
    placed: dict[str, Path] = {}
    if index:
        with noting(found.faults, index):
            placed = _read_index(index)
    shards = sorted(set(placed.values())) or _all_shards([file for file in files if not _INDEX.fullmatch(file.name)])
    found.files = (*([index] if index else []), *shards)
    found.lacks_index = index is None and len(shards) > 1
    tensors: dict[str, StoredTensor] = {}
    for shard in shards:
        with noting(found.faults, shard):
            _add_shard(tensors, shard, placed, found)
    with noting(found.faults, path):
        found.tensors = cleaned(tensors)
    if found.adapter is not None:
        found.format = "peft"
        if not found.faults:
            with noting(found.faults, path):
                check_adapter(found)
    elif shards and shards[0].suffix != ".safetensors" and (shards[0].suffix != ".bin" or found.config is None):
        found.format = "torch"
    return found


def _read_index(index: Path) -> dict[str, Path]:
    names = read_json(index, "index", limit_bytes=MAX_DOCUMENT_BYTES).get("weight_map")
    if not isinstance(names, dict) or not names:
        raise BadFileError(index, f"{index} has no `weight_map`", "delete it: the shards can be read without it")
    return {tensor: inside(index, name) for tensor, name in names.items()}


def _all_shards(files: list[Path]) -> list[Path]:
    """Return every shard that a set without an index must have, going by the numbers in the files' names."""
    shards = set(files)
    for file in files[:1] + files[-1:]:
        if number := _SHARD.search(file.name):
            first = 0 if any((other := _SHARD.search(one.name)) and not int(other[1]) for one in files) else 1
            start, end = file.name[: number.start(1)], file.name[number.end(1) :]
            shards |= {
                file.with_name(f"{start}{n:0{len(number[1])}}{end}") for n in range(first, int(number[2]) + first)
            }
    by_number = {re.sub(r"-0+(?=\d)", "-", file.name): file for file in [*shards, *files]}  # padding may differ
    return sorted(by_number.values())


def _add_shard(tensors: dict[str, StoredTensor], shard: Path, placed: Mapping[str, Path], found: Weights) -> None:
    held = read_safetensors(shard) if shard.suffix == ".safetensors" else _state_dict(shard, found)
    if absent := [name for name, file in placed.items() if file == shard and name not in held]:
        raise BadFileError(shard, f"{shard} lacks {listed(absent)}, which the index puts there")
    for name, tensor in held.items():
        if name in tensors and name not in placed:
            raise BadFileError(shard, f"{name} is in both {tensors[name].file} and {shard}", "remove the stale shards")
        if placed.get(name, shard) == shard:
            tensors[name] = tensor


def _state_dict(file: Path, found: Weights) -> dict[str, StoredTensor]:
    saved = read_torch_file(file)
    if isinstance(saved, dict) and (
        key := next((key for key in _MODEL_KEYS if isinstance(saved.get(key), dict)), None)
    ):
        found.step = next((saved[name] for name in _STEP_KEYS if type(saved.get(name)) is int), None)
        optimizers = [value for name, value in saved.items() if str(name).startswith("optim")]
        found.optimizer_bytes = sum(tensor.nbytes for tensor in leaves(optimizers, StoredTensor))
        saved = saved[key]
    return flat_tensors(saved, file)


def flat_tensors(saved: Any, file: Path) -> dict[str, StoredTensor]:
    """Return the tensors of a state dict. Nested ones get dotted names, so that none is dropped."""

    def walk(value: Any, name: str) -> dict[str, StoredTensor]:
        if isinstance(value, StoredTensor):
            return {name: value}
        inner = (
            value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list | tuple) else ()
        )
        return {
            key: one for own, part in inner for key, one in walk(part, f"{name}.{own}" if name else str(own)).items()
        }

    tensors = walk(saved, "") if isinstance(saved, dict) else {}
    if not tensors:
        raise BadFileError(file, f"{file} holds no state dict", "save `model.state_dict()` with torch.save")
    return tensors
