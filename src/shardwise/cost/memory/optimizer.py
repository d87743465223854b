"""What each optimizer keeps, and what it takes for a moment while it steps. Follows `torch.optim`."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from shardwise.spec.engine import WIDE_SLICE_ELEMENTS
from shardwise.spec.hardware import DeviceKind
from shardwise.spec.workload import Optimizer, OptimizerImpl, Workload

# bitsandbytes keeps a byte a value and an fp32 scale a block, but leaves small tensors in fp32.
_8BIT_BLOCK, _8BIT_SMALLEST = 256, 4096


class Trained(NamedTuple):
    """The part of one parameter that a rank's optimizer updates."""

    elements: int
    rows: int
    itemsize: int


class _Rule(NamedTuple):
    states: int  # tensors the size of the parameter
    foreach: int  # temporary copies of all parameters at once
    loop: int  # temporary copies of one parameter, beside one that lingers from the parameter before
    fused_on: tuple[DeviceKind, ...] = ("cpu", "gpu")


_RULES: dict[Optimizer, _Rule] = {
    "adamw": _Rule(2, 1, 2),
    "adam": _Rule(2, 1, 2),
    "sgd": _Rule(0, 0, 0),
    "sgd-momentum": _Rule(1, 0, 0),
    "rmsprop": _Rule(1, 1, 1, ()),
    "adagrad": _Rule(1, 2, 1, ("cpu",)),
    "adafactor": _Rule(0, 1, 1, ()),
    "adamw-8bit": _Rule(0, 0, 0),
}


def implementation(workload: Workload, kind: DeviceKind) -> OptimizerImpl:
    """The one asked for, or `foreach` where torch has no fused kernel."""
    missing = workload.optimizer_impl == "fused" and kind not in _RULES[workload.optimizer].fused_on
    return "foreach" if missing else workload.optimizer_impl


def state_bytes(optimizer: Optimizer, trained: Trained) -> int:
    elements, rows, itemsize = trained
    if optimizer == "adafactor":  # a matrix's second moment is a row and a column
        return (elements if elements == rows else rows + elements // rows) * itemsize
    if optimizer == "adamw-8bit":
        return 2 * (4 * elements if elements < _8BIT_SMALLEST else elements + 4 * -(-elements // _8BIT_BLOCK))
    return _RULES[optimizer].states * elements * itemsize


def step_bytes(workload: Workload, kind: DeviceKind, neighbours: Sequence[Trained], all_bytes: int) -> int:
    """The most temporaries alive. `neighbours` are parameters in order, and `all_bytes` the size of them all."""
    rule, chosen = _RULES[workload.optimizer], implementation(workload, kind)
    if not neighbours:
        return 0
    if workload.precision == "fp16-true" and workload.lora is None and workload.kernels == "stock":
        return 4 * (2 + rule.states) * min(WIDE_SLICE_ELEMENTS, max(trained.elements for trained in neighbours))
    if chosen == "foreach":
        return rule.foreach * all_bytes
    if chosen == "fused" or not rule.loop:
        return 0
    sizes = [0, *(trained.elements * trained.itemsize for trained in neighbours)]
    return max(before + rule.loop * size for before, size in pairwise(sizes))
