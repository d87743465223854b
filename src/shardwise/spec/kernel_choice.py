"""Says which kernels a card runs. The replay, the trace and the run all ask here, so that they cannot disagree.

The rules are read from torch 2.11 to 2.13 and transformers 5.17 and 5.27. An unknown GPU has today's kernels.
"""

from typing import Literal, NamedTuple

from shardwise.spec.architecture import CAPABILITY, Target
from shardwise.spec.stack import ExpertCopies
from shardwise.spec.units import MiB
from shardwise.spec.workload import DType

# The best kernel that SDPA has. Flash takes grouped queries, and the memory-efficient kernel does not.
SdpaKernel = Literal["flash", "efficient", "math"]

MAX_FLASH_HEAD = 256
# What shardwise lets one layer copy. It is below where transformers' own rule changes over on a card of 1 TB/s.
MAX_COPIED_EXPERT_BYTES = 256 * MiB

_WITHOUT_FUSED_ATTENTION: tuple[Target, ...] = ("rdna2", "apple")
_SM90_AND_SM100: tuple[Target, ...] = ("hopper", "blackwell")
# Of the fastest card of each architecture, since more bandwidth makes transformers copy more.
_MOST_BYTES_PER_S: dict[Target, float] = {
    "ampere": 2.04e12,
    "hopper": 4.8e12,
    "blackwell": 8e12,
    "blackwell-rtx": 1.8e12,
    "cdna": 8e12,
}
_USUAL_BYTES_PER_S = 1e12
# From `get_best_experts_implementation`: a layer's launches at 12 µs each, and torch's loop for each expert.
_BATCHED_SECONDS, _LOOPED_SECONDS, _GROUPED_SECONDS = 73 * 12e-6, 82 * 12e-6, 84 * 12e-6
_LOOP_SECONDS_PER_EXPERT = 2.5 * 7e-6


def has_capability(target: Target, least: int) -> bool:
    """Say whether a GPU passes a test of its compute capability. AMD's cards all report one above NVIDIA's 9.0."""
    return CAPABILITY.get(target, least) >= least


def sdpa_kernel(target: Target, dtype: DType) -> SdpaKernel:
    """Return the best kernel that torch's `sdp_utils.cpp` allows on a GPU in this dtype."""
    if target in _WITHOUT_FUSED_ATTENTION:
        return "math"
    if has_capability(target, CAPABILITY["ampere"]):
        return "efficient" if dtype == "float32" else "flash"
    return "math" if dtype == "bfloat16" else "efficient"


def prefers_cudnn(target: Target, dtype: DType) -> bool:
    """Say whether SDPA tries cuDNN's attention first."""
    return target in _SM90_AND_SM100 and dtype != "float32"


class ExpertKernels(NamedTuple):
    """These facts of a GPU decide how experts are multiplied. The defaults are those of a CPU."""

    loops: bool = False  # torch has no grouped matmul here, so the host launches a product for each expert
    bytes_per_s: float = 0.0  # 0 where experts are never copied


def expert_kernels(target: Target, dtype: DType) -> ExpertKernels:
    if target == "cpu":
        return ExpertKernels()
    native = dtype == "bfloat16" and target in (*_SM90_AND_SM100, "gpu")
    return ExpertKernels(not native, _MOST_BYTES_PER_S.get(target, _USUAL_BYTES_PER_S))


class ExpertCall(NamedTuple):
    """An expert call is one pass through one layer's experts, without gradients."""

    tokens: int
    active: int
    experts: int
    expert_bytes: int  # of one expert's matrices
    decoding: bool

    @property
    def copied_bytes(self) -> int:
        return self.tokens * self.active * self.expert_bytes


def copies_experts(rule: ExpertCopies, card: ExpertKernels, call: ExpertCall) -> bool:
    """Say whether each token gets a copy of its experts' weights (`batched_mm`), which saves launches."""
    if rule == "never" or not card.bytes_per_s:
        return False
    if rule == "in-decoding":
        return call.decoding
    if rule == "when-small":
        return call.copied_bytes <= MAX_COPIED_EXPERT_BYTES
    hit = call.experts * (1 - (1 - call.active / call.experts) ** call.tokens)
    reading = hit * call.expert_bytes / card.bytes_per_s
    looped = _LOOPED_SECONDS + hit * _LOOP_SECONDS_PER_EXPERT + reading
    grouped = looped if card.loops else max(_GROUPED_SECONDS, reading)
    return max(_BATCHED_SECONDS, 3 * call.copied_bytes / card.bytes_per_s) < grouped
