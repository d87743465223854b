"""Clusters and tables of pieces, made from plain numbers."""

from shardwise.cost.segments import Piece
from shardwise.spec.hardware import Cluster, Device, DeviceGroup

AMPLE = 2**50


def cluster(*gpus, cpu=None, disk=None, speeds=()):
    sizes = [*(("gpu", size) for size in gpus), ("cpu", cpu), ("disk", disk)]
    rates = dict(enumerate(speeds))
    devices = [
        Device(id=kind, name=kind, kind=kind, capacity_bytes=size, reserve_bytes=0, memory_bytes_per_s=rates.get(index))
        for index, (kind, size) in enumerate(sizes)
        if size is not None
    ]
    return Cluster(groups=tuple(DeviceGroup(device=device) for device in devices))


def table(embedding, blocks, head, *, tied=False, cache=0, working=0):
    """Pieces under Llama's names. `head` includes the tied matrix."""
    return (
        Piece(role="embedding", modules=("model.embed_tokens",), weight_bytes=embedding),
        *(
            Piece(
                role="block",
                modules=(f"model.layers.{i}",),
                weight_bytes=size,
                cache_bytes=cache,
                working_bytes=working,
            )
            for i, size in enumerate(blocks)
        ),
        Piece(role="head", modules=("model.norm", "lm_head"), weight_bytes=head, tied_bytes=embedding * tied),
    )
