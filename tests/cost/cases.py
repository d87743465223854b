"""Freshly drawn small models and workloads, and their real peak memory under a plain transformers loop."""

import copy
import gc

from shardwise.cost.predict import predict_inference, predict_training
from shardwise.hardware.cluster import resolve_cluster
from shardwise.models.read import model_from_config
from shardwise.spec.layout import Layout, Placement
from shardwise.spec.workload import Lora, Workload
from tests.cost.options import MULTIMODAL, TEXT_OPTIONS

_EXPERTS = ("mixtral", "qwen3_moe", "gpt_oss", "glm4_moe", "deepseek_v2", "deepseek_v3")
_WINDOWED = ("mistral", "gemma2", "gemma3_text", "olmo3", "starcoder2", "phi3", "gpt_oss", "qwen2", "qwen3")
_ONE_KV_EACH = (
    "gpt2",
    "gpt_bigcode",
    "gptj",
    "gpt_neox",
    "opt",
    "bloom",
    "falcon",
    "mpt",
    "deepseek_v2",
    "deepseek_v3",
)
FAMILIES = tuple(
    dict.fromkeys(("llama", "granite", "gemma", "olmo2", "glm", "glm4", *_WINDOWED, *_ONE_KV_EACH, *_EXPERTS))
)
UNUSUAL_FAMILIES = (*TEXT_OPTIONS, *MULTIMODAL)
ALL_FAMILIES = (*FAMILIES, *UNUSUAL_FAMILIES)


def draw_config(family, rng):
    if family in MULTIMODAL:
        text_types, options, towers = MULTIMODAL[family]
        text = draw_config(rng.choice(text_types), rng)
        top = {"model_type": family, "tie_word_embeddings": rng.random() < 0.5}
        return top | {"text_config": text | options(rng, text)} | towers(rng)
    heads, head_dim = rng.choice([2, 4, 8]), rng.choice([16, 32])
    hidden, ffn = heads * head_dim, 16 * rng.randint(4, 32)
    config = {
        "model_type": family,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_hidden_layers": rng.randint(2, 4),
        "vocab_size": rng.choice([128, 256, 256, 1000, 4000]),
        "tie_word_embeddings": rng.random() < 0.5,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    if family not in _ONE_KV_EACH:
        config |= {"intermediate_size": ffn, "num_key_value_heads": rng.choice([n for n in (1, 2, 4, 8) if n <= heads])}
        config["head_dim"] = head_dim if family in ("olmo2", "olmo3") else rng.choice([head_dim, head_dim, 32])
    if family in _WINDOWED:
        config |= {"sliding_window": rng.choice([16, 48, 4096]), "sliding_window_pattern": 2}
    if family in _EXPERTS:
        count = rng.choice([4, 8])
        config |= {"num_local_experts": count, "num_experts_per_tok": rng.randint(1, 3), "intermediate_size": ffn}
        config |= {"moe_intermediate_size": 16 * rng.randint(2, 8), "n_group": 1, "topk_group": 1}
        config |= {"first_k_dense_replace": rng.randint(0, 1), "n_shared_experts": rng.randint(1, 2)}
    if family in ("deepseek_v2", "deepseek_v3"):
        config |= {"n_routed_experts": config.pop("num_local_experts"), "num_key_value_heads": heads}
        config |= {"kv_lora_rank": 32, "q_lora_rank": rng.choice([None, 48]), "v_head_dim": rng.choice([16, 32])}
        config |= {"qk_nope_head_dim": 16, "qk_rope_head_dim": 16}
    if family in TEXT_OPTIONS:
        return config | TEXT_OPTIONS[family](rng, config)
    return config | _options(family, rng, config, ffn)


def _options(family, rng, config, ffn):
    def flip():
        return rng.random() < 0.5

    grouped = flip()
    return {
        "llama": {"attention_bias": flip(), "mlp_bias": flip(), "attention_dropout": rng.choice([0.0, 0.0, 0.1])},
        "qwen2": {"use_sliding_window": flip(), "max_window_layers": 1},
        "glm4_moe": {"use_qk_norm": flip()},
        "gpt2": {"n_inner": ffn, "n_positions": 512},
        "gpt_bigcode": {"n_inner": ffn, "n_positions": 512, "multi_query": flip()},
        "gptj": {"n_inner": ffn, "n_positions": 512, "rotary_dim": 8},
        "gpt_neox": {"intermediate_size": ffn, "use_parallel_residual": flip()},
        "opt": {
            "ffn_dim": ffn,
            "max_position_embeddings": 512,
            "do_layer_norm_before": flip(),
            "word_embed_proj_dim": rng.choice([config["hidden_size"], 48]),
        },
        "falcon": {
            "new_decoder_architecture": grouped,
            "num_kv_heads": 2 if grouped else None,
            "multi_query": flip(),
            "parallel_attn": grouped or flip(),
            "bias": flip(),
            "alibi": rng.random() < 0.2,
        },
    }.get(family, {})


def draw_case(family, rng, tasks=("train", "train", "train", "forward", "generate")):
    """A config, a workload and a layout."""
    config, task = draw_config(family, rng), rng.choice(tasks)
    optimizer = rng.choice(["adamw", "adamw", "sgd", "rmsprop", "adagrad"])
    has_sdpa = model_from_config(config).shape.quirks.has_sdpa
    workload = Workload(
        task=task,
        stack="transformers",
        seq=rng.choice([8, 16, 33, 64, 128, 200]),
        new_tokens=rng.choice([2, 8]) if task == "generate" else 0,
        precision=rng.choice(["fp32", "bf16-mixed", "bf16-true"]),
        optimizer=optimizer,
        optimizer_impl=rng.choice(["loop", "foreach", "fused"][: 2 if optimizer == "rmsprop" else 3]),
        attention=rng.choice(["sdpa", "eager"]) if has_sdpa else "eager",
        lora=Lora(rank=rng.choice([4, 16])) if task == "train" and rng.random() < 0.3 else None,
    )
    recompute = "full" if task == "train" and rng.random() < 0.35 else "none"
    return config, workload, Layout(batch=rng.choice([1, 2, 3]), recompute=recompute)


def predicted(config, workload, layout, on="cpu:8GiB"):
    model, cluster = model_from_config(config), resolve_cluster(on, workload.task)
    if workload.task == "train":
        return predict_training(model, workload, layout, cluster)
    return predict_inference(
        model, workload, Placement(device_map={"": 0 if cluster.count("gpu") else "cpu"}, batch=layout.batch), cluster
    )


def real_model(config, workload, layout, **options):
    import torch
    import transformers

    from shardwise.modeling.lora import unadaptable
    from tests.tiny import model_class

    torch.manual_seed(0)
    built = transformers.AutoConfig.for_model(**copy.deepcopy(config))
    built.get_text_config().use_cache = workload.task == "generate"
    model = model_class(config).from_config(
        built,
        dtype=getattr(torch, workload.weight_dtype),
        attn_implementation=None if workload.attention == "sdpa" else workload.attention,
        **options,
    )
    if layout.recompute == "full":
        enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
        enable({"use_reentrant": False})
    if workload.lora:
        import peft

        targets = list(workload.lora.targets) or "all-linear"
        lora = peft.LoraConfig(r=workload.lora.rank, target_modules=targets, exclude_modules=unadaptable(model))
        model = peft.get_peft_model(model, lora)
    if shape := model_from_config(config).shape:
        for name, parameter in model.named_parameters():  # or Adagrad would keep state for what gets no gradient
            parameter.requires_grad &= not shape.modules.is_untrained(name)
    return model.train(workload.task == "train")


def plain_loop(model, workload, layout, mark=lambda phase: None):
    import torch

    ids = torch.randint(3, model.config.get_text_config().vocab_size, (layout.batch, workload.seq))
    autocast = torch.autocast("cpu", torch.bfloat16, enabled=workload.autocast)
    if workload.task != "train":
        length = {"min_new_tokens": workload.new_tokens, "max_new_tokens": workload.new_tokens}
        with torch.no_grad(), autocast:
            model.generate(ids, do_sample=False, **length) if workload.task == "generate" else model(input_ids=ids)
        return
    kind = {"adamw": "AdamW", "sgd": "SGD", "rmsprop": "RMSprop", "adagrad": "Adagrad"}[workload.optimizer]
    how = {"fused": True} if workload.optimizer_impl == "fused" else {"foreach": workload.optimizer_impl == "foreach"}
    optimizer = getattr(torch.optim, kind)([p for p in model.parameters() if p.requires_grad], lr=1e-5, **how)
    for _ in range(2):
        for _ in range(layout.grad_accum):
            mark("forward")
            with autocast:
                loss = model(input_ids=ids, labels=ids).loss
            mark("backward")
            loss.backward()
        mark("optimizer")
        optimizer.step()
        optimizer.zero_grad()


def measured(config, workload, layout):
    """The meter of the real run: the CPU allocator's own events."""
    from shardwise.meter.memory import MemoryMeter, reference_kernels

    gc.collect()
    gc.freeze()  # or the meter's collection would walk all that earlier cases imported, each time
    with reference_kernels():
        model = real_model(config, workload, layout)
        with MemoryMeter("cpu", holding=model) as meter:
            plain_loop(model, workload, layout, meter.mark)
    return meter
