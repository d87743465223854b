"""Plans over context and expert parallelism: against trying every layout, and against what practitioners run."""

from itertools import product

import pytest

from shardwise import InputError, Settings, estimate, plan
from shardwise.cost.predict import predict_training
from shardwise.models.read import model_from_config
from shardwise.search.validity.layout import layout_problems
from shardwise.spec.layout import Layout
from tests.search.test_layouts import MODEL

EXPERTS = model_from_config(
    dict(MODEL.config) | {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2}
)


def fastest_of_all(model, chosen, global_batch):
    workload, cluster, best = chosen.workload, chosen.cluster, 0
    degrees = (1, 2, 4)
    for cp, tp, pp, ep, batch in product(degrees, degrees, degrees, degrees, degrees):
        dp, rest = divmod(4, cp * tp * pp)
        if rest or global_batch % (dp * batch):
            continue
        split = Layout(dp=dp, cp=cp, tp=tp, pp=pp, ep=ep, batch=batch, grad_accum=global_batch // (dp * batch))
        for shard, recompute in product(("none", "optimizer", "full"), ("none", "selective", "full")):
            layout = split.replace(shard=shard, recompute=recompute, sequence_parallel=tp > 1)
            if not layout_problems(model, workload, layout, cluster, to_run=False):
                found = predict_training(model, workload, layout, cluster)
                best = max(best, found.tokens_per_second * (found.fits and not found.tight))
    return best


@pytest.mark.parametrize("stack", ["megatron", "torchtitan"])
@pytest.mark.parametrize(
    ("model", "seq", "global_batch", "on"),
    [
        (MODEL, 32768, 1, "4xh100"),
        (MODEL, 16384, 4, "4xh100:6GiB"),
        (MODEL, 8192, 2, "4xrtx-4090"),
        (EXPERTS, 2048, 8, "4xh100:9GiB"),
        (EXPERTS, 16384, 2, "4xh100"),
    ],
    ids=["one long sequence", "little room", "pcie", "experts", "experts, long"],
)
def test_no_layout_over_all_axes_is_faster(stack, model, seq, global_batch, on):
    result = plan(model, Settings(task="train", stack=stack, seq=seq, global_batch=global_batch), on)
    best = fastest_of_all(model, result.prediction, global_batch)
    assert result.fits and not result.prediction.tight and result.plan.global_batch == global_batch
    assert result.prediction.tokens_per_second >= best * (1 - 1e-9) > 0


def test_a_long_context_is_divided_as_llama_3_was():
    result = plan("llama-3.1-70b", Settings(stack="megatron", seq="128k"), "512xh100")
    chosen, reasons = result.plan, {each.choice: each.without for each in result.reasons}
    assert result.fits and chosen.global_batch * 131072 == 2**24
    assert chosen.tp in (4, 8) and 4 <= chosen.cp <= 32 and chosen.loss == "plain"
    assert "more on a device" in reasons[f"cp {chosen.cp}"]


def test_many_experts_are_spread_and_the_answer_says_what_it_assumes(cli):
    result = cli(*["plan", "qwen3-235b-a22b", "--stack", "megatron", "--seq", "4k", "--on", "256xh100", "--json"]).json
    chosen = result["plan"]
    assert result["fits"] and 8 <= chosen["ep"] <= 64 and chosen["tp"] <= 4
    assert "even-routing" in [note["code"] for note in result["prediction"]["notes"]]


def test_each_reason_is_what_estimate_says_of_the_plainer_layout():
    settings = Settings(task="train", seq=8192, global_batch=8, pp=1, tp=1, cp=1)
    result = plan("llama-3.1-8b", settings, "8xa100-40gb")
    chosen = result.plan
    same = settings.replace(stack="shardwise", batch=chosen.batch, loss=chosen.loss, shard=chosen.shard)
    plainer = estimate("llama-3.1-8b", same.replace(recompute="none"), "8xa100-40gb")
    (reason,) = (each.without for each in result.reasons if each.choice == "recomputation")
    assert reason == f"needs {-plainer.devices[0].safe_spare_bytes / 2**30:.1f} GiB more on a device"


def test_a_plan_offloads_the_optimizer_where_ram_is_listed():
    settings = Settings(task="train", seq=1024, global_batch=8)
    result = plan("llama-3.2-3b", settings, "4090,cpu:128GiB")
    gpu, host = result.prediction.devices
    assert result.fits and "optimizer" in result.plan.offload and gpu.state["optimizer"] == 0
    # Pinned, a block's matrices of 96, 36 and 12 MiB take 128, 64 and 16, and the table 2 GiB. Adam's moments are not.
    pinned = (28 * (3 * 128 + 2 * 64 + 2 * 16) + 2048) * 2**20
    assert host.peak_bytes == pytest.approx(2 * pinned + 8 * result.prediction.parameters, rel=0.001)
    assert not plan("llama-3.2-3b", settings, "4090,cpu:32GiB").fits


@pytest.mark.parametrize(
    ("model", "values", "on", "said"),
    [
        ("llama-3.1-8b", {"ep": 2}, "8xh100", "has none"),
        ("mixtral-8x7b", {"ep": 3}, "6xh100", "8 experts"),
        ("mixtral-8x7b", {"ep": 8, "pp": 2}, "8xh100", "dp × cp × tp, which is 4"),
        ("qwen3.5-27b", {"cp": 2}, "8xh100", "recurrent"),
        ("llama-3.1-8b", {"cp": 3}, "8xh100", "cp 3"),
        ("llama-3.1-8b", {"fp8": True}, "8xh100", "--stack torchtitan or --stack megatron"),
        ("llama-3.1-8b", {"fp8": True, "stack": "megatron"}, "8xa100", "FP8 units"),
        ("llama-3.1-8b", {"recompute": "selective", "stack": "megatron"}, "8xh100", "--stack torchtitan"),
        ("llama-3.1-8b", {"shard": "optimizer", "stack": "torchtitan"}, "8xh100", "no --shard optimizer"),
        ("llama-3.1-8b", {"offload": "weights", "stack": "megatron"}, "8xh100", "no --offload weights"),
    ],
)
def test_what_cannot_be_is_refused_by_name(model, values, on, said):
    with pytest.raises(InputError, match=said):
        estimate(model, Settings(task="train", **values), on)
