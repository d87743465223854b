"""Saves and loads an optimizer's state under its parameters' names, so that it outlives their order and their layout.

Format 1 has two spellings, and only this module knows them. `save` writes `optimizer.state.NAME.KEY`, with each group's
settings and the optimizer's class. `train` writes `Engine.state()` as it is, `optimizer.NAME.KEY`, and keeps the
settings in its own files. Both load into any loop.
"""

from collections.abc import Mapping
from typing import Any

import torch

from shardwise.checkpoint.lora.keys import plain_name
from shardwise.checkpoint.store.engines import ENGINE
from shardwise.checkpoint.store.saved_step import OPTIMIZER, PLAN_FILE, SavedStep
from shardwise.checkpoint.tensors import StoredTensor
from shardwise.modeling.names import clean_name
from shardwise.spec.documents import read_document
from shardwise.spec.errors import InputError
from shardwise.spec.optimizers import OPTIMIZERS
from shardwise.spec.plan import TrainingPlan

Names = Mapping[torch.Tensor, str]

# How the optimizer runs, not what it computes: these stay as the resuming run set them.
_OF_THIS_RUN = frozenset({"params", "param_names", "foreach", "fused", "capturable"})
_KIND, _STATE, _GROUPS = "kind", "state", "param_groups"
_SAME = "use the optimizer that it was saved from, with the same groups of parameters"


def optimizer_state(
    optimizer: torch.optim.Optimizer, names: Names, views: Mapping[str, Mapping[str, Any]] | None = None
) -> dict[str, Any]:
    """Flatten the state for saving, without stepping as torch's own helper does. `views` are an engine's, by name."""
    flat: dict[str, Any] = {_KIND: type(optimizer).__name__}
    for group in optimizer.param_groups:
        settings = [(key, value) for key, value in group.items() if key not in _OF_THIS_RUN]
        for parameter in held_parameters(group, names):
            name = _name(parameter, names)
            state = optimizer.state.get(parameter, {}) if views is None else views.get(name, {})
            flat[f"{_GROUPS}.{name}"] = settings
            flat |= {f"{_STATE}.{name}.{key}": value for key, value in state.items()}
    return flat


class SavedOptimizer:
    """This is the optimizer's part of a step. Making one checks that it suits `optimizer`, and changes nothing."""

    def __init__(self, step: SavedStep, optimizer: torch.optim.Optimizer, names: Names) -> None:
        self._step, self._optimizer, self._names = step, optimizer, names
        self._has_groups = f"{OPTIMIZER}.{_KIND}" in step.value_keys
        prefix = f"{OPTIMIZER}.{_STATE}." if self._has_groups else f"{OPTIMIZER}."
        self._state: dict[str, dict[str, str]] = {}  # by parameter and key, where in the step it lies
        self._groups: dict[str, str] = {}
        for key in (*step.tensors, *step.value_keys):
            if key.startswith(prefix):
                name, _, own = key.removeprefix(prefix).rpartition(".")
                self._state.setdefault(plain_name(name), {})[own] = key
            elif key.startswith(f"{OPTIMIZER}.{_GROUPS}."):
                self._groups[plain_name(key.removeprefix(f"{OPTIMIZER}.{_GROUPS}."))] = key
        self._check()

    def load(self) -> None:
        """Load it into an optimizer of the user's own."""
        optimizer, saved = self._optimizer, self._optimizer.state_dict()
        saved["state"] = {}
        loaded = []
        for group, packed in zip(optimizer.param_groups, saved["param_groups"], strict=True):
            packed.update(self._settings(group))
            for parameter, number in zip(group["params"], packed["params"], strict=True):
                keys = self._state.get(self._plain(parameter), {})
                if state := {own: self._read(key, parameter) for own, key in keys.items()}:
                    saved["state"][number] = state
                    loaded += [(parameter, own, value) for own, value in state.items() if torch.is_tensor(value)]
        optimizer.load_state_dict(saved)
        if f"{ENGINE}.steps" in self._step.tensors:  # an engine's moments follow its master weights, not these
            return
        for parameter, own, value in loaded:  # torch casts all state to the parameter's dtype, and it may be fp32
            if own != "step" and optimizer.state[parameter][own].dtype != value.dtype:
                optimizer.state[parameter][own] = value.to(parameter.device)

    def fill(self, views: Mapping[str, Mapping[str, torch.Tensor]]) -> None:
        """Load it into the views that an engine gives of its optimizer's state."""
        for name, state in views.items():
            keys = self._state.get(plain_name(name))
            if keys is not None and keys.keys() != state.keys():
                raise InputError(f"{self._step.path} holds {sorted(keys)} for {name}, not {sorted(state)}", _SAME)
            for own, view in state.items():
                if keys is None:  # it never had a gradient
                    view.zero_()
                elif keys[own] in self._step.tensors:
                    self._step.tensors[keys[own]].fill(view)
                else:
                    view.fill_(self._step.value(keys[own]))
        for group in self._optimizer.param_groups:
            group.update(self._settings(group))

    def _check(self) -> None:
        path, wanted = self._step.path, type(self._optimizer).__name__
        if (kind := self._kind()) != wanted:
            raise InputError(f"{path} holds the state of {kind}, not of {wanted}", _SAME)
        saved = self._groups if self._has_groups else self._state
        for group in self._optimizer.param_groups:
            names = [self._plain(parameter) for parameter in self._held(group)]
            if saved and (missing := [name for name in names if name not in saved]):  # plain SGD has no state at all
                raise InputError(f"{path} holds no optimizer state for {missing[0]}", _SAME)
            if self._has_groups:
                # By their repr, since a rate may be a tensor.
                settings = {repr(self._step.value(self._groups[name])): name for name in reversed(names)}
                if len(settings) > 1:
                    first, second = sorted(settings.values(), key=names.index)[:2]
                    raise InputError(f"{first} and {second} share a group, and had different settings in {path}", _SAME)

    def _kind(self) -> str:
        if self._has_groups:
            return str(self._step.value(f"{OPTIMIZER}.{_KIND}"))
        if not (self._step.path / PLAN_FILE).is_file():
            raise InputError(f"{self._step.path} holds no optimizer state", "load the model alone")
        plan: TrainingPlan = read_document(self._step.path / PLAN_FILE, TrainingPlan, "plan")
        return OPTIMIZERS[plan.workload.optimizer].class_name

    def _held(self, group: Mapping[str, Any]) -> list[torch.Tensor]:
        return held_parameters(group, self._names)

    def _settings(self, group: Mapping[str, Any]) -> Any:
        held = self._held(group)
        return self._step.value(self._groups[self._plain(held[0])]) if self._has_groups and held else ()

    def _plain(self, parameter: torch.Tensor) -> str:
        return plain_name(_name(parameter, self._names))

    def _read(self, key: str, parameter: torch.Tensor) -> Any:
        return _like(parameter, self._step.tensors[key], key) if key in self._step.tensors else self._step.value(key)


def held_parameters(group: Mapping[str, Any], names: Names) -> list[torch.Tensor]:
    """Return a group's parameters, less the empty one that stands in where a stage has nothing to train."""
    return [parameter for parameter in group["params"] if parameter.numel() or parameter in names]


def _name(parameter: torch.Tensor, names: Mapping[torch.Tensor, str]) -> str:
    if parameter not in names:
        raise InputError(
            f"the optimizer holds a parameter of shape {list(parameter.shape)} that is not the model's",
            "make the optimizer after sharding the model, from its parameters",
        )
    return clean_name(names[parameter])


def _like(parameter: torch.Tensor, stored: StoredTensor, key: str) -> torch.Tensor:
    """Read a state tensor, sharded as its parameter if it has that shape. The rest is whole on every rank."""
    if stored.shape != tuple(parameter.shape) or key.endswith(".step"):
        return stored.read()
    state = torch.empty_like(parameter, dtype=stored.dtype, requires_grad=False)
    stored.fill(state)
    return state
