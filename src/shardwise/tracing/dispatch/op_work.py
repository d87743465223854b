"""Counts the arithmetic and memory traffic of one operator call."""

import math
from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

from shardwise.cost.segments import Kernel
from shardwise.tracing.dispatch.scratch import Call
from shardwise.tracing.dispatch.torch_private import name_of, tree_leaves

UNFILLED = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
_PRODUCTS = {"mm": 0, "bmm": 0, "addmm": 1, "addmm_": 1, "baddbmm": 1, "baddbmm_": 1}  # where the left matrix is
_FUSED_BACKWARD = 2.5  # a fused kernel computes the scores again: five products to the forward's two


def count_work(call: Call) -> tuple[Kernel, int]:
    """Return the kernel as it runs, and its model FLOPs, which count attention in full, as its eager form would."""
    name = name_of(call.op)
    tensors = [leaf for leaf in tree_leaves((call.args, call.kwargs, call.result)) if isinstance(leaf, torch.Tensor)]
    if name in UNFILLED or not tensors:
        return Kernel("memory", 0, launches=0), 0
    moved = sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in tensors)
    if name in ("embedding", "index", "index_select", "gather"):  # they read only what they return
        moved = 2 * call.result.nbytes
    itemsize = tensors[0].element_size()
    if name.startswith("_scaled_dot_product"):
        return _attention(call, moved)
    if dims := _product_dims(name, call):
        flops = 2 * math.prod(dims)
        if name == "_grouped_mm" and call.args[1].dim() == 3:  # an expert that gets no token is not read
            experts = call.args[1]
            moved -= experts.nbytes // len(experts) * max(len(experts) - dims[1], 0)
        return Kernel("matmul", moved, flops, dims, itemsize), flops
    flops = _other_flops(name, call)
    return Kernel("memory", moved, flops, itemsize=itemsize), flops


def _product_dims(name: str, call: Call) -> tuple[int, ...]:
    if name in _PRODUCTS:
        left, right = call.args[_PRODUCTS[name] :][:2]
        return math.prod(left.shape[:-2]), left.shape[-2], right.shape[-1], left.shape[-1]
    if name != "_grouped_mm":
        return ()
    left, right = call.args[:2]
    products = len(left) if left.dim() == right.dim() == 3 else 1  # groups of one ragged side add up to one product
    return products, left.shape[-2], right.shape[-1], left.shape[-1]


def _attention(call: Call, moved: int) -> tuple[Kernel, int]:
    query, key, value = (call.named(name) for name in ("query", "key", "value"))
    dims = query.shape[0] * query.shape[1], query.shape[2], key.shape[2], query.shape[3]
    forward = 2 * math.prod(dims[:3]) * (query.shape[3] + value.shape[3])
    backward = name_of(call.op).endswith("backward")
    executed = forward * (_FUSED_BACKWARD if backward else 1) / (2 if call.named("is_causal") else 1)
    return Kernel("attention", moved, int(executed), dims, query.element_size()), forward * (2 if backward else 1)


def _other_flops(name: str, call: Call) -> int:
    if name == "convolution_backward":  # torch's counter ignores groups here, which inflates a depthwise filter
        gradient, source, weight = call.args[:3]
        positions = (source if call.named("transposed") else gradient).numel()
        return int(2 * positions * math.prod(weight.shape[1:]) * sum(call.named("output_mask")[:2]))
    formula: Any = flop_registry.get(call.op.overloadpacket)
    return int(formula(*call.args, **call.kwargs, out_val=call.result)) if formula else 0
