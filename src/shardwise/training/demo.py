"""Writes a tiny Llama, a byte-level tokenizer and a short text: enough to run every command with no download."""

import json
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

END = "<|end|>"

TEXT = """\
A model that does not fit on one device can still be trained on two.
First count the bytes: weights, gradients, optimizer state and activations.
Then choose a split, so that each device holds only its own share.
Run the plan, and set what was measured beside what was predicted.
When the two agree, the next plan can be trusted before it runs.
"""
REPEATS = 20  # the text's length is no multiple of the window's, so each copy is cut in other places

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 257,  # every byte, and the end of a document
    "hidden_size": 64,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": 256,
}


def write_text(path: Path) -> None:
    path.write_text(TEXT * REPEATS)


def write_model(folder: Path) -> None:
    """Write a config and a tokenizer, without weights."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG, indent=2) + "\n")
    write_byte_tokenizer(folder)


def write_byte_tokenizer(folder: Path) -> None:
    vocabulary = {symbol: index for index, symbol in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([END])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2) + "\n")
