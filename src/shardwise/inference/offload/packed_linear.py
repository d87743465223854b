"""Packs bitsandbytes' quantized formats into a form that can be streamed.

Its own layers keep their scales in attributes that no device map sees. Here a matrix and its scales are one buffer,
which moves with its block like any other tensor; bitsandbytes still does the quantizing and the arithmetic.
"""

import functools
from collections.abc import Mapping
from itertools import accumulate

import torch
from torch import nn

from shardwise.checkpoint.tensors import Computed, StoredTensor
from shardwise.inference.offload.files import round_up
from shardwise.inference.offload.weight import PHASE_BYTES
from shardwise.modeling import compat
from shardwise.modeling.blocks import find_blocks
from shardwise.modeling.quantize import INT8_OUTLIER_THRESHOLD, NF4_BLOCK, NF4_SCALE_BLOCK, quantizable_layers
from shardwise.spec.workload import Quantize


class PackedLinear(nn.Module):
    weight: torch.Tensor

    def __init__(self, shape: tuple[int, int], bias: nn.Parameter | None, method: Quantize, dtype: torch.dtype) -> None:
        super().__init__()
        self.out_features, self.in_features = shape
        self.method, self.compute_dtype, self.bias = method, dtype, bias
        count = shape[0] * shape[1]
        fp32_bytes = torch.float32.itemsize
        self._sizes: tuple[int, ...]
        if method == "nf4":
            data_bytes, scale_bytes = -(-count // 2), -(-count // NF4_BLOCK)
            second_scale_bytes, offset_bytes = fp32_bytes * -(-scale_bytes // NF4_SCALE_BLOCK), fp32_bytes
            self._sizes = (data_bytes, scale_bytes, second_scale_bytes, offset_bytes)
        else:
            data_bytes, scale_bytes = count, fp32_bytes * self.out_features
            self._sizes = (data_bytes, scale_bytes)
        *self._starts, size_bytes = accumulate((round_up(size, PHASE_BYTES) for size in self._sizes), initial=0)
        self.register_buffer("weight", torch.empty(size_bytes, dtype=torch.uint8, device="meta"))

    def _fields(self, packed: torch.Tensor) -> list[torch.Tensor]:
        return [packed[start : start + size] for start, size in zip(self._starts, self._sizes, strict=True)]

    def pack(self, matrix: torch.Tensor) -> torch.Tensor:
        from bitsandbytes import functional

        if self.method == "nf4":
            data, state = functional.quantize_4bit(
                matrix, blocksize=NF4_BLOCK, compress_statistics=True, quant_type="nf4"
            )
            values = [data, state.absmax, state.state2.absmax, state.offset.float()]
        else:
            values = list(functional.int8_vectorwise_quant(matrix.half())[:2])
        packed = torch.zeros(self.weight.shape, dtype=torch.uint8, device="cpu")
        for field, value in zip(self._fields(packed), values, strict=True):
            field.copy_(value.reshape(-1).view(torch.uint8))
        return packed

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        import bitsandbytes

        data, scales, *nested = self._fields(self.weight)
        shape = torch.Size((self.out_features, self.in_features))
        out: torch.Tensor
        if self.method == "nf4":
            nf4_code, scale_code = _codes(data.device)
            record = bitsandbytes.functional.QuantState
            second = record(
                nested[0].view(torch.float32), code=scale_code, blocksize=NF4_SCALE_BLOCK, dtype=torch.float32
            )
            offset = nested[1].view(torch.float32)[0]
            state = record(scales, shape, nf4_code, NF4_BLOCK, "nf4", self.compute_dtype, offset, second)
            out = bitsandbytes.matmul_4bit(inputs.to(self.compute_dtype), data.view(1, -1), state, bias=self.bias)
        else:
            state = bitsandbytes.MatmulLtState()
            state.has_fp16_weights, state.is_training, state.threshold = False, False, INT8_OUTLIER_THRESHOLD
            state.CB, state.SCB = data.view(torch.int8).view(shape), scales.view(torch.float32)
            out = bitsandbytes.matmul(inputs, state.CB, bias=self.bias, state=state)
        return out.to(inputs.dtype)


@functools.cache
def _codes(device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    from bitsandbytes import functional

    return functional.get_4bit_type("nf4", device=device), functional.create_dynamic_map().to(device)


def pack_blocks(
    model: nn.Module, stored: Mapping[str, StoredTensor], method: Quantize, device: torch.device
) -> dict[str, StoredTensor]:
    """Put a `PackedLinear` in the place of each linear layer of the blocks. Returns `stored`, with their buffers."""
    packed = dict(stored)
    kept = compat.fp32_modules(model)
    for block in find_blocks(model):
        for name, layer, flipped in quantizable_layers(model.get_submodule(block), block):
            if not any(part in kept for part in name.split(".")):
                source = stored[f"{name}.weight"]
                rows, columns = source.shape[::-1] if flipped else source.shape
                new = PackedLinear((rows, columns), layer.bias, method, layer.weight.dtype)
                model.set_submodule(name, new)
                compute = functools.partial(_packed, new, source, flipped, device)
                shape = tuple(new.weight.shape)
                packed[f"{name}.weight"] = Computed(shape=shape, dtype=torch.uint8, file=source.file, compute=compute)
    return packed


def _packed(layer: PackedLinear, source: StoredTensor, flipped: bool, device: torch.device) -> torch.Tensor:
    matrix = source.read(dtype=layer.compute_dtype).to(device)
    return layer.pack(matrix.T.contiguous() if flipped else matrix)
