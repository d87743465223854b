"""Finds which stored tensors make each of a model's. It goes by headers, and leaves no parameter without a source.

transformers' conversion tables are not public API. They are used here alone; tried on transformers 5.27.1.
"""

import copy
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardwise.checkpoint.contents import Weights
from shardwise.checkpoint.errors import BadFileError, listed
from shardwise.checkpoint.tensors import BUFFER_BYTES, Computed, Index, Joined, StoredTensor, tiles
from shardwise.modeling import compat
from shardwise.modeling.names import clean_name, cleaned, natural
from shardwise.modeling.skeleton import untie
from shardwise.spec.errors import InputError

# Masks and tables that older versions of transformers saved, and that models now compute.
_HARMLESS = re.compile(
    r"(^|\.)(inv_freq|cos_cached|sin_cached|position_ids|masked_bias|causal_mask|embed_positions"
    r"|(attn|attention|crossattention)\.bias|_extra_state)$"
)
_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")
_RIGHT_CONFIG = "check that the config belongs to these weights, and any --set"


@dataclass
class _Derivation:
    """A derivation pairs one of transformers' converters with the stored tensors that it takes."""

    converter: Any
    target: str  # the first, if it makes several
    inputs: dict[str, dict[str, StoredTensor]] = field(default_factory=lambda: defaultdict(dict))  # by pattern


def match_weights(weights: Weights, model: nn.Module, *, may_untie: bool = True) -> dict[str, StoredTensor]:
    """Return a stored tensor for every name in the model's state dict. Tied names share one.

    Where the file holds two different tensors for a tied pair, the model is untied, as transformers would do.
    """
    wanted = cleaned(
        {name: value for name, value in model.state_dict(keep_vars=True).items() if torch.is_tensor(value)}
    )
    found, derivations, extras = _route(weights.tensors, model, wanted)
    for derivation in derivations:
        found |= _converted(derivation, model)
    if wanted and not found.keys() & wanted.keys():
        raise BadFileError(
            weights.path,
            f"no tensor in {weights.path} matches the model: it has names like {next(iter(weights.tensors), 'none')}, "
            f"and the model has {next(iter(wanted))}",
            _RIGHT_CONFIG,
        )
    for name, tensor in found.items():
        if name in wanted and tensor.shape != tuple(wanted[name].shape):
            raise BadFileError(
                tensor.file,
                f"{name} has the shape {list(tensor.shape)} in {tensor.file}, "
                f"and {list(wanted[name].shape)} in the model",
                _RIGHT_CONFIG,
            )
    for name in _tie(found, wanted):
        if not may_untie:
            raise BadFileError(
                weights.path,
                f"the model ties {name} to another tensor, and {weights.path} holds different values for the two",
                "build the model without that tie",
            )
        inner = _unwrapped(model)
        untie(inner, next(path for path in inner.state_dict() if clean_name(path) == name))
    found = _never_saved(wanted, _unwrapped(model), weights.path) | found
    if missing := [name for name in wanted if name not in found]:
        raise BadFileError(
            weights.path,
            f"{weights.path} lacks {len(missing):,} of the model's tensors: {listed(missing)}",
            f"{_RIGHT_CONFIG}; if it does, fetch the weights again",
        )
    _check_extras([*extras, *(name for name in found if name not in wanted)], wanted, model, weights)
    return {name: found[name] for name in wanted}


def _route(
    tensors: Mapping[str, StoredTensor], model: nn.Module, wanted: Mapping[str, torch.Tensor]
) -> tuple[dict[str, StoredTensor], list[_Derivation], list[str]]:
    """Sort stored tensors into those that are only renamed, those that are converted, and the rest."""
    inner = _unwrapped(model)
    renamings, converters = compat.weight_transforms(inner)
    by_pattern = {pattern: entry for entry in converters for pattern in entry.source_patterns}
    prefix = getattr(inner, "base_model_prefix", None) or None
    keys: dict[str, str] = {}
    derivations: dict[str, _Derivation] = {}
    extras = []
    own_names = tensors.keys() <= wanted.keys() and not converters
    for key in sorted(tensors, key=natural):
        name, pattern = (
            (key, None) if own_names else compat.rename_source_key(key, renamings, converters, prefix, wanted)
        )
        if name not in wanted and key in wanted:
            name, pattern = key, None
        if name not in wanted:
            extras.append(name)
        elif pattern is not None:
            derivations.setdefault(name, _Derivation(by_pattern[pattern], name)).inputs[pattern][key] = tensors[key]
        elif keys.setdefault(name, key) != key:
            raise InputError(f"the tensors {keys[name]} and {key} collide: both are {name}", "keep one of the two")
    return {name: tensors[key] for name, key in keys.items()}, list(derivations.values()), extras


def _unwrapped(model: nn.Module) -> nn.Module:
    """Return the model inside DistributedDataParallel or torch.compile."""
    inner = [module for name, module in model.named_modules() if clean_name(f"{name}.own") == "own"]
    return inner[-1] if inner else model


def _converted(derivation: _Derivation, model: nn.Module) -> dict[str, StoredTensor]:
    first = next(tensor for group in derivation.inputs.values() for tensor in group.values())
    _check_complete(derivation, first)
    try:
        shapes = _run(derivation, model, on_meta=True)
    except (RuntimeError, ValueError, KeyError, IndexError) as error:
        raise BadFileError(
            first.file, f"the parts of {derivation.target} in {first.file} do not fit together: {error}", _RIGHT_CONFIG
        ) from error
    step, *others = derivation.converter.operations
    if not others and getattr(step, "check_dims", False):
        # It transposes unless the shape is the model's. Settle that now: by the time of reading, the model may be cut.
        [(name, made)] = shapes.items()
        turned = Computed(
            shape=tuple(made.shape),
            dtype=made.dtype,
            file=first.file,
            compute=lambda: first.read().transpose(step.dim0, step.dim1),
        )
        return {name: first if turned.shape == first.shape else turned}
    if pieces := _stacked(derivation):
        return {
            name: Joined(shape=tuple(made.shape), dtype=made.dtype, file=first.file, pieces=pieces)
            for name, made in shapes.items()
        }
    return {
        name: Computed(
            shape=tuple(made.shape), dtype=made.dtype, file=first.file, compute=partial(_one, derivation, model, name)
        )
        for name, made in shapes.items()
    }


def _check_complete(derivation: _Derivation, first: StoredTensor) -> None:
    """Refuse a gap in the experts' numbers: they are stacked in order, so an absent one would shift the others."""
    for pattern, group in derivation.inputs.items():
        numbers = [list(_NUMBER.finditer(key)) for key in group]
        if "*" not in pattern or not all(numbers):
            continue
        present = {int(found[-1][0]) for found in numbers}
        count = max(len(other) for other in derivation.inputs.values())
        if len(present) == len(group) and (absent := sorted(set(range(count)) - present)):
            last = numbers[0][-1]
            name = f"{last.string[: last.start()]}{absent[0]}{last.string[last.end() :]}"
            raise BadFileError(first.file, f"{first.file.parent} lacks the tensor {name}", "fetch the weights again")


def _stacked(derivation: _Derivation) -> tuple[tuple[Index, StoredTensor], ...]:
    """Return where each expert lies in a stacked and joined tensor, so that a slice reads only its own experts."""
    steps = [(type(step).__name__, getattr(step, "dim", None)) for step in derivation.converter.operations]
    if steps not in ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)]):
        return ()
    pieces: list[tuple[Index, StoredTensor]] = []
    row = 0
    for pattern in derivation.converter.source_patterns:
        group = list(derivation.inputs.get(pattern, {}).values())
        pieces += [((expert, row, *[0] * (len(part.shape) - 1)), part) for expert, part in enumerate(group)]
        row += group[0].shape[0] if group else 0
    return tuple(pieces)


def _run(derivation: _Derivation, model: nn.Module, *, on_meta: bool) -> dict[str, torch.Tensor]:
    converter = copy.deepcopy(derivation.converter)
    for pattern, group in derivation.inputs.items():
        for key, stored in group.items():
            converter.add_tensor(derivation.target, key, pattern, _on_meta(stored) if on_meta else stored.read())
    inner = _unwrapped(model)
    made = converter.convert(derivation.target, model=inner, config=inner.config)
    return {name: value[0] if isinstance(value, list) else value for name, value in made.items()}


def _one(derivation: _Derivation, model: nn.Module, name: str) -> torch.Tensor:
    return _run(derivation, model, on_meta=False)[name]


def _on_meta(stored: StoredTensor) -> torch.Tensor:
    return torch.empty(stored.shape, dtype=stored.dtype, device="meta")


def _tie(found: dict[str, StoredTensor], wanted: Mapping[str, torch.Tensor]) -> list[str]:
    """Give tied names one stored tensor, and return those that are stored with other values.

    Ties come from the model, never from a tensor's being absent.
    """
    apart = []
    groups: dict[int, list[str]] = defaultdict(list)
    for name, tensor in wanted.items():
        groups[id(tensor)].append(name)
    for names in groups.values():
        first = next((found[name] for name in names if name in found), None)
        if first is None:
            continue
        for name in names:
            if name not in found or same_values(found[name], first):
                found[name] = first
            else:
                apart.append(name)
    return apart


def _never_saved(wanted: Mapping[str, torch.Tensor], model: nn.Module, path: Path) -> dict[str, StoredTensor]:
    """Return the tensors that the class lets files lack and can make deterministically: sinusoids, constant buffers."""
    patterns = compat.may_be_missing(model)
    buffers, modules = dict(model.named_buffers()), dict(model.named_modules())
    made: dict[str, StoredTensor] = {}
    for name, tensor in wanted.items():
        if any(re.search(pattern, name) for pattern in patterns):
            make = (
                tensor.clone
                if name in buffers
                else getattr(modules.get(name.rpartition(".")[0]), "create_weight", None)
            )
            if make is not None:
                made[name] = Computed(shape=tuple(tensor.shape), dtype=tensor.dtype, file=path, compute=make)
    return made


def same_values(one: StoredTensor, other: StoredTensor) -> bool:
    """Say whether two tensors are equal, reading only as far as the first difference."""
    return one is other or all(
        torch.equal(one.read(region), other.read(region, one.dtype))
        for start, shape in tiles(one.shape, BUFFER_BYTES // one.dtype.itemsize)
        for region in [[slice(at, at + size) for at, size in zip(start, shape, strict=True)]]
    )


def _check_extras(extras: list[str], wanted: Mapping[str, torch.Tensor], model: nn.Module, weights: Weights) -> None:
    """Refuse an unread tensor of a block or module that the model has. Other heads and towers may be left unread."""
    inner = _unwrapped(model)
    ignored = compat.may_be_unexpected(inner)
    prefix = getattr(inner, "base_model_prefix", "")
    buffers = {clean_name(name) for name, _ in inner.named_buffers(remove_duplicate=False)}
    owners = {name.rpartition(".")[0] for name in wanted} - {""}
    lists: dict[str, int] = {}  # the repeated blocks' parents, and how many each has
    for name in wanted:
        if number := _NUMBER.search(name):
            parent = name[: number.start()]
            lists[parent] = max(lists.get(parent, 0), int(number[0]) + 1)
    for extra in extras:
        spellings = (extra, f"{prefix}.{extra}")
        if _HARMLESS.search(extra) or any(re.search(pattern, name) for pattern in ignored for name in spellings):
            continue
        for name in spellings:
            number = _NUMBER.search(name)
            count = lists.get(name[: number.start()]) if number else None
            if number and count is not None and int(number[0]) >= count:
                if int(number[0]) < count + getattr(getattr(inner, "config", None), "num_nextn_predict_layers", 0):
                    break  # DeepSeek's draft layers follow the model's own
                message = f"{weights.path} has more layers than the config's {count}: it holds {extra}"
                raise BadFileError(weights.path, message, _RIGHT_CONFIG)
            if name not in buffers and (count is not None or name.rpartition(".")[0] in owners):
                message = f"{weights.path} holds {extra}, for which the config gives the model no place"
                raise BadFileError(weights.path, message, _RIGHT_CONFIG)


def as_published(tensors: Mapping[str, StoredTensor], model: nn.Module) -> dict[str, StoredTensor]:
    """Convert tensors from a model's own names to what `save_pretrained` writes: experts one by one, and so on."""
    shapes = {name: _on_meta(tensor) for name, tensor in tensors.items()}
    published = compat.revert_weight_conversion(model, shapes)
    renamed = {id(shape): name for name, shape in shapes.items()}
    out = {key: tensors[renamed[id(shape)]] for key, shape in published.items() if id(shape) in renamed}
    # Matching the rest the other way tells which of ours each is made from, so that few are in memory at once.
    made: dict[str, StoredTensor] = {
        key: Joined(shape=tuple(shape.shape), dtype=shape.dtype, file=next(iter(tensors.values())).file, pieces=())
        for key, shape in published.items()
        if key not in out
    }
    latest: dict[str, torch.Tensor] = {}

    def part(key: str, names: list[str]) -> torch.Tensor:
        if key not in latest:
            latest.clear()
            latest.update(compat.revert_weight_conversion(model, {name: tensors[name].read() for name in names}))
        return latest[key]

    for derivation in _route(made, model, shapes)[1]:
        names = list(_run(derivation, model, on_meta=True))
        for group in derivation.inputs.values():
            for key, shape in group.items():
                out[key] = Computed(
                    shape=shape.shape, dtype=shape.dtype, file=shape.file, compute=partial(part, key, names)
                )
    return out if out.keys() == published.keys() else dict(tensors)  # transformers reads a model's own names too
