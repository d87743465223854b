"""The search against trying every layout in turn."""

from itertools import product

import pytest

from shardwise import Hardware, InputError, Settings, estimate, plan
from shardwise.cost.predict import predict_training
from shardwise.models.read import model_from_config
from shardwise.search.validity.layout import layout_problems
from shardwise.spec.layout import Layout
from tests.tiny import TINY_LLAMA

SMALL = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 6, "num_attention_heads": 8}
MODEL = model_from_config({**TINY_LLAMA, **SMALL, "vocab_size": 32_000})
TRAIN = Settings(task="train", seq=2048, global_batch=8)


def every_prediction(chosen):
    """Each valid layout with even stages, with no pruning of any kind."""
    workload, cluster = chosen.workload, chosen.cluster
    shards, savings = ("none", "optimizer", "gradients", "full"), product(("none", "full"), ("plain", "chunked"))
    for (tp, pp), batch, shard, (recompute, loss) in product(((1, 1), (2, 1), (1, 2)), (1, 2, 4, 8), shards, savings):
        dp = 2 // (tp * pp)
        if batch * dp <= 8 and (dp > 1 or shard == "none"):
            layout = Layout(
                dp=dp,
                tp=tp,
                pp=pp,
                batch=batch,
                grad_accum=8 // (batch * dp),
                shard=shard,
                recompute=recompute,
                loss=loss,
            )
            yield predict_training(MODEL, workload, layout, cluster)
            if layout.can_defer_reduce:
                yield predict_training(MODEL, workload, layout.replace(defer_reduce=True), cluster)


@pytest.mark.parametrize("card", ["h100", "rtx-4090"])
@pytest.mark.parametrize("gib", [2.5, 3, 4, 6, 9, 20])
def test_no_layout_that_fits_safely_is_faster(card, gib):
    result = plan(MODEL, TRAIN, f"2x{card}:{gib}GiB")
    fitting = [each for each in every_prediction(result.prediction) if each.fits]
    safe = [each for each in fitting if not each.tight]

    assert result.fits or not fitting
    assert not (safe and result.prediction.tight)
    assert result.prediction.tokens_per_second >= max((each.tokens_per_second for each in safe), default=0)
    assert result.plan.global_batch == 8
    assert layout_problems(MODEL, result.plan.workload, result.plan.layout, result.plan.cluster, to_run=True) == []


def test_with_room_to_spare_nothing_is_recomputed():
    result = plan(MODEL, TRAIN, "4xh100")
    assert result.plan.recompute == "none"
    assert not any("recompute full" in each.flags for each in result.alternatives)


def test_on_a_cpu_a_near_tie_goes_to_the_leaner_layout():
    settings = Settings(task="train", seq=1024, global_batch=2)
    result, usual = plan("smollm2-135m", settings, "cpu"), estimate("smollm2-135m", settings.replace(batch=2), "cpu")
    assert (result.plan.batch, result.plan.loss) == (1, "chunked")
    assert result.prediction.peak_bytes < 0.75 * usual.peak_bytes
    assert "faster, for" in result.alternatives[0].reason
    assert plan("smollm2-135m", settings, "a100").plan.batch == 2


def test_only_as_many_blocks_are_recomputed_as_must_be():
    fixed = TRAIN.replace(batch=8, loss="chunked")
    none, full = (estimate(MODEL, fixed.replace(recompute=what), "h100").peak_bytes for what in ("none", "full"))
    result = plan(MODEL, fixed, f"h100:{(none + full) // 2 + 2**29}B")
    assert result.fits
    assert result.plan.recompute in (2, 3, 4)


@pytest.mark.parametrize(
    "held",
    [
        {"tp": 2, "sequence_parallel": True},
        {"pp": 2, "schedule": "gpipe", "loss": "chunked"},
        {"pp": 2, "virtual_stages": 3},
        {"dp": 4, "shard": "gradients", "recompute": 2},
        {"batch": 2, "grad_accum": 4},
        {"recompute": "attention"},
        {"sequence_parallel": True},
        {"schedule": "gpipe"},
    ],
)
def test_a_flag_that_is_given_is_held(held):
    chosen = plan(MODEL, TRAIN.replace(**held), "4xa100").plan
    assert {name: getattr(chosen, name) for name in held} == held
    assert (chosen.ranks, chosen.global_batch) == (4, 8)


def test_runners_up_are_slower_say_why_and_can_be_asked_for(cli, tmp_path):
    flags = ("plan", "llama-3.1-8b", "--on", "8xa100", "--global-batch", 16, "--json")
    answer = cli(*flags).json
    fitting = [each for each in answer["alternatives"] if each["fits"]]
    rates = [answer["prediction"]["tokens_per_second"], *(each["tokens_per_second"] for each in fitting)]

    assert len(fitting) >= 3
    assert rates == sorted(rates, reverse=True)
    assert all(each["reason"] for each in answer["alternatives"])
    again = cli(*flags, *fitting[2]["flags"].split()).json["prediction"]
    assert again["peak_bytes"] == fitting[2]["peak_bytes"]
    assert again["tokens_per_second"] == pytest.approx(fitting[2]["tokens_per_second"])


def test_a_heavy_head_lightens_the_last_stage():
    heavy = model_from_config({**MODEL.config, "vocab_size": 64_000, "num_hidden_layers": 12})
    settings = TRAIN.replace(pp=2, schedule="1f1b", batch=1)
    result = plan(heavy, settings, "2xa100")
    first, last = result.plan.stages

    assert first > last
    assert result.prediction.tokens_per_second > estimate(heavy, settings, "2xa100").tokens_per_second


def test_memory_moves_blocks_off_the_stage_that_has_most_in_flight():
    deep = model_from_config({**MODEL.config, "vocab_size": 256, "num_hidden_layers": 16})
    settings = TRAIN.replace(pp=4, schedule="1f1b", batch=1, recompute="none", loss="plain")
    even = estimate(deep, settings, "4xa100")
    on = f"4xa100:{even.peak_bytes + even.tightest.reserve_bytes // 2}B"
    result = plan(deep, settings, on)

    assert not estimate(deep, settings, on).fits
    assert result.fits
    assert result.plan.stages[0] == 3


def test_without_a_global_batch_one_is_chosen_for_all_and_named():
    result = plan(MODEL, Settings(task="train"), "4xh100")
    assert (
        {each.dp * each.batch * each.grad_accum for each in result.alternatives} == {result.plan.global_batch} == {32}
    )
    assert any("global batch of 32" in text for text in result.prediction.assumptions)


def test_cards_of_unknown_speed_get_a_sensible_plan_and_no_times():
    result = plan(MODEL, TRAIN, "2xgpu:24GiB")
    assert (result.fits, result.plan.recompute, result.plan.tp) == (True, "none", 1)
    assert result.prediction.tokens_per_second is None
    assert {each.tokens_per_second for each in result.alternatives} == {None}


def test_only_another_trainer_gets_a_split_that_we_do_not_run():
    with pytest.raises(InputError, match="--tp 2 is not tested on gpt2"):
        plan("gpt2", Settings(task="train", tp=2), "2xa100")
    result = plan("gpt2", Settings(task="train", tp=2, kernels="fused"), "2xa100")
    assert "another trainer" in result.prediction.warnings[0]


def test_a_global_batch_below_the_devices_is_met_by_splitting_the_model():
    assert plan(MODEL, TRAIN.replace(global_batch=1), "4xa100").plan.dp == 1
    with pytest.raises(InputError, match="--global-batch 3 does not divide"):
        plan(MODEL, TRAIN.replace(global_batch=3, tp=1, pp=1, cp=1), "4xa100")


SLOW_NODES = Hardware(on="32xa100", network="100Gbit/s")


def test_hsdp_is_chosen_where_nodes_are_far_apart_and_no_hybrid_is_faster():
    settings = Settings(task="train", seq=4096, global_batch=128, tp=1, pp=1, cp=1, shard="full", recompute="full")
    settings = settings.replace(stack="shardwise")
    result = plan("llama-3.1-8b", settings, SLOW_NODES)
    tried = [
        estimate("llama-3.1-8b", settings.replace(dp_replicate=groups, batch=batch, loss=loss), SLOW_NODES)
        for groups, batch, loss in product((1, 2, 4, 8, 16), (1, 2, 4), ("plain", "chunked"))
    ]
    assert (result.plan.dp, result.plan.dp_replicate) == (32, 4)
    assert result.prediction.tokens_per_second == pytest.approx(
        max(each.tokens_per_second for each in tried if each.fits)
    )
    assert plan("llama-3.1-8b", settings.replace(dp_replicate=1), SLOW_NODES).plan.dp_replicate == 1


def test_hsdp_holds_what_one_group_holds():
    hybrid = estimate("llama-3.1-8b", Settings(task="train", dp_replicate=4), "32xa100")
    assert hybrid.devices[0].state == estimate("llama-3.1-8b", Settings(task="train"), "8xa100").devices[0].state
    alone = estimate("llama-3.1-8b", Settings(task="train", dp_replicate=32, shard="full"), "32xa100")
    assert alone.warnings == ("--dp-replicate 32 shards nothing, as each group has one rank",)
    with pytest.raises(InputError, match=r"(?s)32 data-parallel ranks cannot form 3 equal groups.*--dp-replicate 2"):
        estimate("llama-3.1-8b", Settings(task="train", dp_replicate=3), "32xa100")
