"""allamo's files, in both directions."""

import hashlib
import json

import pytest
import torch
import torch.distributed.checkpoint as dcp

from shardwise import checkpoint
from tests import tiny
from tests.checkpoint.samples import (
    MODEL_ARGS,
    allamo_state,
    contents,
    cut,
    flip,
    logits,
    pretrained,
    same_state,
    write_allamo,
)

YARN = {"rope_type": "yarn", "factor": 4.0}


@pytest.mark.parametrize(
    ("args", "config"),
    [
        ({"head_size": 24, "rope_freq_base": 500}, {"head_dim": 24, "rope_theta": 500}),
        ({"rope_freq_scale": 2.0}, {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}),
        ({"rope_scaling": YARN}, {"rope_scaling": YARN | {"original_max_position_embeddings": 512}}),
        ({"bias": True, "norm_eps": None}, {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 1e-5}),
        ({"sliding_window": 5, "rope_scaling": {}}, {"model_type": "mistral", "sliding_window": 5}),
        ({"act_fn": "gelu_tanh"}, {"hidden_act": "gelu_pytorch_tanh"}),
    ],
    ids=str,
)
def test_settings_carry_over_and_a_round_trip_is_bit_equal(tmp_path, args, config):
    model = tiny.build(**config)
    source = write_allamo(tmp_path / "theirs", model, prefix="_orig_mod.", **args)
    checkpoint.convert(source, tmp_path / "hf")
    assert torch.equal(logits(pretrained(tmp_path / "hf")), logits(model))
    checkpoint.convert(tmp_path / "hf", tmp_path / "ours", to="allamo")
    assert same_state(torch.load(tmp_path / "ours" / "model_ckpt.pt", weights_only=True), allamo_state(model))
    checkpoint.convert(tmp_path / "ours", tmp_path / "again")
    assert torch.equal(logits(pretrained(tmp_path / "again")), logits(model))


def test_the_config_written_is_allamos(sharded, tmp_path):
    checkpoint.convert(sharded, tmp_path / "out", to="allamo")
    config = json.loads((tmp_path / "out" / "config_ckpt.json").read_text())
    assert config["model_args"] == MODEL_ARGS | {"model_type": "bielik2", "rope_scaling": {}, "act_fn": "silu"}
    assert config["checkpoint_md5sum"] == hashlib.md5((tmp_path / "out" / "model_ckpt.pt").read_bytes()).hexdigest()


def test_ties_and_partial_biases_are_spelled_out(tmp_path):
    model = tiny.build(model_type="qwen2", tie_word_embeddings=True)
    model.save_pretrained(tmp_path / "qwen")
    checkpoint.convert(tmp_path / "qwen", tmp_path / "allamo", to="allamo")
    checkpoint.convert(tmp_path / "allamo", tmp_path / "llama")
    torch.testing.assert_close(logits(pretrained(tmp_path / "llama")), logits(model), atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    "args",
    [
        {"qk_norm": True},
        {"attn_output_gate": True},
        {"exclusive_self_attention": True},
        {"gated_mlp": False},
        {"act_fn": "xielu"},
        {"rope_scaling": {"rope_type": "spiral", "factor": 2}},
        {"sliding_window": 8, "bias": True},
    ],
    ids=str,
)
def test_what_llama_cannot_express_is_refused_by_name(cli, llama, tmp_path, args):
    source = write_allamo(tmp_path / "source", llama, **args)
    result = cli("checkpoint", "convert", source, tmp_path / "out")
    assert (result.status, f"`{next(iter(args))}`" in result.err) == (2, True)
    assert not (tmp_path / "out").exists()
    assert cli("checkpoint", "verify", source).status == 0


@pytest.mark.parametrize(
    ("config", "name"),
    [
        ({"model_type": "gpt_neox"}, "model_type"),
        ({"hidden_act": "relu2"}, "hidden_act"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "rope_scaling"),
        ({"rope_scaling": YARN | {"attention_factor": 2.0}}, "attention_factor"),
    ],
)
def test_what_allamo_cannot_express_is_refused_by_name(cli, tmp_path, config, name):
    tiny.build(num_hidden_layers=1, **config).save_pretrained(tmp_path / "source")
    result = cli("checkpoint", "convert", tmp_path / "source", tmp_path / "out", "--to", "allamo")
    assert (result.status, f"`{name}`" in result.err) == (2, True)


def test_wrappers_go_from_the_optimizer_too_and_the_source_stays(cli, llama, tmp_path):
    source = write_allamo(tmp_path / "source", llama, "epoch_2", prefix="module._orig_mod.", qk_norm=True).parent
    name, moments = "layers.0._orig_mod.ffn_norm.weight", {"step": torch.tensor(9.0), "exp_avg": torch.rand(64)}
    optimizer = {"state": {name: moments}, "param_groups": [{"lr": 0.1, "params": [name]}]}
    torch.save(optimizer, source / "optimizer_epoch_2.pt")
    before = contents(source)
    assert "would change the source" in cli("checkpoint", "convert", source, source, "--to", "allamo").err
    assert cli("checkpoint", "convert", source, tmp_path / "out", "--to", "allamo").status == 0
    assert contents(source) == before
    assert same_state(torch.load(tmp_path / "out" / "model_epoch_2.pt", weights_only=True), allamo_state(llama))
    saved = torch.load(tmp_path / "out" / "optimizer_epoch_2.pt", weights_only=True)
    assert saved["param_groups"] == [{"lr": 0.1, "params": ["layers.0.ffn_norm.weight"]}]
    assert same_state(saved["state"]["layers.0.ffn_norm.weight"], moments)
    assert checkpoint.inspect(tmp_path / "out").step == 100
    optimizer["state"]["layers.0.ffn_norm.weight"] = moments
    torch.save(optimizer, source / "optimizer_epoch_2.pt")
    assert "collide" in cli("checkpoint", "convert", source, tmp_path / "other", "--to", "allamo").err


@pytest.mark.parametrize("damage", [cut, flip, lambda path: path.unlink()])
def test_a_replaced_file_is_kept_and_offered_when_the_new_one_is_damaged(cli, sharded, tmp_path, damage):
    old, out = tiny.build(seed=1), tmp_path / "out"
    main = write_allamo(out, old, md5=True)
    torch.save({"state": {}}, out / "optimizer_ckpt.pt")
    before = contents(out)
    assert cli("checkpoint", "convert", sharded, out, "--to", "allamo").status == 0
    assert all((out / f"{name}.prev").read_bytes() == content for name, content in before.items())
    assert not (out / "optimizer_ckpt.pt").exists()  # it was the old model's
    damage(main)
    for place in (out, main):
        result = cli("checkpoint", "verify", place)
        assert (result.status, "model_ckpt.pt.prev" in result.out) == (1, True)
    assert f"use {main}.prev" in cli("checkpoint", "convert", out, tmp_path / "hf").err
    checkpoint.convert(f"{main}.prev", tmp_path / "hf")
    assert torch.equal(logits(pretrained(tmp_path / "hf")), logits(old))


def test_a_folder_gives_its_newest_and_all_are_verified(llama, tmp_path):
    early = write_allamo(tmp_path, llama, "epoch_1", step=10, md5=True)
    write_allamo(tmp_path, llama, "ckpt", step=20)
    assert checkpoint.inspect(tmp_path).step == 20
    checks = {file.path: file.checked for file in checkpoint.verify(tmp_path).files}
    assert (checks[str(early)], checks[str(tmp_path / "model_ckpt.pt")]) == ("md5", "crc32")
    torch.save(allamo_state(tiny.build(seed=1)), early)  # a sound file, but not the recorded one
    (problem,) = checkpoint.verify(tmp_path).problems
    assert (problem.file, "MD5" in problem.message) == (str(early), True)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_distributed_checkpoints_and_pickled_configs(llama, tmp_path):
    source = tmp_path / "source"
    state = allamo_state(llama) | {"layers.0.attention.bias": torch.ones(4, 4), "rotary_emb.inv_freq": torch.ones(8)}
    dcp.save({"model": state}, checkpoint_id=source / "model_ckpt")
    torch.save({"model_args": MODEL_ARGS, "iter_num": 3}, source / "config_ckpt.pt")
    assert checkpoint.verify(source).ok
    checkpoint.convert(source, tmp_path / "hf")
    assert torch.equal(logits(pretrained(tmp_path / "hf")), logits(llama))
    cut(source / "model_ckpt" / "__0_0.distcp")
    assert "__0_0.distcp is cut short" in checkpoint.verify(source).problems[0].message
