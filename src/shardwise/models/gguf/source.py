"""Gives a model at any quant, by one of two routes: from a GGUF file's header, or from a config."""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Literal

from shardwise.models.gguf.files import FoundModel, find_model, quant_in, spellings
from shardwise.models.gguf.from_shape import architecture_of, tensors_of
from shardwise.models.gguf.metadata import architecture_in, architecture_notes
from shardwise.models.gguf.quants import quantized
from shardwise.spec.errors import InputError
from shardwise.spec.gguf import QUANTS, GgufArchitecture, GgufLayer, GgufModel, GgufTensor, LayerState
from shardwise.spec.model import Model
from shardwise.spec.notes import Note, assumption, warning
from shardwise.spec.prediction import ModelId
from shardwise.spec.units import format_bytes

COMMON_QUANTS = ("f16", "q8_0", "q6_k", "q5_k_m", "q4_k_m", "iq4_xs", "q3_k_m", "q2_k", "iq2_m")
_INPUTS = ("token_embd.", "per_layer_token_embd.", "position_embd.", "token_types.")


class GgufSource:
    """A source is a model's tensors without their types. It gives them types by `llama-quantize`'s rules."""

    own_quant: str | None = None  # that of the file which the user named

    def __init__(self, model: ModelId, architecture: GgufArchitecture, tensors: Sequence[GgufTensor]) -> None:
        self.id = model
        self.architecture = architecture
        self.tensors = tensors
        self.notes: tuple[Note, ...] = ()
        self.quants: tuple[str, ...] = COMMON_QUANTS  # those on offer, the largest first
        self.files: dict[str, str] = {}  # that exist, by quant
        self.layer_weights = sum(tensor.weights for tensor in tensors if tensor.layer is not None)
        self._models: dict[str, GgufModel] = {}

    def at(self, quant: str) -> GgufModel:
        if quant not in self._models:
            self._models[quant] = summed(self._typed(quant), self.architecture, quant)
        return self._models[quant]

    def named(self, quant: str) -> str:
        """Return what `--quantize` stands for, which is a file of that quant if there is one."""
        return next((each for each in spellings(quant) if each in self.files), quant)

    def route(self, quant: str) -> Literal["header", "config"]:
        return "config"

    def words(self, quant: str) -> tuple[str, ...]:
        """Return the words that name the weights to llama.cpp. Here there is no file yet, so they suggest a name."""
        last = re.split(r"[/\\]", self.id.name.removesuffix("config.json").rstrip("/\\"))[-1].removesuffix(".gguf")
        return "-m", f"{last.lstrip('-.') or 'model'}-{quant.upper()}.gguf"

    def route_note(self, quant: str) -> Note:
        differs = "may differ by a few percent: name it for exact sizes"
        if self.architecture.name in ("gpt_oss", "gpt-oss") and quant != "mxfp4_moe":
            differs = "keeps the experts in MXFP4, whatever its name: name it, or use --quantize mxfp4_moe"
        text = f"Sizes are worked out, with the types that llama-quantize gives {quant.upper()}"
        return assumption("gguf-from-config", f"{text}. A publisher's file {differs}")

    def _typed(self, quant: str) -> Sequence[GgufTensor]:
        return quantized(self.tensors, self.architecture, quant)


class FileSource(GgufSource):
    """This source is a file's header. The other files beside it are taken to be that one, scaled to their sizes."""

    def __init__(self, name: str, found: FoundModel) -> None:
        shelf, first, is_named = found
        metadata, tensors, missing_bytes = shelf.header(first)
        architecture = architecture_in(metadata, tensors, shelf.origin(first))
        sizes = [architecture.name, len(architecture.states), sum(tensor.weights for tensor in tensors)]
        fingerprint = hashlib.sha256(json.dumps(sizes).encode()).hexdigest()[:16]
        model = ModelId(
            name=name, model_type=architecture.name, blocks=len(architecture.states), fingerprint=fingerprint
        )
        super().__init__(model, architecture, tensors)
        stated = (quant for quant, each in QUANTS.items() if each.file_type == metadata.get("general.file_type"))
        spelt, self.files = quant_in(first), shelf.models() if len(shelf.firsts()) > 1 else {}
        self.read = next((quant for quant, file in self.files.items() if file == first), None) or (
            spelt
            if spelt and QUANTS.keys().isdisjoint(spellings(spelt))
            else next(stated, spelt or _commonest(tensors))
        )
        self.shelf, self.files = shelf, self.files | {self.read: first}
        self.own_quant = self.read if is_named else None
        if len(self.files) > 1:
            self.quants = tuple(sorted(self.files, key=lambda quant: -shelf.model_bytes(self.files[quant])))
        self.notes = tuple(architecture_notes(metadata, architecture))
        if missing_bytes:
            text = f"{shelf.origin(first)} lacks {format_bytes(missing_bytes)} of its weights, so it will not load yet"
            self.notes += (warning("incomplete-file", text),)

    def route(self, quant: str) -> Literal["header", "config"]:
        return "header" if quant == self.read else "config"

    def words(self, quant: str) -> tuple[str, ...]:
        return self.shelf.words(self.files[quant]) if quant in self.files else super().words(quant)

    def route_note(self, quant: str) -> Note:
        if quant not in self.files:
            return super().route_note(quant)
        scaled = "" if quant == self.read else f", and scaled to the size of {self.files[quant]}"
        return assumption("gguf-from-header", f"Sizes are read from the header of {self.files[self.read]}{scaled}")

    def _typed(self, quant: str) -> Sequence[GgufTensor]:
        if quant not in self.files:
            return super()._typed(quant)
        ratio = self.shelf.model_bytes(self.files[quant]) / self.shelf.model_bytes(self.files[self.read])
        return [tensor._replace(size_bytes=round(tensor.size_bytes * ratio)) for tensor in self.tensors]


def file_source(name: str, revision: str | None, quant: str | None) -> FileSource:
    return FileSource(name, find_model(name, revision, quant))


def config_source(model: Model) -> GgufSource:
    if (shape := model.shape) is None:
        raise InputError(
            f"the tensors of a {model.id.model_type} model cannot be worked out from its config",
            "name its GGUF file, or OWNER/NAME:Q4_K_M on the Hub",
        )
    text = {**model.config, **(model.config.get("text_config") or {})}
    rope = text.get("rope_scaling") or text.get("rope_parameters")
    scaled_rope = isinstance(rope, dict) and rope.get("rope_type") == "llama3" and bool(shape.attentions)
    source = GgufSource(model.id, architecture_of(shape), tensors_of(shape, scaled_rope=scaled_rope))
    source.notes = tuple(note for note in model.notes if note.code == "config-defaults")
    if shape.other_parameters:
        source.notes += (assumption("text-only", "The text model alone: its tower is a separate mmproj file"),)
    if shape.model_type == "gpt_oss":  # it was trained in MXFP4, and every published file keeps its experts so
        source.quants = ("mxfp4_moe",)
    return source


def summed(tensors: Sequence[GgufTensor], architecture: GgufArchitecture, quant: str) -> GgufModel:
    by_layer: dict[int | None, list[GgufTensor]] = defaultdict(list)
    for tensor in tensors:
        by_layer[tensor.layer].append(tensor)
    outer = {tensor.name: tensor for tensor in by_layer[None]}
    inputs = [tensor for tensor in by_layer[None] if tensor.name.startswith(_INPUTS)]
    tied = [] if "output.weight" in outer else [outer["token_embd.weight"]]
    loaded = len(architecture.states) - architecture.idle_layers
    layers = (
        _layer(by_layer[index] * (index < loaded), state, architecture)
        for index, state in enumerate(architecture.states)
    )
    return GgufModel(
        architecture=architecture,
        quant=quant,
        layers=tuple(layers),
        head=_layer(
            [*(tensor for tensor in by_layer[None] if tensor not in inputs), *tied], LayerState(), architecture
        ),
        input_bytes=sum(tensor.size_bytes for tensor in inputs),
        tied_bytes=sum(tensor.size_bytes for tensor in tied),
        weight_bytes=sum(tensor.size_bytes for tensor in tensors),
        parameters=sum(tensor.weights for tensor in tensors if not tensor.name.startswith("rope_")),
    )


def _layer(tensors: list[GgufTensor], state: LayerState, architecture: GgufArchitecture) -> GgufLayer:
    size, weights, largest, width = [0, 0], [0, 0], [0, 0], 0
    for name, _, row, count, _, size_bytes in tensors:
        is_expert = "_exps." in name or "_chexps." in name
        size[is_expert] += size_bytes
        weights[is_expert] += count
        largest[is_expert] = max(largest[is_expert], size_bytes)
        if name.startswith("ffn_down") and name.endswith(".weight"):
            width += row * (architecture.active_experts if is_expert else 1)
    return GgufLayer(state, size[0], size[1], weights[0], weights[1], largest[0], largest[1], width)


def _commonest(tensors: Sequence[GgufTensor]) -> str:
    sizes: dict[str, int] = defaultdict(int)
    for tensor in tensors:
        sizes[tensor.type] += tensor.size_bytes
    return max(sizes, key=sizes.__getitem__)
