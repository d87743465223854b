"""Shared by the tests of data: byte-level tokenizers with any template, and samples spelt out with ⟦ ⟧."""

import json
from itertools import groupby

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from shardwise.spec.commands.training import DATA_RULES_VERSION, DataRules
from shardwise.training.data.encoder import Encoder
from shardwise.training.data.finder import find_data
from shardwise.training.data.samples import NO_LOSS, Samples, prepare_corpus

VOCAB = 512
PLAIN = (
    "{% for m in messages %}<|open|>{{ m.role }}\n{{ m.content }}<|close|>{% endfor %}"
    "{% if add_generation_prompt %}<|open|>assistant\n{% endif %}"
)
WITH_TOOLS = PLAIN.replace(
    "{{ m.content }}",
    "{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name }} {{ c.function.arguments | tojson }}{% endfor %}",
)


def byte_tokenizer(template=PLAIN, special=("<|open|>", "<|close|>"), *, eos="</s>", adds_bos=False):
    from tokenizers.processors import TemplateProcessing

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(list(dict.fromkeys(["<s>", "</s>", *special])))
    if adds_bos:
        backend.post_processor = TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 256)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token=eos, chat_template=template
    )


def corpus_of(path, tokenizer, *, ends=(), vocab=VOCAB, advance=lambda tokens: None, **rules):
    end_ids = tokenizer.convert_tokens_to_ids([tokenizer.eos_token, *ends]) if tokenizer.eos_token else []
    encoder = Encoder(tokenizer, end_ids, DataRules(version=DATA_RULES_VERSION, **rules))
    return prepare_corpus(find_data([path], columns=rules.get("columns")).sources, lambda: encoder, vocab, advance)


def spelt_out(corpus, tokenizer, seq=8192):
    """Each sample as text, with what is learnt in ⟦ ⟧."""
    samples, texts = Samples(corpus, seq), []
    for index in range(len(samples)):
        rows = samples.rows([index])
        pairs = zip(rows.input_ids[0, : rows.real_tokens].tolist(), rows.labels[0] != NO_LOSS, strict=False)
        runs = [(learnt, tokenizer.decode([i for i, _ in run])) for learnt, run in groupby(pairs, lambda pair: pair[1])]
        texts.append("".join(f"⟦{text}⟧" if learnt else text for learnt, text in runs))
    return texts


def user(content):
    return {"role": "user", "content": content}


def answer(content, **more):
    return {"role": "assistant", "content": content, **more}


def call(name, arguments, identity="call00001"):
    return {"id": identity, "type": "function", "function": {"name": name, "arguments": arguments}}


def write_rows(path, *rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
