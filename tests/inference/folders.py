"""Small saved models, and plain transformers as the reference."""

import json
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import shardwise
from tests.tiny import TINY_LLAMA, build

PROMPT = torch.tensor([[5, 77, 130, 9, 201, 44]])
SHORT = shardwise.Settings(seq=8, new_tokens=4)
TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}\n{% endfor %}<assistant>"
_SIZES = {"vocab_size": 256, "hidden_size": 64, "num_hidden_layers": 4, "num_attention_heads": 4}
FAMILIES = {
    "llama": TINY_LLAMA,
    "tied": TINY_LLAMA | {"tie_word_embeddings": True},
    "gpt2": _SIZES | {"model_type": "gpt2", "max_position_embeddings": 512, "bos_token_id": 0, "eos_token_id": 0},
    "pythia": _SIZES | {"model_type": "gpt_neox", "intermediate_size": 128},  # its head is stored under another name
    "opt": _SIZES | {"model_type": "opt", "ffn_dim": 128, "word_embed_proj_dim": 32, "max_position_embeddings": 512},
    "gemma2": TINY_LLAMA | {"model_type": "gemma2", "head_dim": 16, "sliding_window": 4, "tie_word_embeddings": True},
    "mixtral": TINY_LLAMA | {"model_type": "mixtral", "num_local_experts": 4},
}


def save(folder, config=TINY_LLAMA, *, dtype=torch.float32, **options):
    build(config).to(dtype).save_pretrained(folder, **options)
    return folder


def add_tokenizer(folder, *, chat=False):
    """A token for each byte."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    made = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=TEMPLATE if chat else None)
    made.save_pretrained(folder)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def reference(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **{"dtype": torch.float32, **options})


def squeezed(folder, share=0.8, width=1):
    """RAM for `share` of the weights, and a disk."""
    files = [*Path(folder).glob("*.safetensors"), *Path(folder).glob("*.bin")]
    budget = int(sum(file.stat().st_size for file in files) * share * width)
    return shardwise.Hardware(on=f"cpu:{budget},disk", reserve=0)


def logits_of(model, ids=PROMPT):
    """Of a prefill and three greedy steps."""
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    ids = ids if model.device.type == "meta" else ids.to(model.device)
    out = model.generate(ids, attention_mask=torch.ones_like(ids), min_new_tokens=4, max_new_tokens=4, **options)
    return torch.stack(out.logits).cpu()


def greedy(model, ids, count):
    return model.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=count)[0, len(ids) :].tolist()


def streams(model):
    return "disk" in model.hf_device_map.values()
