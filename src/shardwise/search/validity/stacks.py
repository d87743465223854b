"""Refuses what a stack does not have, so that it is never approximated in silence."""

from collections.abc import Iterator

from shardwise.search.validity.problem import Problem, one_of
from shardwise.spec.hardware import Cluster, Device
from shardwise.spec.layout import Layout
from shardwise.spec.stack import STACKS, Feature
from shardwise.spec.workload import Workload


def stack_problems(workload: Workload, layout: Layout, cluster: Cluster) -> Iterator[Problem]:
    asked: dict[Feature, tuple[object, str]] = {
        "fp8": (workload.fp8, "--fp8"),
        "compile": (workload.compile, "--compile"),
        "offload weights": ("weights" in layout.offload, "--offload weights"),
        "offload activations": ("activations" in layout.offload, "--offload activations"),
        "recompute attention": (layout.recompute == "attention", "--recompute attention"),
        "recompute selective": (layout.recompute == "selective", "--recompute selective"),
        "shard optimizer": (layout.shard == "optimizer", "--shard optimizer"),
        "tp alone": (layout.tp > 1 and not layout.sequence_parallel, "--no-sequence-parallel"),
        "loss tiled": (layout.loss == "tiled", "--loss tiled"),
    }
    for feature, (is_asked, flag) in asked.items():
        if is_asked and feature not in workload.facts.features:
            able = [
                f"--stack {name}"
                for name, stack in STACKS.items()
                if feature in stack.features and "@" not in name and not stack.server
            ]
            yield Problem(
                message=f"the {workload.stack} stack has no {flag}", hint=f"leave it out, or use {one_of(able)}"
            )
    if layout.cp > 1 and workload.facts.layers.context == "ring" and workload.attention == "eager":
        yield Problem(
            message=f"the {workload.stack} stack has --cp only with fused attention",
            hint="use --attention flash, or --cp 1",
        )
    if layout.offload and cluster.main.unified_bytes:
        yield Problem(
            message=f"--offload saves nothing on the {cluster.main.name}: its memory is the host's RAM",
            hint="use --offload none",
        )
    if workload.zero:
        yield from _zero_problems(workload, layout)
    if workload.fp8 and (workload.precision == "fp32" or workload.quantize):
        yield Problem(message="--fp8 casts 16-bit weights", hint="use --precision bf16-mixed, and no --quantize")
    if workload.fp8 and (device := _without_fp8(cluster)):
        yield Problem(
            message=f"--fp8 needs FP8 units, and {device.name} has none",
            hint="leave it out, or use Ada, Hopper, Blackwell or MI300 cards",
        )


def _without_fp8(cluster: Cluster) -> Device | None:
    """Return a device that is known to have no FP8 units."""
    known = (device for device in cluster.computing if device.fp16_flops or device.kind == "cpu")
    return next((device for device in known if not device.fp8_flops), None)


def _zero_problems(workload: Workload, layout: Layout) -> Iterator[Problem]:
    lacking = {
        "--tp": layout.tp > 1,
        "--pp": layout.pp > 1,
        "--ep": layout.ep > 1,
        "--dp-replicate": layout.dp_replicate > 1,
        "--defer-reduce": layout.defer_reduce,
    }
    for flag in (flag for flag, is_asked in lacking.items() if is_asked):
        yield Problem(
            message=f"the {workload.stack} stack is ZeRO alone, and has no {flag}",
            hint="leave it out, or use --stack transformers or --stack megatron",
        )
    if workload.precision != "fp32" and not workload.master_weights:
        yield Problem(
            message=f"DeepSpeed trains 16-bit weights with an fp32 copy, and not as {workload.precision}",
            hint=f"use --precision {workload.precision[:4]}",
        )
