"""Saving on some ranks and loading on others."""

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from shardwise import ShardwiseError, checkpoint
from shardwise.checkpoint.store.saved_step import SavedStep
from shardwise.checkpoint.store.saver import Saver
from shardwise.launcher.launch import LaunchConfig, launch
from tests import tiny
from tests.checkpoint.samples import logits, pretrained, same_state

SIZES = {"num_hidden_layers": 2, "vocab_size": 101, "tie_word_embeddings": True}
GLOBAL_BATCH = 12


def start(seed, shape=None):
    """A model and its Adam: whole, or over a mesh of data-parallel by tensor-parallel ranks."""
    model = tiny.build(seed=seed, **SIZES)
    if shape:
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp"))
        for block in model.model.layers:
            if shape[1] > 1:
                styles = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel(), "down_proj": RowwiseParallel()}
                parallelize_module(block.mlp, mesh["tp"], styles)
            fully_shard(block, mesh=mesh["dp"])
        fully_shard(model, mesh=mesh["dp"])
    return model, torch.optim.Adam(model.parameters(), 1e-3, foreach=False)


def steps(model, optimizer, numbers, replica=0, replicas=1):
    losses = []
    for number in numbers:
        batch = torch.randint(101, (GLOBAL_BATCH, 8), generator=torch.Generator().manual_seed(number))
        mine = batch.chunk(replicas)[replica]
        loss = model(mine, labels=mine).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def gathered(model, optimizer):
    state = dict(model.named_parameters())
    state |= {f"{name} {key}": value for name, one in state.items() for key, value in optimizer.state[one].items()}
    return {
        name: (one.full_tensor() if isinstance(one, DTensor) else one).detach().clone() for name, one in state.items()
    }


def first_three(rank, run):
    model, optimizer = start(0, (2, 1))
    with checkpoint.Writer(run, keep=1) as writer:
        for number in range(3):  # each save runs beside the next step's collectives
            steps(model, optimizer, [number], rank.index, 2)
            writer.save(model, optimizer, step=number + 1)
        return gathered(model, optimizer), steps(model, optimizer, range(3, 6), rank.index, 2)


def next_three(rank, run, shape, again):
    model, optimizer = start(1, shape)
    checkpoint.load(run, model, optimizer)
    checkpoint.save(again, model, optimizer, step=3)
    dp, tp = shape or (1, 1)
    return gathered(model, optimizer), steps(model, optimizer, range(3, 6), rank.index // tp, dp)


def mean_losses(results):
    return torch.tensor([losses for _, losses in results]).mean(0)


def test_weights_and_moments_are_bit_equal_under_any_number_of_ranks(tmp_path):
    run = tmp_path / "first"
    uninterrupted = launch(first_three, run, ranks=LaunchConfig(count=2))
    assert [path.name for path in run.glob("step-*")] == ["step-3"]
    for count, shape in ((3, (3, 1)), (4, (2, 2)), (1, None)):  # each loads what the layout before it saved
        resumed = launch(next_three, run, shape, tmp_path / str(count), ranks=LaunchConfig(count=count))
        assert same_state(resumed[0][0], uninterrupted[0][0])
        assert (mean_losses(resumed) - mean_losses(uninterrupted)).abs().max() < 1e-5
        run = tmp_path / str(count)
    checkpoint.convert(tmp_path / "4", tmp_path / "model")
    expected = tiny.build(**SIZES)
    expected.load_state_dict(uninterrupted[0][0], strict=False)
    assert torch.equal(logits(pretrained(tmp_path / "model")), logits(expected))


GRID = torch.arange(35.0).view(5, 7)


def uneven_states(rank, run):
    mesh = init_device_mesh("cpu", (3,))
    model = {
        "everywhere": torch.ones(100_000),
        f"stage.{rank.index}": torch.full((2,), rank.index),
        "columns": distribute_tensor(GRID, mesh, [Shard(1)]),
        "few_rows": distribute_tensor(GRID[:1], mesh, [Shard(0)]),
        "copies": distribute_tensor(GRID, mesh, [Replicate()]),
    }
    with Saver(run, keep=1) as saver:
        saver.save(1, {"model": model}, extra=rank.index, rank_extra={"seed": rank.index})
        saver.wait()
        with pytest.raises(ShardwiseError, match="would refuse to load"):  # one rank's fault reaches all
            saver.save(2, {"model": model}, rank_extra=object() if rank.index == 2 else None)
        if rank.index == 1:
            import resource
            import signal

            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (500, resource.RLIM_INFINITY))
        saver.save(3, {"model": model})
        with pytest.raises(ShardwiseError, match="cannot write"):
            saver.wait()
    rows = distribute_tensor(torch.zeros(5, 7), mesh, [Shard(0)])
    SavedStep(run / "step-1").load_into({"model": {"columns": rows}})
    return rows.full_tensor()


def test_ranks_with_different_keys_save_one_step_and_fail_together(tmp_path):
    assert all(torch.equal(rows, GRID) for rows in launch(uneven_states, tmp_path, ranks=LaunchConfig(count=3)))
    assert [path.name for path in tmp_path.iterdir()] == ["step-1"]
    step = SavedStep(tmp_path / "step-1")
    assert (step.ranks, step.extra(), step.rank_extra(2), step.rank_extra(3)) == (3, 0, {"seed": 2}, None)
    assert step.tensors["model.stage.2"].read().tolist() == [2, 2]
    assert torch.equal(step.tensors["model.few_rows"].read(), GRID[:1])
    assert sum(file.stat().st_size for file in step.path.iterdir()) < 2 * 400_000  # `everywhere` is stored once


def on_a_gpu(rank, run):
    def sharded(seed):
        model = tiny.build(seed=seed).to(rank.device)
        return fully_shard(model, mesh=init_device_mesh("cuda", (1,)))

    with checkpoint.Writer(run) as writer:
        writer.save(sharded(0), step=1)
    model = sharded(1)
    checkpoint.load(run, model)
    return {name: value.full_tensor().cpu() for name, value in model.state_dict().items()}


@pytest.mark.gpu
def test_a_sharded_model_on_a_gpu_saves_in_the_background(tmp_path, llama):
    (state,) = launch(on_a_gpu, tmp_path, ranks=LaunchConfig(count=1, kind="gpu", isolate=True))
    assert same_state(state, llama.state_dict())
