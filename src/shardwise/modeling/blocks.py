"""Finds the repeated block of any model, and cuts the model into the pieces that a placement moves."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain

import torch
from torch import nn

from shardwise.cost.segments import ExpertSizes, Piece
from shardwise.modeling.compat import is_routed_experts
from shardwise.spec.errors import InputError, unknown

EXPERT_MATRICES = ("gate_up_proj", "up_proj", "down_proj")
_ACTIVE_KEYS = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")  # what configs call a token's experts


def find_blocks(model: nn.Module, block_class: str | None = None) -> list[str]:
    """Return the blocks' names in order: the heaviest run of sibling modules, and for an encoder-decoder both stacks.

    `block_class`, or a config value of that name, chooses them by class instead.
    """
    block_class = block_class or getattr(getattr(model, "config", None), "block_class", None)
    modules = dict(model.named_modules())
    if block_class:
        named = [name for name, module in modules.items() if name and type(module).__name__ == block_class]
        if not named:
            classes = {type(module).__name__ for module in modules.values() if _size([module])}
            raise unknown("block class", block_class, sorted(classes))
        return [name for name in named if not _inside(name.rpartition(".")[0], named)]
    runs = sorted(_runs(model), key=lambda run: -_size(modules[name] for name in run))  # stable: outermost first
    if not runs:
        raise InputError(
            f"{type(model).__name__} has no repeated block to split it by",
            "name the class that must stay whole, as in --set block_class=MyLayer",
        )
    decoder = _asked(model, "get_decoder")
    in_decoder = {name for name, module in modules.items() if module is decoder}
    chosen = next((run for run in runs if _inside(run[0], in_decoder)), runs[0])  # not a vision tower
    if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        apart = (run for run in runs if not _inside(run[0], chosen) and not _inside(chosen[0], run))
        chosen = chosen + next(apart, [])
    return list(filter(set(chosen).__contains__, modules))


def find_all_blocks(model: nn.Module) -> list[str]:
    """Return the names of the blocks and of other towers' layers, less any that shares a weight. There may be none."""
    runs = list(_runs(model))
    chosen = find_blocks(model) if runs else []
    for run in runs:  # the outermost come first
        is_list = isinstance(model.get_submodule(run[0].rpartition(".")[0]), nn.ModuleList)
        if (
            is_list
            and not any(_inside(name, chosen) for name in run)
            and not any(_inside(name, run) for name in chosen)
        ):
            chosen += run
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    modules = ((name, module) for name, module in model.named_modules() if name in chosen)
    return [name for name, module in modules if all(uses[id(parameter)] == 1 for parameter in module.parameters())]


def weight_pieces(model: nn.Module, block_class: str | None = None) -> tuple[Piece, ...]:
    """Cut a model into embedding, blocks and head, sized by weights alone. They hold every parameter and buffer."""
    blocks = find_blocks(model, block_class)
    before, after = _ends(model, blocks)
    first, last = (_distinct(part for _, part in end) for end in (before, after))
    pieces = [
        Piece(role="embedding", modules=tuple(name for name, _ in before), weight_bytes=sum(first.values())),
        *(_block_piece(model, name) for name in blocks),
        Piece(
            role="head",
            modules=tuple(name for name, _ in after),
            weight_bytes=sum(last.values()),
            tied_bytes=sum(size for key, size in last.items() if key in first),
        ),
    ]
    return tuple(piece for piece in pieces if piece.modules)


def _block_piece(model: nn.Module, name: str) -> Piece:
    block = model.get_submodule(name)
    piece = Piece(role="block", modules=(name,), weight_bytes=_size([block]))
    if not (matrices := list(expert_matrices(block).values())):
        return piece
    config = model.config.get_text_config()  # type: ignore[operator, union-attr]
    count, active = len(matrices[0]), next(filter(None, (getattr(config, key, None) for key in _ACTIVE_KEYS)), None)
    if not isinstance(active, int) or active >= count:
        return piece
    return piece.replace(experts=ExpertSizes(count=count, active=active, expert_bytes=_size(matrices) // count))


def expert_matrices(block: nn.Module) -> dict[str, torch.Tensor]:
    """Return by name the two stacks of matrices of a block's routed experts, if it has one such set in a stock form."""
    stacks = {
        f"{prefix}.{name}": stack
        for prefix, module in block.named_modules()
        if is_routed_experts(module) or type(module).__name__ == "Llama4TextExperts"
        for name, stack in module.named_parameters(recurse=False)
        if name in EXPERT_MATRICES and stack.ndim == 3 and stack.is_floating_point()
    }
    return stacks if len(stacks) == 2 else {}


def has_own_code(model: nn.Module) -> bool:
    return not type(model).__module__.startswith("transformers.models.")


def find_head(model: nn.Module, blocks: list[str]) -> str | None:
    """Return the name of the module that makes the logits, if there is one."""
    after = _ends(model, blocks)[1]
    return after[-1][0] if after and isinstance(after[-1][1], nn.Module) else None


Named = tuple[str, nn.Module | torch.Tensor]


def _ends(model: nn.Module, blocks: list[str]) -> tuple[list[Named], list[Named]]:
    """Sort all outside the blocks into what goes with the token embedding (first), and with the head (last)."""
    embedding, head = _asked(model, "get_input_embeddings"), _asked(model, "get_output_embeddings")
    before: list[Named] = []
    after: list[Named] = []
    seen = 0
    for name, part in _parts(model, "", set(blocks)):
        if name in blocks:
            seen += 1
        elif _size([part]):
            learns = isinstance(part, nn.Parameter) or (
                isinstance(part, nn.Module) and any(True for _ in part.parameters())
            )
            late = seen == len(blocks) and learns and not isinstance(part, nn.Embedding) and not _holds(part, embedding)
            (after if late or _holds(part, head) else before).append((name, part))
    before.sort(key=lambda named: not _holds(named[1], embedding))
    after.sort(key=lambda named: _holds(named[1], head))
    return before, after


def _parts(module: nn.Module, prefix: str, blocks: set[str]) -> Iterator[Named]:
    """Yield the blocks, and the largest modules and loose tensors around them."""
    yield from ((prefix + name, tensor) for name, tensor in module.named_parameters(recurse=False))
    yield from ((prefix + name, tensor) for name, tensor in module.named_buffers(recurse=False))
    for name, child in module._modules.items():  # `named_children` would drop a module's second name
        if child is not None and any(block.startswith(f"{prefix}{name}.") for block in blocks):
            yield from _parts(child, f"{prefix}{name}.", blocks)
        elif child is not None:
            yield prefix + name, child


def _runs(model: nn.Module) -> Iterator[list[str]]:
    """Yield the sets of siblings that could be the blocks: the items of a list, or children that are built alike."""
    for prefix, parent in model.named_modules():
        alike: dict[object, list[str]] = {}
        listed = isinstance(parent, nn.ModuleList)
        for name, child in parent.named_children():
            shapes = tuple(tensor.shape for tensor in child.parameters())
            if shapes and not isinstance(child, nn.Embedding):
                build = None if listed else (type(child), shapes)
                alike.setdefault(build, []).append(f"{prefix}.{name}".lstrip("."))
        yield from (run for run in alike.values() if listed or len(run) > 1)


def _inside(name: str, ancestors: Iterable[str]) -> bool:
    return any(not ancestor or f"{name}.".startswith(f"{ancestor}.") for ancestor in ancestors)


def _holds(part: nn.Module | torch.Tensor, module: nn.Module | None) -> bool:
    return isinstance(part, nn.Module) and any(inner is module for inner in part.modules())


def _asked(model: nn.Module, method: str) -> nn.Module | None:
    """Return the module that a transformers accessor gives, or None if the model has none."""
    try:
        found = getattr(model, method)()
    except (AttributeError, NotImplementedError):
        return None
    return found if isinstance(found, nn.Module) else None


def _distinct(parts: Iterable[nn.Module | torch.Tensor]) -> dict[int, int]:
    """Return the bytes of each tensor by its `id`, so that a tied one counts once."""
    tensors = chain.from_iterable(
        chain(part.parameters(), part.buffers()) if isinstance(part, nn.Module) else [part] for part in parts
    )
    return {id(tensor): tensor.numel() * tensor.element_size() for tensor in tensors}


def _size(parts: Iterable[nn.Module | torch.Tensor]) -> int:
    return sum(_distinct(parts).values())
