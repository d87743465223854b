"""The kernels that a card runs: the replay against the trace of the real model, and what the answers say."""

import pytest

import shardwise
from shardwise import Settings
from shardwise.spec.units import GiB
from tests.tiny import TINY_LLAMA, write_config

GROUPED = TINY_LLAMA | {"num_hidden_layers": 2, "num_attention_heads": 8, "hidden_size": 256}
EXPERTS = GROUPED | {"model_type": "mixtral", "num_local_experts": 8, "intermediate_size": 512}
TRAIN = {"task": "train", "seq": 512}
PROMPT = {"task": "generate", "seq": 512, "new_tokens": 2, "batch": 4}
DECODE = {"task": "generate", "seq": 2, "new_tokens": 3, "batch": 16}


def answer(model, on, **settings):
    return shardwise.estimate(model, Settings(**settings), on)


def codes(prediction):
    return {note.code for note in prediction.notes}


@pytest.mark.pinned
@pytest.mark.parametrize(
    ("config", "on", "settings"),
    [
        (GROUPED, "t4", TRAIN),
        (GROUPED, "t4", TRAIN | {"stack": "shardwise"}),
        (GROUPED, "t4", TRAIN | {"stack": "shardwise", "precision": "bf16-true", "recompute": "attention"}),
        (GROUPED, "a100", TRAIN | {"stack": "shardwise", "precision": "fp32"}),
        (GROUPED, "v100", PROMPT | {"attention": "flash"}),
        (GROUPED, "t4", PROMPT | {"stack": "shardwise"}),
        (GROUPED, "a100", PROMPT | {"padded": True}),
        (GROUPED, "t4", DECODE | {"new_tokens": 200, "stack": "shardwise"}),
        (GROUPED, "t4", DECODE | {"new_tokens": 200}),
        (EXPERTS, "a100", TRAIN | {"stack": "shardwise"}),
        (EXPERTS, "a100", DECODE),
        (EXPERTS, "a100", DECODE | {"stack": "shardwise"}),
    ],
)
def test_the_replay_and_the_trace_choose_alike(tmp_path, config, on, settings):
    folder = write_config(tmp_path, config)
    replayed, traced = (shardwise.estimate(folder, Settings(**settings), on, trace=trace) for trace in (False, True))
    assert replayed.peak_bytes == pytest.approx(traced.peak_bytes, rel=0.02)


def test_grouped_queries_hold_their_scores_on_a_t4_unless_the_keys_are_repeated():
    settings = {"task": "generate", "seq": 8192, "precision": "fp16"}
    stock, ours = (answer("llama-3.2-3b", "t4", stack=stack, **settings) for stack in ("transformers", "shardwise"))
    scores_bytes = 24 * 8192**2 * 4
    assert stock.peak_bytes - ours.peak_bytes > 2 * scores_bytes and not stock.fits and ours.fits
    assert ours.peak_bytes == pytest.approx(answer("llama-3.2-3b", "a100", **settings).peak_bytes, rel=0.02)
    assert "math-attention" in codes(stock) - codes(ours)


@pytest.mark.parametrize(
    ("model", "on", "settings", "expected"),
    [
        ("llama-2-7b", "t4", TRAIN, set()),  # every head has its own keys
        ("llama-2-7b", "t4", TRAIN | {"precision": "bf16", "stack": "shardwise"}, {"math-attention"}),
        ("llama-3.2-1b", "a100", TRAIN | {"precision": "fp32"}, {"math-attention"}),
        ("llama-3.2-1b", "v100", TRAIN | {"attention": "flash"}, {"no-flash", "math-attention"}),
        ("llama-3.2-1b", "v100", TRAIN | {"stack": "megatron"}, set()),
        ("llama-3.2-1b", "gpu:24GiB", TRAIN, set()),
        ("llama-3.2-1b", "h100", TRAIN, set()),
        ("llama-3.2-1b", "h100", {"task": "generate"}, {"cudnn-decoding"}),
        ("llama-3.2-1b", "h100", {"task": "generate", "stack": "shardwise"}, set()),
        ("llama-3.2-1b", "a100", {"task": "generate"}, set()),
        ("qwen3-30b-a3b", "8xh100", TRAIN | {"pp": 8}, {"fp32-experts", "expert-loop"}),
        ("qwen3-30b-a3b", "8xh100", TRAIN, set()),  # FSDP2 gathers them in 16 bits
        ("qwen3-30b-a3b", "8xh100", TRAIN | {"pp": 8, "stack": "shardwise"}, set()),
        ("qwen3-30b-a3b", "8xa100", TRAIN, {"expert-loop"}),
    ],
)
def test_a_trap_is_named_only_where_it_lies(model, on, settings, expected):
    traps = {"math-attention", "no-flash", "cudnn-decoding", "fp32-experts", "expert-loop", "not-modelled"}
    assert codes(answer(model, on, **settings)) & traps == expected


def test_transformers_5_17_copies_each_tokens_experts_in_decoding():
    settings = {"task": "generate", "seq": 16, "batch": 32}
    old, new, ours = (
        answer("mixtral-8x7b", "h200", stack=stack, **settings)
        for stack in ("transformers@5.17", "transformers", "shardwise")
    )
    copied_bytes = 32 * 2 * 3 * 4096 * 14336 * 2
    assert old.peak_bytes - new.peak_bytes == pytest.approx(copied_bytes, rel=0.01)
    assert ours.peak_bytes == new.peak_bytes
    assert "expert-copies" in codes(old) - codes(new) and old.stack == "transformers@5.17"


def test_experts_are_faster_in_16_bits_and_slower_in_a_loop():
    def seconds(stack, precision, seq):
        settings = {"task": "train", "pp": 8, "grad_accum": 32}
        return answer("qwen3-30b-a3b", "8xh100", **settings, seq=seq, stack=stack, precision=precision).step_seconds

    assert seconds("shardwise", "bf16-mixed", 4096) < 0.6 * seconds("transformers", "bf16-mixed", 4096)
    assert seconds("transformers", "fp16-true", 512) > 1.2 * seconds("transformers", "bf16-true", 512)


def test_the_answer_says_what_padding_adds():
    even, padded = (answer("llama-3.1-8b", "h100", task="generate", seq=8192, batch=16, padded=p) for p in (None, True))
    assert padded.peak_bytes - even.peak_bytes > 16 * 8192**2 * 0.99  # a boolean mask for each prompt
    (note,) = (note for note in even.notes if note.code == "padding")
    assert f"{(padded.peak_bytes - even.peak_bytes) / GiB:.1f} GiB" in note.text
    assert "padding" not in codes(padded)
