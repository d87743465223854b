"""Sets the reserve, which is the memory that a run needs beside its tensors."""

from shardwise.spec.units import MiB

# The CUDA context takes 287 to 400 MB (github.com/pytorch/pytorch, pull/86509 and issues/109888). The rest is left for
# kernels that load later and for library workspaces.
CONTEXT_BYTES = 512 * MiB
# Large cards hold large tensors, which leave larger holes in the caching allocator. This share, an assumption,
# replaces the figure above where it is more.
FRAGMENTATION_SHARE = 0.02
# NCCL's channel buffers, which it takes outside PyTorch's allocator: 544 to 688 MB for a group of A100s
# (github.com/NVIDIA/nccl, issues/964).
COMMUNICATION_BYTES = 688 * MiB

# malloc's holes, thread stacks, matmul packing buffers and the tokenizer.
HOST_SHARE = 0.1
HOST_MOST_BYTES = 512 * MiB


def gpu_reserve(capacity_bytes: int, *, communicates: bool = False) -> int:
    alone = max(CONTEXT_BYTES, int(FRAGMENTATION_SHARE * capacity_bytes))
    return alone + COMMUNICATION_BYTES if communicates else alone


def cpu_reserve(capacity_bytes: int) -> int:
    return min(HOST_MOST_BYTES, int(HOST_SHARE * capacity_bytes))
