"""Checks that weights which are stored quantized will load as the plan counts them, and that they did."""

import copy
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import nn
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING, AutoHfQuantizer

from shardwise.cost.held_weights import held_weights
from shardwise.cost.weight_notes import why_unpacked
from shardwise.models.quantization import quantization_config
from shardwise.spec.architecture import Target
from shardwise.spec.errors import InputError, shown
from shardwise.spec.layout import Place
from shardwise.spec.model import Model
from shardwise.spec.plan import GenerationPlan, PreparedRun
from shardwise.spec.workload import Workload

_ANY_GENERATION = Workload(task="generate", seq=1, precision="bf16-true")
_IN_16_BITS = "use the model's 16-bit weights, with --quantize nf4 if memory is short"
# What the quantizers store beside a weight or in its place. Scales of activations and of the KV cache may go unread.
_PART_OF_A_WEIGHT = re.compile(
    r"(weight|proj)[._](\w*scale|packed|zero_point|blocks|\w*absmax)|\.(q(weight|zeros)|scales|SCB)$"
)


def require_loadable(model: Model, workload: Workload = _ANY_GENERATION, target: Target = "gpu") -> None:
    """Refuse a format that transformers has no quantizer for. It would drop the scales, and only log a line."""
    if model.shape and (stored := model.shape.quantization):
        held = held_weights(model.shape, workload, target)
        if not held.loads:
            raise InputError(why_unpacked(stored, held), f"serve it with vLLM, or {_IN_16_BITS}")
    if not isinstance(settings := quantization_config(model.config), dict) or _is_bitsandbytes(settings):
        return
    if (method := settings.get("quant_method", "modelopt")) not in list(AUTO_QUANTIZER_MAPPING):
        raise InputError(f"transformers has no quantizer for weights stored as {shown(method)}", _IN_16_BITS)


def require_placeable(prepared: PreparedRun) -> None:
    """Refuse, before any weight is downloaded, a plan that the stored weights cannot follow on this machine."""
    assert isinstance(prepared.plan, GenerationPlan)
    device_map = prepared.plan.device_map
    model, workload, target = prepared.model, prepared.plan.workload, prepared.plan.cluster.target
    require_loadable(model, workload, target)
    if not isinstance(settings := quantization_config(model.config), dict):
        return
    places = set(device_map.values())
    if _is_bitsandbytes(settings) and places != {"cpu"} and places & {"cpu", "disk"}:
        raise InputError(
            "weights that are stored by bitsandbytes cannot be offloaded, and these devices do not hold them all",
            "use devices that do, or the model's 16-bit weights with --quantize nf4, which can be streamed",
        )
    held = model.shape and held_weights(model.shape, workload, target)
    if held and held.packed and held.format and held.format.unpacks and _would_unpack(settings, device_map):
        raise InputError(
            f"the plan counts {held.packed.method} weights as they are stored, and transformers would unpack them here",
            "install what its warning above names (MXFP4 needs `kernels` and `triton`), "
            "or plan for them unpacked with --set quantization_config.dequantize=true",
        )


def _is_bitsandbytes(settings: Mapping[str, Any]) -> bool:
    return bool(settings.get("load_in_4bit") or settings.get("load_in_8bit"))


def _would_unpack(settings: dict[str, Any], device_map: Mapping[str, Place]) -> bool:
    """Ask transformers' own quantizer, which looks at the card and at the installed packages."""
    try:
        quantizer = AutoHfQuantizer.from_config(copy.deepcopy(settings), pre_quantized=True)
        quantizer.validate_environment(device_map=dict(device_map), weights_only=True)
    except (ImportError, TypeError, ValueError) as error:
        raise InputError(f"transformers cannot load these weights: {' '.join(str(error).split())}") from error
    return bool(getattr(quantizer.quantization_config, "dequantize", False))


def config_as_planned(config: Any, prepared: PreparedRun) -> Any:
    """Return transformers' config, set to unpack where the plan counts on that, as for a CPU beside a newer GPU."""
    held = prepared.model.shape and held_weights(
        prepared.model.shape, prepared.plan.workload, prepared.plan.cluster.target
    )
    if not (held and held.obstacle == "card"):
        return config
    config = copy.deepcopy(config)
    for holder in (config, config.get_text_config()):
        if isinstance(settings := getattr(holder, "quantization_config", None), dict):
            settings["dequantize"] = True
    return config


def require_all_read(model: nn.Module, report: Mapping[str, Iterable[Any]], folder: Path) -> None:
    """Refuse a loaded model that has weights at random, or without their scales."""
    modules = {name for name, _ in model.named_modules()}
    # Layers that the model does not build, such as those that predict further tokens, are stored with scales too.
    dropped = [
        name
        for name in sorted(report["unexpected_keys"])
        if _PART_OF_A_WEIGHT.search(name) and re.sub(r"(\.\d+)\..*|\.[^.]*$", r"\1", name) in modules
    ]
    if dropped:
        raise InputError(
            f"transformers would drop {len(dropped):,} tensors of quantized weights in {folder}, such as {dropped[0]}",
            f"the files do not match their `quantization_config`: {_IN_16_BITS}",
        )
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"{folder} lacks {len(missing):,} tensors, such as {missing[0]}", "fetch the weights again")
