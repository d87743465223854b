"""Wraps the private names of torch that this package uses. Tried with torch 2.13."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend


def sdpa_takes_cpu_flash(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Say whether causal SDPA on these CPU tensors would call the kernel below."""
    choice = torch._fused_sdp_choice(query, key, value, is_causal=True, enable_gqa=True)
    return bool(choice == SDPBackend.FLASH_ATTENTION.value)


def cpu_flash(*states: Tensor, scale: float | None) -> Any:
    """Return causal attention's output for query, key and value, and the log-sum-exp of its scores."""
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*states, 0.0, True, scale=scale)


def cpu_flash_backward(gradient: Tensor, *saved: Tensor, scale: float | None) -> Any:
    """Return the gradients of query, key and value. `saved` are those three, and what `cpu_flash` gave."""
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(gradient, *saved, 0.0, True, scale=scale)
