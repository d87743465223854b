"""Estimates the scratch memory that a kernel takes and frees before it returns, which no trace can see.

Each rule follows the kernel's source in ATen. The CPU's hold for one thread without oneDNN.
"""

import functools
import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from shardwise.cost.replay.layers.sdpa import cpu_attention_tile
from shardwise.spec.hardware import DeviceKind
from shardwise.tracing.dispatch.torch_private import Op, name_of, schema_of, tree_leaves

_HALF = (torch.float16, torch.bfloat16)
_FP32_BYTES = 4
_FLASH_QUERY_MULTIPLE = 128  # CUDA's flash backward rounds its accumulators up to these
_FLASH_HEAD_MULTIPLE = 32
_NOT_PROMOTED = {"where", "masked_fill", "clone"}


class Call(NamedTuple):
    op: Op
    args: Sequence[Any]
    kwargs: dict[str, Any]
    result: Any

    def named(self, name: str) -> Any:
        """Return an argument by its name in the operator's schema, or None if the operator has none such."""
        for index, argument in enumerate(schema_of(self.op).arguments):
            if argument.name == name:
                return self.args[index] if index < len(self.args) else self.kwargs.get(name, argument.default_value)
        return None


def scratch_bytes(call: Call, kind: DeviceKind) -> int:
    name = name_of(call.op)
    name = name.removesuffix("_") if not name.endswith("__") else name
    if rule := (_CPU_RULES if kind == "cpu" else _GPU_RULES).get(name):
        return rule(call)
    return _promoted(call) if kind == "cpu" and torch.Tag.pointwise in call.op.tags and name not in _NOT_PROMOTED else 0


def collective_scratch_bytes(op: Op, args: Sequence[Any]) -> int:
    """Return the scratch bytes of a gloo collective.

    gloo gathers into a buffer of its own, and reduce-scatters by all-reducing a copy of the input.
    """
    name = name_of(op)
    side = 0 if "allgather" in name else 1 if "reduce_scatter" in name else None
    return 0 if side is None else sum(tensor.nbytes for tensor in tree_leaves(args[side]))


def _promoted(call: Call) -> int:
    """Return the bytes of type promotion: a CPU elementwise kernel copies each tensor not of the common type."""
    inputs = [arg for arg in call.args if isinstance(arg, torch.Tensor) and arg.dim()]
    if not inputs or not isinstance(call.result, torch.Tensor):
        return 0
    common = functools.reduce(torch.promote_types, [tensor.dtype for tensor in inputs], call.result.dtype)
    cast = inputs if call.result.dtype == torch.bool else (*inputs, call.result)  # a comparison writes its own result
    return sum(tensor.numel() for tensor in cast if tensor.dtype != common) * common.itemsize


def _made_contiguous(*places: int) -> Callable[[Call], int]:
    return lambda call: sum(call.args[place].nbytes for place in places if not call.args[place].is_contiguous())


def _safe_softmax(call: Call) -> int:
    """Return the bytes of the masks with which safe softmax looks for wholly masked rows."""
    count: int = call.result.numel()
    return count + count // int(call.result.shape[call.args[1]])


def _sum(call: Call) -> int:
    source, dims = call.args[0], call.named("dim") or ()
    if source.dtype != call.result.dtype:
        return int(source.numel() * call.result.element_size())
    reduced = {dim % source.dim() for dim in dims} if source.dim() else set()
    outermost = sorted((dim for dim in range(source.dim()) if source.shape[dim] > 1), key=source.stride, reverse=True)
    order = [dim for dim in outermost if dim in reduced]
    apart = any(source.stride(outer) != source.stride(inner) * source.shape[inner] for outer, inner in pairwise(order))
    return _in_fp32(call) if apart else 0  # several passes would each round to 16 bits


def _in_fp32(call: Call) -> int:
    """Return the bytes of the fp32 copies to which a kernel widens a 16-bit input and its result."""
    return (call.args[0].numel() + call.result.numel()) * _FP32_BYTES if call.args[0].dtype in _HALF else 0


def _scatter(call: Call) -> int:
    return call.result.numel() * _FP32_BYTES if call.result.dtype in _HALF else 0


def _cpu_tile(call: Call) -> tuple[int, int, int]:
    """Return the queries and scores in one tile of the CPU's fused attention, and the bytes kept of each score."""
    query, key = call.named("query"), call.named("key")
    queries, keys = cpu_attention_tile(query.shape[2], key.shape[2])
    score_bytes = _FP32_BYTES + (query.element_size() if query.dtype in _HALF else 0)
    return queries, queries * keys, score_bytes


def _cpu_attention(call: Call) -> int:
    queries, scores, score_bytes = _cpu_tile(call)
    return scores * score_bytes + queries * (2 + int(call.named("query").shape[3])) * _FP32_BYTES


def _cpu_attention_backward(call: Call) -> int:
    queries, scores, score_bytes = _cpu_tile(call)
    gradient = call.args[0]
    copy = 0 if gradient.transpose(1, 2).is_contiguous() else gradient.nbytes
    return 2 * scores * score_bytes + queries * _FP32_BYTES + int(copy)


def _flash_backward(call: Call) -> int:
    """Return the scratch bytes of flash attention's backward pass.

    It holds an fp32 accumulator for the queries' gradient and, under grouped-query attention, key and value gradients
    for each query head.
    """
    query, key = call.named("query"), call.named("key")
    batch, heads, queries, head = query.shape
    rows = batch * heads * math.ceil(queries / _FLASH_QUERY_MULTIPLE) * _FLASH_QUERY_MULTIPLE
    accumulators = rows * (math.ceil(head / _FLASH_HEAD_MULTIPLE) * _FLASH_HEAD_MULTIPLE + 1) * _FP32_BYTES
    return int(accumulators + (2 * key.nbytes * heads // key.shape[1] if key.shape[1] != heads else 0))


def _efficient_backward(call: Call) -> int:
    """Return the bytes of memory-efficient attention's fp32 accumulator for the queries' gradient."""
    return int(call.named("query").numel()) * _FP32_BYTES


def _convolution(call: Call) -> int:
    """Return the scratch bytes of a CPU convolution.

    Groups are computed one by one and then joined. Without groups, the input is unfolded into columns (im2col).
    """
    backward = name_of(call.op).endswith("backward")
    source, weight = call.named("input"), call.named("weight")
    copy = 0 if source.is_contiguous() else source.nbytes
    if call.named("groups") > 1:
        return int(copy + (source.nbytes + weight.nbytes if backward else call.result.nbytes))
    output = call.args[0] if backward else call.result
    unfolded = output.numel() // output.shape[1] * math.prod(weight.shape[1:]) * source.element_size()
    return int(copy + (unfolded if math.prod(weight.shape[2:]) > 1 else 0))


_COMMON_RULES: dict[str, Callable[[Call], int]] = {
    "_safe_softmax": _safe_softmax,
    "_softmax": _made_contiguous(0),
    "_log_softmax": _made_contiguous(0),
    "_softmax_backward_data": _made_contiguous(0, 1),
    "_log_softmax_backward_data": _made_contiguous(0, 1),
    "native_layer_norm": _made_contiguous(0),
    "native_layer_norm_backward": _made_contiguous(0, 1),
    "embedding_dense_backward": _made_contiguous(0),
}
_CPU_RULES = _COMMON_RULES | {
    "_scaled_dot_product_flash_attention_for_cpu": _cpu_attention,
    "_scaled_dot_product_flash_attention_for_cpu_backward": _cpu_attention_backward,
    "convolution": _convolution,
    "convolution_backward": _convolution,
    "mean": _in_fp32,
    "scatter": _scatter,
    "scatter_add": _scatter,
    "sort": lambda call: int(call.result[1].shape[call.named("dim")] * 8) if call.args[0].dim() else 0,
    "sum": _sum,
}
_GPU_RULES = _COMMON_RULES | {
    "_scaled_dot_product_flash_attention_backward": _flash_backward,
    "_scaled_dot_product_efficient_attention_backward": _efficient_backward,
}
