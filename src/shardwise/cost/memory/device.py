"""Makes the record of one pool of memory."""

from collections.abc import Mapping, Sequence
from typing import Any

from shardwise.cost.memory.allowance import Overhead, StepAllowance, inference_overhead
from shardwise.cost.spans import Bytes, named
from shardwise.spec.hardware import Device
from shardwise.spec.prediction import DeviceMemory


def device_memory(device: Device, parts: dict[str, int], state: Mapping[str, int], **fields: Any) -> DeviceMemory:
    """Make the record of `device`, whose peak holds `parts`. State that is left out is zero.

    Its allowance is that of inference, until `in_training` replaces it.
    """
    fields = {"name": device.name, "blocks": 0, **fields}
    memory = DeviceMemory(
        **fields,
        peak_bytes=sum(parts.values()),
        parts=parts,
        state={"weights": 0, "gradients": 0, "optimizer": 0, **state},
        reserve_bytes=device.reserve_bytes,
        capacity_bytes=device.capacity_bytes,
    )
    sizes = memory.peak_bytes, memory.transient_bytes
    return _with_overhead(
        memory, inference_overhead(device, *sizes, cache_bytes=parts.get("cache", 0), tp=memory.ranks)
    )


def highest_phase(device: Device, peaks: Mapping[str, Bytes], state: Mapping[str, int], **fields: Any) -> DeviceMemory:
    """Make the record of `device` from what is alive at the peak of each phase."""
    phases = {phase: sum(peak) for phase, peak in peaks.items()}
    highest = max(phases, key=phases.__getitem__)
    return device_memory(device, named(peaks[highest]), state, peak_phase=highest, phases=phases, **fields)


def in_training(ranks: Sequence[DeviceMemory], allowance: StepAllowance) -> tuple[DeviceMemory, ...]:
    """Give each pipeline rank the allowance of a training step."""
    return tuple(
        _with_overhead(memory, allowance.of(rank, memory.peak_bytes, memory.transient_bytes, memory.state["gradients"]))
        for rank, memory in enumerate(ranks)
    )


def _with_overhead(memory: DeviceMemory, overhead: Overhead) -> DeviceMemory:
    reserve, causes, margin = overhead
    return memory.replace(reserve_bytes=reserve, allowance=causes, margin_bytes=margin)
