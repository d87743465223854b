"""Quantizes linear layers with bitsandbytes. Training and generation share its settings and its choice of layers."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import BitsAndBytesConfig
from transformers.pytorch_utils import Conv1D

from shardwise.modeling.skeleton import WeightSource
from shardwise.spec.workload import Quantize

NF4_BLOCK, NF4_SCALE_BLOCK = 64, 256  # weights to a scale, and scales to a second scale: bitsandbytes' defaults
# Activations above this are multiplied in 16 bits: transformers' default, from Dettmers et al. 2022, "LLM.int8()".
INT8_OUTLIER_THRESHOLD = 6.0


def bitsandbytes_config(method: Quantize, dtype: torch.dtype) -> Any:
    if method == "int8":
        return BitsAndBytesConfig(load_in_8bit=True, llm_int8_threshold=INT8_OUTLIER_THRESHOLD)
    return BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
    )


def quantizable_layers(root: nn.Module, prefix: str = "") -> Iterator[tuple[str, Any, bool]]:
    """Yield each plain linear layer under `root`, with its name and whether its matrix is stored as (in, out)."""
    for name, layer in list(root.named_modules(prefix=prefix)):
        if type(layer) in (nn.Linear, Conv1D):
            yield name, layer, isinstance(layer, Conv1D)


class Quantizer:
    """A quantizer swaps a meta model's matrices, all but the head, for bitsandbytes' layers, and later fills them."""

    def __init__(self, model: Any, method: Quantize, compute_dtype: torch.dtype) -> None:
        self._method, self._compute_dtype = method, compute_dtype
        self._layers: dict[nn.Module, tuple[str, torch.dtype, bool]] = {}  # weight's name, its type, is it transposed
        for name, module, transposed in quantizable_layers(model):
            if module is not model.get_output_embeddings():
                outputs, inputs = reversed(module.weight.shape) if transposed else module.weight.shape
                layer = self._empty_layer(inputs, outputs, compute_dtype)
                layer.bias = module.bias
                model.set_submodule(name, layer)
                self._layers[layer] = f"{name}.weight", module.weight.dtype, transposed
        setattr(model, "is_loaded_in_4bit" if method == "nf4" else "is_loaded_in_8bit", True)  # peft looks for this

    @property
    def weight_names(self) -> set[str]:
        return {name for name, *_ in self._layers.values()}

    def _empty_layer(self, inputs: int, outputs: int, compute_dtype: torch.dtype) -> Any:
        from bitsandbytes import nn as layers

        with torch.device("meta"):
            if self._method == "int8":
                return layers.Linear8bitLt(inputs, outputs, has_fp16_weights=False, threshold=INT8_OUTLIER_THRESHOLD)
            layer = layers.Linear4bit(inputs, outputs, True, compute_dtype, compress_statistics=True, quant_type="nf4")
        layer.support_avx512bf16_for_cpu = False  # evaluation would repack the weights in a form without a backward
        return layer

    def packed(self, owner: nn.Module) -> dict[str, Tensor]:
        """Return the packed weights within `owner`, by name."""
        return {
            self._layers[layer][0]: layer.get_parameter("weight") for layer in owner.modules() if layer in self._layers
        }

    def fill(
        self, owner: nn.Module, source: WeightSource | None, device: torch.device, *, to_shard: bool = False
    ) -> None:
        """Read and quantize the empty layers within `owner`, one at a time. `to_shard` readies them for FSDP2."""
        from bitsandbytes.nn import Int8Params, Params4bit

        for layer in owner.modules():
            if layer in self._layers and layer.get_parameter("weight").is_meta:
                name, dtype, transposed = self._layers[layer]
                shape = layer.get_parameter("weight").shape
                # From fp32, so that every stack and precision makes the same codes of one checkpoint.
                value = torch.zeros(shape[::-1] if transposed else shape, dtype=torch.float32)
                if source:
                    source(name, value, (0, 0))
                value = value.T.contiguous() if transposed else value
                if self._method == "int8":
                    weight = Int8Params(value, requires_grad=False, has_fp16_weights=False)
                else:
                    weight = Params4bit(value, False, compress_statistics=True, quant_type="nf4", module=layer)
                layer.weight = weight = weight.to(device)
                if self._method == "nf4":
                    weight.quant_state.dtype = dtype  # what it unpacks to
                if to_shard:
                    self._make_shardable(layer)

    def _make_shardable(self, layer: Any) -> None:
        """Hold the 4-bit codes as a plain parameter of the type that FSDP2 gathers in, so that it never casts them.

        The scales are a thirtieth of that, and stay whole on every rank.
        """
        layer.weight = nn.Parameter(layer.weight.data.view(-1).view(self._compute_dtype), requires_grad=False)
        layer.forward = partial(_gathered_nf4, layer)


def _gathered_nf4(layer: Any, x: Tensor) -> Tensor:
    from bitsandbytes import matmul_4bit

    codes, bias = layer.weight.view(torch.uint8), layer.bias
    out: Tensor = matmul_4bit(x.to(layer.compute_dtype), codes, layer.quant_state, bias=bias)
    return out.to(x.dtype)
