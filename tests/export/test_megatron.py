"""The export to Megatron-LM. The last two tests run its own code, and skip where that is absent."""

import re

import pytest

from shardwise import InputError, ModelRef, Settings, export_plan, plan
from shardwise.export.megatron_model import FAMILIES
from shardwise.export.model_constants import ModelConstants
from shardwise.models.read import model_from_config, read_model
from tests.export.exported import described, drawn_plans, job, launched, read_by, require
from tests.tiny import TINY_LLAMA, write_config

MEGATRON = {"stack": "megatron", "precision": "bf16-master"}
NAMES = ["llama-3.1-8b", "qwen3-30b-a3b", "deepseek-v3", "gpt-oss-20b", "mixtral-8x7b", "gpt2"]
DRAWS = {"precisions": ["bf16-master", "fp16-master"], "recomputes": ["none", "attention", "full", 3]}


def flags(folder):
    words = launched(folder, "--lr", "1")[0]
    pairs = zip(words, [*words[1:], "--"], strict=True)
    return {word: after.startswith("--") or after for word, after in pairs if word.startswith("--")}


def test_deepseek_v3_is_spelled_as_its_paper_describes_it(tmp_path):
    degrees = {"tp": 2, "pp": 4, "ep": 32, "sequence_parallel": True, "shard": "optimizer", "grad_accum": 8}
    chosen = described("deepseek-v3", "256xh100", **MEGATRON, **degrees, fp8=True)
    export_plan(chosen.replace(stages=(16, 16, 29, 0)), tmp_path / "out")
    expected = {
        "--num-layers": "61",
        "--multi-latent-attention": True,
        "--q-lora-rank": "1536",
        "--qk-head-dim": "128",
        "--qk-pos-emb-head-dim": "64",
        "--moe-layer-freq": "[0]*3+[1]*58",
        "--moe-shared-expert-intermediate-size": "2048",
        "--moe-router-score-function": "sigmoid",
        "--moe-router-group-topk": "4",
        "--expert-model-parallel-size": "32",
        "--expert-tensor-parallel-size": "1",
        "--pipeline-model-parallel-layout": "Et*16|t*16|t*29|L",
        "--global-batch-size": "256",
        "--fp8-format": "hybrid",
        "--use-distributed-optimizer": True,
    }
    assert expected.items() <= flags(tmp_path / "out").items()


def test_the_script_makes_up_data_only_when_it_is_given_nothing(tmp_path):
    export_plan(described("tiny-llama", "h100", **MEGATRON, seq=64), tmp_path / "out")
    assert "--mock-data" in launched(tmp_path / "out")[0]
    assert "--mock-data" not in launched(tmp_path / "out", "--data-path", "corpus")[0]


@pytest.mark.parametrize(
    ("name", "settings", "named"),
    [
        ("gemma-2-9b", {}, "gemma2"),
        ("llama-3.1-8b", {"lora": 8}, "--lora"),
        ("llama-3.1-8b", {"loss": "chunked"}, "--loss chunked"),
        ("llama-3.1-8b", {"precision": "bf16-true"}, "--precision bf16-true"),
        ("llama-3.1-8b", {"optimizer": "adafactor"}, "--optimizer adafactor"),
        ("llama-3.1-8b", {"pp": 2, "schedule": "gpipe"}, "--schedule gpipe"),
        ("llama-3.1-8b", {"pp": 2, "recompute": 4}, "--recompute 4"),
        ("llama-3.1-8b", {"pp": 2, "shard": "full"}, "--shard full"),
        ("llama-3.1-8b", {"cp": 4, "seq": 4100}, "--seq 4100"),
        ("mistral-7b", {"cp": 2}, "--cp"),
        ("mixtral-8x7b", {"tp": 2, "sequence_parallel": False}, "sequence parallelism"),
    ],
)
def test_what_it_cannot_do_is_refused_by_name(name, settings, named):
    with pytest.raises(InputError, match=named):
        plan(name, Settings(stack="megatron", **settings), "16xh100", exportable=True)


def test_a_plan_finds_its_model_or_asks_for_it(tmp_path):
    chosen = described(TINY_LLAMA, "h100", **MEGATRON)
    with pytest.raises(InputError, match="another model"):
        export_plan(chosen, tmp_path / "out", model="gpt2")
    shallow = ModelRef(name="llama-3.1-8b", overrides={"num_hidden_layers": 2})
    with pytest.raises(InputError, match=re.escape("model=...")):
        export_plan(described(shallow, "h100", **MEGATRON), tmp_path / "out")
    export_plan(chosen, tmp_path / "out", model=TINY_LLAMA)
    assert flags(tmp_path / "out")["--num-query-groups"] == "2"


def test_a_folders_name_stays_text(tmp_path):
    folder = write_config(tmp_path / 'it\'s $(echo a) `echo b` "$HOME"; *')
    export_plan(described(folder, "h100", **MEGATRON), tmp_path / "out")
    assert flags(tmp_path / "out")["--tokenizer-model"] == str(folder)


def test_what_the_model_has_and_it_cannot_be_given_is_said(tmp_path, capsys):
    export_plan(described("llama-3.1-8b", "h100", **MEGATRON), tmp_path)
    assert "RoPE" not in capsys.readouterr().err
    export_plan(described("llama-3.2-1b", "h100", **MEGATRON), tmp_path)
    assert "factor 8, not 32" in capsys.readouterr().err
    export_plan(described("deepseek-v2-lite", "h100", **MEGATRON), tmp_path)
    assert "one more norm" in capsys.readouterr().err
    export_plan(described("deepseek-v3", "h100", **MEGATRON), tmp_path)
    assert "multi-token" in capsys.readouterr().err


@pytest.mark.pinned
@pytest.mark.parametrize("family", FAMILIES)
def test_constants_that_a_config_leaves_out_are_transformers_own(family):
    bare = {"model_type": family, "num_experts_per_tok": 2}
    full = pytest.importorskip("transformers").AutoConfig.for_model(**bare).to_dict()
    ours, theirs = (ModelConstants(model_from_config(config)) for config in (bare, full))
    assert (ours.norm_eps, ours.normalizes_routing) == (theirs.norm_eps, theirs.normalizes_routing)
    assert ours.rope.items() <= theirs.rope.items()
    for key in ("routed_scaling_factor", "n_group", "topk_group"):
        assert ours.number(key) == theirs.number(key)


def test_megatron_reads_drawn_plans_as_they_were_meant(tmp_path):
    require("megatron")
    plans, jobs = [], []
    for model, each in drawn_plans("megatron", NAMES, 60, **DRAWS):
        export_plan(each, tmp_path / "out", model=model)
        plans.append(each)
        jobs.append(job(tmp_path / "out", each))
    for each, read in zip(plans, read_by("megatron_reader", jobs), strict=True):
        axes = ("data_parallel", "context_parallel", "tensor_model_parallel", "expert_model_parallel")
        assert [read[f"{axis}_size"] for axis in axes] == [each.dp, each.cp, each.tp, each.ep]
        assert read["stages"] == [len(blocks) for blocks in each.stage_blocks(each.model.blocks)]
        assert read["expert_data_parallel_size"] == each.expert_shard_ranks * each.dp_replicate
        assert read["global_batch_size"] == read["micro_batch_size"] * each.grad_accum * each.dp
        assert (read["sequence_parallel"], bool(read["fp8"])) == (each.sequence_parallel, each.workload.fp8)
        assert read["optimizer_cpu_offload"] == bool(each.offload)
        assert read["recompute_num_layers"] == {"full": 1, 3: 3}.get(each.recompute)
        assert (read["recompute_granularity"] == "selective") == (each.recompute == "attention")
        if each.shard_ranks > 1 and not each.offload:
            assert read["use_distributed_optimizer"] == (each.shard != "none")
            assert read["use_megatron_fsdp"] == (each.shard in ("gradients", "full"))


def test_megatron_builds_each_family_with_its_parameters(tmp_path):
    require("megatron")
    presets = ["mistral-7b", "qwen2.5-0.5b", "qwen3-4b", "phi-3-mini", "starcoder2-15b", "glm-4.5", "deepseek-v2-lite"]
    models = [read_model(name) for name in (*NAMES, *presets)]
    models = [model_from_config(m.config | {"num_hidden_layers": 4, "n_layer": 4, "q_lora_rank": 96}) for m in models]
    models.append(model_from_config({"model_type": "qwen2_moe", "num_hidden_layers": 4, "decoder_sparse_step": 2}))
    assert {model.id.model_type for model in models} == set(FAMILIES)
    jobs = []
    for model in models:
        chosen = described(model, "h100", **MEGATRON, seq=1024)
        export_plan(chosen, tmp_path / "out", model=model)
        jobs.append(job(tmp_path / "out", chosen) | {"build": True})
    for model, read in zip(models, read_by("megatron_reader", jobs), strict=True):
        shape = model.shape
        padding = (read["padded_vocab_size"] - shape.vocab) * shape.hidden * (1 if shape.tied else 2)
        assert read["parameters"] - padding == shape.parameters, shape.model_type
        assert read["windows"] == [block.mixer.window for block in shape.blocks], shape.model_type
