"""LoRA through peft, over weights that bitsandbytes may hold in 4 or 8 bits."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from shardwise.checkpoint.names import without_base_layers
from shardwise.parallel.shares import Share, Source
from shardwise.spec.errors import InputError
from shardwise.spec.workload import Lora, Quantize

INT8_OUTLIER_THRESHOLD = 6.0  # transformers' default, from Dettmers et al. 2022, "LLM.int8()"


def add_lora(model: Any, lora: Lora) -> Any:
    """Put adapters into `model`, without values, and freeze the rest. Returns peft's config."""
    import peft

    targets = list(lora.targets) or "all-linear"
    transposed = any(isinstance(module, Conv1D) for module in model.modules())
    config = peft.LoraConfig(r=lora.rank, target_modules=targets, lora_dropout=lora.dropout, fan_in_fan_out=transposed)
    try:
        adapted = peft.get_peft_model(model, config, low_cpu_mem_usage=True)
    except ValueError as error:
        linears = {name.rpartition(".")[2] for name, m in model.named_modules() if isinstance(m, nn.Linear | Conv1D)}
        raise InputError(
            f"LoRA cannot adapt {', '.join(lora.targets) or 'this model'}: {str(error).splitlines()[0]}",
            f"choose --lora-targets from: {', '.join(sorted(linears))}",
        ) from error
    return adapted.peft_config["default"]


def is_adapter(name: str) -> bool:
    return ".lora_" in name


def stored_name(name: str) -> str:
    """A base weight's name without peft's wrappers, and an adapter's as in peft's files, less their prefix."""
    return name.replace(".default", "") if is_adapter(name) else without_base_layers(name)


def fresh_adapter(name: str, shape: torch.Size, device: torch.device) -> Tensor:
    """As peft starts them: one factor is zero, so the model begins as its base."""
    value = torch.zeros(shape, device=device)
    if ".lora_A" in name:
        nn.init.kaiming_uniform_(value, a=5**0.5)
    elif ".lora_embedding_B" in name:
        nn.init.normal_(value)
    return value


class Quantizer:
    """Swaps a meta model's matrices, all but the head, for bitsandbytes' layers, and later fills them."""

    def __init__(self, model: Any, method: Quantize, compute_dtype: torch.dtype) -> None:
        self._method = method
        self._layers: dict[nn.Module, tuple[str, torch.dtype, bool]] = {}  # weight's name, its type, is it transposed
        for name, module in list(model.named_modules()):
            if type(module) in (nn.Linear, Conv1D) and module is not model.get_output_embeddings():
                transposed = isinstance(module, Conv1D)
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

    def fill(self, owner: nn.Module, source: Source | None, device: torch.device) -> list[Share]:
        """Read and quantize the layers within `owner`, one at a time. The shares hold the packed bytes."""
        from bitsandbytes.nn import Int8Params, Params4bit

        packed = []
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
                layer.weight = weight = weight.to(device)
                packed.append(Share(name=name, shape=weight.shape, held=weight))
        return packed
