"""Ragged batches take no work on padding, and have the loss and gradients of the padded batch."""

from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from shardwise.engine.balance import Balancer
from shardwise.engine.build import build_engine
from shardwise.engine.micro_batches import Batch
from shardwise.engine.ragged import Documents
from shardwise.launcher.launch import LaunchConfig, launch
from shardwise.spec.errors import InputError
from tests.parallel.reference import VOCAB, Case, error, plain_model
from tests.parallel.test_families import CONFIGS

CPU = torch.device("cpu")
WIDTH = 40
LENGTHS = (3, 37, 9, 20, 2, 14, 11, 6)
LLAMA = CONFIGS["llama"]
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [7.0] * 4}
OTHERS = {
    "longrope": CONFIGS["phi3"] | {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 24},
    "llama4, chunks alone": CONFIGS["llama4_text"] | {"attn_temperature_tuning": False},
    "undescribed": LLAMA | {"model_type": "stablelm"},
}
# One for each way to attend, and to know positions. `test_families` has them all, under eager attention.
FAMILIES = ("llama", "mistral", "gemma2", "gemma3_text", "gpt2", "opt", "falcon", "deepseek_v3", "qwen2_vl", "mixtral")
FAMILIES += ("gemma4, per-layer inputs", "mamba2", "qwen3_next")


def chats(lengths=LENGTHS, width=WIDTH):
    """Rows padded on the right, of which the second half is learnt."""
    ids = torch.randint(1, VOCAB, (len(lengths), width), generator=torch.Generator().manual_seed(0))
    places, ends = torch.arange(width), torch.tensor(lengths)[:, None]
    mask = places < ends
    return Batch(ids * mask, ids.masked_fill(~mask | (places < ends // 2), -100), mask.long())


def engine_for(config, device=CPU, workload=(), **layout):
    workload = {"attention": "sdpa", "seq": WIDTH, **dict(workload)}
    return build_engine(Case({"batch": 2, **layout}, config, workload).setup(), device)


def plain(config, batch):
    model = plain_model(Case({}, config))
    loss = model(**batch._asdict(), use_cache=False).loss
    loss.backward()
    return loss.item(), {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def assert_same(engine, batch, expected, tolerance=1e-5):
    loss, gradients = expected
    assert engine.backward(batch).item() == pytest.approx(loss, abs=tolerance)
    assert error(engine.gather("gradients"), gradients) < tolerance


def inputs_of(module):
    shapes = []
    module.register_forward_hook(lambda _, inputs, __: shapes.append(inputs[0].shape))
    return shapes


@pytest.mark.parametrize("name", [*FAMILIES, *OTHERS])
def test_loss_and_gradients_are_those_of_the_padded_batch(name):
    config = (CONFIGS | OTHERS)[name]
    assert_same(engine_for(config), chats(), plain(config, chats()))


@pytest.mark.parametrize("layout", [{"recompute": "attention"}, {"recompute": "full", "loss": "chunked"}, {"batch": 1}])
@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_so_they_are_under_each_saving(name, layout):
    assert_same(engine_for(CONFIGS[name], **layout), chats(), plain(CONFIGS[name], chats()))


def test_padding_on_the_left_is_still_masked():
    batch = Batch(*(part.flip(1) for part in chats()))
    batch = batch._replace(labels=batch.labels.masked_fill(batch.attention_mask.cumsum(1) == 1, -100))
    assert_same(engine_for(LLAMA), batch, plain(LLAMA, batch))


def test_blocks_see_only_real_tokens_and_the_head_only_those_that_are_learnt():
    engine, batch = engine_for(LLAMA), chats()
    embedded, predicted = inputs_of(engine.model.model.embed_tokens), inputs_of(engine.model.lm_head)
    engine.step(batch)
    assert [rows for rows, _ in embedded] == [1, 1]  # of the four micro-batches that were planned
    assert sum(length for _, length in embedded) == sum(LENGTHS)
    assert sum(shape[:-1].numel() for shape in predicted) == (batch.labels != -100).sum()
    embedded.clear()
    engine.step(batch.input_ids)
    assert embedded == [(2, WIDTH)] * 4
    assert engine.model.config._attn_implementation == "sdpa"


def test_the_transformers_stack_pads_and_a_recurrent_mixer_is_grouped_by_length():
    stock, mamba = engine_for(LLAMA, workload={"stack": "transformers"}), engine_for(CONFIGS["mamba2"])
    padded, grouped = (inputs_of(engine.model.get_input_embeddings()) for engine in (stock, mamba))
    stock.step(chats())
    mamba.step(chats())
    assert padded == [(2, WIDTH)] * 4
    assert sorted(grouped) == [(2, 3), (2, 9), (2, 14), (2, 37)]


class Squares(TorchDispatchMode):
    """Finds the largest square of positions in any tensor that an operator returns."""

    side = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.ndim == 4:
            self.side = max(self.side, min(result.shape[-2:]))
        return result


@pytest.mark.parametrize("name", ["llama", "mistral", "mixtral"])
def test_no_mask_of_length_squared_is_built(name):
    engine = engine_for(CONFIGS[name], batch=8)
    with Squares() as squares:
        engine.backward(chats())
    assert squares.side == 8  # a head's width


def documents():
    """Rows of documents, and the same documents as padded rows."""
    apart = chats((5, 1, 30, 4, 40, 17, 23))
    apart = apart._replace(labels=apart.input_ids.masked_fill(apart.attention_mask == 0, -100))
    is_real = apart.attention_mask != 0
    ids, starts = (each[is_real].view(3, WIDTH) for each in (apart.input_ids, apart.attention_mask.cumsum(1)))
    return Documents(Batch(ids), starts == 1), apart


def gradients_on_ranks(rank, setups):
    found = []
    for setup in setups:
        engine = build_engine(setup, rank.device)
        embedded = inputs_of(engine.model.get_input_embeddings())
        for batch in (chats(), documents()[0]):
            found.append((engine.backward(batch).item(), engine.gather("gradients"), list(embedded)))
            engine.update(lr=0.0)
    return found


def test_chats_and_isolated_documents_on_ranks():
    layouts = [
        {"dp": 2, "shard": "full", "batch": 4},
        {"tp": 2, "sequence_parallel": True},
        {"pp": 2, "recompute": "full", "loss": "chunked"},
    ]
    setups = [Case(layout, LLAMA, {"attention": "sdpa", "seq": WIDTH}).setup() for layout in layouts]
    first, second = launch(gradients_on_ranks, setups, ranks=LaunchConfig(count=2, threads=1))
    expected = [plain(LLAMA, chats()), plain(LLAMA, documents()[1])] * len(layouts)
    for (loss, gradients, _), (plain_loss, plain_gradients) in zip(first, expected, strict=True):
        assert loss == pytest.approx(plain_loss, abs=1e-5)
        assert error(gradients, plain_gradients) < 1e-5
    [(_, one)], [(_, other)] = first[0][2], second[0][2]  # row by row, they would get 69 and 33 tokens
    assert one + other == sum(LENGTHS) and abs(one - other) <= 4


def test_documents_are_refused_where_they_would_see_each_other():
    for engine in (engine_for(CONFIGS["mamba2"]), engine_for(LLAMA, workload={"stack": "transformers"})):
        with pytest.raises(InputError, match="cannot keep documents apart"):
            engine.step(documents()[0])


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 64), min_size=1, max_size=40), st.integers(1, 4), st.integers(1, 5), st.booleans())
def test_every_sequence_is_dealt_once_and_within_the_plan(lengths, replicas, rows, merges):
    balancer = Balancer(replicas=replicas, rows=rows, seq=64, attention_tokens=500, merges=merges)
    planned = -(-len(lengths) // (replicas * rows))
    for shares, packed in ((balancer.packs(lengths), True), (balancer.by_length(lengths), False)):
        groups = [group for share in shares for group in share]
        assert Counter(index for group in groups for index in group) == Counter(range(len(lengths)))
        [count] = set(map(len, shares))
        assert count <= planned if packed and merges else count == planned
        for group in groups:
            assert len(group) <= rows or (packed and sum(lengths[index] for index in group) < rows * 64)


def test_ranks_get_nearly_equal_work():
    lengths = np.geomspace(30, 500, 64).astype(int).tolist()
    balancer = Balancer(replicas=4, rows=2, seq=500, attention_tokens=4000)
    works = [sum(balancer.work(lengths[i]) for group in share for i in group) for share in balancer.packs(lengths)]
    assert max(works) < 1.03 * min(works)
