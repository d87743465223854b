"""These rules say which LoRA targets peft takes."""

from collections.abc import Iterator
from functools import lru_cache

from shardwise.search.validity.problem import Problem
from shardwise.spec.errors import unknown
from shardwise.spec.lora_targets import adaptable_layers, idle_targets, matches, unmatched_targets
from shardwise.spec.model import Model
from shardwise.spec.shape import Shape
from shardwise.spec.workload import Workload


def target_problems(model: Model, workload: Workload) -> tuple[Problem, ...]:
    """Refuse a LoRA target that matches nothing, which would silently train less, or half of a fused matrix."""
    if not (model.shape and workload.lora and workload.lora.targets):
        return ()
    return _cached_problems(model.shape, workload.lora.targets)


@lru_cache(maxsize=64)
def _cached_problems(shape: Shape, targets: tuple[str, ...]) -> tuple[Problem, ...]:
    return (*_unmatched(shape, targets), *_halved(shape, targets))


def _unmatched(shape: Shape, targets: tuple[str, ...]) -> Iterator[Problem]:
    names = [name for layer in adaptable_layers(shape) for name in layer]
    idle = idle_targets(shape, targets)
    for target in unmatched_targets(shape, targets):
        if target in idle:
            continue
        error = unknown("LoRA target", target, sorted({name.rpartition(".")[2] for name in names}))
        hint = error.hint or ""
        if example := next((name for name in names if matches(name, [target.rpartition(".")[2]])), None):
            hint = f"a target is the end of a module's full name, such as {example}"
        yield Problem(message=error.message, hint=hint)


def _halved(shape: Shape, targets: tuple[str, ...]) -> Iterator[Problem]:
    fused = [name for layer in adaptable_layers(shape) if len(layer) > 1 for name in layer]
    named = {name.rpartition(".")[2] for name in fused if matches(name, targets)}
    if len(named) == 1:
        gate, up, _ = shape.modules.experts
        yield Problem(
            message=f"the experts' {gate} and {up} are one matrix, and --lora-targets names only {named.pop()}",
            hint=f"name both {gate} and {up}, or neither",
        )
