import contextlib

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from shardwise import InputError, TrainOptions
from shardwise.report.training import clock_time, step_line
from shardwise.spec.commands.training import StepLog, TrainConfig


@pytest.mark.parametrize("decay", ["constant", "linear", "cosine"])
def test_the_decay_is_that_of_transformers(decay):
    recipe = TrainConfig(steps=20, lr=0.5, warmup=4, decay=decay)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.5)
    name = "constant_with_warmup" if decay == "constant" else decay
    [factor] = transformers.get_scheduler(name, optimizer, num_warmup_steps=4, num_training_steps=20).lr_lambdas
    assert [recipe.lr_at(step) for step in range(5, 21)] == pytest.approx([0.5 * factor(i) for i in range(4, 20)])
    assert [recipe.lr_at(step) for step in range(1, 5)] == [0.125, 0.25, 0.375, 0.5]


@given(st.integers(1, 50), st.integers(0, 60), st.sampled_from(["linear", "cosine"]), st.sampled_from([0, 0.1]))
def test_after_the_warm_up_the_rate_only_falls_and_stays_above_its_floor(steps, warmup, decay, floor):
    recipe = TrainConfig(steps=steps, lr=1.0, warmup=warmup, decay=decay, min_lr=floor)
    rates = [recipe.lr_at(step) for step in range(1, steps + 1)]
    assert rates[warmup:] == sorted(rates[warmup:], reverse=True)
    assert all(floor < rate <= 1 for rate in rates[warmup:])


def test_options_are_read_as_people_type_them():
    typed = TrainOptions(steps="10k", warmup="1,000", lr="3E-4", betas="0.9, 0.95", decay="Cosine", eval_data="a.txt")
    assert typed == TrainOptions(
        steps=10_000, warmup=1000, lr=0.0003, betas=(0.9, 0.95), decay="cosine", eval_data=["a.txt"]
    )


@pytest.mark.parametrize(
    ("name", "value"),
    [("steps", 0), ("steps", 2.5), ("lr", "nan"), ("lr", -1), ("keep", 0), ("betas", "0.9"), ("decay", "cos")],
)
def test_a_bad_option_is_named(name, value):
    with pytest.raises(InputError, match=f"--{name}"):
        TrainOptions(**{name: value})


@given(st.sampled_from(["steps", "lr", "betas", "seed", "epochs", "decay"]), st.text() | st.floats() | st.integers())
def test_only_our_own_errors_come_out_of_options(name, value):
    with contextlib.suppress(InputError):
        assert getattr(TrainOptions(**{name: value}), name) is not None


def test_the_live_line_holds_every_figure_and_fits_a_terminal():
    entry = StepLog(
        step=120,
        loss=2.0,
        perplexity=7.389,
        grad_norm=0.5,
        lr=1e-4,
        loss_scale=65536.0,
        step_seconds=1.25,
        tokens_per_second=52428.8,
        tokens_per_second_per_device=6553.6,
        real_tokens_per_second=52428.8,
        mfu=0.412,
        seconds_left=100_000,
    )
    assert step_line(entry, 80_120, width=80).splitlines() == [
        "step 120/80120  loss 2.000  ppl 7.39  norm 0.50  scale 65536",
        "1,250 ms  52,429 tokens/s  MFU 41.2%  27:46:40 left",
    ]
    assert [clock_time(seconds) for seconds in (0, 59.6, 3599.7)] == ["0:00:00", "0:01:00", "1:00:00"]
