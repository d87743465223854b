import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardwise.hardware.cluster import resolve_cluster
from shardwise.models.read import model_from_config
from shardwise.search.validity.layout import layout_problems
from shardwise.spec.layout import Layout
from shardwise.spec.workload import Lora, Workload
from tests.tiny import TINY_LLAMA

LLAMA = model_from_config(TINY_LLAMA)
GPT2 = model_from_config({"model_type": "gpt2", "n_layer": 4, "n_embd": 64, "n_head": 4})
T5 = model_from_config({"model_type": "t5", "num_layers": 2})
TRAIN = Workload(task="train", seq=32, precision="fp32")


def problems(layout, model=LLAMA, *, to_run=False, devices=None, **workload):
    cluster = resolve_cluster(f"{devices or layout.ranks}xa100", "train")
    return layout_problems(model, TRAIN.replace(**workload), layout, cluster, to_run=to_run)


@pytest.mark.parametrize(
    ("layout", "model", "message", "hint"),
    [
        (Layout(tp=3), LLAMA, "4 attention heads cannot be shared evenly by 3", "--tp 2"),
        (Layout(pp=5), LLAMA, "4 blocks cannot fill --pp 5", "--pp 4"),
        (Layout(pp=2, schedule="interleaved", virtual_stages=3), LLAMA, "3 virtual stages", "--virtual-stages 2"),
        (Layout(pp=2, schedule="gpipe", virtual_stages=2), LLAMA, "--schedule gpipe", "interleaved"),
        (Layout(pp=2, stages=(3, 2)), LLAMA, "[3, 2]", "plan again"),
        (Layout(recompute=5), LLAMA, "4 blocks", "--recompute full"),
        (Layout(pp=2), T5, "t5", "--pp 1"),
    ],
)
def test_what_cannot_even_be_described(layout, model, message, hint):
    (problem,) = problems(layout, model)
    assert message in problem.message
    assert hint in problem.hint


@pytest.mark.parametrize(
    ("layout", "model", "workload", "message"),
    [
        (Layout(tp=4), LLAMA, {}, "2 key/value heads"),
        (Layout(tp=2), GPT2, {}, "gpt2"),
        (Layout(), LLAMA, {"kernels": "fused"}, "another trainer"),
        (Layout(tp=2, sequence_parallel=True), LLAMA, {"seq": 33}, "--seq 33"),
        (Layout(dp=2, shard="full"), LLAMA, {"optimizer": "adafactor"}, "whole matrices"),
        (Layout(dp=2, shard="full"), LLAMA, {"quantize": "int8", "lora": Lora(rank=4)}, "quantized"),
        (Layout(pp=2), LLAMA, {"lora": Lora(rank=4, targets=("lm_head",))}, "lm_head"),
        (Layout(loss="chunked"), T5, {}, "--loss chunked"),
    ],
)
def test_what_is_described_and_not_run(layout, model, workload, message):
    assert problems(layout, model, **workload) == []
    assert message in problems(layout, model, to_run=True, **workload)[0].message


def test_uneven_stages_and_few_micro_batches_run():
    assert problems(Layout(dp=2, tp=2, pp=3, shard="full", stages=(2, 2, 0)), to_run=True) == []


@given(st.integers(1, 6), st.sampled_from([1, 2, 4]), st.integers(1, 4), st.integers(2, 24))
def test_the_degrees_suggested_for_other_devices_work(dp, tp, pp, devices):
    layout = Layout(dp=dp, tp=tp, pp=pp)
    found = problems(layout, devices=devices)
    assert bool(found) == (layout.ranks != devices)
    if found:
        suggested = {name: int(value) for name, value in re.findall(r"--(dp|tp|pp) (\d+)", found[0].hint)}
        assert problems(layout.replace(**suggested), devices=devices) == []
        assert f"--on {layout.ranks}xa100" in found[0].hint
