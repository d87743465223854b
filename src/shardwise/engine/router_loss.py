"""Computes the load-balancing loss of a mixture of experts, over the whole batch whatever the layout.

transformers takes `experts * sum(load * probability)`, both being means over all layers and tokens. That is not a sum
over micro-batches or stages. But the load has no gradient, so once it is known each router can add its own term.
"""

from typing import Any, cast

import torch
from torch import Tensor, nn

from shardwise.parallel.mesh import Mesh
from shardwise.parallel.pipeline.stage import MicroBatch
from shardwise.spec.shape import Experts, Shape


class RouterLoss:
    def __init__(self, model: Any, shape: Shape, mesh: Mesh) -> None:
        self._mesh = mesh
        experts = next(block.mlp for block in shape.blocks if isinstance(block.mlp, Experts))
        self._coefficient = model.config.get_text_config().router_aux_loss_coef * experts.count
        self._top_k, self._experts = experts.active, experts.count
        self._weights: Tensor | None = None  # of the tokens of the running micro-batch
        self._tally: Tensor | None = None  # assignments and probabilities by expert, while they are being counted
        self._slope: Tensor | None = None  # of the loss, in one token's probabilities
        self.value: Tensor | float = 0.0
        routers = [module for module in model.modules() if type(module).__name__.endswith("TopKRouter")]
        assert routers, f"{type(model).__name__} has a router loss and no routers"
        for router in routers:
            router.register_forward_hook(torch.compiler.disable(self._on_routing))

    def begin(self) -> None:
        """Count the forward passes from here to `settle`."""
        self._tally = torch.zeros(2, self._experts, device=self._mesh.device)

    def enter(self, micro_batch: MicroBatch) -> None:
        real = micro_batch.mask if micro_batch.counted is None else micro_batch.counted
        weights = (torch.ones_like(micro_batch.inputs) if real is None else real).reshape(-1, 1).float()
        self._weights = torch.zeros_like(weights) if micro_batch.is_filler else weights

    def settle(self, scale: float) -> None:
        """End the count, if open; every rank must call it. Backward passes then add `scale` times the gradient."""
        if self._tally is None:
            return
        tally, self._tally = self._tally, None
        self._mesh.sum_(tally)
        rows = (tally[0].sum() / self._top_k).clamp(min=1)
        load, probability = tally / rows
        self.value = self._coefficient * (load * probability).sum()
        self._slope = load * (self._coefficient * scale / rows)

    def _on_routing(self, router: nn.Module, inputs: Any, output: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        logits, scores, *rest = output
        if self._tally is not None and self._weights is not None:
            probabilities = logits.detach().softmax(dim=-1)
            chosen = probabilities.topk(self._top_k, dim=-1).indices
            self._tally[0].scatter_add_(0, chosen.flatten(), self._weights.expand_as(chosen).flatten())
            self._tally[1] += (probabilities * self._weights).sum(dim=0)
        return logits, cast(Tensor, _Balanced.apply(scores, logits, self._weights, self)), *rest  # type: ignore[no-untyped-call]

    def gradient(self, logits: Tensor, weights: Tensor) -> Tensor:
        assert self._slope is not None
        probabilities = logits.float().softmax(dim=-1)
        expected = (probabilities * self._slope).sum(dim=-1, keepdim=True)
        return (probabilities * (self._slope - expected) * weights).to(logits.dtype)


class _Balanced(torch.autograd.Function):
    """This function passes the routing scores on, and in backward gives the logits their router-loss gradient."""

    @staticmethod
    def forward(ctx: Any, scores: Tensor, logits: Tensor, weights: Tensor, loss: RouterLoss) -> Tensor:
        ctx.save_for_backward(logits)
        ctx.weights, ctx.loss = weights, loss
        return scores.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return gradient, ctx.loss.gradient(ctx.saved_tensors[0], ctx.weights), None, None
