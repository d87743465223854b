"""Runs one rank's part of a training step, under any layout."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Any, Literal

import torch
from torch import Tensor, nn

from shardwise.checkpoint.store.engines import register_engine
from shardwise.engine import state_dict
from shardwise.engine.allocation import Inventory
from shardwise.engine.objective import Objective
from shardwise.engine.optimizers import MakeOptimizer
from shardwise.engine.update import LossScale, Updater, clip_factor
from shardwise.modeling.skeleton import WeightSource
from shardwise.parallel.buckets import StageShards
from shardwise.parallel.data_parallel import GradientReducer
from shardwise.parallel.fsdp import fsdp_modules, set_reduction
from shardwise.parallel.mesh import Mesh
from shardwise.parallel.param_shard import ParamShard
from shardwise.parallel.pipeline.runner import PipelineRunner
from shardwise.parallel.pipeline.stage import MicroBatch, Stage
from shardwise.parallel.seeds import seeded
from shardwise.spec.engine import Tuning
from shardwise.spec.errors import InputError
from shardwise.spec.layout import Layout
from shardwise.spec.record import Record
from shardwise.spec.schedule import Action
from shardwise.spec.sharding import Sharding
from shardwise.spec.workload import Precision


class StepResult(Record, frozen=True, kw_only=True):
    """A step result reports one optimizer step, and is the same on every rank."""

    loss: float  # mean over the predicted tokens, plus a router loss
    grad_norm: float  # before clipping
    tokens: int  # predicted in the whole batch
    loss_scale: float | None = None  # for the next step, under fp16
    skipped: bool = False  # the loss or a gradient was not finite, and no weight changed


class Evaluation(Record, frozen=True, kw_only=True):
    loss: float  # mean over the predicted tokens
    tokens: int


@dataclass(frozen=True, kw_only=True)
class ShardedModel:
    """A sharded model is what an engine drives: this rank's stages and shards, with their weights loaded."""

    model: nn.Module
    stages: dict[int, Stage]
    segments: list[StageShards]  # of each stage
    mesh: Mesh
    layout: Layout
    precision: Precision
    sharding: Sharding = field(default_factory=Sharding)
    aliases: dict[str, str] = field(default_factory=dict)
    lora_config: Any = None

    @cached_property
    def shards(self) -> list[ParamShard]:
        return [shard for stage in self.segments for segment in stage for shard in segment]


class Engine:
    """An engine trains a model spread over ranks. Every rank calls the same methods with the same, whole batch."""

    def __init__(
        self,
        parts: ShardedModel,
        objective: Objective,
        tuning: Tuning,
        make_optimizer: MakeOptimizer,
        source: WeightSource | None = None,
    ) -> None:
        """`source` has the weights as they were before 16 bits rounded them, for the optimizer's fp32 copy."""
        self.model = parts.model
        self.device = parts.mesh.device
        self.coordinates = parts.mesh.coordinates
        self.aliases = parts.aliases  # tied names, to the name under which the weight is stored
        self.lora_config = parts.lora_config
        self.on_phase: Callable[[str], None] | None = None  # told as "forward", "backward" or "optimizer" begins
        self._parts = parts
        self._objective = objective
        self._tuning = tuning
        self._runner = PipelineRunner(parts.stages, parts.layout, parts.mesh)
        self._fsdp = {index: fsdp_modules(stage) for index, stage in parts.stages.items()}
        master, by_rows = parts.precision.endswith("-master"), parts.sharding.stage == "optimizer"
        self._gradients = GradientReducer(parts.segments, parts.mesh, widen=master, by_rows=by_rows)
        self._updater = Updater(self._gradients, parts.mesh, make_optimizer, master=master)
        if source:
            self._updater.fill_copies(source)
        self.optimizer = self._updater.optimizer
        self._scale = LossScale(tuning.loss_scale) if parts.precision.startswith("fp16") else None
        self._steps = 0
        self._pending: tuple[Tensor, int] | None = None  # loss and tokens, between `backward` and `update`
        self.model.train()
        register_engine(self)

    def step(self, batch: Any, lr: float | None = None) -> StepResult:
        """Take one optimizer step: `backward`, then `update`."""
        self.backward(batch)
        return self.update(lr)

    def backward(self, batch: Any) -> Tensor:
        """Compute the gradients of the batch's mean loss, and return that loss."""
        if self._pending is not None:
            raise InputError(
                "`backward` was called twice without `update`",
                "to accumulate, pass one larger batch: it is run in micro-batches",
            )
        micro_batches, tokens = self._objective.micro_batches(batch)
        replicas = (
            self._parts.mesh.dense.replicas.size if self._parts.sharding.shards_weights else 1
        )  # FSDP2 averages over them
        scale = self._loss_scale * replicas
        micro_batches = [micro.replace(weight=micro.weight * scale) for micro in micro_batches]

        def before(action: Action) -> None:
            self._announce(action.kind)
            if action.kind == "backward":
                self._gradients.last_pass = last_pass = action.micro_batch == len(micro_batches) - 1
                set_reduction(self._fsdp[action.stage], self._parts.sharding, last_pass=last_pass)
                self._objective.before_backward()

        @torch.no_grad()
        def forward_only() -> None:
            self._run(micro_batches, before)

        self._objective.begin_step(micro_batches, forward_only, scale)
        with torch.enable_grad():
            loss = self._run(micro_batches, before)
        self._gradients.finish()
        loss = self._whole(loss) / scale + self._objective.extra_loss()
        self._pending = loss, tokens
        return loss

    def update(self, lr: float | None = None) -> StepResult:
        """Clip and apply the gradients, unless one is not finite on some rank. `lr` holds from this step on."""
        if self._pending is None:
            raise InputError("`update` was called without `backward`", "call `step(batch)`, which does both")
        (loss_tensor, tokens), self._pending = self._pending, None
        self._announce("optimizer")
        if lr is not None:
            for group in self.optimizer.param_groups:
                group["lr"] = lr
        loss, norm = loss_tensor.item(), self._updater.norm().item() / self._loss_scale
        skipped = not (math.isfinite(loss) and math.isfinite(norm))
        if skipped:
            self._gradients.clear()
        else:
            self._updater.apply(clip_factor(norm, self._tuning.clip) / self._loss_scale)
        if self._scale:
            self._scale.record(overflowed=skipped)
        self._steps += 1
        scale = self._scale.value if self._scale else None
        return StepResult(loss=loss, grad_norm=norm, tokens=tokens, loss_scale=scale, skipped=skipped)

    def is_finite_unscaled(self, batch: Any) -> bool:
        """Say whether the batch's gradients are finite without a loss scale. It changes nothing."""
        scale, self._scale = self._scale, None
        try:
            self.backward(batch)
            return math.isfinite(self._updater.norm().item())
        finally:
            self._gradients.clear()
            self._scale, self._pending = scale, None

    @torch.no_grad()
    def evaluate(self, batch: Any) -> Evaluation:
        """Compute the batch's loss without dropout, gradients or a router loss."""
        micro_batches, tokens = self._objective.micro_batches(batch)
        modes = [(module, module.training) for module in self.model.modules()]
        self.model.eval()
        try:
            loss = self._run(micro_batches, lambda action: None)
        finally:
            for module, training in modes:
                module.training = training
        return Evaluation(loss=self._whole(loss).item(), tokens=tokens)

    def _run(self, micro_batches: list[MicroBatch], before: Callable[[Action], None]) -> Tensor:
        place, replica = self.coordinates, self._parts.mesh.dense.replicas.index
        # Tensor-parallel peers must drop the same activations, unless each has its own positions.
        peer = place.tp if self._parts.layout.sequence_parallel else 0
        dropout = seeded(self.device, "dropout", self._tuning.seed, self._steps, place.pp, replica, peer)
        with dropout, self._objective.running(micro_batches):
            loss = self._runner.run(micro_batches, before)
        # FSDP2 leaves parameters gathered after a pass that has no backward.
        for module in chain.from_iterable(self._fsdp.values()):
            module.reshard()
        return loss

    def _whole(self, loss: Tensor) -> Tensor:
        total = loss if self.coordinates.tp == 0 else torch.zeros_like(loss)
        self._parts.mesh.sum_(total)
        return total

    @property
    def _loss_scale(self) -> float:
        return self._scale.value if self._scale else 1.0

    def _announce(self, phase: str) -> None:
        if self.on_phase:
            self.on_phase(phase)

    def state(self) -> dict[str, Any]:
        """Return live views of all that a resumed run needs, for `torch.distributed.checkpoint` to save or load into.

        Keys are the unsplit model's names, so any other layout can load them. With LoRA, only adapters are included.
        """
        self._updater.create_state()
        scale = self._scale or LossScale(self._tuning.loss_scale)
        counters = {"steps": self._steps, "loss_scale": scale.value, "good_steps": scale.good_steps}
        return {
            "model": self.weight_views(),
            "optimizer": state_dict.optimizer_state(self._updater, self._parts.mesh),
            "engine": {name: torch.tensor(value, dtype=torch.float64) for name, value in counters.items()},
        }

    def weight_views(self) -> dict[str, Tensor]:
        """Return the weights of `state` alone. After writing into them, call `publish_weights`."""
        shards = [shard for shard in self._parts.shards if shard.is_adapter or self.lora_config is None]
        return state_dict.weights(shards, self._updater, self._parts.mesh)

    def weight_names(self) -> set[str]:
        """Return the names of the whole model's weights, those of other stages too."""
        inventory = Inventory(self.model)
        return {*inventory.tensors, *inventory.aliases}

    def publish_weights(self) -> None:
        """Bring the model up to date with what was written into `weight_views`."""
        self._updater.publish()

    def adopt_weights(self) -> None:
        """Bring the optimizer's fp32 copies up to date with what was written into the model."""
        self._updater.refresh_copies()

    def optimizer_names(self) -> dict[Tensor, str]:
        """Return the unsplit model's name for each tensor that the optimizer updates."""
        return {target.tensor: shard.name for shard, target in self._updater.targets.items()}

    def load_state(self, loaded: Mapping[str, Any]) -> None:
        """Go on from what `state` gave, once a checkpoint has been loaded into it."""
        live = self.state()
        state_dict.copy_into(live["model"], loaded["model"])
        state_dict.restore_optimizer(self._updater, live["optimizer"], loaded.get("optimizer", {}))
        self._updater.publish()
        counters = loaded["engine"]
        self._steps = int(counters["steps"])
        if self._scale:
            self._scale = LossScale(float(counters["loss_scale"]), int(counters["good_steps"]))

    def gather(self, what: Literal["weights", "gradients"] = "weights") -> dict[str, Tensor]:
        """Gather whole tensors in rank 0's RAM, where they must fit, under all their names. Other ranks get nothing."""
        mesh = self._parts.mesh
        if what == "weights":
            parts = [(shard, shard.local, shard.fully_sharded) for shard in self._parts.shards]
        else:
            found = ((shard, self._gradients.of(shard)) for shard in self._gradients.shards)
            parts = [
                (shard, gradient / self._loss_scale, self._updater.is_by_rows(shard))
                for shard, gradient in found
                if gradient is not None
            ]
        whole = state_dict.gather(parts, mesh)
        return whole | {alias: whole[name] for alias, name in self.aliases.items() if name in whole}

    def held_tensors(self) -> dict[str, list[Tensor]]:
        """Return the weights, gradients and optimizer state (with fp32 master weights) that this rank holds now."""
        gradients = (self._gradients.of(shard) for shard in self._gradients.shards)
        moments = (value for entry in self.optimizer.state.values() for value in entry.values())
        copies = [target.tensor for target in self._updater.targets.values() if target.is_copy]
        return {
            "weights": [shard.local for shard in self._parts.shards],
            "gradients": [gradient for gradient in gradients if gradient is not None],
            "optimizer": copies + [value for value in moments if isinstance(value, Tensor)],
        }
