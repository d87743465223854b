"""Wraps every private API of torch that the trace needs. They were tried on torch 2.13.0."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch._ops import OpOverload as Op
from torch._subclasses import FakeTensorMode
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

__all__ = ["FakeTensorMode", "Op", "tree_flatten", "tree_leaves", "tree_map_only", "tree_unflatten"]

NEEDS_VALUES = (DataDependentOutputException, DynamicOutputShapeException)
_KEY = torch._C.DispatchKey
_CPU = torch.device("cpu")

untraced = _disable_current_modes


class Interceptor(TorchDispatchMode):
    """An interceptor is a dispatch mode, which sees every operator after autocast and autograd."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled under a trace, and the guard against it would double the cost of an operator


def storage_at(address: int, size_bytes: int) -> torch.UntypedStorage:
    """Make a CPU storage over memory that it does not own."""
    return torch._C._construct_storage_from_data_pointer(address, _CPU, size_bytes)  # type: ignore[return-value]


def storage_id(storage: torch.UntypedStorage) -> int:
    return int(storage._cdata)


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._base is not None


def in_backward() -> bool:
    return torch._C._current_autograd_node() is not None


def is_faking() -> bool:
    """Say whether other code has entered a `FakeTensorMode`, as DTensor does to work out global shapes."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def schema_of(op: Op) -> torch.FunctionSchema:
    return op._schema


def name_of(op: Op) -> str:
    """Return an operator's bare name, such as `add_` for `aten.add_.Tensor`."""
    return op._opname


def composite_kernel(op: Op) -> Callable[..., Any] | None:
    """Return the C++ kernel of `op` if it only calls other operators. Autograd normally runs it for us."""
    with contextlib.suppress(RuntimeError):  # an operator that the dispatcher does not hold
        if has_kernel(op.name(), "CompositeImplicitAutograd") and not has_kernel(op.name(), "CPU"):
            return lambda *args, **kwargs: op._op_dk(_KEY.CompositeImplicitAutograd, *args, **kwargs)
    return None


def has_kernel(name: str, key: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(name, key)


def operators_with(key: str) -> set[str]:
    """Return the names, such as `pow.Tensor_Scalar`, of the aten operators with a kernel for a dispatch key."""
    names = torch._C._dispatch_get_registrations_for_dispatch_key(key)
    return {name.removeprefix("aten::") for name in names if name.startswith("aten::")}


def without_autocast() -> contextlib.AbstractContextManager[object]:
    return torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(_KEY.AutocastCPU))


@contextlib.contextmanager
def kernels_replaced(kernels: Mapping[tuple[str, str], Callable[..., Any]]) -> Iterator[None]:
    """Swap aten kernels, by operator name and dispatch key, and put the old ones back afterwards."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns of each replacement
            for (name, key), kernel in kernels.items():
                library.impl(name, kernel, key)
        yield


def move_shard(sharded: Any, move: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Replace the tensor that a DTensor holds."""
    sharded._local_tensor = move(sharded._local_tensor)


def fsdp_uploading() -> contextlib.AbstractContextManager[object]:
    """Have FSDP2 copy each shard before it gathers it, as it does to bring one from RAM to a GPU."""
    from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam

    stock = vars(FSDPParam)["all_gather_inputs"].fget

    def uploaded(param: Any) -> Any:
        with mock.patch.object(param, "_sharded_param_data", param._sharded_param_data.clone()):
            return stock(param)

    return mock.patch.object(FSDPParam, "all_gather_inputs", property(uploaded))


@contextlib.contextmanager
def fake_group(rank: int, ranks: int) -> Iterator[None]:
    """Set up a default process group in which this process is one rank, and collectives move nothing."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=rank, world_size=ranks, store=FakeStore())
    try:
        yield
    finally:
        dist.destroy_process_group()
