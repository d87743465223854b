"""Fills a model to a device map, and streams the weights that are not resident while it runs."""

import functools
import math
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from shardwise.cost.memory.offload import Staging, best_staging, place_of
from shardwise.inference.experts.bank import BlockExperts, ExpertBank, stack_names
from shardwise.inference.offload.disk import DiskFeed, ReadMode
from shardwise.inference.offload.lazy_tensor import OffloadedTensor
from shardwise.inference.offload.prefetch import Feed, Unit
from shardwise.inference.offload.upload import Link, UploadFeed
from shardwise.inference.offload.weight import SourcedWeight
from shardwise.modeling.blocks import find_blocks, find_head
from shardwise.spec.errors import InputError
from shardwise.spec.layout import Place
from shardwise.spec.units import KiB

# A loose tensor or a computed buffer up to this size simply stays: a norm, or a rotary table.
SMALL_BYTES = 64 * KiB
_CPU = torch.device("cpu")


class LoadTarget(NamedTuple):
    """A load target says where a model's weights go, and which devices compute with them."""

    device_map: Mapping[str, Place]
    devices: Mapping[Place, torch.device]  # of each place that computes
    main: Place  # runs the streamed pieces
    rooms: Mapping[Place, int] = {}  # for staging; no entry means no limit
    experts: Mapping[str, Place] = {}  # by block, where they are streamed apart from the rest of it
    cached_experts: Mapping[Place, int] = {}

    def parted(self, model: nn.Module) -> list[BlockExperts]:
        runners = {
            block: self.main if self.streams(block) else place_of(block, self.device_map) for block in self.experts
        }
        return [BlockExperts(stack_names(model, block), self.experts[block], runners[block]) for block in self.experts]

    def streams(self, name: str) -> bool:
        return place_of(name, self.device_map) not in self.devices

    def device(self, name: str) -> torch.device:
        """Return the device that computes with a module or tensor."""
        try:
            return self.devices.get(place_of(name, self.device_map), self.devices[self.main])
        except InputError:  # maps may leave out modules that have no weights
            return self.devices[self.main]


class TensorSlot(NamedTuple):
    """A slot is the place of a parameter or buffer in its module."""

    name: str
    holder: dict[str, Any]
    key: str
    like: torch.Tensor

    def dressed(self, tensor: torch.Tensor) -> torch.Tensor:
        return nn.Parameter(tensor, self.like.requires_grad) if isinstance(self.like, nn.Parameter) else tensor


def slots(model: nn.Module) -> Iterator[TensorSlot]:
    for prefix, module in model.named_modules(remove_duplicate=False):
        holders: tuple[dict[str, Any], ...] = (module._parameters, module._buffers)
        for holder in holders:
            yield from (
                TensorSlot(f"{prefix}.{key}".lstrip("."), holder, key, t) for key, t in holder.items() if t is not None
            )


def complete(model: nn.Module, weights: Mapping[str, SourcedWeight], target: LoadTarget) -> dict[str, SourcedWeight]:
    """Add to `weights` the large buffers that the model computed, which must be offloaded with their block."""
    computed = {
        slot.name: SourcedWeight(slot.like, tuple(slot.like.shape), slot.like.dtype)
        for slot in slots(model)
        if slot.name not in weights and slot.like.nbytes > SMALL_BYTES and _placed(slot.name, target)
    }
    return {**weights, **{name: weight for name, weight in computed.items() if target.streams(name)}}


def _placed(name: str, target: LoadTarget) -> bool:
    return any(not key or f"{name}.".startswith(f"{key}.") for key in target.device_map)


class Streamer:
    """A streamer loads a model's resident weights, and brings in the offloaded ones as their modules run.

    A tied weight must be the same `SourcedWeight` under each of its names.
    """

    def __init__(self, model: nn.Module, weights: Mapping[str, SourcedWeight], target: LoadTarget) -> None:
        self._model, self._weights, self._target = model, dict(weights), target
        self._slots = list(slots(model))
        self._loaded: dict[tuple[int, torch.device], torch.Tensor] = {}
        self._parted = target.parted(model)
        self._groups = self._group()
        self.stagings = self._choose_stagings()
        self.disk: DiskFeed | None = None
        self.experts: ExpertBank | None = None
        self.ram_bytes = 0  # of resident weights, staging and cached experts

    @property
    def reading(self) -> ReadMode | None:
        """Return how files are being read: the dense weights' way, if any of those stream from disk."""
        reader = self.disk or (self.experts and self.experts.reader)
        return reader.reading if reader else None

    def _group(self) -> dict[Unit, list[TensorSlot]]:
        blocks = find_blocks(self._model)
        head = find_head(self._model, blocks)
        groups, stacks = {}, {name for block in self._parted for name in block.names}
        for name in [*blocks, *([head] if head else [])]:
            members = [
                slot
                for slot in self._slots
                if slot.name.startswith(f"{name}.") and slot.name in self._weights and slot.like.numel()
                if self._target.streams(slot.name) and slot.name not in stacks
            ]
            if members:
                groups[Unit(name, [self._weights[slot.name] for slot in members], is_head=name == head)] = members
        return groups

    def _on_disk(self, unit: Unit) -> bool:
        return place_of(self._groups[unit][0].name, self._target.device_map) == "disk"

    def _choose_stagings(self) -> dict[Place, Staging]:
        """Choose on each device the best staging that fits. A head that fits none passes in slices."""
        stagings: dict[Place, Staging] = {}
        for place in dict.fromkeys((self._target.main, "cpu")):
            passing = [unit for unit in self._groups if place != "cpu" or self._on_disk(unit)]
            block = max((unit.size_bytes for unit in passing if not unit.is_head), default=0)
            head = max((unit.size_bytes for unit in passing if unit.is_head), default=0)
            staging = best_staging(block, head, self._target.rooms.get(place, math.inf), from_disk=place == "cpu")
            if head > staging.size_bytes(block, head):
                self._groups = {unit: members for unit, members in self._groups.items() if not unit.is_head}
            stagings[place] = staging
        return stagings

    def attach(self, reading: ReadMode, on_loaded: Callable[[int], None] = lambda size_bytes: None) -> None:
        """Read the resident weights, and hook the streamed ones in."""
        device = self._target.devices[self._target.main]
        if self._parted:
            gpus = dict.fromkeys(block.runner for block in self._parted if isinstance(block.runner, int))
            links: dict[Place, Link] = {place: Link(self._target.devices[place]) for place in gpus}
            self.experts = ExpertBank(self._parted, self._weights, links, self._target.cached_experts, reading)
            self.experts.fill(on_loaded)
            self.ram_bytes += self.experts.ram_bytes
        feed = self._feed(reading, device)
        for unit in self._groups:
            if isinstance(feed, UploadFeed) and not self._on_disk(unit):
                for weight, tensor in zip(unit.weights, feed.hold(unit), strict=True):
                    self._loaded[id(weight), _CPU] = tensor
                self._count("cpu", unit.size_bytes, on_loaded)
        staged = {slot.name for members in self._groups.values() for slot in members}
        filled: dict[tuple[int, torch.device], torch.Tensor] = {}
        for slot in self._slots:
            key = (id(self._weights.get(slot.name, slot.like)), self._target.device(slot.name))
            if key not in filled:
                filled[key] = self._fill(slot, slot.name in staged, on_loaded)
            slot.holder[slot.key] = filled[key]
        for unit, members in self._groups.items():
            assert feed is not None
            _lend_during_calls(self._model.get_submodule(unit.name), unit, members, feed)
        if any(isinstance(tensor, OffloadedTensor) for tensor in filled.values()):
            _guard(self._model, device)
        self._slots, self._groups, self._loaded = [], {}, {}  # they would keep the model's first tensors alive

    def _feed(self, reading: ReadMode, device: torch.device) -> Feed | None:
        units = list(self._groups)
        uploads = self._target.main != "cpu"
        if on_disk := [unit for unit in units if self._on_disk(unit)]:
            # Only pinned memory can be copied from while the GPU computes, and a mapping is not pinned.
            reading = "buffered" if uploads and reading == "mmap" else reading
            reader = self.experts.reader if self.experts else None
            self.disk = DiskFeed(on_disk, self.stagings["cpu"], reading, lambda: reader.disk_bytes if reader else 0)
            self.ram_bytes += self.disk.feed.size_bytes
        if uploads and units:
            return UploadFeed(units, self.stagings[self._target.main], Link(device), self.disk)
        return self.disk

    def _fill(self, slot: TensorSlot, staged: bool, on_loaded: Callable[[int], None]) -> torch.Tensor:
        device = self._target.device(slot.name)
        if self.experts and (stack := self.experts.stand_in(slot.name, device, slot.like)) is not None:
            return stack
        if (weight := self._weights.get(slot.name)) is None:
            return slot.dressed(slot.like.detach().to(device))
        place = place_of(slot.name, self._target.device_map)
        if place in self._target.devices or (not staged and weight.size_bytes <= SMALL_BYTES) or not weight.size_bytes:
            self._count(place if place in self._target.devices else self._target.main, weight.size_bytes, on_loaded)
            return slot.dressed(weight.load(device))
        if place == "cpu":
            if (id(weight), _CPU) not in self._loaded:
                self._loaded[id(weight), _CPU] = weight.load(_CPU)
                self._count("cpu", weight.size_bytes, on_loaded)
            weight = weight._replace(source=self._loaded[id(weight), _CPU])
        return OffloadedTensor(weight, device, like=slot.like)

    def _count(self, place: Place, size_bytes: int, on_loaded: Callable[[int], None]) -> None:
        if place == "cpu":
            self.ram_bytes += size_bytes
        on_loaded(size_bytes)


def _lend_during_calls(module: nn.Module, unit: Unit, members: list[TensorSlot], feed: Feed) -> None:
    """Put a unit's tensors into its module for the length of each call. Hooks would miss Ctrl-C."""
    idle = [slot._replace(like=slot.holder[slot.key]) for slot in members]
    forward = module.forward

    @functools.wraps(forward)
    def with_weights(*args: Any, **kwargs: Any) -> Any:
        lent = []
        try:
            for slot, tensor in zip(idle, feed.take(unit), strict=True):
                # Not one that stays resident, or that the caller has replaced.
                if slot.holder[slot.key] is slot.like and isinstance(slot.like, OffloadedTensor):
                    lent.append((slot, dressed := slot.dressed(tensor)))
                    slot.holder[slot.key] = dressed
            return forward(*args, **kwargs)
        finally:
            for slot, tensor in lent:
                if slot.holder[slot.key] is tensor:
                    slot.holder[slot.key] = slot.like
            feed.give_back(unit)

    module.forward = with_weights


def _guard(model: nn.Module, device: torch.device) -> None:
    """Rule out what would give wrong results without a word: gradients, two passes at once, and moving the model."""
    lock = threading.RLock()

    def guarded(forward: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(forward)
        def one_pass(*args: Any, **kwargs: Any) -> Any:
            with lock, torch.no_grad():
                return forward(*args, **kwargs)

        return one_pass

    blocks = find_blocks(model)
    for name, module in model.named_modules():
        if not name or any(block.startswith(f"{name}.") for block in blocks):
            module.forward = guarded(module.forward)

    probe = torch.empty(0, dtype=next(model.parameters()).dtype, device=device)

    def refuse_change(change: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> nn.Module:
        changed = change(probe)
        if (changed.dtype, changed.device) != (probe.dtype, probe.device):
            raise InputError("a model that streams cannot be moved or cast", "give `on` and `dtype` to shardwise.load")
        return model

    model._apply = refuse_change  # type: ignore[method-assign]
