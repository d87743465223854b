"""`--lora-alpha` and `--lora-targets`, from the flag to the saved adapter."""

import json

import peft
import pytest
import torch

import shardwise
from tests.inference.folders import PROMPT, SHORT, reference
from tests.tiny import write_config

SMALL = "--on cpu --seq 16 --global-batch 2 --lr 0.01 --lora 4"
ESTIMATE = ("llama-3.1-8b", "--task", "train", "--on", "h100", "--seq", 512)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_alpha_and_the_ends_reach_the_adapter_and_alpha_is_fixed_on_resume(train, tmp_path):
    run, flags = tmp_path / "run", f"{SMALL} --lora-targets lm_head,embed_tokens,layers.1.self_attn.q_proj"
    assert "LoRA scale 8 (alpha 32 / rank 4)" in train(run, f"{flags} --lora-alpha 32 --steps 2").err
    refused = train(run, f"{flags} --lora-alpha 16 --steps 3 --resume", status=2)
    assert "--lora-alpha" in refused.err and "32" in refused.err
    train(run, "--steps 3 --resume")
    assert json.loads((run / "adapter_config.json").read_text())["lora_alpha"] == 32
    assert shardwise.checkpoint.inspect(run).parameters == 2 * 4 * (64 + 256) + 4 * (64 + 64)
    live = peft.AutoPeftModelForCausalLM.from_pretrained(run)
    tuned = shardwise.load(run, SHORT, "cpu")[0](PROMPT).logits
    torch.testing.assert_close(tuned, live(PROMPT).logits, atol=1e-4, rtol=0)
    with live.disable_adapter():
        assert (tuned - live(PROMPT).logits).abs().max() > 0.1


@pytest.mark.parametrize(
    ("flags", "scale", "warned"),
    [
        ("--lora 16", "0.5 (alpha 8 / rank 16)", False),
        ("--lora 64", "0.125 (alpha 8 / rank 64)", True),
        ("--lora 64 --lora-alpha 8", "0.125 (alpha 8 / rank 64)", False),
        ("--lora 64 --lora-alpha 128", "2 (alpha 128 / rank 64)", False),
    ],
)
def test_an_answer_shows_the_scale_and_warns_of_a_tiny_default(cli, flags, scale, warned):
    result = cli("estimate", *ESTIMATE, *flags.split())
    text = " ".join((result.out + result.err).split())
    assert (f"LoRA scale {scale}" in text, "--lora-alpha 64 makes the scale 1" in text) == (True, warned)


@pytest.mark.parametrize(
    ("flags", "words"),
    [("--lora 4 --lora-alpha 0", "above 0"), ("--lora 4 --lora-alpha nan", "above 0"), ("--lora-alpha 4", "no --lora")],
)
def test_a_bad_alpha_is_refused(cli, flags, words):
    result = cli("estimate", *ESTIMATE, *flags.split())
    assert (result.status, words in result.err) == (2, True)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_training_goes_on_from_an_adapter_with_a_grown_vocabulary(train, inputs, tmp_path):
    base = reference(inputs / "model")
    base.resize_token_embeddings(260)
    live = peft.get_peft_model(base, peft.LoraConfig(init_lora_weights=False))
    live.save_pretrained(tmp_path / "adapter")
    train(tmp_path / "run", "--on cpu --seq 16 --global-batch 2 --steps 1 --lr 1e-9", model=tmp_path / "adapter")
    torch.testing.assert_close(reference(tmp_path / "run")(PROMPT).logits, live(PROMPT).logits, atol=1e-4, rtol=0)


def test_the_export_has_the_alpha(cli, tmp_path):
    assert cli("plan", *ESTIMATE, "--lora", 16, "--lora-alpha", 32, "--export", tmp_path).status == 0
    config = peft.LoraConfig(**json.loads((tmp_path / "lora_config.json").read_text()))
    assert (config.r, config.lora_alpha) == (16, 32)


def test_a_target_that_matches_nothing_is_refused_in_a_traced_family(cli, tmp_path):
    folder = write_config(tmp_path, model_type="stablelm")
    flags = ("--task", "train", "--on", "cpu", "--seq", 8, "--lora", 4, "--lora-targets", "v_proj,nonsense.q_proj")
    result = cli("estimate", folder, *flags)
    assert (result.status, "unknown LoRA target 'nonsense.q_proj'" in result.err) == (2, True)


def test_a_run_keeps_its_config_changes_and_notices_another_base(cli, tmp_path):
    from tests.tiny import build
    from tests.training.runs import train_args, write_inputs

    run = write_inputs(tmp_path) / "run"
    assert cli(*train_args(tmp_path, run, f"{SMALL} --steps 1 --set rms_norm_eps=0.1")).status == 0
    assert shardwise.checkpoint.convert(run, tmp_path / "out").warnings == ()
    assert json.loads((tmp_path / "out/config.json").read_text())["rms_norm_eps"] == 0.1
    assert shardwise.load(run, SHORT, "cpu")[0].config.rms_norm_eps == 0.1
    build(seed=1).save_pretrained(tmp_path / "model")
    assert "trained on other weights" in shardwise.checkpoint.convert(run, tmp_path / "other").warnings[0]
