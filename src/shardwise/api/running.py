"""Surrounds a running job: readies its GPUs, and explains it when one of them runs out of memory."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from shardwise.api.jobs import larger_reserve, leaner_fixes
from shardwise.cost.memory.offload import device_places
from shardwise.hardware.reserve import configured_allocator
from shardwise.launcher.allocator import expand_segments, expanding_segments
from shardwise.launcher.gpu_support import require_usable_gpus
from shardwise.launcher.out_of_memory import out_of_memory
from shardwise.launcher.rank import local_index, torchrun_world
from shardwise.report.phrases import fix_caveats
from shardwise.spec.allowance import EXPANDABLE_SETTING
from shardwise.spec.errors import GpuMemoryError
from shardwise.spec.plan import GenerationPlan, Job
from shardwise.spec.prediction import DeviceMemory
from shardwise.spec.units import MiB, format_bytes


@contextmanager
def guarded_run(job: Job, *, lasting: bool = False) -> Iterator[None]:
    """Run a job inside this. `lasting` says that its model outlives the block, so the allocator's setting must too."""
    with ExitStack() as stack:
        if gpus := _own_gpus(job):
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
            raise _explained(found, job) from error


def _own_gpus(job: Job) -> list[int]:
    """Return the GPUs of this process, or of the ranks that it will start."""
    plan = job.plan
    if isinstance(plan, GenerationPlan):
        return [place for place in device_places(plan.weight_map, plan.cluster) if isinstance(place, int)]
    if plan.cluster.compute_kind != "gpu":
        return []
    return [local_index()] if torchrun_world() else list(range(plan.ranks))


def _explained(error: GpuMemoryError, job: Job) -> GpuMemoryError:
    """Set the prediction beside what was reached, and say what to try next."""
    predicted, shortage = _predicted(error, job), error.shortage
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
    hint = "\n".join(_next_steps(job, other + unforeseen, crowded=other > predicted.reserve_bytes))
    return GpuMemoryError(f"{error.message}\n\n{figures}", hint, rank=error.rank, shortage=shortage)


def _next_steps(job: Job, least_reserve_bytes: int, *, crowded: bool) -> Iterator[str]:
    """Yield the lines of the hint. The reserve leads: without it, a run spends what a flag saves on a larger batch."""
    reserve = larger_reserve(job, least_reserve_bytes)
    yield f"try --reserve {reserve // MiB}MiB, without --plan: the run then plans for a lower peak"
    if fixes := leaner_fixes(job, reserve):
        yield "where your flags leave it no way to, add one of these as well:"
        for fix in fixes:
            yield f"  {fix.flags}  ({', '.join(filter(None, (format_bytes(fix.peak_bytes), fix_caveats(fix))))})"
    if crowded:
        yield "more than the allowance was taken beside the tensors: see whether another program holds the card"
        if configured_allocator() == "default":
            yield f"your allocator settings leave fragmentation likely: {EXPANDABLE_SETTING} avoids it"


def _predicted(error: GpuMemoryError, job: Job) -> DeviceMemory:
    plan, prediction = job.plan, job.prediction
    if not isinstance(plan, GenerationPlan):
        by_rank = [device for device in prediction.devices for _ in range(device.ranks)]
        return by_rank[error.rank or 0]
    by_place = dict(zip(device_places(plan.weight_map, plan.cluster), prediction.devices, strict=True))
    gpus = [device for place, device in by_place.items() if isinstance(place, int)] or prediction.devices
    named = by_place.get(error.shortage.gpu) if error.shortage else None
    return named or min(gpus, key=lambda device: device.spare_bytes)
