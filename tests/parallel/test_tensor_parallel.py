"""Each kind of layer that tensor parallelism cuts, in products with the other splits, on real ranks.

`test_families` compares every allowed family under tensor parallelism alone.
"""

import pytest
import torch

from shardwise import checkpoint
from shardwise.engine.build import build_engine
from shardwise.engine.micro_batches import Batch
from shardwise.launcher.launch import LaunchConfig, launch
from shardwise.modeling.lora import stored_name
from shardwise.spec.workload import Lora
from tests.parallel.reference import TUNING, Case, assert_matches, batch, error, expected, plain_model, run_cases
from tests.parallel.test_families import CONFIGS
from tests.parallel.test_precision import peft_loop
from tests.parallel.test_state import hand_over, resumed, run_and_save

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled", "ignore:Model has `tie_word")
CPU = torch.device("cpu")
KINDS = {
    "packed": CONFIGS["phi3"],
    "norms over heads": CONFIGS["olmo2"],
    "experts and a router loss": CONFIGS["mixtral"],
    "experts with biases": CONFIGS["gpt_oss"],
    "latent attention and shared experts": CONFIGS["deepseek_v3"],
}
TP, SP = {"tp": 2, "batch": 8}, {"tp": 2, "batch": 8, "sequence_parallel": True}
PRODUCTS = {
    "fsdp": {**TP, "dp": 2, "shard": "full", "recompute": "full"},
    "pipeline": {**SP, "pp": 2, "batch": 4, "recompute": "attention", "loss": "chunked"},
}
VARIANTS = {
    "biased shared experts, no query bottleneck": CONFIGS["deepseek_v2"]
    | {"mlp_bias": True, "attention_bias": True, "q_lora_rank": None},
    "head norms beside shared experts": CONFIGS["glm4_moe"] | {"use_qk_norm": True, "attention_bias": True},
}
PLAIN = {
    f"{kind}: {name}": Case(layout, config, steps=2)
    for kind, config in KINDS.items()
    for name, layout in PRODUCTS.items()
}
PLAIN |= {name: Case(SP, config, steps=2) for name, config in VARIANTS.items()}
_ALIBI = {"new_decoder_architecture": False, "num_kv_heads": 4, "multi_query": False, "alibi": True}
# In 5.17 the reference stays with SDPA, and Falcon's eager attention gives another result.
PLAIN["alibi within the mask"] = Case(SP, CONFIGS["falcon"] | _ALIBI, {"attention": "sdpa"}, steps=2)
PLAIN["four ranks"] = Case({**SP, "tp": 4}, CONFIGS["deepseek_v3"], steps=2)
# One factor starts at zero, so only the later steps show the other's gradient. Adam would blow up their rounding.
_LORA = {"workload": {"lora": Lora(rank=2), "optimizer": "sgd"}, "tuning": TUNING.replace(lr=0.5), "steps": 3}
ADAPTED = {f"{kind}: lora": Case(TP, config, **_LORA) for kind, config in KINDS.items()}
ADAPTED["experts: lora, fsdp"] = Case(
    {**SP, "dp": 2, "shard": "full", "recompute": "full"}, CONFIGS["mixtral"], **_LORA
)
ADAPTED |= {f"{name}: lora": Case(SP, CONFIGS[name], **_LORA) for name in ("qwen3_5", "nemotron_h")}
ADAPTED["an MLP within the block: lora"] = Case(SP, CONFIGS["opt"], **_LORA)


@pytest.fixture(scope="module")
def traces():
    return run_cases(PLAIN | ADAPTED)


def assert_each_matches(ours, theirs, within=1e-4):
    """Hold each tensor to its own size, so that a router's small gradient cannot hide beside a large one."""
    floor = 1e-3 * max(value.abs().max() for value in theirs.values())
    for name, value in theirs.items():
        assert (ours[name] - value).abs().max() < within * max(value.abs().max(), floor), name


@pytest.mark.parametrize("name", PLAIN)
def test_matches_a_plain_loop(name, traces):
    reference = expected(PLAIN[name])
    assert_matches(traces[name], reference)
    assert_each_matches(traces[name][0].gradients, reference.gradients)
    assert error(traces[name][0].start, plain_model(PLAIN[name]).state_dict()) == 0


@pytest.mark.parametrize("name", ADAPTED)
def test_lora_matches_peft(name, traces):
    reference = peft_loop(ADAPTED[name], traces[name][0].start)
    assert_matches(traces[name], reference)
    ours = traces[name][0]
    theirs = {stored_name(key.removeprefix("base_model.model.")): value for key, value in reference.weights.items()}
    moves = ({key: each[key] - ours.start[key] for key in reference.gradients} for each in (ours.weights, theirs))
    assert_each_matches(*moves, within=1e-3)


@pytest.mark.parametrize("family", ["phi3", "mixtral"])
def test_packed_weights_go_on_under_other_layouts_through_torchs_checkpoints(family, tmp_path):
    layouts = [{**TP, "dp": 2, "shard": shard} for shard in ("full", "optimizer")] + [{"dp": 4}, {**TP, "pp": 2}]
    cases = [Case(layout, CONFIGS[family]) for layout in layouts]
    losses = launch(hand_over, [case.setup() for case in cases], tmp_path, ranks=LaunchConfig(count=4))[0]
    whole = Case({"batch": 8}, CONFIGS[family])
    losses += run_and_save(resumed(whole.setup(), CPU, tmp_path / "3"), [4])
    assert losses == pytest.approx(expected(whole).losses, abs=1e-5)


def save_and_reload(rank, setups, folder):
    found = []
    for index, setup in enumerate(setups):
        fresh = build_engine(setup.replace(weights="random"), rank.device)
        engine, start = build_engine(setup, rank.device), fresh.gather()
        engine.step(batch(0))
        checkpoint.save(folder / str(index), engine.model, engine.optimizer, step=1)
        checkpoint.load(folder / str(index), fresh.model, fresh.optimizer)
        found.append(
            (start, engine.gather(), [each.step(batch(step)).loss for each in (engine, fresh) for step in (1, 2)])
        )
    return found


def test_what_two_ranks_save_loads_whole_and_exports(tmp_path):
    from transformers import AutoModelForCausalLM

    configs = [*KINDS.values(), CONFIGS["nemotron_h"], CONFIGS["qwen3_5_text"]]
    setups = [Case(TP, config).setup() for config in configs]
    found = launch(save_and_reload, setups, tmp_path, ranks=LaunchConfig(count=2))[0]
    for index, (setup, (start, weights, losses)) in enumerate(zip(setups, found, strict=True)):
        assert losses[:2] == losses[2:]
        whole = build_engine(setup.replace(layout=setup.layout.replace(tp=1), weights="random"), CPU)
        assert error(start, whole.gather()) == 0, "fresh weights must not depend on the layout"
        checkpoint.load(tmp_path / str(index), whole.model, whole.optimizer)
        assert [whole.step(batch(step)).loss for step in (1, 2)] == pytest.approx(losses[:2], abs=1e-5)
        checkpoint.convert(tmp_path / str(index), tmp_path / f"export-{index}")
        assert error(AutoModelForCausalLM.from_pretrained(tmp_path / f"export-{index}").state_dict(), weights) == 0


def edge_cases(rank, odd, jittered, master):
    ids = batch(0).input_ids[:, :11]
    losses = [build_engine(setup, rank.device).step(Batch(ids)).loss for setup in (odd, master)]
    routed = []
    for setup in jittered:
        engine = build_engine(setup, rank.device)
        engine.model.model.layers[0].mlp.gate.register_forward_hook(lambda _, __, out: routed.append(out[0].detach()))
        engine.backward(Batch(ids))
    return losses, routed


def test_padding_and_jitter_leave_the_routing_alike_on_all_ranks():
    case, noisy = Case(SP, CONFIGS["mixtral"]), CONFIGS["mixtral"] | {"router_jitter_noise": 0.1}
    jittered = [setup.setup() for setup in (case, Case(SP, noisy), Case(TP, noisy | {"attention_dropout": 0.1}))]
    master = Case(SP, CONFIGS["mixtral"], {"precision": "bf16-master"}).setup()
    (losses, ours), (_, peers) = launch(edge_cases, case.setup(), jittered, master, ranks=LaunchConfig(count=2))
    ids = batch(0).input_ids[:, :11]  # an odd length, whose padding the router loss must not count
    loss = plain_model(case)(input_ids=ids, labels=ids).loss.item()
    assert losses == [pytest.approx(loss, abs=1e-5), pytest.approx(loss, abs=0.02)]
    assert all(map(torch.equal, ours, peers))
    assert not torch.allclose(ours[0], ours[1], atol=1e-3), "there was no jitter"
