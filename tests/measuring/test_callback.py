"""The callback, in the real Trainer and SFTTrainer."""

import copy
import random

import pytest

import shardwise

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

VOCABULARY = 512


def tiny_model(**options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, attention_dropout=options.pop("dropout", 0.0), **sizes)
    return transformers.AutoModelForCausalLM.from_config(config, **options)


def samples(lengths):
    rng = random.Random(0)
    rows = [[rng.randrange(3, VOCABULARY) for _ in range(length)] for length in lengths]
    return [{"input_ids": row, "labels": row} for row in rows]


def arguments(folder, **changes):
    quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "logging_steps": 1, "use_cpu": True}
    return {"output_dir": str(folder), "max_steps": 4, "per_device_train_batch_size": 2, **quiet} | changes


def losses_of(trainer):
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def trainer_of(folder, *callbacks, model=None, data=None, **changes):
    args = transformers.TrainingArguments(**arguments(folder, **changes))
    data = data or samples([64] * 20)
    return transformers.Trainer(model or tiny_model(), args, train_dataset=data, callbacks=list(callbacks))


@pytest.fixture(scope="module", autouse=True)
def reference():
    from shardwise.meter.memory import reference_kernels

    with reference_kernels(), pytest.MonkeyPatch.context() as patch:
        # TRL would report each trainer to the Hub, and peft's import of bitsandbytes would wait for a kernel from it.
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        yield


@pytest.mark.parametrize("changes", [{}, {"gradient_accumulation_steps": 2, "gradient_checkpointing": True}])
def test_the_peak_is_measured_beside_its_prediction_and_the_gate_reads_it(tmp_path, capsys, changes):
    callback = shardwise.ShardwiseCallback(steps=2, save=tmp_path / "run.json")
    trainer = trainer_of(tmp_path, callback, **changes)
    trainer.train()
    assert callback.measurement.runs[0].peak_bytes[0] == pytest.approx(callback.prediction.peak_bytes, rel=0.03)
    assert len(callback.measurement.runs[0].samples_seconds) == 2
    assert not trainer.model._forward_pre_hooks
    said = capsys.readouterr().err
    assert said.index("Fits") < said.index("Measured a peak of")
    only = shardwise.GateRules(only=["memory"])
    assert shardwise.gate(tmp_path / "run.json", callback.measurement, only).verdict == "pass"
    grown = callback.measurement.to_dict()
    grown["runs"][0]["peak_bytes"] = [2 * callback.prediction.peak_bytes]
    assert shardwise.gate(tmp_path / "run.json", grown, only).verdict == "regression"


def quantized_model(folder):
    pytest.importorskip("bitsandbytes")
    from shardwise.modeling.quantize import bitsandbytes_config

    tiny_model().save_pretrained(folder)
    config = bitsandbytes_config("nf4", torch.bfloat16)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, quantization_config=config)


@pytest.mark.parametrize("upcast", ["always", "never"])
def test_qlora_is_predicted_with_or_without_pefts_preparation(tmp_path, upcast):
    peft, model = pytest.importorskip("peft"), quantized_model(tmp_path / "model")
    if upcast == "always":
        model = peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"))
    callback = shardwise.ShardwiseCallback(steps=1)
    trainer_of(tmp_path, callback, model=model, data=samples([128] * 6), bf16=True, max_steps=3).train()
    assert callback.prediction.workload.upcast == upcast
    real = callback.measurement.runs[0].peak_bytes[0]
    assert callback.prediction.peak_bytes == pytest.approx(real, rel=0.01)
    job = {"lora": 8, "quantize": "nf4", "upcast": upcast, "precision": "bf16-true", "seq": 128, "batch": 2}
    settings = shardwise.Settings(task="train", stack="transformers", loss="plain", recompute="none", **job)
    ours = shardwise.measure(tmp_path / "model", settings, "cpu")
    assert ours.runs[0].peak_bytes[0] == pytest.approx(real, rel=0.01)


def test_the_peak_of_widening_the_tables_while_loading(tmp_path):
    from shardwise.meter.memory import MemoryMeter

    model = quantized_model(tmp_path)
    with MemoryMeter("cpu", holding=model) as meter:
        meter.mark("loaded")
        meter.mark("widened")
        for dtype in (torch.float32, torch.bfloat16):
            for module in (model.model.embed_tokens, model.model.norm, model.lm_head):
                module.to(dtype)
    job = shardwise.Settings(task="train", lora=1, lora_targets="q_proj", quantize="nf4", precision="bf16-true")
    predicted = shardwise.estimate(tmp_path, job.replace(upcast="loading"), "cpu").tightest
    assert predicted.phases["loading"] - predicted.state["weights"] == meter.peak_bytes - meter.phases["loaded"]


@pytest.fixture(scope="module")
def unwatched(tmp_path_factory):
    return losses_of(trainer_of(tmp_path_factory.mktemp("unwatched"), model=tiny_model(dropout=0.1)))


def test_the_losses_are_the_same(tmp_path, unwatched):
    callback = shardwise.ShardwiseCallback()
    assert losses_of(trainer_of(tmp_path, callback, model=tiny_model(dropout=0.1))) == unwatched
    assert len(callback.measurement.runs[0].samples_seconds) == 2  # the training ended first


@pytest.mark.parametrize("name", ["WatchedRun.__init__", "read_live_model", "StepWatch.end", "describe_machine"])
def test_a_failure_inside_it_leaves_the_training_alone(tmp_path, monkeypatch, capsys, unwatched, name):
    def fail(*args, **kwargs):
        raise ZeroDivisionError("a fault of ours")

    monkeypatch.setattr(f"shardwise.api.watching.{name}", fail)
    trainer = trainer_of(tmp_path, shardwise.ShardwiseCallback(), model=tiny_model(dropout=0.1))
    assert losses_of(trainer) == unwatched
    assert capsys.readouterr().err.count("a fault of ours") == 1
    assert not trainer.model._forward_pre_hooks


def test_it_warns_of_the_longest_sample_before_the_first_pass(tmp_path, capsys):
    class StopError(Exception):
        pass

    def stop(module, inputs):
        raise StopError

    model, callback = tiny_model(), shardwise.ShardwiseCallback(on=shardwise.Hardware(on="gpu:40MiB", reserve=0))
    model.model.register_forward_pre_hook(stop)
    data = samples([16] * 8 + [1024])
    changes = {"per_device_train_batch_size": 4, "train_sampling_strategy": "sequential"}
    with pytest.raises(StopError):
        trainer_of(tmp_path, callback, model=model, data=data, **changes).train()
    assert (callback.prediction.workload.seq, callback.prediction.fits) == (1024, False)
    said = capsys.readouterr().err
    assert "run out of memory" in said
    assert "per_device_train_batch_size" in said


def test_a_copy_of_the_model_and_a_running_profiler_do_no_harm(tmp_path):
    class Copier(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, model, **parts):
            copy.deepcopy(model)(input_ids=torch.ones(9, 99, dtype=torch.long))

    callback = shardwise.ShardwiseCallback()
    with torch.profiler.profile():
        trainer_of(tmp_path, callback, Copier(), max_steps=3).train()
    assert callback.measurement.runs[0].peak_bytes == ()
    assert callback.measurement.prediction.workload.seq == 64


def test_a_model_that_is_not_transformers_own_is_still_measured(tmp_path, capsys):
    class Own(torch.nn.Embedding):
        def forward(self, input_ids, labels):
            return {"loss": super().forward(input_ids).square().mean()}

    callback = shardwise.ShardwiseCallback()
    trainer_of(tmp_path, callback, model=Own(VOCABULARY, 8)).train()
    assert callback.prediction is None
    assert callback.measurement.runs[0].peak_bytes[0] > 4 * 4 * VOCABULARY * 8
    assert "has no transformers config" in capsys.readouterr().err


@pytest.mark.parametrize("keywords", [{"steps": 0}, {"on": "h1000"}, {"save": "."}])
def test_bad_arguments_are_refused_before_any_training(keywords):
    with pytest.raises(shardwise.InputError):
        shardwise.ShardwiseCallback(**keywords)


def sft(folder, *callbacks, lengths, peft_config=None, **changes):
    trl, datasets = map(pytest.importorskip, ("trl", "datasets"))
    from tokenizers import Tokenizer, models

    words = Tokenizer(models.WordLevel({"<pad>": 0, "<s>": 1, "</s>": 2}, "<pad>"))
    return trl.SFTTrainer(
        tiny_model(),
        trl.SFTConfig(**arguments(folder, max_length=96, **changes)),
        train_dataset=datasets.Dataset.from_list(samples(lengths)).remove_columns("labels"),
        processing_class=transformers.PreTrainedTokenizerFast(
            tokenizer_object=words, pad_token="<pad>", eos_token="</s>"
        ),
        peft_config=peft_config,
        callbacks=list(callbacks),
    )


def test_sft_with_adapters(tmp_path):
    lora = pytest.importorskip("peft").LoraConfig(r=4, target_modules=["q_proj", "up_proj"], task_type="CAUSAL_LM")
    job = {"lengths": [40, 50, 60, 200] * 2, "peft_config": lora, "bf16": False}
    callback = shardwise.ShardwiseCallback()
    assert losses_of(sft(tmp_path, callback, **job)) == losses_of(sft(tmp_path, **job))
    workload, layout = callback.prediction.workload, callback.prediction.layout
    assert (workload.seq, workload.lora.rank, workload.lora.targets) == (96, 4, ("q_proj", "up_proj"))
    assert (layout.recompute, layout.loss) == ("full", "tiled")
    measured = callback.measurement
    assert measured.runs[0].peak_bytes[0] == pytest.approx(measured.prediction.peak_bytes, rel=0.01)


def test_sft_in_full(tmp_path):
    callback = shardwise.ShardwiseCallback()
    sft(tmp_path, callback, lengths=[16] * 6, bf16=False, max_steps=3).train()
    assert callback.measurement.runs[0].peak_bytes[0] == pytest.approx(callback.prediction.peak_bytes, rel=0.01)
