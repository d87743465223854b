"""The parts of torch without a public name that this layer uses. Tried with torch 2.13."""

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake


def has_values(tensor: Tensor) -> bool:
    """False in a memory trace, whose tensors have only shapes."""
    return not is_fake(tensor)


def fp32_norms(tensors: list[Tensor]) -> list[Tensor]:
    """Each tensor's Euclidean norm, in a few CUDA kernels."""
    return list(torch._foreach_norm(tensors, 2, dtype=torch.float32))


def multiply_all(tensors: list[Tensor], factor: float) -> None:
    torch._foreach_mul_(tensors, factor)
