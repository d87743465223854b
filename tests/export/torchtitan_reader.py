"""Reads jobs from stdin with torchtitan's own parser, splits each hollow model as it would, and prints the result."""

import copy
import json
import sys

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torch.testing._internal.distributed.fake_pg import FakeStore

torch._utils._get_available_device_type = lambda: "cpu"  # it asks once, as it is imported

from torchtitan.config import ConfigManager  # noqa: E402
from torchtitan.distributed import ParallelDims  # noqa: E402
from torchtitan.protocols.model_converter import _registry_model_converter_cls  # noqa: E402
from torchtitan.protocols.train_spec import get_train_spec  # noqa: E402


def read(job):
    config = ConfigManager().parse_args(job["arguments"])
    spec, degrees = get_train_spec(config.model.name), config.parallelism
    assert set(config.model.converters) <= set(_registry_model_converter_cls)
    args = copy.deepcopy(spec.model_args[config.model.flavor])
    args.update_from_config(config)
    with torch.device("meta"):
        model = spec.model_cls(args)
    found = {
        "config": config.to_dict(),
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "rope_theta": args.rope_theta,
        "norm_eps": args.norm_eps,
    }
    if not job.get("split"):
        return found
    ranks = int(job["env"]["WORLD_SIZE"])
    dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    dims = ParallelDims(
        dp_replicate=degrees.data_parallel_replicate_degree,
        dp_shard=degrees.data_parallel_shard_degree,
        cp=degrees.context_parallel_degree,
        tp=degrees.tensor_parallel_degree,
        pp=degrees.pipeline_parallel_degree,
        ep=degrees.expert_parallel_degree,
        etp=degrees.expert_tensor_parallel_degree,
        world_size=ranks,
    )
    dims.build_mesh()
    if dims.pp_enabled:
        device, loss = torch.device("cpu"), spec.build_loss_fn(config)
        schedule, parts, _, _ = spec.pipelining_fn(model, dims, config, device, args, spec.parallelize_fn, loss)
        found["micro_batches"] = schedule._n_microbatches
    else:
        parts = [spec.parallelize_fn(model, dims, config)]
    found |= {
        "blocks": [[int(name) for name in part.layers] for part in parts],
        "fsdp": isinstance(parts[0], FSDPModule),
    }
    dist.destroy_process_group()
    return found


if __name__ == "__main__":
    print(json.dumps([read(job) for job in json.load(sys.stdin)]))
