"""Each export is loaded by the library that it is for."""

import json

import pytest

from shardwise import Hardware, InputError, Settings, export_plan, plan
from tests.tiny import build

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

TRAIN = Settings(task="train", seq=64, batch=2, grad_accum=3, tp=1, pp=1)


def keywords(folder, name):
    return json.loads((folder / f"{name}.json").read_text())


def test_from_pretrained_takes_the_device_map(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    original = build().eval()
    original.save_pretrained("model")
    result = plan("model", Settings(task="generate", seq=8, new_tokens=4), Hardware(on="cpu:700KB,disk", reserve=0))
    export_plan(result, tmp_path / "out")

    loaded = transformers.AutoModelForCausalLM.from_pretrained("model", **keywords(tmp_path / "out", "from_pretrained"))

    ids = torch.arange(8)[None]
    assert set(loaded.hf_device_map.values()) == {"cpu", "disk"}
    assert loaded.hf_device_map == keywords(tmp_path / "out", "device_map") == result.plan.device_map
    torch.testing.assert_close(loaded(ids).logits, original(ids).logits)


@pytest.mark.parametrize(
    ("on", "shard", "kind", "machines", "reshards"),
    [
        ("16xh100", "full", "FSDP", 2, "true"),
        ("2xh100", "gradients", "FSDP", 1, "false"),
        ("2xh100", "none", "MULTI_GPU", 1, None),
        ("h100", "none", "NO", 1, None),
    ],
)
def test_accelerates_launcher_reads_the_config(tmp_path, on, shard, kind, machines, reshards):
    from accelerate.commands.config.config_args import load_config_from_file

    result = plan("tiny-llama", TRAIN.replace(shard=shard), on)
    export_plan(result, tmp_path)
    config = load_config_from_file(str(tmp_path / "accelerate.yaml"))

    assert (config.distributed_type.value, config.mixed_precision) == (kind, "bf16")
    assert (config.num_processes, config.num_machines) == (result.plan.dp, machines)
    if reshards:
        from accelerate.commands.launch import launch_command_parser

        parsed = vars(launch_command_parser().parse_args(["train.py"]))
        assert config.fsdp_config.keys() <= parsed.keys()
        assert str(config.fsdp_config["fsdp_reshard_after_forward"]).lower() == reshards


def test_the_trainer_runs_the_plans_step(tmp_path):
    import peft

    result = plan("tiny-llama", TRAIN.replace(recompute="full", lora=4), "cpu")
    export_plan(result, tmp_path)
    arguments = transformers.TrainingArguments(
        tmp_path / "run", max_steps=1, save_strategy="no", report_to=[], **keywords(tmp_path, "training_arguments")
    )
    model = peft.get_peft_model(build(), peft.LoraConfig(**keywords(tmp_path, "lora_config")))
    batches = []
    model.get_input_embeddings().register_forward_hook(lambda _, ids, out: batches.append(tuple(ids[0].shape)))
    rows = [{"input_ids": torch.arange(64), "labels": torch.arange(64)}] * 12
    arguments.remove_unused_columns = False

    trainer = transformers.Trainer(model=model, args=arguments, train_dataset=rows)
    trainer.train()

    trained = sum(parameter.nbytes for parameter in model.parameters() if parameter.requires_grad)
    assert batches == [(2, 64)] * 3
    assert trained == result.prediction.devices[0].state["gradients"]
    assert trainer.optimizer.defaults["fused"]
    assert any(getattr(module, "gradient_checkpointing", False) for module in model.modules())


def test_the_command_plans_what_it_can_export(cli, tmp_path):
    result = cli("plan", "tiny-llama", "--on", "2xh100", "--global-batch", 1, "--export", tmp_path)
    assert (result.status, "--global-batch 2" in result.err) == (2, True)  # without --export it would split the model
    assert cli("plan", "tiny-llama", "--on", "2xh100", "--global-batch", 6, "--export", tmp_path).status == 0
    arguments = keywords(tmp_path, "training_arguments")
    assert arguments["per_device_train_batch_size"] * arguments["gradient_accumulation_steps"] == 3


def test_what_the_trainer_cannot_do_is_refused_or_said(tmp_path, capsys):
    with pytest.raises(InputError, match="--tp 1 --pp 1"):
        export_plan(plan("tiny-llama", TRAIN.replace(pp=2), "2xh100"), tmp_path)
    assert list(tmp_path.iterdir()) == []

    export_plan(plan("tiny-llama", TRAIN.replace(loss="chunked"), "h100"), tmp_path)
    assert "no chunked loss" in capsys.readouterr().err


def test_accelerates_launcher_passes_hsdp_on(tmp_path):
    from accelerate.commands import launch
    from accelerate.utils.launch import prepare_extend_env_parallelism_config

    export_plan(plan("tiny-llama", TRAIN.replace(shard="full", dp_replicate=2), "16xh100"), tmp_path)
    given = launch.launch_command_parser().parse_args(["--config_file", str(tmp_path / "accelerate.yaml"), "train.py"])
    arguments, *_ = launch._validate_launch_command(given)
    environment = prepare_extend_env_parallelism_config(arguments, {})
    assert arguments.use_parallelism_config
    assert [environment[f"PARALLELISM_CONFIG_DP_{axis}_SIZE"] for axis in ("REPLICATE", "SHARD")] == ["2", "8"]


def test_an_fsdp_export_saves_its_model_and_reduces_each_micro_batch(tmp_path):
    from accelerate.commands.config.config_args import load_config_from_file
    from transformers.trainer_pt_utils import AcceleratorConfig

    export_plan(plan("tiny-llama", TRAIN.replace(shard="full", defer_reduce=False), "2xh100"), tmp_path)
    accelerator = AcceleratorConfig(**keywords(tmp_path, "training_arguments")["accelerator_config"])
    config = load_config_from_file(str(tmp_path / "accelerate.yaml"))

    assert accelerator.gradient_accumulation_kwargs == {"sync_each_batch": True}
    assert config.fsdp_config["fsdp_state_dict_type"] == "FULL_STATE_DICT"


@pytest.mark.parametrize(("loss", "kernels"), [(None, None), ("plain", {"fused_linear_cross_entropy": False})])
def test_the_trainer_switches_liger_and_compile_on(tmp_path, capsys, loss, kernels):
    export_plan(
        plan("tiny-llama", TRAIN.replace(stack="liger", compile=True, loss=loss), "cpu", exportable=True), tmp_path
    )
    arguments = transformers.TrainingArguments(tmp_path / "run", **keywords(tmp_path, "training_arguments"))
    assert (arguments.use_liger_kernel, arguments.liger_kernel_config, arguments.torch_compile) == (True, kernels, True)
    assert "warning" not in capsys.readouterr().err


def test_offloaded_state_goes_to_fsdp_and_the_new_axes_are_refused(tmp_path):
    from accelerate.commands import launch

    offloaded = TRAIN.replace(offload=["weights"])
    export_plan(plan("tiny-llama", offloaded, "2xh100", exportable=True), tmp_path)
    given = launch.launch_command_parser().parse_args(["--config_file", str(tmp_path / "accelerate.yaml"), "train.py"])
    assert launch._validate_launch_command(given)[0].fsdp_offload_params is True

    for name, settings, on, named in (
        ("tiny-llama", offloaded, "h100", "only under FSDP"),
        ("tiny-llama", TRAIN.replace(cp=2), "2xh100", "--cp"),
        ("mixtral-8x7b", TRAIN.replace(ep=2), "2xh100", "no --ep 2"),
    ):
        with pytest.raises(InputError, match=named):
            plan(name, settings, on, exportable=True)
