"""Trains small models under the real DeepSpeed on CPU ranks, and reads each rank's allocator."""

import os

import shardwise
from shardwise.export.deepspeed import deepspeed_config
from shardwise.launcher.launch import LaunchConfig, launch
from shardwise.spec.layout import Layout
from shardwise.spec.workload import Lora, Workload
from shardwise.spec.zero import zero_config

STAGES = ("none", "optimizer", "gradients", "full")


def draw_case(rng, ranks, stage):
    """A config, a workload and a layout. DeepSpeed's sizes are to the model as they are to real ones."""
    hidden = rng.choice([64, 96, 128])
    config = {
        "model_type": rng.choice(["llama", "qwen2"]),
        "hidden_size": hidden,
        "intermediate_size": hidden * rng.choice([3, 4]),
        "num_hidden_layers": rng.choice([6, 8]),
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "vocab_size": hidden * rng.choice([8, 24]),
        "tie_word_embeddings": rng.random() < 0.3,
    }
    large = hidden * hidden * rng.choice([30, 60])  # 1e9 is to a hidden size of 4,096 as the latter
    sizes = {
        "reduce_bucket_size": rng.choice(["auto", large // 2]),
        "overlap_comm": rng.random() < 0.4,
        "sub_group_size": large,
        "stage3_prefetch_bucket_size": rng.choice(["auto", large // 20]),
        "stage3_param_persistence_threshold": "auto",
        "stage3_max_live_parameters": large,
        "stage3_max_reuse_distance": large,
    }
    workload = Workload(
        task="train",
        stack="deepspeed",
        seq=rng.choice([16, 64, 128]),
        precision=rng.choice(["bf16-master", "bf16-master", "fp32"]),
        lora=Lora(rank=8) if rng.random() < 0.2 else None,
        zero=zero_config(sizes, hidden),
    )
    offloads = {"none": [], "full": [("optimizer",), ("optimizer", "weights")]}.get(stage, [("optimizer",)])
    layout = Layout(
        dp=ranks,
        batch=rng.choice([1, 2]),
        grad_accum=rng.choice([1, 2]),
        shard=stage,
        recompute=rng.choice(["none", "full"]),
        offload=rng.choice(offloads) if offloads and rng.random() < 0.3 else (),
    )
    return config, workload, layout


def import_deepspeed():
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would be compiled first; gloo does the same
    return deepspeed


def _meter_each(rank, cases):
    import torch

    from shardwise.meter.memory import MemoryMeter, reference_kernels
    from tests.cost.cases import real_model

    os.environ |= {"LOCAL_RANK": "0", "RANK": str(rank.index), "WORLD_SIZE": str(cases[0][2].ranks)}
    if not torch.distributed.is_initialized():  # one rank has no group, and DeepSpeed wants one
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    deepspeed, found = import_deepspeed(), []
    for config, workload, layout in cases:
        model = real_model(config, workload, layout)
        settings = deepspeed_config(workload, layout) | {"gradient_clipping": 1.0, "zero_force_ds_cpu_optimizer": False}
        settings.pop("optimizer", None)  # its own would be compiled first, and has the same state
        for key in {"offload_optimizer", "offload_param"} & settings["zero_optimization"].keys():
            settings["zero_optimization"][key]["pin_memory"] = False
        optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], fused=True)
        engine = deepspeed.initialize(model=model, optimizer=optimizer, config=settings)[0]
        tokens = torch.randint(3, 100, (layout.batch, workload.seq))

        def step(mark=lambda phase: None, engine=engine, tokens=tokens, passes=layout.grad_accum):
            for _ in range(passes):
                mark("forward")
                loss = engine(input_ids=tokens, labels=tokens, use_cache=False).loss
                mark("backward")
                engine.backward(loss)
                del loss
                mark("optimizer")
                engine.step()

        with reference_kernels():
            step()
            step()  # ZeRO-3 prefetches once it has recorded the order of the modules
            with MemoryMeter(rank.device, holding=(engine, tokens)) as meter:
                step(meter.mark)
        found.append((meter.peak_bytes, meter.phases | {"rest": meter.start_bytes}))
        engine.destroy()
    return found


def measured_under_deepspeed(cases):
    """For each case, the fullest rank's peak and its peaks by phase. The cases must need equally many ranks."""
    readings = launch(_meter_each, cases, ranks=LaunchConfig(count=cases[0][2].ranks, isolate=True))
    return [max(ranks, key=lambda reading: reading[0]) for ranks in zip(*readings, strict=True)]


def beside_estimator():
    """Yield the name of each figure of DeepSpeed's own estimator, our bytes for it, and its own."""
    zero = import_deepspeed().runtime.zero

    def ours(shard, *offload):
        settings = shardwise.Settings(task="train", stack="deepspeed", shard=shard, offload=offload)
        found = shardwise.estimate("llama-3.1-8b", settings, on="8xh100,cpu:1TiB")
        return sum(found.devices[0].state.values()), found.devices[-1].peak_bytes, found.parameters

    node = {"num_gpus_per_node": 8, "additional_buffer_factor": 1}
    for offload in ((), ("optimizer",)):
        gpu, _, count = ours("gradients", *offload)
        _, theirs = zero.stage_1_and_2.estimate_zero2_model_states_mem_needs(count, cpu_offload=bool(offload), **node)
        yield " ".join(("ZeRO-2", *offload)) + ": GPU", gpu, theirs
    for offload in ((), ("optimizer",), ("optimizer", "weights")):
        gpu, ram, count = ours("full", *offload)
        flags = {"cpu_offload": bool(offload), "cpu_offload_params": "weights" in offload}
        their_ram, theirs, _ = zero.stage3.estimate_zero3_model_states_mem_needs(count, 0, **flags, **node)
        yield " ".join(("ZeRO-3", *offload)) + ": GPU", gpu, theirs
        if offload:
            yield " ".join(("ZeRO-3", *offload)) + ": RAM", ram, their_ram
