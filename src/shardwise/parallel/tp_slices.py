"""Says along which dimension tensor parallelism cuts each weight, and LoRA's factors with it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from shardwise.modeling.tp_plan import Site, base_layer


@dataclass
class ShardDims:
    """Shard dims say how tensor and expert parallelism shard each of the model's parameters, by its `id`."""

    dims: dict[int, int] = field(default_factory=dict)  # the dimension along which it is cut
    sections: dict[int, tuple[int, ...]] = field(default_factory=dict)  # the lengths of what is packed along that
    partial: set[int] = field(default_factory=set)  # whole on each rank, with only a part of its gradient
    experts: set[int] = field(default_factory=set)  # cut by expert parallelism, and not by tensor parallelism

    def cut(self, parameter: Tensor, dim: int, proportions: Sequence[int] = ()) -> None:
        self.dims[id(parameter)] = dim
        if proportions:
            length = parameter.shape[dim]
            self.sections[id(parameter)] = tuple(length * part // sum(proportions) for part in proportions)


def cuts(site: Site) -> Iterator[tuple[Tensor, int]]:
    """Yield each parameter that a site's rule cuts, with the dimension."""
    kind, target = site.rule.kind, site.target
    if kind in ("heads", "norm"):
        yield from ((parameter, 0) for parameter in ([target] if isinstance(target, Tensor) else target.parameters()))
    elif kind == "addend":
        return
    elif isinstance(target, Tensor):
        dim = target.ndim - (2 if kind == "columns" else 1)
        yield target, dim
        yield from _expert_factors(site.parent, site.name, dim)
    else:
        yield from linear_cuts(target, outputs=kind == "columns")


def linear_cuts(linear: Any, *, outputs: bool) -> Iterator[tuple[Tensor, int]]:
    """Yield the cuts that divide a linear layer's outputs, or else its inputs."""
    base = base_layer(linear)
    yield base.weight, 0 if outputs else 1
    if outputs and base.bias is not None:
        yield base.bias, 0
    if base is not linear:
        yield from _factors(linear, outputs=outputs)


def _expert_factors(wrapper: Any, name: str, dim: int) -> Iterator[tuple[Tensor, int]]:
    """Yield the cut of the adapter on stacked matrices. peft nests one wrapper for each parameter of a module."""
    while hasattr(wrapper, "base_layer"):
        if wrapper.parameter_name == name:
            # peft takes them for [experts, in, out], unless this private flag says otherwise.
            outputs_dim = 1 if getattr(wrapper, "_did_swap_in_out_features", False) else 2
            yield from _factors(wrapper, outputs=dim == outputs_dim)
        wrapper = wrapper.base_layer


def _factors(wrapper: Any, *, outputs: bool) -> Iterator[tuple[Tensor, int]]:
    factors: nn.Module = wrapper.lora_B if outputs else wrapper.lora_A
    return ((parameter, 0 if outputs else 1) for parameter in factors.parameters())
