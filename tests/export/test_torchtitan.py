"""The export to torchtitan. The last two tests run its own code, and skip where that is absent."""

import tomllib

import pytest

from shardwise import InputError, ModelRef, Settings, export_plan, plan
from shardwise.export.model_constants import ModelConstants
from shardwise.export.torchtitan_flavors import FLAVORS, flavor_of
from shardwise.models.read import model_from_config, read_model
from tests.export.exported import described, drawn_plans, job, launched, read_by, require
from tests.tiny import write_config

DRAWS = {"precisions": ["bf16-mixed", "bf16-true", "fp32"], "recomputes": ["none", "selective", "full"]}


def config_in(folder):
    return tomllib.loads((folder / "torchtitan.toml").read_text(encoding="utf-8"))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("llama-3.1-8b", ("llama3", "8B")),
        ("llama-3.3-70b", ("llama3", "70B")),
        ("llama-3.1-405b", ("llama3", "405B")),
        *((f"qwen3-{size.lower()}", ("qwen3", size)) for size in ("0.6B", "1.7B", "4B", "8B", "14B", "32B")),
        ("qwen3-30b-a3b", ("qwen3", "30B-A3B")),
        ("qwen3-235b-a22b", ("qwen3", "235B-A22B")),
        ("deepseek-v2-lite", ("deepseek_v3", "16B")),
        ("deepseek-v3", ("deepseek_v3", "671B")),
        ("gpt-oss-20b", ("gpt_oss", "20b")),
        ("gpt-oss-120b", ("gpt_oss", "120b")),
        ("llama-2-7b", None),
        ("kimi-k2", None),
        (ModelRef(name="llama-3.1-8b", overrides={"vocab_size": 128_320}), None),
        (ModelRef(name="qwen3-30b-a3b", overrides={"num_experts_per_tok": 4}), None),
    ],
)
def test_a_flavor_is_matched_by_every_size(name, expected):
    flavor = flavor_of(read_model(name).shape)
    assert (flavor and flavor[:2]) == expected


def test_a_pipeline_lists_its_stages_and_cuts_the_local_batch(tmp_path):
    degrees = {"cp": 2, "tp": 2, "pp": 2, "dp_replicate": 2, "sequence_parallel": True, "virtual_stages": 2}
    step = {"batch": 2, "grad_accum": 4, "recompute": "selective", "compile": True, "fp8": True}
    chosen = described("llama-3.1-8b", "32xh100", stack="torchtitan", shard="gradients", **degrees, **step)
    export_plan(chosen.replace(stages=(1, 20, 11, 0)), tmp_path)
    config = config_in(tmp_path)
    split, stages = config["parallelism"], config["parallelism"]["module_fqns_per_model_part"]
    assert (stages[0], stages[2][0], stages[3]) == (["tok_embeddings", "layers.0"], "layers.21", ["norm", "output"])
    assert (split["data_parallel_replicate_degree"], split["data_parallel_shard_degree"]) == (2, 2)
    assert (config["training"]["local_batch_size"], config["training"]["global_batch_size"]) == (8, 32)
    assert (split["pipeline_parallel_microbatch_size"], split["pipeline_parallel_schedule"]) == (2, "Interleaved1F1B")
    assert config["activation_checkpoint"] == {"mode": "selective", "selective_ac_option": "op"}
    assert (config["compile"]["enable"], config["model"]["converters"]) == (True, ["quantize.linear.float8"])


@pytest.mark.parametrize(
    ("name", "settings", "named"),
    [
        ("mistral-7b", {}, "no flavor"),
        ("qwen3-8b", {"pp": 2}, "--pp for qwen3"),
        ("deepseek-v2-lite", {"cp": 2}, "--cp for deepseek_v3"),
        ("llama-3.1-8b", {"precision": "fp16-mixed"}, "--precision fp16-mixed"),
        ("llama-3.1-8b", {"shard": "optimizer"}, "--shard optimizer"),
        ("llama-3.1-8b", {"recompute": 5}, "--recompute 5"),
        ("llama-3.1-8b", {"tp": 2, "sequence_parallel": False}, "--no-sequence-parallel"),
        ("llama-3.1-8b", {"tp": 8, "pp": 2}, "without FSDP"),
        ("llama-3.1-8b", {"seq": 1001}, "--seq 1001"),
    ],
)
def test_what_it_cannot_do_is_refused_by_name(name, settings, named):
    with pytest.raises(InputError, match=named):
        plan(name, Settings(stack="torchtitan", **settings), "16xh100", exportable=True)


def test_constants_that_the_flavor_fixes_otherwise_are_said(tmp_path, capsys):
    export_plan(described("llama-3.1-8b", "8xh100", stack="torchtitan"), tmp_path)
    assert "RoPE" not in capsys.readouterr().err
    export_plan(described("llama-3-8b", "8xh100", stack="torchtitan"), tmp_path)
    assert "RoPE scaling llama3 × 8, not none" in capsys.readouterr().err


def test_folders_names_stay_text(tmp_path):
    odd = 'it\'s "$(echo a)" \\ 🙂 [x]'
    folder = write_config(tmp_path / odd, FLAVORS[0].config)
    export_plan(described(folder, "h100", stack="torchtitan"), out := tmp_path / f"out {odd}")
    assert config_in(out)["model"]["hf_assets_path"] == str(folder)
    assert launched(out)[0][-1] == str(out / "torchtitan.toml")


def test_torchtitan_builds_each_flavor_with_its_parameters(tmp_path):
    require("torchtitan")
    models, jobs = [model_from_config(flavor.config) for flavor in FLAVORS], []
    for index, model in enumerate(models):
        chosen = described(model, "8xh100", stack="torchtitan")
        export_plan(chosen, tmp_path / str(index), model=model)
        jobs.append(job(tmp_path / str(index), chosen))
    for model, read in zip(models, read_by("torchtitan_reader", jobs), strict=True):
        constants = ModelConstants(model)
        assert read["parameters"] == model.shape.parameters, read["config"]["model"]
        assert (read["rope_theta"], read["norm_eps"]) == (constants.rope["rope_theta"], constants.norm_eps)


def test_torchtitan_splits_drawn_plans_as_they_were_meant(tmp_path):
    require("torchtitan")
    names = ["llama-3.1-8b", "deepseek-v2-lite", "qwen3-30b-a3b", "llama-3.1-8b", "qwen3-0.6b", "gpt-oss-20b"]
    plans, jobs = [], []
    for index, (model, each) in enumerate(drawn_plans("torchtitan", names, 30, **DRAWS)):
        export_plan(each, tmp_path / str(index), model=model)
        plans.append(each)
        # Its FP8 and DDP paths need a GPU beyond the parser.
        splits = not each.workload.fp8 and (each.ranks_per_replica > 1 or each.shard != "none")
        jobs.append(job(tmp_path / str(index), each) | {"split": splits})
    for each, read in zip(plans, read_by("torchtitan_reader", jobs), strict=True):
        training, degrees = read["config"]["training"], read["config"]["parallelism"]
        assert [degrees[f"{axis}_parallel_degree"] for axis in ("context", "tensor", "pipeline", "expert")] == [
            *(each.cp, each.tp, each.pp, each.ep)
        ]
        assert degrees["data_parallel_replicate_degree"] * degrees["data_parallel_shard_degree"] == each.dp
        assert training["enable_cpu_offload"] == bool(each.offload)
        if "blocks" in read:
            assert read["blocks"] == [list(blocks) for blocks in each.stage_blocks(each.model.blocks)[:: each.pp]]
            accumulation = training["global_batch_size"] // (training["local_batch_size"] * each.dp)
            assert accumulation * read.get("micro_batches", 1) == each.grad_accum
            assert read["fsdp"] == (each.shard_ranks > 1)
