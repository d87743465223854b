"""Works out a set-up's allowance by cause, and the margin beyond it that makes a fit safe.

The allocator's holes form among *transient* tensors: all but the weights and the optimizer's state, which are made
once. The allowance holds what is usual, and the margin what is seen at worst. docs/fit.md gives the evidence.
"""

from typing import NamedTuple

from shardwise.spec.allowance import Allowance, Cause
from shardwise.spec.hardware import Device
from shardwise.spec.layout import Layout
from shardwise.spec.sharding import sharding_of
from shardwise.spec.units import GiB, MiB
from shardwise.spec.workload import Workload

# The default allocator's holes, as shares of the transient bytes: the medians of published runs. Under FSDP each
# stream caches blocks of its own.
HOLES = 0.12
FSDP_HOLES = 0.25
# More of them, as a share of the KV cache: each layer's is cut from a freed activation's segment, and pins it.
CACHE_HOLES = 0.25
# At worst, a pass's largest tensor finds no hole to fit in, again and again.
LARGEST_TENSORS = 1.5
MOST_HOLES_OF_PEAK = 0.3
MARGIN_SHARE = 0.15  # of the transient bytes, in generation and where the largest tensor is unknown


class _Capped(NamedTuple):
    """This size is so many bytes, but at least one share of a large card, and at most another of a small one."""

    size_bytes: int
    least_share: float
    most_share: float

    def on(self, device: Device) -> int:
        capacity = device.capacity_bytes
        return int(min(max(self.size_bytes, self.least_share * capacity), self.most_share * capacity))


# Expandable segments lose only the rest of each 20 MiB page that a live tensor touches, however large the card.
# The margins' least shares are for the error of the predicted peak.
PAGE_HOLES = _Capped(256 * MiB, 0, 0.02)
TRAINING_PAGE_MARGIN = _Capped(GiB, 0.02, 0.06)
INFERENCE_PAGE_MARGIN = _Capped(256 * MiB, 0.01, 0.02)

PAIR_SHARE = 0.5  # of a group's buffers, for a communicator between two pipeline ranks: an assumption


class Overhead(NamedTuple):
    """An overhead is what one device needs beside its tensors."""

    reserve_bytes: int
    causes: dict[Cause, int]  # they sum to the reserve; there are none where it was given, or on a CPU
    margin_bytes: int = 0


class Communicators(NamedTuple):
    groups: int = 0
    pairs: int = 0
    bucket_bytes: int = 0


def communicators(layout: Layout, rank: int, *, trains_tied: bool) -> Communicators:
    """Count the NCCL communicators of a pipeline rank. With `trains_tied`, its two ends sum a shared gradient."""
    is_end = rank in (0, layout.pp - 1)
    is_hybrid = layout.dp_replicate > 1 and layout.shard_ranks > 1 and (layout.shard != "none" or layout.offloads_state)
    groups = (layout.tp > 1) + (layout.gradient_ranks > 1) + is_hybrid + (layout.pp > 1 and trains_tied and is_end)
    groups += (layout.cp > 1) + _expert_groups(layout)
    return Communicators(groups, min(layout.pp - 1, 1 if is_end and layout.virtual_stages == 1 else 2))


def _expert_groups(layout: Layout) -> int:
    """Count the communicators of routed experts: one for their tokens, and one for their gradients if they need it."""
    if layout.ep == 1:
        return 0
    # Dense weights are summed across HSDP's groups by an axis that the experts share, unless nothing is sharded.
    is_summed_whole = layout.shard == "none" and not layout.offloads_state and layout.shard_ranks > 1
    return 1 + (layout.expert_shard_ranks > 1 or (layout.dp_replicate > 1 and is_summed_whole))


class StepAllowance(NamedTuple):
    """This record holds what the allowance of a training step depends on, beside each rank's memory."""

    device: Device
    workload: Workload
    layout: Layout
    tied: bool = False
    largest_tensor_bytes: int | None = None

    def of(self, rank: int, peak_bytes: int, transient_bytes: int, gradient_bytes: int) -> Overhead:
        device, largest = self.device, self.largest_tensor_bytes
        if (allowance := device.allowance) is None:
            return Overhead(device.reserve_bytes, {})
        made = communicators(self.layout, rank, trains_tied=self.tied and self.workload.lora is None)
        fsdp = sharding_of(self.workload, self.layout).shards_weights
        is_ddp = self.layout.gradient_ranks > 1 and not fsdp
        if is_ddp and self.workload.facts.gradients.copies_into_buckets:
            made = made._replace(bucket_bytes=gradient_bytes)
        if allowance.allocator == "expandable":
            return _overhead(allowance, made, PAGE_HOLES.on(device), TRAINING_PAGE_MARGIN.on(device))
        if self.workload.facts.gradients.persistent_buffers and not fsdp:
            transient_bytes -= gradient_bytes
        # Published runs that offload their state have no room for FSDP's share, so there it is only in the margin.
        fragments = fsdp and self.workload.facts.fsdp_fragments and not self.layout.offloads_state
        share = FSDP_HOLES if fragments else HOLES
        holes = _holes(device, made, share, peak_bytes, transient_bytes)
        worse = MARGIN_SHARE * transient_bytes if largest is None else LARGEST_TENSORS * largest
        worse = max(worse, FSDP_HOLES * transient_bytes - holes) if fsdp else worse
        return _overhead(allowance, made, holes, min(worse, max(MOST_HOLES_OF_PEAK * peak_bytes - holes, 0)))


def inference_overhead(
    device: Device, peak_bytes: int, transient_bytes: int, *, cache_bytes: int = 0, tp: int = 1
) -> Overhead:
    if (allowance := device.allowance) is None:
        return Overhead(device.reserve_bytes, {})
    made = Communicators(groups=int(tp > 1))
    if allowance.allocator == "expandable":
        return _overhead(allowance, made, PAGE_HOLES.on(device), INFERENCE_PAGE_MARGIN.on(device))
    holes = _holes(
        device, made, HOLES + CACHE_HOLES * cache_bytes / max(transient_bytes, 1), peak_bytes, transient_bytes
    )
    return _overhead(allowance, made, holes, MARGIN_SHARE * transient_bytes)


def _holes(device: Device, made: Communicators, share: float, peak_bytes: int, transient_bytes: int) -> float:
    """Return the default allocator's usual holes. A run that is too large gets those of one that fills the card."""
    assert device.allowance
    room = device.capacity_bytes - _overhead(device.allowance, made, 0, 0).reserve_bytes - peak_bytes + transient_bytes
    return share * min(transient_bytes, max(room, 0) / (1 + share))


def _overhead(allowance: Allowance, made: Communicators, holes: float, margin: float) -> Overhead:
    causes: dict[Cause, int] = {
        "context": allowance.context_bytes,
        "workspaces": allowance.workspace_bytes,
        "communicators": int((made.groups + PAIR_SHARE * made.pairs) * allowance.group_bytes) + made.bucket_bytes,
        "fragmentation": int(holes),
    }
    return Overhead(sum(causes.values()), causes, int(margin))
