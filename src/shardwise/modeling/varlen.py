"""Runs causal attention over sequences that lie end to end, in kernels that keep no more than SDPA does."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from shardwise.modeling import torch_private

_HEAD_MULTIPLE = 8  # SDPA pads other heads for flash, and `varlen_attn` does not
_ARGUMENTS = inspect.signature(varlen_attn).parameters  # they grow with each release of torch
_GROUPED = {"enable_gqa": True} if "enable_gqa" in _ARGUMENTS else {}  # before, the kernel took them unasked


@dataclass(frozen=True)
class Boundaries:
    """Boundaries divide a row into sequences. The host knows them, so nothing waits for the device to tell."""

    lengths: tuple[int, ...]
    offsets: Tensor  # on the device, as int32: where each sequence starts, and where the last one ends

    @classmethod
    def of(cls, lengths: list[int], device: torch.device) -> "Boundaries":
        return cls(tuple(lengths), torch.tensor([0, *accumulate(lengths)], dtype=torch.int32).to(device))

    @property
    def longest(self) -> int:
        return max(self.lengths)

    @property
    def spans(self) -> list[slice]:
        return [slice(*ends) for ends in pairwise(accumulate(self.lengths, initial=0))]


def fused_attention(
    states: tuple[Tensor, ...], boundaries: Boundaries, scale: float | None, window: int | None
) -> Tensor | None:
    """Attend with query, key and value of [1, heads, tokens, width]. Return [1, tokens, heads, width].

    Return None where the device has no kernel for them. With a `window`, a token sees so many, itself included.
    """
    kind = states[0].device.type
    if torch.is_autocast_enabled(kind):  # as SDPA would: rotation leaves queries and keys in fp32
        states = tuple(tensor.to(torch.get_autocast_dtype(kind)) for tensor in states)
    if has_varlen(*states):
        query, key, value = (tensor.squeeze(0).transpose(0, 1) for tensor in states)
        sizes = boundaries.offsets, boundaries.offsets, boundaries.longest, boundaries.longest
        options: dict[str, Any] = {"scale": scale, "window_size": (window - 1 if window else -1, 0), **_GROUPED}
        return cast(Tensor, varlen_attn(query, key, value, *sizes, **options)).unsqueeze(0)
    if kind == "cpu" and window is None and torch_private.sdpa_takes_cpu_flash(*states):
        return cast(Tensor, _CpuVarlen.apply(*states, boundaries.spans, scale))  # type: ignore[no-untyped-call]
    return None


@contextmanager
def without_cudnn() -> Iterator[None]:
    """Keep cuDNN out of SDPA. It builds a plan for each new length, and ragged batches seldom repeat one."""
    before = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(before)


def has_varlen(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Say whether torch's flash kernel for CUDA takes these tensors."""
    if not query.is_cuda or torch.version.hip or query.shape[-1] % _HEAD_MULTIPLE or "window_size" not in _ARGUMENTS:
        return False
    cuda = torch.backends.cuda
    return cuda.can_use_flash_attention(cuda.SDPAParams(query, key, value, None, 0.0, True, True))


class _CpuVarlen(torch.autograd.Function):
    """This function calls SDPA's kernel for each sequence. Through SDPA itself, the output would be kept twice."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, spans: list[slice], scale: float | None) -> Tensor:
        output, sums = _by_token(query), []
        for span in spans:
            output[:, :, span], own_sums = torch_private.cpu_flash(*_within(span, query, key, value), scale=scale)
            sums.append(own_sums)
        output = output.transpose(1, 2)
        ctx.save_for_backward(query, key, value, output, torch.cat(sums, dim=2))
        ctx.spans, ctx.scale = spans, scale
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        *states, output, sums = ctx.saved_tensors
        gradients = [_by_token(tensor) for tensor in states]
        for span in ctx.spans:
            given = _within(span, gradient.transpose(1, 2), *states, output.transpose(1, 2), sums)
            for whole, part in zip(gradients, torch_private.cpu_flash_backward(*given, scale=ctx.scale), strict=True):
                whole[:, :, span] = part
        return *gradients, None, None


def _within(span: slice, *tensors: Tensor) -> Any:
    return [tensor[:, :, span] for tensor in tensors]


def _by_token(like: Tensor) -> Tensor:
    """Allocate [1, heads, tokens, width] with each token's heads side by side, as the projections have them."""
    rows, heads, tokens, width = like.shape
    return like.new_empty(rows, tokens, heads, width).transpose(1, 2)
