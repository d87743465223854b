"""Reads and edits the config of `llamafactory-cli train`."""

from typing import Any

from shardwise.job_files import trainer
from shardwise.job_files.keys import JobKeys
from shardwise.job_files.names import read_attention
from shardwise.job_files.reading import Reading, refusal
from shardwise.job_files.targets import linear_modules, peft_targets
from shardwise.job_files.trl import model_named

__all__ = ["MARKS", "TITLE", "model_named", "read", "refuse", "write"]

TITLE = "LLaMA-Factory 0.9.6"
MARKS = (
    "stage",
    "finetuning_type",
    "cutoff_len",
    "template",
    "lora_rank",
    "lora_target",
    "quantization_bit",
    "adapter_name_or_path",
    "infer_backend",
    "export_dir",
    "model_class",
    "sample_backend",
    "peft_config",
)

_STAGES = {"dpo": "DPO", "kto": "KTO", "ppo": "PPO", "rm": "a reward model"}
_METHODS = {"freeze": "freeze tuning", "oft": "OFT adapters"}
_REFUSED = {
    "image_max_pixels": "images",
    "video_max_pixels": "video",
    "audio_sampling_rate": "audio",
    "use_kt": "KTransformers",
    "use_mca": "Megatron",
    "use_megatron_bridge": "Megatron",
    "tensor_model_parallel_size": "Megatron",
    "use_hyper_parallel": "HyperParallel",
    "export_dir": "an export",
    "infer_backend": "inference",
    "model": "the v1 trainer",
}
_ATTENTION = {"auto": "sdpa", "sdpa": "sdpa", "disabled": "eager", "fa2": "flash", "fa3": "flash"}
_MORE = (
    "upcast_layernorm",
    "upcast_lmhead_output",
    "use_asft_loss",
    "use_eaft_loss",
    "use_dft_loss",
    "fp8",
    "resize_vocab",
    "moe_aux_loss_coef",
)
_LESS = (
    "use_unsloth",
    "use_galore",
    "use_apollo",
    "use_badam",
    "use_adam_mini",
    "use_muon",
    "use_llama_pro",
    "use_v1_kernels",
    "mixture_of_depths",
    "shift_attn",
)


def refuse(keys: JobKeys) -> None:
    if (stage := keys.word("stage", "sft")) not in ("sft", "pt"):
        raise refusal(keys, "stage", _STAGES.get(stage, f"the stage {stage}"))
    if (method := keys.word("finetuning_type", "lora")) not in ("lora", "full"):
        raise refusal(keys, "finetuning_type", _METHODS.get(method, f"the method {method}"))
    for key in filter(keys.is_on, _REFUSED):
        raise refusal(keys, key, _REFUSED[key])
    if any(name.startswith("mllm_") for name in keys.names("dataset")):
        raise refusal(keys, "dataset", "images, video or audio")
    for key in ("do_predict", "do_eval"):
        if keys.switch(key) and not keys.switch("do_train"):
            raise refusal(keys, key, "evaluation without training")


def read(keys: JobKeys, reading: Reading) -> None:
    trainer.read_common(keys, reading)
    reading.state("seq", keys.count("cutoff_len", 2048), keys, "cutoff_len")
    is_pure = keys.switch("pure_bf16")
    is_half = is_pure or reading.mixed == "bf16" or (reading.mixed == "fp32" and reading.given.has_bf16)
    reading.upcast = "never"
    reading.weights, reading.widens_trained = "bf16" if is_half else "fp16", not (is_pure or keys.switch("use_badam"))
    read_attention(keys, "flash_attn", reading, _ATTENTION.get(keys.word("flash_attn", "auto")))
    key = "disable_gradient_checkpointing"
    is_off = keys.switch(key) and not keys.switch("gradient_checkpointing")
    if reading.values.get("recompute") != "full":
        reading.state("recompute", "none" if is_off else "full", keys, key)
    if keys.switch("use_unsloth_gc") and not is_off:
        reading.offload("activations")
    reading.liger = keys.switch("enable_liger_kernel") or keys.switch("use_liger_kernel")
    reading.values["loss"] = "chunked" if reading.liger else "plain"
    if reading.given.devices > 1:  # its launcher sets this for torchrun
        reading.allocator = "expandable"
    if "quantization_bit" in keys:
        bits = keys.count("quantization_bit")
        reading.values["quantize"] = "nf4" if bits <= 4 else "int8"
        if bits not in (4, 8) or keys.word("quantization_method", "bnb") not in ("bnb", "bitsandbytes"):
            reading.unmodelled(f"quantization_method (taken as {reading.values['quantize']})", more=True)
        elif bits == 4 and not keys.switch("double_quantization", True):
            reading.unmodelled("double_quantization false (0.4 bits a weight)", more=True)
    if keys.word("finetuning_type", "lora") == "lora":
        _read_adapters(keys, reading)
    reading.leave_out(keys, more=_MORE, less=_LESS)


def _read_adapters(keys: JobKeys, reading: Reading) -> None:
    rank = keys.count("lora_rank", 8)
    reading.state("lora", rank, keys, "lora_rank")
    reading.values["lora_alpha"] = keys.number("lora_alpha") or 2 * rank
    reading.state("lora_dropout", keys.number("lora_dropout"), keys, "lora_dropout")
    is_all = keys.names("lora_target") in ([], ["all"])
    reading.values["lora_targets"] = linear_modules(reading) if is_all else peft_targets(keys, "lora_target", reading)
    reading.leave_out(keys, more=("additional_target", "use_dora", "adapter_name_or_path"))


def write(keys: JobKeys, reading: Reading, wanted: dict[str, Any], *, leads: bool) -> None:
    trainer.write_common(keys, reading, wanted)
    if "seq" in wanted:
        keys.set("cutoff_len", wanted["seq"])
    if "attention" in wanted:
        keys.set("flash_attn", wanted["attention"])
    if "recompute" in wanted:
        keys.set("disable_gradient_checkpointing", wanted["recompute"] == "none")
        keys.replace("gradient_checkpointing", wanted["recompute"] == "full")
    if wanted.get("loss") == "chunked":
        keys.set("enable_liger_kernel", True)
    if (is_wanted := reading.offload_change(wanted, "activations")) is not None:
        keys.set("use_unsloth_gc", is_wanted)
    if "lora" in wanted:
        keys.values |= {"finetuning_type": "lora", "lora_rank": wanted["lora"]}
    elif wanted.get("precision") == "bf16-true" and "lora" not in reading.values:
        keys.set("pure_bf16", True)
    if "lora" in wanted or "lora_targets" in wanted:
        keys.set("lora_target", ",".join(wanted.get("lora_targets", ())) or "all")
    if wanted.get("quantize") == "nf4":
        keys.set("quantization_bit", 4)
