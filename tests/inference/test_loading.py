"""Folders as people have them, whole and broken."""

import re
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import shardwise
from shardwise.checkpoint.tensors import InFile
from shardwise.inference.offload.files import WeightFile
from shardwise.spec.errors import DoesNotFitError, InputError
from tests.inference.folders import (
    FAMILIES,
    PROMPT,
    SHORT,
    add_tokenizer,
    edit_json,
    logits_of,
    reference,
    save,
    squeezed,
    streams,
)
from tests.tiny import build

SECOND_SHARD = "model-00002-of-00003.safetensors"


@pytest.fixture(scope="module")
def expected():
    return logits_of(build().eval())


def rewrite(folder, change):
    save_file(change(load_file(save(folder) / "model.safetensors")), folder / "draft")
    (folder / "draft").replace(folder / "model.safetensors")


def sharded(folder):
    return save(folder, max_shard_size="260KB")


def as_bin(folder, **options):
    (save(folder) / "model.safetensors").unlink()
    torch.save(build().state_dict(), folder / "pytorch_model.bin", **options)


WHOLE = {
    "one file": save,
    "variant": lambda folder: save(folder, max_shard_size="260KB", variant="fp16"),
    "no index": lambda folder: (sharded(folder) / "model.safetensors.index.json").unlink(),
    "prefixes": lambda folder: rewrite(folder, lambda ts: {f"module._orig_mod.{k}": t for k, t in ts.items()}),
    "extras": lambda folder: rewrite(
        folder, lambda ts: ts | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}
    ),
    "bin": as_bin,
    "old bin": lambda folder: as_bin(folder, _use_new_zipfile_serialization=False),
}


@pytest.mark.parametrize("form", WHOLE)
def test_any_whole_folder_loads(form, tmp_path, expected):
    WHOLE[form](tmp_path)
    for on in ("cpu", squeezed(tmp_path)):
        model, _ = shardwise.load(tmp_path, SHORT, on)
        assert streams(model) == (on != "cpu")
        torch.testing.assert_close(logits_of(model), expected, rtol=0, atol=1e-5)


BROKEN = {
    "absent shard": (lambda folder: (sharded(folder) / SECOND_SHARD).unlink(), SECOND_SHARD),
    "cut shard": (lambda f: (file := sharded(f) / SECOND_SHARD).write_bytes(file.read_bytes()[:-9]), SECOND_SHARD),
    "pointer": (
        lambda f: (sharded(f) / SECOND_SHARD).write_text("version https://git-lfs.github.com/spec/v1\n"),
        "LFS",
    ),
    "absent tensor": (
        lambda f: rewrite(f, lambda ts: {k: t for k, t in ts.items() if k != "lm_head.weight"}),
        "lm_head.weight",
    ),
    "wrong shape": (lambda folder: edit_json(save(folder) / "config.json", intermediate_size=96), "mlp"),
    "more layers": (lambda folder: edit_json(save(folder) / "config.json", num_hidden_layers=3), "model.layers.3"),
}


@pytest.mark.parametrize("fault", BROKEN)
def test_a_broken_folder_is_named_before_any_weight_is_read(fault, tmp_path, cli, monkeypatch):
    damage, named = BROKEN[fault]
    damage(tmp_path)
    add_tokenizer(tmp_path)
    monkeypatch.delattr(WeightFile, "read")
    monkeypatch.setattr(InFile, "_read_into", None)
    for on in ("cpu", "cpu:600KB,disk"):
        result = cli("generate", tmp_path, "--prompt", "a", "--new-tokens", 2, "--on", on)
        assert (result.status, result.out) == (2, "")
        assert named in result.err.partition("error:")[2]


def test_experts_that_stream_with_their_block_are_converted_once_and_the_user_is_told(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("SHARDWISE_HOME", str(tmp_path / "home"))
    folder = save(tmp_path / "model", FAMILIES["mixtral"])

    def cached():
        model, _ = shardwise.load(folder, SHORT.replace(stack="transformers"), squeezed(folder))
        assert torch.equal(logits_of(model), logits_of(reference(folder)))
        return {file: file.stat().st_mtime_ns for file in (tmp_path / "home").rglob("weights")}

    first = cached()
    size = shardwise.spec.units.format_bytes(sum(file.stat().st_size for file in first))
    assert re.search(rf"{size} .* {re.escape(str(tmp_path / 'home'))}", capsys.readouterr().err)
    assert cached() == first
    next(iter(first)).write_bytes(b"cut")
    assert cached().keys() == first.keys()
    build(FAMILIES["mixtral"], seed=1).save_pretrained(folder)
    assert len(cached()) == 2 * len(first)


def test_a_plain_folder_is_streamed_with_no_copy_on_disk(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDWISE_HOME", str(tmp_path / "home"))
    as_bin(tmp_path)
    assert streams(shardwise.load(tmp_path, SHORT, squeezed(tmp_path))[0])
    assert not (tmp_path / "home").exists()


def test_adapters_load_onto_their_base_with_its_tokenizer(tmp_path):
    import peft

    base = add_tokenizer(save(tmp_path / "base"))
    tuned = peft.get_peft_model(
        reference(base), peft.LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    )
    tuned.save_pretrained(tmp_path / "adapter")
    for on in ("cpu", squeezed(base)):
        model, tokenizer = shardwise.load(tmp_path / "adapter", SHORT, on)
        torch.testing.assert_close(model(PROMPT).logits, tuned(PROMPT).logits, rtol=0, atol=1e-4)
        assert len(tokenizer) == 256


@pytest.mark.parametrize("method", ["nf4", "int8"])
def test_quantized_weights_give_bitsandbytes_own_results(method, tmp_path):
    pytest.importorskip("bitsandbytes")
    folder = save(tmp_path)
    options = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "load_in_4bit": True}
    config = transformers.BitsAndBytesConfig(**options if method == "nf4" else {"load_in_8bit": True})
    theirs = reference(folder, quantization_config=config, device_map="cpu")
    for layer in theirs.modules():  # some chips get a bf16 kernel of their own
        layer.support_avx512bf16_for_cpu = False
    exact, quantized = reference(folder)(PROMPT).logits, theirs(PROMPT).logits
    settings = SHORT.replace(quantize=method)
    on = shardwise.Hardware(on="cpu:1GiB", reserve=0)
    whole = shardwise.estimate(folder, settings.replace(task="generate"), on).peak_bytes
    streamed, _ = shardwise.load(folder, settings, on.replace(on=f"cpu:{whole - 70_000},disk"))
    assert streamed.hf_device_map["model.layers.3"] == "disk"
    torch.testing.assert_close(streamed(PROMPT).logits, quantized, rtol=0, atol=1e-4)
    resident, _ = shardwise.load(folder, settings, "cpu")
    assert type(resident.model.layers[0].mlp.up_proj) is type(theirs.model.layers[0].mlp.up_proj)
    assert (resident(PROMPT).logits - quantized).abs().max() < (exact - quantized).abs().max() / 4


def test_options_go_on_to_transformers(tmp_path):
    folder = save(tmp_path)
    options = {"attn_implementation": "eager", "dtype": torch.bfloat16, "rms_norm_eps": 0.1}
    model, _ = shardwise.load(folder, SHORT, squeezed(folder, 0.4), **options)
    assert (model.config._attn_implementation, model.dtype) == ("eager", torch.bfloat16)
    assert torch.equal(logits_of(model), logits_of(reference(folder, **options)))
    for bad, named in (({"device_map": "auto"}, "device_map"), ({"no_such_option": 1}, "no_such_option")):
        with pytest.raises(InputError, match=named):
            shardwise.load(folder, SHORT, **bad)
    with pytest.raises(DoesNotFitError):
        shardwise.load(folder, SHORT, squeezed(folder), offload=False)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_planned_map_loads_in_from_pretrained(family, tmp_path):
    folder = save(tmp_path / "model", FAMILIES[family])
    device_map = shardwise.plan(folder, SHORT, squeezed(folder, 0.9)).plan.device_map
    assert "disk" in device_map.values()
    model = reference(folder, device_map=device_map, offload_folder=tmp_path / "offloaded")
    torch.testing.assert_close(logits_of(model), logits_of(reference(folder)))


def test_an_encoder_decoder_generates_and_keeps_a_head_that_the_files_keep_apart(tmp_path):
    torch.manual_seed(0)
    sizes = {"vocab_size": 512, "d_model": 64, "d_ff": 128, "d_kv": 16, "num_heads": 4, "num_layers": 3}
    config = transformers.T5Config(**sizes, decoder_start_token_id=0, eos_token_id=None)
    transformers.T5ForConditionalGeneration(config).save_pretrained(tmp_path)
    save_file(load_file(tmp_path / "model.safetensors") | {"lm_head.weight": torch.randn(512, 64)}, tmp_path / "draft")
    shutil.move(tmp_path / "draft", tmp_path / "model.safetensors")
    plain = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path)
    prompts = [[9, 8, 7], [300, 20, 1, 44, 5]]
    done = shardwise.generate(tmp_path, prompts, shardwise.Settings(new_tokens=5), squeezed(tmp_path, 0.7))
    assert "disk" in done.prediction.placement.device_map.values()
    for prompt, output in zip(prompts, done.outputs, strict=True):
        assert list(output.token_ids) == plain.generate(torch.tensor([prompt]), max_new_tokens=5)[0, 1:].tolist()
