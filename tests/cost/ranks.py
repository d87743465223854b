"""Freshly drawn splits of small models, and each real rank's peak memory under them."""

from functools import partial

import numpy as np

from shardwise.hardware.cluster import resolve_cluster
from shardwise.launcher.launch import LaunchConfig, launch
from shardwise.models.read import model_from_config
from shardwise.search.validity.layout import layout_problems
from shardwise.spec.layout import Layout
from shardwise.spec.workload import Lora, Workload
from tests.cost.cases import FAMILIES, draw_config

AXES = [("ep",), ("cp",), ("offload",), ("cp", "ep"), ("ep", "offload"), ("cp", "ep", "offload")]
EXPERT_FAMILIES = ("mixtral", "qwen3_moe", "gpt_oss", "deepseek_v3", "glm4_moe")


def draw_split(rng, dp, tp, pp, family=None):
    """A config, a workload and a layout that shardwise runs."""
    while True:
        config = draw_config(family or rng.choice([*FAMILIES, *["llama"] * 8]), rng)
        config |= {"num_hidden_layers": rng.choice([4, 5])}
        schedule = rng.choice(["gpipe", "1f1b", "1f1b", "interleaved"]) if pp > 1 else "1f1b"
        workload = Workload(
            task="train",
            seq=rng.choice([16, 32, 64]),
            precision=rng.choice(["fp32", "fp32", "fp32", "bf16-mixed", "bf16-true", "bf16-master"]),
            optimizer_impl=rng.choice(["fused", "foreach"]),
            lora=Lora(rank=8) if rng.random() < 0.2 else None,
        )
        layout = Layout(
            dp=dp,
            tp=tp,
            pp=pp,
            batch=rng.choice([1, 2]),
            grad_accum=rng.choice([1, 2, 4]),
            shard=rng.choice(["none", "optimizer", "gradients", "full", "full"]) if dp > 1 else "none",
            sequence_parallel=tp > 1 and rng.random() < 0.5,
            schedule=schedule,
            virtual_stages=2 if schedule == "interleaved" else 1,
            recompute=rng.choice(["none", "none", "full", "attention", 2]),
            loss=rng.choice(["plain", "chunked"]),
        )
        if layout.shard in ("gradients", "full") and layout.grad_accum > 1:
            layout = layout.replace(defer_reduce=rng.random() < 0.4)
        cluster = resolve_cluster(f"{layout.ranks}xcpu:1GiB", "train")
        if not layout_problems(model_from_config(config), workload, layout, cluster, to_run=True):
            return config, workload, layout


def draw_axes(rng, ranks, axes):
    """As `draw_split`, over so many ranks, with each of `axes`: any of cp, ep and offload."""
    degrees = [n for n in (2, 4, 8) if ranks % n == 0]
    while True:
        cp = rng.choice(degrees) if "cp" in axes else 1
        tp, pp = (rng.choice([1, 1, 2]) for _ in range(2))
        if ranks % (cp * tp * pp):
            continue
        family = rng.choice(EXPERT_FAMILIES) if "ep" in axes else None
        config, workload, layout = draw_split(rng, ranks // (cp * tp * pp), tp, pp, family)
        layout = layout.replace(cp=cp, ep=rng.choice(degrees) if family else 1)
        if layout.dp == 1 < cp:
            layout = layout.replace(shard=rng.choice(["none", "optimizer", "gradients", "full"]))
        if "offload" in axes:
            layout = layout.replace(offload=(rng.choice(["optimizer", "weights"]),), defer_reduce=False)
        workload, cluster = workload.replace(seq=workload.seq * cp), resolve_cluster(f"{ranks}xcpu:1GiB", "train")
        if not layout_problems(model_from_config(config), workload, layout, cluster, to_run=True):
            return config, workload, layout


def _route_evenly(ep, experts, inputs):
    """Give every expert as many picks, as the prediction assumes. The array is unseen by the meter and by autograd."""
    picks = inputs[1].numpy()
    picks[:] = np.arange(picks.size).reshape(picks.shape) % (experts.num_experts * ep)


def _meter_each(rank, cases):
    import torch

    from shardwise.engine.build import EngineConfig, build_engine
    from shardwise.engine.micro_batches import Batch
    from shardwise.meter.memory import MemoryMeter, reference_kernels
    from shardwise.modeling.compat import is_routed_experts

    found = []
    for config, workload, layout in cases:
        engine = build_engine(
            EngineConfig(model=model_from_config(config), workload=workload, layout=layout), rank.device
        )
        for module in filter(is_routed_experts, engine.model.modules()) if layout.ep > 1 else ():
            module.register_forward_pre_hook(partial(_route_evenly, layout.ep), prepend=True)
        tokens = torch.randint(3, 100, (layout.global_batch, workload.seq), generator=torch.Generator().manual_seed(0))
        with reference_kernels():
            engine.step(Batch(input_ids=tokens))
            with MemoryMeter(rank.device, holding=(engine, tokens)) as meter:
                engine.on_phase = meter.mark
                engine.step(Batch(input_ids=tokens))
        found.append((meter.peak_bytes, meter.phases))
    return found


def measured_on_ranks(cases):
    """For each case, each rank's peak and its peaks by phase. The cases must need equally many ranks."""
    return list(zip(*launch(_meter_each, cases, ranks=LaunchConfig(count=cases[0][2].ranks)), strict=True))


def rank_errors(prediction, readings):
    return [
        prediction.devices[rank // prediction.devices[0].ranks].peak_bytes / peak - 1
        for rank, (peak, _) in enumerate(readings)
    ]
