"""Logs what each rank of a layout would communicate, one rank after another in this process, and plays the logs out.

The rule is stricter than NCCL's: every operation, asynchronous or not, blocks its rank until all its members have
reached it. That covers one stream for each communicator, ignored tags, and communicators made at their first use.
"""

import contextlib
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

from shardwise.engine.allocation import ShardAllocator
from shardwise.engine.build import build_engine
from shardwise.tracing.dispatch.torch_private import fake_group
from tests.parallel.reference import batch

KINDS = {
    "all_reduce": ("allreduce",),
    "all_gather": ("allgather", "_allgather_base", "all_gather_single"),
    "reduce_scatter": ("reduce_scatter", "_reduce_scatter_base", "reduce_scatter_single"),
    "other": ("broadcast", "reduce", "gather", "scatter"),
    "all_to_all": ("alltoall", "alltoall_base", "all_to_all_single"),
    "send": ("send",),
    "recv": ("recv",),
}


class Operation(NamedTuple):
    """What all members must agree on."""

    members: tuple
    communicator: tuple  # a group's, or that of a pair within it
    kind: object  # of a message: its sender and receiver
    size_bytes: int  # of the whole tensor
    dtype: torch.dtype


class RankLog(NamedTuple):
    operations: list
    allocated_at: int  # how many came before the first weight
    step: slice  # those of the optimizer step
    backward_ends_at: int  # how many came before the last gradient


def logs_of(case):
    return [_log_of(case, rank) for rank in range(case.ranks)]


def stuck_ranks(logs):
    """The ranks that would wait for ever."""
    queues = [list(reversed(log.operations)) for log in logs]

    def can_go(operation):
        return all(queues[member][-1:] == [operation] for member in operation.members)

    while going := next((queue[-1] for queue in queues if queue and can_go(queue[-1])), None):
        for member in going.members:
            queues[member].pop()
    return [rank for rank, queue in enumerate(queues) if queue]


def _log_of(case, rank):
    operations, allocations, gradients = [], [], [0]
    allocate = ShardAllocator.allocate

    def noted(*args):
        allocations.append(len(operations))
        return allocate(*args)

    with (
        fake_group(rank, case.ranks),
        _logging(operations),
        mock.patch.object(ShardAllocator, "allocate", noted),
        mock.patch("shardwise.parallel.flat_buffer.backend_of", return_value="nccl"),
    ):
        engine = build_engine(case.setup(), torch.device("cpu"))
        for weight in engine.model.parameters():
            if weight.requires_grad and not weight.is_meta:
                weight.register_hook(lambda _: gradients.append(len(operations)))
        start = len(operations)
        assert not engine.step(batch(0, case.rows)).skipped
        step = slice(start, len(operations))
        engine.evaluate(batch(1, rows=3))
    return RankLog(operations, allocations[0], step, gradients[-1])


@contextlib.contextmanager
def _logging(operations):
    all_reduce = dist.ProcessGroup.allreduce

    def logger(kind):
        def log(group, *args, **kwargs):
            ranks = tuple(dist.get_process_group_ranks(group))
            whole = tree_leaves(args[1 if kind == "reduce_scatter" else 0])
            is_uneven = kind == "all_to_all" and any(isinstance(each, list) and each for each in args[2:])
            size = 0 if is_uneven else sum(tensor.nbytes for tensor in whole), whole[0].dtype
            if kind in ("send", "recv"):
                ends = (dist.get_rank(), ranks[args[1]])[:: 1 if kind == "send" else -1]
                pair = tuple(sorted(ends))
                operations.append(Operation(pair, (group.group_name, pair), ends, *size))
            else:
                operations.append(Operation(ranks, (group.group_name, None), kind, *size))
            if kind not in ("send", "all_reduce"):  # nothing arrives, and stray bytes could skip the step
                for tensor in tree_leaves(args[0]):
                    tensor.data.fill_(0.01)
            return all_reduce(group, [torch.zeros(1)])

        return log

    methods = {
        name: logger(kind) for kind, names in KINDS.items() for name in names if hasattr(dist.ProcessGroup, name)
    }
    with mock.patch.multiple(dist.ProcessGroup, **methods):
        yield
