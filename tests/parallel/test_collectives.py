"""What ranks communicate: its order under NCCL's rules, its communicators, and its bytes."""

import functools
import os
import socket
import struct
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from shardwise.cost.memory.allowance import communicators
from shardwise.engine.build import build_engine
from shardwise.launcher.launch import LaunchConfig, launch
from shardwise.parallel import data_parallel
from shardwise.parallel.flat_buffer import FlatBuffer
from shardwise.parallel.mesh import Mesh
from shardwise.parallel.pipeline import runner
from shardwise.spec.layout import Layout
from shardwise.spec.workload import Lora
from tests.parallel.collective_log import logs_of, stuck_ranks
from tests.parallel.reference import LLAMA, TIED, Case, batch
from tests.parallel.test_families import CONFIGS
from tests.parallel.test_layouts import DEEP, DEFERRED, HSDP, INTERLEAVED

SHORT = {**TIED, "num_hidden_layers": 2}
LORA = {"lora": Lora(rank=2)}
CASES = {
    "ddp": Case({"dp": 3, "batch": 3}),
    "zero-1": Case({"dp": 3, "shard": "optimizer", "batch": 3}),
    "ddp, lora": Case({"dp": 3, "batch": 3}, SHORT, LORA),
    "zero-1, lora": Case({"dp": 3, "shard": "optimizer", "batch": 3}, SHORT, LORA),
    "zero-2, one row for two ranks": Case({"dp": 2, "shard": "gradients"}, SHORT, rows=1),
    "zero-3": Case({"dp": 2, "shard": "full", "batch": 1}, SHORT, rows=6),
    "zero-3, deferred": Case({"dp": 2, **DEFERRED}, SHORT, rows=6),
    "hsdp, deferred": Case({**HSDP, **DEFERRED}, SHORT),
    "hsdp, zero-1": Case({**HSDP, "shard": "optimizer"}, SHORT, rows=4),
    "hsdp, nothing sharded": Case(HSDP, SHORT, rows=4),
    "dp × tp": Case({"dp": 2, "tp": 2}, SHORT, rows=4),
    "pp 4": Case({"pp": 4}),
    "pp 3, gpipe, lora": Case({"pp": 3, "schedule": "gpipe"}, workload=LORA, rows=4),
    "pp 3, interleaved": Case({"pp": 3, **INTERLEAVED}, DEEP),
    "pp 2, interleaved, untied": Case({"pp": 2, **INTERLEAVED}, LLAMA, rows=6),
    "router loss, dp × pp": Case({"dp": 2, "pp": 2}, CONFIGS["mixtral"]),
    "hsdp × pp": Case({**HSDP, "pp": 2, "shard": "full"}, SHORT),
    "ep × hsdp": Case({**HSDP, "tp": 2, "ep": 2, "shard": "full", "recompute": "full"}, CONFIGS["mixtral"], rows=4),
    "cp × ep × pp": Case({"dp": 2, "cp": 2, "pp": 2, "ep": 2, "shard": "optimizer"}, CONFIGS["mixtral"], rows=4),
    "ep × pp": Case({"dp": 2, "pp": 2, "ep": 2}, CONFIGS["mixtral"], rows=4),
    "2 × 2 × 2, zero-1, sp": Case({"dp": 2, "tp": 2, "pp": 2, "shard": "optimizer", "sequence_parallel": True}, SHORT),
}


@functools.cache
def logs(name):
    return logs_of(CASES[name])


def in_step(name, kind):
    """Rank 0's collectives of a kind in a step, without those of a few figures."""
    log = logs(name)[0]
    kept = (each for each in log.operations[log.step] if each.dtype == torch.float32)
    return [each for each in kept if each.kind == kind]


@pytest.mark.parametrize("name", CASES)
def test_no_rank_waits_for_ever_even_if_every_operation_blocks(name):
    assert all(log.operations[log.step] for log in logs(name))
    assert stuck_ranks(logs(name)) == []


def test_a_schedule_that_only_gloo_would_survive_is_caught():
    program = runner.program

    def receiving_late(*args):
        """Posts each receive just before its use. Sends that return at once would allow that."""
        receives = [action for operation, action in program(*args) if operation == "receive"]
        for operation, action in program(*args):
            if operation == "run" and action in receives:
                yield "receive", action
            if operation != "receive":
                yield operation, action

    with mock.patch.object(runner, "program", receiving_late):
        assert stuck_ranks(logs_of(Case({"pp": 2}, SHORT))) == [0, 1]


def test_replicas_that_order_their_buckets_differently_are_caught():
    buckets_of = data_parallel.buckets_of

    def by_rank(*args):
        return buckets_of(*args)[:: -1 if torch.distributed.get_rank() else 1]

    with mock.patch.object(data_parallel, "buckets_of", by_rank):
        assert stuck_ranks(logs_of(Case({"dp": 2, "batch": 4}, SHORT))) == [0, 1]


@pytest.mark.parametrize("name", CASES)
def test_every_communicator_is_used_before_weights_are_allocated(name):
    for log in logs(name):
        early, later = log.operations[: log.allocated_at], log.operations[log.allocated_at :]
        assert {each.communicator for each in early} == {each.communicator for each in later}
        directions = [{each.kind for each in part if isinstance(each.kind, tuple)} for part in (early, later)]
        assert directions[0] == directions[1]


@pytest.mark.parametrize("name", CASES)
def test_the_allowance_counts_the_communicators_that_each_rank_uses(name):
    setup = CASES[name].setup()
    trains_tied = CASES[name].config.get("tie_word_embeddings", False) and setup.workload.lora is None
    for rank, log in enumerate(logs(name)):
        used = {each.communicator for each in log.operations}
        pairs = sum(pair is not None for _, pair in used)
        counted = communicators(setup.layout, rank // setup.layout.stride("pp"), trains_tied=trains_tied)
        assert (counted.groups, counted.pairs) == (len(used) - pairs, pairs), f"rank {rank}"


@pytest.mark.parametrize(("name", "kind"), [("ddp", "all_reduce"), ("zero-1", "reduce_scatter")])
def test_buckets_are_few_and_start_during_the_backward_pass(name, kind):
    log, buckets = logs(name)[0], in_step(name, kind)
    tensors, gradient_bytes = 4 * 16 + 2, 4 * CASES[name].setup().model.shape.parameters
    assert sum(bucket.size_bytes for bucket in buckets) == gradient_bytes
    assert len(buckets) <= tensors // 8 and max(bucket.size_bytes for bucket in buckets) < gradient_bytes / 3
    started = log.operations[log.step.start : log.backward_ends_at]
    assert sum(bucket.size_bytes for bucket in started) > 0.9 * gradient_bytes


@pytest.mark.parametrize("adapted", ["", ", lora"])
def test_zero_1_moves_the_bytes_of_ddp_even_with_fewer_rows_than_ranks(adapted):
    def ring_bytes(name):
        passes = {"all_reduce": 2, "reduce_scatter": 1, "all_gather": 1}
        return sum(count * each.size_bytes for kind, count in passes.items() for each in in_step(name, kind))

    assert not in_step(f"zero-1{adapted}", "all_reduce")
    assert ring_bytes(f"zero-1{adapted}") == ring_bytes(f"ddp{adapted}") > 0


def test_a_deferred_reduction_runs_in_one_micro_batch_of_three():
    assert in_step("zero-3", "reduce_scatter") == 3 * in_step("zero-3, deferred", "reduce_scatter") != []


def received_bytes():
    """What this process's own TCP sockets have received: `tcpi_bytes_received` of Linux's `tcp_info`."""
    total = 0
    for entry in list(Path("/proc/self/fd").iterdir()):
        if entry.is_socket():
            with socket.socket(fileno=os.dup(int(entry.name))) as line:
                if line.family in (socket.AF_INET, socket.AF_INET6):
                    total += struct.unpack_from("Q", line.getsockopt(socket.SOL_TCP, socket.TCP_INFO, 136), 128)[0]
    return total


def bytes_of_a_step(rank, setups):
    found = []
    for setup in setups:
        engine = build_engine(setup, rank.device)
        rank.highest(0)
        before = received_bytes()
        rank.highest(0)
        engine.step(batch(0))
        found.append(received_bytes() - before)
        rank.highest(0)
    return found


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's counters")
def test_zero_1_puts_no_more_on_the_wire_than_ddp_over_gloo():
    config = {**LLAMA, "hidden_size": 128, "intermediate_size": 512}
    setups = [Case({"dp": 3, "batch": 3, "shard": shard}, config).setup() for shard in ("none", "optimizer")]
    ddp, zero_1 = map(sum, zip(*launch(bytes_of_a_step, setups, ranks=LaunchConfig(count=3, threads=1)), strict=True))
    if not ddp:
        pytest.skip("this kernel does not count a socket's bytes")
    ring = 2 * (3 - 1) * 4 * setups[0].model.shape.parameters
    assert ddp == pytest.approx(ring, rel=0.01) and zero_1 == pytest.approx(ring, rel=0.01)


def exchanges_drawn_shapes(rank):
    axis, generator = Mesh(Layout(dp=rank.count), rank.device).dp, torch.Generator().manual_seed(0)
    for draw in range(60):
        sizes = torch.randint(1, 8, (1 + draw % 4, 3), generator=generator).tolist()
        shapes = [(rows * (3 if draw % 5 == 0 else 1), *rest)[: 1 + draw % 3] for rows, *rest in sizes]
        terms = [torch.randint(99, (rank.count, *shape), generator=generator).float() for shape in shapes]
        own = [term[rank.index].clone() for term in terms]
        buffer = FlatBuffer(own, axis)
        with mock.patch("shardwise.parallel.flat_buffer.backend_of", return_value=("gloo", "other")[draw % 2]):
            if work := buffer.reduce_scatter():
                work.wait()
        for rows, term in zip(buffer.own_rows(), terms, strict=True):
            assert torch.equal(rows, term.sum(0)[axis.part(term.shape[1])]), shapes
        buffer.all_gather()
        buffer.copy_to(own)
        assert all(torch.equal(whole, term.sum(0)) for whole, term in zip(own, terms, strict=True)), shapes
    return draw


def test_a_flat_buffer_scatters_and_gathers_any_shapes():
    assert launch(exchanges_drawn_shapes, ranks=LaunchConfig(count=3, threads=1)) == [59] * 3
