"""Checkpoints as other programs write them, made without shardwise, and ways to compare and damage them."""

import hashlib
import json
import re

import torch
import transformers

IDS = torch.arange(48).view(2, 24) * 5 % 97

# From allamo's own export script, read backwards.
_TO_ALLAMO = {
    "model.embed_tokens": "tok_embeddings",
    "model.": "",
    "self_attn.o_proj": "attention.c_proj",
    "self_attn": "attention",
    "mlp": "feed_forward",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
}
MODEL_ARGS = {
    "block_size": 2048,
    "vocab_size": 256,
    "n_layer": 4,
    "n_head": 4,
    "num_kv_heads": 2,
    "head_size": 16,
    "n_embd": 64,
    "intermediate_size": 128,
    "bias": False,
    "dropout": 0.0,
    "norm_eps": 1e-6,
    "rope_freq_base": 10000,
    "sliding_window": None,
}


def allamo_state(model, prefix=""):
    pattern = "|".join(map(re.escape, _TO_ALLAMO))
    return {
        prefix + re.sub(pattern, lambda m: _TO_ALLAMO[m[0]], name): value for name, value in model.state_dict().items()
    }


def write_allamo(folder, model, name="ckpt", *, step=100, prefix="", md5=False, **args):
    folder.mkdir(exist_ok=True)
    path = folder / f"model_{name}.pt"
    torch.save(allamo_state(model, prefix), path)
    config = {"model_args": MODEL_ARGS | args, "iter_num": step}
    if md5:
        config["checkpoint_md5sum"] = hashlib.md5(path.read_bytes()).hexdigest()
    (folder / f"config_{name}.json").write_text(json.dumps(config))
    return path


def write_bin(folder, model, state=None, **options):
    model.config.save_pretrained(folder)
    torch.save(state or model.state_dict(), folder / "pytorch_model.bin", **options)
    return folder


@torch.no_grad()
def logits(model):
    return model.eval()(IDS).logits


def pretrained(folder):
    """Through transformers, which must find every tensor and no other."""
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def same_state(one, other):
    return one.keys() == other.keys() and all(torch.equal(one[name], other[name]) for name in one)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def flip(path, at=None, bits=0x01):
    data = bytearray(path.read_bytes())
    data[len(data) // 2 if at is None else at] ^= bits
    path.write_bytes(data)


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def train(model, optimizer, steps):
    for step in steps:
        batch = (IDS + step) % 97
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
