"""Makes torch's optimizers from our names for them, and steps them in fp32 on fp16 weights."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, optim

from shardwise.spec import workload
from shardwise.spec.engine import WIDE_SLICE_ELEMENTS, Tuning
from shardwise.spec.optimizers import OPTIMIZERS, implementation

MakeOptimizer = Callable[[list[Tensor]], optim.Optimizer]

# These treat each element alone, so they can work on any slice of a parameter.
_ELEMENTWISE = tuple(getattr(optim, facts.class_name) for facts in OPTIMIZERS.values() if facts.elementwise)


def optimizer_maker(name: workload.Optimizer, impl: workload.OptimizerImpl, tuning: Tuning) -> MakeOptimizer:
    def make(parameters: list[Tensor]) -> optim.Optimizer:
        groups = [
            {"params": [p for p in parameters if p.ndim > 1], "weight_decay": tuning.weight_decay},
            {"params": [p for p in parameters if p.ndim <= 1], "weight_decay": 0.0},
        ]
        facts = OPTIMIZERS[name]
        settings = {"lr": tuning.lr} | {field: getattr(tuning, field) for field in facts.tuning}
        if facts.momentum:
            settings["momentum"] = facts.momentum
        if not facts.package:
            on_cpu = all(parameter.device.type == "cpu" for parameter in parameters)
            chosen = implementation(name, impl, "cpu" if on_cpu else "gpu")
            settings |= {"fused": True} if chosen == "fused" else {"foreach": chosen == "foreach"}
        module = import_module(facts.package).optim if facts.package else optim
        optimizer: optim.Optimizer = getattr(module, facts.class_name)(groups, **settings)
        for state in optimizer.state.values():  # Adagrad makes its sums at once; see `step_in_fp32`
            state.update({key: value.bfloat16() for key, value in state.items() if value.dtype == torch.float16})
        return optimizer

    return make


def step_in_fp32(optimizer: optim.Optimizer, factor: float) -> None:
    """Step on gradients times `factor`, one slice of one parameter at a time, with the arithmetic in fp32.

    In fp16 the square of a gradient below 2e-4 is zero, and so is Adam's epsilon. So the state of fp16 parameters
    rests in bf16, which has the same size and the range of fp32.
    """
    groups = [(group, group["params"]) for group in optimizer.param_groups]
    with _changed(optimizer, params=[]):
        for group, parameters in groups:
            for parameter in parameters:
                if parameter.grad is not None:
                    _step_parameter(optimizer, group, parameter, factor)
            group["params"] = []


def _step_parameter(optimizer: optim.Optimizer, group: dict[str, Any], parameter: Tensor, factor: float) -> None:
    assert parameter.grad is not None
    stored = optimizer.state[parameter]
    sliced = isinstance(optimizer, _ELEMENTWISE)
    resting = torch.bfloat16 if parameter.dtype == torch.float16 else parameter.dtype
    before = dict(stored)
    for start in range(0, parameter.numel() or 1, WIDE_SLICE_ELEMENTS) if sliced else (None,):
        wide = _slice(parameter.detach(), start).float()
        wide.grad = _slice(parameter.grad, start).float().mul_(factor)
        optimizer.state[wide] = (
            {key: _slice(value, start).float() if value.ndim else value.clone() for key, value in before.items()}
            if sliced
            else before
        )
        group["params"] = [wide]
        optimizer.step()
        _slice(parameter.detach(), start).copy_(wide)
        for key, value in optimizer.state.pop(wide).items():
            if sliced and value.ndim:
                if key not in stored:
                    stored[key] = torch.zeros_like(parameter, dtype=resting)
                _slice(stored[key], start).copy_(value)
            else:
                stored[key] = value


def _slice(tensor: Tensor, start: int | None) -> Tensor:
    return tensor if start is None else tensor.view(-1)[start : start + WIDE_SLICE_ELEMENTS]


def create_state(optimizer: optim.Optimizer, step: Callable[[], None]) -> None:
    """Give each parameter that has no state yet the state that it starts from, so that it can be loaded into."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if isinstance(optimizer, optim.SGD) and not optimizer.defaults["momentum"]:
        return
    with _changed(optimizer, lr=0.0, weight_decay=0.0):
        for parameter in parameters:  # one at a time, so that only one gradient is alive
            if optimizer.state.get(parameter):
                continue
            parameter.grad = torch.zeros_like(parameter)
            step()
            parameter.grad = None
            if "step" in (state := optimizer.state[parameter]):
                state["step"] *= 0


@contextmanager
def _changed(optimizer: optim.Optimizer, **settings: Any) -> Iterator[None]:
    saved = [{key: group[key] for key in settings if key in group} for group in optimizer.param_groups]
    for group, old in zip(optimizer.param_groups, saved, strict=True):
        group.update({key: settings[key] for key in old})
    try:
        yield
    finally:
        for group, old in zip(optimizer.param_groups, saved, strict=True):
            group.update(old)
