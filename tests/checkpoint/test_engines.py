"""`checkpoint.save` and `load` take the engines of `parallelize`, and the folders of `train`."""

import json

import pytest
import torch
import transformers

import shardwise
from shardwise import Settings, Tuning
from tests.parallel.reference import LLAMA, batch, saved
from tests.training.runs import train_args, write_inputs

TUNING = Tuning(lr=0.01)


def losses(engine, steps):
    return [engine.step(batch(step).input_ids).loss for step in steps]


def test_an_engine_is_saved_and_goes_on_under_another_layout(tmp_path):
    folder = saved(json.dumps(LLAMA))
    pairs = [
        (Settings(dp=2, shard="optimizer", precision="bf16-master"),) * 2,
        (Settings(dp=2, shard="full"), Settings(tp=2)),
        (Settings(pp=2, lora=2), Settings(dp=2, shard="full", lora=2)),
    ]

    def loop():
        outcomes = []
        for index, settings in enumerate(pairs):
            first, second = (shardwise.parallelize(folder, each, tuning=TUNING) for each in settings)
            losses(first, [0, 1])
            shardwise.checkpoint.save(tmp_path / str(index), first.model, first.optimizer, step=2)
            assert shardwise.checkpoint.load(tmp_path / str(index), second.model, second.optimizer).step == 2
            outcomes.append((losses(first, [2, 3]), losses(second, [2, 3])))
        return outcomes

    for unbroken, resumed in shardwise.launch(loop, on="2xcpu")[0]:
        assert resumed == pytest.approx(unbroken, abs=1e-5)
    assert shardwise.checkpoint.verify(tmp_path / "0").ok


def test_a_run_of_train_goes_on_in_a_loop_of_ones_own(cli, tmp_path):
    inputs = write_inputs(tmp_path)
    assert cli(*train_args(inputs, tmp_path / "run", "--on cpu --seq 16 --steps 2 --lr 0.01")).status == 0
    model = transformers.AutoModelForCausalLM.from_pretrained(inputs / "model")
    optimizer = torch.optim.AdamW(model.parameters())
    assert shardwise.checkpoint.load(tmp_path / "run", model, optimizer).step == 2

    engine = shardwise.parallelize(inputs / "model")
    shardwise.checkpoint.load(tmp_path / "run", engine.model, engine.optimizer)
    stored = engine.state()["optimizer"]
    for name, parameter in model.named_parameters():
        own = optimizer.state[parameter]
        assert own["step"] == 2 and own["exp_avg_sq"].sum() > 0
        assert torch.equal(own["exp_avg"], stored[name]["exp_avg"])


@pytest.mark.parametrize(
    ("layers", "targets", "name"), [(2, None, "layers.2"), (4, "q_proj", "v_proj")], ids=["blocks", "adapters"]
)
def test_a_step_with_more_than_the_engine_holds_is_refused(tmp_path, layers, targets, name):
    def engine(layers, targets):
        model = shardwise.ModelRef(name="tiny-llama", overrides={"num_hidden_layers": layers})
        return shardwise.parallelize(model, Settings(lora=targets and 2, lora_targets=targets), from_scratch=True)

    larger, smaller = engine(4, targets and "q_proj,v_proj"), engine(layers, targets)
    shardwise.checkpoint.save(tmp_path, larger.model, step=1)
    with pytest.raises(shardwise.InputError, match=name):
        shardwise.checkpoint.load(tmp_path, smaller.model)
