"""Quantizes linear layers with bitsandbytes. Training and generation share its settings and its choice of layers."""

from collections.abc import Iterator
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
        self._method = method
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

    def fill(self, owner: nn.Module, source: WeightSource | None, device: torch.device) -> dict[str, Tensor]:
        """Read and quantize the layers within `owner`, one at a time. Returns the packed weights by name."""
        from bitsandbytes.nn import Int8Params, Params4bit

        packed = {}
        for layer in owner.modules():
            if layer in self._layers:
                name, dtype, transposed = self._layers[layer]
                shape = layer.get_parameter("weight").shape
                value = torch.zeros(shape[::-1] if transposed else shape, dtype=dtype)
                if source:
                    source(name, value, (0, 0))
                value = value.T.contiguous() if transposed else value
                if self._method == "int8":
                    weight = Int8Params(value, requires_grad=False, has_fp16_weights=False)
                else:
                    weight = Params4bit(value, False, compress_statistics=True, quant_type="nf4", module=layer)
                layer.weight = packed[name] = weight.to(device)
        return packed
