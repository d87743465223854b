"""Finds what would make llama.cpp fit safely, or keep everything on the GPUs."""

from collections.abc import Iterator

from shardwise.cost.llama_cpp.memory import CELL_PADDING
from shardwise.hardware.cluster import describe
from shardwise.search.advice.changes import Change
from shardwise.search.advice.more_devices import larger_machines
from shardwise.search.llama_cpp.answer import placement_values, solve
from shardwise.search.llama_cpp.placement import SMALLER_CACHES, SMALLER_MICRO_BATCHES, longest_context, placed
from shardwise.search.llama_cpp.request import MOST_GPUS, PLACEMENT, LlamaCppRequest, described_setup
from shardwise.search.servers import first_fixes
from shardwise.spec.gguf import QUANTS
from shardwise.spec.llama_cpp import MICRO_BATCH, LlamaCppPrediction
from shardwise.spec.prediction import Fix
from shardwise.spec.units import GiB

SHORTEST_CONTEXT = 2048


def advice(request: LlamaCppRequest, current: LlamaCppPrediction) -> tuple[Fix, ...]:
    runs, settings = current.fits and not current.tight, request.settings
    if runs and (not current.offloads or settings.cpu_moe or settings.gpu_layers is not None):
        return ()

    def helps(changed: LlamaCppRequest) -> LlamaCppPrediction | None:
        is_other = changed.settings.quantize != settings.quantize
        solved = solve(
            changed, changed.settings.quantize if is_other and changed.settings.quantize else current.setup.quantize
        )
        return solved.prediction if (solved.is_resident if runs else solved.is_safe) else None

    # Under a ladder, a fix names its quant, or the next answer would choose another.
    pinned = {"quantize": current.setup.quantize} if current.ladder and current.setup.quantize in QUANTS else {}
    ladders = ([step._replace(values=pinned | step.values) for step in ladder] for ladder in _ladders(request, current))
    return first_fixes(request, ladders, helps)


def _ladders(request: LlamaCppRequest, current: LlamaCppPrediction) -> Iterator[list[Change]]:
    setup, cluster, source = current.setup, request.cluster, request.source
    if not current.fits or current.tight:
        yield list(_placed_anew(request, current))
    if setup.attention == "eager":
        yield [Change("use flash attention", {"attention": "flash"})]
    sizes = (size for size in (MICRO_BATCH, *SMALLER_MICRO_BATCHES) if size < setup.prefill_chunk)
    yield [Change(f"read prompts {size} tokens at a time", {"prefill_chunk": size}) for size in sizes]
    caches = (
        SMALLER_CACHES[SMALLER_CACHES.index(setup.cache_dtype) + 1 :]
        if setup.cache_dtype in SMALLER_CACHES
        else SMALLER_CACHES
    )
    yield [Change(f"keep the cache in {kind}", {"cache_dtype": kind}, changes_result=True) for kind in caches]
    if not current.ladder and not (source.files and source.words(setup.quantize)[0] == "-hf"):
        smaller = (
            each for each in source.quants if each in QUANTS and source.at(each).weight_bytes < current.weight_bytes
        )
        yield [Change(f"use {each.upper()}", {"quantize": each}, changes_result=True) for each in smaller]
    yield list(_shorter(request, current))
    if cluster.main.unified_bytes:
        yield larger_machines(cluster.main)
    elif (gpus := cluster.count("gpu")) and not request.settings.tensor_split:
        counts = range(gpus + 1, min(max(2 * gpus, MOST_GPUS // 2), MOST_GPUS) + 1)
        yield [Change(f"use {count} GPUs", {"on": request.on_gpus(count)}, adds_cards=True) for count in counts]


def _placed_anew(request: LlamaCppRequest, current: LlamaCppPrediction) -> Iterator[Change]:
    """Yield the placement that would be chosen without the user's own, and then with as much RAM as it takes."""
    cluster, quant, settings = request.cluster, current.setup.quantize, request.settings
    gpus = describe(cluster.replace(groups=tuple(group for group in cluster.groups if group.device.kind == "gpu")))
    powers = range(3, 12) if request.offload and not cluster.main.unified_bytes else ()
    listed = sum(device.capacity_bytes for device in cluster.devices("cpu"))
    more = [f"{gpus},cpu:{2**power}GiB".lstrip(",") for power in powers if 2**power * GiB > listed]
    if cluster.main.unified_bytes and request.offload and not listed:
        more = [f"{gpus},cpu"]
    for on in (None, *more):
        free = request.changed(on=on, **dict.fromkeys(PLACEMENT))
        if found := placed(free, quant):
            values = placement_values(found[0], request.source.id.blocks, cluster.count("gpu"))
            own = {name: getattr(found[0], name) for name in PLACEMENT if getattr(settings, name) is not None}
            if own.get("tensor_split", ...) is None:
                own["tensor_split"] = tuple(round(gpu.capacity_bytes / GiB, 2) for gpu in cluster.devices("gpu"))
            changes = ({"on": on} if on else {}) | values | own
            alters = found[0].cache_dtype != (settings.cache_dtype or "f16")
            yield Change("leave a part in RAM" if on else "place the layers anew", changes, changes_result=alters)
            return


def _shorter(request: LlamaCppRequest, current: LlamaCppPrediction) -> Iterator[Change]:
    setup = current.setup
    whole = described_setup(request, setup.quantize)
    longest = longest_context(request.source.at(setup.quantize), whole, request.cluster)
    if SHORTEST_CONTEXT <= longest < setup.max_model_len:
        values = {"max_model_len": longest // CELL_PADDING * CELL_PADDING}
        if request.settings.seq and setup.seq + setup.new_tokens > longest:
            values["seq"] = max(longest - setup.new_tokens, 1)
        yield Change(f"keep {longest:,} tokens of context", values, changes_result=True, changes_method=True)
