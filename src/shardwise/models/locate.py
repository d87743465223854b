"""Finds the config that a name stands for: a file, a folder, a preset or a Hub id."""

import contextlib
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from shardwise.models.gguf.names import names_gguf
from shardwise.models.hub import hub_file, hub_weight_bytes, unknown_model
from shardwise.models.job_names import names_job
from shardwise.models.presets import find_preset
from shardwise.models.quantization import MODELOPT_FILE, quantization_config
from shardwise.models.weight_files import tensor_bytes
from shardwise.spec.errors import InputError, shown
from shardwise.spec.files import read_json
from shardwise.spec.limits import MAX_CONFIG_BYTES

_ADAPTER_FILE = "adapter_config.json"
_MOST_STACKED = 32  # adapters on adapters; more are taken for a loop
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")
_NAMES_MODELOPT = re.compile(r"fp[48]|modelopt", re.IGNORECASE)  # its older configs do not say that they are quantized
_ALLAMO_ORDER = ("config_final_ckpt.json", "config_last_eval_ckpt.json", "config_ckpt.json")


class ConfigSource(NamedTuple):
    values: dict[str, Any]
    origin: str  # for messages
    location: str | None  # the folder or Hub id of its weights
    file_bytes: int | None = None  # of those weights, where that is quick to learn


def find_source(name: str, revision: str | None, *, depth: int = 0) -> ConfigSource:
    """Find a config. An adapter's is its base's, and `depth` counts the adapters passed on the way there."""
    if names_gguf(name):
        raise InputError(
            f"{shown(name)} is in GGUF, which llama.cpp runs and this stack does not",
            "`shardwise plan` with no other --stack or --task prints llama.cpp's line; else name the original model",
        )
    if names_job(name):
        raise InputError(
            f"{shown(name)} is a job file, which only `estimate` and `plan` read",
            "name the model itself; `shardwise plan FILE --stack shardwise -o plan.json` gives a --plan for that job",
        )
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path's own raises on an unknown user)
    if name and os.path.exists(path):  # noqa: PTH110 (Path's own raises on a long name)
        return _from_folder(path, depth) if path.is_dir() else _from_file(path, depth)
    found = find_preset(name)
    if found and not (revision and found[1]):
        return ConfigSource(dict(found[0].config), f"the preset {name}", found[1])
    hub_id = found[1] if found and found[1] else name
    if not _HUB_ID.fullmatch(hub_id) or hub_id.endswith(".json"):
        raise unknown_model(name, f"no preset, file or folder is named {shown(name)}")
    if file := hub_file(hub_id, "config.json", revision):
        return _from_hub(_read(file), hub_id, revision)
    if file := hub_file(hub_id, _ADAPTER_FILE, revision):
        return _base_of(file, hub_id, depth)
    raise InputError(f"{hub_id} has no config.json", "give a model that transformers can load")


def _from_hub(values: dict[str, Any], hub_id: str, revision: str | None) -> ConfigSource:
    """Complete a Hub config. Only a quantized model costs a further request."""
    if not quantization_config(values) and _NAMES_MODELOPT.search(hub_id):
        with contextlib.suppress(InputError):  # offline, the cache may hold the config alone
            if file := hub_file(hub_id, MODELOPT_FILE, revision):
                values["quantization_config"] = _read(file).get("quantization")
    file_bytes = hub_weight_bytes(hub_id, revision) if quantization_config(values) else None
    return ConfigSource(values, f"the config of {hub_id}", hub_id, file_bytes)


def _read(path: Path) -> dict[str, Any]:
    return read_json(path, "config", limit_bytes=MAX_CONFIG_BYTES)


def _from_file(path: Path, depth: int) -> ConfigSource:
    if path.name == _ADAPTER_FILE:
        return _base_of(path, str(path.parent.absolute()), depth)
    values = _read(path)
    if (beside := path.with_name(MODELOPT_FILE)).is_file() and not values.get("quantization_config"):
        values["quantization_config"] = _read(beside).get("quantization")
    file_bytes = tensor_bytes(path.parent) if path.name == "config.json" else None
    return ConfigSource(values, str(path), str(path.parent.absolute()), file_bytes)


def _from_folder(folder: Path, depth: int) -> ConfigSource:
    steps = [path for path in folder.glob("step-*") if path.name[5:].isdecimal() and (path / "config.json").is_file()]
    allamo = sorted(folder.glob("config_*.json"))
    candidates = [
        folder / "config.json",
        folder / _ADAPTER_FILE,
        *(step / "config.json" for step in sorted(steps, key=lambda path: -int(path.name[5:]))),
        *(folder / name for name in _ALLAMO_ORDER),
        *allamo,
    ]
    if (file := next((file for file in candidates if file.is_file()), None)) is None:
        raise InputError(
            f"the folder {folder} holds no config.json", "give a model's folder, or the config file itself"
        )
    return _from_file(file, depth)._replace(location=str(folder.absolute()))


def _base_of(adapter_file: Path, location: str, depth: int) -> ConfigSource:
    base = _read(adapter_file).get("base_model_name_or_path")
    if not isinstance(base, str) or not base:
        raise InputError(f"{adapter_file} does not name its base model", "set `base_model_name_or_path` in it")
    if depth == _MOST_STACKED:
        raise InputError(f"{adapter_file} is among its own bases", "name a whole model there")
    try:
        return find_source(base, None, depth=depth + 1)._replace(location=location)
    except InputError as error:
        if depth:
            raise
        hint = f"check `base_model_name_or_path` in {adapter_file}; {error.hint}"
        raise InputError(f"cannot read the adapter's base: {error.message}", hint) from error
