"""Works out what a call of an operator makes and costs, on fake tensors, once for each distinct call."""

import functools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from shardwise.cost.segments import Kernel
from shardwise.spec.errors import InputError
from shardwise.spec.hardware import DeviceKind
from shardwise.tracing.dispatch import torch_private
from shardwise.tracing.dispatch.hollow import Form
from shardwise.tracing.dispatch.op_work import count_work
from shardwise.tracing.dispatch.scratch import Call, scratch_bytes
from shardwise.tracing.dispatch.torch_private import Op

aten = torch.ops.aten

# Results up to these sizes are really computed when their inputs are known: masks, positions and routing are whole
# numbers that steer a model's code, while floats seldom do.
KNOWN_INTEGERS = 2**23
KNOWN_FLOATS = 2**10


class OpOutput(NamedTuple):
    form: Form
    source: int | None  # the tensor argument whose storage it shares
    same: bool = False  # it is that very argument


@dataclass(slots=True, eq=False)
class OpCost:
    outputs: tuple[Any, ...]  # flat: an `OpOutput` for each tensor
    structure: Any  # how they nest; None for a single tensor
    small: bool  # cheap enough to compute for real
    scratch_bytes: int  # held inside the kernel, on top of its outputs
    kernel: Kernel
    model_flops: int


def signature(values: Sequence[Any], tensors: list[torch.Tensor]) -> tuple[Hashable, ...]:
    """Return a key of all that decides a call's outputs but tensor values, and append the tensors to `tensors`."""
    parts: list[Any] = []
    for value in values:
        if isinstance(value, torch.Tensor):
            tensors.append(value)
            parts.append((value.shape, value.stride(), value.dtype))
        elif isinstance(value, list | tuple):
            parts.append(signature(value, tensors))
        else:
            parts.append((type(value), value))  # 1, 1.0 and True are equal, but give different types
    return tuple(parts)


@functools.cache
def _fake_mode() -> torch_private.FakeTensorMode:
    return torch_private.FakeTensorMode(allow_fallback_kernels=False)


def work_out(op: Op, args: Sequence[Any], kwargs: dict[str, Any], kind: DeviceKind) -> OpCost:
    inputs: list[torch.Tensor] = []

    def fake(tensor: torch.Tensor) -> torch.Tensor:
        inputs.append(torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu"))
        return inputs[-1]

    with _fake_mode():
        args, kwargs = torch_private.tree_map_only(torch.Tensor, fake, (args, kwargs))
        result = _fake_call(op, args, kwargs)
        leaves, structure = torch_private.tree_flatten(result)
        outputs = tuple(_output(leaf, inputs) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves)
        call = Call(op, args, kwargs, result)
        scratch, (kernel, flops) = scratch_bytes(call, kind), count_work(call)
    forms = [output.form for output in outputs if isinstance(output, OpOutput)]
    small = all(
        math.prod(form.shape) <= (KNOWN_FLOATS if form.dtype.is_floating_point else KNOWN_INTEGERS) for form in forms
    )
    return OpCost(outputs, None if isinstance(result, torch.Tensor) else structure, small, scratch, kernel, flops)


def _output(tensor: torch.Tensor, inputs: list[torch.Tensor]) -> OpOutput:
    storage = tensor.untyped_storage()
    source = next((index for index, other in enumerate(inputs) if other.untyped_storage() is storage), None)
    return OpOutput(Form.of(tensor), source, source is not None and inputs[source] is tensor)


def _fake_call(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if op is aten._grouped_mm.default:
        return _grouped_product(*args, **kwargs)
    if "out" not in kwargs and (schema := torch_private.schema_of(op)).is_mutable and op.namespace == "aten":
        if not schema.returns:
            return None
        if torch_private.name_of(op).endswith("_"):
            return args[0]
    try:
        return op(*args, **kwargs)
    except torch_private.NEEDS_VALUES as error:
        raise InputError(
            f"this model cannot be traced: the shape that `{torch_private.name_of(op)}` gives "
            "depends on computed values",
            "measure it with real values instead: `shardwise measure`, or `torch.cuda.max_memory_allocated`",
        ) from error


def _grouped_product(
    left: torch.Tensor, right: torch.Tensor, offs: Any = None, bias: Any = None, out_dtype: Any = None
) -> torch.Tensor:
    """Make the output of a grouped matmul: torch's fake kernel takes only bf16, though real ones take any float."""
    groups = (len(offs),) if left.dim() == right.dim() == 2 else left.shape[:1] if left.dim() == right.dim() else ()
    return left.new_empty((*groups, left.shape[-2], right.shape[-1]), dtype=out_dtype)
