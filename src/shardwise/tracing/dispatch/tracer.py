"""Runs torch code without its arithmetic, and records its memory and work."""

import contextlib
import math
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch

from shardwise.spec.architecture import Target
from shardwise.spec.hardware import DeviceKind
from shardwise.tracing.dispatch import torch_private
from shardwise.tracing.dispatch.allocations import FOREVER, Allocation, AllocationLog, HighWater
from shardwise.tracing.dispatch.cuda_rules import cuda_rules
from shardwise.tracing.dispatch.hollow import Form, hollow_storage, is_hollow
from shardwise.tracing.dispatch.op_cost import KNOWN_INTEGERS, OpCost, OpOutput, signature, work_out
from shardwise.tracing.dispatch.op_work import UNFILLED
from shardwise.tracing.dispatch.scratch import collective_scratch_bytes
from shardwise.tracing.dispatch.torch_private import Op

aten = torch.ops.aten
Args = Sequence[Any]
Kwargs = dict[str, Any]

_MAX_OP_COSTS = 100_000
_OP_COSTS: dict[Hashable, OpCost] = {}
_ONE_AT_A_TIME = threading.RLock()  # a trace patches torch for the whole process

_PLAIN_DISPATCH = torch.Tensor.__torch_dispatch__
_FILLED_LIKE = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}
_CHOICES = {"topk", "argmax", "argmin", "max", "min", "sort", "multinomial"}
# Backward does these in place, except under a dispatch mode such as this one.
_REALLY_IN_PLACE = {"add", "scatter", "scatter_add", "index_put", "index_add", "masked_scatter", "masked_fill"}


class Tracer(torch_private.Interceptor):
    """A tracer is a dispatch mode that records every operator's allocations and work.

    While it is active, large or floating results are hollow, and small whole numbers are computed.
    """

    def __init__(self, kind: DeviceKind) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.kind = kind
        self.allocations = AllocationLog()
        self.operators = 0
        self.calls: Counter[tuple[str, OpCost, bool]] = Counter()  # by phase, and by whether it is recomputation
        self._handlers: dict[Op, Callable[[Op, Args, Kwargs], Any]] = {}
        self._doubtful: tuple[Allocation, OpCost, HighWater] | None = None

    def mark(self, phase: str) -> None:
        """Begin a phase, which lasts until the next mark."""
        self._settle()
        self.allocations.begin(phase)

    def restart(self) -> None:
        """Forget the peaks and the work so far, as after a warm-up."""
        self._settle()
        self.allocations.highs.clear()
        self.calls.clear()
        self.mark("")

    def adopt(self, tensor: torch.Tensor) -> torch.Tensor:
        """Count a real tensor that was made without an operator."""
        if tensor.device.type == "cpu" and self.allocations.entry_of(storage := tensor.untyped_storage()) is None:
            self.allocations.follow(storage, storage.nbytes())
            self.allocations.reach("constant", self.allocations.now())
        return tensor

    def __torch_dispatch__(self, func: Op, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        if types and any(cls.__torch_dispatch__ is not _PLAIN_DISPATCH for cls in types):
            # A DTensor turns the call into local ones, which come back here.
            return func(*args, **kwargs or {}) if torch_private.is_faking() else NotImplemented
        self.operators += 1
        if self._doubtful:
            self._settle()
        handler = self._handlers.get(func) or self._handlers.setdefault(func, self._choose_handler(func))
        return handler(func, args, kwargs or {})

    def _choose_handler(self, op: Op) -> Callable[[Op, Args, Kwargs], Any]:
        name = torch_private.name_of(op)
        if kernel := torch_private.composite_kernel(op):
            return lambda op, args, kwargs: self._reenter(kernel, args, kwargs)
        special: dict[str, Callable[[Op, Args, Kwargs], Any]] = {
            "lift_fresh": lambda op, args, kwargs: self.adopt(args[0]),
            "_local_scalar_dense": self._read,
            "equal": self._read,
            "resize_": self._resize,
            "index": self._index,
        }
        if op.namespace == "aten" and name in special:
            return special[name]
        if op.namespace == "c10d":
            return self._collective
        if op.is_view or torch.Tag.inplace_view in op.tags or name == "_unsafe_view":
            return _natively
        if op.namespace in ("prim", "profiler"):
            return _natively
        if name.startswith("_foreach_") and torch_private.schema_of(op).returns:
            return self._each
        return self._dynamic if torch.Tag.dynamic_output_shape in op.tags else self._compute

    def _reenter(self, kernel: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        with self:
            return kernel(*args, **kwargs)

    def _compute(self, op: Op, args: Args, kwargs: Kwargs) -> Any:
        tensors: list[torch.Tensor] = []
        key = op, signature(args[:3] if op is _SELECT_BACKWARD else args, tensors)
        target = kwargs.get("device")
        on_meta = target.type == "meta" if target else bool(tensors) and tensors[0].is_meta
        if on_meta or (not tensors and torch_private.is_faking()):
            return op(*args, **kwargs)
        whole_key = key, tuple(kwargs), signature(tuple(kwargs.values()), tensors), self.kind, torch.get_default_dtype()
        if (op_cost := _OP_COSTS.get(whole_key)) is None:
            op_cost = _OP_COSTS[whole_key] = work_out(op, args, kwargs, self.kind)
        backward = torch_private.in_backward()
        self.allocations.recomputing = backward and torch.is_grad_enabled()
        self.calls[self.allocations.phase, op_cost, self.allocations.recomputing] += 1

        name, made_before = torch_private.name_of(op), len(self.allocations.entries)
        if op_cost.small and (name in _FILLED_LIKE or not any(map(is_hollow, tensors))) and name not in UNFILLED:
            result = self._really(op, args, kwargs, tensors)
        else:
            made = [
                self._make(name, output, tensors) if isinstance(output, OpOutput) else output
                for output in op_cost.outputs
            ]
            result = made[0] if op_cost.structure is None else torch_private.tree_unflatten(made, op_cost.structure)

        if backward and name in _REALLY_IN_PLACE and (first := self._overwritable(name, args, result)):
            self._doubtful = first, op_cost, self.allocations.now()
        elif op_cost.scratch_bytes:
            self._reach(op_cost, op_cost.scratch_bytes)
        elif len(self.allocations.entries) > made_before:
            self.allocations.reach(op_cost, self.allocations.now())
        return result

    def _reach(self, site: Hashable, scratch_bytes: int = 0) -> None:
        scratch = self.allocations.allocate(scratch_bytes)
        scratch.part = "temporaries"
        self.allocations.reach(site, self.allocations.now())
        self.allocations.free(scratch)

    def _really(self, op: Op, args: Args, kwargs: Kwargs, tensors: list[torch.Tensor]) -> Any:
        result = op(*args, **kwargs)
        given = {torch_private.storage_id(tensor.untyped_storage()) for tensor in tensors}
        for leaf in torch_private.tree_leaves(result):
            if (
                isinstance(leaf, torch.Tensor)
                and torch_private.storage_id(storage := leaf.untyped_storage()) not in given
            ):
                self.allocations.follow(storage, storage.nbytes(), width=leaf.shape[-1] if leaf.dim() else 0)
        return result

    def _make(self, name: str, output: OpOutput, tensors: list[torch.Tensor]) -> torch.Tensor:
        form = output.form
        if output.source is not None:
            source = tensors[output.source]
            if not output.same:
                return form._replace(offset=form.offset + int(source.storage_offset())).over(source.untyped_storage())
            return source if source.shape == form.shape else self._refit(source, form)
        invented = _invented(name, form, tensors)
        tensor = form.over(hollow_storage(form.storage_bytes)) if invented is None else invented
        width = form.shape[-1] if form.shape else 0
        self.allocations.follow(tensor.untyped_storage(), form.storage_bytes, width=width)
        return tensor

    def _refit(self, tensor: torch.Tensor, form: Form) -> torch.Tensor:
        """Give an `out=` or resized tensor its new form."""
        if (storage := tensor.untyped_storage()).nbytes() < form.storage_bytes:
            storage = hollow_storage(form.storage_bytes)
            self.allocations.follow(storage, form.storage_bytes)
        return tensor.set_(storage, form.offset, form.shape, form.stride)

    def _resize(self, op: Op, args: Args, kwargs: Kwargs) -> torch.Tensor:
        tensor: torch.Tensor = args[0]
        if tensor.is_meta:
            return tensor.resize_(args[1])
        self._refit(tensor, Form.of(torch.empty(args[1], dtype=tensor.dtype, device="meta")))
        self._reach(op)
        return tensor

    def _read(self, op: Op, args: Args, kwargs: Kwargs) -> Any:
        if not any(map(is_hollow, args)):
            return op(*args)
        return op is aten.equal.default or torch.ones((), dtype=args[0].dtype).item()

    def _index(self, op: Op, args: Args, kwargs: Kwargs) -> Any:
        """Index a tensor, turning a known mask into the positions that it stands for, as the real kernel does."""
        indices: list[torch.Tensor | None] = []
        for index in args[1]:
            mask = index is not None and index.dtype == torch.bool and not is_hollow(index)
            indices += self._dynamic(aten.nonzero.default, (index,), {}).unbind(1) if mask else [index]
        return self._compute(op, (args[0], indices), kwargs)

    def _dynamic(self, op: Op, args: Args, kwargs: Kwargs) -> Any:
        tensors = [leaf for leaf in torch_private.tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if any(map(is_hollow, tensors)):
            return self._compute(op, args, kwargs)
        result = self._really(op, args, kwargs, tensors)
        self._reach(op)
        return result

    def _each(self, op: Op, args: Args, kwargs: Kwargs) -> list[torch.Tensor]:
        """Run a foreach operator one tensor at a time, so that equal layers share their cached costs."""
        calls = ([arg[i : i + 1] if isinstance(arg, list) else arg for arg in args] for i in range(len(args[0])))
        return [self._compute(op, call, kwargs)[0] for call in calls]

    def _collective(self, op: Op, args: Args, kwargs: Kwargs) -> Any:
        if self.kind == "cpu":
            self._reach(op, collective_scratch_bytes(op, args))
        # The fake group copies inputs to outputs, which would write to hollow tensors.
        emptied = torch_private.tree_map_only(torch.Tensor, lambda tensor: tensor.new_empty(0), (args, kwargs))
        if torch_private.name_of(op) == "alltoall_base_":  # its split sizes must add up to what is left
            return op(*emptied[0][:3], [], [], *emptied[0][5:], **emptied[1])
        return op(*emptied[0], **emptied[1])

    def _overwritable(self, name: str, args: Args, result: torch.Tensor) -> Allocation | None:
        first = args[0]
        if torch.is_grad_enabled() or not isinstance(first, torch.Tensor) or torch_private.is_view(first):
            return None
        if first.shape != result.shape or first.dtype != result.dtype:
            return None
        if name == "add" and not isinstance(args[1], torch.Tensor):
            return None
        return self.allocations.entry_of(first.untyped_storage())

    def _settle(self) -> None:
        """Record the peak of a pending backward call, unless a real run would have done that call in place.

        It would have if the call's first input died straight after it.
        """
        if self._doubtful:
            first, op_cost, high = self._doubtful
            self._doubtful = None
            if first.died == FOREVER:
                self.allocations.reach(op_cost, high)

    def _resize_storage(self, real: Callable[..., Any], storage: torch.UntypedStorage, size_bytes: int) -> Any:
        """Record a storage's resize, by which FSDP2 frees and refills a gathered parameter without an operator."""
        if self.allocations.entry_of(storage) is None:
            return real(storage, size_bytes)
        self.allocations.follow(storage, size_bytes).part = "temporaries"
        self._reach("resize")
        return storage

    def _random_state(self, real: Callable[[], torch.Tensor]) -> torch.Tensor:
        """Count the generator's state, which activation checkpointing keeps for each block."""
        return self.adopt(real()) if self.allocations.phase else real()

    def _storage_size(self, storage: torch.UntypedStorage) -> int:
        entry = self.allocations.entry_of(storage)
        return entry.size_bytes if entry else storage.nbytes()


_SELECT_BACKWARD = aten.select_backward.default  # its last argument, the index, differs at each step of a scan


def _natively(op: Op, args: Args, kwargs: Kwargs) -> Any:
    return op(*args, **kwargs)


def _invented(name: str, form: Form, tensors: list[torch.Tensor]) -> torch.Tensor | None:
    """Invent values for the few unknown results that code goes on to branch or index on."""
    count = math.prod(form.shape)
    if name in _CHOICES and form.dtype == torch.int64 and 0 < count <= KNOWN_INTEGERS:
        # Every option is picked equally often, so experts are balanced. Special tokens lie at a vocabulary's ends.
        source = tensors[0]
        options = source.shape[-1] if source.dim() and source.shape[:-1] == form.shape[: source.dim() - 1] else 1
        return ((torch.arange(count) + options // 2) % options).view(form.shape)
    if count == 1 and name not in UNFILLED:  # a loss or a norm is finite; `all` holds and `any` does not
        return torch.full(form.shape, name == "all" or form.dtype.is_floating_point, dtype=form.dtype)
    return None


@contextlib.contextmanager
def tracing(target: Target) -> Iterator[Tracer]:
    """Trace the block's CPU code as it would run on `target`."""
    tracer = Tracer("cpu" if target == "cpu" else "gpu")
    storage, real_resize, real_state = torch.UntypedStorage, torch.UntypedStorage.resize_, torch.get_rng_state
    with contextlib.ExitStack() as stack:
        stack.enter_context(_ONE_AT_A_TIME)
        if len(_OP_COSTS) > _MAX_OP_COSTS:
            _OP_COSTS.clear()
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.enter_context(mock.patch.object(storage, "resize_", lambda *a: tracer._resize_storage(real_resize, *a)))
        stack.enter_context(mock.patch.object(storage, "size", lambda self: tracer._storage_size(self)))
        if target != "cpu":
            stack.enter_context(cuda_rules(target))
        else:
            stack.enter_context(mock.patch.object(torch, "get_rng_state", lambda: tracer._random_state(real_state)))
        stack.callback(tracer.allocations.close)
        stack.callback(tracer._settle)
        yield stack.enter_context(tracer)
