"""Applies expert parallelism by all-to-all, as in Lepikhin et al. 2020 ("GShard"), from outside the model.

A rank's experts module keeps its class and names, and holds a run of whole experts. Hooks send each of a token's picks
to the rank with that expert, and bring the results back. In between, the module runs transformers' own grouped
products, on rows that each have one pick. No pick is dropped, and nothing is padded to a capacity.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional

from shardwise.modeling.compat import is_routed_experts
from shardwise.modeling.structure import ModelStructure
from shardwise.modeling.tp_plan import base_layer
from shardwise.parallel.collectives import exchange
from shardwise.parallel.mesh import Axis, Mesh
from shardwise.parallel.tp_slices import ShardDims


def apply_expert_parallel(structure: ModelStructure, mesh: Mesh, dims: ShardDims) -> dict[nn.Module, list[nn.Module]]:
    """Attach the collectives, and add the experts' cuts to `dims`. Return each block's experts, with peft's wrappers.

    Call it after tensor parallelism, within whose hooks these must lie.
    """
    found: dict[nn.Module, list[nn.Module]] = {}
    for block in structure.blocks:
        for name, module in block.named_modules():
            if is_routed_experts(experts := base_layer(module)) and not name.endswith("base_layer"):
                _cut(module, mesh.ep.size, dims)
                dispatcher = _Dispatcher(mesh.ep, mesh.tp)
                experts.register_forward_pre_hook(torch.compiler.disable(dispatcher.send))
                experts.register_forward_hook(torch.compiler.disable(dispatcher.bring_back), prepend=True)
                found.setdefault(block, []).append(module)
    assert found, f"{type(structure.model).__name__} is described with routed experts, and has none"
    return found


def _cut(module: Any, ranks: int, dims: ShardDims) -> None:
    count = base_layer(module).num_experts
    for name, parameter in module.named_parameters():
        if "lora_B" in name:  # peft lays it out as [outputs, rank × experts], and the other as [experts × rank, inputs]
            dims.cut(parameter, 1, [1] * (parameter.shape[1] // count))
        else:
            dims.cut(parameter, 0)
        dims.experts.add(id(parameter))
        dims.partial.discard(id(parameter))
    for layer in module.modules():
        if hasattr(layer, "num_experts"):
            layer.num_experts = count // ranks


class TokenTraffic(NamedTuple):
    """This says how many rows this rank sends to each peer, and gets from each."""

    sent: list[int]
    received: list[int]
    experts: Tensor  # of each row that it gets, counted among its own


def agree_on_traffic(picks: Tensor, own_experts: int, axis: Axis) -> TokenTraffic:
    """Tell the peers how many of these picks go to each of their experts. The host waits here, once, for the sizes."""
    counts = picks.new_zeros(2, axis.size * own_experts)
    counts[0].scatter_add_(0, picks, picks.new_ones(()).expand_as(picks))
    dist.all_to_all_single(counts[1], counts[0], group=axis.group)
    sent, received = counts.view(2, axis.size, own_experts).sum(dim=2).tolist()
    return TokenTraffic(sent, received, torch.repeat_interleave(counts[1], output_size=sum(received)) % own_experts)


@dataclass(frozen=True, kw_only=True)
class _Route:
    """A route takes rows to the ranks of their experts, and back. Each way is the other's transpose."""

    order: Tensor  # the picks, sorted by expert
    picks: int  # that each row has
    sent: list[int]
    received: list[int]

    def out(self, rows: Tensor, axis: Axis) -> Tensor:
        return _all_to_all(rows.index_select(0, self.order // self.picks), self.sent, self.received, axis)

    def back(self, rows: Tensor, axis: Axis) -> Tensor:
        rows = _all_to_all(rows.contiguous(), self.received, self.sent, axis)
        rows = torch.empty_like(rows).index_copy_(0, self.order, rows)
        # Not by `index_add_`, which on CUDA adds in any order, and in the rows' own type.
        return rows.unflatten(0, (-1, self.picks)).sum(dim=1, dtype=rows.dtype) if self.picks > 1 else rows


def _all_to_all(rows: Tensor, sent: list[int], received: list[int], axis: Axis) -> Tensor:
    arrived = rows.new_empty((sum(received), rows.shape[1]))
    dist.all_to_all_single(arrived, rows, received, sent, group=axis.group)
    return arrived


class _Dispatcher:
    """A dispatcher holds the two hooks of one experts module.

    Tensor-parallel peers have the same tokens. Each sends a slice of them, and gives zeros for the others, which makes
    its output a term of the sum that ends their region.
    """

    def __init__(self, axis: Axis, peers: Axis) -> None:
        self._axis, self._peers = axis, peers
        self._under_way: tuple[_Route, int] | None = None  # with the number of all tokens

    def send(self, experts: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        tokens = len(inputs[0])
        hidden, chosen, weights = (each[self._peers.part(tokens)] if self._peers.size > 1 else each for each in inputs)
        picks = chosen.flatten()
        sent, received, own = agree_on_traffic(picks, experts.num_experts, self._axis)
        order = picks.argsort(stable=True)
        route = _Route(order=order, picks=chosen.shape[1], sent=sent, received=received)
        by_pick = _Route(order=order, picks=1, sent=sent, received=received)
        self._under_way = route, tokens
        # The weights travel too, so that the rows that come back need not be kept for the weights' gradient.
        weights = exchange(weights.reshape(-1, 1), self._axis, by_pick.out, by_pick.back)
        arrived = exchange(hidden, self._axis, route.out, route.back), own.unsqueeze(1), weights
        if len(own):
            return arrived
        # A row of zeros gives the experts the gradients that their replicas wait for, and this rank its peers' graph.
        return tuple(functional.pad(each, (0, 0, 0, 1)) for each in arrived)

    def bring_back(self, experts: nn.Module, inputs: Any, rows: Tensor) -> Tensor:
        assert self._under_way is not None
        (route, tokens), self._under_way = self._under_way, None
        output = exchange(rows if any(route.received) else rows[:0], self._axis, route.back, route.out)
        own = self._peers.part(tokens)
        return functional.pad(output, (0, 0, own.start, tokens - own.stop)) if self._peers.size > 1 else output
