"""Builds this rank's engine from a model, a workload and a layout. Training, measuring and the trace all use it."""

from itertools import groupby
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from shardwise.engine import initial_weights
from shardwise.engine.allocation import Inventory, ShardAllocator
from shardwise.engine.engine import Engine, ShardedModel
from shardwise.engine.model_stage import ModelStage, Stream
from shardwise.engine.next_token import NextTokenLoss
from shardwise.engine.objective import MakeObjective
from shardwise.engine.optimizers import MakeOptimizer, optimizer_maker
from shardwise.modeling.blocks import has_own_code
from shardwise.modeling.kernels import choose_kernels, target_of
from shardwise.modeling.lean.apply import apply_lean_layers
from shardwise.modeling.lora import add_lora
from shardwise.modeling.quantize import Quantizer
from shardwise.modeling.skeleton import WeightSource, skeleton_for
from shardwise.modeling.structure import ModelStructure
from shardwise.parallel.activation_checkpoint import apply_activation_checkpointing
from shardwise.parallel.activation_offload import offload_activations
from shardwise.parallel.buckets import StageShards
from shardwise.parallel.communicators import warm_up
from shardwise.parallel.expert_parallel import apply_expert_parallel
from shardwise.parallel.fsdp import apply_fsdp, shard_dtype
from shardwise.parallel.mesh import Mesh
from shardwise.parallel.param_shard import ParamShard
from shardwise.parallel.seeds import generator_kinds, require_same_dropout
from shardwise.parallel.tensor_parallel import TensorParallel
from shardwise.parallel.tp_slices import ShardDims
from shardwise.spec.engine import Tuning
from shardwise.spec.layout import Layout
from shardwise.spec.model import Model
from shardwise.spec.record import Record
from shardwise.spec.sharding import sharding_of
from shardwise.spec.workload import Workload

# Held by a vision-language model but never run on text, so they are not trained.
_IDLE_MODULES = {"vision_tower", "multi_modal_projector"}


class EngineConfig(Record, frozen=True, kw_only=True):
    """An engine config holds what an engine is built from. It must have passed `search.validity`."""

    model: Model
    workload: Workload
    layout: Layout
    tuning: Tuning = Tuning()
    # A checkpoint; "random" for the model's own initialisation; "blank" when they will be loaded later, or never read.
    weights: Path | Literal["random", "blank"] = "random"
    folder: Path | None = None  # with the model's config and code; by default its location, if that is local


def build_engine(config: EngineConfig, device: torch.device, make_objective: MakeObjective = NextTokenLoss) -> Engine:
    """Build this rank's engine. Every rank must call it."""
    return engine_builder(config, device, make_objective=make_objective).build()


def engine_builder(
    config: EngineConfig, device: torch.device, *, verify: bool = False, make_objective: MakeObjective = NextTokenLoss
) -> "EngineBuilder":
    """Do the part of building that allocates no weights, on every rank. `verify` checks the weights' checksums too."""
    model = skeleton_for(config.model, config.workload, config.folder, dtype=_weight_dtype(config))
    source: WeightSource | None = None
    if config.weights == "random":
        twin = skeleton_for(config.model, config.workload, config.folder, dtype=torch.float32)
        # Replicas and tied copies must start equal, and only a CPU draws the same numbers beside every card.
        draws_on = device if len(set(generator_kinds(device))) == 1 else torch.device("cpu")
        source = initial_weights.FreshWeights(_structure(twin, config), config.tuning.seed, draws_on)
    elif config.weights != "blank":
        source = initial_weights.from_files(config.weights, model, verify=verify)
    return EngineBuilder(model, config, device, source, make_objective)


def builder_in_place(model: Any, config: EngineConfig, device: torch.device) -> "EngineBuilder":
    """Do as `engine_builder`, from a model in memory. It gives up its weights, and ends with this rank's shards."""
    initial_weights.copy_from_first_rank(model, device)
    source = initial_weights.from_tensors(model.state_dict())
    empty: dict[nn.Parameter, nn.Parameter] = {}
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            hollow = torch.empty(parameter.shape, dtype=_weight_dtype(config), device="meta")
            setattr(module, name, empty.setdefault(parameter, nn.Parameter(hollow, parameter.requires_grad)))
    return EngineBuilder(model, config, device, source)


def _weight_dtype(config: EngineConfig) -> torch.dtype:
    is_upcast = _is_stock_qlora(config) and config.workload.upcast == "always"
    return torch.float32 if is_upcast else getattr(torch, config.workload.weight_dtype)


def _is_stock_qlora(config: EngineConfig) -> bool:
    """Say whether this is peft's own QLoRA, where what is not quantized runs under autocast."""
    workload = config.workload
    return bool(workload.quantize) and not (
        workload.facts.layers.lean_backward or sharding_of(workload, config.layout).shards_weights
    )


def _structure(model: Any, config: EngineConfig) -> ModelStructure:
    shape = config.model.shape
    return ModelStructure(model, shape if shape and shape.native and not has_own_code(model) else None)


def _by_segment(shards: list[ParamShard], blocks: list[nn.Module]) -> StageShards:
    """Group a stage's shards, in their order, by the block that they lie in or the stretch between blocks."""
    block_of = {id(t): at for at, block in enumerate(blocks) for t in (*block.parameters(), *block.buffers())}
    return [list(run) for _, run in groupby(shards, key=lambda shard: block_of.get(id(shard.held)))]


class EngineBuilder:
    """An engine builder adapts and splits a model on the meta device for this rank. `build` then allocates it."""

    def __init__(
        self,
        model: Any,
        config: EngineConfig,
        device: torch.device,
        source: WeightSource | None,
        make_objective: MakeObjective = NextTokenLoss,
    ) -> None:
        workload, layout = config.workload, config.layout
        self._config, self._source = config, source
        self._mesh = mesh = Mesh(layout, device)
        self._compute_dtype: torch.dtype = getattr(torch, workload.compute_dtype)
        self._sharding = sharding_of(workload, layout)
        self._structure = structure = _structure(model, config)

        choose_kernels(model, workload, target_of(device))
        apply_activation_checkpointing(structure, layout)
        self._quantizer = Quantizer(model, workload.quantize, self._compute_dtype) if workload.quantize else None
        self._lora_config = add_lora(model, workload.lora) if workload.lora else None
        for name, parameter in model.named_parameters():
            is_described_idle = structure.shape and structure.shape.modules.is_untrained(name)
            if is_described_idle or _IDLE_MODULES.intersection(name.split(".")):
                parameter.requires_grad_(False)
        apply_lean_layers(structure, workload, layout)
        if "activations" in layout.offload and device.type == "cuda":
            offload_activations(structure, layout)
        shard_dims = ShardDims()
        if layout.tp > 1:  # after LoRA, whose factors are cut with their matrix
            assert structure.shape is not None
            require_same_dropout(structure.shape, layout, device)
            rates = [attention.dropout for attention in structure.shape.attentions]
            drops = any(rates) or bool(workload.lora and workload.lora.dropout)
            tensor_parallel = TensorParallel(
                mesh.tp, sequence_parallel=layout.sequence_parallel, dropout=drops, whole_experts=layout.ep > 1
            )
            shard_dims = tensor_parallel.apply(structure, structure.shape)
        self._experts = apply_expert_parallel(structure, mesh, shard_dims) if layout.ep > 1 else {}
        self._objective = make_objective(structure, layout, mesh)
        if workload.facts.packs_sequences:
            self._objective.skip_padding()
        # FSDP2 gathers 16-bit weights from its fp32 shards, so it has no use for autocast.
        is_mixed = workload.autocast or (_is_stock_qlora(config) and workload.precision != "fp32")
        autocast = self._compute_dtype if is_mixed and not self._sharding.shards_weights else None
        stream = Stream(_weight_dtype(config) if autocast else self._compute_dtype, device, autocast)
        count = layout.stage_count
        stages = [ModelStage(structure, layout, index, self._objective, stream) for index in range(count)]
        self._stages = {index: stages[index] for index in range(mesh.pp.index, count, layout.pp)}

        inventory = Inventory(model)
        self._allocator = ShardAllocator(
            inventory=inventory,
            mesh=mesh,
            shard_dims=shard_dims,
            ties=inventory.ties([*stages], mesh),
            dtype_of=self._resting_dtype,
            passed_over=self._quantizer.weight_names if self._quantizer else set(),
        )
        if source and workload.lora:
            shapes = {name: tensor.shape for name, tensor in inventory.tensors.items()}
            self._source = initial_weights.with_fresh_adapters(source, shapes, config.tuning.seed)

    def build(self, make_optimizer: MakeOptimizer | None = None) -> Engine:
        """Allocate this rank's shards, and fill them."""
        config, mesh, structure = self._config, self._mesh, self._structure
        workload, layout = config.workload, config.layout
        warm_up(mesh, self._allocator.inventory.trained(self._allocator.ties))
        segments: list[StageShards] = []
        for stage in self._stages.values():
            shards = self._allocator.allocate(stage, stage.blocks, self._finish_unit)
            if self._quantizer:
                packed = self._quantizer.packed(stage)
                shards += [ParamShard(name=name, shape=weight.shape, held=weight) for name, weight in packed.items()]
            segments.append(_by_segment(shards, stage.blocks))
            if config.tuning.compile or config.workload.compile:
                for block in stage.blocks:
                    block.forward = torch.compile(block.forward)  # not its hooks, where FSDP2 and the stages work
        self._place_tables()
        parts = ShardedModel(
            model=structure.model,
            stages=dict(self._stages),
            segments=segments,
            mesh=mesh,
            layout=layout,
            sharding=self._sharding,
            precision=workload.precision,
            aliases=self._allocator.inventory.aliases,
            lora_config=self._lora_config,
        )
        for shard in parts.shards:
            if self._source and shard.name not in self._allocator.passed_over:
                for piece, start in shard.pieces(shard.local, mesh, by_rows=shard.fully_sharded):
                    self._source(shard.name, piece, start)
        make = make_optimizer or optimizer_maker(workload.optimizer, workload.optimizer_impl, config.tuning)
        source, self._source = self._source, None
        return Engine(parts, self._objective, config.tuning, make, source)

    def _resting_dtype(self, tensor: Tensor) -> torch.dtype:
        return shard_dtype(tensor, self._config.workload) if self._sharding.shards_weights else tensor.dtype

    def _finish_unit(self, unit: nn.Module) -> None:
        if self._quantizer:
            self._quantizer.fill(unit, self._source, self._mesh.device, to_shard=self._sharding.shards_weights)
        if self._sharding.shards_weights:
            apply_fsdp(unit, self._mesh, self._config.workload, self._sharding, self._experts.get(unit, ()))

    def _place_tables(self) -> None:
        """Move computed buffers, such as rotary frequencies, to the device. Other stages' blocks give theirs up."""
        own = {block for stage in self._stages.values() for block in stage.blocks}
        foreign = {module for block in self._structure.blocks if block not in own for module in block.modules()}
        for module in self._structure.model.modules():
            device = "meta" if module in foreign and self._mesh.pp.size > 1 else self._mesh.device
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, buffer if buffer.is_meta else buffer.to(device))
