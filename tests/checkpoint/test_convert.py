"""`convert`, judged by what transformers, peft and safetensors load from its output."""

import copy
import hashlib
import json

import peft
import pytest
import safetensors.torch
import torch
from safetensors import safe_open
from torch import nn

from shardwise import InputError, checkpoint
from shardwise.checkpoint.store.run_folder import RunFolder
from shardwise.checkpoint.store.saved_step import SavedStep
from tests import tiny
from tests.checkpoint.samples import contents, edit_json, flip, logits, pretrained, same_state, write_bin

INDEX = "model.safetensors.index.json"
GPT2 = {"model_type": "gpt2", "n_embd": 32, "n_layer": 2, "n_head": 2, "vocab_size": 100}


def keys(path):
    with safe_open(path, "pt") as file:
        return set(file.keys())


def test_resharding_keeps_the_logits_the_tokenizer_and_the_source(cli, llama, sharded, tmp_path):
    (sharded / "tokenizer.json").write_text("{}")
    before, out = contents(sharded), tmp_path / "new" / "out"
    result = cli("checkpoint", "convert", sharded, out, "--max-shard-size", "60KB", "--json")
    assert (result.status, result.json["bytes"]) == (0, 723_200)
    assert torch.equal(logits(pretrained(out)), logits(llama))
    index = json.loads((out / INDEX).read_text())
    assert index["metadata"]["total_size"] == 723_200
    for shard in out.glob("*.safetensors"):
        assert keys(shard) == {name for name, file in index["weight_map"].items() if file == shard.name}
        assert shard.stat().st_size <= 60_000 or len(keys(shard)) == 1
    assert (out / "tokenizer.json").read_text() == "{}"
    assert contents(sharded) == before


@pytest.mark.parametrize("exists", [False, True])
def test_the_same_files_are_written_without_waiting_for_the_disk(cli, sharded, tmp_path, monkeypatch, exists):
    flushed = []
    monkeypatch.setattr("os.fsync", flushed.append)
    if exists:
        (tmp_path / "quick").mkdir()
    assert cli("checkpoint", "convert", sharded, tmp_path / "quick", "--no-flush").status == 0
    assert not flushed
    assert cli("checkpoint", "convert", sharded, tmp_path / "safe").status == 0
    assert flushed
    assert contents(tmp_path / "quick") == contents(tmp_path / "safe")


def test_a_missing_index_is_rebuilt(cli, llama, sharded, tmp_path):
    (sharded / INDEX).unlink()
    assert "no index" in cli("checkpoint", "inspect", sharded).out
    (tmp_path / "out").mkdir()
    assert cli("checkpoint", "convert", sharded, tmp_path / "out").status == 0
    assert json.loads((tmp_path / "out" / INDEX).read_text())["weight_map"].keys() == llama.state_dict().keys()
    assert torch.equal(logits(pretrained(tmp_path / "out")), logits(llama))


def test_a_cast_rounds_as_torch_does_and_never_overflows(llama, sharded, tmp_path):
    checkpoint.convert(sharded, tmp_path / "out", dtype="bf16")
    cast = pretrained(tmp_path / "out")
    assert cast.dtype == torch.bfloat16
    assert same_state(cast.state_dict(), {name: value.bfloat16() for name, value in llama.state_dict().items()})
    torch.save({"big": torch.tensor([1e6]), "ids": torch.tensor([70_001])}, tmp_path / "big.pt")
    with pytest.raises(InputError, match="fp16 cannot hold"):
        checkpoint.convert(tmp_path / "big.pt", tmp_path / "fp16", dtype=torch.float16)
    checkpoint.convert(tmp_path / "big.pt", tmp_path / "bf16", dtype="bfloat16")
    assert safetensors.torch.load_file(tmp_path / "bf16" / "model.safetensors")["ids"].tolist() == [70_001]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bf16", "big.pt", "out", "source"]


def test_a_loops_own_file_converts_with_a_config(cli, llama, sharded, tmp_path):
    state = {f"_orig_mod.{name}": value for name, value in llama.state_dict().items()}
    torch.save(
        {"model": state, "optimizer": {"state": {0: {"m": torch.ones(5)}}}, "iter_num": 42}, tmp_path / "ckpt.pt"
    )
    found = cli("checkpoint", "inspect", tmp_path / "ckpt.pt", "--json").json
    assert [found[key] for key in ("format", "step", "parameters", "optimizer_bytes")] == ["torch", 42, 180_800, 20]
    assert "--config" in cli("checkpoint", "convert", tmp_path / "ckpt.pt", tmp_path / "bare").out
    assert cli("checkpoint", "convert", tmp_path / "ckpt.pt", tmp_path / "out", "--config", sharded).status == 0
    assert torch.equal(logits(pretrained(tmp_path / "out")), logits(llama))


@pytest.mark.parametrize(
    "changes",
    [{"model_type": "mixtral", "num_local_experts": 11}, {"model_type": "gpt_neox"}, {"tie_word_embeddings": True}],
    ids=str,
)
def test_a_step_converts_to_the_files_that_save_pretrained_writes(tmp_path, changes):
    model = tiny.build(num_hidden_layers=2, **changes)
    model.save_pretrained(tmp_path / "theirs")
    checkpoint.save(tmp_path / "run", model, step=1)
    checkpoint.convert(tmp_path / "run", tmp_path / "ours")
    ours, theirs = (safetensors.torch.load_file(tmp_path / name / "model.safetensors") for name in ("ours", "theirs"))
    assert same_state(ours, theirs)
    assert torch.equal(logits(pretrained(tmp_path / "ours")), logits(model))


def test_a_tied_weight_is_stored_once_with_its_alias(tmp_path):
    def wrapper(seed):
        return nn.ModuleDict({"lm": tiny.build(seed=seed, tie_word_embeddings=True)})

    original, file = wrapper(0), tmp_path / "out" / "model.safetensors"
    assert checkpoint.inspect(checkpoint.save(tmp_path / "run", original, step=1)).parameters == 164_416
    checkpoint.convert(tmp_path / "run", tmp_path / "out")
    with safe_open(file, "pt") as stored:
        assert stored.metadata()["lm.lm_head.weight"] == "lm.model.embed_tokens.weight"
    assert "lm.lm_head.weight" not in keys(file)
    for load in (lambda model: checkpoint.load(file, model), lambda model: safetensors.torch.load_model(model, file)):
        load(fresh := wrapper(1))
        assert same_state(fresh.state_dict(), original.state_dict())
        assert fresh.lm.lm_head.weight.data_ptr() == fresh.lm.model.embed_tokens.weight.data_ptr()


def test_shared_storage_that_the_config_does_not_tie_is_written_twice(tmp_path):
    model = tiny.build(tie_word_embeddings=True)
    edit_json(write_bin(tmp_path / "bin", model) / "config.json", tie_word_embeddings=False)
    checkpoint.convert(tmp_path / "bin", tmp_path / "out")
    assert torch.equal(logits(pretrained(tmp_path / "out")), logits(model))


EXPERTS = tiny.TINY_LLAMA | {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16}
BARE = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


def adapted(tmp_path, config=tiny.TINY_LLAMA, **options):
    base = tiny.build(config)
    base.save_pretrained(tmp_path / "base")
    model = peft.get_peft_model(base, peft.LoraConfig(r=4, lora_alpha=12, **{"target_modules": "all-linear"} | options))
    model.peft_config["default"].base_model_name_or_path = str(tmp_path / "base")
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.05 * parameter.requires_grad)
    return model


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("config", "options"),
    [
        (tiny.TINY_LLAMA, {"use_rslora": True, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {"1.mlp.up_proj": 3}}),
        (tiny.TINY_LLAMA, {"use_dora": True, "modules_to_save": ["lm_head"]}),
        (tiny.TINY_LLAMA | {"tie_word_embeddings": True}, {"target_modules": ["embed_tokens", "v_proj"]}),
        (tiny.TINY_LLAMA | {"model_type": "gpt_neox"}, {"lora_bias": True}),
        (GPT2, {"fan_in_fan_out": True, "bias": "all"}),
        (EXPERTS | {"model_type": "mixtral"}, {}),
        (EXPERTS | {"model_type": "mixtral", "intermediate_size": 32}, {"use_rslora": True}),  # square matrices
        (EXPERTS | {"model_type": "gpt_oss", "intermediate_size": 64}, BARE),  # square, and stored as (in, out)
    ],
)
def test_a_merged_adapter_gives_pefts_logits(tmp_path, config, options):
    model = adapted(tmp_path, config, **options)
    model.save_pretrained(tmp_path / "adapter")
    assert checkpoint.verify(tmp_path / "adapter").format == "peft"
    checkpoint.convert(tmp_path / "adapter", tmp_path / "out")
    RunFolder(tmp_path / "run").export(SavedStep(checkpoint.save(tmp_path / "run", model, step=1)))
    assert torch.equal(logits(peft.PeftModel.from_pretrained(tiny.build(config), tmp_path / "run")), logits(model))
    torch.testing.assert_close(logits(pretrained(tmp_path / "out")), logits(model), atol=2e-5, rtol=0)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_step_of_adapters_exports_merges_and_resumes(cli, tmp_path):
    model, run = adapted(tmp_path), tmp_path / "run"
    step = checkpoint.save(run, model, step=1)
    assert checkpoint.inspect(step).parameters == model.get_nb_trainable_parameters()[0]
    RunFolder(run).export(SavedStep(step))
    assert torch.equal(logits(peft.PeftModel.from_pretrained(tiny.build(), run)), logits(model))
    fresh = peft.get_peft_model(tiny.build(), copy.deepcopy(model.peft_config["default"]))
    checkpoint.load(run, fresh)
    assert torch.equal(logits(fresh), logits(model))
    assert cli("checkpoint", "convert", step, tmp_path / "kept", "--no-merge", "--json").json["format"] == "peft"
    assert (
        "keeps the adapter apart" in cli("checkpoint", "convert", step, tmp_path / "x", "--no-merge", "--base", run).err
    )
    tiny.build(hidden_size=32).save_pretrained(tmp_path / "other")
    assert "--base" in cli("checkpoint", "convert", run, tmp_path / "out", "--base", tmp_path / "other").err
    moved = (tmp_path / "base").rename(tmp_path / "moved")
    assert "--base" in cli("checkpoint", "convert", run, tmp_path / "out").err
    assert cli("checkpoint", "convert", run, tmp_path / "out", "--base", moved).status == 0
    assert same_state(pretrained(tmp_path / "out").state_dict(), model.merge_and_unload().state_dict())


def test_an_adapter_beside_a_whole_model_is_not_dropped_in_silence(cli, tmp_path):
    adapted(tmp_path).save_pretrained(tmp_path / "base")
    assert "also holds an adapter" in cli("checkpoint", "convert", tmp_path / "base", tmp_path / "out").err


def test_a_failed_conversion_leaves_nothing(cli, sharded, tmp_path, file_limit):
    for target in ("hf", "allamo"):
        with file_limit(100_000):
            result = cli("checkpoint", "convert", sharded, tmp_path / "out", "--to", target)
        assert (result.status, "cannot write" in result.err) == (4, True)
        assert [path.name for path in tmp_path.iterdir()] == ["source"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("convert source source", "source is not empty"),
        ("convert source source/config.json", "is not a folder"),
        ("convert source source/config.json/out", "cannot write"),
        ("convert source out --to gguf", "unknown target 'gguf'"),
        ("convert source out --dtype bf61", "did you mean `bf16`"),
        ("convert source out --max-shard-size 0", "--max-shard-size must be at least 1"),
        ("convert source out --base source", "--base is for adapters"),
        ("convert source out --to allamo --name a/b", "cannot be part of a file's name"),
        ("convert source source --to allamo", "would change the source"),
        ("inspect source/notes.txt", "is not a checkpoint"),
        ("inspect sourec", "did you mean source?"),
        ("verify .", "give one of the folders in it: source"),
        ("verify source --digest crc", "unknown digest"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(cli, sharded, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    (sharded / "notes.txt").write_text("To do")
    before = contents(tmp_path)
    result = cli("checkpoint", *arguments.split())
    assert (result.status, result.out) == (2, "")
    assert message in result.err
    assert contents(tmp_path) == before


def test_inspect_and_digests_agree_with_the_model_and_hashlib(cli, llama, sharded):
    found = cli("checkpoint", "inspect", sharded, "--json").json
    assert {one["name"]: (one["dtype"], one["shape"]) for one in found["tensors"]} == {
        name: ("float32", list(value.shape)) for name, value in llama.state_dict().items()
    }
    shown = cli("checkpoint", "inspect", sharded).out
    assert "model.layers.*.mlp.up_proj.weight ×4" in shown
    assert max(map(len, shown.splitlines())) <= 80
    for algorithm in ("md5", "sha256"):
        printed = cli("checkpoint", "verify", sharded, "--digest", algorithm).out
        assert all(hashlib.new(algorithm, file.read_bytes()).hexdigest() in printed for file in sharded.glob("model*"))


def test_a_flipped_byte_in_a_bin_fails_its_crc(cli, llama, tmp_path):
    flip(write_bin(tmp_path / "bin", llama) / "pytorch_model.bin")
    assert "CRC-32" in checkpoint.verify(tmp_path / "bin").problems[0].message
    assert cli("checkpoint", "convert", tmp_path / "bin", tmp_path / "out").status == 2


def test_names_from_files_stay_text(cli, tmp_path):
    torch.save({"[bold]x\x1b[2J": torch.ones(1)}, tmp_path / "odd.pt")
    assert r"[bold]x\x1b[2J" in cli("checkpoint", "inspect", tmp_path / "odd.pt").out
