"""Turns prompts into token ids."""

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import transformers

from shardwise.checkpoint.weights import open_weights
from shardwise.spec.commands.generation import Decoding
from shardwise.spec.errors import InputError, shown

Message = Mapping[str, str]
Prompt = str | Sequence[Message] | Sequence[int]

_VOCABULARIES = (
    "tokenizer.json",
    "vocab.json",
    "vocab.txt",
    "tekken.json",
    "*.model",
    "*.tiktoken",
    "tokenization_*.py",
)


def load_tokenizer(folder: Path, *, trust_remote_code: bool) -> Any:
    """Load the folder's tokenizer, or return None: transformers would make an empty one from the config alone."""
    if not _has_tokenizer(folder):
        with contextlib.suppress(InputError):  # loading reports what is wrong with the weights
            folder = open_weights(folder, verify=False).assets or folder  # a run's newest step, or an adapter's base
    if not _has_tokenizer(folder):
        return None
    try:
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:  # the tokenizers library raises plain `Exception`
        reason = " ".join(str(error).split())[:300]
        own_code = "trust_remote_code" in str(error)
        hint = "read its code, then pass --trust-remote-code" if own_code else "fetch or save its files again"
        raise InputError(f"cannot read the tokenizer in {folder}: {reason}", hint) from error


def _has_tokenizer(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in _VOCABULARIES)


def encode(prompt: Prompt, tokenizer: Any, decoding: Decoding) -> list[int]:
    """Return the token ids of a text or a conversation. A prompt of token ids passes as it is."""
    ids: list[Any] = list(prompt)
    if isinstance(prompt, str) or not all(isinstance(item, int) for item in ids):
        if tokenizer is None:
            raise InputError(
                "the model's folder holds no tokenizer, so it cannot read text",
                "copy the tokenizer's files into it, or give token ids",
            )
        ids = _tokenized(prompt, tokenizer, decoding)
    if not ids:
        raise InputError(f"the prompt {shown(prompt)} has no tokens", "give some text to continue")
    return ids


def _tokenized(prompt: Any, tokenizer: Any, decoding: Decoding) -> list[int]:
    templated = bool(getattr(tokenizer, "chat_template", None)) and not decoding.raw
    if isinstance(prompt, str):
        prompt = prompt.encode(errors="replace").decode()  # a shell can pass bytes that are not text
        if not templated and decoding.system is None:
            return list(tokenizer(prompt, verbose=False)["input_ids"])
        prompt = [{"role": "user", "content": prompt}]
    if not all(isinstance(message, Mapping) and {"role", "content"} <= message.keys() for message in prompt):
        raise InputError(
            f"a prompt is text, messages or token ids, not {shown(prompt)}",
            'write messages like [{"role": "user", "content": "Hello"}]',
        )
    if not templated:
        cause = "--raw leaves it out" if decoding.raw else "this model has none"
        raise InputError(f"a chat or a system message needs a chat template, and {cause}", "give plain prompts")
    system = [] if decoding.system is None else [{"role": "system", "content": decoding.system}]
    try:
        text = tokenizer.apply_chat_template([*system, *prompt], add_generation_prompt=True, tokenize=False)
    except Exception as error:  # templates raise their own errors, through jinja
        raise InputError(f"the model's chat template refuses this prompt: {error}", "try --raw") from error
    return list(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])
