"""Finds the layers of a shape that LoRA targets name. As in peft, a target is a dotted suffix of a module's name."""

from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import TypeVar

import msgspec

from shardwise.spec.record import Record
from shardwise.spec.shape import Attention, Block, Experts, Linear, Modules, Shape
from shardwise.spec.workload import Lora

R = TypeVar("R", bound=Record)
_Visit = Callable[[Linear, tuple[str, ...]], Linear]  # takes a layer, and the full names that it answers to

# What families call their experts' matrices. peft knows each family's own, and passes over the others.
EXPERT_NAMES = ("gate_up_proj", "gate_proj", "up_proj", "down_proj", "w1", "w2", "w3")


def matches(name: str, targets: Iterable[str]) -> bool:
    return any(f".{name}".endswith(f".{target}") for target in targets)


def names_a_block(targets: Iterable[str]) -> bool:
    """Say whether a target picks a block by its number, so that blocks that are built alike differ."""
    return any(part.isdecimal() for target in targets for part in target.split("."))


def tables(shape: Shape) -> list[str]:
    """Return the embeddings and the head, which are adapted only when a target names them."""
    positions = [shape.modules.positions] if shape.modules.positions else []
    return [shape.modules.before[0], *positions, shape.modules.after[-1]]


def projection(shape: Shape, name: str, lora: Lora | None) -> Linear:
    """Describe `project_in` or `project_out`, which join a narrow embedding to the blocks."""
    sides = (shape.embedding_dim, shape.hidden) if name == "project_in" else (shape.hidden, shape.embedding_dim)
    full = f"{shape.modules.blocks.rpartition('.')[0]}.{name}"
    named = lora is None or not lora.targets or matches(full, lora.targets)
    return Linear(name=name, inputs=sides[0], outputs=sides[1], adaptable=named)


@lru_cache(maxsize=64)
def narrowed(shape: Shape, targets: tuple[str, ...]) -> Shape:
    """Return the shape in which only the blocks' layers that `targets` name are adaptable. None means all."""
    if not targets:
        return shape

    def visit(linear: Linear, names: tuple[str, ...]) -> Linear:
        return linear.replace(adaptable=linear.adaptable and any(matches(name, targets) for name in names))

    return visited(shape, visit)


@lru_cache(maxsize=16)
def adaptable_layers(shape: Shape) -> tuple[tuple[str, ...], ...]:
    """Return the full names of each layer that can be targeted. Experts' fused gate and up matrix has two."""
    found: list[tuple[str, ...]] = [(name,) for name in tables(shape)]
    if shape.embedding_dim:
        found += [(name,) for name in (*shape.modules.before, *shape.modules.after) if ".project_" in name]

    def visit(linear: Linear, names: tuple[str, ...]) -> Linear:
        if linear.adaptable and not shape.modules.is_untrained(names[0]):
            found.append(names)
        return linear

    visited(shape, visit)
    return tuple(found)


def unmatched_targets(shape: Shape, targets: tuple[str, ...]) -> list[str]:
    names = [name for layer in adaptable_layers(shape) for name in layer]
    return [target for target in targets if not any(matches(name, [target]) for name in names)]


def idle_targets(shape: Shape, targets: tuple[str, ...]) -> list[str]:
    """Return the targets that mean the experts by another family's names, and so train nothing, beside some that do."""
    if not shape.has_experts:
        return []
    unmatched = unmatched_targets(shape, targets)
    return [target for target in unmatched if target in EXPERT_NAMES] if len(unmatched) < len(targets) else []


def visited(shape: Shape, visit: _Visit) -> Shape:
    """Return the shape with every linear layer of its blocks, towers and per-layer inputs passed through `visit`."""
    names = shape.modules
    blocks = (_visited_block(block, f"{names.blocks}.{i}", names, visit) for i, block in enumerate(shape.blocks))
    return shape.replace(
        blocks=tuple(blocks),
        per_layer=shape.per_layer and _visited(shape.per_layer, "", names, visit),
        other_linears=tuple(visit(linear, (linear.name,)) for linear in shape.other_linears),
    )


def _visited_block(block: Block, path: str, modules: Modules, visit: _Visit) -> Block:
    def at(record: R, name: str) -> R:
        return _visited(record, _dotted(path, name), modules, visit)

    mixer, mlp = block.mixer, block.mlp
    if isinstance(mixer, Attention) and mixer.indexer:
        mixer = mixer.replace(indexer=at(mixer.indexer, f"{modules.mixer}.indexer"))
    mixer = at(mixer, modules.mixer if isinstance(mixer, Attention) else modules.recurrent)
    if isinstance(mlp, Experts):
        moe = modules.mlp if modules.moe is None else modules.moe
        shared = mlp.shared and at(mlp.shared, modules.shared)
        mlp = at(mlp.replace(mlp=at(mlp.mlp, _dotted(moe, "experts")), shared=shared), moe)
    elif mlp:
        mlp = at(mlp, modules.mlp)
    return at(block.replace(mixer=mixer, mlp=mlp, per_layer=block.per_layer and at(block.per_layer, "")), "")


def _dotted(*parts: str) -> str:
    return ".".join(filter(None, parts))


def _visited(record: R, path: str, modules: Modules, visit: _Visit) -> R:
    """Return the record of the module at `path`, with each of its own linear layers passed through `visit`."""
    gate, up, down = modules.experts
    unfused = {"gate_up_proj": (gate, up), "down_proj": (down,)}

    def changed(value: object) -> object:
        if isinstance(value, tuple):
            return tuple(map(changed, value))
        if not isinstance(value, Linear):
            return value
        names = (value.name,) if value.module else unfused.get(value.name, (value.name,))
        return visit(value, tuple(_dotted(path, name) for name in names))

    return record.replace(**{name: changed(value) for name, value in msgspec.structs.asdict(record).items()})
