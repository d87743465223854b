"""Expert and context parallelism and offloaded state learn what a plain loop learns, alone and in products.

`test_families` compares every allowed family under each of the two axes.
"""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM

from shardwise import checkpoint
from shardwise.engine.build import build_engine
from shardwise.launcher.launch import LaunchConfig, launch
from shardwise.parallel import torch_private
from shardwise.spec.workload import Lora
from tests.parallel.reference import (
    LLAMA,
    TUNING,
    Case,
    assert_matches,
    batch,
    drive,
    error,
    expected,
    plain_loop,
    plain_model,
    run_cases,
)
from tests.parallel.test_families import CONFIGS
from tests.parallel.test_precision import peft_loop
from tests.parallel.test_state import hand_over, resumed, run_and_save
from tests.parallel.test_tensor_parallel import assert_each_matches

pytestmark = pytest.mark.filterwarnings("ignore:Model has `tie_word", "ignore:torch.distributed is disabled")
CPU = torch.device("cpu")
TIED = CONFIGS["qwen3"]
OPTIMIZER, WEIGHTS = {"offload": ("optimizer",)}, {"offload": ("weights",)}
MIXTRAL, BIASED, SHARED = CONFIGS["mixtral"], CONFIGS["gpt_oss"], CONFIGS["deepseek_v3"]
TWO, EIGHT = {"dp": 2, "ep": 2, "batch": 4}, {"ep": 2, "batch": 2}
SP = {"tp": 2, "sequence_parallel": True}
PLAIN = {
    "alone": Case(TWO | {"batch": 2}, MIXTRAL),
    "one row for two ranks": Case(TWO, MIXTRAL, rows=1),
    "zero-1": Case(TWO | {"shard": "optimizer"}, BIASED),
    "zero-2, deferred": Case(TWO | {"shard": "gradients", "batch": 2, "defer_reduce": True}, SHARED),
    "over tp": Case({"tp": 2, "ep": 2, "batch": 8}, BIASED),
    "a router outside the region": Case({**SP, "ep": 2, "batch": 8}, CONFIGS["gemma4_text"]),
    "latent experts": Case({**SP, "ep": 2, "batch": 8}, CONFIGS["nemotron_h"] | {"moe_latent_size": 16}),
    "ddp × sp × pp": Case({**EIGHT, **SP, "dp": 2, "pp": 2}, BIASED),
    "zero-1 × hsdp × tp": Case({**EIGHT, "dp": 4, "dp_replicate": 2, "tp": 2, "shard": "optimizer"}, SHARED),
    "zero-3 × sp × pp": Case({**EIGHT, **SP, "dp": 2, "pp": 2, "ep": 4, "shard": "full", "recompute": "full"}, MIXTRAL),
    "hsdp": Case({**EIGHT, "dp": 8, "dp_replicate": 2, "shard": "full", "loss": "chunked"}, MIXTRAL),
    "only experts have replicas": Case({"tp": 4, "pp": 2, "ep": 2, "batch": 4, "shard": "full"}, SHARED),
    "optimizer in ram": Case({**OPTIMIZER, "batch": 4}, TIED),
    "weights in ram": Case({**WEIGHTS, "batch": 4, "recompute": "full", "loss": "chunked"}, TIED),
    "in ram, without --shard": Case({**OPTIMIZER, "dp": 2}, TIED),
    "in ram, groups of one": Case({**OPTIMIZER, "dp": 2, "dp_replicate": 2}, TIED),
    "in ram × ep × sp × pp": Case({**OPTIMIZER, **EIGHT, **SP, "dp": 2, "pp": 2}, MIXTRAL),
    "in ram × hsdp × pp": Case({**WEIGHTS, "dp": 4, "dp_replicate": 2, "pp": 2, "batch": 1}, TIED),
}
_LORA = {"workload": {"lora": Lora(rank=2), "optimizer": "sgd"}, "tuning": TUNING.replace(lr=0.5), "steps": 3}
ADAPTED = {
    "lora": Case({**SP, "ep": 2, "batch": 8}, MIXTRAL, **_LORA),
    "lora, zero-3": Case({**EIGHT, "dp": 8, "shard": "full", "recompute": "full"}, MIXTRAL, **_LORA),
    "lora, in ram": Case({**WEIGHTS, "batch": 4}, MIXTRAL, **_LORA),
}


@pytest.fixture(scope="module")
def traces():
    return run_cases(PLAIN | ADAPTED)


@pytest.mark.parametrize("name", PLAIN)
def test_matches_a_plain_loop(name, traces):
    reference = expected(PLAIN[name])
    assert max(reference.norms) > TUNING.clip, "clipping would go untested"
    assert_matches(traces[name], reference)
    assert_each_matches(traces[name][0].gradients, reference.gradients)
    assert error(traces[name][0].start, plain_model(PLAIN[name]).state_dict()) == 0


@pytest.mark.parametrize("name", ADAPTED)
def test_lora_matches_peft(name, traces):
    assert any("experts" in key for key in traces[name][0].gradients)
    assert_matches(traces[name], peft_loop(ADAPTED[name], traces[name][0].start))


def favour_the_first_experts(model):
    model.model.layers[1].mlp.gate.e_score_correction_bias[:2] = 100
    return model


def edge_cases(rank, starved, nested, handed, folder):
    found = {"starved": []}
    for setup in starved:
        engine, rows = build_engine(setup, rank.device), []
        experts = favour_the_first_experts(engine.model).model.layers[1].mlp.experts
        experts.register_forward_pre_hook(lambda _, inputs, rows=rows: rows.append(int(inputs[2].count_nonzero())))
        found["starved"].append((drive(engine, 2), rows))
    with mock.patch.object(torch_private, "HAS_MESH_PER_PARAMETER", False):
        found["nested"] = drive(build_engine(nested, rank.device), 5)
    found["handed"] = hand_over(rank, handed, folder)
    engine = resumed(handed[0], rank.device, folder / str(len(handed) - 1))
    checkpoint.save(folder / "run", engine.model, engine.optimizer, step=len(handed))
    found["saved"] = engine.gather()
    engine = build_engine(handed[1].replace(weights="random"), rank.device)
    found["fresh"] = engine.gather()
    checkpoint.load(folder / "run", engine.model, engine.optimizer)
    found["after"] = engine.step(batch(len(handed))).loss
    return found


FOUR = {"dp": 4, "ep": 2}
STARVED = Case(FOUR, SHARED, steps=2)
HANDED = [
    FOUR | {"shard": "full"},
    {"dp": 2, "tp": 2, "ep": 2, "shard": "optimizer"},
    {"dp": 2, "tp": 2, **WEIGHTS},
    {"dp": 2, "pp": 2, "ep": 2, **OPTIMIZER},
]


@pytest.fixture(scope="module")
def edges(tmp_path_factory):
    folder, recomputed = tmp_path_factory.mktemp("axes"), FOUR | {"shard": "full", "recompute": "full"}
    starved = [replace(STARVED, layout=layout).setup() for layout in (FOUR, recomputed)]
    handed = [Case(layout, MIXTRAL).setup() for layout in HANDED]
    arguments = starved, Case(recomputed, MIXTRAL).setup(), handed, folder
    return folder, launch(edge_cases, *arguments, ranks=LaunchConfig(count=4, threads=1))


def test_ranks_that_receive_no_token_stay_in_step(edges):
    reference = plain_loop(favour_the_first_experts(plain_model(STARVED)), STARVED)
    for ranks in zip(*(rank["starved"] for rank in edges[1]), strict=True):
        traces, rows = zip(*ranks, strict=True)
        assert [any(each) for each in rows] == [True, False, True, False]
        assert_matches(traces, reference)


def test_experts_are_units_of_their_own_under_an_older_fsdp(edges):
    assert_matches([rank["nested"] for rank in edges[1]], expected(Case({}, MIXTRAL)))


def test_a_run_goes_on_across_the_axes_and_exports_whole(edges, tmp_path):
    folder, (found, *_) = edges
    steps, alone = len(HANDED), Case({"batch": 8, **OPTIMIZER}, MIXTRAL)
    reference = expected(replace(alone, steps=steps + 1))
    assert [*found["handed"], found["after"]] == pytest.approx(reference.losses, abs=1e-5)
    engine = build_engine(alone.setup(weights="random"), CPU)
    assert error(found["fresh"], engine.gather()) == 0, "fresh weights must not depend on the layout"
    checkpoint.load(folder / "run", engine.model, engine.optimizer)
    assert run_and_save(engine, [steps]) == pytest.approx(reference.losses[-1:], abs=1e-5)
    assert engine.evaluate(batch(99, rows=3)).loss == pytest.approx(reference.evaluation, abs=1e-5)
    checkpoint.convert(folder / "run", tmp_path / "whole")
    assert error(AutoModelForCausalLM.from_pretrained(tmp_path / "whole").state_dict(), found["saved"]) == 0


@pytest.mark.parametrize(("offload", "stay"), [(OPTIMIZER, True), (WEIGHTS, False)])
def test_gathered_weights_stay_through_a_step_unless_they_are_offloaded(offload, stay):
    engine, gathered = build_engine(Case({**offload, "batch": 4}, TIED).setup(), CPU), []
    layer = engine.model.model.layers[0].mlp.up_proj
    engine.on_phase = lambda _: gathered.append(type(layer.weight) is torch.nn.Parameter)
    engine.step(batch(0))
    assert gathered == [False, stay, stay, stay, False]  # before two forward and backward passes, and the update
    assert not torch.distributed.is_initialized(), "a single rank must leave no process group behind"


@pytest.mark.gpu
@pytest.mark.parametrize("offload", [OPTIMIZER, WEIGHTS])
def test_offloaded_state_leaves_the_gpu(offload, tmp_path):
    case, device = Case({**offload, "batch": 4}, LLAMA), torch.device("cuda", 0)
    engine = build_engine(case.setup(), device)
    assert_matches([drive(engine, case.steps)], expected(case), gradients=1e-4, figures=1e-3)
    checkpoint.save(tmp_path, engine.model, engine.optimizer, step=case.steps)
    other = build_engine(case.setup(weights="random"), device)
    checkpoint.load(tmp_path, other.model, other.optimizer)
    assert other.backward(batch(7)).item() == pytest.approx(engine.backward(batch(7)).item(), abs=1e-5)
    for part, tensors in engine.held_tensors().items():
        assert {tensor.device.type for tensor in tensors} == {"cpu"}, part
