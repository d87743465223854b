"""The public entry points, as a user's own loop meets them."""

import json

import pytest
import torch
from torch import nn
from torch.nn import functional

import shardwise
from shardwise import InputError, Pipelining, Settings, Tuning
from tests.parallel.reference import LLAMA, TIED, TUNING, VOCAB, Case, batch, error, expected, plain_model, saved
from tests.tiny import build

SGD = Tuning(lr=0.3, clip=0.5)


def on_cpu(function):
    """In this process, and on the CPU even where there is a GPU."""
    return shardwise.launch(function, on="cpu")[0]


def test_a_folder_or_a_model_in_memory_trains_with_ones_own_optimizer():
    folder = saved(json.dumps(TIED))

    def loop():
        import torch.distributed as dist

        in_memory = build(TIED, seed=dist.get_rank())  # rank 0's weights count
        runs = []
        for model, settings in ((folder, Settings(pp=2)), (in_memory, Settings(tp=2, batch=4))):
            engine = shardwise.parallelize(
                model, settings, tuning=SGD, optimizer=lambda tensors: torch.optim.SGD(tensors, lr=SGD.lr)
            )
            losses, copies = [], []
            for step in range(5):
                ids, labels, _ = batch(step)
                losses.append(engine.step({"input_ids": ids, "labels": labels}).loss)
                copies.append(engine.state()["model"]["model.embed_tokens.weight"].clone())
            runs.append((losses, copies if model is folder else None))
        return runs, in_memory.lm_head.weight.shape, in_memory.lm_head.weight is in_memory.model.embed_tokens.weight

    first, second = shardwise.launch(loop, on="2xcpu")
    reference = expected(Case({}, workload={"optimizer": "sgd"}, tuning=SGD))
    for losses, _ in first[0]:
        assert losses == pytest.approx(reference.losses, abs=1e-5)
    assert all(map(torch.equal, first[0][0][1], second[0][0][1])), "the stages' copies of the tied weight differ"
    assert (first[1:], second[1:]) == (((51, 32), True), ((50, 32), True))


def test_padding_masks_and_odd_lengths():
    ids, mask = batch(0).input_ids[:, :11], torch.ones(8, 11, dtype=torch.long)
    mask[::2, :4] = 0  # on the left, where it changes what the other tokens see
    labels = ids.masked_fill(mask == 0, -100)
    labels[::2, 4] = -100  # predicted from padding, which attends to nothing and so to everything
    labels[2:4] = -100  # a whole micro-batch without loss
    folder = saved(json.dumps(TIED))

    def loop():
        engine = shardwise.parallelize(folder, Settings(tp=2, sequence_parallel=True, batch=2, attention="eager"))
        loss = engine.backward({"input_ids": ids, "labels": labels, "attention_mask": mask})
        return loss, engine.gather("gradients")

    loss, gradients = shardwise.launch(loop, on="2xcpu")[0]
    model = plain_model(Case({}))
    reference = model(input_ids=ids, labels=labels, attention_mask=mask).loss
    reference.backward()
    torch.testing.assert_close(loss, reference)
    assert error(gradients, {name: parameter.grad for name, parameter in model.named_parameters()}) < 1e-5


def test_a_plan_is_followed_and_the_callers_random_numbers_are_left_alone():
    plan = shardwise.plan("tiny-llama", Settings(task="train", seq=12, lora=2), on="cpu")

    def loop():
        torch.manual_seed(5)
        engine = shardwise.parallelize("tiny-llama", plan=plan, from_scratch=True)
        engine.step(batch(0).input_ids)
        return set(engine.state()["model"]), torch.rand(())

    names, drawn = on_cpu(loop)
    assert names and all(".lora_" in name for name in names)
    assert drawn == torch.rand((), generator=torch.Generator().manual_seed(5))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (torch.tensor([[1, VOCAB]]), f"holds the id {VOCAB}"),
        ({"input_ids": torch.tensor([[1, 2]]), "labels": torch.tensor([[1, -1]])}, "labels holds the id -1"),
        ({"input_ids": torch.tensor([[1, 2]]), "labels": torch.tensor([[1]])}, "labels has the shape"),
        ({"input_ids": torch.tensor([[1, 2]]), "position_ids": torch.tensor([[0, 0]])}, "has the keys"),
        (torch.tensor([1, 2]), r"shape \(2,\)"),
        ([[1, 2]], "must be a tensor"),
    ],
)
def test_bad_batches_are_named(given, message):
    with pytest.raises(InputError, match=message):
        on_cpu(lambda: shardwise.parallelize(build(LLAMA)).step(given))


def test_more_ranks_than_key_value_heads_are_refused_before_any_weight_is_cut():
    with pytest.raises(InputError, match=r"(?s)2 key/value heads.*--tp 2"):
        shardwise.launch(lambda: shardwise.parallelize("tiny-llama", Settings(tp=4), from_scratch=True), on="4xcpu")


def test_missing_weights_never_mean_fresh_ones():
    with pytest.raises(InputError):
        on_cpu(lambda: shardwise.parallelize("tiny-llama"))


def test_compiled_blocks_learn_the_same(monkeypatch):
    compiled, compile_ = [], torch.compile

    def traced_only(function):  # generating and building kernels takes a minute, and is torch's own business
        compiled.append(function)
        return compile_(function, backend="aot_eager")

    monkeypatch.setattr(torch, "compile", traced_only)

    def loop():
        engine = shardwise.parallelize(build(TIED), Settings(batch=8), tuning=TUNING.replace(compile=True))
        return [engine.step(batch(step)).loss for step in range(2)]

    assert on_cpu(loop) == pytest.approx(expected(Case({})).losses[:2], abs=1e-5)
    assert len(compiled) == TIED["num_hidden_layers"]


def layers(seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(
        nn.Identity(),  # hands on whole numbers, which have no gradient
        nn.Embedding(VOCAB, 16),
        nn.Linear(16, 24),
        nn.ReLU(inplace=True),
        nn.Linear(24, 16),
        nn.Linear(16, VOCAB),
    )
    model[5].weight = model[1].weight
    return model


def token_loss(logits, targets):
    return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


# The number of rows and the length both change.
PAIRS = [
    (batch(i, rows)[0][:, :seq], batch(i, rows)[1][:, :seq]) for i, (rows, seq) in enumerate([(8, 12), (2, 5)] * 2)
]
PIPELINES = {
    1: [Pipelining(micro_batches=3)],
    2: [Pipelining(), Pipelining(balance=(1, 2, 2, 1), schedule="interleaved", micro_batches=5)],
    3: [Pipelining(balance=(1, 2, 3), schedule="gpipe"), Pipelining(balance=(3, 2, 1), loss_in_last=True)],
}


@pytest.mark.parametrize("ranks", PIPELINES)
def test_a_pipelined_sequential_learns_as_a_whole_one(ranks):
    def loop():
        runs = []
        for how in PIPELINES[ranks]:
            loss = (lambda last, hidden, targets: token_loss(last(hidden), targets)) if how.loss_in_last else token_loss
            seed = torch.distributed.get_rank() if ranks > 1 else 0
            engine = shardwise.pipeline(layers(seed), loss, how.replace(optimizer="sgd"), tuning=SGD)
            losses = [engine.step(pair).loss for pair in PAIRS]
            runs.append(([*losses, engine.evaluate(PAIRS[0]).loss], engine.gather()))
        return runs

    model, losses = layers(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=SGD.lr)
    for inputs, targets in PAIRS:
        loss = token_loss(model(inputs), targets)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), SGD.clip)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    losses.append(token_loss(model(PAIRS[0][0]), PAIRS[0][1]).item())
    for ours, weights in shardwise.launch(loop, on=f"{ranks}xcpu")[0]:
        assert ours == pytest.approx(losses, abs=1e-5)
        assert error(weights, model.state_dict()) < 1e-5


@pytest.mark.parametrize(
    ("how", "message"),
    [
        (lambda: Pipelining(balance=(2, 2)), "covers 4 layers, and the model has 6"),
        (lambda: Pipelining(balance=(3, 3)), "2 stages, and there are 1 ranks"),
        (lambda: Pipelining(micro_batches=0), "at least 1, not 0"),
        (lambda: Pipelining(schedule="gpip"), "did you mean `gpipe`"),
    ],
)
def test_bad_pipelines_are_named(how, message):
    with pytest.raises(InputError, match=message):
        on_cpu(lambda: shardwise.pipeline(layers(), token_loss, how()))
