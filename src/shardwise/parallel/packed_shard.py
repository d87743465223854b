"""Presents a rank's shard of a packed weight to torch's distributed checkpoints (DCP).

A rank holds a slice of each of the matrices that are packed together, such as the gate's and the up projection's. A
DTensor has one slice a rank, so it would save them in the wrong order.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

# What saving and loading do with a tensor. None of these looks at where an element lies.
_OPERATIONS = {"detach", "clone", "_to_copy", "copy_", "zero_", "fill_", "empty_like", "zeros_like"}


class ShardPiece(NamedTuple):
    """A shard piece is a box of a rank's shard that lies in one place in the whole tensor."""

    region: tuple[slice, ...]  # in the shard
    start: tuple[int, ...]  # in the whole


class PackedShard(Tensor):
    """A packed shard has the shape of the whole tensor, and holds this rank's pieces of it."""

    _local: Tensor
    _pieces: Sequence[ShardPiece]

    def __new__(cls, local: Tensor, pieces: Sequence[ShardPiece], shape: torch.Size) -> Self:
        made = Tensor._make_wrapper_subclass(cls, shape, dtype=local.dtype, device=local.device)
        made._local, made._pieces = local, pieces
        return made

    def __repr__(self) -> str:  # type: ignore[override]
        return f"PackedShard(shape={tuple(self.shape)}, starts={[piece.start for piece in self._pieces]})"

    def to_local(self) -> Tensor:
        return self._local

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, *others = args
        if func is torch.ops.aten.new_empty.default and first.shape == tuple(others[0]):  # as `async_save` copies
            return cls(func(first._local, first._local.shape, **kwargs or {}), first._pieces, first.shape)
        tensors = [arg for arg in args if isinstance(arg, Tensor)]
        if func.overloadpacket.__name__ not in _OPERATIONS or not all(isinstance(arg, cls) for arg in tensors):
            raise NotImplementedError(f"{func} does not take a shard of a packed weight: use `Engine.gather`")
        result = func(first._local, *(arg._local if isinstance(arg, cls) else arg for arg in others), **kwargs or {})
        return first if result is first._local else cls(result, first._pieces, first.shape)

    def __create_chunk_list__(self) -> list[ChunkStorageMetadata]:
        chunks = (ChunkStorageMetadata(torch.Size(start), self._local[region].shape) for region, start in self._pieces)
        return [chunk for chunk in chunks if chunk.sizes.numel()]

    def __create_write_items__(self, fqn: str, tensor: Any) -> list[WriteItem]:
        properties = TensorProperties.create_from_tensor(self._local)
        return [
            WriteItem(
                index=MetadataIndex(fqn, chunk.offsets),
                type=WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, properties, self.shape),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __get_tensor_shard__(self, index: MetadataIndex) -> Tensor:
        return next(self._local[region] for region, start in self._pieces if start == index.offset)
