"""From a model, a workload and a layout to this rank's engine. Training, measuring and the trace all come this way."""

from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from shardwise.checkpoint.skeleton import build_skeleton, transformers_config
from shardwise.parallel import sources
from shardwise.parallel.adapters import Quantizer, add_lora
from shardwise.parallel.allocation import Allocator, Inventory
from shardwise.parallel.anatomy import Anatomy
from shardwise.parallel.batches import TokenCutter
from shardwise.parallel.engine import Engine, Parts
from shardwise.parallel.grid import Grid
from shardwise.parallel.objective import Objective
from shardwise.parallel.optimizers import MakeOptimizer, optimizer_maker
from shardwise.parallel.recompute import recompute
from shardwise.parallel.shares import Share, Source
from shardwise.parallel.stages import ModelStage, Stream
from shardwise.parallel.tensor_parallel import Cuts, TensorParallel
from shardwise.spec.engine import Tuning
from shardwise.spec.layout import Layout
from shardwise.spec.model import Model
from shardwise.spec.record import Record
from shardwise.spec.workload import Workload

# Held by a vision-language model but never run on text, so they are not trained.
_IDLE_MODULES = {"vision_tower", "multi_modal_projector"}


class Setup(Record, frozen=True, kw_only=True):
    """What an engine is built from. It must have passed `search.validity`."""

    model: Model
    workload: Workload
    layout: Layout
    tuning: Tuning = Tuning()
    # A checkpoint; "random" for the model's own initialisation; "blank" when they will be loaded later, or never read.
    weights: Path | Literal["random", "blank"] = "random"
    folder: Path | None = None  # with the model's config and code; by default its location, if that is local


def build_engine(setup: Setup, device: torch.device) -> Engine:
    """Collective."""
    return draft_engine(setup, device).build()


def draft_engine(setup: Setup, device: torch.device, *, verify: bool = False) -> "Draft":
    """The part of building that allocates no weights. Collective. `verify`: no launcher has checked the checksums."""
    model = _skeleton(setup, _weight_dtype(setup.workload))
    source: Source | None = None
    if setup.weights == "random":
        source = sources.FreshWeights(_anatomy(_skeleton(setup, torch.float32), setup), setup.tuning.seed, device)
    elif setup.weights != "blank":
        source = sources.from_files(setup.weights, model, verify=verify)
    return Draft(model, setup, device, source)


def draft_in_place(model: Any, setup: Setup, device: torch.device) -> "Draft":
    """As `draft_engine`, from a model in memory. It gives up its weights, and ends with this rank's share of them."""
    sources.copy_from_first_rank(model, device)
    source = sources.from_tensors(model.state_dict())
    empty: dict[nn.Parameter, nn.Parameter] = {}
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            hollow = torch.empty(parameter.shape, dtype=_weight_dtype(setup.workload), device="meta")
            setattr(module, name, empty.setdefault(parameter, nn.Parameter(hollow, parameter.requires_grad)))
    return Draft(model, setup, device, source)


def _weight_dtype(workload: Workload) -> torch.dtype:
    # QLoRA as peft prepares it: what is not quantized stays in fp32, and runs under autocast.
    return torch.float32 if workload.quantize else getattr(torch, workload.weight_dtype)


def _skeleton(setup: Setup, dtype: torch.dtype) -> Any:
    location = Path(setup.model.location) if setup.model.location else None
    folder = setup.folder or (location if location and (location / "config.json").is_file() else None)
    config = transformers_config(setup.model, folder)
    trusted = setup.model.trust_remote_code
    return build_skeleton(config, dtype=dtype, attention=setup.workload.attention, trust_remote_code=trusted)


def _anatomy(model: Any, setup: Setup) -> Anatomy:
    shape = setup.model.shape
    is_native = type(model).__module__.startswith("transformers.")
    return Anatomy(model, shape if shape and shape.native and is_native else None)


class Draft:
    """A model on the meta device, adapted and split for this rank."""

    def __init__(self, model: Any, setup: Setup, device: torch.device, source: Source | None) -> None:
        workload, layout = setup.workload, setup.layout
        self._setup, self._source = setup, source
        self._grid = grid = Grid(layout, device)
        self._compute_dtype: torch.dtype = getattr(torch, workload.compute_dtype)
        self._fully_sharded = layout.dp > 1 and layout.shard in ("gradients", "full")
        self._anatomy = anatomy = _anatomy(model, setup)

        recompute(anatomy, layout)
        self._quantizer = Quantizer(model, workload.quantize, self._compute_dtype) if workload.quantize else None
        self._lora_config = add_lora(model, workload.lora) if workload.lora else None
        for name, parameter in model.named_parameters():
            if _IDLE_MODULES.intersection(name.split(".")):
                parameter.requires_grad_(False)
        cuts = Cuts()
        if layout.tp > 1:  # after LoRA, whose factors are cut with their matrix
            assert anatomy.shape is not None
            cuts = TensorParallel(grid.tp, sequence_parallel=layout.sequence_parallel).apply(anatomy, anatomy.shape)
        self._objective = Objective(anatomy, layout, grid)
        # FSDP2 gathers 16-bit weights from its fp32 shards, so it has no use for autocast.
        is_mixed = workload.autocast or (workload.quantize and workload.precision != "fp32")
        autocast = self._compute_dtype if is_mixed and not self._fully_sharded else None
        stream = Stream(torch.float32 if autocast else self._compute_dtype, device, autocast)
        count = layout.pp * layout.virtual_stages
        stages = [ModelStage(anatomy, layout, index, self._objective, stream) for index in range(count)]
        self._stages = {index: stages[index] for index in range(grid.pp.index, count, layout.pp)}

        inventory = Inventory(model)
        self._allocator = Allocator(
            inventory=inventory,
            grid=grid,
            cuts=cuts,
            ties=inventory.ties([*stages], grid),
            dtype_of=self._resting_dtype,
            passed_over=self._quantizer.weight_names if self._quantizer else set(),
        )
        self._meshes = grid.meshes
        if source and workload.lora:
            shapes = {name: tensor.shape for name, tensor in inventory.tensors.items()}
            self._source = sources.with_fresh_adapters(source, shapes, setup.tuning.seed)

    def build(self, make_optimizer: MakeOptimizer | None = None) -> Engine:
        """Allocate this rank's shares, and fill them."""
        setup, grid, anatomy = self._setup, self._grid, self._anatomy
        workload, layout = setup.workload, setup.layout
        shares: list[Share] = []
        for stage in self._stages.values():
            shares += self._allocator.allocate(stage, stage.blocks, self._shard)
            if self._quantizer:
                shares += self._quantizer.fill(stage, self._source, grid.device)
            for block in stage.blocks if setup.tuning.compile else ():
                block.forward = torch.compile(block.forward)  # not its hooks, where FSDP2 and the stages work
        self._place_tables()
        for share in shares:
            if self._source and share.name not in self._allocator.passed_over:
                self._source(share.name, share.local, share.start(grid, by_rows=share.fully_sharded))
        cut = TokenCutter(
            grid=grid,
            rows=layout.batch,
            vocab=anatomy.model.config.get_text_config().vocab_size,
            shift=int(anatomy.predicts_next_token),
            length_multiple=layout.tp if layout.sequence_parallel else 1,
        )
        parts = Parts(
            model=anatomy.model,
            stages=dict(self._stages),
            shares=shares,
            cut=cut,
            grid=grid,
            layout=layout,
            precision=workload.precision,
            router=self._objective.router,
            aliases=self._allocator.inventory.aliases,
            lora_config=self._lora_config,
        )
        make = make_optimizer or optimizer_maker(workload.optimizer, workload.optimizer_impl, setup.tuning)
        source, self._source = self._source, None
        return Engine(parts, setup.tuning, make, source)

    def _resting_dtype(self, tensor: Tensor) -> torch.dtype:
        """Under FSDP2 the shards themselves are the fp32 copy, and all that is trained must be of one type."""
        workload = self._setup.workload
        if not (self._fully_sharded and tensor.requires_grad):
            return tensor.dtype
        if workload.master_weights or workload.lora:
            return torch.float32
        return _weight_dtype(workload)  # also DeepSeek's routers, which transformers makes in fp32

    def _shard(self, unit: nn.Module) -> None:
        if not self._fully_sharded:
            return
        workload = self._setup.workload
        is_mixed = workload.autocast or workload.master_weights
        policy = MixedPrecisionPolicy(self._compute_dtype, torch.float32) if is_mixed else MixedPrecisionPolicy()
        # A stage's own parameters would be gathered again at once, for backward.
        reshard = self._setup.layout.shard == "full" and not isinstance(unit, ModelStage)
        fully_shard(unit, mesh=self._meshes["dp",], reshard_after_forward=reshard, mp_policy=policy)

    def _place_tables(self) -> None:
        """Buffers that are computed, not saved, as rotary frequencies are. Other stages' blocks give theirs up."""
        own = {block for stage in self._stages.values() for block in stage.blocks}
        foreign = {module for block in self._anatomy.blocks if block not in own for module in block.modules()}
        for module in self._anatomy.model.modules():
            device = "meta" if module in foreign and self._grid.pp.size > 1 else self._grid.device
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, buffer if buffer.is_meta else buffer.to(device))
