"""Reads and edits the config of `axolotl train`."""

from typing import Any

from shardwise.job_files import fsdp
from shardwise.job_files.keys import JobKeys
from shardwise.job_files.names import read_attention, read_optimizer, write_optimizer
from shardwise.job_files.reading import Reading, refusal
from shardwise.job_files.targets import linear_modules, peft_targets, with_parameters
from shardwise.spec.errors import InputError
from shardwise.spec.settings import ModelRef

TITLE = "Axolotl 0.18"
MARKS = ("base_model", "sequence_len", "sample_packing", "adapter")

_REFUSED = {
    "reward_model": "a reward model",
    "process_reward_model": "a process reward model",
    "processor_type": "images or audio",
    "is_multimodal": "images or audio",
    "diffusion": "a diffusion model",
    "kd_trainer": "distillation",
}
# In the order in which Axolotl looks at them.
_ATTENTION_SWITCHES = {
    "xformers_attention": "xformers",
    "sage_attention": "sage",
    "flex_attention": "flex_attention",
    "flash_attention": "flash",
    "sdp_attention": "sdpa",
    "eager_attention": "eager",
}
_CUT_LOSS_PLUGIN = "axolotl.integrations.cut_cross_entropy.CutCrossEntropyPlugin"
_LIGER_LAYERS = ("liger_rms_norm", "liger_glu_activation", "liger_swiglu", "liger_rope", "liger_layer_norm")
_LORA_KERNELS = ("lora_mlp_kernel", "lora_qkv_kernel", "lora_o_kernel", "lora_embedding_kernel")
_MORE = ("fp8", "qat", "use_eaft", "use_onebitllms", "selective_checkpointing", "llmcompressor", "deepcompile")
_MORE_WITH_ADAPTERS = (
    "lora_modules_to_save",
    "peft_use_dora",
    "lora_rank_pattern",
    "peft_layer_replication",
    "peft_trainable_token_indices",
    "lora_model_dir",
)
_LESS = (
    "unfrozen_parameters",
    "lisa_n_layers",
    "spectrum_top_fraction",
    "peft_layers_to_transform",
    "layer_offloading",
    "tiled_mlp",
    "chunked_cross_entropy",
    "liger_cross_entropy",
    "flash_attn_cross_entropy",
    "flash_attn_fuse_mlp",
    "fused_attn_kernel",
    "quantize_moe_experts",
    "llama4_linearized_experts",
    "experts_implementation",
    "use_kernels",
    "use_scattermoe",
    "use_sonicmoe",
    "model_quantization_config",
    "auto_find_batch_size",
    "gpu_memory_limit",
    "max_memory",
    *_LORA_KERNELS,
)


def model_named(keys: JobKeys) -> ModelRef | None:
    name = keys.get("base_model") and keys.get(keys.spelling("base_model_config", "base_model"))
    revision = keys.get(keys.spelling("revision_of_model", "model_revision"))
    overrides = keys.section(keys.spelling("overrides_of_model_config", "model_config")).values
    return name and ModelRef(name=str(name), revision=revision and str(revision), overrides=overrides)


def refuse(keys: JobKeys) -> None:
    if keys.is_on("rl"):
        raise refusal(keys, "rl", keys.word("rl").upper())
    for key in filter(keys.is_on, _REFUSED):
        raise refusal(keys, key, _REFUSED[key])
    if keys.word("adapter", "lora") not in ("lora", "qlora"):
        raise refusal(keys, "adapter", f"{keys.word('adapter')} adapters")


def read(keys: JobKeys, reading: Reading) -> None:
    reading.allocator = "expandable"  # its command sets this
    reading.state("seq", keys.count("sequence_len", 512), keys, "sequence_len")
    _read_batch(keys, reading)
    _read_precision(keys, reading)
    read_optimizer(keys, "optimizer", reading)
    key = _attention_key(keys)
    read_attention(keys, key, reading, _ATTENTION_SWITCHES.get(key))
    _read_checkpointing(keys, reading)
    _read_kernels(keys, reading)
    if "adapter" in keys:
        _read_adapters(keys, reading)
    elif idle := list(filter(keys.is_on, ("lora_r", "load_in_4bit", "load_in_8bit"))):
        reading.warn("no-adapter", f"{keys.file} has {', '.join(idle)} and no `adapter`, so every weight is trained")
    _read_upcast(keys, reading)
    if keys.is_on("fsdp") or keys.is_on("fsdp_config"):
        fsdp.read(keys, reading, [word.lower() for word in keys.names("fsdp")])
    fsdp.read_syncing(keys, reading)
    fsdp.read_degrees(
        reading,
        replicate=keys.count("dp_replicate_size", 0),
        shard=keys.count("dp_shard_size", 0),
        tp=keys.count("tensor_parallel_size"),
        cp=keys.count(keys.spelling("context_parallel_size", "sequence_parallel_degree")),
        ep=keys.count("expert_parallel_size"),
    )
    reading.leave_out(keys, more=_MORE, less=_LESS)


def _read_batch(keys: JobKeys, reading: Reading) -> None:
    micro, steps = "micro_batch_size", "gradient_accumulation_steps"
    reading.state("batch", batch := keys.count(micro), keys, micro)
    if "batch_size" in keys and steps in keys:
        raise InputError(f"{keys.file} sets both `batch_size` and `{steps}`, which Axolotl refuses", "keep the second")
    if "batch_size" in keys:  # of one device
        reading.state("grad_accum", max(keys.count("batch_size") // batch, 1), keys, "batch_size")
    else:
        reading.state("grad_accum", keys.count(steps), keys, steps)


def _read_precision(keys: JobKeys, reading: Reading) -> None:
    has_fp16 = keys.switch("fp16")
    if keys.word("bf16", "auto") == "auto":
        has_bf16 = reading.given.has_bf16 and not has_fp16
        has_fp16 |= not (has_bf16 or "fp16" in keys or keys.switch("float16"))
    else:
        has_bf16 = keys.word("bf16") == "full" or keys.switch("bf16")
    if has_bf16 or keys.switch("bfloat16"):
        reading.weights = reading.mixed = "bf16"
    else:
        is_half = has_fp16 or keys.switch("float16") or keys.switch("load_in_8bit")
        reading.weights, reading.mixed = "fp16" if is_half else "fp32", "fp16" if has_fp16 else "fp32"


def _read_upcast(keys: JobKeys, reading: Reading) -> None:
    """Axolotl has peft widen a quantized model, and then narrows the tables and norms again, but not fused experts."""
    model = reading.given.model
    if not (model and model.shape and model.shape.has_experts):
        reading.upcast = "never" if keys.switch("load_in_4bit") and keys.switch("embeddings_skip_upcast") else "loading"
    elif reading.is_quantized and "adapter" in keys:
        reading.unmodelled("a 16-bit embedding and head beside fp32 experts", more=False)


def _attention_key(keys: JobKeys) -> str:
    return next(filter(keys.switch, _ATTENTION_SWITCHES), "attn_implementation")


def _read_checkpointing(keys: JobKeys, reading: Reading) -> None:
    key = "gradient_checkpointing"
    is_old_offload = keys.word(key) in ("offload", "offload_disk", "unsloth")
    offloads = is_old_offload or keys.is_on("activation_offloading")
    reading.state("recompute", "full" if offloads or keys.switch(key) else "none", keys, key)
    if offloads:
        reading.offload("activations")


def _has_plugin(keys: JobKeys, name: str) -> bool:
    return any(plugin.endswith(name) for plugin in keys.names("plugins"))


def _read_kernels(keys: JobKeys, reading: Reading) -> None:
    has_liger, has_cut_loss = _has_plugin(keys, "LigerPlugin"), _has_plugin(keys, "CutCrossEntropyPlugin")
    layers = [key for key in _LIGER_LAYERS if keys.switch(key)]
    reading.liger = (
        has_liger and "liger_rms_norm" in layers and bool({"liger_glu_activation", "liger_swiglu"} & {*layers})
    )
    if has_liger and not reading.liger:
        reading.leave_out(keys, less=layers)
    is_fused = has_liger and keys.switch("liger_fused_linear_cross_entropy")
    is_cut = has_cut_loss and keys.switch("cut_cross_entropy", True)
    reading.values["loss"] = "chunked" if is_fused or is_cut else "plain"
    idle = [] if has_liger else [*layers, *filter(keys.switch, ["liger_fused_linear_cross_entropy"])]
    idle += [] if has_cut_loss else filter(keys.switch, ["cut_cross_entropy"])
    if idle:
        reading.warn("no-plugin", f"{', '.join(idle)}: no effect, as `plugins` in {keys.file} lacks the plugin")
    if keys.is_on("torch_compile"):
        reading.values["compile"] = True


def _read_adapters(keys: JobKeys, reading: Reading) -> None:
    if "lora_r" not in keys and "lora_model_dir" not in keys and not reading.given.flags.lora:
        raise InputError(f"{keys.label('adapter')} asks for adapters, and no `lora_r` gives a rank", "add `lora_r: 16`")
    reading.state("lora", keys.count("lora_r", 8), keys, "lora_r")
    if "lora_alpha" in keys:
        reading.state("lora_alpha", keys.get("lora_alpha"), keys, "lora_alpha")
    reading.state("lora_dropout", keys.number("lora_dropout"), keys, "lora_dropout")
    if keys.switch("lora_target_linear"):
        targets = linear_modules(reading)
    else:
        targets = peft_targets(keys, "lora_target_modules", reading, pattern=True)
    reading.values["lora_targets"] = with_parameters(targets, keys, "lora_target_parameters", reading)
    key, method = ("load_in_4bit", "nf4") if keys.word("adapter") == "qlora" else ("load_in_8bit", "int8")
    if keys.switch(key):
        reading.values["quantize"] = method
    elif keys.switch("load_in_4bit") or (method == "nf4" and not keys.is_on("gptq")):
        text = (
            f"Axolotl quantizes to 4 bits only with both `adapter: qlora` and `load_in_4bit`, and {keys.file} has one"
        )
        reading.warn("not-quantized", text)
    if not any(kernel in keys for kernel in _LORA_KERNELS) and reading.values.get("quantize") != "int8":
        reading.unmodelled("the LoRA kernels that Axolotl switches on", more=False)
    reading.leave_out(keys, more=(*_MORE_WITH_ADAPTERS, "bnb_config_kwargs"))


def write(keys: JobKeys, reading: Reading, wanted: dict[str, Any], *, leads: bool) -> None:
    for name, key in (("batch", "micro_batch_size"), ("seq", "sequence_len")):
        if name in wanted:
            keys.set(key, wanted[name])
    if "grad_accum" in wanted and "batch_size" not in keys:
        keys.set("gradient_accumulation_steps", wanted["grad_accum"])
    write_optimizer(keys, "optimizer", wanted)
    if (width := wanted.get("precision", "")[:4]) in ("bf16", "fp16") and width != reading.mixed:
        keys.set(width, True)
        for other in ("fp16", "float16") if width == "bf16" else ("bf16", "bfloat16"):
            keys.replace(other, False)
    if "attention" in wanted:
        keys.replace("eager_attention", False)
        keys.set("attn_implementation", wanted["attention"])
    if "recompute" in wanted:
        keys.set("gradient_checkpointing", wanted["recompute"] == "full")
    if (is_wanted := reading.offload_change(wanted, "activations")) is not None:
        keys.set("activation_offloading", is_wanted)
    if wanted.get("loss") == "chunked":
        _write_chunked_loss(keys)
    _write_adapters(keys, wanted)
    if reading.sharder is None and wanted.get("shard") in ("full", "gradients"):
        config = fsdp.new_config(wanted["shard"])
        keys.values |= {"fsdp_version": config.pop("version"), "fsdp_config": config}
    fsdp.write(keys, reading, wanted, offload_key="offload_params")
    fsdp.write_syncing(keys, wanted)


def _write_chunked_loss(keys: JobKeys) -> None:
    for other in ("liger_cross_entropy", "chunked_cross_entropy"):  # Axolotl allows one at a time
        keys.replace(other, False)
    if _has_plugin(keys, "LigerPlugin"):
        keys.set("liger_fused_linear_cross_entropy", True)
        return
    keys.replace("cut_cross_entropy", True)
    if not _has_plugin(keys, "CutCrossEntropyPlugin"):
        keys.set("plugins", [*keys.names("plugins"), _CUT_LOSS_PLUGIN])


def _write_adapters(keys: JobKeys, wanted: dict[str, Any]) -> None:
    if "lora" in wanted:
        keys.values |= {"adapter": "lora", "lora_r": wanted["lora"], "lora_alpha": 2 * wanted["lora"]}
        keys.set("lora_target_linear", True)
    if "lora_targets" in wanted:
        keys.set("lora_target_modules", list(wanted["lora_targets"]))
        keys.replace("lora_target_linear", False)
        keys.replace("lora_target_parameters", None)
    if wanted.get("quantize") == "nf4":
        keys.values |= {"adapter": "qlora", "load_in_4bit": True}
        keys.replace("load_in_8bit", False)
    if wanted.get("quantize") == "nf4" or wanted.get("upcast") == "never":
        keys.set("embeddings_skip_upcast", True)
