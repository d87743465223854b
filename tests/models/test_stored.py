"""The stored size of quantized checkpoints, against real quantizers' files and published sizes."""

import json
import random
import re
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardwise
from shardwise import InputError, ModelRef, Settings
from shardwise.models.module_patterns import ModulePatterns
from shardwise.models.presets import presets
from shardwise.models.read import model_from_config, read_model
from shardwise.models.stored import stored_weight_bytes
from shardwise.spec.units import GiB
from tests.tiny import TINY_LLAMA, build, write_config

WIDE = TINY_LLAMA | {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "dtype": "bfloat16"}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
W4A16 = {
    "quant_method": "compressed-tensors",
    "ignore": ["lm_head"],
    "config_groups": {"group_0": {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 128}}},
}


def size_of(model):
    return stored_weight_bytes(model, model.shape.parameters)


def described(config, quantization):
    return size_of(model_from_config(config | {"quantization_config": quantization}))


def described_and_in_files(folder):
    model = read_model(folder)
    return model.shape.quantization.checkpoint_bytes, model.file_bytes


@pytest.mark.parametrize(
    "options",
    [
        {"load_in_8bit": True},
        {"load_in_4bit": True, "llm_int8_skip_modules": ["lm_head", "model.layers.1.mlp", "q_proj"]},
    ],
)
def test_bitsandbytes_own_files_have_the_described_size(tmp_path, options):
    pytest.importorskip("bitsandbytes")
    import transformers

    build(WIDE).bfloat16().save_pretrained(tmp_path / "plain")
    how = transformers.BitsAndBytesConfig(**options)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "plain", quantization_config=how, device_map="cpu"
    )
    model.save_pretrained(tmp_path / "packed")
    ours, real = described_and_in_files(tmp_path / "packed")
    assert ours == pytest.approx(real, rel=0.001)
    held = shardwise.estimate(tmp_path / "packed", Settings(task="generate", precision="bf16"), "cpu")
    assert held.devices[0].state["weights"] == ours


@pytest.mark.parametrize(
    "schemes",
    [
        {"W4A16": ["Linear"]},
        {"W4A16_ASYM": ["Linear"]},
        {"W8A8": ["Linear"]},
        {"FP8": ["Linear"]},
        {"FP8_DYNAMIC": ["Linear"]},
        {"FP8_BLOCK": ["Linear"]},
        {"NVFP4": ["Linear"]},
        {"MXFP4A16": ["Linear"]},
        {"FP8_DYNAMIC": ["re:.*self_attn.*"], "W4A16": ["re:.*up_proj$", "re:.*down_proj$"]},
    ],
    ids=lambda schemes: "+".join(schemes),
)
def test_compressed_tensors_own_files_have_the_described_size_and_are_held_unpacked(tmp_path, schemes):
    library = pytest.importorskip("compressed_tensors.quantization")
    import torch
    from compressed_tensors.compressors import ModelCompressor

    from shardwise.meter.tensors import held_bytes

    model = build(WIDE).bfloat16()
    ignore = ["lm_head", "model.layers.0.mlp.down_proj", "re:.*k_proj"]
    library.apply_quantization_config(model, library.QuantizationConfig(config_groups=schemes, ignore=ignore))
    for name, parameter in model.named_parameters():
        if name.endswith(("scale", "zero_point")):
            parameter.data = torch.full(parameter.shape, float(name.endswith("scale"))).to(parameter.dtype)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    ours, real = described_and_in_files(tmp_path)
    assert ours == pytest.approx(real, rel=0.001)
    settings = Settings(task="generate", precision="bf16", seq=4)
    loaded, _ = shardwise.load(tmp_path, settings, "cpu")
    loaded(torch.tensor([[1, 2]]))
    predicted = shardwise.estimate(tmp_path, settings, "cpu").devices[0].state["weights"]
    assert predicted == pytest.approx(held_bytes(loaded, device="cpu"), rel=0.01)


def test_gptq_can_be_checked_on_paper():
    """Each matrix has 4 bits a weight, a scale and a zero point for 128 inputs, and an index for each input."""

    def matrix(outputs, inputs, bits=4):
        return outputs * inputs * bits // 8 + outputs * inputs // 128 * (16 + bits) // 8 + 4 * inputs

    attention, floats = 2 * matrix(256, 256) + 2 * matrix(128, 256), 2 * (2 * 256 * 256 + 5 * 256)
    mlp = 2 * matrix(512, 256) + matrix(256, 512)
    assert described(WIDE, GPTQ) == 2 * (attention + mlp) + floats
    experts = WIDE | {"model_type": "mixtral", "num_local_experts": 4}
    assert described(experts, GPTQ) == 2 * (attention + 4 * mlp + 2 * 4 * 256) + floats
    dynamic = {r"-:.*\.0\.mlp.*": {}, r"+:.*\.1\..*down_proj": {"bits": 8}}
    changed = 2 * 3 * 256 * 512 + 2 * matrix(512, 256) + matrix(256, 512, 8)
    assert described(WIDE, GPTQ | {"dynamic": dynamic, "lm_head": True}) == (
        2 * attention + changed + floats - 2 * 256 * 256 + matrix(256, 256)
    )


@pytest.mark.parametrize(
    ("directory", "index_bytes"),
    [
        ("Irfanuruchi--Llama-2-13B-Computer-Engineering", 7_201_770_923),
        ("Irfanuruchi--Llama-3.1-8B-Computer-Networks-LLM", 11_188_584_672),  # its floats are fp32
    ],
)
def test_published_indexes_confirm_the_size(reference_data, directory, index_bytes):
    assert size_of(read_model(reference_data / "configs" / directory)) == pytest.approx(index_bytes, rel=1e-4)


def test_ignore_lists_reach_experts_by_their_stored_names():
    config = presets()["deepseek-v3"].config | {"quantization_config": None}
    routed = 58 * 256 * 3 * 7168 * 2048
    ignore = ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|gate_up|down)_proj.*"]
    saved = size_of(model_from_config(config)) - described(config, W4A16 | {"ignore": ignore})
    assert saved == routed * (2 - 1 / 2 - 2 / 128)
    nvfp4 = {"quant_algo": "NVFP4", "exclude_modules": ["*self_attn*", "*shared_experts*", "model.layers.0*"]}
    dense = 2 * 3 * 7168 * 18432
    assert size_of(model_from_config(config)) - described(config, nvfp4) == (routed + dense) * (2 - 1 / 2 - 1 / 16)


@pytest.mark.parametrize(
    ("preset", "today", "in_checkpoints"),
    [
        ("mistral-small-3.1-24b", "lm_head", "language_model.lm_head"),
        ("llama-3.2-11b-vision", "lm_head", "language_model.lm_head"),
        ("gemma-3-27b", "model.vision_tower.encoder.layers.3", "vision_tower.vision_model.encoder.layers.3"),
        ("llava-1.5-7b", "model.vision_tower", "re:model.vision_tower.vision_model.*"),
        ("llama-4-scout", "language_model.model.layers.2.self_attn", "re:model.layers.2.self_attn.*"),
    ],
)
def test_ignore_lists_reach_a_model_with_a_tower_by_its_stored_names(preset, today, in_checkpoints):
    none, first, second = (
        described(presets()[preset].config, W4A16 | {"ignore": names}) for names in ([], [today], [in_checkpoints])
    )
    assert none < first == second


def mixed_modelopt(**formats):
    layers = {name: {"quant_algo": algorithm} for name, algorithm in formats.items()}
    return {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}


@pytest.mark.parametrize(
    ("task", "quantization"),
    [
        ("serve", mixed_modelopt(q_proj="FP8", o_proj="FP8", mlp="NVFP4")),
        ("serve", GPTQ | {"dynamic": {"+:.*mlp.*": {"bits": 8}}}),
        ("generate", GPTQ | {"dynamic": {"+:.*mlp.*": {"bits": 8}}}),
    ],
)
def test_each_layer_of_a_mixed_checkpoint_is_held_in_its_own_format(tmp_path, task, quantization):
    config = presets()["qwen3-8b"].config | {"quantization_config": quantization}
    (tmp_path / "config.json").write_text(json.dumps(config))
    answer = shardwise.estimate(tmp_path, Settings(task=task), "b200")
    assert answer.device_weight_bytes == pytest.approx(answer.weight_bytes, rel=0.005)


def test_a_mixed_checkpoint_may_list_its_head():
    config = presets()["qwen3-8b"].config
    saved = described(config, mixed_modelopt(mlp="FP8")) - described(config, mixed_modelopt(mlp="FP8", lm_head="FP8"))
    assert saved == 151936 * 4096


def test_modelopts_mx_weights_have_one_size_whatever_the_inputs():
    sizes = {described(WIDE, {"quant_algo": name}) for name in ("MXFP4", "W4A8_MXFP4_FP8", "W4A8_MXFP4_MXFP8")}
    matrices = sum(linear.parameters for block in model_from_config(WIDE).shape.blocks for linear in block.linears())
    assert sizes == {described(WIDE, None) - matrices * (2 - 1 / 2 - 1 / 32)}


@pytest.mark.parametrize(
    ("change", "meant"),
    [({"quantization_config": None}, None), ({"quantization_config.bits": 8}, GPTQ | {"bits": 8})],
)
def test_set_reaches_the_settings_in_a_text_config(tmp_path, change, meant):
    config = presets()["qwen3-vl-4b"].config
    nested = config | {"text_config": config["text_config"] | {"quantization_config": GPTQ}}
    (tmp_path / "config.json").write_text(json.dumps(nested))
    assert size_of(read_model(ModelRef(name=tmp_path, overrides=change))) == described(config, meant)


@pytest.mark.parametrize(
    ("settings", "said", "value"),
    [({"bits": 4, "group_size": 128}, "MLX", "gptq"), (GPTQ | {"bits": "four"}, "`bits`", 4)],
)
def test_the_hint_for_bad_settings_can_be_followed(tmp_path, settings, said, value):
    (tmp_path / "config.json").write_text(json.dumps(WIDE | {"quantization_config": settings}))
    with pytest.raises(InputError, match=said) as caught:
        read_model(tmp_path)
    key = re.search(r"--set (\S+)=", caught.value.hint)[1]
    assert size_of(read_model(ModelRef(name=tmp_path, overrides={key: value}))) == described(WIDE, GPTQ)


@given(st.data())
def test_a_pattern_matches_whole_parts_of_a_name(data):
    parts = st.lists(st.sampled_from(["mlp", "gate", "gate_proj", "1", "11"]), min_size=1, max_size=4)
    name, pattern = ".".join(data.draw(parts)), data.draw(parts)
    expected = f".{'.'.join(pattern)}." in f".{name}."
    assert ModulePatterns([".".join(pattern)]).match([name]) == expected
    pattern[data.draw(st.integers(0, len(pattern) - 1))] = "*"
    assert not expected or ModulePatterns([".".join(pattern)]).match([name])


def test_any_damage_to_a_quantization_config_is_an_input_error():
    mixed = {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"model.layers.0.mlp.up_proj": {"quant_algo": "FP8"}}}
    keys = ["bits", "group_size", "dynamic", "ignore", "targets", "weights", "format", "strategy", "quant_algo"]
    keys += ["modules_to_not_convert", "weight_block_size", "quantization", "quantized_layers", "config_groups"]
    values = [None, 0, -1, 1.5, True, "x", "block", [], [1], ["re:("], {}, {"(": 3}, {"a": {}}, [[None]]]
    rng, outcomes = random.Random(0), set()
    for _ in range(400):
        settings = json.loads(json.dumps(rng.choice([GPTQ, FP8, W4A16, mixed])))
        holder = settings
        while (inner := [value for value in holder.values() if isinstance(value, dict)]) and rng.random() < 0.6:
            holder = rng.choice(inner)
        holder[rng.choice(keys)] = rng.choice(values)
        try:
            outcomes.add(0 < described(WIDE, settings) <= 1.1 * described(WIDE, None))
        except InputError:
            outcomes.add("refused")
    assert outcomes == {True, "refused"}


def test_files_give_the_size_unless_they_are_incomplete_or_the_config_is_changed(tmp_path):
    build().bfloat16().save_pretrained(tmp_path, max_shard_size="200KB")
    write_config(tmp_path, dtype="float32")
    assert size_of(read_model(tmp_path)) == 2 * 180_800
    assert size_of(read_model(ModelRef(name=tmp_path, overrides={"rms_norm_eps": 0.1}))) == 4 * 180_800
    write_config(tmp_path, quantization_config=GPTQ | {"group_size": 32})
    assert "stored-size" in [note.code for note in read_model(tmp_path).notes]
    shard = next(tmp_path.glob("*.safetensors"))
    shard.write_text("version https://git-lfs.github.com/spec/v1\n")
    assert read_model(tmp_path).file_bytes is None
    shard.unlink()
    assert read_model(tmp_path).file_bytes is None


@pytest.mark.parametrize(("quantization", "expected"), [(None, None), (GPTQ, 700)])
def test_the_hub_is_asked_for_sizes_only_of_a_quantized_model(tmp_path, monkeypatch, quantization, expected):
    sizes = {
        "model-00001-of-00002.safetensors": 300,
        "model-00002-of-00002.safetensors": 400,
        "consolidated.safetensors": 700,
    }
    files, asked = [SimpleNamespace(rfilename=name, size=size) for name, size in sizes.items()], []
    config = write_config(tmp_path, quantization_config=quantization) / "config.json"
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda _, name, **__: asked.append(name) or config)
    monkeypatch.setattr(
        "huggingface_hub.model_info", lambda *_, **__: asked.append("sizes") or SimpleNamespace(siblings=files)
    )
    assert read_model("someone/model").file_bytes == expected
    assert asked == ["config.json", "sizes"][: 2 if quantization else 1]


@pytest.mark.parametrize(
    ("preset", "quantization", "on", "settings", "warned"),
    [
        ("qwen3-32b", FP8, "h100", {}, None),
        ("qwen3-32b", FP8, "mi300x", {}, None),
        ("qwen3-32b", FP8, "a100", {}, "from compute capability 8.9"),
        ("qwen3-32b", FP8, "h100", {"task": "train", "lora": 16}, None),
        ("qwen3-32b", FP8, "h100", {"task": "train", "lora": 16, "stack": "transformers@5.17"}, "cannot train on fp8"),
        ("qwen3-32b", GPTQ, "t4", {}, None),
        ("qwen3-32b", W4A16, "h100", {}, "on the first forward pass"),
        ("qwen3-32b", {"quant_algo": "NVFP4"}, "b200", {}, "cannot load nvfp4 weights that modelopt"),
        ("qwen3-30b-a3b", GPTQ, "4090", {}, r"cannot load experts.* 15\.8 GiB, which vLLM can serve"),
        ("gpt-oss-20b", {"quant_method": "mxfp4"}, "4090", {}, None),
        ("gpt-oss-20b", {"quant_method": "mxfp4"}, "v100", {}, "from compute capability 7.5"),
        ("gpt-oss-20b", {"quant_method": "mxfp4"}, "4090", {"stack": "transformers@5.17"}, "`kernels` package"),
        ("gpt-oss-20b", {"quant_method": "mxfp4"}, "4090", {"task": "train", "lora": 16}, "cannot train on mxfp4"),
    ],
)
def test_weights_are_held_packed_only_where_the_stack_can(preset, quantization, on, settings, warned):
    model = model_from_config(presets()[preset].config | {"quantization_config": quantization})
    answer = shardwise.estimate(model, Settings(**{"task": "generate", **settings}), on)
    held_bytes = answer.devices[0].state["weights"]
    notes = [note.text for note in answer.notes if note.code in ("unpacked", "cannot-load")]
    if warned:
        assert held_bytes > 0.97 * 2 * answer.parameters and re.search(warned, notes[0])
    else:
        assert held_bytes == pytest.approx(size_of(model), abs=4 * GiB if "lora" in settings else 1e6) and not notes
