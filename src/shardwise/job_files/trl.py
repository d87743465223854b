"""Reads and edits the config of `trl sft`."""

from typing import Any

from shardwise.job_files import trainer
from shardwise.job_files.keys import JobKeys
from shardwise.job_files.names import DTYPES, loaded_width, read_attention
from shardwise.job_files.reading import Reading, refusal
from shardwise.job_files.targets import ALL_LINEAR, peft_targets, with_parameters
from shardwise.spec.errors import InputError
from shardwise.spec.settings import ModelRef

TITLE = "TRL 1.20"
MARKS = ("model_name_or_path", "dataset_name", "max_length", "max_seq_length", "packing", "use_peft", "lora_r")

# A file does not name its trainer, and these keys give the others away.
_OTHER_TRAINERS = {
    "GRPO or RLOO": ("reward_funcs", "reward_model_name_or_path", "num_generations", "use_vllm"),
    "distillation": ("teacher_model_name_or_path", "lmbda"),
    "KTO": ("desirable_weight", "undesirable_weight"),
    "a reward model": ("center_rewards_coefficient",),
    "DPO or another preference method": (
        "beta",
        "max_prompt_length",
        "max_completion_length",
        "precompute_ref_log_probs",
        "ref_model_name_or_path",
    ),
}
_DTYPE_NAMES = {width: name for name, width in DTYPES.items()}
_SFT_LOSSES = ("nll", "chunked_nll", "dft")


def model_named(keys: JobKeys) -> ModelRef | None:
    name, revision = keys.get("model_name_or_path"), keys.get("model_revision")
    return name and ModelRef(name=str(name), revision=None if revision in (None, "main") else str(revision))


def refuse(keys: JobKeys) -> None:
    for what, marks in _OTHER_TRAINERS.items():
        for key in filter(keys.__contains__, marks):
            raise refusal(keys, key, what)
    if keys.word("loss_type", "nll") not in _SFT_LOSSES:
        raise refusal(keys, "loss_type", "DPO or another preference method")
    if keys.word("lora_task_type", "causal_lm") != "causal_lm":
        raise refusal(keys, "lora_task_type", "a classifier or a reward model")


def _loading(keys: JobKeys, *names: str) -> tuple[JobKeys, str]:
    """Return where an argument of `from_pretrained` stands. `model_init_kwargs` outranks the top level."""
    inner = keys.section("model_init_kwargs")
    holder = inner if inner.spelling(*names) in inner else keys
    return holder, holder.spelling(*names)


def _length_key(keys: JobKeys) -> str:
    return keys.spelling("max_length", "max_seq_length")


def read(keys: JobKeys, reading: Reading) -> None:
    trainer.read_common(keys, reading, bf16=True)
    trainer.read_checkpointing(keys, reading, default=True)
    key = _length_key(keys)
    if key in keys.values and key not in keys and not reading.given.flags.seq:
        raise InputError(
            f"{keys.label(key)} is null, so the longest sample sets the memory", "give its length as --seq"
        )
    reading.state("seq", keys.count(key, 1024), keys, key)
    holder, key = _loading(keys, "dtype", "torch_dtype")
    reading.weights = loaded_width(holder, key, reading)
    if key not in holder:
        reading.assume("job-dtype", "TRL loads the model in float32, as no `dtype` says otherwise")
    read_attention(*_loading(keys, "attn_implementation"), reading)
    reading.values["loss"] = "plain" if keys.number("label_smoothing_factor") else "tiled"
    reading.assume(
        "job-sft", "Taken for `trl sft` on text, as the file does not name its trainer; DPO and images need more"
    )
    if reading.values["loss"] == "tiled" and not reading.given.flags.loss:
        reading.assume("job-loss", f"{TITLE} holds a tile of logits at a time; if yours holds them all, --loss plain")
    reading.liger = keys.switch("use_liger_kernel")
    if keys.switch("activation_offloading") and reading.values["recompute"] == "full":
        reading.offload("activations")
    else:
        reading.leave_out(keys, less=["activation_offloading"])
    reading.leave_out(keys.section("model_init_kwargs"), less=("use_kernels", "quantization_config"))
    if keys.switch("load_in_4bit") or keys.switch("load_in_8bit"):
        reading.values["quantize"] = "nf4" if keys.switch("load_in_4bit") else "int8"
    reading.upcast = "never"
    if reading.is_quantized and reading.mixed == "bf16":
        reading.unmodelled("the 16-bit adapters that TRL gives a quantized model", more=False)
    if keys.switch("load_in_4bit") and not keys.switch("use_bnb_nested_quant"):
        reading.unmodelled("use_bnb_nested_quant false (0.4 bits a weight)", more=True)
    if keys.switch("use_peft"):
        for name, key, default in (("lora", "lora_r", 16), ("lora_alpha", "lora_alpha", 32)):
            reading.state(name, keys.get(key) if key in keys else default, keys, key)
        reading.state("lora_dropout", keys.number("lora_dropout", 0.05), keys, "lora_dropout")
        targets = peft_targets(keys, "lora_target_modules", reading, pattern=True)
        reading.values["lora_targets"] = with_parameters(targets, keys, "lora_target_parameters", reading)
        reading.leave_out(keys, more=("lora_modules_to_save", "use_dora"))


def write(keys: JobKeys, reading: Reading, wanted: dict[str, Any], *, leads: bool) -> None:
    trainer.write_common(keys, reading, wanted)
    trainer.write_checkpointing(keys, wanted)
    if "seq" in wanted:
        keys.set(_length_key(keys), wanted["seq"])
    if "attention" in wanted:
        holder, key = _loading(keys, "attn_implementation")
        holder.set(key, wanted["attention"])
    if wanted.get("precision", "").endswith("-true"):
        holder, key = _loading(keys, "dtype", "torch_dtype")
        holder.set(key, _DTYPE_NAMES[wanted["precision"][:4]])
    if (is_wanted := reading.offload_change(wanted, "activations")) is not None:
        keys.set("activation_offloading", is_wanted)
    if "lora" in wanted:
        keys.values |= {"use_peft": True, "lora_r": wanted["lora"]}
    if "lora" in wanted or "lora_targets" in wanted:
        keys.set("lora_target_modules", list(wanted.get("lora_targets", ())) or ALL_LINEAR)
        keys.replace("lora_target_parameters", None)
    if wanted.get("quantize") == "nf4":
        keys.values |= {"load_in_4bit": True, "use_bnb_nested_quant": True}
        keys.replace("load_in_8bit", False)
        if reading.sharder and reading.mixed in ("bf16", "fp16"):  # shards must have one dtype
            keys.set("bnb_4bit_quant_storage", _DTYPE_NAMES[reading.mixed])
