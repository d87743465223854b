import itertools
import json
import math
import shutil

import numpy as np
import pytest
import torch
import transformers

import shardwise
from shardwise.checkpoint.store.saved_step import SavedStep
from shardwise.training import loop, run
from shardwise.training.demo import write_byte_tokenizer
from tests import tiny
from tests.training.runs import SEQ, log_of, plain_loop, saved_steps

SMALL = f"--on cpu --seq {SEQ} --global-batch 4"
RATES = [0.005, 0.01, 0.01, 0.0075, 0.0025]  # two steps up, then a cosine over three


@pytest.fixture(scope="module")
def reference(inputs):
    model = tiny.build()
    return model, *plain_loop(model, np.load(inputs / "ids.npy"), batch=12, rates=RATES, seed=7)


@pytest.mark.parametrize(
    "layout", ["--on cpu --batch 4", "--on 2xcpu --dp 2 --shard full", "--on 2xcpu --pp 2", "--on 2xcpu --tp 2"]
)
def test_a_run_learns_what_a_plain_loop_learns(train, inputs, reference, tmp_path, layout):
    """Five steps of 12 go past the end of the 50 samples."""
    model, losses, norms = reference
    flags = f"{layout} --seq {SEQ} --global-batch 12 --steps 5 --lr 0.01 --warmup 2 --decay cosine --seed 7"
    result = train(tmp_path, flags, "--eval-data", inputs / "valid.npy").json
    assert result["first_step"] == 1
    assert result["learning_rates"] == pytest.approx(RATES)
    assert result["losses"] == pytest.approx(losses, abs=1e-4)
    assert result["grad_norms"] == pytest.approx(norms, abs=1e-4)

    windows = torch.from_numpy(np.load(inputs / "valid.npy")).split(SEQ)
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    for each in (model, exported):
        total = sum(each(ids[None], labels=ids[None]).loss.item() * (len(ids) - 1) for ids in windows)
        loss = total / sum(len(ids) - 1 for ids in windows)
        assert result["validations"] == [
            pytest.approx({"step": 5, "loss": loss, "perplexity": math.exp(loss)}, rel=1e-4)
        ]

    predicted = [d["peak_bytes"] for d in result["prediction"]["devices"] for _ in range(d["ranks"])]
    assert predicted == pytest.approx(result["runs"][0]["peak_bytes"], rel=0.05)


def test_hsdp_trains_from_the_command_and_keeps_its_groups_on_resuming(train, tmp_path):
    flags = "--on 4xcpu:1GiB --dp 4 --dp-replicate 2 --shard full --seq 16 --global-batch 8 --lr 0.01"
    first = train(tmp_path / "hsdp", f"{flags} --steps 2").json
    rest = train(tmp_path / "hsdp", "--resume --steps 3").json
    alone = train(tmp_path / "alone", "--on cpu --seq 16 --global-batch 8 --lr 0.01 --steps 3").json
    assert rest["prediction"]["layout"]["dp_replicate"] == 2
    assert first["losses"] + rest["losses"] == pytest.approx(alone["losses"], abs=1e-4)


def test_the_gate_tells_runs_of_other_layouts_apart(train, tmp_path):
    golden, run = (train(tmp_path / what, f"{SMALL} --steps 1 --recompute {what}").json for what in ("none", "full"))
    assert shardwise.gate(golden, run).summary == "recompute was none and is full"


def test_the_logs_hold_what_the_result_holds(train, inputs, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    done = train(tmp_path, f"{SMALL} --steps 4 --eval-every 2 --peak-tflops 1", "--eval-data", inputs / "valid.npy")
    result, log = done.json, log_of(tmp_path)
    steps = [line for line in log if "loss" in line]
    assert [(line["loss"], line["grad_norm"]) for line in steps] == list(
        zip(result["losses"], result["grad_norms"], strict=True)
    )
    assert [(line["step"], line["eval_loss"]) for line in log if "eval_loss" in line] == [
        (validation["step"], validation["loss"]) for validation in result["validations"]
    ]
    flops = result["prediction"]["flops_per_token"]
    assert steps[-1]["mfu"] == pytest.approx(4 * SEQ / steps[-1]["step_seconds"] * flops / 1e12)
    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [point.value for point in board.Scalars("train/loss")] == pytest.approx(result["losses"])
    assert [point.step for point in board.Scalars("eval/perplexity")] == [2, 4]
    assert f"step 4/4  loss {result['losses'][-1]:.3f}" in done.err


def test_one_step_is_enough_for_the_peak_and_two_for_the_speed(train, tmp_path):
    one, two, five = (train(tmp_path / f"{steps}", f"{SMALL} --steps {steps}").json for steps in (1, 2, 5))
    assert one["runs"][0]["peak_bytes"] == two["runs"][0]["peak_bytes"] == five["runs"][0]["peak_bytes"]
    assert one["runs"][0]["peak_bytes"][0] == pytest.approx(one["prediction"]["peak_bytes"], rel=0.05)
    assert ["warming up" in " ".join(result["notes"]) for result in (one, two)] == [True, False]
    assert len(five["runs"][0]["samples_seconds"]) == 4


@pytest.mark.parametrize(
    ("layout", "every", "total", "real"),
    [("--dp 2 --stack transformers", 1, 1024, 768), ("--dp 2", 5, 768, 768), ("--pp 2", 5, 384, 384)],
)
def test_tokens_per_second_count_every_micro_batch_once(train, tmp_path, monkeypatch, layout, every, total, real):
    def run_with_fake_clock(rank, task):

        seconds = itertools.count()
        loop.now = lambda device: next(seconds)  # read as a step begins and as it ends
        return loop.run_rank(rank, task)

    monkeypatch.setattr(run, "run_rank", run_with_fake_clock)
    np.save(tmp_path / "short.npy", np.ones((8, 24), int))  # a quarter of each sample is padding
    flags = (
        f"--on 2xcpu {layout} --batch 2 --seq 32 --grad-accum 8 --steps 5 --log-every {every} --set num_hidden_layers=2"
    )
    result = train(tmp_path / "run", f"{flags} --from-scratch", data=tmp_path / "short.npy").json
    names = ("tokens_per_second", "tokens_per_second_per_device", "real_tokens_per_second")
    assert [[line[name] for name in names] for line in log_of(tmp_path / "run")] == [[total, total / 2, real]] * (
        5 // every
    )
    assert (result["runs"][0]["tokens_per_second"], result["real_tokens_per_second"]) == (total, real)


def test_missing_weights_never_become_random_ones(train, tmp_path):
    bare = tiny.write_config(tmp_path / "bare")
    assert "--from-scratch" in train(tmp_path / "run", SMALL, model=bare, status=2).err
    (tmp_path / "a.txt").write_text("Some text.")
    refused = train(tmp_path / "run", f"{SMALL} --from-scratch", model=bare, data=tmp_path / "a.txt", status=2)
    assert "has no tokenizer" in refused.err

    result = train(tmp_path / "run", f"{SMALL} --from-scratch --lr 0.01", model=bare).json
    assert len(result["losses"]) == 13  # one epoch
    assert result["losses"][0] == pytest.approx(math.log(256), abs=0.1)
    assert result["losses"][-1] < math.log(128)  # only 64 of the ids occur
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "run").num_parameters() == 180_800


@pytest.mark.parametrize("flags", ["--lr 1e30", "--lr 1e39 --optimizer sgd --optimizer-impl fused"])
def test_a_run_that_diverges_stops_and_saves_nothing_that_is_not_finite(train, tmp_path, flags):
    failed = train(tmp_path, f"{SMALL} --steps 9 --save-every 1 {flags}", status=4)
    assert "the run is stopped" in failed.err
    assert saved_steps(tmp_path) in ([], [1])
    for folder in tmp_path.glob("step-*"):
        assert all(tensor.read().isfinite().all() for tensor in SavedStep(folder).tensors.values())
    assert not (tmp_path / "model.safetensors").exists()


def test_fp16_skips_the_steps_that_overflow_and_goes_on(train, tmp_path):
    result = train(tmp_path, f"{SMALL} --precision fp16-mixed --loss-scale {2**21} --steps 6").json
    skipped = result["grad_norms"].count(None)
    assert 0 < skipped < 6
    assert log_of(tmp_path)[-1]["loss_scale"] == 2 ** (21 - skipped)


def test_an_fp16_run_that_learns_nothing_does_not_finish(train, tmp_path):
    failed = train(tmp_path, f"{SMALL} --precision fp16-mixed --loss-scale {2**40} --steps 3", status=4)
    assert "every step overflowed" in failed.err and not (tmp_path / "model.safetensors").exists()


def test_gradients_that_stay_nan_stop_an_fp16_run_at_the_least_scale(train, tmp_path, monkeypatch):
    forward = transformers.models.llama.modeling_llama.LlamaMLP.forward

    def with_nan_gradient(self, x):
        return forward(self, x) + (x - x).sqrt()  # adds zero, whose slope is infinite

    monkeypatch.setattr(transformers.models.llama.modeling_llama.LlamaMLP, "forward", with_nan_gradient)
    failed = train(tmp_path, f"{SMALL} --precision fp16-mixed --loss-scale 8 --steps 50", status=4)
    assert "the gradients are not finite at step 3" in failed.err


def test_a_run_that_will_not_fit_is_stopped_before_loading(train, tmp_path):
    flags = f"--on cpu:1MiB --seq {SEQ} --global-batch 4 --steps 1"
    assert train(tmp_path / "run", flags, status=1).json["fits"] is False
    assert not (tmp_path / "run").exists()
    assert len(train(tmp_path / "run", f"{flags} --force").json["losses"]) == 1


def test_an_encoder_is_refused(train, tmp_path):
    bert = {"model_type": "bert", "hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1, "vocab_size": 64}
    model = tiny.write_config(tmp_path / "bert", bert)
    assert "is not a decoder" in train(tmp_path / "run", f"{SMALL} --from-scratch", model=model, status=2).err


def test_lora_on_chats_leaves_adapters_that_peft_loads(tmp_path):
    import peft

    base = tiny.build(vocab_size=257)
    base.save_pretrained(tmp_path / "base")
    write_byte_tokenizer(tmp_path / "base")
    (tmp_path / "base" / "chat_template.jinja").write_text("{% for m in messages %}:{{ m.content }}<|end|>{% endfor %}")
    turns = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Because."}]
    (tmp_path / "chat.jsonl").write_text(json.dumps({"messages": turns}))

    result = shardwise.train(
        tmp_path / "base",
        tmp_path / "chat.jsonl",
        tmp_path / "run",
        shardwise.TrainOptions(steps=8, lr=0.01, eval_data=tmp_path / "chat.jsonl"),
        settings=shardwise.Settings(lora=4, seq=32, global_batch=2),
        on="2xcpu",
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "run")
    ids = tokenizer.apply_chat_template(turns, return_tensors="pt")["input_ids"]
    labels = ids.clone()
    labels[:, : len(":Why?") + 2] = -100
    assert result.losses[0] == pytest.approx(base(ids, labels=labels).loss.item(), abs=1e-5)
    tuned = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "run")
    assert result.validations[-1].loss == pytest.approx(tuned(ids, labels=labels).loss.item(), abs=1e-5)
    assert result.validations[-1].loss < result.losses[0] - 0.5


def test_the_demo_learns_its_text_and_shows_each_command(cli, tmp_path):
    shown = cli("demo", "--out", tmp_path / "tour")
    assert shown.status == 0, shown.err
    commands = [line.split()[2] for line in shown.out.splitlines() if line.startswith("$ shardwise")]
    assert commands == ["estimate", "plan", "train", "generate"]
    assert "on one device can still be trained on two." in shown.out
    assert "Peak memory, rank 1" in shown.out
    assert max(map(len, shown.out.splitlines())) <= 80
    assert "is not empty" in cli("demo", "--out", tmp_path / "tour").err


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16-mixed", "fp16-mixed"])
def test_a_run_on_a_gpu_learns_and_resumes(train, inputs, tmp_path, precision):
    losses, _ = plain_loop(tiny.build(), np.load(inputs / "ids.npy"), batch=4, rates=[1e-3] * 4)
    flags = f"--num-gpus 1 --seq {SEQ} --global-batch 4 --lr 1e-3 --loss-scale 64 --precision {precision}"
    first, rest = train(tmp_path, f"{flags} --steps 2").json, train(tmp_path, "--steps 4 --resume").json
    assert first["losses"] + rest["losses"] == pytest.approx(losses, abs=1e-3 if precision == "fp32" else 5e-2)


def test_damaged_weights_are_named(train, inputs, tmp_path):
    weights = shutil.copytree(inputs / "model", tmp_path / "model") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    refused = train(tmp_path / "run", SMALL, model=weights.parent, status=2).err
    assert f"error: {weights} is cut short" in refused
    assert "hint: copy or download it again; or, to start from random weights" in refused
