"""An optimizer's state under its parameters' names, so that it outlives their order and their layout."""

from collections.abc import Mapping
from typing import Any

import torch

from shardwise.checkpoint.store.saved_step import OPTIMIZER, SavedStep
from shardwise.checkpoint.tensors import StoredTensor
from shardwise.modeling.names import clean_name
from shardwise.spec.errors import InputError

# How the optimizer runs, not what it computes: these stay as the resuming run set them.
_OF_THIS_RUN = frozenset({"params", "param_names", "foreach", "fused", "capturable"})
_KIND = "kind"
_SAME = "use the optimizer that it was saved from, with the same groups of parameters"


def optimizer_state(optimizer: torch.optim.Optimizer, names: Mapping[torch.Tensor, str]) -> dict[str, Any]:
    """Keyed `state.NAME.KEY` and `param_groups.NAME`. Unlike torch's own helper, it never steps the optimizer."""
    flat: dict[str, Any] = {_KIND: type(optimizer).__name__}
    for group in optimizer.param_groups:
        settings = [(key, value) for key, value in group.items() if key not in _OF_THIS_RUN]
        for parameter in group["params"]:
            name = _name(parameter, names)
            flat[f"param_groups.{name}"] = settings
            flat |= {f"state.{name}.{key}": value for key, value in optimizer.state.get(parameter, {}).items()}
    return flat


def load_optimizer(step: SavedStep, optimizer: torch.optim.Optimizer, names: Mapping[torch.Tensor, str]) -> None:
    """`check_optimizer` comes first, before anything else is loaded."""
    keys: dict[str, list[str]] = {}
    for key in (*step.tensors, *step.value_keys):
        keys.setdefault(key.rpartition(".")[0], []).append(key)
    saved = optimizer.state_dict()
    saved["state"] = {}
    exact = []
    for group, packed in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        if group["params"]:
            packed.update(step.value(f"{OPTIMIZER}.param_groups.{_name(group['params'][0], names)}"))
        for parameter, number in zip(group["params"], packed["params"], strict=True):
            state = {
                key.rpartition(".")[2]: _like(parameter, step.tensors[key], key)
                if key in step.tensors
                else step.value(key)
                for key in keys.get(f"{OPTIMIZER}.state.{_name(parameter, names)}", ())
            }
            if state:
                saved["state"][number] = state
                exact += [
                    (parameter, key, value) for key, value in state.items() if torch.is_tensor(value) and key != "step"
                ]
    optimizer.load_state_dict(saved)
    for parameter, key, value in exact:  # torch casts all state to the parameter's dtype, which fp32 moments may not be
        if optimizer.state[parameter][key].dtype != value.dtype:
            optimizer.state[parameter][key] = value.to(parameter.device)


def check_optimizer(step: SavedStep, optimizer: torch.optim.Optimizer, names: Mapping[torch.Tensor, str]) -> None:
    known = set(step.value_keys)
    if f"{OPTIMIZER}.{_KIND}" not in known:
        raise InputError(f"{step.path} holds no optimizer state for this loop", "load the model alone")
    if (kind := step.value(f"{OPTIMIZER}.{_KIND}")) != type(optimizer).__name__:
        raise InputError(f"{step.path} holds the state of {kind}, not of {type(optimizer).__name__}", _SAME)
    for group in optimizer.param_groups:
        first = None
        for name in (_name(parameter, names) for parameter in group["params"]):
            if f"{OPTIMIZER}.param_groups.{name}" not in known:
                raise InputError(f"{step.path} holds no optimizer state for {name}", _SAME)
            settings = repr(step.value(f"{OPTIMIZER}.param_groups.{name}"))  # a rate may be a tensor
            first = first or (name, settings)
            if settings != first[1]:
                raise InputError(
                    f"{first[0]} and {name} share a group, and had different settings in {step.path}", _SAME
                )


def _name(parameter: torch.Tensor, names: Mapping[torch.Tensor, str]) -> str:
    if parameter not in names:
        raise InputError(
            f"the optimizer holds a parameter of shape {list(parameter.shape)} that is not the model's",
            "make the optimizer after sharding the model, from its parameters",
        )
    return clean_name(names[parameter])


def _like(parameter: torch.Tensor, stored: StoredTensor, key: str) -> torch.Tensor:
    """State of a parameter's shape is laid out as the parameter is. The rest is whole on every rank."""
    if stored.shape != tuple(parameter.shape) or key.endswith(".step"):
        return stored.read()
    state = torch.empty_like(parameter, dtype=stored.dtype, requires_grad=False)
    stored.fill(state)
    return state
