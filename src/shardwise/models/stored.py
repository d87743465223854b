"""Sizes a checkpoint as it is stored, which need not be what a stack holds in memory."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from shardwise.models.quantization import QuantizedLayers, float_bytes, read_quantized_layers
from shardwise.spec.lora_targets import visited
from shardwise.spec.model import Model
from shardwise.spec.notes import Note, assumption
from shardwise.spec.shape import Linear, Shape
from shardwise.spec.units import format_bytes

_NOTED_GAP = 0.03  # between the files and the config's layout
# Parts of a module's name in transformers, each with what checkpoints and their ignore lists call it.
_OTHER_SPELLINGS = (
    ("model.language_model.", "language_model.model."),
    ("model.language_model.", "model."),
    ("language_model.model.", "model."),
    ("model.vision_tower.", "model.vision_tower.vision_model."),
    ("model.layers.", "backbone.layers."),
    (".mlp.experts.", ".block_sparse_moe.experts."),
)


def stored_weight_bytes(model: Model, parameters: int) -> int:
    """Return the bytes of all weights in the model's checkpoint. `--precision` and `--quantize` do not change them."""
    quantization = model.shape and model.shape.quantization
    return model.file_bytes or (
        quantization.checkpoint_bytes if quantization else parameters * float_bytes(model.config)
    )


def as_stored(shape: Shape, config: Mapping[str, Any], origin: str) -> Shape:
    """Return the shape with the config's quantization, and with the layers marked that it leaves in floats."""
    if (layers := read_quantized_layers(config, origin)) is None:
        return shape
    marked, size_bytes = _quantized(shape, layers, config)
    return marked.replace(quantization=layers.main.replace(checkpoint_bytes=size_bytes))


def size_notes(shape: Shape | None, file_bytes: int | None) -> Iterator[Note]:
    """Say so if a quantized checkpoint's files do not confirm the size that its config describes."""
    described = shape and shape.quantization and shape.quantization.checkpoint_bytes
    if described and file_bytes and abs(file_bytes / described - 1) > _NOTED_GAP:
        sizes = f"Its files hold {format_bytes(file_bytes)}, and its config describes {format_bytes(described)}"
        yield assumption("stored-size", f"{sizes}: memory is predicted from the config")


def _quantized(shape: Shape, layers: QuantizedLayers, config: Mapping[str, Any]) -> tuple[Shape, int]:
    """Return the shape with the layers marked that stay in floats, and the bytes of all its weights."""
    itemsize = float_bytes(config)
    if any(patterns.by_block for patterns, _ in layers.rules):
        marked, saved = _marked(shape, layers, itemsize)
    else:  # equal blocks are stored alike
        marked, saved = _marked(shape.replace(blocks=()), layers, itemsize)
        bare, blocks = shape.replace(other_linears=(), per_layer=None), {}
        for block, count in Counter(shape.blocks).items():
            one, saved_in_one = _marked(bare.replace(blocks=(block,)), layers, itemsize)
            blocks[block], saved = one.blocks[0], saved + count * saved_in_one
        marked = marked.replace(blocks=tuple(blocks[block] for block in shape.blocks))
    head_names = [shape.modules.after[-1], *(["language_model.lm_head"] if shape.other_parameters else [])]
    if layers.head and not shape.tied and (head := layers.of(head_names)):
        saved += shape.vocab * shape.hidden * itemsize - head.matrix_bytes(shape.vocab, shape.hidden)
    return marked, shape.parameters * itemsize - saved


def _marked(shape: Shape, layers: QuantizedLayers, itemsize: int) -> tuple[Shape, int]:
    """Mark each linear layer as packed or not, and count the bytes that packing saves."""
    saved, in_towers = 0, set(shape.other_linears)

    def visit(linear: Linear, names: tuple[str, ...]) -> Linear:
        nonlocal saved
        if not layers.main.reaches(stacked=linear.copies > 1, module=linear.module):
            return linear
        stored = layers.of(_stored_names(linear, names)) if layers.towers or linear not in in_towers else None
        if stored is None:
            return linear.replace(packed=False)
        # Each of an expert's matrices is stored by itself, with scales of its own.
        matrices, outputs = linear.copies * len(names), linear.outputs // len(names)
        saved += matrices * outputs * linear.inputs * itemsize - stored.matrix_bytes(outputs, linear.inputs, matrices)
        return linear if stored == layers.main else linear.replace(scheme=stored)

    return visited(shape, visit), saved


def _stored_names(linear: Linear, names: tuple[str, ...]) -> list[str]:
    """Return the names that a layer may have in a checkpoint. The first expert stands for all."""
    known = list(names)
    if linear.copies > 1:
        experts = names[0].rpartition(".")[0]
        known = [f"{experts}.{linear.name}", *(f"{experts}.0.{name.rpartition('.')[2]}" for name in names)]
    known += [name.replace(ours, theirs) for ours, theirs in _OTHER_SPELLINGS for name in known if ours in name]
    return known + [name.removeprefix("model.") for name in known]
