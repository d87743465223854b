"""Traces any `nn.Module` on example inputs. The module itself is left as it is."""

import contextlib
import copy
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from shardwise.engine.optimizers import optimizer_maker
from shardwise.spec.architecture import Target
from shardwise.spec.engine import Tuning
from shardwise.spec.errors import InputError
from shardwise.spec.hardware import DeviceKind
from shardwise.spec.optimizers import implementation
from shardwise.spec.workload import Workload
from shardwise.tracing.dispatch import torch_private
from shardwise.tracing.dispatch.hollow import Form, hollow_storage
from shardwise.tracing.dispatch.op_cost import KNOWN_INTEGERS
from shardwise.tracing.dispatch.tracer import Tracer, tracing
from shardwise.tracing.summary import UNCOUNTED, TraceRun, TraceSummary, summary_of

OutputLoss = Callable[[Any], torch.Tensor]


class Example(NamedTuple):
    module: nn.Module
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    loss: OutputLoss | None = None
    cast: bool = False  # floats go to the workload's type; otherwise they keep their own

    def tensors(self) -> list[torch.Tensor]:
        return [leaf for leaf in torch_private.tree_leaves((self.args, dict(self.kwargs))) if torch.is_tensor(leaf)]


def trace_example(example: Example, workload: Workload, target: Target) -> TraceSummary:
    training = workload.task == "train"
    with tracing(target) as tracer:
        dtype = getattr(torch, workload.weight_dtype) if example.cast else None
        module, args, kwargs = _stand_ins(example, tracer, dtype)
        module.train(training)
        parameters = sum(weight.numel() for weight in module.parameters())
        run = TraceRun(tracer=tracer, counts={"parameters": parameters, "active": parameters, "decodes": 0})
        weight_bytes = tracer.allocations.label((*module.parameters(), *module.buffers()), "weights")
        run.state = {"weights": weight_bytes, "gradients": 0, "optimizer": 0}

        def forward() -> Any:
            tracer.mark("forward")
            dtype = getattr(torch, workload.compute_dtype)
            with torch.autocast("cpu", dtype) if workload.autocast else contextlib.nullcontext():
                output = module(*args, **kwargs)
                return _loss(output, example.loss) if training else None

        with torch.set_grad_enabled(training):
            if training:
                _train(module, forward, run, workload, tracer.kind)
            else:
                tracer.restart()
                forward()
        tracer.mark(UNCOUNTED)
    return summary_of((1, run))


def _train(module: nn.Module, forward: Callable[[], Any], run: TraceRun, workload: Workload, kind: DeviceKind) -> None:
    tracer = run.tracer
    if not (trained := [weight for weight in module.parameters() if weight.requires_grad]):
        raise InputError(f"{type(module).__name__} has no parameter to train", 'use Settings(task="forward")')
    run.counts["trained"] = sum(weight.numel() for weight in trained)
    optimizer = optimizer_maker(
        workload.optimizer, implementation(workload.optimizer, workload.optimizer_impl, kind), Tuning()
    )(list(trained))
    for _ in range(2):  # the optimizer's state exists only from the second step on
        tracer.restart()
        loss = forward()
        tracer.mark("backward")
        loss.backward()
        tracer.mark("optimizer")
        gradients = (weight.grad for weight in trained if weight.grad is not None)
        run.state["gradients"] = tracer.allocations.label(gradients, "gradients")
        optimizer.step()
        optimizer.zero_grad()
        state = filter(torch.is_tensor, torch_private.tree_leaves(list(optimizer.state.values())))
        run.state["optimizer"] = tracer.allocations.label(state, "optimizer")


def _loss(output: Any, given: OutputLoss | None) -> torch.Tensor:
    loss = given(output) if given else output.get("loss") if isinstance(output, Mapping) else None
    if loss is None and not given:
        learnt = [leaf for leaf in torch_private.tree_leaves(output) if torch.is_tensor(leaf) and leaf.requires_grad]
        loss = learnt[0].mean() if learnt else None
    if not (torch.is_tensor(loss) and loss.numel() == 1 and loss.requires_grad):
        raise InputError(
            "there is no loss to train on: it must be one number that depends on the parameters",
            'pass loss=lambda output: ..., or use Settings(task="forward")',
        )
    return loss


def _stand_ins(example: Example, tracer: Tracer, dtype: torch.dtype | None) -> tuple[nn.Module, Any, Any]:
    """Copy the module and its inputs with floating and large tensors made hollow, wherever the originals lie."""
    attributes = (value for part in example.module.modules() for value in vars(part).values())
    loose = [value for value in attributes if torch.is_tensor(value)]
    stand_ins: dict[int, Any] = {}
    for tensor in (*example.module.parameters(), *example.module.buffers(), *loose, *example.tensors()):
        if id(tensor) not in stand_ins:
            stand_ins[id(tensor)] = _stand_in(tensor, tracer, dtype)
    args, kwargs = torch_private.tree_map_only(
        torch.Tensor, lambda tensor: stand_ins[id(tensor)], (example.args, dict(example.kwargs))
    )
    try:
        return copy.deepcopy(example.module, stand_ins), args, kwargs
    except (TypeError, RuntimeError) as error:
        raise InputError(
            f"{type(example.module).__name__} cannot be copied for a trace: {error}",
            "give it a __deepcopy__, or trace the part that computes",
        ) from error


def _stand_in(tensor: torch.Tensor, tracer: Tracer, dtype: torch.dtype | None) -> torch.Tensor:
    if torch.nn.parameter.is_lazy(tensor):
        raise InputError("a lazy module has no sizes yet", "call it once before tracing it")
    with torch_private.untraced():
        if tensor.is_floating_point() or tensor.is_meta or tensor.numel() > KNOWN_INTEGERS:
            form = Form.of(torch.empty_like(tensor, device="meta", dtype=dtype if tensor.is_floating_point() else None))
            made = form.over(hollow_storage(form.storage_bytes))
        else:
            made = tensor.detach().to("cpu", copy=True)
        made.requires_grad_(tensor.requires_grad)
        made = nn.Parameter(made, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else made
    return tracer.adopt(made)
