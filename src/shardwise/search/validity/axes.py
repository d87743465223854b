"""These rules say which context- and expert-parallel degrees can be described."""

from collections.abc import Iterator
from math import gcd

from shardwise.search.validity.problem import Problem, divisors, either
from shardwise.spec.layout import Layout
from shardwise.spec.model import Model
from shardwise.spec.recurrent import Recurrent
from shardwise.spec.shape import Experts, Shape
from shardwise.spec.workload import Workload


def context_obstacle(shape: Shape | None) -> str | None:
    """Return why a model's sequences cannot be divided, if they cannot."""
    if shape is None:
        return "shardwise has to trace its layers"
    if any(isinstance(block.mixer, Recurrent) for block in dict.fromkeys(shape.blocks)):
        return "its recurrent layers pass a state along the whole sequence"
    if any(attention.indexer for attention in shape.attentions):
        return "its indexer picks keys from the whole sequence"
    return None


def context_problems(model: Model, workload: Workload, layout: Layout) -> Iterator[Problem]:
    if layout.cp == 1:
        return
    if obstacle := context_obstacle(model.shape):
        yield Problem(
            message=f"--cp {layout.cp} cannot divide a {model.id.model_type} model's sequences: {obstacle}",
            hint="use --cp 1, with --recompute full and --loss chunked for long sequences",
        )
    if layout.cp > workload.seq:
        yield Problem(message=f"--cp {layout.cp} is more than --seq {workload.seq}", hint="use a smaller --cp")


def expert_count(shape: Shape | None) -> int:
    """Return the number that `ep` must divide: the routed experts of a block, or 1 in a dense model."""
    blocks = dict.fromkeys(shape.blocks) if shape else ()
    return gcd(*(block.mlp.count for block in blocks if isinstance(block.mlp, Experts))) or 1


def expert_problems(model: Model, layout: Layout) -> Iterator[Problem]:
    if (ep := layout.ep) == 1:
        return
    experts, ranks = expert_count(model.shape), layout.shard_ranks * layout.tp
    hint = f"use {either('--ep', divisors(gcd(experts, ranks)), ep)}"
    if experts == 1:
        yield Problem(message=f"--ep {ep} divides routed experts, and this model has none", hint="leave out --ep")
    elif experts % ep:
        yield Problem(message=f"{experts:,} experts cannot be shared evenly by --ep {ep}", hint=hint)
    elif ranks % ep:
        within = " in each group of --dp-replicate" if layout.dp_replicate > 1 else ""
        yield Problem(message=f"--ep {ep} must divide dp × cp × tp, which is {ranks:,}{within}", hint=hint)
