"""Reads a `Model` from a name or a config."""

import copy
import hashlib
import json
import os
from collections.abc import Mapping
from typing import Any

from shardwise.models import allamo
from shardwise.models.config import Config, NotDescribedError, per_layer_lists, with_values
from shardwise.models.locate import ConfigSource, find_source
from shardwise.models.registry import FINGERPRINTED_BY_SHAPE, families
from shardwise.models.stored import as_stored, size_notes
from shardwise.spec.errors import InputError, nearest, shown
from shardwise.spec.model import Model
from shardwise.spec.notes import Note, assumption
from shardwise.spec.prediction import ModelId
from shardwise.spec.settings import ModelRef
from shardwise.spec.shape import Shape

# Types that name a described architecture by another word, as their own configs state under `architectures`.
_SAME_AS = {("kimi_k2", "DeepseekV3ForCausalLM"): "deepseek_v3"}
_DEPTH_KEYS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers")


def read_model(ref: str | os.PathLike[str] | ModelRef) -> Model:
    if not isinstance(ref, ModelRef):
        ref = ModelRef(name=ref)
    if not isinstance(ref.name, str | os.PathLike):
        raise InputError(f"a model is given by its name or path, not as a {type(ref.name).__name__}")
    return _model(find_source(os.fspath(ref.name), ref.revision), ref)


def model_from_config(config: Mapping[str, Any], name: str = "model") -> Model:
    return _model(ConfigSource(dict(config), "the config", None), ModelRef(name=name))


def with_config_changes(model: Model, changes: Mapping[str, Any]) -> Model:
    """Return the model as an adapter changes it. It keeps its id, so that a plan for the adapter's folder holds."""
    changed = model_from_config(
        with_values(model.config, {key: changes[key] for key in changes.keys() - model.overrides.keys()})
    )
    return model.replace(config=changed.config, shape=changed.shape)


def _model(source: ConfigSource, ref: ModelRef) -> Model:
    values, overrides = _overridden(source.values, ref.overrides)
    args, defaults = None, {}
    if allamo.is_allamo(values):
        args = allamo.model_args(values, source.origin)
        defaults = allamo.workload_defaults(values, args)
        values = allamo.to_transformers(values, args)
    values["model_type"] = model_type = _model_type(values, source.origin)
    shape, config, notes = _describe(values, source.origin)
    if args and shape:
        shape = allamo.with_options(shape, args)
    if assumed := (args or config).assumed:
        listed = ", ".join(f"{key}={json.dumps(value)}" for key, value in assumed.items())
        notes.append(assumption("config-defaults", f"Not in the config, so at their defaults: {listed}"))
    if shape:
        _check_overrides(ref.overrides, source.values, (args or config).read)
    if shape and not shape.native:
        text = "This model runs on code of its own: its weights are counted exactly, its activations closely"
        notes.append(assumption("own-code", text))
    file_bytes = None if overrides else source.file_bytes  # with other values, it is another model
    notes += size_notes(shape, file_bytes)
    blocks = len(shape.blocks) if shape else _depth(config)
    return Model(
        id=ModelId(
            name=os.fspath(ref.name), model_type=model_type, blocks=blocks, fingerprint=_fingerprint(shape, values)
        ),
        config=values,
        shape=shape,
        location=source.location,
        revision=ref.revision,
        overrides={} if args else overrides,
        trust_remote_code=ref.trust_remote_code,
        defaults=defaults,
        file_bytes=file_bytes,
        notes=tuple(notes),
    )


def _model_type(values: dict[str, Any], origin: str) -> str:
    model_type = values.get("model_type")
    if not isinstance(model_type, str) or not model_type.strip():
        raise InputError(
            f"{origin} names no `model_type`, so its architecture is unknown",
            "add it to the config, or give it as in --set model_type=llama",
        )
    for (other, architecture), known in _SAME_AS.items():
        if model_type == other and values.get("architectures") == [architecture]:
            return known
    return model_type.strip().lower() if model_type.strip().lower() in families() else model_type


def _describe(values: dict[str, Any], origin: str) -> tuple[Shape | None, Config, list[Note]]:
    model_type = values["model_type"]
    if (family := families().get(model_type)) is None:
        return None, Config(values, {}, {}, origin), []
    config = Config(values, family.defaults, family.aliases, origin)
    try:
        shape = family.describe(config)
    except NotDescribedError as option:
        note = assumption("not-described", f"`{option}` is outside the description of {family.title}")
        return None, Config(values, {}, {}, origin), [note]
    shape = shape.replace(model_type=model_type, tensor_parallel=family.tensor_parallel)
    return as_stored(shape, values, origin), config, []


def _overridden(original: dict[str, Any], changes: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the changed config, and the top-level values that differ. A dotted key reaches into a nested config."""
    if not changes:
        return dict(original), {}
    values = copy.deepcopy(original)
    model_type = changes.get("model_type", values.get("model_type"))
    family = families().get(model_type) if isinstance(model_type, str) else None
    aliases = family.aliases if family else {}
    for key, value in changes.items():
        *parents, name = key.split(".")
        if (parents or [name])[0] == "quantization_config":
            _lift_quantization(values)
        holder = values if parents else _holder(values, name)
        for parent in parents:
            holder = holder.setdefault(parent, {})
            if not isinstance(holder, dict):
                raise InputError(f"cannot set `{key}`: `{parent}` is not an object in the config")
        holder[name] = value
        holder.update({alias: value for alias in holder if aliases.get(alias) == aliases.get(name, name)})
        holder.update(per_layer_lists(holder, name, value))
    return values, {key: value for key, value in values.items() if key not in original or original[key] != value}


def _lift_quantization(values: dict[str, Any]) -> None:
    """Move the quantizer's settings out of a text config, where they would outlast a change at the top level."""
    if isinstance(text := values.get("text_config"), dict) and (inner := text.pop("quantization_config", None)):
        values["quantization_config"] = values.get("quantization_config") or inner


def _holder(values: dict[str, Any], key: str) -> dict[str, Any]:
    """Return the dict in which an undotted key belongs, since a nested config's sizes are not at the top level."""
    nested = [inner for name in ("model_args", "text_config", "config") if isinstance(inner := values.get(name), dict)]
    if key in values or key in ("quantization_config", "tie_word_embeddings") or not nested:
        return values
    return next((inner for inner in nested if key in inner), nested[0])


def _check_overrides(changes: Mapping[str, Any], original: Mapping[str, Any], read: set[str]) -> None:
    """Refuse a `--set` key that looks like a typo, since it would silently change nothing."""
    from difflib import SequenceMatcher

    for key in changes:
        name = key.rpartition(".")[2]
        close = nearest(name, read)
        if name not in read and name not in original and close and SequenceMatcher(None, name, close[0]).ratio() > 0.75:
            raise InputError(f"--set names {shown(key)}, which this model does not have", f"did you mean `{close[0]}`?")


def _depth(config: Config) -> int:
    for holder in (config.nested("text_config", {}), config):
        for key in _DEPTH_KEYS:
            if holder.get(key) is not None:
                return holder.depth(key)
    return 0


def _fingerprint(shape: Shape | None, values: dict[str, Any]) -> str:
    """Hash the architecture's main sizes. Stored plans hold the hash, so how it is computed must not change."""
    facts: object
    if shape and shape.model_type in FINGERPRINTED_BY_SHAPE:
        heads = shape.attentions[0].heads if shape.attentions else 0
        facts = [shape.model_type, len(shape.blocks), shape.hidden, heads, shape.vocab, shape.parameters]
    else:
        sized = {**values, **(values.get("text_config") or {})}
        keys = (*_DEPTH_KEYS, "hidden_size", "d_model", "intermediate_size", "d_ff", "vocab_size")
        facts = [values["model_type"], *(sized.get(key) for key in keys)]
    return hashlib.sha256(json.dumps(facts, default=str).encode()).hexdigest()[:16]
