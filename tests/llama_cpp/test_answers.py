"""The answers for llama.cpp that need no llama.cpp: published runs, the search, advice, files and the gate."""

import itertools
import json
import random
import re
import shlex
import statistics
import subprocess
from collections import defaultdict

import pytest

import shardwise
from shardwise import Hardware, Settings
from shardwise.api.llama_cpp import source_of
from shardwise.cost.llama_cpp.time import request_seconds
from shardwise.search.llama_cpp.placement import spare_bytes
from tests.llama_cpp.models import DENSE, EXPERTS
from tests.published import published_errors


def answer(cli, command, *more):
    return cli(*command.split(), *more, "--json").json


def test_published_sizes_and_speeds(reference_data, cli, tmp_path):
    errors = defaultdict(list)
    for row, key, error in published_errors(cli, reference_data / "gpu-runs/llama-cpp.jsonl", tmp_path):
        errors[key, "offload" if row["set"] == "speed-offload" else row.get("backend")].append(abs(error))

    assert max(errors["weight_bytes", None] + errors["kv_cache_bytes", None]) < 0.005
    assert statistics.median(errors["compute_bytes", None]) < 0.1
    for back_end, most in (("cuda", 0.1), ("metal", 0.1), ("rocm", 0.2), ("offload", 0.2)):
        assert statistics.median(errors["decode_tokens_per_second", back_end]) < most
        assert statistics.median(errors["prefill_tokens_per_second", back_end]) < 0.2


@pytest.mark.parametrize("seed", range(24))
def test_the_plan_is_as_fast_as_the_best_of_every_placement(seed):
    rng = random.Random(seed)
    config, model_bytes = rng.choice(((DENSE, 48), (EXPERTS, 130)))
    cards = [f"{rng.choice(('4090', '3060'))}:{rng.randint(16, model_bytes)}MiB" for _ in range(rng.choice((1, 2)))]
    on = Hardware(on=",".join((*cards, "cpu:1GiB")), reserve=0)
    settings = Settings(quantize="f16", seq=512, prefill_chunk=256, cache_dtype="f16")
    result = shardwise.plan(config, settings, on)
    model, cluster = source_of(config, None).at("f16"), result.plan.cluster
    setups = (
        result.prediction.setup.replace(
            gpu_layers=sum(split), cpu_moe=moved, tensor_split=split if any(split) else None
        )
        for split in itertools.product(range(10), repeat=len(cards))
        for moved in (range(9) if config is EXPERTS else (0,))
        if sum(split) <= 9
    )
    best = min(request_seconds(model, setup, cluster) for setup in setups if spare_bytes(model, setup, cluster) >= 0)

    assert result.fits and not result.prediction.tight
    assert result.prediction.step_seconds <= 1.05 * best


def test_experts_go_to_ram_before_layers_and_the_micro_batch_grows(cli):
    command = "plan qwen3-30b-a3b --quantize q4_k_m --on 3060,cpu:32GiB --seq 8k"
    plan, held = answer(cli, command)["plan"], answer(cli, command, "--prefill-chunk", 512)

    assert (plan["gpu_layers"], plan["cache_dtype"]) == (49, "f16")
    assert plan["cpu_moe"] > held["plan"]["cpu_moe"] > 0 and plan["prefill_chunk"] > 512
    assert answer(cli, command, "--no-offload")["fits"] is False


def test_the_cache_is_quantized_only_where_nothing_else_fits(cli):
    command = "plan llama-3.1-8b --quantize q4_k_m --max-model-len 64k --on"
    alone, with_ram = answer(cli, command, "3060"), answer(cli, command, "3060,cpu:32GiB")

    assert (alone["plan"]["cache_dtype"], with_ram["plan"]["cache_dtype"]) == ("q8_0", "f16")
    assert "alters the result" in alone["prediction"]["warnings"][0]
    assert [fix["changes_result"] for fix in with_ram["fixes"] if fix["flags"] == "--cache-dtype q8_0"] == [True]


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("estimate llama-3.3-70b --quantize q4_k_m --on 4090", ["cpu:32GiB --gpu-layers", "2xrtx-4090"]),
        ("estimate qwen3-30b-a3b --quantize q4_k_m --on 3060,cpu:32GiB --cpu-moe 3", ["--cpu-moe"]),
        ("estimate gemma-3-27b --quantize q8_0 --on 4090,3060 --tensor-split 1,3", ["--tensor-split", "--quantize"]),
        ("estimate llama-3.1-8b --quantize q8_0 --on 3060 --seq 64k --attention eager", ["--max-model-len"]),
        ("estimate gpt-oss-120b --stack llama.cpp --on m4-max:36GiB", ["m4-max:128GiB"]),
        ("plan llama-3.3-70b --quantize q8_0 --on cpu:32GiB", ["cpu:128GiB", "--quantize"]),
        ("plan deepseek-v3 --stack llama.cpp --on 4090,cpu:64GiB", ["cpu:512GiB"]),
    ],
)
def test_every_fix_fits_with_the_figures_that_it_gave(cli, command, expected):
    failed = answer(cli, command)
    offered = " | ".join(fix["flags"] for fix in failed["fixes"])

    assert not failed["fits"] and [flags for flags in expected if flags not in offered] == [], offered
    for fix in failed["fixes"]:
        fixed = answer(cli, command, *shlex.split(fix["flags"]))
        fixed = fixed.get("prediction", fixed)
        assert (fixed["fits"], fixed["tight"], fixed["peak_bytes"]) == (True, False, fix["peak_bytes"]), fix["flags"]


def test_the_ladder_marks_the_largest_quant_that_stays_on_the_gpu(cli):
    command = "estimate gemma-3-27b --stack llama.cpp --on 4090,cpu:32GiB --max-model-len 16k"
    whole = answer(cli, command)
    chosen = next(rung for rung in whole["ladder"] if rung["chosen"])

    assert chosen == next(rung for rung in whole["ladder"] if not rung["offloads"]) != whole["ladder"][0]
    assert whole["weight_bytes"] == chosen["weight_bytes"]
    for rung in whole["ladder"]:
        alone = answer(cli, command, "--quantize", rung["quantize"].upper())
        assert (alone["ladder"], alone["decode_tokens_per_second"]) == ([], rung["decode_tokens_per_second"])
    at_limit = f"estimate gemma-3-27b --quantize {chosen['quantize']} --on 4090 --max-model-len"
    assert [answer(cli, at_limit, chosen["max_context"] + more)["tight"] for more in (0, 256)] == [False, True]


@pytest.mark.parametrize(("context", "cache", "above"), [("32k", "f16", "q8_0"), ("64k", "q8_0", "q4_0")])
def test_a_plan_takes_a_smaller_quant_before_a_smaller_cache(cli, context, cache, above):
    command = f"plan llama-3.1-8b --stack llama.cpp --on 3060 --max-model-len {context}"
    plan, rows = answer(cli, command)["plan"], cli(*command.split()).out.splitlines()

    assert (plan["quantize"], plan["cache_dtype"]) == ("q6_k", cache)
    assert next(row for row in rows if row.startswith("  Q8_0")).endswith(f"{above} cache")


@pytest.mark.parametrize("model", ["gemma-3-27b", "qwen3-30b-a3b"])
def test_a_rung_with_ram_has_the_longest_context_of_any_placement(cli, model):
    command = f"estimate {model} --stack llama.cpp --on 3060,cpu:16GiB"
    longest = next(rung for rung in answer(cli, command)["ladder"] if rung["quantize"] == "q6_k")["max_context"]
    answers = [answer(cli, command, "--quantize", "q6_k", "--max-model-len", longest + more) for more in (0, 256)]

    assert [each["fits"] and not each["tight"] for each in answers] == [True, False]


def test_the_verdict_is_about_a_gpu_that_holds_something(cli):
    shown = cli("plan", "llama-3.1-8b", "--quantize", "q4_k_m", "--on", "4090,3060").out
    assert "-ts 33,0" in shown and "on GPU 0 (RTX 4090)" in shown.splitlines()[0]


def test_gpt_oss_at_another_quant_is_said_to_differ_from_its_published_files(cli):
    notes = (answer(cli, "estimate gpt-oss-20b --on 4090 --quantize", each)["notes"] for each in ("q4_k_m", "mxfp4"))
    assert ["keeps the experts in MXFP4" in str(each) for each in notes] == [True, False]


def test_models_lists_what_runs_on_the_devices(cli):
    everything = {model["name"] for model in answer(cli, "models")["models"]}
    runs = {model["name"]: model["run"] for model in answer(cli, "models --on 3060,cpu:16GiB")["models"]}
    alone = answer(cli, "estimate phi-4 --on 3060 --max-model-len 8k --quantize", runs["phi-4"]["quantize"])

    assert "llama-3.1-405b" in everything - runs.keys()
    assert (runs["llama-3.1-8b"]["offloads"], runs["qwen3-30b-a3b"]["offloads"]) == (False, True)
    assert (alone["max_context"], alone["decode_tokens_per_second"]) == tuple(
        runs["phi-4"][key] for key in ("max_context", "decode_tokens_per_second")
    )


def test_on_any_lists_the_fewest_of_each_card(cli):
    command = "estimate llama-3.3-70b --quantize q4_k_m --on"
    counts = {option["on"] for option in answer(cli, command, "any")["options"]}

    assert {"2xrtx-4090", "h100-sxm", "m4-max"} <= counts


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("estimate gpt2 --quantize q4_k_m --tp 2", "--tp 2 does not go with llama.cpp"),
        ("estimate gpt2 --stack llama.cpp --quantize nf4", "llama.cpp has no --quantize nf4"),
        ("estimate gpt2 --stack transformers --quantize q4_k_m", "goes with llama.cpp"),
        ("estimate gpt2 --task train --gpu-layers 3", "goes with llama.cpp"),
        ("estimate gpt2 --stack ollama --task train", "has no --task train"),
        ("estimate gpt2 --quantize q4_k_n", "did you mean `q4_k_"),
        ("estimate gpt2 --tensor-split 1,1", "2 shares, for 1 GPU"),
        ("estimate gpt2 --cpu-moe 2", "this model has none"),
        ("estimate gpt2 --quantize q8_0 --cache-dtype q8_0 --attention eager", "needs flash attention"),
        ("estimate gpt2 --quantize q8_0 --seq 900 --max-model-len 256", "past --max-model-len"),
        ("estimate gpt2 --quantize q8_0 --trace", "--trace runs transformers"),
        ("estimate opt-125m --quantize q8_0", "no converter"),
        ("estimate absent.gguf", "there is no file"),
        ("estimate absent.gguf --task train", "is in GGUF"),
    ],
)
def test_what_llama_cpp_lacks_is_refused(cli, words, message):
    result = cli(*words.split(), "--on", "4090")
    assert result.status == 2 and message in result.err and "hint:" in result.err


def test_a_saved_plan_gives_the_same_answer_and_is_not_run_here(cli, tmp_path):
    path = tmp_path / "plan.json"
    planned = answer(cli, "plan qwen3-30b-a3b --stack llama.cpp --on 3060,2080-ti,cpu:32GiB --seq 30k -o", path)
    again = answer(cli, "estimate qwen3-30b-a3b --plan", path)

    assert (again["devices"], again["decode"]) == (planned["prediction"]["devices"], planned["prediction"]["decode"])
    assert "contradicts the plan" in cli("estimate", "qwen3-30b-a3b", "--plan", path, "--batch", 2).err
    assert "another model" in cli("estimate", "qwen3-235b-a22b", "--plan", path).err
    with pytest.raises(shardwise.InputError, match="does not run"):
        shardwise.api.plan_files.plan_from(path)


def test_a_file_name_stays_one_word_on_the_line_in_the_script_and_in_the_modelfile(dense_file, cli, tmp_path):
    (file := tmp_path / f"it's $(a) `long` name; {'x' * 80}.gguf").symlink_to(dense_file)
    command = answer(cli, "plan --on 4090", file)["command"]
    shown = cli("plan", file, "--on", "4090", "--export", tmp_path / "out")
    (echo := tmp_path / "llama-server").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    echo.chmod(0o755)
    started = subprocess.run(
        ["/bin/sh", tmp_path / "out/llama-server.sh"], env={"PATH": tmp_path}, capture_output=True, text=True
    )

    assert [shlex.split(line) for line in shown.out.splitlines() if line.startswith("llama-server")] == [command]
    assert started.stdout.splitlines() == command[1:] and command[2] == str(file)
    assert f'FROM "{file}"\nPARAMETER num_ctx 2304' in (tmp_path / "out/Modelfile").read_text()


def test_the_export_says_what_ollama_cannot_be_told(cli, tmp_path):
    shown = cli("plan", "gpt-oss-120b", "--stack", "ollama", "--on", "2x3060,cpu:96GiB", "--export", tmp_path)

    assert "experts in RAM" in shown.err and "split over the GPUs" in shown.err
    assert "num_gpu" not in (tmp_path / "Modelfile").read_text()


def bench_rows(factor=1.0, **changes):
    common = {"model_type": "llama 8B Q4_K - Medium", "model_n_params": 8030261312, "model_size": 4912898304}
    common |= {"gpu_info": "RTX 4090", "n_gpu_layers": 99, "n_ubatch": 512, "flash_attn": True, "type_k": "f16"}
    tests = (({"n_prompt": 512, "n_gen": 0}, 11000), ({"n_prompt": 0, "n_gen": 128, "n_depth": 4096}, 140))
    noise = (0.99, 0.995, 1, 1.005, 1.01)
    return [common | test | {"samples_ts": [factor * rate * each for each in noise]} | changes for test, rate in tests]


@pytest.mark.parametrize(
    ("rows", "status"),
    [(bench_rows(), 0), (bench_rows(0.6), 1), (bench_rows(model_size=8e9), 3), (bench_rows(samples_ts=[0]), 2)],
)
@pytest.mark.parametrize("golden", ["bench", "estimate"])
def test_the_gate_holds_llama_bench_to_another_run_or_to_the_prediction(cli, tmp_path, rows, status, golden):
    first = bench_rows() if golden == "bench" else answer(cli, "estimate llama-3.1-8b --quantize q4_k_m --on 4090")
    (tmp_path / "golden.json").write_text(json.dumps(first), encoding="utf-16")
    (tmp_path / "run.jsonl").write_text("".join(json.dumps(row) + "\r\n" for row in rows))
    result = cli("gate", tmp_path / "golden.json", tmp_path / "run.jsonl")

    assert result.status == status
    assert status > 1 or ("tg128 @ d4096" in result.out and ("predicted" in result.out) == (golden == "estimate"))


def beside(cli, folder, on, rows):
    (folder / "golden.json").write_text(json.dumps(answer(cli, "estimate llama-3.1-8b --quantize q4_k_m --on", on)))
    (folder / "run.json").write_text(json.dumps(rows))
    return answer(cli, "gate", folder / "golden.json", folder / "run.json")


@pytest.mark.parametrize(
    ("ran", "flags"),
    [
        ({"tensor_split": "33.00"}, "--tensor-split 1,0"),
        ({"tensor_split": "0.00/10.00"}, "--tensor-split 0,1"),
        ({"tensor_split": "0.00"}, ""),
        ({"split_mode": "none", "main_gpu": 1}, "--tensor-split 0,1"),
        ({"n_batch": 128}, "--prefill-chunk 128"),
    ],
)
def test_the_gate_predicts_a_test_as_llama_bench_placed_it(cli, tmp_path, ran, flags):
    expected = answer(cli, f"estimate llama-3.1-8b --quantize q4_k_m --on 4090,3060 --seq 512 {flags}")
    (check,) = beside(cli, tmp_path, "4090,3060", bench_rows(**ran)[:1])["checks"]

    assert check["golden"] == pytest.approx(expected["prefill_tokens_per_second"])


@pytest.mark.parametrize(
    "ran",
    [
        {"no_kv_offload": True},
        {"no_op_offload": 1},
        {"tensor_buft_overrides": "ffn=CPU"},
        {"split_mode": "row"},
        {"type_v": "q4_0"},
        {"type_k": "q3_k"},
    ],
)
def test_a_run_under_options_that_are_not_described_is_not_held_to_the_prediction(cli, tmp_path, ran):
    result = beside(cli, tmp_path, "2x4090", bench_rows(**ran))
    assert (result["verdict"], [each["name"] for each in result["differences"]]) == ("not-comparable", list(ran))


def test_the_tests_of_a_sweep_are_judged_apart(cli, tmp_path):
    rows = [bench_rows(use_mmap=True)[0], bench_rows(0.2, use_mmap=False)[0]]
    verdicts = {check["mode"]: check["verdict"] for check in beside(cli, tmp_path, "4090", rows)["checks"]}

    assert verdicts == {"pp512 use_mmap=True": "pass", "pp512 use_mmap=False": "regression"}


def test_experts_go_to_ram_before_the_quant_goes_below_four_bits(cli):
    command = "plan qwen3-30b-a3b --stack llama.cpp --max-model-len 16k --on"
    assert answer(cli, command, "4080")["plan"]["quantize"] == "q3_k_m"
    assert "Below 4 bits" in cli(*command.split(), "4080").out
    assert answer(cli, command, "4080,cpu:64GiB")["plan"]["quantize"] == "q4_k_m"
    assert re.search("Q2_K .*GPU .* <- largest", cli(*command.split(), "4080,cpu:64GiB").out)


@pytest.mark.parametrize("on", ["4080,cpu:64GiB", "m4-max:36GiB", "gpu:16GiB,cpu:64GiB"])
def test_models_ends_with_a_command_that_gives_the_same_quant(cli, on):
    *table, command = cli("models", "gemma", "--on", on).out.splitlines()
    words = shlex.split(command)[1:]
    quant = cli(*words, "--json").json["plan"]["quantize"]
    assert [row for row in table if row.split()[:1] == [words[1]] and quant.upper() in row]
    assert quant not in ("q3_k_m", "q2_k")
