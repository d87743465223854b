"""Sets up the streamed experts of one model: where they lie, the caches they pass through, and their stand-ins."""

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import nn

from shardwise.cost.memory.expert_cache import EXPERT_READERS, read_window_bytes
from shardwise.inference.experts.caches import GpuExpertCache, RamExpertCache
from shardwise.inference.experts.reader import ExpertReader
from shardwise.inference.experts.stack import ExpertStack, expert_extents
from shardwise.inference.experts.tensor import CachedStack, ExpertsTensor
from shardwise.inference.offload.disk import ReadMode
from shardwise.inference.offload.files import WeightFile, private_memory, tensor_in
from shardwise.inference.offload.upload import Link
from shardwise.inference.offload.weight import SourcedWeight
from shardwise.modeling.blocks import expert_matrices
from shardwise.spec.errors import InputError, shown
from shardwise.spec.layout import Place


class BlockExperts(NamedTuple):
    """This record says where a block's experts lie, and which place computes with them."""

    names: tuple[str, ...]  # of its stacks, in the order of their use
    place: Place
    runner: Place


def stack_names(model: nn.Module, block: str) -> tuple[str, ...]:
    names = expert_matrices(model.get_submodule(block))
    if not names:
        raise InputError(
            f"the plan streams the experts of {shown(block)}, which has none in a form that can be read one by one",
            "plan with --stack transformers, which streams whole blocks",
        )
    return tuple(f"{block}.{name}" for name in sorted(names, key=lambda name: name.endswith("down_proj")))


class ExpertBank:
    """An expert bank holds every cache of a model. Each starts full, with an equal share of every block's experts."""

    def __init__(
        self,
        blocks: Sequence[BlockExperts],
        weights: Mapping[str, SourcedWeight],
        links: Mapping[Place, Link],
        slots: Mapping[Place, int],
        reading: ReadMode,
    ) -> None:
        self.ram_bytes = 0
        self.reader: ExpertReader | None = None
        self._blocks, self._links, self._slots = blocks, links, slots
        self._open_file = cache(WeightFile)
        self._lock = threading.RLock()
        self._stacks: dict[str, ExpertStack] = {}
        for block, first in zip(
            blocks, accumulate((weights[b.names[0]].shape[0] for b in blocks), initial=0), strict=False
        ):
            self._stacks |= {name: self._stack(weights[name], first, block) for name in block.names}
        if on_disk := [block for block in blocks if block.place == "disk"]:
            expert_bytes = max(sum(self._stacks[name].matrix_bytes for name in block.names) for block in on_disk)
            self.reader = ExpertReader(reading, window_bytes := read_window_bytes(expert_bytes))
            self.ram_bytes += window_bytes
        self._cached: dict[str, CachedStack] = {}

    def _stack(self, weight: SourcedWeight, first: int, block: BlockExperts) -> ExpertStack:
        if block.place == "disk":
            extents = expert_extents(weight, self._open_file)
            assert extents, "what cannot be read in place was converted"
            return ExpertStack(weight, first, extents)
        memory = private_memory(weight.size_bytes)
        weight.read_into(held := tensor_in(memory, 0, weight.shape, weight.dtype))
        self._links[block.runner].pin(memory)
        self.ram_bytes += weight.size_bytes
        return ExpertStack(weight._replace(source=held), first, [])

    def fill(self, on_loaded: Callable[[int], None]) -> None:
        """Make the caches, and read into them."""
        for file in {part.file for stack in self._stacks.values() for parts in stack.extents for part in parts}:
            file.expect_random_reads()
        for names in zip(*(block.names for block in self._blocks), strict=True):
            self._fill_for_matrix(dict(zip(names, self._blocks, strict=True)), on_loaded)

    def _fill_for_matrix(self, blocks: Mapping[str, BlockExperts], on_loaded: Callable[[int], None]) -> None:
        in_ram, on_gpus = None, set[tuple[int, int]]()
        if on_disk := {name: self._stacks[name] for name, block in blocks.items() if block.place == "disk"}:
            assert self.reader is not None
            in_ram = RamExpertCache(list(on_disk.values()), self._slots.get("cpu") or EXPERT_READERS, self.reader)
            self.ram_bytes += len(in_ram.memory)
            self._cached |= {name: CachedStack(stack, in_ram) for name, stack in on_disk.items()}
            if self._links:
                next(iter(self._links.values())).pin(in_ram.memory)
        for place, link in self._links.items():
            if served := {name: self._stacks[name] for name, block in blocks.items() if block.runner == place}:
                on_gpu = GpuExpertCache(list(served.values()), self._slots[place], link, in_ram)
                self._cached |= {name: CachedStack(stack, on_gpu) for name, stack in served.items()}
                on_gpus |= _preload(on_gpu, list(served.values()), set(), on_loaded)
        if in_ram:
            _preload(in_ram, list(on_disk.values()), on_gpus, on_loaded)

    def stand_in(self, name: str, device: torch.device, like: torch.Tensor) -> ExpertsTensor | None:
        """Return the tensor that takes a parameter's place, or None if that is no stack of streamed experts."""
        if name not in self._cached:
            return None
        names = next(block.names for block in self._blocks if name in block.names)
        return ExpertsTensor.of([self._cached[each] for each in names[names.index(name) :]], self._lock, device, like)


def _preload(
    cache: RamExpertCache | GpuExpertCache,
    stacks: Sequence[ExpertStack],
    skipped: set[tuple[int, int]],
    on_loaded: Callable[[int], None],
) -> set[tuple[int, int]]:
    """Fill a cache afresh, and return what it got, as pairs of an expert and its stack's first."""
    pairs = sorted({(expert, stack.first) for stack in stacks for expert in range(stack.size)} - skipped)
    chosen = set(pairs[: len(cache.table)])
    for slot in range(len(cache.table)):
        cache.table.empty(slot)
    for stack in stacks:
        picks = {expert: 0 for expert in range(stack.size) if (expert, stack.first) in chosen}
        cache.visit(stack, picks, lambda expert, matrix: on_loaded(matrix.nbytes))
    return chosen
