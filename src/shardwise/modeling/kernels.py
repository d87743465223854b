"""Steers a transformers model to the kernels that its stack runs on a GPU. Its modules and weights stay its own."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from shardwise.modeling import compat
from shardwise.modeling.blocks import EXPERT_MATRICES
from shardwise.spec.architecture import Target, architecture_of
from shardwise.spec.kernel_choice import (
    MAX_FLASH_HEAD,
    ExpertCall,
    copies_experts,
    expert_kernels,
    prefers_cudnn,
    sdpa_kernel,
)
from shardwise.spec.workload import Workload

_BEST_KERNEL = "shardwise_sdpa_kernel"  # the attribute that marks an attention module as ours to steer


def target_of(device: torch.device) -> Target:
    """Return what a real device is, as far as the choice of kernels goes."""
    if device.type != "cuda":
        return "cpu"
    if torch.version.hip:
        return "cdna"
    return architecture_of(*torch.cuda.get_device_capability(device)) or "volta"


def choose_kernels(model: nn.Module, workload: Workload, target: Target, *, emulated_batch: int = 0) -> None:
    """Give `model` its stack's choices for `target`.

    A trace gives its batch as `emulated_batch`. It runs on a CPU, so transformers' own choices are made for it too.
    """
    if target == "cpu":
        return
    facts = workload.facts.layers
    steers_experts = facts.expert_copies == "when-small" or emulated_batch
    for module in model.modules():
        if facts.keeps_sdpa_fused and hasattr(module, "num_key_value_groups"):
            _register_sdpa()
            setattr(module, _BEST_KERNEL, sdpa_kernel(target, workload.compute_dtype))
        if steers_experts and compat.has_grouped_experts(module):
            forward = functools.partial(_experts, module, workload, target, emulated_batch)
            # Under accelerate's hooks, ours goes inside them.
            setattr(module, "_old_forward" if hasattr(module, "_hf_hook") else "forward", forward)
    if workload.task == "generate" and not facts.cudnn_decoding and prefers_cudnn(target, workload.compute_dtype):
        switch = _CudnnSwitch()
        model.register_forward_pre_hook(switch.off)
        model.register_forward_hook(switch.restore, always_call=True)


class _CudnnSwitch:
    """This switch keeps cuDNN out of SDPA during a pass. It builds a plan for each new length, so for every token."""

    def __init__(self) -> None:
        self._before: list[bool] = []

    def off(self, *_: object) -> None:
        self._before.append(torch.backends.cuda.cudnn_sdp_enabled())
        torch.backends.cuda.enable_cudnn_sdp(False)

    def restore(self, *_: object) -> None:
        if self._before:  # an earlier hook may have raised before `off` ran
            torch.backends.cuda.enable_cudnn_sdp(self._before.pop())


class _Overridden:
    """This view shows transformers' functions a module with some attributes replaced."""

    def __init__(self, module: nn.Module, **replaced: object) -> None:
        self._module = module
        self.__dict__.update(replaced)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


@functools.cache
def _register_sdpa() -> None:
    """Wrap `sdpa` under its own name, which models test for. Modules without our mark pass straight through."""
    AttentionInterface.register("sdpa", functools.partial(_sdpa, compat.attention_function("sdpa")))


def _sdpa(
    stock: Callable[..., tuple[Tensor, None]],
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    *args: Any,
    **options: Any,
) -> tuple[Tensor, None]:
    """Give every query head its keys where flash cannot run, since SDPA would fall back to holding all scores."""
    best, (batch, heads, queries, width) = getattr(module, _BEST_KERNEL, None), query.shape
    kv_heads = key.shape[1]
    flash = best == "flash" and attention_mask is None and width == value.shape[-1] <= MAX_FLASH_HEAD
    if best is None or flash or kv_heads == heads:
        return stock(module, query, key, value, attention_mask, *args, **options)
    ungrouped = _Overridden(module, num_key_value_groups=1)
    same_for_all_heads = (attention_mask is None or attention_mask.shape[1] == 1) and "position_bias" not in options
    if queries == 1 and same_for_all_heads:  # a group's heads become one head's queries, and the cache is not copied
        folded = query.reshape(batch, kv_heads, heads // kv_heads, width)
        out, _ = stock(ungrouped, folded, key, value, attention_mask, *args, **options | {"is_causal": False})
        return out.transpose(1, 2).reshape(batch, 1, heads, -1), None
    key, value = (compat.repeat_kv(tensor, heads // kv_heads) for tensor in (key, value))
    return stock(ungrouped, query, key, value, attention_mask, *args, **options)


def _experts(
    module: Any,
    workload: Workload,
    target: Target,
    emulated_batch: int,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
) -> Any:
    inputs, facts = (hidden_states, top_k_index, top_k_weights), workload.facts.layers
    if not compat.has_grouped_experts(module):  # the caller has since chosen another implementation
        return type(module).forward(module, *inputs)
    matrices = {name: getattr(module, name) for name in EXPERT_MATRICES if hasattr(module, name)}
    if facts.autocasts_experts and torch.is_autocast_enabled(kind := hidden_states.device.type):
        matrices = {name: matrix.to(torch.get_autocast_dtype(kind)) for name, matrix in matrices.items()}
    down, (tokens, active) = matrices["down_proj"], top_k_index.shape
    expert_bytes = sum(matrix.numel() * matrix.element_size() for matrix in matrices.values()) // len(down)
    decoding = workload.task == "generate" and tokens == emulated_batch
    call = ExpertCall(tokens, active, len(down), expert_bytes, decoding)
    card = expert_kernels(target, "float32" if down.element_size() == 4 else workload.compute_dtype)
    copies = workload.task != "train" and not module.training and copies_experts(facts.expert_copies, card, call)
    return compat.experts_function("batched_mm" if copies else "grouped_mm")(_Overridden(module, **matrices), *inputs)
