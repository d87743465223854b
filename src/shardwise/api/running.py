"""Surrounds a run: readies its GPUs, and explains it when one of them runs out of memory."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from shardwise.api.answers import planned_request
from shardwise.cost.memory.offload import device_places
from shardwise.hardware.reserve import configured_allocator
from shardwise.launcher.allocator import expand_segments, expanding_segments
from shardwise.launcher.gpu_support import require_usable_gpus
from shardwise.launcher.out_of_memory import out_of_memory
from shardwise.launcher.rank import local_index, torchrun_world
from shardwise.report.phrases import fix_caveats
from shardwise.search.advice.fixes import find_fixes
from shardwise.search.estimator import Estimator
from shardwise.spec.allowance import EXPANDABLE_SETTING
from shardwise.spec.errors import GpuMemoryError
from shardwise.spec.plan import GenerationPlan, PreparedRun
from shardwise.spec.prediction import DeviceMemory, Fix
from shardwise.spec.settings import Hardware, Settings
from shardwise.spec.units import MiB, format_bytes

LEANER_BY = 0.2  # of the transient bytes: the prediction was wrong, so a small step would likely fail again
MOST_LEANER = 5


@contextmanager
def guarded_run(prepared: PreparedRun, *, lasting: bool = False) -> Iterator[None]:
    """Guard a run. `lasting` says that its model outlives the block, so the allocator's setting must too."""
    with ExitStack() as stack:
        if gpus := _own_gpus(prepared):
            require_usable_gpus(gpus)
            if lasting:
                expand_segments()
            else:
                stack.enter_context(expanding_segments())
        try:
            yield
        except Exception as error:
            found = error if isinstance(error, GpuMemoryError) else out_of_memory(error)
            if found is None:
                raise
            raise _explained(found, prepared) from error


def _own_gpus(prepared: PreparedRun) -> list[int]:
    """Return the GPUs of this process, or of the ranks that it will start."""
    plan = prepared.plan
    if isinstance(plan, GenerationPlan):
        return [place for place in device_places(plan.weight_map, plan.cluster) if isinstance(place, int)]
    if plan.cluster.compute_kind != "gpu":
        return []
    return [local_index()] if torchrun_world() else list(range(plan.ranks))


def _explained(error: GpuMemoryError, prepared: PreparedRun) -> GpuMemoryError:
    """Set the prediction beside what was reached, and say what to try next."""
    predicted, shortage = _predicted(error, prepared), error.shortage
    peak, reserve = format_bytes(predicted.peak_bytes), format_bytes(predicted.reserve_bytes)
    other = unforeseen = 0
    if shortage is None:
        figures = f"predicted: {peak} of tensors, and {reserve} beside them"
    else:
        # What other programs held at the start is not part of the capacity that was planned for.
        other = max(shortage.other_bytes - max(shortage.total_bytes - predicted.capacity_bytes, 0), 0)
        unforeseen = max(shortage.reached_bytes - predicted.peak_bytes, 0)
        figures = (
            f"tensors: {peak} predicted, at least {format_bytes(shortage.reached_bytes)} reached\n"
            f"beside them (context, fragmentation, other programs): {reserve} allowed, "
            f"{format_bytes(other)} taken"
        )
    hint = "\n".join(_next_steps(prepared, other + unforeseen, crowded=other > predicted.reserve_bytes))
    return GpuMemoryError(f"{error.message}\n\n{figures}", hint, rank=error.rank, shortage=shortage)


def _next_steps(prepared: PreparedRun, least_reserve_bytes: int, *, crowded: bool) -> Iterator[str]:
    """Yield the lines of the hint. The reserve leads: without it, a run spends what a flag saves on a larger batch."""
    reserve = _larger_reserve(prepared, least_reserve_bytes)
    yield f"try --reserve {reserve // MiB}MiB, without --plan: the run then plans for a lower peak"
    if fixes := _leaner_fixes(prepared, reserve):
        yield "where your flags leave it no way to, add one of these as well:"
        for fix in fixes:
            yield f"  {fix.flags}  ({', '.join(filter(None, (format_bytes(fix.peak_bytes), fix_caveats(fix))))})"
    if crowded:
        yield "more than the allowance was taken beside the tensors: see whether another program holds the card"
        if configured_allocator() == "default":
            yield f"your allocator settings leave fragmentation likely: {EXPANDABLE_SETTING} avoids it"


def _larger_reserve(prepared: PreparedRun, least_bytes: int = 0) -> int:
    """Return the reserve, in whole MiB, under which a run that was short of memory is planned with a lower peak."""
    device = min(prepared.prediction.computing, key=lambda each: each.spare_bytes)
    transient = device.peak_bytes - device.parts["weights"] - device.parts.get("optimizer", 0)
    saved = max(int(LEANER_BY * transient), 1)
    reserve = max(device.capacity_bytes - min(device.peak_bytes, device.usable_bytes) + saved, least_bytes)
    return -(-reserve // MiB) * MiB


def _leaner_fixes(prepared: PreparedRun, reserve: int) -> list[Fix]:
    """List the changes, best first, with which a run fits its own devices beside a larger reserve."""
    if prepared.model.shape is None:
        return []
    request = planned_request(prepared.plan, prepared.model, Settings(), Hardware())
    groups = (
        group.replace(device=group.device.replace(reserve_bytes=reserve, allowance=None))
        if group.device.kind == request.cluster.compute_kind
        else group
        for group in request.cluster.groups
    )
    request = request.replace(cluster=request.cluster.replace(groups=tuple(groups)), offload=False)
    fixes = find_fixes(request, prepared.prediction, Estimator(), same_devices=True)
    has_prompts = request.task == "generate"  # whose length no flag changes
    return [fix for fix in fixes if not (has_prompts and "--seq" in fix.flags.split())][:MOST_LEANER]


def _predicted(error: GpuMemoryError, prepared: PreparedRun) -> DeviceMemory:
    plan, prediction = prepared.plan, prepared.prediction
    if not isinstance(plan, GenerationPlan):
        by_rank = [device for device in prediction.devices for _ in range(device.ranks)]
        return by_rank[error.rank or 0]
    by_place = dict(zip(device_places(plan.weight_map, plan.cluster), prediction.devices, strict=True))
    gpus = [device for place, device in by_place.items() if isinstance(place, int)] or prediction.devices
    named = by_place.get(error.shortage.gpu) if error.shortage else None
    return named or min(gpus, key=lambda device: device.spare_bytes)
