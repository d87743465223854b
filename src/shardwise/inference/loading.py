"""Loads a transformers model from a folder, and places its weights as a plan says."""

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping
from fnmatch import fnmatch
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from accelerate import dispatch_model
from transformers import PreTrainedModel

from shardwise.checkpoint.matching import match_weights
from shardwise.checkpoint.tensors import StoredTensor
from shardwise.checkpoint.weights import open_weights
from shardwise.console import progress, say, warn
from shardwise.cost.memory.offload import device_places, main_place, offloads, place_of
from shardwise.hardware.host import find_host
from shardwise.inference.dispatch import home, prove, spread
from shardwise.inference.experts.stack import expert_extents
from shardwise.inference.offload import packed_linear
from shardwise.inference.offload.disk import ReadMode, forced_reading
from shardwise.inference.offload.disk_cache import cache_for, clear_leftovers, converted, with_extents
from shardwise.inference.offload.files import Extent, WeightFile
from shardwise.inference.offload.lazy_tensor import OffloadedTensor
from shardwise.inference.offload.streamer import LoadTarget, Streamer, complete, slots
from shardwise.inference.offload.weight import SourcedWeight
from shardwise.inference.prequantized import config_as_planned, require_all_read
from shardwise.meter import rss
from shardwise.meter.tensors import held_bytes
from shardwise.modeling import compat
from shardwise.modeling.blocks import find_blocks, has_own_code
from shardwise.modeling.kernels import choose_kernels
from shardwise.modeling.quantize import bitsandbytes_config
from shardwise.modeling.skeleton import distinct_tensors, skeleton_for
from shardwise.models.quantization import quantization_config
from shardwise.spec.errors import InputError
from shardwise.spec.files import read_json
from shardwise.spec.layout import Place, experts_key
from shardwise.spec.limits import MAX_CONFIG_BYTES
from shardwise.spec.plan import GenerationPlan, PreparedRun
from shardwise.spec.prediction import DeviceMemory

# Generous bounds on what malloc keeps if left alone. Where there is that much room, it does no harm and saves time.
SLACK_FACTOR = 4  # times the caches and activations
SLACK_SHARE = 0.5  # of the weights, for the holes left while casting them
PROBE_TOKENS = 2  # the second step is the first that reads a cache
CACHED_KERNELS = 24  # more than the shapes that a decoded token multiplies by
_CPU = torch.device("cpu")


class LoadedModel(NamedTuple):
    model: PreTrainedModel
    streamer: Streamer | None  # None where transformers read the weights itself
    target: LoadTarget

    def ram_bytes(self) -> int:
        """Return the bytes that weights and staging take in RAM."""
        if self.streamer is None:
            return held_bytes(self.model, device=_CPU)
        return self.streamer.ram_bytes


def load_model(prepared: PreparedRun, path: Path, options: Mapping[str, Any], *, quiet: bool = False) -> LoadedModel:
    """Load the model as planned, checking every header against it before any weight is read.

    `options` go to `from_pretrained`.
    """
    plan = prepared.plan
    assert isinstance(plan, GenerationPlan)
    files = open_weights(path)
    for warning in files.warnings:
        warn(warning)
    folder = files.lineage[-1] if files.lineage else files.assets or (path if path.is_dir() else path.parent)
    dtype, target = getattr(torch, plan.workload.weight_dtype), _target(prepared, plan)
    if _is_tight(prepared, plan):
        rss.return_freed_memory()
    if target.experts and target.main == "cpu":
        _limit_cached_kernels()
    skeleton = skeleton_for(prepared.model, plan.workload, folder, attention=options.get("attn_implementation"))
    _check_map(skeleton, plan.device_map)
    if prepared.model.shape is None and not quiet:
        block = type(skeleton.get_submodule(find_blocks(skeleton)[0])).__name__
        say(f"Each {block} stays whole; --set block_class=NAME chooses another class.")
    options = {"attn_implementation": compat.attention_implementation(skeleton.config), **options, "dtype": dtype}
    clear_leftovers()
    cache = cache_for(files, prepared.model.config, _quantizing(plan, target))
    with torch.inference_mode(False):
        if quantization_config(prepared.model.config):
            loaded = LoadedModel(_prequantized(skeleton, folder, prepared, options, cache), None, target)
        else:
            stored = match_weights(files, skeleton)
            loaded = _Loader(prepared, skeleton, options, quiet).load(stored, target, cache)
    choose_kernels(loaded.model, plan.workload, plan.cluster.target)
    _set_generation_config(loaded.model, files.asset("generation_config.json"), plan, options)
    if len(target.devices) > 1 and has_own_code(loaded.model):
        tokens = torch.zeros((1, PROBE_TOKENS), dtype=torch.long, device=home(loaded.model))
        lengths = {"min_new_tokens": PROBE_TOKENS, "max_new_tokens": PROBE_TOKENS}
        prove(loaded.model, target, lambda: loaded.model.generate(tokens, do_sample=False, **lengths))
    return loaded


class _Loader(NamedTuple):
    prepared: PreparedRun
    skeleton: Any
    options: dict[str, Any]
    quiet: bool

    def load(self, stored: dict[str, StoredTensor], target: LoadTarget, cache: Path) -> LoadedModel:
        method = self.prepared.plan.workload.quantize
        target = self._with_untied_tables_on_disk(target)
        streams = bool(target.experts) or any(place not in target.devices for place in target.device_map.values())
        if (method or "quantization_config" in self.options) and not streams:
            return LoadedModel(self._quantized_by_transformers(stored, target), None, target)
        if "quantization_config" in self.options:
            raise InputError(
                "a `quantization_config` cannot be applied to weights that are streamed",
                'use Settings(quantize="nf4") or "int8", or devices that hold the whole model',
            )
        model = self._built(dict(self._placeholders()))
        if method:
            stored = packed_linear.pack_blocks(model, stored, method, target.devices[target.main])
        weights = complete(model, with_extents(stored, {slot.name: slot.like.dtype for slot in slots(model)}), target)
        packed = {id(weight) for weight in weights.values() if method and weight.dtype == torch.uint8}
        stacks = {name: block.place for block in target.parted(model) for name in block.names}
        open_file = functools.cache(WeightFile)

        def needs_file(name: str) -> bool:
            if name in stacks:
                return stacks[name] == "disk" and not expert_extents(weights[name], open_file)
            return place_of(name, target.device_map) == "disk" or id(weights[name]) in packed

        weights = converted(weights, needs_file, cache)
        streamer = Streamer(model, weights, target)
        with progress("Loading weights", unit="bytes", enabled=not self.quiet) as bar:
            streamer.attach(forced_reading() or self._reading(weights, {**target.device_map, **stacks}), bar.advance)
        if streams and target.main != "cpu":
            spread(model, target)
        elif len(target.devices) > 1:
            dispatch_model(model, dict(target.device_map), skip_keys=compat.unmoved_arguments(model))
        # `pipeline` takes the first entry for the device of its inputs.
        model.hf_device_map = {"": target.main, **target.device_map} if streams else dict(target.device_map)
        model.hf_device_map |= {name.rpartition(".")[0]: place for name, place in stacks.items()}
        return LoadedModel(model, streamer, target)

    def _placeholders(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield tensors that take no memory, for transformers to build the model around.

        So its options, dtypes and computed buffers are those of `from_pretrained`, and nothing is ever held twice.
        """
        kept = compat.dtype_plan(self.skeleton, self.options["dtype"])
        for index, (name, like) in enumerate(distinct_tensors(self.skeleton).items()):
            dtype = next((kept[pattern] for pattern in kept if fnmatch(name, f"*{pattern}*")), like.dtype)
            # Unequal values, or transformers would tie what the files keep apart.
            yield name, torch.full((), index % torch.iinfo(torch.int8).max).to(dtype).expand(like.shape)

    def _built(self, state: dict[str, torch.Tensor], **more: Any) -> Any:
        with _explained():
            model = type(self.skeleton).from_pretrained(
                None, config=self.skeleton.config, state_dict=state, **{**more, **self.options}
            )
        model.name_or_path = model.config.name_or_path = self.skeleton.config.name_or_path
        return model

    def _quantized_by_transformers(self, stored: dict[str, StoredTensor], target: LoadTarget) -> Any:
        method = self.prepared.plan.workload.quantize
        state: dict[str, torch.Tensor] = {
            name: OffloadedTensor(SourcedWeight(stored[name], stored[name].shape, stored[name].dtype), _CPU)
            for name in distinct_tensors(self.skeleton)
        }
        settings = method and bitsandbytes_config(method, self.options["dtype"])
        return self._built(state, device_map=dict(target.device_map), quantization_config=settings)

    def _with_untied_tables_on_disk(self, target: LoadTarget) -> LoadTarget:
        """Move the embedding to disk if it turns out to be untied, and there is no room for it.

        A config may claim a tie that its files lack, as flan-t5's does. The plan then counted one matrix of two.
        """
        try:
            table, head = self.skeleton.get_input_embeddings().weight, self.skeleton.get_output_embeddings().weight
        except (AttributeError, NotImplementedError):
            return target
        if table is head or not getattr(self.skeleton.config, "tie_word_embeddings", False):
            return target
        names = [name for name, each in self.skeleton.named_parameters(remove_duplicate=False) if each is table]
        if _memories(self.prepared)[place_of(names[0], target.device_map)].spare_bytes >= table.nbytes:
            return target
        on_disk: dict[str, Place] = {name.rpartition(".")[0]: "disk" for name in names}
        return target._replace(device_map={**target.device_map, **on_disk})

    def _reading(self, weights: Mapping[str, SourcedWeight], places: Mapping[str, Place]) -> ReadMode:
        """Choose mmap if the RAM that this model leaves free can cache all that it streams, and else direct reads."""
        sources = {weight.source for name, weight in weights.items() if place_of(name, places) == "disk"}
        stored_bytes = sum(each.stop - each.offset if isinstance(each, Extent) else each.nbytes for each in sources)
        ram = _memories(self.prepared).get("cpu")
        free_bytes = find_host().free_bytes - (ram.peak_bytes + ram.reserve_bytes if ram else 0)
        return "mmap" if stored_bytes <= free_bytes else "direct"


def _memories(prepared: PreparedRun) -> dict[Place, DeviceMemory]:
    assert isinstance(prepared.plan, GenerationPlan)
    return dict(
        zip(device_places(prepared.plan.weight_map, prepared.plan.cluster), prepared.prediction.devices, strict=True)
    )


def _target(prepared: PreparedRun, plan: GenerationPlan) -> LoadTarget:
    places = _memories(prepared)
    main = main_place(plan.weight_map, plan.cluster)
    gpus: dict[Place, torch.device] = {place: torch.device("cuda", place) for place in places if isinstance(place, int)}
    if gpus and not torch.cuda.is_available():
        raise InputError(
            "the plan uses a GPU, and this build of torch has no CUDA", "install one that has, or use --on cpu"
        )
    rooms = {place: memory.staging_bytes + max(memory.safe_spare_bytes, 0) for place, memory in places.items()}
    whole = plan.weight_map
    experts = {block: whole.pop(experts_key(block)) for block in plan.dense_map if experts_key(block) in whole}
    cached = {place: memory.cached_experts for place, memory in places.items()}
    return LoadTarget(whole, gpus or {"cpu": _CPU}, main, rooms, experts, cached)


def _quantizing(plan: GenerationPlan, target: LoadTarget) -> tuple[str, ...]:
    """Return all that `--quantize` makes the converted weights depend on."""
    if not plan.workload.quantize:
        return ()
    return plan.workload.quantize, plan.workload.weight_dtype, target.devices[target.main].type, version("bitsandbytes")


def _is_tight(prepared: PreparedRun, plan: GenerationPlan) -> bool:
    if (ram := _memories(prepared).get("cpu")) is None:
        return False
    weights = ram.parts["weights"]
    slack_bytes = SLACK_FACTOR * (ram.peak_bytes - weights) + SLACK_SHARE * weights
    return offloads(plan.device_map, plan.cluster) or ram.spare_bytes < slack_bytes


def _limit_cached_kernels() -> None:
    """Keep oneDNN from holding a kernel for every number of rows that an expert has seen, outside any budget.

    It and torch each have such a cache, of 1,024 by default, and read its size at the first 16-bit product.
    """
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, str(CACHED_KERNELS))


def _check_map(skeleton: Any, device_map: Mapping[str, Place]) -> None:
    for name in skeleton.state_dict():
        place_of(name, device_map)


def _prequantized(skeleton: Any, folder: Path, prepared: PreparedRun, options: Mapping[str, Any], cache: Path) -> Any:
    """Load stored quantized weights by `from_pretrained`: only transformers can fill each method's own layers."""
    plan = prepared.plan
    assert isinstance(plan, GenerationPlan)
    if offloads(plan.device_map, plan.cluster):
        warn("weights that are stored quantized are offloaded by accelerate, which may exceed the budget")
    placed = {
        "device_map": plan.device_map,
        "offload_folder": cache / f"offload-{plan.workload.weight_dtype}",
        "offload_buffers": True,
    }
    with _explained():
        model, report = type(skeleton).from_pretrained(
            folder,
            config=config_as_planned(skeleton.config, prepared),
            output_loading_info=True,
            **{**placed, **options},
        )
    require_all_read(model, report, folder)
    return model


def _set_generation_config(model: Any, file: Path | None, plan: GenerationPlan, options: Mapping[str, Any]) -> None:
    if not model.can_generate():
        return
    if "generation_config" not in options and file:
        values = read_json(file, "generation config", limit_bytes=MAX_CONFIG_BYTES)
        with _explained():
            model.generation_config = transformers.GenerationConfig.from_dict(values)
    if plan.prefill_chunk:
        model.generation_config.prefill_chunk_size = plan.prefill_chunk


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    """Raise transformers' refusals as `InputError`, and hide its progress bar."""
    shown = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()
    try:
        yield
    except InputError:
        raise
    except (ImportError, TypeError, ValueError) as error:
        raise InputError(f"transformers cannot load this model: {' '.join(str(error).split())}") from error
    finally:
        if shown:
            transformers.logging.enable_progress_bar()
