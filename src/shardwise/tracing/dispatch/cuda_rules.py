"""Makes CPU tensors take CUDA's paths through autocast, dropout and attention.

A CPU-only torch cannot run backward on fake CUDA tensors, so the trace stays on the CPU and swaps the kernels that
choose differently. The rules follow torch's source, and have not been checked on a GPU.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F

from shardwise.spec.architecture import Target
from shardwise.spec.kernel_choice import MAX_FLASH_HEAD, sdpa_kernel
from shardwise.spec.workload import DType
from shardwise.tracing.dispatch import torch_private

aten = torch.ops.aten
Implementation = Callable[..., Any]

_DTYPES: dict[torch.dtype, DType] = {torch.float32: "float32", torch.float16: "float16", torch.bfloat16: "bfloat16"}
_FLASH_HEAD_MULTIPLE = 8
_ALIGNMENT_BYTES = 16  # of the memory-efficient kernel's head size
_MASK_ROW_MULTIPLE = 8  # and of its mask's rows, in elements

# CUDA's autocast lists, from ATen/autocast_mode.h. Those that the CPU treats alike keep the CPU's kernel.
IN_FP32 = frozenset(
    """acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow.Tensor_Scalar
    pow.Tensor_Tensor pow.Scalar softplus layer_norm native_layer_norm rms_norm group_norm frobenius_norm.dim
    nuclear_norm nuclear_norm.dim cosine_similarity nll_loss dist pdist renorm logsumexp upsample_nearest1d
    upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d upsample_trilinear3d
    upsample_bicubic2d""".split()  # noqa: SIM905
)
TO_FP32 = frozenset(
    """prod prod.dim_int softmax.int log_softmax.int cumprod cumsum linalg_vector_norm sum
    sum.dim_IntList""".split()  # noqa: SIM905
)
IN_HALF = frozenset({"addmv", "addr", "einsum", "mv", "chain_matmul", "linalg_multi_dot", "lstm_cell", "gru_cell"})
IN_WIDEST = frozenset({"addcdiv", "addcmul", "atan2", "bilinear", "cross", "dot", "vdot", "index_put", "scatter_add"})


@contextlib.contextmanager
def cuda_rules(target: Target = "gpu") -> Iterator[None]:
    """Apply CUDA's choice of kernels to CPU tensors. Use it only in a trace: its attention has no CPU code."""
    cpu_only = torch_private.operators_with("AutocastCPU") - torch_private.operators_with("AutocastCUDA")
    autocast: dict[str, Implementation] = dict.fromkeys(cpu_only, torch.library.fallthrough_kernel)
    for names, policy in ((IN_FP32, _in_fp32), (TO_FP32, _to_fp32), (IN_HALF, _in_half), (IN_WIDEST, _in_widest)):
        autocast |= {name: functools.partial(policy, _operator(name)) for name in names}
    kernels = {(name, "AutocastCPU"): kernel for name, kernel in autocast.items()}
    kernels["dropout", "AutogradCPU"] = _dropout
    kernels["softmax.int", "AutogradCPU"] = functools.partial(_softmax, aten._softmax)
    kernels["log_softmax.int", "AutogradCPU"] = functools.partial(_softmax, aten._log_softmax)
    kernels["scaled_dot_product_attention", "AutogradCPU"] = functools.partial(_attention, target)
    with torch_private.kernels_replaced(kernels):
        yield


def _operator(name: str) -> Any:
    packet, _, overload = name.partition(".")
    return getattr(getattr(aten, packet), overload or "default")


def _eligible(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.dtype != torch.float64


def _cast_and_call(op: Implementation, dtype: torch.dtype, args: Any, kwargs: Any) -> Any:
    with torch_private.without_autocast():
        args, kwargs = torch_private.tree_map_only(_eligible, lambda tensor: tensor.to(dtype), (args, kwargs))
        return op(*args, **kwargs)


def _in_fp32(op: Implementation, *args: Any, **kwargs: Any) -> Any:
    return _cast_and_call(op, torch.float32, args, kwargs)


def _in_half(op: Implementation, *args: Any, **kwargs: Any) -> Any:
    return _cast_and_call(op, torch.get_autocast_dtype("cpu"), args, kwargs)


def _in_widest(op: Implementation, *args: Any, **kwargs: Any) -> Any:
    wide = any(_eligible(leaf) and leaf.dtype == torch.float32 for leaf in torch_private.tree_leaves(args))
    return (_in_fp32 if wide else _in_half)(op, *args, **kwargs)


def _to_fp32(op: Implementation, *args: Any, **kwargs: Any) -> Any:
    """Call an operator that takes its input as it is, and gives fp32 unless told another type."""
    told = any(isinstance(value, torch.dtype) for value in (*args, *kwargs.values()))
    with torch_private.without_autocast():
        return op(*args, **kwargs) if told or not _eligible(args[0]) else op(*args, **kwargs | {"dtype": torch.float32})


def _dropout(source: torch.Tensor, rate: float, train: bool) -> torch.Tensor:
    """Apply dropout as CUDA does: it keeps a one-byte mask, where the CPU keeps noise of the input's type."""
    if not train or rate == 0 or source.numel() == 0:
        return source
    return source * 0 if rate == 1 else torch.native_dropout(source, rate, True)[0]


def _softmax(kernel: Implementation, source: torch.Tensor, dim: int, dtype: torch.dtype | None = None) -> Any:
    """Apply softmax as CUDA does: it goes from fp16 (not bf16) to fp32 without a copy of the input."""
    widen = source.dtype == torch.float16 and dtype == torch.float32
    return kernel(source if widen or dtype is None else source.to(dtype), dim, widen)


def _attention(
    target: Target,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None = None,
    rate: float = 0.0,
    causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """Run the first of flash, memory-efficient and math attention that accepts the inputs on this GPU."""
    best = sdpa_kernel(target, _DTYPES[query.dtype]) if query.dtype in _DTYPES else "math"
    fusable = best != "math" and query.dim() == 4 and all(tensor.stride(-1) == 1 for tensor in (query, key, value))
    head, value_head = query.shape[-1], value.shape[-1]
    square = not causal or query.shape[-2] == key.shape[-2]
    if fusable and mask is None and best == "flash" and head == value_head <= MAX_FLASH_HEAD and square:
        if extra := -head % _FLASH_HEAD_MULTIPLE:
            query, key, value = (F.pad(tensor, (0, extra)) for tensor in (query, key, value))
        output = aten._scaled_dot_product_flash_attention(query, key, value, rate, causal, scale=scale)[0]
        return output[..., :head] if extra else output
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, torch.scalar_tensor(-torch.inf, dtype=query.dtype))
    aligned = all(size * query.element_size() % _ALIGNMENT_BYTES == 0 for size in (head, value_head))
    if not (fusable and aligned and query.shape[1] == key.shape[1]):
        options = {"scale": scale, "enable_gqa": enable_gqa}
        return aten._scaled_dot_product_attention_math(query, key, value, mask, rate, causal, **options)[0]
    if mask is not None:
        if any(stride % _MASK_ROW_MULTIPLE for stride in mask.stride()[:-1]) or mask.stride(-1) != 1:
            keys = mask.shape[-1]
            mask = F.pad(mask, (0, _MASK_ROW_MULTIPLE - keys % _MASK_ROW_MULTIPLE))[..., :keys]
        mask = mask.expand(*query.shape[:3], key.shape[2])
    saves = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (query, key, value))
    return aten._scaled_dot_product_efficient_attention(query, key, value, mask, saves, rate, causal, scale=scale)[0]
