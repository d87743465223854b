"""Defines how work is split: by a layout in training, and by a placement in generation and forward passes."""

from itertools import accumulate, pairwise
from math import prod
from typing import Literal, Self

from shardwise.spec.record import Record

Shard = Literal["none", "optimizer", "gradients", "full"]
Schedule = Literal["gpipe", "1f1b", "interleaved"]
Loss = Literal["plain", "chunked", "tiled"]  # the last is TRL's own
Recompute = Literal["none", "attention", "selective", "full"] | int  # a number: the model's first so many blocks
Offloaded = Literal["optimizer", "activations", "weights"]  # of activations, the inputs of checkpointed blocks
# The axes of the device mesh, the outermost first: tensor-parallel peers are neighbours, and a shard group spans as
# few nodes as it can. `dp` is the two data-parallel axes as one. Routed experts lie on a mesh of their own, which
# deals the ranks of the last three axes out again: `ep` neighbours hold different experts.
MeshAxis = Literal["pp", "dp_replicate", "dp_shard", "cp", "tp"]
MESH_AXES: tuple[MeshAxis, ...] = ("pp", "dp_replicate", "dp_shard", "cp", "tp")
Place = int | Literal["cpu", "disk"]  # a number: that one of the listed GPUs


class Layout(Record, frozen=True, kw_only=True):
    """A layout splits training over a mesh of named axes. Nothing else multiplies their degrees."""

    dp: int = 1  # ranks that get different data
    dp_replicate: int = 1  # HSDP: they form so many groups, each of which shards a whole copy of the state
    tp: int = 1
    pp: int = 1
    cp: int = 1  # ranks that each take a part of every sequence
    ep: int = 1  # ranks that each hold some of the routed experts, whole. It adds no ranks
    batch: int = 1  # sequences in one micro-batch of one replica
    grad_accum: int = 1  # micro-batches per replica and step
    shard: Shard = "none"
    defer_reduce: bool = False  # FSDP2 keeps whole gradients, and reduce-scatters in a step's last micro-batch only
    sequence_parallel: bool = False
    schedule: Schedule = "1f1b"
    virtual_stages: int = 1  # stages on each pipeline rank: stage i runs on rank i % pp
    recompute: Recompute = "none"
    loss: Loss = "plain"
    offload: tuple[Offloaded, ...] = ()  # what waits in the host's RAM
    stages: tuple[int, ...] = ()  # blocks in each stage; none means even, with the extra blocks first

    @property
    def dp_shard(self) -> int:
        """Return the data-parallel ranks in one of HSDP's groups."""
        return self.dp // self.dp_replicate

    @property
    def gradient_ranks(self) -> int:
        """Count the ranks that use the same weights on different tokens, and so sum their gradients."""
        return self.dp * self.cp

    @property
    def shard_ranks(self) -> int:
        """Count those of them over which one copy of the model state can be sharded."""
        return self.dp_shard * self.cp

    @property
    def expert_shard_ranks(self) -> int:
        """Count the same for a routed expert. Under `ep`, tensor-parallel peers divide its tokens and not its units."""
        return max(self.shard_ranks * self.tp // self.ep, 1) if self.ep > 1 else self.shard_ranks

    @property
    def offloads_state(self) -> bool:
        return "optimizer" in self.offload or "weights" in self.offload

    @property
    def can_defer_reduce(self) -> bool:
        """Say whether it reduce-scatters in each of several micro-batches, unless that is deferred."""
        reduces = self.shard_ranks > 1 and self.shard in ("gradients", "full")
        return reduces and self.grad_accum > 1 and not self.offloads_state

    @property
    def mesh(self) -> dict[MeshAxis, int]:
        """Return the degree of each mesh axis, in the order in which `init_device_mesh` takes them."""
        return {axis: getattr(self, axis) for axis in MESH_AXES}

    @property
    def ranks(self) -> int:
        return self.pp * self.ranks_per_stage

    @property
    def ranks_per_stage(self) -> int:
        return self.dp * self.cp * self.tp

    @property
    def ranks_per_replica(self) -> int:
        """Return the number of ranks that work on the same sequences."""
        return self.pp * self.cp * self.tp

    @property
    def micro_batches_at_once(self) -> int:
        return self.dp * self.pp

    def stride(self, axis: MeshAxis) -> int:
        """Return how far apart the numbers of two neighbours along `axis` are."""
        return prod([getattr(self, inner) for inner in MESH_AXES[MESH_AXES.index(axis) + 1 :]])

    @property
    def stage_count(self) -> int:
        return self.pp * self.virtual_stages

    @property
    def global_batch(self) -> int:
        return self.batch * self.grad_accum * self.dp

    def stage_blocks(self, blocks: int) -> list[range]:
        """Return the blocks of each stage. The first stage also holds the embedding, and the last the head."""
        count = self.stage_count
        sizes = self.stages or [blocks // count + (i < blocks % count) for i in range(count)]
        return [range(start, stop) for start, stop in pairwise(accumulate(sizes, initial=0))]

    def recomputed_blocks(self, blocks: int) -> int:
        """Count the blocks, from the model's first on, that are checkpointed whole or selectively."""
        if isinstance(self.recompute, int):
            return min(self.recompute, blocks)
        return blocks if self.recompute in ("full", "selective") else 0


class Placement(Record, frozen=True, kw_only=True):
    """A placement puts the modules of a model on devices, for generation or a forward pass."""

    device_map: dict[str, Place]  # as transformers takes it
    batch: int = 1
    prefill_chunk: int = 0  # 0 takes the prompt whole
    tp: int = 1  # above 1, every device holds a slice of every block: described, but not run
    # A block whose experts are streamed one by one has their place in `device_map`, and here that of its other weights.
    dense_map: dict[str, Place] = {}

    @property
    def weight_map(self) -> dict[str, Place]:
        """Return the device map with each block of `dense_map` in two entries: its own, and its `experts_key`."""
        parted = [block for block in self.dense_map if self.device_map.get(block) in ("cpu", "disk")]
        experts = {experts_key(block): self.device_map[block] for block in parted}
        return self.device_map | {block: self.dense_map[block] for block in parted} | experts

    def with_weight_map(self, places: dict[str, Place]) -> Self:
        """Return a copy whose `weight_map` is `places`."""
        parted = {block: experts_key(block) for block in places if experts_key(block) in places}
        keys = set(parted.values())
        return self.replace(
            device_map={name: places[parted.get(name, name)] for name in places if name not in keys},
            dense_map={block: places[block] for block in parted},
        )


def experts_key(block: str) -> str:
    """Return the key of a block's routed experts in a weight map, whatever their module is called."""
    return f"{block}.*experts"
