"""Recognises that a GPU ran out of memory, and reads how far it had got."""

import re

from shardwise.spec.errors import GpuMemoryError, Shortage
from shardwise.spec.units import format_bytes, parse_bytes

# The caching allocator's own error, and those of CUDA, cuBLAS, cuDNN and NCCL, which allocate outside it.
_OUT_OF_MEMORY = re.compile(
    r"(CUDA|HIP)( error:| driver error:)? out of memory|Cuda failure (\d+ )?'out of memory'|STATUS_ALLOC_FAILED"
)
# Only the message has the figures of that moment: by now the tensors of the failed call are freed.
_SIZE = r"([\d.]+ (?:[KMG]iB|bytes))"
_FIGURES = re.compile(
    rf"Tried to allocate {_SIZE}\. GPU (\d+) has a total capacity of {_SIZE} of which {_SIZE} is free\."
    rf".*Of the allocated memory {_SIZE} is allocated by PyTorch",
    re.DOTALL,
)


def out_of_memory(error: BaseException, rank: int | None = None) -> GpuMemoryError | None:
    """Return our error for one that says that a GPU ran out of memory, or that was caused by one."""
    cause: BaseException | None = error
    while cause and not (isinstance(cause, RuntimeError) and _OUT_OF_MEMORY.search(str(cause))):
        cause = cause.__cause__
    if cause is None:
        return None
    who = "" if rank is None else f" on rank {rank}"
    if not (found := _FIGURES.search(str(cause))):
        reason = next(line for line in str(cause).splitlines() if _OUT_OF_MEMORY.search(line))
        return GpuMemoryError(f"a GPU ran out of memory{who}: {reason.strip()}", rank=rank)
    wanted, total, free, held = (parse_bytes(found[at].replace("bytes", "B"), least=0) for at in (1, 3, 4, 5))
    shortage = Shortage(int(found[2]), total, reached_bytes=held + wanted, other_bytes=max(total - free - held, 0))
    return GpuMemoryError(
        f"GPU {shortage.gpu} ran out of memory{who}: tensors held {format_bytes(held)} of its {format_bytes(total)}, "
        f"and {format_bytes(wanted)} more were asked for",
        rank=rank,
        shortage=shortage,
    )
