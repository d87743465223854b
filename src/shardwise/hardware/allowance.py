"""The memory that a run needs beside its tensors."""

from shardwise.spec.units import MiB

# The CUDA context with lazily loaded kernels, and library workspaces. docs/hardware.md gives the sources.
CONTEXT_BYTES = 512 * MiB
# Large cards hold large tensors, which leave larger holes in the caching allocator. This share replaces the above.
FRAGMENTATION_SHARE = 0.02
# NCCL's channel buffers, which it takes outside PyTorch's allocator.
COMMUNICATION_BYTES = 512 * MiB

# malloc's holes, thread stacks, matmul packing buffers and the tokenizer.
HOST_SHARE = 0.1
HOST_MOST_BYTES = 512 * MiB


def gpu_allowance(capacity_bytes: int, *, communicates: bool = False) -> int:
    return max(CONTEXT_BYTES, int(FRAGMENTATION_SHARE * capacity_bytes)) + COMMUNICATION_BYTES * communicates


def cpu_allowance(capacity_bytes: int) -> int:
    return min(HOST_MOST_BYTES, int(HOST_SHARE * capacity_bytes))
