"""A job file gives the answer of the flags that mean the same."""

import json
import shlex
import subprocess
import sys

import pytest

from shardwise import InputError, Settings, estimate
from shardwise.job_files.files import live_job, open_job
from shardwise.job_files.reading import Circumstances
from shardwise.models.read import read_model

MODEL = "meta-llama/Llama-3.2-1B"
AXOLOTL = {"base_model": MODEL}
FACTORY = {"model_name_or_path": MODEL, "stage": "sft"}
TRL = {"model_name_or_path": MODEL}
QLORA = AXOLOTL | {"adapter": "qlora", "load_in_4bit": True, "lora_r": 32, "lora_target_linear": True}
ZERO3 = {
    "train_micro_batch_size_per_gpu": "auto",
    "bf16": {"enabled": "auto"},
    "zero_optimization": {"stage": 3, "offload_optimizer": {"device": "cpu"}, "reduce_bucket_size": "auto"},
}
LIGER = {"plugins": ["axolotl.integrations.liger.LigerPlugin"], "liger_rms_norm": True, "liger_glu_activation": True}


def said(*paths, model=MODEL, **given):
    return open_job(paths).read(Circumstances(read_model(model), **given)).settings().given()


@pytest.mark.parametrize(
    ("job", "flags"),
    [
        (AXOLOTL, "--seq 512 --precision bf16-true --shard none"),
        (
            QLORA | {"sequence_len": 1024, "micro_batch_size": 2, "batch_size": 8, "optimizer": "paged_adamw_8bit"},
            "--seq 1024 --batch 2 --grad-accum 4 --lora 32 --quantize nf4 --upcast loading --optimizer adamw-8bit "
            "--shard none",
        ),
        (
            AXOLOTL | {"fsdp_config": {"reshard_after_forward": False}, "gradient_accumulation_steps": 2},
            "--seq 512 --precision bf16-mixed --shard gradients --grad-accum 2 --defer-reduce",
        ),
        (FACTORY | {"bf16": True}, "--seq 2048 --batch 8 --lora 8 --recompute full --shard none"),
        (
            FACTORY | {"finetuning_type": "full", "bf16": True, "enable_liger_kernel": True},
            "--stack liger --batch 8 --precision bf16-mixed --recompute full --shard none",
        ),
        (TRL, "--seq 1024 --batch 8 --precision bf16-mixed --recompute full --loss tiled --shard none"),
        (TRL | {"dataset_name": "wikitext", "block_size": 300}, "--seq 300 --batch 8 --precision fp32 --shard none"),
    ],
)
def test_a_file_is_answered_as_its_flags_are(save, cli, job, flags):
    ours = cli("estimate", save(job), "--on", "2xh100", "--json").json
    theirs = cli("estimate", MODEL, "--task", "train", "--on", "2xh100", *shlex.split(flags), "--json").json
    assert [ours[key] for key in ("peak_bytes", "step_seconds")] == [
        theirs[key] for key in ("peak_bytes", "step_seconds")
    ]


@pytest.mark.parametrize(
    ("job", "expected"),
    [
        (AXOLOTL | {"bf16": False}, {"precision": "fp32"}),
        (QLORA | {"embeddings_skip_upcast": True}, {"upcast": "never"}),
        (QLORA | {"load_in_4bit": False}, {"upcast": None}),
        (FACTORY | {"quantization_bit": 4}, {"upcast": "never"}),
        (TRL | {"use_peft": True, "load_in_4bit": True}, {"upcast": "never"}),
        (AXOLOTL | {"sequence_len": "4096", "gradient_checkpointing": "true"}, {"seq": 4096, "recompute": "full"}),
        (AXOLOTL | {"gradient_checkpointing": "offload"}, {"recompute": "full", "offload": ("activations",)}),
        (
            AXOLOTL | {"flash_attention": True, "optimizer": "adamw_torch"},
            {"attention": "flash", "optimizer_impl": "foreach"},
        ),
        (AXOLOTL | LIGER, {"stack": "liger", "loss": "plain"}),
        (AXOLOTL | LIGER | {"deepspeed": ZERO3}, {"stack": "deepspeed+liger", "precision": "bf16-master"}),
        (AXOLOTL | {"liger_fused_linear_cross_entropy": True}, {"loss": "plain"}),  # it lacks the plugin
        (
            AXOLOTL | {"fsdp": ["full_shard"], "fsdp_config": {"fsdp_offload_params": True}},
            {"offload": ("optimizer", "weights")},
        ),
        (QLORA | {"adapter": "lora"}, {"quantize": None}),
        (
            QLORA | {"lora_target_linear": None, "lora_target_modules": r".*\.(q|k)_proj"},
            {"lora_targets": ("q_proj", "k_proj")},
        ),
        (FACTORY | {"finetuning_type": "full", "pure_bf16": True}, {"precision": "bf16-true", "lora": None}),
        (
            FACTORY | {"lora_target": "q_proj, v_proj", "quantization_bit": 8},
            {"lora_targets": ("q_proj", "v_proj"), "lora_alpha": 16, "quantize": "int8"},
        ),
        (TRL | {"label_smoothing_factor": 0.1}, {"loss": "plain"}),
        (TRL | {"use_peft": True}, {"lora": 16, "lora_targets": ("q_proj", "v_proj"), "precision": "bf16-mixed"}),
        (
            TRL | {"torch_dtype": "bfloat16", "max_seq_length": 300, "lora_r": 4},
            {"precision": "bf16-true", "seq": 300, "lora": None},
        ),
    ],
)
def test_keys_mean_what_they_do_in_their_tool(save, job, expected):
    settings = said(save(job))
    assert {name: settings.get(name) for name in expected} == expected


def test_a_misspelt_key_is_named_and_a_related_one_is_not(save):
    job = QLORA | {"micro_batchsize": 4}
    assert any("did you mean `micro_batch_size`" in text for text in estimate(save(job), on="h100").warnings)
    assert not estimate(save(TRL | {"per_device_eval_batch_size": 2}), on="h200").warnings


def test_a_trl_file_is_said_to_be_taken_for_sft(save):
    assert any("Taken for `trl sft` on text" in text for text in estimate(save(TRL), on="h100").assumptions)


def test_only_trls_own_stacks_have_its_head(save):
    assert estimate(save(TRL), Settings(stack="shardwise"), "h100").layout.loss == "chunked"
    with pytest.raises(InputError, match="no --loss tiled"):
        estimate(MODEL, Settings(task="train", stack="megatron", loss="tiled"), "h100")


def test_auto_takes_fp16_on_a_card_without_bf16(save):
    assert estimate(save(QLORA), on="t4").workload.precision == "fp16-true"


def test_all_linear_layers_leave_routed_experts_alone(save):
    assert set(said(save(QLORA), model="qwen3-30b-a3b")["lora_targets"]) == {"q_proj", "k_proj", "v_proj", "o_proj"}


def test_flags_override_files(save):
    job = save(QLORA | {"micro_batch_size": 2, "gradient_accumulation_steps": 8})
    answer = estimate(job, Settings(seq=256, global_batch=4), "a100")
    assert (answer.workload.seq, answer.layout.batch, answer.layout.grad_accum) == (256, 2, 2)


def test_references_are_followed_and_auto_is_resolved(save):
    save(ZERO3, "project/configs/zero3.json")
    job = save(AXOLOTL | {"micro_batch_size": 3, "deepspeed": "configs/zero3.json"}, "project/jobs/job.yml")
    answer = estimate(job, on="2xa100")
    assert (answer.stack, answer.layout.shard, answer.layout.batch) == ("deepspeed", "full", 3)
    assert (answer.layout.offload, answer.workload.zero.reduce_bucket_size) == (("optimizer",), 2048**2)
    other = save({"zero_optimization": {"stage": 1}}, "zero1.json")
    assert said(job, other)["shard"] == "optimizer"


def test_files_that_name_no_model_add_up(save):
    save({"train_batch_size": 64, "bf16": {"enabled": True}, "zero_optimization": {"stage": 2}}, "ds.json")
    launch = save({"distributed_type": "DEEPSPEED", "deepspeed_config": {"deepspeed_config_file": "ds.json"}}, "a.yaml")
    settings = said(launch, save({"per_device_train_batch_size": 2}, "arguments.json"), devices=4)
    assert [settings[name] for name in ("batch", "grad_accum", "shard", "precision")] == [
        2,
        8,
        "gradients",
        "bf16-master",
    ]
    with pytest.raises(InputError, match=r"train_batch_size.* 3 devices"):
        said(launch, devices=3)


def test_a_plan_that_was_exported_is_read_back(save, cli):
    flags = shlex.split("--task train --on 4xa100 --seq 1024 --batch 2 --grad-accum 4 --shard full --recompute full")
    planned = cli("plan", MODEL, *flags, "--export", "out", "--json").json["prediction"]
    files = ["out/accelerate.yaml", "out/training_arguments.json"]
    answer = estimate(MODEL, Settings(seq=1024), "4xa100", job=files)
    assert (answer.peak_bytes, answer.step_seconds) == (planned["peak_bytes"], planned["step_seconds"])


def test_a_live_trainers_arguments():
    arguments = {"bf16": True, "fsdp": [], "optim": "lion_32bit", "activation_checkpointing": True}
    reading = live_job(arguments, "bf16").read(Circumstances(flags=Settings(seq=64)))
    settings, notes = reading.settings(), reading.notes()
    assert (settings.precision, settings.batch, settings.recompute, settings.seq) == ("bf16-true", 8, "full", 64)
    assert any("lion_32bit" in note.text for note in notes)


def test_only_keys_that_bear_on_memory_are_named(save):
    job = QLORA | {"lora_modules_to_save": ["lm_head"], "tiled_mlp": True, "peft_use_dora": False, "wandb_project": "x"}
    answer = estimate(save(job), on="a100")
    named = " ".join(answer.assumptions)
    assert [key in named for key in ("lora_modules_to_save", "tiled_mlp", "dora", "wandb")] == [
        True,
        True,
        False,
        False,
    ]
    assert [key in " ".join(answer.warnings) for key in ("lora_modules_to_save", "tiled_mlp")] == [True, False]


@pytest.mark.parametrize(
    ("job", "words"),
    [
        (AXOLOTL | {"rl": "dpo"}, "DPO"),
        (AXOLOTL | {"processor_type": "AutoProcessor"}, "images"),
        (FACTORY | {"stage": "kto"}, "KTO"),
        (FACTORY | {"dataset": "identity,mllm_demo"}, "images"),
        (TRL | {"beta": 0.1}, "DPO"),
        (TRL | {"max_length": None}, "--seq"),
        (AXOLOTL | {"micro_batch_size": "${BATCH}"}, "`micro_batch_size` in job.yml"),
        (AXOLOTL | {"deepspeed": True}, "`deepspeed` in job.yml"),
        (AXOLOTL | {"deepspeed": "gone.json"}, "gone.json"),
        (AXOLOTL | {"deepspeed": ZERO3, "fsdp": ["full_shard"]}, "both FSDP and DeepSpeed"),
        (ZERO3, "--job job.yml"),
        ({"base_model": MODEL, "fsdp_config": {"reshard_after_forward": "ful"}}, "full_shard"),
        ({"name": "ci"}, "no job file"),
        (b"", "empty"),
        (b"- a\n", "not one mapping"),
        (b"base_model: x\n\tadapter: lora\n", "line 2"),
        (b"base_model: !!python/object/apply:builtins.str [x]\n", "Python tags"),
        (b"base_model: &a [*a]\n", "aliases"),
        (b"a0: &a0 [x]\n" + b"".join(b"a%d: &a%d [*a%d, *a%d]\n" % (n + 1, n + 1, n, n) for n in range(40)), "aliases"),
        (b"#" * (2**20 + 1), "larger than"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_described_is_refused_by_name(save, cli, job, words):
    result = cli("estimate", save(job), "--on", "a100")
    assert (result.status, words in result.err) == (2, True), result.err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("name", ["job.YAML", "job.txt"])
def test_files_are_read_as_people_save_them(save, encoding, name):
    text = f"---\r\n# café\r\nbase_model: {MODEL}\r\nn: &n 3  # one\r\nmicro_batch_size: *n\r\nfsdp:\r\n---\r\n"
    assert estimate(save(text.encode(encoding), name), on="h100").layout.batch == 3


def test_a_config_is_no_job_file(save):
    config = read_model("tiny-llama").config | {"base_model": "other"}
    assert not estimate(save(config, "model.json"), Settings(task="train"), "a100").is_of_job_file


def test_other_commands_say_what_a_job_file_is(save, cli):
    assert "is a job file" in cli("measure", save(AXOLOTL)).err


def test_job_files_need_no_torch_and_cost_others_nothing(save):
    script = f"""
import json, sys, shardwise
loaded = lambda: [name for name in ("torch", "yaml", "shardwise.job_files") if name in sys.modules]
shardwise.estimate("tiny-llama", shardwise.Settings(task="train"), "a100")
before = loaded()
shardwise.plan({save(QLORA)!r}, on="a100")
print(json.dumps([before, loaded()]))
"""
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert json.loads(printed) == [[], ["yaml", "shardwise.job_files"]]


def test_upcast_is_only_about_quantized_weights():
    plain, asked = (
        estimate(MODEL, Settings(task="train", lora=8, seq=8, upcast=upcast), "a100") for upcast in (None, "loading")
    )
    assert asked.peak_bytes == plain.peak_bytes
    assert any("--upcast: no effect" in text for text in asked.warnings)
