"""Drawn peft adapters on drawn bases: `convert` and `load` against peft's live model."""

import random

import peft
import pytest
import torch

import shardwise
from shardwise import checkpoint
from shardwise.spec.errors import InputError
from tests.checkpoint.samples import pretrained
from tests.inference.folders import SHORT, streams
from tests.tiny import build

DRAWS = 30
VOCAB = 96
_SIZES = {"vocab_size": VOCAB, "hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2}
_SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_GATED = {"intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 16}
_PROJECTIONS = ["q_proj", "v_proj", "o_proj", "up_proj", "down_proj"]
# Each base's own config, its embedding, a norm, and layers to adapt. Some of each one's matrices are square.
BASES = {
    "llama": (_GATED | {"attention_bias": True, "mlp_bias": True}, "embed_tokens", "norm", _PROJECTIONS),
    "gemma2": (_GATED, "embed_tokens", "input_layernorm", _PROJECTIONS),  # it scales its embedding
    "gpt2": ({"n_positions": VOCAB}, "wte", "ln_f", ["c_attn", "c_proj", "c_fc", "wpe"]),  # Conv1D
    "gpt_neox": ({"intermediate_size": 64}, "embed_in", "final_layer_norm", ["query_key_value", "dense"]),
    "gptj": ({"rotary_dim": 8}, "wte", "ln_f", ["q_proj", "out_proj", "fc_in"]),  # its head has a bias
    "mixtral": (_GATED | {"num_local_experts": 2}, "embed_tokens", "norm", ["q_proj", "o_proj", "w2", "gate"]),
}


def draw_options(family, rng, vocab):
    _, embedding, norm, layers = BASES[family]
    targets, copied = rng.sample(layers, rng.randint(1, 2)), [norm] if rng.random() < 0.2 else []
    options = {"r": rng.choice([2, 4]), "lora_alpha": rng.choice([1, 6, 2.5]), "use_rslora": rng.random() < 0.3}
    treated = {end: rng.choice(["frozen", "frozen", "adapted", "copied"]) for end in (embedding, "lm_head")}
    if rng.random() < 0.25:
        treated = dict.fromkeys(treated, "frozen")
        tokens = [5, vocab - 1]
        options["trainable_token_indices"] = rng.choice(
            [tokens, {"lm_head": tokens}, {embedding: tokens, "lm_head": tokens}, {embedding: tokens, "lm_head": [10]}]
        )
    else:
        options["ensure_weight_tying"] = rng.random() < 0.3 and len(set(treated.values()) - {"frozen"}) == 1
    targets += [end for end, how in treated.items() if how == "adapted"]
    copied += [end for end, how in treated.items() if how == "copied"]
    if rng.random() < 0.4:
        options["rank_pattern"] = {rng.choice(targets): 3}
        options["alpha_pattern"] = {rf"1\..*{targets[0]}": 7, rng.choice(targets): 3}
    variant = rng.choice(["plain", "use_dora", "lora_bias"])
    if variant == "use_dora" and not {"w2", "gate"} & {*targets}:
        options["use_dora"] = True
    elif variant == "lora_bias" and family in ("llama", "gpt2", "gpt_neox") and {*targets} <= {*layers} - {"wpe"}:
        options["lora_bias"] = True
    bias = rng.choice(["none", "none", "all", "lora_only"])
    return peft.LoraConfig(target_modules=targets, modules_to_save=copied or None, bias=bias, **options)


def draw_adapter(seed, folder):
    """Save a base and an adapter, and return peft's live model and whether its files hold all of it."""
    rng = random.Random(seed)
    family, tied = list(BASES)[seed % len(BASES)], rng.random() < 0.5
    base = build(_SIZES | BASES[family][0], seed=seed, model_type=family, tie_word_embeddings=tied)
    base.save_pretrained(folder / "base")
    base.name_or_path = base.config.name_or_path = str(folder / "base")
    vocab = rng.choice([VOCAB, VOCAB, VOCAB + 4, VOCAB + 4, VOCAB - 6])
    base.resize_token_embeddings(vocab, mean_resizing=False)
    model = peft.get_peft_model(base, draw_options(family, rng, vocab))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.05 * parameter.requires_grad)
    model.save_pretrained(
        folder / "adapter", save_embedding_layers=rng.choice(["auto", True]), safe_serialization=rng.random() < 0.8
    )
    # Where one of the two tables is adapted, peft does not save the other, however it was resized.
    saved = {".".join(key.split(".")[2:]) for key in peft.load_peft_weights(str(folder / "adapter"), "cpu")}
    tables = [key for key in saved if key.endswith(("weight", "bias")) and ".lora_" not in key]
    has = {end: any(f"{end}." in key for key in tables) for end in (BASES[family][1], "lm_head")}
    shared = tied and any("base_layer.weight" in key for key in tables)
    return model.eval(), vocab <= VOCAB or all(has.values()) or (shared and (family != "gptj" or has["lm_head"]))


def errors_of(seed, folder):
    """Return the largest difference from peft's logits: converted, resident and streamed."""
    live, is_whole = draw_adapter(seed, folder)
    if not is_whole:
        with pytest.raises(InputError, match=r"trained with 100 tokens and its base has 96, but it lacks the new rows"):
            checkpoint.convert(folder / "adapter", folder / "out")
        return []
    assert checkpoint.verify(folder / "adapter").ok
    assert checkpoint.convert(folder / "adapter", folder / "out").warnings == ()
    budget = int((folder / "out" / "model.safetensors").stat().st_size * 0.95)
    streamed, _ = shardwise.load(folder / "adapter", SHORT, shardwise.Hardware(on=f"cpu:{budget},disk", reserve=0))
    assert streams(streamed)
    models = pretrained(folder / "out"), shardwise.load(folder / "adapter", SHORT, "cpu")[0], streamed
    ids = torch.tensor([[5, 10, live.config.vocab_size - 1, 77, 3, live.config.vocab_size - 2]])
    with torch.no_grad():
        return [(model(ids).logits - live(ids).logits).abs().max().item() for model in models]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("seed", range(DRAWS))
def test_a_drawn_adapter_gives_the_logits_of_pefts_live_model(seed, tmp_path):
    assert all(error < 1e-4 for error in errors_of(seed, tmp_path))
