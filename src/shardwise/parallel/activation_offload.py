"""Moves the inputs of checkpointed blocks to pinned RAM until their backward pass.

torch's `save_on_cpu` copies on the stream that computes. Here an input leaves while its own block runs, and comes back
while the block after it runs backward, on a stream of their own.
"""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardwise.modeling.structure import ModelStructure
from shardwise.spec.layout import Layout


def _pinned_like(x: Tensor) -> Tensor:
    return torch.empty(x.shape, dtype=x.dtype, device="cpu", pin_memory=True)


def offload_activations(
    structure: ModelStructure, layout: Layout, host_like: Callable[[Tensor], Tensor] = _pinned_like
) -> None:
    """Call it after activation checkpointing. `host_like` makes an empty tensor in RAM."""
    offload, blocks = _Offload(host_like), structure.blocks
    for index, block in enumerate(blocks[: layout.recomputed_blocks(len(blocks))]):
        block.forward = torch.compiler.disable(
            partial(offload.run, index, block, vars(block).get("forward")), recursive=False
        )


class _Copier:
    """A copier moves tensors beside the arithmetic. Memory is taken and freed on the main stream alone."""

    def __init__(self) -> None:
        self._stream: Any = None

    def start(self, target: Tensor, source: Tensor) -> Any:
        """Copy once the work that is queued is done. Return the event of its end, or None if it has ended."""
        if not (target.is_cuda or source.is_cuda):
            target.copy_(source)
            return None
        self._stream = self._stream or torch.cuda.Stream()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            target.copy_(source, non_blocking=True)
        return self._stream.record_event()


class _Parked:
    """This is one block's input, in RAM."""

    def __init__(
        self, host: Tensor, device: torch.device, copier: _Copier, before: "weakref.ref[_Parked] | None"
    ) -> None:
        self._host, self._device, self._copier, self._before = host, device, copier, before
        self._fetched: Tensor | None = None
        self._copied: Any = None

    def send(self, x: Tensor) -> None:
        self._copied = self._copier.start(self._host, x.detach())

    def wait(self) -> None:
        if self._copied is not None:
            self._copied.wait()

    def take(self) -> Tensor:
        """Return the input on its device, and send for that of the block before."""
        self._fetch()
        self.wait()
        x, self._fetched = self._fetched, None
        if before := self._before and self._before():
            before._fetch()
        assert x is not None
        return x

    def _fetch(self) -> None:
        if self._fetched is None:
            self._fetched = torch.empty(self._host.shape, dtype=self._host.dtype, device=self._device)
            self._copied = self._copier.start(self._fetched, self._host)


class _Offload:
    def __init__(self, host_like: Callable[[Tensor], Tensor]) -> None:
        self._host_like, self._copier = host_like, _Copier()
        self._latest: dict[int, weakref.ref[_Parked]] = {}  # by the block that ran last, if it was offloaded

    def run(self, index: int, block: Any, patched: Callable[..., Any] | None, *args: Any, **kwargs: Any) -> Any:
        forward = patched or partial(type(block).forward, block)  # FSDP2 gives the block a new class
        if not (args and torch.is_grad_enabled()):
            return forward(*args, **kwargs)
        before, self._latest = self._latest.get(index - 1), {}
        hidden, sent = weakref.ref(args[0]), []  # autograd keeps the hooks for as long as what they saved

        def pack(tensor: Tensor) -> Tensor | _Parked:
            if tensor is not hidden():
                return tensor.detach()
            parked = _Parked(self._host_like(tensor), tensor.device, self._copier, before)
            parked.send(tensor)
            sent.append(parked)
            return parked

        try:
            with torch.autograd.graph.saved_tensors_hooks(pack, _unpack):
                return forward(*args, **kwargs)
        finally:
            while sent:
                self._latest = {index: weakref.ref(sent[-1])}
                sent.pop().wait()  # before the input's memory can be used again


def _unpack(saved: Tensor | _Parked) -> Tensor:
    return saved.take() if isinstance(saved, _Parked) else saved
