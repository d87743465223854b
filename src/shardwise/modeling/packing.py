"""Runs a transformers model on sequences that lie end to end in one row, with attention kept within each.

For the length of a step the model's configs name our attention. Its mask function builds no mask: it returns the
boundaries, which then travel to every layer in the mask's place. So a block that is run again in backward, or between
other micro-batches of a pipeline, has those of its own call.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cached_property, partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig

from shardwise.modeling import compat
from shardwise.modeling.structure import ModelStructure
from shardwise.modeling.varlen import Boundaries, fused_attention
from shardwise.spec.shape import Attention, NoMixer, Shape

_BEYOND_KERNELS = ("softcap", "s_aux", "position_bias")  # arguments that only transformers' own functions know
_calling: ContextVar[tuple["Packer", Boundaries | None]] = ContextVar("calling")


def shape_packs(shape: Shape | None) -> bool:
    """Say whether tokens see each other only in transformers' attention function, and know only `position_ids`."""
    if shape is None or not shape.native or not shape.quirks.attention_interface:
        return False
    mixers = {block.mixer for block in shape.blocks if not isinstance(block.mixer, NoMixer)}
    return bool(mixers) and all(
        isinstance(each, Attention) and not (each.indexer or each.temperature) for each in mixers
    )


def can_pack(structure: ModelStructure) -> bool:
    """Say so too of the model as the installed transformers has built it."""
    if not (shape_packs(structure.shape) and is_causal(structure)):
        return False
    config = structure.model.config.get_text_config()
    # GPT-2 has a function of its own for the first. Llama 4's chunks are no sliding windows, but are announced as such.
    if any(getattr(config, name, None) for name in ("reorder_and_upcast_attn", "attention_chunk_size")):
        return False
    return all(_eager_function(block) for block in structure.blocks)


def is_causal(structure: ModelStructure) -> bool:
    """Say whether no token's loss depends on the tokens after it."""
    config = structure.model.config.get_text_config()
    sees_ahead = getattr(config, "use_bidirectional_attention", None) in (True, "all")
    return structure.predicts_next_token and getattr(config, "is_causal", True) and not sees_ahead


def _eager_function(module: nn.Module) -> Any:
    homes = (sys.modules.get(kind.__module__) for kind in type(module).__mro__)  # FSDP2 subclasses a block
    return next(filter(None, (getattr(home, "eager_attention_forward", None) for home in homes)), None)


class Packer:
    """A packer lends a model attention over packed rows. With `recompute`, that keeps only its inputs for backward."""

    def __init__(self, model: Any, *, recompute: bool) -> None:
        self.model, self.recompute = model, recompute
        self.stock = ""  # the name of the model's own attention
        configs = (getattr(module, "config", None) for module in model.modules())
        self.configs = list({id(each): each for each in configs if isinstance(each, PreTrainedConfig)}.values())

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Switch the model's attention for forward and backward passes. Each call of it must be within `calling`."""
        self.stock = compat.attention_implementation(self.model.config.get_text_config())
        name = f"packed_{self.stock}"  # some families look for "flash" in it
        AttentionInterface.register(name, _attention)
        AttentionMaskInterface.register(name, _Visibility)
        with compat.attention_named(self.configs, name):
            yield

    @contextmanager
    def calling(self, boundaries: Boundaries | None) -> Iterator[None]:
        """Give the boundaries of the row that the model is about to get, or None for rows of one sequence each."""
        token = _calling.set((self, boundaries))
        try:
            yield
        finally:
            _calling.reset(token)


class _Visibility:
    """This stands for a mask. It says what each token sees, from the arguments of transformers' mask functions."""

    def __init__(self, **arguments: Any) -> None:
        self.packer, self.boundaries = _calling.get()
        if self.boundaries:
            arguments |= dict.fromkeys(("q_length", "kv_length"), self.boundaries.longest) | {"attention_mask": None}
        self._arguments = arguments

    def __getitem__(self, parts: tuple[slice, ...]) -> Self:
        """Stand for a slice that keeps every query, which Gemma 4 takes before its layers that borrow keys."""
        assert not any(part.start or part.stop for part in parts), "packed rows keep all their queries"
        return self

    def window(self, length: int) -> int | None:
        """Return the sliding window, if it hides anything within so many tokens."""
        size: int | None = self._arguments.get("local_size")
        return size if size and size < length else None

    @cached_property
    def stock_mask(self) -> Any:
        """Build the model's own mask, for the longest sequence."""
        return compat.mask_function(self.packer.stock)(**self._arguments)

    def pieces(self, query: Tensor, key: Tensor, value: Tensor) -> Iterator[tuple[Any, ...]]:
        """Yield the mask, queries, keys and values of each call that attends within the sequences."""
        lengths = self.boundaries.lengths if self.boundaries else ()
        for length, *states in zip(lengths, *(each.split(lengths, dim=2) for each in (query, key, value)), strict=True):
            if self.packer.stock != "sdpa":  # it holds scores of that size anyway
                yield self.stock_mask[..., :length, :length], *states
            elif window := self.window(length):
                yield from self._by_windows(window, *states)
            else:
                yield None, *states

    def _by_windows(self, window: int, query: Tensor, key: Tensor, value: Tensor) -> Iterator[tuple[Any, ...]]:
        """Take a window of queries at a time, so that the mask does not grow with the sequence."""
        first, *later = query.split(window, dim=2)
        yield None, first, key[:, :, :window], value[:, :, :window]
        for number, queries in enumerate(later):
            count = queries.shape[2]
            seen = slice(number * window + 1, (number + 1) * window + count)
            yield self._band[..., :count, : count + window - 1], queries, key[:, :, seen], value[:, :, seen]

    @cached_property
    def _band(self) -> Tensor:
        assert self.boundaries is not None
        window = self._arguments["local_size"]
        rows, device = min(window, self.boundaries.longest - window), self.boundaries.offsets.device
        return torch.ones(1, 1, rows, rows + window - 1, dtype=torch.bool, device=device).triu().tril(window - 1)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: _Visibility, **options: Any
) -> tuple[Tensor, None]:
    attend = partial(_attend, module, attention_mask, options)
    if attention_mask.packer.recompute and "flash" not in attention_mask.packer.stock:
        return checkpoint(attend, query, key, value, use_reentrant=False), None
    return attend(query, key, value), None


def _attend(module: Any, seen: _Visibility, options: dict[str, Any], *states: Tensor) -> Tensor:
    name, boundaries = seen.packer.stock, seen.boundaries
    function = _eager_function(module) if name == "eager" else compat.attention_function(name)

    def stock(mask: Tensor | None, *states: Tensor, **more: Any) -> Tensor:
        with compat.attention_named([module.config], name):  # flash finds its package by that name
            output: Tensor = function(module, *states, mask, **options | more)[0]
        return output

    if boundaries is None:
        return stock(seen.stock_mask, *states)
    if "flash" in name:
        offsets, longest = boundaries.offsets, boundaries.longest
        return stock(
            None, *states, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets, max_length_q=longest, max_length_k=longest
        )
    window = seen.window(boundaries.longest)
    if len(boundaries.lengths) == 1 and not window:
        return stock(None if name == "sdpa" else seen.stock_mask, *states)
    is_plain = name == "sdpa" and not options.get("dropout") and all(options.get(k) is None for k in _BEYOND_KERNELS)
    if is_plain and (output := fused_attention(states, boundaries, options.get("scaling"), window)) is not None:
        return output
    # SDPA keeps its output, and the next layer the joined copy. Running it again in backward spares the first.
    each = partial(checkpoint, stock, use_reentrant=False) if name == "sdpa" and not seen.packer.recompute else stock
    return torch.cat([each(*piece) for piece in seen.pieces(*states)], dim=1)


def rotary_follows_length(model: Any) -> bool:
    """Say whether the model's rotary frequencies depend on the longest position of a call, as LongRoPE's do."""
    config = model.config.get_text_config()
    settings = repr([getattr(config, name, None) for name in ("rope_parameters", "rope_scaling")])
    return any(f"'{kind}'" in settings for kind in ("dynamic", "longrope", "su"))


@contextmanager
def rotating_as_padded(model: nn.Module, width: int) -> Iterator[None]:
    """Have a described model choose its rotary frequencies as it would for rows of `width` tokens."""

    def longer(positions: Tensor) -> Tensor:
        return functional.pad(positions, (0, 1), value=width - 1)

    def before(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if "position_ids" in kwargs:
            return args, kwargs | {"position_ids": longer(kwargs["position_ids"])}
        return (args[0], longer(args[1]), *args[2:]), kwargs

    def after(_: nn.Module, args: Any, tables: Any) -> Any:
        return tables[..., :-1, :] if isinstance(tables, Tensor) else tuple(table[..., :-1, :] for table in tables)

    with ExitStack() as undo:
        for module in model.modules():
            if hasattr(module, "rope_type") and type(module).__name__.endswith("RotaryEmbedding"):
                undo.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
                undo.enter_context(module.register_forward_hook(after))
        yield
