"""A stand-in for a GPU: a `privateuse1` device whose tensors wrap CPU memory, and keep CUDA's rules.

They refuse to mix with CPU tensors, and each wait of the host for a value is counted. Registering the device lasts for
the process, so use it only in launched ranks.
"""

import collections
import functools
import traceback
import types
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

NAME = "standin"
aten = torch.ops.aten
host_reads = collections.Counter()  # by the package and file that asked
card = types.SimpleNamespace(multi_processor_count=1, max_threads_per_multi_processor=2048)

_COPIES = (aten.copy_.default, aten._to_copy.default)
_INDEXING = (aten.index.Tensor, aten.index_put_.default, aten.index_put.default, aten._index_put_impl_.default)
_READS = (aten._local_scalar_dense.default, aten.equal.default, aten.nonzero.default, aten.masked_select.default)
_FACTORIES = (aten.empty.memory_format, aten.empty_strided.default, aten.arange.start_step, aten.arange.start)
_TORCH = str(Path(torch.__file__).parent)


class StandInTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, device=torch.device(NAME, 0), **layout)
        tensor.in_ram = values
        return tensor

    def __repr__(self):
        return f"StandInTensor({self.in_ram})"

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return _compute(op, *args, **(kwargs or {}))


def _compute(op, *args, **kwargs):
    _refuse_mixing(op, args, kwargs)
    target = kwargs.get("device") or (args[0].device if op is aten.copy_.default else torch.device(NAME))
    is_masked = op in _INDEXING and any(getattr(index, "dtype", None) == torch.bool for index in args[1])
    if op in _READS or is_masked or (op in _COPIES and target.type == "cpu"):
        _count_read()
    if torch.Tag.nondeterministic_seeded in op.tags:  # as on CUDA, the same seed gives other numbers on another card
        torch.rand(card.multi_processor_count - 1)
    plain_args, plain_kwargs = tree_map_only(StandInTensor, lambda tensor: tensor.in_ram, (args, kwargs))
    if kwargs.get("device"):
        plain_kwargs["device"] = torch.device("cpu")
    if op is aten.histc.default:  # only CUDA's takes integers
        return StandInTensor(op(plain_args[0].float(), *plain_args[1:], **plain_kwargs).to(args[0].dtype))
    result = op(*plain_args, **plain_kwargs)
    given = {id(tensor.in_ram): tensor for tensor in tree_leaves((args, kwargs)) if isinstance(tensor, StandInTensor)}
    if target.type == "cpu":
        return result
    written = given if op._schema.is_mutable else {}
    if torch.Tag.inplace_view in op.tags:  # the wrapper's own sizes must follow
        with torch._C._DisableTorchDispatch():
            args[0].data = StandInTensor(result)
    return tree_map_only(torch.Tensor, lambda t: written[id(t)] if id(t) in written else StandInTensor(t), result)


def _refuse_mixing(op, args, kwargs):
    """CUDA takes a CPU tensor only as a scalar, as a side of a copy, or as an index into one of its own."""
    checked = [args[0], *args[2:]] if op in _INDEXING else () if op in _COPIES else tree_leaves((args, kwargs))
    if any(isinstance(each, torch.Tensor) and each.device.type == "cpu" and each.ndim for each in checked):
        raise RuntimeError(f"{op}: expected all tensors to be on the same device, but found {NAME} and cpu")


def _count_read():
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(None))
    asker = Path(next(file for file in files if file != __file__ and not file.startswith(_TORCH)))
    package = next((name for name in ("transformers", "peft", "shardwise") if name in asker.parts[-4:]), "tests")
    host_reads[package, asker.name] += 1


class _Module(_DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def get_device_properties(self, device):
        return card


@functools.cache
def _register():
    _setup_privateuseone_for_python_backend(NAME, _Module())
    library = torch.library.Library("aten", "IMPL")
    for op in (*_FACTORIES, aten.arange.default):
        library.impl(op, functools.partial(_compute, op), "PrivateUse1")
    library.impl("_copy_from", lambda source, to, _=False: _compute(aten.copy_.default, to, source), "PrivateUse1")
    return library


def stand_in_device():
    _register()
    return torch.device(NAME, 0)
