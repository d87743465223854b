"""The deepspeed stack, against DeepSpeed itself where it is installed, and against figures worked out on paper."""

import json
import random
from importlib.util import find_spec

import pytest

import shardwise
from shardwise import InputError, Settings
from shardwise.cost.memory.zero_buckets import touched_elements
from tests.cost.cases import predicted
from tests.cost.real_deepspeed import STAGES, beside_estimator, draw_case, import_deepspeed, measured_under_deepspeed

needs_deepspeed = pytest.mark.skipif(not find_spec("deepspeed"), reason="DeepSpeed is not installed")
PARAMETERS = 8_030_261_248  # of Llama 3.1 8B


def ask(on="8xh100", model="llama-3.1-8b", **settings):
    return shardwise.estimate(model, Settings(**{"task": "train", "stack": "deepspeed"} | settings), on=on)


@needs_deepspeed
def test_each_stage_takes_what_deepspeed_allocates():
    cases = [draw_case(random.Random(f"{stage} {index}"), 2, stage) for stage in STAGES for index in range(2)]
    for case, (peak, _) in zip(cases, measured_under_deepspeed(cases), strict=True):
        assert predicted(*case, "2xcpu:1GiB").peak_bytes == pytest.approx(peak, rel=0.05), case


@needs_deepspeed
def test_the_state_differs_from_deepspeeds_estimator_only_where_its_code_does():
    # It counts gradients on a GPU as fp32, and leaves out the 16-bit ones in RAM.
    more_a_parameter = {"ZeRO-2: GPU": -4 / 8, "ZeRO-3: GPU": -2 / 8, "ZeRO-3 optimizer: RAM": 2}
    more_a_parameter["ZeRO-3 optimizer weights: RAM"] = 2
    for name, ours, theirs in beside_estimator():
        assert ours == pytest.approx(theirs + more_a_parameter.get(name, 0) * PARAMETERS, rel=1e-6), name


@pytest.mark.parametrize(
    ("shard", "sizes"),
    [("none", (2, 2, 12)), ("optimizer", (2, 2, 1.5)), ("gradients", (2, 0.25, 1.5)), ("full", (0.25, 0.25, 1.5))],
)
def test_the_state_is_that_of_the_zero_paper(shard, sizes):
    state = ask(shard=shard).devices[0].state
    assert [state[part] / PARAMETERS for part in ("weights", "gradients", "optimizer")] == pytest.approx(sizes)


def test_a_bucket_takes_its_set_size_and_overlap_takes_two():
    def backward(**settings):
        return ask(shard="gradients", lora=8, loss="chunked", **settings).devices[0].phases["backward"]

    assert backward(zero_bucket="9e8") - backward(zero_bucket="5e8") == 2 * 4 * 10**8
    assert backward(zero_overlap=True) - backward() == 2 * 5 * 10**8


@needs_deepspeed
def test_auto_is_what_the_trainer_fills_in():
    from transformers import LlamaConfig, TrainingArguments
    from transformers.integrations.deepspeed import HfTrainerDeepSpeedConfig

    keys = ("reduce_bucket_size", "stage3_prefetch_bucket_size", "stage3_param_persistence_threshold")
    theirs = HfTrainerDeepSpeedConfig({"zero_optimization": {"stage": 3, **dict.fromkeys(keys, "auto")}})
    model = type("Model", (), {"config": LlamaConfig(hidden_size=4096)})
    theirs.trainer_config_finalize(TrainingArguments(use_cpu=True), model, 1)
    ours = ask(zero_bucket="auto", zero_prefetch="auto", zero_persistence="auto").workload.zero
    assert {key: getattr(ours, key) for key in keys} | {"stage": 3} == theirs.config["zero_optimization"]


def test_a_rank_holds_every_tensor_that_reaches_into_its_partition():
    rng = random.Random(0)
    for _ in range(200):
        sizes, ranks = tuple(rng.randint(1, 9) for _ in range(rng.randint(5, 9))), rng.randint(1, 5)
        owners = [index for index, size in enumerate(sizes) for _ in range(size)]
        parts = (owners[len(owners) * rank // ranks : len(owners) * (rank + 1) // ranks] for rank in range(ranks))
        assert touched_elements(sizes, ranks) == max(sum(sizes[index] for index in set(part)) for part in parts)


def test_liger_changes_the_layers_and_not_the_state():
    plain, fused = ask(seq="8k").devices[0], ask(seq="8k", stack="liger+deepspeed").devices[0]
    alone = ask(seq="8k", stack="liger", precision="bf16-master").devices[0]
    assert fused.state == plain.state
    assert fused.peak_bytes < 0.8 * plain.peak_bytes
    assert fused.parts["activations"] == pytest.approx(alone.parts["activations"], rel=0.05)


def test_stages_differ_on_one_card_and_an_offload_is_offered_there():
    found = ask("a100-40gb", recompute="full", shard="gradients")
    assert not found.fits
    assert found.layout.shard == "gradients"
    fix = next(fix for fix in found.fixes if fix.flags == "--offload optimizer")
    assert ask("a100-40gb", recompute="full", shard="gradients", offload="optimizer").peak_bytes == fix.peak_bytes


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"tp": 2}, "has no --tp"),
        ({"pp": 2}, "has no --pp"),
        ({"precision": "bf16-true"}, "with an fp32 copy"),
        ({"zero_bucket": 0}, "above 0"),
        ({"zero_max_live": "auto"}, "--zero-max-live"),
        ({"stack": "transformers", "zero_bucket": "2e8"}, "goes with DeepSpeed"),
    ],
)
def test_what_it_lacks_is_refused_by_name(settings, words):
    with pytest.raises(InputError, match=words):
        ask(**settings)


def exported(folder, on, **settings):
    settings = Settings(**{"stack": "deepspeed", "global_batch": 16} | settings)
    result = shardwise.plan("llama-3.1-8b", settings, on=on, exportable=True)
    assert result.fits
    paths = shardwise.export_plan(result, folder)
    return result.plan, {path.stem: json.loads(path.read_text()) for path in paths if path.suffix == ".json"}


def test_a_plan_for_one_card_offloads_and_its_files_say_so(tmp_path):
    plan, files = exported(tmp_path, "a100-40gb,cpu:256GiB", stack="deepspeed+liger", zero_bucket="2e8")
    zero = files["deepspeed"]["zero_optimization"]
    assert (zero["offload_optimizer"]["device"], zero["reduce_bucket_size"]) == ("cpu", 2 * 10**8)
    assert (zero["stage"], "offload_param" in zero) == ((3, True) if "weights" in plan.offload else (2, False))
    assert files["training_arguments"]["use_liger_kernel"]
    assert files["from_pretrained"] == {"dtype": "bfloat16"}
    shardwise.write_plan(plan, tmp_path / "plan.json")
    assert shardwise.read_plan(tmp_path / "plan.json") == plan


@needs_deepspeed
@pytest.mark.parametrize("settings", [{"shard": "optimizer"}, {"shard": "full", "offload": "optimizer,weights"}])
def test_deepspeed_and_accelerate_read_the_export(tmp_path, monkeypatch, settings):
    from accelerate.commands.config.config_args import load_config_from_file
    from transformers import TrainingArguments
    from transformers.integrations.deepspeed import HfTrainerDeepSpeedConfig

    deepspeed = import_deepspeed()
    plan, files = exported(tmp_path, "8xh100", zero_prefetch="auto", **settings)
    monkeypatch.chdir(tmp_path)
    launcher = load_config_from_file("accelerate.yaml")
    assert launcher.distributed_type == "DEEPSPEED"
    filled = HfTrainerDeepSpeedConfig(launcher.deepspeed_config["deepspeed_config_file"])
    filled.trainer_config_process(
        TrainingArguments(**files["training_arguments"] | {"use_cpu": True, "deepspeed": None})
    )
    assert not filled.mismatches
    read = deepspeed.DeepSpeedConfig(filled.config)
    assert (read.train_micro_batch_size_per_gpu, read.gradient_accumulation_steps) == (plan.batch, plan.grad_accum)
    assert (read.zero_config.stage, read.bfloat16_config.enabled) == (STAGES.index(plan.shard), True)
    assert (read.zero_config.offload_param is not None) == ("weights" in plan.offload)
    if plan.shard == "full":
        assert read.zero_config.prefetch_bucket_size == plan.workload.zero.stage3_prefetch_bucket_size


def test_a_smaller_bucket_is_offered_as_an_edit_of_the_config(tmp_path):
    path = tmp_path / "ds.json"
    config = {"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": True}}
    config["zero_optimization"] = {"stage": 2, "reduce_bucket_size": 4e9, "overlap_comm": True}
    path.write_text(json.dumps(config))
    question = ("llama-3.1-8b", Settings(lora=8, recompute="full"), "2xrtx-4090")
    fix = next(fix for fix in shardwise.estimate(*question, job=path).fixes if "--zero-bucket" in fix.flags)
    path.write_text(json.dumps(config | fix.edits))
    assert shardwise.estimate(*question, job=path).peak_bytes == fix.peak_bytes
