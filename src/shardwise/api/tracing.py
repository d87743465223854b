"""Predicts the memory, FLOPs and time of any torch module from a trace."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, cast

from shardwise.api.requests import settings_of
from shardwise.hardware.cluster import resolve_cluster
from shardwise.spec.errors import InputError, require_extra, shown
from shardwise.spec.hardware import DeviceGroup
from shardwise.spec.notes import assumption
from shardwise.spec.prediction import Prediction
from shardwise.spec.settings import Hardware, Settings
from shardwise.spec.stack import TRANSFORMERS, Task
from shardwise.spec.workload import Precision, Workload

if TYPE_CHECKING:
    import torch

_SETTINGS = ("task", "precision", "optimizer", "optimizer_impl")
_PRECISIONS: dict[str, Precision] = {"torch.bfloat16": "bf16-true", "torch.float16": "fp16-true"}


def trace(
    module: "torch.nn.Module",
    inputs: Any,
    settings: Settings | None = None,
    on: str | Hardware | None = None,
    *,
    loss: "Callable[[Any], torch.Tensor] | None" = None,
) -> Prediction:
    """Predict one training step or forward pass of any module, on one device, without running its arithmetic.

    `inputs` is a tensor, a tuple of positional arguments or a dict of keyword ones. The module and its inputs may be
    on any device, `meta` included, and are left as they are. Of `settings`, `task` ("train" unless "forward"),
    `precision` (by default the module's own types), `optimizer` and `optimizer_impl` apply. `loss` turns the output
    into the number to minimize; by default that is the output's `loss` entry, or else its first tensor's mean.

    Raises `InputError` for bad input or shapes that depend on computed values, and `RunError` if the module fails.
    """
    require_extra("run", "tracing")
    import torch

    from shardwise.tracing.module import Example
    from shardwise.tracing.predict import predict_module

    if not isinstance(module, torch.nn.Module):
        raise InputError(f"trace takes an nn.Module, not {shown(module)}", "for a name, use estimate(..., trace=True)")
    settings = settings_of(settings)
    task = _task(settings)
    args, kwargs = ((), inputs) if isinstance(inputs, Mapping) else (inputs if type(inputs) is tuple else (inputs,), {})
    example = Example(module, args, kwargs, loss, cast=settings.precision is not None)
    if not (tensors := example.tensors()):
        raise InputError("the example inputs hold no tensor", "pass a tensor, a tuple of arguments or a dict of them")
    batch, seq = _rows_and_positions(tensors[0])
    own = next((str(weight.dtype) for weight in module.parameters() if weight.is_floating_point()), "")
    chosen: dict[str, Any] = {name: value for name, value in settings.given().items() if name.startswith("optimizer")}
    workload = Workload(
        task=task, seq=seq, precision=_precision(settings, task, own), stack=TRANSFORMERS.name, **chosen
    )
    cluster = resolve_cluster(on, task)
    prediction = predict_module(example, workload, batch, cluster.replace(groups=(DeviceGroup(device=cluster.main),)))
    note = f"The first input, of shape {list(tensors[0].shape)}, counts as {batch:,} × {seq:,} tokens"
    return prediction.noted(assumption("example-input", note))


def _task(settings: Settings) -> Task:
    if extra := [name for name in settings.given() if name not in _SETTINGS]:
        raise InputError(
            f"`{extra[0]}` does not apply to the trace of a module",
            f"sizes come from the inputs, and the rest from the module; you may set: {', '.join(_SETTINGS)}",
        )
    if settings.task not in (None, "train", "forward"):
        raise InputError(
            f"a bare module cannot be asked to {settings.task}", 'use task "forward", or estimate(..., trace=True)'
        )
    return cast(Task, settings.task or "train")


def _precision(settings: Settings, task: Task, own_dtype: str) -> Precision:
    if settings.precision is None:
        return _PRECISIONS.get(own_dtype, "fp32")
    if settings.precision.endswith("-master"):
        raise InputError(f"{settings.precision} needs shardwise's own engine", "use a -mixed or -true precision")
    mode = ("-mixed" if task == "train" else "-true") if settings.precision in ("bf16", "fp16") else ""
    return cast(Precision, settings.precision + mode)


def _rows_and_positions(first: "torch.Tensor") -> tuple[int, int]:
    """Infer the batch size and sequence length from the first input.

    Token ids are [rows, positions], and embedded ones [rows, positions, features]. Otherwise a row is one token.
    """
    is_sequence = first.dim() == (3 if first.is_floating_point() else 2)
    return max(len(first), 1) if first.dim() else 1, max(first.shape[1], 1) if is_sequence else 1
