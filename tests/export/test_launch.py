"""The launch script, and the search under `--export`."""

import subprocess

import pytest

from shardwise import Hardware, InputError, Settings, export_plan, plan
from shardwise.export.registry import exporter_of
from shardwise.models.read import read_model
from tests.export.exported import HOST_ZERO, described, launched

STACKS = {"torchtitan": {}, "megatron": {"precision": "bf16-master", "shard": "optimizer"}}


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize(
    ("on", "per_host"),
    [("4xh100", [4]), ("16xh100", [8, 8]), ("12xh100", [8, 4]), (Hardware(on="8xb200", gpus_per_node=72), [4, 4])],
)
def test_torchrun_starts_every_rank(tmp_path, stack, on, per_host):
    run = pytest.importorskip("torch.distributed.run")
    export_plan(described("llama-3.1-8b", on, stack=stack, **STACKS[stack]), tmp_path / "out")
    for rank, processes in enumerate(per_host):
        words, _ = launched(tmp_path / "out", "two words", env={"SLURM_NODEID": str(rank), "MASTER_ADDR": "127.0.0.1"})
        read = run.parse_args(words)
        assert (int(read.nproc_per_node), read.node_rank) == (processes, rank)
        assert read.standalone if len(per_host) == 1 else int(read.nnodes) == len(per_host)
        assert read.training_script in ("torchtitan.train", "./pretrain_gpt.py")
        assert read.training_script_args[-1] == "two words"


@pytest.mark.parametrize("missing", HOST_ZERO)
def test_a_host_of_many_must_be_told_its_place(tmp_path, missing):
    export_plan(described("llama-3.1-8b", "16xh100", stack="torchtitan"), tmp_path / "out")
    with pytest.raises(subprocess.CalledProcessError) as failure:
        launched(tmp_path / "out", env=HOST_ZERO | {missing: ""})
    assert missing in failure.value.stderr.decode()


@pytest.mark.parametrize("allocator", ["default", "expandable"])
def test_the_run_gets_the_allocator_that_was_predicted(tmp_path, allocator):
    export_plan(described("qwen3-0.6b", Hardware(on="h100", allocator=allocator), stack="torchtitan"), tmp_path / "out")
    assert ("PYTORCH_CUDA_ALLOC_CONF" in launched(tmp_path / "out")[1]) == (allocator == "expandable")


@pytest.mark.parametrize("stack", [*STACKS, "transformers", "liger"])
@pytest.mark.parametrize(("name", "on"), [("llama-3.1-70b", "64xh100"), ("qwen3-30b-a3b", "32xh100")])
def test_the_search_picks_what_the_tool_does_exactly(tmp_path, stack, name, on):
    result = plan(name, Settings(stack=stack, task="train", seq=4096), on, exportable=True)
    exporter, chosen = exporter_of(stack, "train"), result.plan
    assert (result.fits, result.stack) == (True, stack)
    assert list(exporter.problems(read_model(name), chosen.workload, chosen.layout)) == []
    assert exporter.differences(chosen.workload, chosen.layout) == {}
    assert export_plan(result, tmp_path)


@pytest.mark.parametrize("stack", STACKS)
def test_the_fixes_for_a_plan_that_does_not_fit_can_be_exported(cli, tmp_path, stack):
    command = ("plan", "qwen3-8b", "--on", "a100-40gb", "--stack", stack, "--export", tmp_path)
    fixes = cli(*command, "--json").json["fixes"]
    assert fixes
    for fix in fixes:
        assert cli(*command, *fix["flags"].split()).status == 0, fix


def test_the_command_says_how_to_start_and_the_folder_holds_one_plan(cli, tmp_path):
    common = ("plan", "qwen3-0.6b", "--on", "2xh100", "--export", tmp_path)
    said = cli(*common, "--stack", "torchtitan").err
    assert f"sh {tmp_path / 'launch.sh'}" in said
    assert "will not run it" not in said
    assert cli(*common, "--kernels", "fused", "--task", "train", "--set", "num_hidden_layers=3").status == 0
    assert "--num-layers 3 " in (tmp_path / "launch.sh").read_text()
    assert not (tmp_path / "torchtitan.toml").exists()


def test_a_plan_for_cpus_is_refused(tmp_path):
    with pytest.raises(InputError, match="GPUs"):
        export_plan(described("qwen3-0.6b", "cpu", stack="torchtitan"), tmp_path)
