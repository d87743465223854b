"""Runs the optimizer's half of a step: the global norm, clipping, loss scaling, and updating this rank's shards."""

from dataclasses import dataclass

import torch
from torch import Tensor

from shardwise.engine.optimizers import MakeOptimizer, create_state, step_in_fp32
from shardwise.modeling.skeleton import WeightSource
from shardwise.parallel.data_parallel import GradientReducer
from shardwise.parallel.mesh import Mesh
from shardwise.parallel.param_shard import ParamShard
from shardwise.parallel.torch_private import fp32_norms, multiply_all
from shardwise.spec.engine import LOSS_SCALE_GROWTH_STEPS, MIN_LOSS_SCALE
from shardwise.spec.errors import InputError

CLIP_EPSILON = 1e-6  # as in torch.nn.utils.clip_grad_norm_


@dataclass
class LossScale:
    """A loss scale implements dynamic loss scaling. It follows the global norm, so all ranks decide alike."""

    value: float
    good_steps: int = 0

    def record(self, *, overflowed: bool) -> None:
        self.good_steps = 0 if overflowed else self.good_steps + 1
        if overflowed:
            self.value = max(self.value / 2, min(self.value, MIN_LOSS_SCALE))
        elif self.good_steps == LOSS_SCALE_GROWTH_STEPS:
            self.value, self.good_steps = self.value * 2, 0


@dataclass(frozen=True)
class OptimizerParam:
    """An optimizer parameter is the plain tensor that the optimizer updates for one shard."""

    tensor: Tensor
    rows: slice | None  # of `shard.local`, where the optimizer alone is sharded (ZeRO-1)
    is_copy: bool  # in fp32, of 16-bit weights

    def cut(self, tensor: Tensor) -> Tensor:
        return tensor if self.rows is None else tensor[self.rows]


class Updater:
    def __init__(self, gradients: GradientReducer, mesh: Mesh, make: MakeOptimizer, *, master: bool) -> None:
        """Each replica updates the rows whose gradients it gets. With `master`, it updates an fp32 copy."""
        self._gradients = gradients
        self._mesh = mesh
        self.targets = {shard: _target(shard, gradients.rows_of(shard), master) for shard in gradients.shards}
        tensors = [target.tensor for target in self.targets.values()]
        # A stage may have nothing to train, and torch's optimizers refuse an empty list.
        self.optimizer = make(tensors or [torch.zeros(0, device=mesh.device)])
        self._in_fp16 = any(tensor.dtype == torch.float16 for tensor in tensors)

    def fill_copies(self, source: WeightSource) -> None:
        for shard, target in self.targets.items():
            if target.is_copy:
                for piece, start in shard.pieces(target.tensor, self._mesh, by_rows=target.rows is not None):
                    source(shard.name, piece, start)

    def refresh_copies(self) -> None:
        """Bring the optimizer's fp32 copies up to date with the model's weights."""
        for shard, target in self.targets.items():
            if target.is_copy:
                target.tensor.copy_(target.cut(shard.local))

    def is_by_rows(self, shard: ParamShard) -> bool:
        return shard.fully_sharded or self.targets[shard].rows is not None

    def _owned_gradients(self) -> dict[ParamShard, Tensor]:
        pairs = ((shard, self._gradients.of(shard)) for shard in self.targets)
        return {shard: gradient for shard, gradient in pairs if gradient is not None}

    def norm(self) -> Tensor:
        """Return the global gradient norm, counting each element on one rank. It is not finite if any rank's is not."""
        gradients, device = self._owned_gradients(), self._mesh.device
        total = torch.zeros((), device=device)
        if gradients:
            norms = torch.stack(_norms(list(gradients.values())))  # in RAM, where the state is offloaded
            counted = torch.tensor([self._counts_here(shard) for shard in gradients], device=norms.device)
            total = (norms.square() * counted).sum().to(device)
        self._mesh.sum_(total)
        return total.sqrt()

    def _counts_here(self, shard: ParamShard) -> bool:
        first_replica = shard.holders(self._mesh).is_first(by_rows=self.is_by_rows(shard))
        return first_replica and (shard.split_dim is not None or self._mesh.tp.index == 0) and shard.tie.index == 0

    def apply(self, factor: float) -> None:
        """Step on the gradients times `factor`."""
        gradients = self._owned_gradients()
        for shard, gradient in gradients.items():
            self.targets[shard].tensor.grad = gradient
        if factor != 1 and gradients and not self._in_fp16:
            multiply_all(list(gradients.values()), factor)
        self._step(factor)
        for target in self.targets.values():
            target.tensor.grad = None
        del gradients
        self._gradients.clear()
        self.publish()

    def _step(self, factor: float = 1.0) -> None:
        if self._in_fp16:
            step_in_fp32(self.optimizer, factor)
        else:
            self.optimizer.step()

    def publish(self) -> None:
        """Bring the model's weights up to date with the optimizer's."""
        for shard, target in self.targets.items():
            if target.is_copy:
                target.cut(shard.local).copy_(target.tensor)
        self._gradients.gather_weights()

    def create_state(self) -> None:
        if self._owned_gradients():
            raise InputError("the engine's state was asked for between `backward` and `update`", "update first")
        create_state(self.optimizer, self._step)


def clip_factor(norm: float, limit: float | None) -> float:
    return min(1.0, limit / (norm + CLIP_EPSILON)) if limit else 1.0


def _target(shard: ParamShard, rows: slice | None, master: bool) -> OptimizerParam:
    is_copy = master and shard.held.dtype != torch.float32
    if rows is None and not is_copy and not shard.fully_sharded:
        return OptimizerParam(shard.held, rows=None, is_copy=False)
    part = shard.local if rows is None else shard.local[rows]
    return OptimizerParam(part.float() if is_copy else part, rows, is_copy)


def _norms(gradients: list[Tensor]) -> list[Tensor]:
    if gradients[0].is_cuda:
        return fp32_norms(gradients)
    # Row by row: the CPU kernel loses digits over millions of elements, and copies what it is asked to widen.
    norm = torch.linalg.vector_norm
    return [norm(norm(gradient, dim=-1).float() if gradient.ndim > 1 else gradient.float()) for gradient in gradients]
