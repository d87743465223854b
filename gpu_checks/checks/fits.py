"""Fills the card: what is said to fit at `max_batch` and `max_seq` must run.

The argument names the allocator, whose fragmentation is measured there. Its cache grows into whatever is free, so what
it holds says little of what it needs: that is found by bisection, under a limit.
"""

import sys
from collections.abc import Callable, Iterable
from functools import partial

import shardwise
from gpu_checks import card
from gpu_checks.findings import finding, record
from shardwise import Hardware, Settings
from shardwise.api.requests import ModelLike
from shardwise.spec.errors import GpuMemoryError
from shardwise.spec.measurement import Measurement
from shardwise.spec.prediction import Prediction
from tests.tiny import TINY_LLAMA

BISECTIONS = 3
TRAIN = Settings(task="train", stack="shardwise", seq=32 if card.REHEARSING else 2048, recompute="none", loss="plain")
GENERATE = Settings(task="generate", stack="shardwise", seq=TRAIN.seq, new_tokens=4, prefill_chunk=0)
# Each takes the first of its models that fits. The first set-up is quick to build, so it is the one that is bisected.
SETUPS = {
    "full training": (("llama-3.2-1b", "smollm2-135m"), TRAIN),
    "LoRA": (("llama-3.1-8b", "llama-3.2-1b", "smollm2-135m"), TRAIN.replace(lora=16)),
    "generation": (("llama-3.2-3b", "smollm2-135m"), GENERATE),
}


def fullest(models: Iterable[ModelLike], settings: Settings, on: Hardware) -> tuple[ModelLike, Settings] | None:
    """Return the first model that fits, at its largest batch. A row can take a quarter of a card, so rows grow too."""
    for model in models:
        if batch := shardwise.estimate(model, settings, on).max_batch:
            full = settings.replace(batch=batch)
            return model, full.replace(seq=shardwise.estimate(model, full, on).max_seq)
    return None


def least_that_runs(run: Callable[[], object], low: int, high: int) -> tuple[int, int]:
    """Narrow down the allocator's memory that `run` needs, from above `low` and at most `high`."""
    for _ in range(BISECTIONS):
        card.start_afresh(middle := (low + high) // 2)
        try:
            run()
            high = middle
        except GpuMemoryError:
            low = middle
    return low, high


def check(name: str, said: Prediction, run: Callable[[], Measurement], *, bisect: bool) -> None:
    memory, measurement = said.devices[0], None
    with finding(f"{name} fills the card") as figures:
        figures |= {"batch": said.max_batch, "seq": said.workload.seq, "capacity_bytes": memory.capacity_bytes}
        card.start_afresh()
        measurement = run()
        peak, reserved = measurement.runs[0].peak_bytes[0], card.reserved_bytes()
        figures |= {"peak_bytes": peak, "predicted_bytes": said.peak_bytes, "reserved_bytes": reserved}
        if predicted := measurement.prediction and measurement.prediction.tokens_per_second:
            figures["speed_over_predicted"] = measurement.runs[0].tokens_per_second / predicted
        figures |= {"allowance": memory.allowance, "model": {"name": said.model.name, **said.workload.to_dict()}}
    if bisect and measurement:
        with finding(f"{name}: fragmentation", "measured") as figures:
            low, high = least_that_runs(run, peak, reserved)
            figures |= {"at_least_bytes": low - peak, "at_most_bytes": high - peak}
            figures |= {"assumed_bytes": memory.allowance.get("fragmentation", 0), "margin_bytes": memory.margin_bytes}
            figures["exceeds"] = low - peak > figures["assumed_bytes"] + memory.margin_bytes


def main(allocator: str) -> None:
    on = Hardware(on="cpu:12MiB" if card.REHEARSING else "gpu", allocator=allocator)
    answers = {}
    for name, (presets, settings) in SETUPS.items():  # all before CUDA starts, as a user's own answer would be
        if found := fullest([card.config_folder(TINY_LLAMA)] if card.REHEARSING else presets, settings, on):
            model, full = found
            # Forced, since to a later plan this process's own context is memory that is not free.
            run = partial(shardwise.measure, model, full, on, steps=1, force=True)
            answers[name] = shardwise.estimate(model, full, on), run
        else:
            record(f"{name} fills the card", "skipped", reason=f"not even {presets[-1]} fits this card")
    for index, (name, (said, run)) in enumerate(answers.items()):
        check(name, said, run, bisect=index == 0)


if __name__ == "__main__":
    main(sys.argv[1])
