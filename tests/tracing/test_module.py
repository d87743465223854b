"""`shardwise.trace` on modules that are not transformers'."""

import copy

import pytest
import torch
from torch import nn

import shardwise
from shardwise import InputError, Settings
from shardwise.meter.memory import MemoryMeter, reference_kernels
from shardwise.spec.errors import RunError

FORWARD = Settings(task="forward")


def mlp():
    return nn.Sequential(nn.Linear(100, 400), nn.GELU(), nn.Dropout(0.1), nn.Linear(400, 10))


def convolutions():
    return nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten(), nn.Linear(16 * 30 * 30, 10))


def encoder():
    return nn.Sequential(nn.Embedding(99, 64), nn.TransformerEncoderLayer(64, 4, 256, batch_first=True))


class Routed(nn.Module):
    """Experts in a Python loop, whose shapes depend on the router's choice."""

    def __init__(self):
        super().__init__()
        self.router = nn.Linear(8, 4, bias=False)
        self.experts = nn.ModuleList(nn.Linear(8, 8, bias=False) for _ in range(4))

    def forward(self, rows):
        choice = self.router(rows).argmax(-1)
        return torch.cat([expert(rows[choice == index]) for index, expert in enumerate(self.experts)])


@pytest.mark.parametrize(
    ("make", "example"),
    [(mlp, torch.ones(300, 100)), (convolutions, torch.ones(8, 3, 32, 32)), (encoder, torch.ones(4, 50).long())],
)
def test_a_step_is_within_half_a_percent_of_the_real_one(make, example):
    module = make()
    answer = shardwise.trace(module, example, Settings(optimizer_impl="foreach"), "cpu")
    optimizer = torch.optim.AdamW(module.parameters(), foreach=True)
    with reference_kernels(), MemoryMeter("cpu", holding=(module, example)) as meter:
        for _ in range(2):
            module(example).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert answer.peak_bytes == pytest.approx(meter.peak_bytes, rel=0.005)


def test_figures_that_can_be_checked_on_paper():
    with torch.device("meta"):  # 4 TB of weights
        module, rows = nn.Linear(10**6, 10**6, bias=False), torch.empty(1000, 10**6)
    answer = shardwise.trace(module, rows, FORWARD, "h100")
    assert (answer.parameters, answer.flops_per_token, answer.fits) == (10**12, 2 * 10**12, False)
    assert answer.peak_bytes == 4 * (10**12 + 2 * 1000 * 10**6)
    halved = shardwise.trace(module, {"input": rows}, Settings(task="forward", precision="bf16"), "h100")
    assert halved.peak_bytes == answer.peak_bytes // 2
    assert halved.step_seconds > 2 * 10**15 / 989e12


def test_the_module_comes_back_as_it_arrived():
    module = convolutions().eval()
    before = copy.deepcopy(module.state_dict())
    shardwise.trace(module, torch.ones(2, 3, 32, 32), Settings(precision="bf16-true"), "h100", loss=torch.sum)
    assert not module.training
    assert all(weight.grad is None for weight in module.parameters())
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)


def test_a_router_gives_every_token_to_one_expert():
    assert shardwise.trace(Routed(), torch.ones(40, 8), FORWARD, "cpu").flops_per_token == 2 * 8 * (4 + 8)


class Positive(nn.Module):
    def forward(self, rows):
        return rows[rows > 0]


@pytest.mark.parametrize(
    ("module", "inputs", "settings", "words"),
    [
        ("llama-3.1-8b", torch.ones(2), None, "nn.Module"),
        (Positive(), torch.ones(9, 9), FORWARD, "depends on computed values"),
        (nn.ReLU(), torch.ones(2), None, "no parameter to train"),
        (nn.LazyLinear(2), torch.ones(2), None, "lazy"),
        (nn.Linear(2, 2), (), None, "no tensor"),
        (nn.Linear(2, 2), torch.ones(2), Settings(batch=4), "`batch` does not apply"),
        (nn.Linear(2, 2), torch.ones(2), Settings(task="generate"), "generate"),
        (nn.Linear(2, 2), torch.ones(2), Settings(task="serve"), "serve"),
    ],
)
def test_refusals(module, inputs, settings, words):
    with pytest.raises(InputError, match=words):
        shardwise.trace(module, inputs, settings, "cpu")


def test_a_wrong_shape_fails_as_it_would_for_real():
    with pytest.raises(RunError, match="trace of Linear failed"):
        shardwise.trace(nn.Linear(2, 2), torch.ones(5, 3), on="cpu")
    assert torch.ones(2000).sum() == 2000
