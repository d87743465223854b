"""Checkpoints that are stored quantized: they load as the plan counts them, or are refused."""

import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import shardwise
from shardwise import InputError, ModelRef
from shardwise.meter.tensors import held_bytes
from shardwise.spec.hardware import Cluster
from tests.inference.folders import FAMILIES, PROMPT, SHORT, edit_json, reference, save, squeezed
from tests.tiny import write_config

FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [32, 32]}
MODELOPT = {"quant_method": "modelopt", "quant_algo": "FP8", "ignore": ["lm_head"]}


def in_fp8(folder, settings, scale_name="weight_scale_inv"):
    """Rewrite a saved model's matrices in FP8, with a scale for each block of 32 by 32."""
    tensors = load_file(file := folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith("proj.weight")]:
        scale = tensors[name].abs().max() / 448
        tensors[name.removesuffix("weight") + scale_name] = scale.repeat(*(side // 32 for side in tensors[name].shape))
        tensors[name] = (tensors[name] / scale).to(torch.float8_e4m3fn)
    save_file(tensors, file, {"format": "pt"})
    edit_json(folder / "config.json", quantization_config=settings)
    return folder


def test_fp8_is_unpacked_on_a_cpu_as_predicted(tmp_path):
    exact = reference(save(tmp_path))(PROMPT).logits
    model, _ = shardwise.load(folder := in_fp8(tmp_path, FP8), SHORT, "cpu")
    assert (model(PROMPT).logits - exact).norm() < 0.15 * exact.norm()
    planned = shardwise.estimate(folder, SHORT.replace(task="generate"), "cpu")
    assert planned.devices[0].state["weights"] == pytest.approx(held_bytes(model, device="cpu"), rel=0.001)


@pytest.mark.parametrize(
    ("settings", "scale_name", "message"),
    [
        (MODELOPT, "weight_scale", "cannot load fp8 weights that modelopt"),
        (FP8, "weight_scale", "would drop 28 tensors"),
        (None, "weight_scale", "weight_scale"),
    ],
)
def test_weights_that_would_lose_their_scales_are_refused(tmp_path, settings, scale_name, message):
    with pytest.raises(InputError, match=message):
        shardwise.load(in_fp8(save(tmp_path), settings, scale_name), SHORT, "cpu")


def test_an_unknown_quantizer_is_refused_for_a_traced_model_too(tmp_path):
    folder = write_config(tmp_path, {"model_type": "t5", "quantization_config": {"quant_method": "exl2"}})
    with pytest.raises(InputError, match="no quantizer for weights stored as 'exl2'"):
        shardwise.load(folder, SHORT, "cpu")


def test_weights_that_this_machine_would_unpack_against_the_plan_are_refused(tmp_path, monkeypatch):
    folder = in_fp8(save(tmp_path), FP8)
    monkeypatch.setattr(Cluster, "target", "hopper", raising=False)
    monkeypatch.setattr("shardwise.spec.hardware.Device.target", "hopper", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(InputError, match="would unpack them here"):
        shardwise.load(folder, SHORT, "cpu")
    shardwise.load(ModelRef(name=folder, overrides={"quantization_config.dequantize": True}), SHORT, "cpu")


def test_stored_bitsandbytes_weights_are_not_offloaded(tmp_path):
    pytest.importorskip("bitsandbytes")
    how = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    reference(save(tmp_path / "plain"), quantization_config=how, device_map="cpu").save_pretrained(tmp_path / "nf4")
    with pytest.raises(InputError, match="cannot be offloaded"):
        shardwise.load(tmp_path / "nf4", SHORT, squeezed(tmp_path / "nf4", 0.9), force=True)


def test_gptq_experts_are_refused_before_any_weight_is_sought(cli, tmp_path):
    folder = write_config(tmp_path, FAMILIES["mixtral"], quantization_config={"quant_method": "gptq", "bits": 4})
    result = cli("generate", folder, "--prompt", "Hi", "--on", "cpu")
    assert result.status == 2 and "cannot load experts" in result.err and "vLLM" in result.err


def test_a_trace_names_the_package_that_it_lacks(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    result = cli("estimate", "tiny-llama", "--trace", "--quantize", "nf4", "--task", "generate", "--on", "a100")
    assert result.status == 2 and "pip install bitsandbytes" in result.err
