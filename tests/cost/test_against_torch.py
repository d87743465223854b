"""The replay against the CPU allocator and torch's FLOP counter, under a plain transformers loop."""

import random
import statistics

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from shardwise.meter.memory import reference_kernels
from shardwise.spec.layout import Layout
from shardwise.spec.workload import Lora, Workload
from tests.cost.cases import (
    ALL_FAMILIES,
    FAMILIES,
    UNUSUAL_FAMILIES,
    draw_case,
    draw_config,
    measured,
    predicted,
    real_model,
)
from tests.tiny import TINY_LLAMA


def error(config, workload, layout):
    return abs(predicted(config, workload, layout).peak_bytes / measured(config, workload, layout).peak_bytes - 1)


@pytest.mark.pinned
def test_drawn_cases_match_the_allocator():
    errors = {}
    for seed, family in enumerate(FAMILIES * 2):
        config, workload, layout = draw_case(family, random.Random(f"test {seed}"))
        errors[family, seed] = error(config, workload.replace(seq=min(workload.seq, 33)), layout)
    assert {case: size for case, size in errors.items() if size > 0.02} == {}
    assert statistics.median(errors.values()) < 0.001


@pytest.mark.pinned
@pytest.mark.parametrize("task", ["train", "generate"])
def test_hybrids_and_multimodal_models_match_the_allocator(task):
    errors = {}
    for family in UNUSUAL_FAMILIES:
        config, workload, layout = draw_case(family, random.Random(f"test {family} {task}"), tasks=[task])
        errors[family] = error(config, workload.replace(seq=min(workload.seq, 16)), layout)
    assert {family: size for family, size in errors.items() if size > 0.05} == {}
    assert statistics.median(errors.values()) < 0.002


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("precision", ["fp32", "bf16-mixed"])
def test_each_phase_matches_under_accumulation(tied, precision):
    config = TINY_LLAMA | {"tie_word_embeddings": tied, "vocab_size": 1000}
    case = (
        config,
        Workload(task="train", seq=16, precision=precision, stack="transformers"),
        Layout(batch=2, grad_accum=3),
    )
    assert predicted(*case).devices[0].phases == pytest.approx(measured(*case).phases, rel=0.005)


def product_flops(counter):
    """Leave out the recurrent mixers' depthwise convolutions, which are no matrix products."""
    return sum(flops for op, flops in counter.get_flop_counts()["Global"].items() if "convolution" not in str(op))


@pytest.mark.pinned
@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_flops_equal_the_flop_counter(family):
    rng = random.Random(family)
    config = draw_config(family, rng)
    lora = Lora(rank=4) if rng.random() < 0.3 and "num_experts_per_tok" not in config else None
    ids = torch.randint(3, 100, (1, 12))
    workload = Workload(task="train", seq=12, precision="fp32", attention="eager", lora=lora)
    with reference_kernels():  # a second thread would only spin
        model = real_model(config, workload, Layout(), experts_implementation="eager")
    for task in ("train", "forward"):
        if task != "train":  # under no_grad, the counter's hooks fail on a view of a parameter
            model.eval().requires_grad_(False)
        with reference_kernels(), FlopCounterMode(display=False) as counter:
            loss = model(input_ids=ids, labels=ids).loss
            if task == "train":
                loss.backward()
        prediction = predicted(config, workload.replace(task=task), Layout())
        assert prediction.flops_per_token == round(product_flops(counter) / 12)


@pytest.mark.parametrize("family", ["llama", "gpt_bigcode", "falcon", "deepseek_v3", "gemma3_text"])
def test_the_cache_is_as_large_as_the_real_one(family):
    config = draw_config(family, random.Random(family)) | {"sliding_window": 4096}
    workload = Workload(task="generate", seq=9, new_tokens=3, precision="bf16-true")
    output = real_model(config, workload, Layout())(input_ids=torch.randint(3, 100, (2, 12)))
    cache = output.get("cache") or output.get("past_key_values")
    real = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)
    assert predicted(config, workload, Layout(batch=2)).kv_cache_bytes == real
