"""Applies tensor parallelism as in Shoeybi et al. 2019 ("Megatron-LM"), from outside the model.

Modules keep their class and names, and hold plain slices of their weights. A region, such as a block's attention or its
mixture of experts, takes the whole input and gives a term of a sum over the ranks. Hooks add the collectives at its two
ends. What stays whole inside one, as a router does, gets a term of its gradient on each rank.

transformers' plan says what is cut. Its DTensor styles are not used: they take neither LoRA's factors nor sequence
parallelism.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from shardwise.modeling.compat import is_routed_experts
from shardwise.modeling.structure import ModelStructure, with_hidden
from shardwise.modeling.tp_plan import Site, base_layer, fit_to_slices, sites, tp_plan
from shardwise.modeling.tp_rules import FamilyRules
from shardwise.parallel.collectives import gather_sequence, scatter_sequence, sum_gradients, sum_values
from shardwise.parallel.mesh import Axis
from shardwise.parallel.seeds import RegionDropout
from shardwise.parallel.tp_slices import ShardDims, cuts, linear_cuts
from shardwise.spec.shape import Attention, Block, Shape

__all__ = ["ShardDims", "TensorParallel"]


class TensorParallel:
    def __init__(
        self, axis: Axis, *, sequence_parallel: bool, dropout: bool = False, whole_experts: bool = False
    ) -> None:
        """`dropout` says whether anything between a block's collectives drops activations.

        With `whole_experts`, routed experts are left to expert parallelism, under which they still give a term.
        """
        self._whole_experts = whole_experts
        # Under sequence parallelism each rank has its own positions, and so its own seed throughout.
        self._dropout = RegionDropout(axis.index) if dropout and not sequence_parallel else None
        self._axis = axis
        self._by_sequence = sequence_parallel
        self._dims = ShardDims()
        self._sequences = 1  # in the input of the running region

    def apply(self, structure: ModelStructure, shape: Shape) -> ShardDims:
        """Attach the collectives, and say how to cut the weights."""
        plan = tp_plan(structure.model)
        self._split_embedding(structure.embedding)
        for module, block in zip(structure.blocks, shape.blocks, strict=True):
            self._split_block(module, block, plan)
        for parameter, dim in linear_cuts(structure.head, outputs=True):
            self._dims.cut(parameter, dim)
        if plan.reshapes_output:
            _after(structure.model.get_submodule(shape.modules.after[-2]), self._whole)
        else:
            _before(structure.head, self._whole)
        if self._by_sequence:
            _before(structure.blocks[0], self._own_positions)
            self._dims.partial = {id(parameter) for parameter in structure.model.parameters()}
        self._dims.partial -= set(self._dims.dims)
        return self._dims

    def _split_block(self, module: nn.Module, block: Block, plan: FamilyRules) -> None:
        by_child: dict[nn.Module, list[Site]] = defaultdict(list)
        for site in sites(module, block, plan):
            by_child[module.get_submodule(site.path.partition(".")[0])].append(site)
        for child, inside in by_child.items():
            for site in filter(self._divides, inside):
                for parameter, dim in cuts(site):
                    self._dims.cut(parameter, dim, site.rule.packs(child) if site.rule.packs else ())
                if site.rule.kind == "norm":
                    assert isinstance(block.mixer, Attention)
                    is_late = block.mixer.norms[0].kind == "rms-late"
                    site.target.forward = partial(self._norm_over_heads, site.target, is_late=is_late)
            self._dims.partial |= {id(parameter) for parameter in child.parameters()}
            self._make_region(child, inside)
            if plan.head_inputs and isinstance(block.mixer, Attention):
                hook = partial(self._own_heads, plan.head_inputs, block.mixer.heads)
                child.register_forward_pre_hook(torch.compiler.disable(hook), with_kwargs=True)
        if block.per_layer and self._by_sequence:
            module.register_forward_pre_hook(torch.compiler.disable(self._own_per_layer_input))
        fit_to_slices(module, plan, self._axis.size)

    def _divides(self, site: Site) -> bool:
        return not (self._whole_experts and is_routed_experts(base_layer(site.parent)))

    def _make_region(self, child: nn.Module, inside: list[Site]) -> None:
        rows = [site.target for site in inside if site.rule.kind == "rows" and isinstance(site.target, nn.Module)]
        if child not in rows:  # OPT's blocks hold the two layers of their MLP themselves
            is_experts = any(site.parent is child and site.target.ndim == 3 for site in _bare(inside))
            if is_experts:
                child.register_forward_pre_hook(torch.compiler.disable(self._enter_routed))
            else:
                _before(child, self._enter)
        # Routed and shared experts need one sum between them, and a fused scan may never call its last layer.
        if any(site.target.ndim == 3 or site.name == "A_log" for site in _bare(inside)):
            addends = [
                (site.parent, site.name) for site in inside if site.rule.kind == "addend" and self._divides(site)
            ]
            self._end_with_module(child, addends + [(linear, "bias") for linear in rows if linear.bias is not None])
        else:
            for linear in rows:
                self._end_with_linear(linear)

    def _end_with_linear(self, linear: nn.Module) -> None:
        """End a region at its row-parallel layer, as dropout or the residual may follow that within the module."""
        base = base_layer(linear)
        if base.bias is not None:
            self._dims.partial.discard(id(base.bias))  # it is added once, to the sum
            base.forward = lambda inputs: functional.linear(inputs, base.weight)

        def leave(output: Tensor) -> Tensor:
            total = self._leave(output)
            return total if base.bias is None else total + base.bias.to(total.dtype)

        _after(linear, leave)

    def _end_with_module(self, module: nn.Module, addends: list[tuple[nn.Module, str]]) -> None:
        """End a region where its module returns. Each rank adds its share of the `addends`."""
        owners = [(base_layer(owner), name) for owner, name in addends]

        def share(*_: Any) -> None:
            for owner, name in owners:  # a plain attribute hides the parameter, which keeps its name
                vars(owner)[name] = getattr(owner, name) / self._axis.size

        def restore(*_: Any) -> None:
            for owner, name in owners:
                vars(owner).pop(name, None)

        if owners:
            module.register_forward_pre_hook(torch.compiler.disable(share))
            module.register_forward_hook(torch.compiler.disable(restore), always_call=True)
        _after(module, self._leave)
        if jitter := getattr(module, "jitter_noise", 0):  # all ranks must route alike, so it comes before the region
            module.jitter_noise = 0  # type: ignore[assignment]
            _before(module, lambda hidden: _jittered(hidden, jitter) if module.training else hidden, first=True)

    def _split_embedding(self, embedding: Any) -> None:
        vocab_rows = self._axis.part(len(embedding.weight))
        self._dims.cut(embedding.weight, 0)
        if embedding.padding_idx is not None:
            is_here = vocab_rows.start <= embedding.padding_idx < vocab_rows.stop
            embedding.padding_idx = embedding.padding_idx - vocab_rows.start if is_here else None
        look_up = embedding.forward

        def forward(ids: Tensor) -> Tensor:
            elsewhere = (ids < vocab_rows.start) | (ids >= vocab_rows.stop)
            found = look_up((ids - vocab_rows.start).masked_fill_(elsewhere, 0)).masked_fill_(
                elsewhere.unsqueeze(-1), 0
            )
            whole = sum_values(found, self._axis)
            # The model wants the whole length here, for positions and masks. Each rank goes on with a part of it.
            return sum_gradients(whole, self._axis) if self._by_sequence else whole

        embedding.forward = forward

    def _norm_over_heads(self, norm: Any, hidden: Tensor, *, is_late: bool) -> Tensor:
        """Compute an RMSNorm of which this rank has some heads. With `is_late`, scale before rounding to 16 bits."""
        wide = hidden.float()
        variance = self._summed(wide.pow(2).mean(-1, keepdim=True) / self._axis.size)
        wide = wide * torch.rsqrt(variance + norm.variance_epsilon)
        weight: Tensor = norm.weight
        return (weight * wide).to(hidden.dtype) if is_late else weight * wide.to(hidden.dtype)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _summed(self, term: Tensor) -> Tensor:
        return sum_gradients(sum_values(term, self._axis), self._axis)

    def _own_heads(self, names: tuple[str, ...], heads: int, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """Cut ALiBi's biases: [batch × heads, 1, keys], or within a mask of [batch, heads, queries, keys]."""
        own = self._axis.part(heads)
        given = {name: value for name in names if (value := kwargs.get(name)) is not None}
        cut = {name: v.unflatten(0, (-1, heads))[:, own].flatten(0, 1) for name, v in given.items() if v.ndim == 3}
        cut |= {name: v[:, own] for name, v in given.items() if v.ndim == 4 and v.shape[1] == heads}
        return args, kwargs | cut

    def _own_positions(self, hidden: Tensor) -> Tensor:
        return hidden[:, self._axis.part(hidden.shape[1])].clone()

    def _own_per_layer_input(self, block: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        hidden, per_layer, *others = args
        return hidden, per_layer[:, self._axis.part(per_layer.shape[1])], *others

    def _whole(self, hidden: Tensor) -> Tensor:
        if not self._by_sequence:
            return sum_gradients(hidden, self._axis)
        if hidden.ndim == 2:  # a flat list of tokens, whose order no layer looks at
            return gather_sequence(hidden.unsqueeze(0), self._axis).squeeze(0)
        return gather_sequence(hidden, self._axis)

    def _enter(self, hidden: Tensor) -> Tensor:
        if self._dropout:
            self._dropout.enter(hidden.device)
        self._sequences = len(hidden) if hidden.ndim == 3 else 1
        return self._whole(hidden)

    def _enter_routed(self, experts: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """Enter experts whose router lies outside the region, with each token's choices and their weights."""
        return self._enter(args[0]), *map(self._whole, args[1:])

    def _leave(self, term: Tensor) -> Tensor:
        if self._dropout:
            self._dropout.leave()
        if not self._by_sequence:
            return sum_values(term, self._axis)
        total = scatter_sequence(term.reshape(self._sequences, -1, term.shape[-1]), self._axis)
        return total.flatten(0, 1) if term.ndim == 2 else total


def _bare(inside: list[Site]) -> list[Site]:
    return [site for site in inside if isinstance(site.target, Tensor)]


def _jittered(hidden: Tensor, noise: float) -> Tensor:
    return hidden * torch.empty_like(hidden).uniform_(1 - noise, 1 + noise)


def _before(module: nn.Module, change: Callable[[Tensor], Tensor], *, first: bool = False) -> None:
    module.register_forward_pre_hook(torch.compiler.disable(with_hidden(change)), with_kwargs=True, prepend=first)


def _after(module: nn.Module, change: Callable[[Tensor], Tensor]) -> None:
    def hook(module: nn.Module, inputs: Any, output: Any) -> Any:
        return (change(output[0]), *output[1:]) if isinstance(output, tuple) else change(output)

    module.register_forward_hook(torch.compiler.disable(hook))
