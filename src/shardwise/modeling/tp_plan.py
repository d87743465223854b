"""Reads transformers' `base_model_tp_plan`, and finds the modules and parameters of a block that its rules mean."""

import copy
from collections import Counter
from dataclasses import replace
from typing import Any, NamedTuple

import transformers
from torch import nn

from shardwise.modeling.tp_rules import COLUMNS, FAMILY_RULES, HALVES, ROWS, USUAL_RULES, WHOLE, FamilyRules, Rule
from shardwise.spec.errors import InputError
from shardwise.spec.shape import Block

# Each of transformers' styles, as a rule of ours. None marks one that gathers whole activations on every rank.
_STYLES: dict[str, Rule | None] = {
    "colwise": COLUMNS,
    "rowwise": ROWS,
    "packed_colwise": HALVES,
    "packed_rowwise": replace(HALVES, kind="rows"),
    # These three sum a gradient or an output, as the region around them does here.
    "replicated_with_grad_allreduce": WHOLE,
    "mla_kv_a_proj": WHOLE,
    "moe_tp_experts": WHOLE,
    "colwise_gather_output": None,
    "rowwise_split_input": None,
}
_HINT = "use --tp 1, with --pp or --shard full to divide the model"


class Site(NamedTuple):
    """A site is a module or a bare parameter that a rule cuts."""

    rule: Rule
    path: str  # within the block
    parent: Any  # with peft's wrappers, if it has any
    target: Any  # likewise

    @property
    def name(self) -> str:
        return self.path.rpartition(".")[2]


def tp_plan(model: Any) -> FamilyRules:
    """Return the rules of the model's blocks: transformers' own, with ours where those are missing or gather."""
    config = model.config.get_text_config()
    own = FAMILY_RULES.get(config.model_type, FamilyRules())
    rules = dict(USUAL_RULES)
    for pattern, style in (config.base_model_tp_plan or {}).items():
        _, in_block, path = pattern.partition(".*.")
        if not in_block and style == "embedding_rowwise" and _is_token_embedding(model, pattern):
            continue  # the vocabulary is divided in every model
        if not in_block or "*" in path or style not in _STYLES:
            raise _refusal(config, f"has the style {style} for {pattern}, which shardwise does not know")
        rule = own.rules.get(path) or _STYLES[style]
        if rule is None:
            raise _refusal(config, f"gathers at {pattern} ({style}), and shardwise has no rule in its place")
        rules[path] = rule
    return replace(own, rules=rules | dict(own.rules))


def _is_token_embedding(model: Any, path: str) -> bool:
    """Say whether the path means the token embedding. 5.17 names `embed_tokens` even where a model has none."""
    modules = model.named_modules()
    return all(module is model.get_input_embeddings() for name, module in modules if f".{name}".endswith(f".{path}"))


def _refusal(config: Any, fault: str) -> InputError:
    version = transformers.__version__
    return InputError(f"the tensor-parallel plan for {config.model_type} in transformers {version} {fault}", _HINT)


def sites(module: nn.Module, block: Block, plan: FamilyRules) -> list[Site]:
    """List what the plan cuts in one block. It must be what the block's description, and so the estimate, divides."""
    found = [
        Site(rule, path, parent, target)
        for path, rule in plan.rules.items()
        if rule.kind != "whole"
        and (parent := _at(module, path.rpartition(".")[0])) is not None
        and (target := _at(module, path)) is not None
    ]
    matrices = [site for site in found if site.rule.kind in ("columns", "rows") and not site.name.endswith("_bias")]
    # Which side of a bare parameter is which depends on how the family lays it out.
    cut: Counter[tuple[str, str | None]]
    described: Counter[tuple[str, str | None]]
    cut = Counter((site.name, site.rule.kind if isinstance(site.target, nn.Module) else None) for site in matrices)
    divided = (linear for linear in block.linears() if linear.split != "none")
    described = Counter((linear.name, linear.split if linear.module else None) for linear in divided)
    if differing := sorted({name for name, _ in (cut - described) + (described - cut)}):
        raise InputError(
            f"transformers {transformers.__version__} and shardwise differ on how {type(module).__name__} divides "
            f"{', '.join(differing)} among tensor-parallel ranks",
            _HINT,
        )
    return found


def fit_to_slices(module: nn.Module, plan: FamilyRules, ranks: int) -> None:
    """Tell a block's own code how many heads it has now."""
    for path in (*plan.counts, *plan.switched_off):
        outer, _, name = path.rpartition(".")
        if (value := _at(module, path)) is None:
            continue
        owner = _at(module, outer)
        if not isinstance(owner, nn.Module):  # the config, which the model shares, and which is saved with it
            owner = _at(module, outer.rpartition(".")[0]).config = copy.copy(owner)
        setattr(owner, name, value // ranks if path in plan.counts else False)


def base_layer(module: Any) -> Any:
    """Return a module without peft's wrappers."""
    return module.get_base_layer() if hasattr(module, "get_base_layer") else module


def _at(found: Any, path: str) -> Any:
    for name in filter(None, path.split(".")):
        found = getattr(base_layer(found), name, None)
    return found
