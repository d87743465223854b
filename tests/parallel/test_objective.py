"""The engine minimises whatever objective it is given."""

import pytest

from shardwise.engine.build import build_engine
from shardwise.engine.next_token import NextTokenLoss
from shardwise.engine.objective import Objective
from shardwise.launcher.launch import LaunchConfig, launch
from tests.parallel.reference import LLAMA, Case, batch, error, plain_model


def z_loss(logits):
    return logits.logsumexp(dim=-1).square().mean()


class ZLoss(Objective):
    def __init__(self, structure, layout, mesh):
        self._batches = NextTokenLoss(structure, layout, mesh).micro_batches

    def micro_batches(self, batch):
        return self._batches(batch)

    def loss(self, model, micro_batch):
        return z_loss(model(input_ids=micro_batch.inputs, use_cache=False).logits) * micro_batch.weight


def one_backward(rank, setups):
    engines = [build_engine(setup, rank.device, ZLoss) for setup in setups]
    return [(engine.backward(batch(0).input_ids).item(), engine.gather("gradients")) for engine in engines]


def test_another_loss_gets_the_gradients_of_one_process():
    model = plain_model(Case({}, LLAMA))
    loss = z_loss(model(input_ids=batch(0).input_ids).logits)
    loss.backward()
    theirs = {name: parameter.grad for name, parameter in model.named_parameters()}
    setups = [Case(layout, LLAMA).setup() for layout in ({"dp": 2, "shard": "full"}, {"pp": 2})]
    for ours, gradients in launch(one_backward, setups, ranks=LaunchConfig(count=2))[0]:
        assert ours == pytest.approx(loss.item(), rel=1e-5)
        assert error(gradients, theirs) < 1e-5
