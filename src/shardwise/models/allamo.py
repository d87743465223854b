"""Reads allamo's configs (github.com/chrisociepa/allamo): a checkpoint's `config_X.json`, or a flat training one."""

from collections.abc import Mapping
from typing import Any

from shardwise.models.config import Config
from shardwise.spec.errors import InputError, unknown
from shardwise.spec.shape import Shape

MODEL_TYPE = "bielik2"

# From allamo/configuration.py.
_DEFAULTS = {"vocab_size": 32000, "n_layer": 12, "n_head": 12, "head_size": 64, "n_embd": 768, "block_size": 1024}
_DEFAULTS |= {"batch_size": 4, "gradient_accumulation_steps": 8}
_PRECISIONS = {"float32": "fp32", "float16": "fp16-mixed", "bfloat16": "bf16-mixed", "bfloat16-true": "bf16-true"}
_OWN_KEYS = ("block_size", "head_size", "batch_size", "gradient_accumulation_steps", "rope_freq_base", "mfu_flops_peak")


def is_allamo(config: Mapping[str, Any]) -> bool:
    if "model_args" in config or config.get("model_type") == MODEL_TYPE:
        return True
    return "model_type" not in config and any(key in config for key in _OWN_KEYS)


def model_args(config: Mapping[str, Any], origin: str = "the allamo config") -> Config:
    outer = Config(config, _DEFAULTS, {}, origin)
    return outer.nested("model_args", _DEFAULTS) if "model_args" in config else outer


def to_transformers(config: Mapping[str, Any], args: Config | None = None) -> dict[str, Any]:
    """Return the Llama config with the same sizes. Options that Llama lacks are left to `with_options`."""
    args = args or model_args(config)
    hidden, heads, bias = args.size("n_embd"), args.size("n_head"), args.flag("bias")
    multiple = args.optional("multiple_of") or 256
    converted = {
        "model_type": "llama",
        "vocab_size": args.size("vocab_size"),
        "hidden_size": hidden,
        "intermediate_size": args.size("intermediate_size", -(-(8 * hidden // 3) // multiple) * multiple),
        "num_hidden_layers": args.depth("n_layer"),
        "num_attention_heads": heads,
        "num_key_value_heads": args.size("num_kv_heads", heads),
        "head_dim": args.size("head_size", hidden // heads),
        "max_position_embeddings": args.size("block_size"),
        "attention_bias": bias,
        "mlp_bias": bias,
        "attention_dropout": args.fraction("dropout"),
        "hidden_act": args.text("act_fn", "silu"),
        "tie_word_embeddings": False,
    }
    for theirs, ours in (
        ("norm_eps", "rms_norm_eps"),
        ("rope_freq_base", "rope_theta"),
        ("rope_scaling", "rope_scaling"),
    ):
        if args.get(theirs) is not None:
            converted[ours] = args.get(theirs)
    if args.get("rope_freq_scale") not in (None, 1):
        converted["rope_scaling"] = {"rope_type": "linear", "factor": args.get("rope_freq_scale")}
    return converted


def with_options(shape: Shape, args: Config) -> Shape:
    """Add what allamo has beyond Llama. transformers cannot then build the model."""
    from shardwise.models.parts import with_head_norms, with_output_gate

    block = shape.blocks[0]
    attention = shape.attentions[0].replace(window=args.optional("sliding_window"))
    if args.flag("qk_norm"):
        attention = with_head_norms(attention)
    if args.flag("attn_output_gate"):
        attention = with_output_gate(attention)
    mlp: Any = block.mlp
    if not args.flag("gated_mlp", True):
        mlp = mlp.replace(inputs=mlp.inputs[1:], gated=False)
    changed = block.replace(mixer=attention, mlp=mlp)
    native = changed == block and not args.flag("exclusive_self_attention")
    changed = changed.replace(residual_dropout=args.fraction("dropout"))
    return shape.replace(blocks=(changed,) * len(shape.blocks), native=native)


def workload_defaults(config: Mapping[str, Any], args: Config) -> dict[str, Any]:
    """Return the settings that the config's own run used."""
    if "model_args" in config and not config.get("config"):  # imported from Hugging Face, and never trained
        return {"seq": args.size("block_size")}
    run = Config(config, {}, {}, args.origin).nested("config", _DEFAULTS) if "model_args" in config else args
    dtype = run.text("dtype", "float16")
    if dtype not in _PRECISIONS:
        error = unknown("`dtype`", dtype, _PRECISIONS)
        raise InputError(f"{error.message} in {args.origin}", error.hint)
    settings = {
        "batch": run.size("batch_size"),
        "grad_accum": run.size("gradient_accumulation_steps"),
        "seq": args.size("block_size"),
        "precision": _PRECISIONS[dtype],
    }
    return settings | ({"recompute": "full"} if run.flag("gradient_checkpointing") else {})
