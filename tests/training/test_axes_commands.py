"""The commands run context and expert parallelism and offloaded state, and a run moves between them."""

import pytest
from transformers import AutoModelForCausalLM

from tests.training.runs import SEQ, log_of, train_args, write_inputs

EXPERTS = {"model_type": "mixtral", "num_local_experts": 4, "num_hidden_layers": 2, "output_router_logits": True}
SPLIT = f"--seq {SEQ} --precision fp32 --on 2xcpu:1GiB --cp 2 --ep 2 --offload optimizer"


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    return write_inputs(tmp_path_factory.mktemp("experts"), **EXPERTS)


def test_a_run_goes_on_under_them_and_leaves_a_whole_model(cli, experts, tmp_path):
    recipe, alone = (
        "--global-batch 4 --lr 0.01 --decay constant --warmup 0",
        f"--seq {SEQ} --precision fp32 --on cpu:1GiB",
    )
    for out, flags in (
        ("whole", f"{alone} --steps 4"),
        ("moved", f"{SPLIT} --steps 2"),
        ("moved", f"--seq {SEQ} --on 2xcpu:1GiB --dp 2 --cp 1 --ep 2 --offload none --shard full --steps 4 --resume"),
    ):
        result = cli(*train_args(experts, tmp_path / out, f"{recipe} {flags}"))
        assert result.status == 0, result.err
    whole, moved = ([row["loss"] for row in log_of(tmp_path / out) if "loss" in row] for out in ("whole", "moved"))
    assert len(whole) == 4 and moved == pytest.approx(whole, abs=1e-4)
    assert cli("checkpoint", "convert", tmp_path / "moved", tmp_path / "model").status == 0
    assert len(AutoModelForCausalLM.from_pretrained(tmp_path / "model").model.layers[0].mlp.experts.down_proj) == 4


def test_the_trace_and_a_measurement_agree_with_the_prediction(cli, experts):
    flags = [experts / "model", "--task", "train", "--batch", "2", "--json", *SPLIT.split()]
    predicted, traced = (cli("estimate", *flags, *more).json["peak_bytes"] for more in ([], ["--trace"]))
    assert traced == pytest.approx(predicted, rel=0.03)
    [run] = cli("measure", *flags, "--steps", "1").json["runs"]
    assert run["peak_bytes"] == pytest.approx([predicted] * 2, rel=0.03)


@pytest.mark.parametrize("offload", ["optimizer", "weights"])
def test_the_trace_keeps_offloaded_state_off_a_gpu(cli, experts, offload):
    flags = [experts / "model", *f"--task train --on h100 --seq 64 --grad-accum 2 --offload {offload} --json".split()]
    predicted, traced = (cli("estimate", *flags, *more).json for more in ([], ["--trace"]))
    assert traced["devices"][0]["state"] == {"weights": 0, "gradients": 0, "optimizer": 0}
    assert traced["peak_bytes"] == pytest.approx(predicted["peak_bytes"], rel=0.03)
