"""Counts the state that each optimizer keeps, and the temporaries of its step, as `torch.optim` has them."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from shardwise.spec.engine import WIDE_SLICE_ELEMENTS
from shardwise.spec.hardware import DeviceKind
from shardwise.spec.optimizers import OPTIMIZERS, implementation
from shardwise.spec.workload import Optimizer, Workload

# bitsandbytes keeps a byte a value and an fp32 scale a block, but leaves small tensors in fp32.
_8BIT_BLOCK, _8BIT_SMALLEST = 256, 4096


class Trained(NamedTuple):
    """This record is the shard of one parameter that a rank's optimizer updates."""

    elements: int
    rows: int
    itemsize: int


def state_bytes(optimizer: Optimizer, trained: Trained) -> int:
    elements, rows, itemsize = trained
    facts = OPTIMIZERS[optimizer]
    if facts.state_form == "factored":  # a matrix's second moment is a row and a column
        return (elements if elements == rows else rows + elements // rows) * itemsize
    if facts.state_form == "8-bit":
        return 2 * (4 * elements if elements < _8BIT_SMALLEST else elements + 4 * -(-elements // _8BIT_BLOCK))
    return facts.states * elements * itemsize


def step_bytes(workload: Workload, kind: DeviceKind, neighbours: Sequence[Trained], all_bytes: int) -> int:
    """Return the peak of a step's temporaries. `neighbours` are parameters in order, and `all_bytes` their size."""
    facts, chosen = OPTIMIZERS[workload.optimizer], implementation(workload.optimizer, workload.optimizer_impl, kind)
    if not neighbours:
        return 0
    if workload.precision == "fp16-true" and workload.lora is None and workload.facts.widens_fp16_update:
        return 4 * (2 + facts.states) * min(WIDE_SLICE_ELEMENTS, max(trained.elements for trained in neighbours))
    if chosen == "foreach":
        return facts.foreach_copies * all_bytes
    if chosen == "fused" or not facts.loop_copies:
        return 0
    sizes = [0, *(trained.elements * trained.itemsize for trained in neighbours)]
    return max(before + facts.loop_copies * size for before, size in pairwise(sizes))
