"""Reads how a config says that its weights are stored."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from shardwise.models.config import Config
from shardwise.models.module_patterns import ModulePatterns
from shardwise.spec.errors import InputError, unknown
from shardwise.spec.quantization import Quantization

# bitsandbytes keeps an fp32 scale for 64 weights. Quantized again, that is a byte, and an fp32 scale for 256 of those.
NF4 = Quantization(method="nf4", bits=4, overhead_bits=32 / 64)
NF4_NESTED = NF4.replace(overhead_bits=8 / 64 + 32 / (64 * 256))
INT8 = Quantization(method="int8", bits=8, row_bytes=4)

# ModelOpt keeps its settings beside the config, in this file.
MODELOPT_FILE = "hf_quant_config.json"

_MX_GROUP, _NVFP4_GROUP = 32, 16  # weights to a one-byte scale
_INDEX_BYTES = 4  # of the group that an input belongs to, where inputs were reordered
# Published before configs named a dtype, and in fp32. Any other config that names none is taken to be in 16 bits.
_FP32_UNLESS_NAMED = ("gpt2", "bert", "distilbert", "roberta", "xlm-roberta", "bart", "t5")


class QuantizedLayers(NamedTuple):
    """This record says which of a checkpoint's linear layers are quantized, and how."""

    main: Quantization
    # The first rule that names a layer decides, and None leaves it in floats.
    rules: tuple[tuple[ModulePatterns, Quantization | None], ...] = ()
    others: bool = True  # layers that no rule names are stored as `main`
    head: bool = False  # the head is one of them
    towers: bool = True  # and so are a vision tower's layers

    def of(self, names: Sequence[str]) -> Quantization | None:
        unnamed = self.main if self.others else None
        return next((stored for patterns, stored in self.rules if patterns.match(names)), unnamed)


def float_bytes(config: Mapping[str, Any]) -> int:
    """Return the size of one stored weight that is not quantized."""
    named = next((each[key] for each in _holders(config) for key in ("dtype", "torch_dtype") if each.get(key)), None)
    if named is None:
        return 4 if config.get("model_type") in _FP32_UNLESS_NAMED else 2
    return 4 if named in ("float32", "torch.float32") else 2


def quantization_config(config: Mapping[str, Any]) -> Any:
    """Return the quantizer's settings, which a model with a tower may keep in its text config."""
    return next(filter(None, (each.get("quantization_config") for each in _holders(config))), None)


def _holders(config: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    return [holder for holder in (config, config.get("text_config")) if isinstance(holder, Mapping)]


def read_quantized_layers(values: Mapping[str, Any], origin: str) -> QuantizedLayers | None:
    outer = Config({**values, "quantization_config": quantization_config(values)}, {}, {}, origin)
    if bits := outer.optional("quantization_bit", least=0, most=16):  # ChatGLM's own scheme
        return QuantizedLayers(Quantization(method=f"int{bits}", bits=bits, row_bytes=2, loader="own code"))
    config = outer.nested("quantization_config", {"bits": 4, "group_size": 128})
    if not config.values:
        return None
    implied = "bitsandbytes" if config.get("load_in_4bit") or config.get("load_in_8bit") else "modelopt"
    method = config.text("quant_method", implied).lower()
    if method == "modelopt" and "bits" in config.values and not config.values.get("quant_algo"):
        raise InputError(
            f"{config.origin} names no `quant_method`, like that of an MLX checkpoint, which is not described",
            "on a Mac, name the original model with --quantize q4_k_m; "
            "for GPTQ weights, add --set quantization_config.quant_method=gptq",
        )
    if method not in _READERS:
        listing = f"Described are: {', '.join(_READERS)}. --set quantization_config=null gives the unquantized model."
        raise unknown(f"quantization method in {origin}:", method, _READERS, listing)
    layers = _READERS[method](config, float_bytes(values))
    return layers and layers._replace(main=layers.main.replace(dequantize=config.flag("dequantize")))


def _ignoring(main: Quantization, config: Config, *keys: str) -> QuantizedLayers:
    return QuantizedLayers(main, ((ModulePatterns.read(config, *keys), None),))


def _grouped(method: str, loader: str, bits: int, group: int, per_group_bits: int) -> Quantization:
    """Describe weights with a scale, and perhaps a zero point, for every `group` inputs, or else for each row."""
    plain = Quantization(method=method, bits=bits, covers="both", loader=loader)
    if group <= 0:
        return plain.replace(row_bytes=-(-per_group_bits // 8))
    return plain.replace(overhead_bits=per_group_bits / group, group=group)


def _block_size(config: Config, key: str) -> int:
    block = config.get(key)
    if not (isinstance(block, list) and len(block) == 2 and all(type(side) is int and side > 0 for side in block)):
        raise config.fault(key, block, "two positive whole numbers")
    return int(block[0] * block[1])


def _bitsandbytes(config: Config, _: int) -> QuantizedLayers:
    main = INT8 if config.flag("load_in_8bit") else NF4_NESTED if config.flag("bnb_4bit_use_double_quant") else NF4
    return _ignoring(main, config, "llm_int8_skip_modules")


def _gptq(config: Config, _: int) -> QuantizedLayers:
    """Describe GPTQ, which stores a 16-bit scale and a packed zero point per group, and each input's group index."""

    def stored(settings: Config) -> Quantization:
        bits, group = settings.size("bits", most=16), settings.size("group_size", least=-1)
        return _grouped("gptq", "gptq", bits, group, 16 + bits).replace(column_bytes=_INDEX_BYTES)

    main, dynamic = stored(config), config.nested("dynamic", {})
    rules: list[tuple[ModulePatterns, Quantization | None]] = []
    for key in dynamic.values:  # GPTQModel's own: `-:` skips what an expression matches, and `+:` changes its settings
        patterns = ModulePatterns.checked(config, "dynamic", [f"re:{key.removeprefix('-:').removeprefix('+:')}"])
        inherited = {name: config.get(name) for name in ("bits", "group_size")}
        rules.append((patterns, None if key.startswith("-:") else stored(dynamic.nested(key, inherited))))
    if only := ModulePatterns.read(config, "modules_in_block_to_quantize"):
        rules.append((only, main))
    return QuantizedLayers(main, tuple(rules), others=not only, head=config.flag("lm_head"), towers=False)


def _awq(config: Config, _: int) -> QuantizedLayers:
    bits = config.size("bits", most=16)
    main = _grouped("awq", "awq", bits, config.size("group_size", least=-1), 16 + bits)
    return _ignoring(main, config, "modules_to_not_convert")


def _fp8(config: Config, _: int) -> QuantizedLayers:
    main = Quantization(method="fp8", bits=8, covers="both", loader="fp8")  # with one scale for a whole matrix
    if config.get("weight_block_size"):
        main = main.replace(overhead_bits=32 / _block_size(config, "weight_block_size"))
    return _ignoring(main, config, "modules_to_not_convert", "ignored_layers")


def _mxfp8(config: Config, _: int) -> QuantizedLayers:
    return _ignoring(_grouped("mxfp8", "fp8", 8, _MX_GROUP, 8), config, "modules_to_not_convert", "ignored_layers")


def _fbgemm_fp8(config: Config, _: int) -> QuantizedLayers:
    return _ignoring(_grouped("fp8", "fbgemm_fp8", 8, 0, 32), config, "modules_to_not_convert")


def _mxfp4(config: Config, _: int) -> QuantizedLayers:
    main = _grouped("mxfp4", "mxfp4", 4, _MX_GROUP, 8).replace(covers="experts")
    return _ignoring(main, config, "modules_to_not_convert")


def _compressed_tensors(config: Config, float_size: int) -> QuantizedLayers | None:
    """Describe llm-compressor's output, in which each group of layers has a scheme of its own."""
    listed = config.nested("config_groups", {})
    groups = [group for name in listed.values if (group := listed.nested(name, {})).get("weights")]
    if not groups:  # only the activations or the KV cache are quantized
        return None
    schemes = [(ModulePatterns.read(group, "targets"), _scheme(config, group, float_size)) for group in groups]
    by_class = next((scheme for targets, scheme in schemes if not targets or targets.match(["Linear"])), None)
    main = by_class or schemes[0][1]
    if config.flag("use_optimized_inference") and all(scheme.method.endswith("FP8") for _, scheme in schemes):
        main = main.replace(loader="compressed-tensors fp8 kernels")
    rules = ((ModulePatterns.read(config, "ignore"), None), *schemes)
    return QuantizedLayers(main, rules, others=by_class is not None, head=True)


def _scheme(config: Config, group: Config, float_size: int) -> Quantization:
    weights = group.nested("weights", {})
    bits, is_float = weights.size("num_bits", most=16), weights.text("type", "int").lower() == "float"
    size = weights.optional("group_size", least=-1) or 0
    strategy = weights.text("strategy", "group" if size > 0 else "channel")
    if strategy == "block":
        size = _block_size(weights, "block_structure")
    one_byte_scales = is_float and (bits == 4 or size == _MX_GROUP)  # NVFP4, MXFP4 and MXFP8
    layout = group.text("format", config.text("format", "pack-quantized"))
    stored_bits = 8 * float_size if layout == "dense" else bits if "pack" in layout else max(bits, 8)
    zero_bits = 0 if weights.flag("symmetric", True) else min(stored_bits, 8)
    scale_bits = 0 if strategy == "tensor" else zero_bits + (8 if one_byte_scales else 8 * float_size)
    method = f"compressed-tensors {'FP' if is_float else 'INT'}{bits}"
    stored = _grouped(method, "compressed-tensors", stored_bits, size, scale_bits)
    return stored.replace(column_bytes=_INDEX_BYTES if weights.get("actorder") in (True, "group", "dynamic") else 0)


def _modelopt(config: Config, _: int) -> QuantizedLayers | None:
    config = config.nested("quantization", {}) if config.get("quantization") else config
    if not (algorithm := config.text("quant_algo", "").upper()):
        if config.get("kv_cache_quant_algo") or config.get("kv_cache_scheme"):
            return None
        raise config.fault("quant_algo", None, "the name of a format, such as FP8 or NVFP4")
    ignored = ModulePatterns.read(config, "exclude_modules", "ignore"), None
    if algorithm != "MIXED_PRECISION":
        return QuantizedLayers(_modelopt_format(config), (ignored,))
    listed = config.nested("quantized_layers", {})
    names: dict[Quantization, list[str]] = {}
    for name in listed.values:
        names.setdefault(_modelopt_format(listed.nested(name, {})), []).append(name)
    if not names:
        raise config.fault("quantized_layers", None, "each layer's format, under MIXED_PRECISION")
    rules = [(ModulePatterns.checked(config, "quantized_layers", each), stored) for stored, each in names.items()]
    main = max(names, key=lambda stored: len(names[stored]))
    return QuantizedLayers(main, (ignored, *rules), others=False, head=True)


def _modelopt_format(config: Config) -> Quantization:
    algorithm = config.text("quant_algo", "").upper()
    group = config.values.get("group_size") and config.size("group_size")
    if "NVFP4" in algorithm:
        return _grouped("nvfp4", "modelopt", 4, group or _NVFP4_GROUP, 8)
    if bits := next((bits for bits in (4, 8) if f"MXFP{bits}" in algorithm), None):  # a later format is the inputs'
        return _grouped(f"mxfp{bits}", "modelopt", bits, _MX_GROUP, 8)
    if algorithm.startswith(("W4A", "INT4")):
        return _grouped("int4", "modelopt", 4, group or 128, 32)
    if algorithm.startswith("FP8"):  # scales of blocks or matrices are too few to count
        return _grouped("fp8", "modelopt", 8, 0, 32 if "PER_CHANNEL" in algorithm else 0)
    raise config.fault("quant_algo", algorithm, "a form of FP8, NVFP4, MXFP4, MXFP8 or 4-bit AWQ")


_READERS: dict[str, Callable[[Config, int], QuantizedLayers | None]] = {
    "bitsandbytes": _bitsandbytes,
    "gptq": _gptq,
    "awq": _awq,
    "fp8": _fp8,
    "mxfp8": _mxfp8,
    "fbgemm_fp8": _fbgemm_fp8,
    "mxfp4": _mxfp4,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "modelopt_fp4": _modelopt,
}
