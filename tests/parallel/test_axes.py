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
from shardwise.engine.micro_batches import Batch
from shardwise.launcher.launch import LaunchConfig, launch
from shardwise.models.read import model_from_config
from shardwise.parallel import torch_private
from shardwise.search.validity.runnable import unsupported_layout
from shardwise.spec.layout import Layout
from shardwise.spec.workload import Lora, Workload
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
from tests.parallel.test_families import CONFIGS, UNDESCRIBED
from tests.parallel.test_packing import OTHERS, chats, plain
from tests.parallel.test_precision import peft_loop
from tests.parallel.test_state import hand_over, resumed, run_and_save
from tests.parallel.test_tensor_parallel import assert_each_matches

pytestmark = pytest.mark.filterwarnings("ignore:Model has `tie_word", "ignore:torch.distributed is disabled")
CPU = torch.device("cpu")
TIED = CONFIGS["qwen3"]
SIX_HEADS = CONFIGS["gemma2"] | {"hidden_size": 48, "num_attention_heads": 6}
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
    "cp": Case({"cp": 2, "batch": 4}, TIED, {"attention": "sdpa"}),
    "cp, zero-1, recomputed sinks": Case({"cp": 2, "shard": "optimizer", "recompute": "attention", "batch": 4}, BIASED),
    "cp 8: more ranks than heads, and a length that they do not divide": Case({"cp": 8, "batch": 8}, BIASED),
    "cp 4 × zero-3: heads that do not divide": Case({"cp": 4, "dp": 2, "batch": 4, "shard": "full"}, SIX_HEADS),
    "cp × sp × pp": Case({"cp": 2, **SP, "pp": 2, "batch": 4, "shard": "full", "loss": "chunked"}, TIED),
    "cp × ep × hsdp": Case(
        {"cp": 2, "dp": 4, "dp_replicate": 2, "ep": 4, "shard": "full", "recompute": "full"}, MIXTRAL
    ),
    "cp × ep × tp × ddp": Case({"cp": 2, "dp": 2, "tp": 2, "ep": 4, "batch": 4}, SHARED),
    "optimizer in ram": Case({**OPTIMIZER, "batch": 4}, TIED),
    "weights in ram": Case({**WEIGHTS, "batch": 4, "recompute": "full", "loss": "chunked"}, TIED),
    "in ram, undescribed": Case({**WEIGHTS, "batch": 4}, UNDESCRIBED),
    "in ram, without --shard": Case({**OPTIMIZER, "dp": 2}, TIED),
    "in ram, groups of one": Case({**OPTIMIZER, "dp": 2, "dp_replicate": 2}, TIED),
    "in ram × ep × sp × pp": Case({**OPTIMIZER, **EIGHT, **SP, "dp": 2, "pp": 2}, MIXTRAL),
    "in ram × cp × hsdp × pp": Case({**WEIGHTS, "dp": 2, "dp_replicate": 2, "cp": 2, "pp": 2}, TIED),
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


def ragged_batches():
    """Rows of 39 tokens, which neither 2 nor 4 ranks divide."""
    packed, ids = chats(width=39), chats((39, 39), 39).input_ids
    left = Batch(*(part.flip(1) for part in packed))
    left = left._replace(labels=left.labels.masked_fill(left.attention_mask.cumsum(1) == 1, -100))
    return {"packed": packed, "padded on the left": left, "full": Batch(ids, ids)}


def on_ragged_batches(engine):
    found = {}
    for name, rows in ragged_batches().items():
        found[name] = engine.backward(rows).item(), engine.gather("gradients")
        engine.update(lr=0.0)
    return found


def edge_cases(rank, ragged, starved, nested, handed, folder):
    found = {name: on_ragged_batches(build_engine(setup, rank.device)) for name, setup in ragged.items()}
    found["starved"] = []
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
CP, SDPA = {"cp": 4, "batch": 4}, {"attention": "sdpa", "seq": 39}
_LONG_ROPE = OTHERS["longrope"] | {"original_max_position_embeddings": 39}  # one more position would switch its tables
RAGGED = {
    "windows": Case(CP | {"recompute": "attention"}, CONFIGS["mistral"], SDPA),
    "sinks and a router loss": Case(CP | {"ep": 2, "shard": "full"}, BIASED, {"seq": 39}),
    "latent attention": Case({**SP, "cp": 2, "recompute": "full", "loss": "chunked"}, SHARED, SDPA),
    "a full table of positions": Case({"cp": 2, "pp": 2}, CONFIGS["gpt2"] | {"n_positions": 39}, SDPA),
    "positions from the mask": Case({"cp": 2, "dp": 2}, CONFIGS["opt"], SDPA),
    "tables that follow the length": Case(CP, _LONG_ROPE, SDPA),
    "switched tables": Case(CP, OTHERS["longrope"], SDPA),
}
STARVED = Case(FOUR, SHARED, steps=2)
HANDED = [
    FOUR | {"shard": "full"},
    {"dp": 2, "tp": 2, "ep": 2, "shard": "optimizer"},
    {"cp": 2, "tp": 2, **WEIGHTS},
    {"cp": 2, "dp": 2, "shard": "optimizer"},
    {"dp": 2, "pp": 2, "ep": 2, **OPTIMIZER},
]


@pytest.fixture(scope="module")
def edges(tmp_path_factory):
    folder, recomputed = tmp_path_factory.mktemp("axes"), FOUR | {"shard": "full", "recompute": "full"}
    starved = [replace(STARVED, layout=layout).setup() for layout in (FOUR, recomputed)]
    handed = [Case(layout, MIXTRAL).setup() for layout in HANDED]
    ragged = {name: case.setup() for name, case in RAGGED.items()}
    arguments = ragged, starved, Case(recomputed, MIXTRAL).setup(), handed, folder
    return folder, launch(edge_cases, *arguments, ranks=LaunchConfig(count=4, threads=1))


@pytest.mark.parametrize("name", RAGGED)
def test_packed_padded_and_odd_rows_are_divided(name, edges):
    for kind, rows in ragged_batches().items():
        (loss, gradients), (plain_loss, plain_gradients) = edges[1][0][name][kind], plain(RAGGED[name].config, rows)
        assert loss == pytest.approx(plain_loss, abs=1e-5), kind
        assert error(gradients, plain_gradients) < 1e-5, kind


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


@pytest.mark.parametrize(
    ("config", "workload", "layout", "cause"),
    [
        (CONFIGS["llama4_text"], {}, TWO, "every expert"),
        (CONFIGS["llama4"], {}, {"cp": 2}, "count positions"),
        (CONFIGS["bloom"], {}, {"cp": 2}, "attention function"),
        (LLAMA | {"is_causal": False}, {}, {"cp": 2}, "not causal"),
        (MIXTRAL, {"optimizer": "adafactor"}, TWO, "--ep 2 divides them"),
        (LLAMA, {"optimizer": "adafactor"}, {"dp": 2, **OPTIMIZER}, "--offload optimizer divides them"),
        (LLAMA, {"quantize": "int8", "lora": Lora(rank=2)}, WEIGHTS, "--offload weights cannot"),
    ],
)
def test_what_cannot_run_is_refused_with_what_would(config, workload, layout, cause):
    workload = Workload(task="train", seq=12, precision="fp32", **workload)
    [problem] = unsupported_layout(model_from_config(config), workload, Layout(**layout))
    assert cause in problem.message and problem.hint.startswith("use --")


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
