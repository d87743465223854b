"""Turns a job's LoRA targets into ours, as peft would match them on this model."""

import re

from shardwise.job_files.keys import JobKeys
from shardwise.job_files.reading import Reading
from shardwise.spec.errors import InputError, shown
from shardwise.spec.lora_targets import adaptable_layers, matches, unmatched_targets, visited
from shardwise.spec.shape import Linear, Shape

ALL_LINEAR = "all-linear"
# With no targets, peft looks the model's type up in a table. Its decoders have the first of these that they match.
_PEFT_DEFAULTS = (("q_proj", "v_proj"), ("query_key_value",), ("c_attn",), ("Wqkv",), ("qkv_proj",), ("in_proj",))


def _shape(reading: Reading) -> Shape | None:
    return reading.given.model.shape if reading.given.model else None


def _names(shape: Shape) -> list[str]:
    return [name for layer in adaptable_layers(shape) for name in layer]


def _leaves(names: list[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name.rpartition(".")[2] for name in names))


def linear_modules(reading: Reading) -> tuple[str, ...]:
    """Return what Axolotl and LLaMA-Factory mean by all layers. Routed experts are no modules, so they find none."""
    if not ((shape := _shape(reading)) and shape.has_experts):
        return ()
    found: list[str] = []

    def visit(linear: Linear, names: tuple[str, ...]) -> Linear:
        found.extend(names if linear.adaptable and linear.module and not shape.modules.is_untrained(names[0]) else ())
        return linear

    visited(shape, visit)
    return _leaves(found)


def peft_targets(keys: JobKeys, key: str, reading: Reading, *, pattern: bool = False) -> tuple[str, ...]:
    """Read a list of module names. With `pattern`, a lone string is a regular expression."""
    shape, names = _shape(reading), keys.names(key)
    if names == [ALL_LINEAR]:
        return ()
    if shape is None:
        return tuple(names)
    if not names:
        return next((each for each in _PEFT_DEFAULTS if not unmatched_targets(shape, each)), ())
    if pattern and isinstance(keys.get(key), str) and not re.fullmatch(r"\w+", keys.get(key)):
        return _matching(keys, key, shape)
    idle = unmatched_targets(shape, tuple(names))
    if len(idle) == len(names):
        raise _no_match(keys, key, shape)
    if idle:
        reading.warn("idle-targets", f"{keys.label(key)} names {', '.join(idle)}, which this model does not have")
    return tuple(name for name in names if name not in idle)


def _matching(keys: JobKeys, key: str, shape: Shape) -> tuple[str, ...]:
    try:
        pattern = re.compile(keys.get(key))
    except re.error as error:
        raise InputError(f"{keys.label(key)} is no regular expression: {error}", "mend it, or list names") from error
    # A text model's path differs with the class that loads it.
    found = [
        name
        for name in _names(shape)
        if any(pattern.fullmatch(each) for each in (name, name.replace("language_model.", "")))
    ]
    if not found:
        raise _no_match(keys, key, shape)
    leaves = _leaves(found)
    return leaves if sum(matches(name, leaves) for name in _names(shape)) == len(found) else tuple(found)


def _no_match(keys: JobKeys, key: str, shape: Shape) -> InputError:
    return InputError(
        f"{keys.label(key)} matches no layer of this model: {shown(keys.get(key))}",
        f"choose from: {', '.join(_leaves(_names(shape)))}",
    )


def with_parameters(targets: tuple[str, ...], keys: JobKeys, key: str, reading: Reading) -> tuple[str, ...]:
    """Add peft's `target_parameters`, which name the fused matrices of routed experts."""
    if not (keys.is_on(key) and (shape := _shape(reading)) and targets):
        return targets
    gate, up, down = shape.modules.experts
    ours = {"gate_up_proj": (f"experts.{gate}", f"experts.{up}"), "down_proj": (f"experts.{down}",)}
    added = tuple(name for leaf in _leaves(keys.names(key)) for name in ours.get(leaf, (leaf,)))
    if unmatched_targets(shape, added):
        reading.leave_out(keys, more=[key])
        return targets
    return tuple(dict.fromkeys((*targets, *added)))
