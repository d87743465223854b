"""The time of a data-parallel step under --shard none and optimizer, beside torch's DDP and ZeroRedundancyOptimizer.

python benchmarks/data_parallel.py [--on 2xcpu] [--rounds 15]

It uses only the public interface, so with PYTHONPATH set to another checkout's `src` it times that one.
"""

import argparse
import copy
import statistics
import time

import shardwise

# Many small tensors, where each collective's latency counts, and few large ones, where its bytes do.
MODELS = {
    "12 blocks of 128": {"num_hidden_layers": 12, "hidden_size": 128, "intermediate_size": 384},
    "4 blocks of 512": {"num_hidden_layers": 4, "hidden_size": 512, "intermediate_size": 1536},
}
VOCAB, SEQ = 2048, 32


def torch_step(model, ids, *, zero):
    import torch
    import torch.distributed as dist
    from torch.distributed.optim import ZeroRedundancyOptimizer

    wrapped = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    weights, options = list(model.parameters()), {"lr": 1e-5, "fused": True}
    if zero:
        optimizer = ZeroRedundancyOptimizer(weights, torch.optim.AdamW, parameters_as_bucket_view=True, **options)
    else:
        optimizer = torch.optim.AdamW(weights, **options)
    own = ids[dist.get_rank()][None].to(model.device)

    def step():
        loss = wrapped(input_ids=own, labels=own, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def timed_rounds(sizes, rounds):
    """Seconds of each trainer's steps. They take turns, so that a busy machine slows all alike."""
    import torch
    import torch.distributed as dist
    import transformers

    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=VOCAB, num_attention_heads=4, **sizes))
    ids, steps = torch.randint(VOCAB, (dist.get_world_size(), SEQ)), {}
    for shard, peer in (("none", "torch DDP"), ("optimizer", "torch DDP + ZeroRedundancyOptimizer")):
        settings = shardwise.Settings(dp=len(ids), shard=shard, batch=1, seq=SEQ, precision="fp32")
        engine = shardwise.parallelize(copy.deepcopy(model), settings)
        steps[peer] = torch_step(copy.deepcopy(model).to(engine.device), ids, zero=shard == "optimizer")
        steps[f"--shard {shard}"] = lambda engine=engine: engine.step(ids)
    seconds = {name: [] for name in steps}
    for _ in range(2 + rounds):
        for name, step in steps.items():
            dist.all_reduce(torch.zeros(1))
            start = time.perf_counter()
            step()
            if engine.device.type == "cuda":
                torch.cuda.synchronize()
            seconds[name].append(time.perf_counter() - start)
    return {name: samples[2:] for name, samples in seconds.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--on", default="2xcpu")
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    for label, sizes in MODELS.items():
        seconds = shardwise.launch(timed_rounds, sizes, options.rounds, on=options.on)[0]
        print(label)
        for name, samples in seconds.items():
            ratios = [own / peer for own, peer in zip(samples, seconds["torch DDP"], strict=True)]
            low, middle, high = statistics.quantiles(ratios)
            print(
                f"  {name:36} {1e3 * statistics.median(samples):6.0f} ms"
                f"  {middle:.2f} × torch DDP's time (quartiles {low:.2f} to {high:.2f})"
            )
