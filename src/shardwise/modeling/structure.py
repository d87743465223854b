"""Finds where a transformers model keeps its blocks, and what runs before and after them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

from shardwise.modeling.blocks import find_all_blocks
from shardwise.spec.shape import Shape


@dataclass(frozen=True)
class ModelStructure:
    model: Any
    shape: Shape | None  # None unless it is a described decoder, run by transformers' own code

    @property
    def blocks(self) -> list[nn.Module]:
        if self.shape:
            return list(self.model.get_submodule(self.shape.modules.blocks))
        return [self.model.get_submodule(name) for name in find_all_blocks(self.model)]

    @property
    def embedding(self) -> nn.Module:
        embedding: nn.Module = self.model.get_input_embeddings()
        return embedding

    @property
    def head(self) -> nn.Module:
        head: nn.Module = self.model.get_output_embeddings()
        return head

    @property
    def predicts_next_token(self) -> bool:
        return not (self.model.config.is_encoder_decoder or type(self.model).__name__.endswith("ForMaskedLM"))


def with_hidden(change: Callable[[Any], Any]) -> Callable[..., Any]:
    """Make a forward pre-hook (with keywords) that changes the hidden states, however they are passed."""

    def hook(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if args:
            return (change(args[0]), *args[1:]), kwargs
        return args, {**kwargs, "hidden_states": change(kwargs["hidden_states"])}

    return hook
