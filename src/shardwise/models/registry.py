"""Registers the described families. A module under `families` adds one with `@family`; nothing else needs to know."""

import functools
import pkgutil
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any, NamedTuple

from shardwise.models.config import Config
from shardwise.spec.shape import Shape

Describe = Callable[[Config], Shape]


class Family(NamedTuple):
    title: str
    describe: Describe
    defaults: Mapping[str, Any]  # transformers' own, for absent keys
    aliases: Mapping[str, str]  # other spelling -> key
    tensor_parallel: bool  # the tests compare its tensor-parallel gradients with one process's


_FAMILIES: dict[str, Family] = {}

# Plans name these by a hash of their shape, and all others by one of their config. Describing a model that used to be
# traced must not orphan its plans, so this set never grows.
FINGERPRINTED_BY_SHAPE = frozenset(
    "bloom chatglm deepseek_v2 deepseek_v3 falcon gemma gemma2 gemma3 gemma3_text glm glm4 glm4_moe gpt2 gpt_bigcode "  # noqa: SIM905
    "gpt_neox gpt_oss gptj granite llama mistral mixtral mpt olmo2 olmo3 opt phi3 qwen qwen2 qwen3 qwen3_moe "
    "starcoder2".split()
)


def family(
    model_type: str,
    title: str,
    defaults: Mapping[str, Any],
    *,
    aliases: Mapping[str, str] | None = None,
    tensor_parallel: bool = False,
) -> Callable[[Describe], Describe]:
    def register(describe: Describe) -> Describe:
        _FAMILIES[model_type] = Family(title, describe, defaults, aliases or {}, tensor_parallel)
        return describe

    return register


@functools.cache
def families() -> Mapping[str, Family]:
    """Import every family's module, and return the families by `model_type`."""
    package = import_module("shardwise.models.families")
    for module in pkgutil.iter_modules(package.__path__):
        import_module(f"{package.__name__}.{module.name}")
    return _FAMILIES
