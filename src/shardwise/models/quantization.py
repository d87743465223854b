"""Reads how a config says that its weights are stored."""

from collections.abc import Mapping
from typing import Any

from shardwise.models.config import Config
from shardwise.spec.errors import unknown
from shardwise.spec.quantization import Quantization

# bitsandbytes keeps an fp32 scale for 64 weights. Quantized again, that is a byte, and an fp32 scale for 256 of those.
NF4 = Quantization(method="nf4", bits=4, overhead_bits=32 / 64)
NF4_NESTED = NF4.replace(overhead_bits=8 / 64 + 32 / (64 * 256))
INT8 = Quantization(method="int8", bits=8, row_bytes=4)

# ModelOpt keeps its settings beside the config, in this file.
MODELOPT_FILE = "hf_quant_config.json"


def read_quantization(values: Mapping[str, Any], origin: str) -> Quantization | None:
    outer = Config(values, {}, {}, origin)
    if bits := outer.optional("quantization_bit", least=0, most=16):  # ChatGLM's own scheme
        return Quantization(method=f"int{bits}", bits=bits, row_bytes=2)
    config = outer.nested("quantization_config", {"bits": 4, "group_size": 128})
    if not config.values:
        return None
    implied = "bitsandbytes" if config.get("load_in_4bit") or config.get("load_in_8bit") else "modelopt"
    method = config.text("quant_method", implied).lower()
    if method not in _READERS:
        listing = f"Described are: {', '.join(_READERS)}. --set quantization_config=null gives the unquantized model."
        raise unknown(f"quantization method in {origin}:", method, _READERS, listing)
    return _READERS[method](config)


def _bitsandbytes(config: Config) -> Quantization:
    if config.flag("load_in_8bit"):
        return INT8
    return NF4_NESTED if config.flag("bnb_4bit_use_double_quant") else NF4


def _grouped(method: str, bits: int, group: int, per_group_bits: int, column_bytes: int = 0) -> Quantization:
    if group <= 0:  # one group a row
        return Quantization(method=method, bits=bits, row_bytes=-(-per_group_bits // 8), column_bytes=column_bytes)
    return Quantization(method=method, bits=bits, overhead_bits=per_group_bits / group, column_bytes=column_bytes)


def _gptq(config: Config) -> Quantization:
    """Describe GPTQ, which stores a 16-bit scale and a packed zero point per group, and each input's group index."""
    bits = config.size("bits", most=16)
    return _grouped("gptq", bits, config.size("group_size", least=-1), 16 + bits, column_bytes=4)


def _awq(config: Config) -> Quantization:
    bits = config.size("bits", most=16)
    return _grouped("awq", bits, config.size("group_size", least=-1), 16 + bits)


def _fp8(config: Config) -> Quantization:
    block = config.get("weight_block_size") or [128, 128]
    if not (isinstance(block, list) and len(block) == 2 and all(type(side) is int and side > 0 for side in block)):
        raise config.fault("weight_block_size", block, "two positive whole numbers")
    return Quantization(method="fp8", bits=8, overhead_bits=32 / (block[0] * block[1]), covers="both")


def _mxfp4(config: Config) -> Quantization:
    return Quantization(method="mxfp4", bits=4, overhead_bits=8 / 32, covers="experts")


def _compressed_tensors(config: Config) -> Quantization:
    groups = config.nested("config_groups", {})
    weights = groups.nested(next(iter(groups.values), "group_0"), {}).nested("weights", {})
    bits = weights.size("num_bits", most=16)
    per_group_bits = 16 + (0 if weights.flag("symmetric", True) else bits)
    return _grouped("compressed-tensors", bits, weights.optional("group_size", least=-1) or 0, per_group_bits)


def _modelopt(config: Config) -> Quantization:
    algorithm = config.text("quant_algo", "").upper()
    if algorithm.startswith("FP8"):
        return Quantization(method="fp8", bits=8, covers="both")
    if algorithm == "NVFP4":
        return Quantization(method="nvfp4", bits=4, overhead_bits=8 / 16, covers="both")
    raise config.fault("quant_algo", algorithm, "FP8 or NVFP4")


_READERS = {
    "bitsandbytes": _bitsandbytes,
    "gptq": _gptq,
    "awq": _awq,
    "fp8": _fp8,
    "fbgemm_fp8": lambda config: Quantization(method="fp8", bits=8, row_bytes=4),
    "mxfp4": _mxfp4,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
}
