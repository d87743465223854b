"""Fresh weights, and state that outlives its layout."""

from dataclasses import replace

import pytest
import torch
import torch.distributed.checkpoint as dcp

from shardwise.engine.build import build_engine
from shardwise.launcher.launch import LaunchConfig, launch
from shardwise.models.read import model_from_config
from shardwise.spec.workload import Lora
from tests.parallel.reference import LLAMA, TIED, TUNING, Case, batch, error, expected
from tests.parallel.test_families import CONFIGS

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
CPU = torch.device("cpu")
FOUR = [
    {"dp": 2, "tp": 2, "shard": "full"},
    {"dp": 2, "tp": 2, "shard": "optimizer"},
    {"dp": 2, "pp": 2, "shard": "optimizer", "schedule": "interleaved", "virtual_stages": 2},
    {"tp": 2, "pp": 2, "sequence_parallel": True},
    {"dp": 4, "dp_replicate": 2, "shard": "full"},
    {"dp": 4, "dp_replicate": 2, "shard": "optimizer"},
]


def run_and_save(engine, steps, folder=None):
    losses = [engine.step(batch(step)).loss for step in steps]
    if folder:
        dcp.save(engine.state(), checkpoint_id=folder)
    return losses


def resumed(setup, device, folder):
    engine = build_engine(setup if setup.workload.lora else setup.replace(weights="blank"), device)
    state = engine.state()
    dcp.load(state, checkpoint_id=folder)
    engine.load_state(state)
    return engine


def hand_over(rank, setups, folder):
    """Each layout takes one step from the checkpoint of the one before."""
    losses = []
    for step, setup in enumerate(setups):
        engine = resumed(setup, rank.device, folder / str(step - 1)) if step else build_engine(setup, rank.device)
        losses += run_and_save(engine, [step], folder / str(step))
    return losses


def test_a_run_goes_on_under_any_other_layout(tmp_path):
    losses = launch(hand_over, [Case(layout).setup() for layout in FOUR], tmp_path, ranks=LaunchConfig(count=4))[0]
    engine = resumed(Case({}).setup(), CPU, tmp_path / str(len(FOUR) - 1))
    reference = expected(Case({}, steps=len(FOUR) + 1))
    assert losses + run_and_save(engine, [len(FOUR)]) == pytest.approx(reference.losses, abs=1e-5)
    assert engine.evaluate(batch(99, rows=3)).loss == pytest.approx(reference.evaluation, abs=1e-5)
    state = engine.state()
    assert set(state["model"]) == set(state["optimizer"]) == set(reference.weights) - {"lm_head.weight"}
    assert engine.aliases == {"lm_head.weight": "model.embed_tokens.weight"}


def interrupt(rank, setups, folder):
    outcomes = []
    for index, setup in enumerate(setups):
        whole = build_engine(setup, rank.device)
        run_and_save(whole, [0, 1], folder / str(index))
        engines = whole, resumed(setup, rank.device, folder / str(index))
        outcomes.append([(run_and_save(engine, [2, 3]), engine.gather()) for engine in engines])
    return outcomes


def test_resuming_is_bit_identical_with_dropout(tmp_path):
    case = Case({}, {**TIED, "attention_dropout": 0.1}, tuning=TUNING.replace(loss_scale=2.0**20))
    cases = [
        replace(case, layout={"pp": 2}),
        replace(case, layout={"dp": 2, "shard": "optimizer"}, workload={"precision": "bf16-master"}),
        replace(case, layout={"tp": 2}, workload={"precision": "fp16-true"}, tuning=TUNING.replace(loss_scale=2.0**19)),
        replace(case, layout={"dp": 2, "shard": "full"}, workload={"lora": Lora(rank=2, dropout=0.1)}),
        replace(case, layout={"pp": 2}, workload={"optimizer": "adafactor"}),
        replace(case, layout={"dp": 2, "shard": "full"}, config=CONFIGS["deepseek_v3"]),
    ]
    outcomes = launch(interrupt, [case.setup() for case in cases], tmp_path, ranks=LaunchConfig(count=2))[0]
    for (losses, weights), (losses_after, weights_after) in outcomes:
        assert losses_after == losses and error(weights_after, weights) == 0
    assert outcomes[0][0][0] != pytest.approx(expected(Case({})).losses[2:4], abs=1e-4), "nothing was dropped"


def test_8_bit_adam_follows_adam_and_resumes(tmp_path):
    pytest.importorskip("bitsandbytes")
    case = Case({"batch": 8}, {**LLAMA, "intermediate_size": 128}, {"optimizer": "adamw-8bit"}, steps=4)
    [[(whole, after)]] = launch(interrupt, [case.setup()], tmp_path, ranks=LaunchConfig())
    assert after[0] == whole[0] and error(after[1], whole[1]) == 0
    assert whole[0] == pytest.approx(expected(replace(case, workload={})).losses[2:], abs=1e-2)


@pytest.mark.parametrize("optimizer", ["adamw", "adam", "sgd", "sgd-momentum", "rmsprop", "adagrad", "adafactor"])
def test_asking_for_the_state_changes_nothing(optimizer):
    setup = Case({"batch": 8}, LLAMA, {"optimizer": optimizer}).setup()
    asked, untouched = build_engine(setup, CPU), build_engine(setup, CPU)
    asked.state()
    assert run_and_save(asked, [0, 1]) == run_and_save(untouched, [0, 1])
    assert error(asked.gather(), untouched.gather()) == 0


def fresh(rank, setups):
    return [build_engine(setup, rank.device).gather() for setup in setups]


def test_fresh_weights_depend_on_the_seed_and_not_on_the_layout():
    setups = [Case(layout, workload={"lora": Lora(rank=2)}).setup(weights="random") for layout in [{}, *FOUR]]
    alone = build_engine(setups[0], CPU).gather()
    for weights in launch(fresh, setups[1:], ranks=LaunchConfig(count=4))[0]:
        assert set(weights) == set(alone) and error(weights, alone) == 0
    assert error(build_engine(setups[0].replace(tuning=TUNING.replace(seed=1)), CPU).gather(), alone) > 0.01
    assert not torch.equal(*(alone[f"model.layers.{i}.mlp.up_proj.weight"] for i in (0, 1)))


_T5 = {"model_type": "t5", "d_model": 32, "d_ff": 48, "d_kv": 8, "num_layers": 2, "num_heads": 4, "vocab_size": 101}
_BERT = {**LLAMA, "model_type": "bert", "num_hidden_layers": 2}
FRESH = CONFIGS | {"t5": {**_T5, "decoder_start_token_id": 0}, "bert": _BERT}


@pytest.mark.parametrize("family", FRESH)
def test_fresh_weights_are_drawn_as_transformers_draws_them(family):
    setup = Case({}).setup(weights="random", model=model_from_config(FRESH[family]))
    engine = build_engine(setup, CPU)
    torch.manual_seed(0)
    theirs = type(engine.model)(engine.model.config).state_dict()
    for name, ours in engine.gather().items():
        ours, spread = ours.float(), theirs[name].float().std(correction=0).item()
        widest = max(spread, ours.std(correction=0).item())  # four values can lie close by chance
        if ours.numel() == 1 and ".gate_" in name:  # one drawn value has no spread of its own
            widest = engine.model.config.get_text_config().initializer_range
        slack = 6 * widest / ours.numel() ** 0.5 + 1e-7
        assert ours.std(correction=0).item() == pytest.approx(spread, abs=slack), name
        assert ours.mean().item() == pytest.approx(theirs[name].float().mean().item(), abs=slack), name
    assert not engine.step(batch(0, rows=2)).skipped
