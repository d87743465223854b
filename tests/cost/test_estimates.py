"""Figures that can be checked on paper, and what must hold for any request."""

import json
import random
import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardwise.cost.predict import timeline
from shardwise.cost.spans import ZERO, Span, change
from shardwise.models.read import model_from_config
from shardwise.spec.kernel_choice import MAX_COPIED_EXPERT_BYTES
from shardwise.spec.layout import Layout
from shardwise.spec.units import GiB, MiB
from tests.cost.cases import FAMILIES, draw_case, predicted
from tests.tiny import write_config


def test_sharded_state_is_not_the_peak(cli):
    def ask(batch, seq):
        flags = f"--task train --on 4xcpu --shard full --optimizer adam --batch {batch} --seq {seq} --json"
        return cli("estimate", "tiny-llama", *flags.split()).json

    small, large = ask(1, 32), ask(16, 512)
    for answer in (small, large):
        device = answer["devices"][0]
        assert sum(device["state"].values()) == 723_200
        assert device["parts"]["temporaries"] >= 147_968  # a gathered block
        assert any("144.5 KiB a block" in line for line in answer["assumptions"])
    assert 723_200 + 147_968 < small["peak_bytes"] < large["peak_bytes"] / 10
    assert large["devices"][0]["parts"]["activations"] > 0


def test_a_large_vocabulary_shows_as_logits(cli, tmp_path):
    flags = ["--task", "train", "--lora", 4, "--seq", 512, "--json"]
    wide = cli("estimate", write_config(tmp_path, vocab_size=32768), "--on", "cpu:128MiB", *flags).json
    assert wide["devices"][0]["parts"]["logits"] == pytest.approx(3 * 64 * MiB, abs=64)
    assert any("--loss chunked" in fix["flags"] for fix in wide["fixes"])
    llama = cli("estimate", "llama-3-8b", "--on", "h100", *flags, "--seq", 4096, "--recompute", "full").json
    assert llama["devices"][0]["parts"]["logits"] == pytest.approx(3 * 2004 * MiB, rel=1e-4)


def test_only_visited_experts_count_as_flops(cli, tmp_path):
    folder = write_config(tmp_path, model_type="mixtral", num_local_experts=8, num_experts_per_tok=2)
    answer = cli("estimate", folder, "--task", "train", "--seq", 32, "--on", "cpu", "--json").json
    assert (answer["flops_per_token"], answer["parameters"]) == (1_683_456, 870_976)
    assert answer["devices"][0]["state"]["weights"] == 4 * 870_976


@pytest.mark.parametrize(
    ("directory", "stored_bytes", "tolerance"),
    [
        ("TheBloke--Llama-2-7B-AWQ", 3.62 * GiB, 0.002),  # from a report of its tensors
        ("Irfanuruchi--Llama-2-13B-Computer-Engineering", 7_201_770_923, 0.0001),  # from its safetensors index
    ],
)
def test_quantized_weights_have_their_published_size(cli, reference_data, directory, stored_bytes, tolerance):
    answer = cli(
        "estimate", reference_data / "configs" / directory, "--task", "generate", "--on", "h100", "--json"
    ).json
    assert answer["devices"][0]["state"]["weights"] == pytest.approx(stored_bytes, rel=tolerance)


def test_bitsandbytes_leaves_fused_experts_alone_and_says_so(cli):
    answer = cli("estimate", "mixtral-8x7b", "--task", "generate", "--on", "h200", "--quantize", "nf4", "--json").json
    assert answer["devices"][0]["state"]["weights"] > 2 * 32 * 8 * 3 * 4096 * 14336
    assert any("experts are not quantized" in line for line in answer["assumptions"])


def test_a_lora_target_that_matches_nothing_is_refused(cli):
    result = cli("estimate", "phi-4", "--task", "train", "--on", "h100", "--lora", 8, "--lora-targets", "q_proj")
    assert result.status == 2
    assert "qkv_proj" in result.err


def test_published_gpu_runs(cli, reference_data, tmp_path):
    errors = {}
    for line in (reference_data / "gpu-runs/memory.jsonl").read_text().splitlines():
        run = json.loads(line)
        answer = cli("estimate", write_config(tmp_path, run["config"]), *run["flags"].split(), "--json").json
        assert answer["fits"] != run.get("out_of_memory", False)
        if "peak_bytes" in run:
            errors.setdefault(run["set"], []).append(abs(answer["peak_bytes"] / run["peak_bytes"] - 1))
    assert max(map(statistics.median, errors.values())) <= 0.05


@st.composite
def requests(draw):
    config, workload, layout = draw_case(draw(st.sampled_from(FAMILIES)), random.Random(draw(st.integers(0, 10**6))))
    if workload.task == "train":
        pp = draw(st.sampled_from([1, 2]))
        virtual = draw(st.sampled_from([1, 2])) if pp > 1 and config["num_hidden_layers"] == 4 else 1
        layout = Layout(
            batch=layout.batch,
            dp=draw(st.sampled_from([1, 3])),
            tp=draw(st.sampled_from([1, 2])),
            pp=pp,
            virtual_stages=virtual,
            schedule="interleaved" if virtual > 1 else draw(st.sampled_from(["gpipe", "1f1b"])),
            grad_accum=draw(st.sampled_from([1, 2, 5])),
            shard=draw(st.sampled_from(["none", "optimizer", "gradients", "full"])),
            sequence_parallel=draw(st.booleans()),
            recompute=draw(st.sampled_from(["none", "attention", "full", 1])),
            loss=draw(st.sampled_from(["plain", "chunked"])),
        )
        workload = workload.replace(
            precision=draw(st.sampled_from([workload.precision, "bf16-master", "fp16-true"])),
            kernels=draw(st.sampled_from(["stock", "stock", "fused"])),
            quantize=draw(st.sampled_from([None, "nf4"])) if workload.lora else None,
        )
    return config, workload, layout, f"{layout.ranks}x{draw(st.sampled_from(['cpu:1GiB', 'a100']))}"


@given(requests())
def test_parts_sum_to_the_peak_and_none_is_negative(request):
    prediction = predicted(*request)
    for device in prediction.devices:
        assert sum(device.parts.values()) == device.peak_bytes == max(device.phases.values())
        assert min(*device.parts.values(), *device.state.values()) >= 0
        assert device.peak_bytes >= sum(device.state.values())
    moments = timeline(model_from_config(request[0]), prediction)
    assert max(sum(moment.parts.values()) for moment in moments) == prediction.tightest.peak_bytes
    assert min(min(moment.parts.values()) for moment in moments) >= 0


@given(requests())
def test_more_batch_never_needs_less_memory(request):
    """The exception is real: without gradients, a GPU copies each token's experts only while the batch is small."""
    config, workload, layout, on = request
    smaller, larger = predicted(*request), predicted(config, workload, layout.replace(batch=layout.batch + 1), on)
    may_copy = workload.task != "train" and "a100" in on and model_from_config(config).shape.has_experts
    copies_bytes = min(smaller.tightest.parts["temporaries"], MAX_COPIED_EXPERT_BYTES) if may_copy else 0
    assert larger.peak_bytes >= smaller.peak_bytes - copies_bytes


@given(st.lists(st.integers(-50, 50), min_size=1, max_size=6), st.integers(0, 5))
def test_a_repeated_span_is_the_span_replayed(changes, count):
    level = highest = 0
    for step in changes * count:
        level += step
        highest = max(highest, level)
    span = Span(ZERO, ZERO).then(*(change("cache", step) for step in changes)).repeated(count)
    assert (sum(span.peak), sum(span.net)) == (highest, level)
