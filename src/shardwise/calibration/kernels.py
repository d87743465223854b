"""Times the kinds of kernel that the time model knows, under the conditions of a real step.

Weights come from memory, not from a cache; outputs are newly allocated and kept for a while, as activations are.
"""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle, islice
from typing import NamedTuple

import torch
from torch.nn import functional

from shardwise.cost.profile import training_profile
from shardwise.meter.clock import sample, timed
from shardwise.models.read import model_from_config
from shardwise.spec.calibration import MOVED_PER_OUTPUT, Curve, Rates, matmul_size
from shardwise.spec.layout import Layout
from shardwise.spec.units import KiB, MiB
from shardwise.spec.workload import DType, Workload


class _AttentionSize(NamedTuple):
    sequences: int
    heads: int
    length: int
    head_dim: int


class _Scale(NamedTuple):
    """A scale holds the sizes that keep a kind of device busy for milliseconds."""

    width: int  # of the weight matrices
    tokens: tuple[int, ...]
    pool_bytes: int  # more than its caches hold
    sample_flops: float
    tensor_bytes: tuple[int, ...]
    attention: _AttentionSize


_SCALES = {
    "cpu": _Scale(
        width=768,
        tokens=(1, 4, 16, 64, 256, 1024),
        pool_bytes=96 * MiB,
        sample_flops=4e9,
        tensor_bytes=(64 * KiB, 512 * KiB, 4 * MiB, 48 * MiB),
        attention=_AttentionSize(sequences=1, heads=8, length=384, head_dim=64),
    ),
    "cuda": _Scale(
        width=4096,
        tokens=(1, 16, 128, 512, 2048, 8192),
        pool_bytes=256 * MiB,
        sample_flops=2e12,
        tensor_bytes=(32 * MiB, 128 * MiB),
        attention=_AttentionSize(sequences=2, heads=16, length=4096, head_dim=128),
    ),
}
_SLOW_SECONDS = 0.15  # a type that a CPU only emulates is not tried on larger sizes than take this long
_TRAINING_TOKENS = 16  # from here up, the backward products are timed too
_ATTENTION_PRODUCTS = 7  # two forward and five backward
_ADAM_PASSES = 7
_HOST_MODEL = {
    "model_type": "llama",
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 8,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "vocab_size": 64,
}
_HOST_TOKENS = 4

_Key = tuple[str, DType]


class _TimedKernel(NamedTuple):
    key: _Key
    size: float  # its place on a curve
    amount: float  # FLOPs, bytes or launches in one call
    call: Callable[[], object]


def measure_rates(device: torch.device, seconds: float) -> tuple[Rates, float]:
    """Measure a device's rates, and return them with the typical spread of their repeats.

    Trials take turns, so a hiccup spoils no single one.
    """
    host = _host(device)  # first: its imports are no part of `seconds`
    deadline = time.monotonic() + seconds
    trials = [host, *_elementwise(device), _update(device)]
    for trial in trials:
        trial.call()
    for dtype in _dtypes(device):
        trials += _products(device, dtype)
    samples: list[list[float]] = []
    while not samples or time.monotonic() < deadline:
        samples.append([timed(trial.call, device) for trial in trials])

    points: dict[_Key, dict[float, float]] = defaultdict(dict)
    spreads = []
    for trial, times in zip(trials, zip(*samples, strict=True), strict=True):
        middle = statistics.median(times)
        points[trial.key][trial.size] = trial.amount / middle
        spreads.append(statistics.pstdev(times) / middle)
    curves = {key: Curve(sizes=tuple(rates), rates=tuple(rates.values())) for key, rates in points.items()}
    rates = Rates(
        threads=torch.get_num_threads() if device.type == "cpu" else 1,
        matmul_flops={dtype: curves["matmul", dtype] for dtype in _dtypes(device)},
        attention_flops={dtype: curves["attention", dtype].rates[0] for dtype in _dtypes(device)},
        memory_bytes_per_s=curves["memory", "float32"],
        update_bytes_per_s=curves["update", "float32"].rates[0],
        launch_seconds=1 / curves["host", "float32"].rates[0],
    )
    return rates, statistics.median(spreads)


def upload_rate(device: torch.device) -> float:
    source = torch.zeros(_SCALES["cuda"].pool_bytes, dtype=torch.uint8).pin_memory()
    target = torch.empty_like(source, device=device)
    return source.numel() / statistics.median(sample(lambda: target.copy_(source, non_blocking=True), device))


def _dtypes(device: torch.device) -> tuple[DType, ...]:
    has_bf16 = device.type == "cpu" or torch.cuda.is_bf16_supported(including_emulation=False)
    return ("float32", "bfloat16", "float16") if has_bf16 else ("float32", "float16")


def _products(device: torch.device, dtype: DType) -> Iterator[_TimedKernel]:
    scale, kind = _SCALES[device.type], getattr(torch, dtype)
    first = torch.randn(scale.width, scale.width, device=device, dtype=kind)
    weights = [first.clone() for _ in range(scale.pool_bytes // first.nbytes)]
    turns, rate = cycle(weights), 0.0
    for tokens in scale.tokens:
        inputs = torch.randn(tokens, scale.width, device=device, dtype=kind)
        backward = tokens >= _TRAINING_TOKENS
        flops = 2 * tokens * first.numel() * (3 if backward else 1)
        if rate and flops / rate > _SLOW_SECONDS:
            break

        def layers(count: int, inputs: torch.Tensor = inputs, backward: bool = backward) -> object:
            kept = [functional.linear(inputs, weight) for weight in islice(turns, count)]
            if backward:
                kept += [product for weight in islice(turns, count) for product in (inputs @ weight, inputs.T @ inputs)]
            return kept

        rate = flops / min(sample(partial(layers, 1), device, warmup=0, repeats=2))
        count = max(1, min(len(weights), int(min(scale.sample_flops, rate * _SLOW_SECONDS / 4) / flops)))
        yield _TimedKernel(
            ("matmul", dtype), matmul_size(tokens, scale.width, scale.width), flops * count, partial(layers, count)
        )
    yield _attention(device, dtype, rate)


def _attention(device: torch.device, dtype: DType, matmul_flops: float) -> _TimedKernel:
    sequences, heads, length, head_dim = _SCALES[device.type].attention
    while (flops := _ATTENTION_PRODUCTS * sequences * heads * length**2 * head_dim) / matmul_flops > _SLOW_SECONDS:
        length //= 2
    shape = (sequences, heads, length, head_dim)
    inputs = [torch.randn(shape, device=device, dtype=getattr(torch, dtype), requires_grad=True) for _ in "qkv"]

    def attend() -> object:
        output = functional.scaled_dot_product_attention(inputs[0], inputs[1], inputs[2], is_causal=True)
        return torch.autograd.grad(output, inputs, output)

    attend()
    return _TimedKernel(("attention", dtype), 1, flops, attend)


def _elementwise(device: torch.device) -> Iterator[_TimedKernel]:
    """Yield trials of a gated activation and a residual sum: four kernels, two of whose outputs are kept."""
    scale = _SCALES[device.type]
    for size in scale.tensor_bytes:
        start = torch.randn(size // 4, device=device)
        rounds = max(1, min(scale.pool_bytes // (2 * size), 64))

        def chain(start: torch.Tensor = start, rounds: int = rounds) -> object:
            kept = []
            for _ in range(rounds):
                gate = functional.silu(start)
                kept += [gate, (gate * start + start) * 0.5]
            return kept

        yield _TimedKernel(("memory", "float32"), MOVED_PER_OUTPUT * size, 4 * MOVED_PER_OUTPUT * size * rounds, chain)


def _update(device: torch.device) -> _TimedKernel:
    scale = _SCALES[device.type]
    count = max(1, scale.pool_bytes // (2 * 4 * scale.width**2))
    weights = [torch.ones(scale.width, scale.width, device=device, requires_grad=True) for _ in range(count)]
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    optimizer = torch.optim.AdamW(weights, fused=True)
    return _TimedKernel(
        ("update", "float32"), 1, _ADAM_PASSES * sum(weight.nbytes for weight in weights), optimizer.step
    )


def _host(device: torch.device) -> _TimedKernel:
    """Make the trial of launch overhead: a step of a real model so small that all its time is the host's.

    That time is divided by the launches that the time model counts for the step.
    """
    import transformers

    shape = model_from_config(_HOST_MODEL).shape
    assert shape is not None
    workload = Workload(task="train", seq=_HOST_TOKENS, precision="fp32")
    profile = training_profile(shape, workload, Layout(), "cpu" if device.type == "cpu" else "gpu")
    segments = (profile.embedding, *profile.blocks, profile.head)
    launches = sum(kernel.launches for part in segments for kernel in (*part.forward_kernels, *part.backward_kernels))
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**_HOST_MODEL)).to(device)
    tokens = torch.zeros(1, _HOST_TOKENS, dtype=torch.long, device=device)

    def step() -> None:
        model(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
        model.zero_grad()

    return _TimedKernel(("host", "float32"), 1, launches, step)
