import itertools
import json
import random
import shlex
import statistics
import subprocess
from collections import defaultdict

import pytest

import shardwise
from shardwise import Settings
from tests.published import errors_of, published_answers


@pytest.fixture
def ask(cli):
    def answer(line, command="estimate"):
        result = cli(command, *shlex.split(line), "--task", "serve", "--json")
        assert result.status < 2, result.err
        return result.json

    return answer


def token_bytes(answer):
    return answer["devices"][0]["parts"]["cache"] / answer["kv_cache_tokens"]


def test_published_runs(cli, reference_data, tmp_path):
    errors, refused = defaultdict(list), []
    for row, answer in published_answers(cli, reference_data / "gpu-runs/vllm.jsonl", tmp_path):
        assert answer, row["flags"]
        if row.get("out_of_memory"):
            assert not answer["fits"] and answer["fixes"]
            continue
        refused.append(not answer["fits"])
        for key, error in errors_of(row, answer).items():
            errors[key].append(abs(error))
    assert statistics.mean(refused) < 0.02
    limits = {"device_weight_bytes": 0.01, "kv_cache_tokens": 0.02, "tpot_seconds": 0.12, "ttft_seconds": 0.28}
    for key, limit in (limits | {"tokens_per_second": 0.25}).items():
        assert statistics.median(errors[key]) < limit, key


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("llama-3.1-8b --on h100", 32 * 2 * 8 * 128 * 2),
        ("llama-3.1-8b --on h100 --cache-dtype fp8", 32 * 2 * 8 * 128),
        ("llama-3.1-8b --on 2xh100 --pp 2", 16 * 2 * 8 * 128 * 2),
        ("qwen3-30b-a3b --on 4xh100 --tp 4", 48 * 2 * 128 * 2),
        ("qwen3-30b-a3b --on 8xh100 --tp 8", 48 * 2 * 128 * 2),  # four key/value heads, so they are copied
        ("deepseek-v3 --on 8xh200 --tp 8", 61 * 576 * 2),
    ],
)
def test_what_a_token_takes_on_each_gpu(ask, line, expected):
    assert token_bytes(ask(line)) == pytest.approx(expected, rel=1e-3)


def test_windows_and_recurrent_layers_make_long_requests_cheaper(ask):
    for model in ("gemma-3-27b", "qwen3.5-27b"):
        short, long = (token_bytes(ask(f"{model} --on h200 --seq {seq}")) for seq in ("1k", "100k"))
        assert long < short / 2


def test_the_release_sets_the_size_of_the_cache(ask):
    line = "qwen3-8b --on h100 --stack vllm@"
    old, newer, newest = (ask(line + version)["kv_cache_tokens"] for version in ("0.11", "0.19", "0.35"))
    assert old < newer < newest


@pytest.mark.parametrize(
    "line",
    [
        "llama-3.3-70b --on h100",
        "qwen3-32b --on h100 --stack vllm@0.11 --max-model-len 32000",
        "llama-3.1-8b --on rtx-4090 --max-model-len 128k",
        "llama-3.1-8b --on h100 --stack vllm@0.19 --memory-utilization 1",
        "deepseek-v3 --on 8xh100 --tp 8",
    ],
)
def test_every_fix_starts_a_server_that_would_not(ask, line):
    answer = ask(line)
    assert not answer["fits"] and answer["fixes"] and answer["tpot_seconds"] is None
    for fix in answer["fixes"]:
        assert ask(f"{line} {fix['flags']}")["fits"], fix
        assert fix["changes_result"] == ("--quantize" in fix["flags"] or "fp8" in fix["flags"])


def test_a_full_cache_makes_requests_wait(cli, ask):
    line = "qwen3-32b --on h100 --concurrency "
    easy, crowded = ask(line + "8"), ask(line + "200")
    assert not easy["evicts"] and crowded["evicts"]
    assert crowded["ttft_seconds"] > 20 * easy["ttft_seconds"]
    assert next(iter(crowded["ttft"]["causes"])) == "the queue"
    assert "wait in the queue" in cli("estimate", *line.split(), 200, "--task", "serve").err


def test_the_figures_agree_with_each_other_and_with_the_datasheet():
    draw = random.Random(0)
    for _ in range(40):
        users, seq, new_tokens = (round(2 ** draw.uniform(low, high)) for low, high in ((0, 9), (4, 13), (4, 11)))
        dp, tp = draw.choice((1, 2)), draw.choice((1, 2))
        asked = Settings(task="serve", concurrency=users, seq=seq, new_tokens=new_tokens, dp=dp, tp=tp, price=2)
        answer = shardwise.estimate("llama-3.1-8b", asked, on="4xh100")
        assert answer.tpot_seconds > 15e9 / tp / 3.35e12
        assert answer.ttft_seconds > 2 * 7e9 * seq / tp / 989e12
        assert answer.tokens_per_second <= 1.1 * users / answer.tpot_seconds
        assert answer.cost_per_million_tokens * answer.tokens_per_second * 3600 == pytest.approx(2e6 * dp * tp)
        assert all(sum(device.parts.values()) == device.peak_bytes for device in answer.devices)
        assert answer.fits == all(
            each.peak_bytes + each.reserve_bytes <= each.capacity_bytes for each in answer.devices
        )


@pytest.mark.parametrize(("model", "tpot"), [("qwen3-32b", 0.03), ("qwen3-30b-a3b", 0.012)])
def test_a_plan_is_as_good_as_any_on_a_grid(model, tpot):
    asked = Settings(task="serve", seq=1024, new_tokens=128, ttft=1.0, tpot=tpot)
    chosen = shardwise.plan(model, asked, on="4xh100").prediction
    assert chosen.ttft.high <= 1 and chosen.tpot.high <= tpot and chosen.setup.quantize is None
    rates = []
    for (tp, pp), chunk, users in itertools.product(
        ((1, 1), (2, 1), (4, 1), (1, 2), (2, 2), (1, 4)), (1024, 8192), (4, 8, 16, 32, 48, 64, 96, 128)
    ):
        fixed = {"tp": tp, "pp": pp, "prefill_chunk": chunk, "concurrency": users, "max_seqs": users}
        found = shardwise.estimate(model, asked.replace(ttft=None, tpot=None, **fixed), on="4xh100")
        if found.fits and not found.evicts and found.ttft.high <= 1 and found.tpot.high <= tpot:
            rates.append(found.tokens_per_second)
    assert chosen.tokens_per_second >= 0.94 * max(rates)


def test_the_fewest_gpus_carry_the_load_and_fewer_do_not(ask):
    line = "llama-3.3-70b --ttft 1s --tpot 40ms --concurrency 100"
    flags = ask(f"{line} --on 64xh100", "plan")["prediction"]["fewest_gpus"]
    found = ask(f"{line} {flags}")
    assert found["fits"] and not found["unmet"] and not found["evicts"]
    gpus = found["setup"]["tp"] * found["setup"]["pp"] * found["setup"]["dp"]
    assert not ask(f"{line} --on {gpus - 1}xh100", "plan")["fits"]


def test_limits_that_cannot_be_met_show_the_nearest(ask):
    line = "llama-3.3-70b --on 2xh100 --tpot 5ms"
    answer = ask(line, "plan")
    assert not answer["fits"] and answer["prediction"]["unmet"] == ["--tpot"]
    assert answer["fixes"][-1]["flags"].startswith("--tpot")
    assert all(ask(f"{line} {fix['flags']}", "plan")["fits"] for fix in answer["fixes"])


def test_any_card_lists_those_that_carry_the_load(ask):
    line = "qwen3-32b --concurrency 32 --tpot 50ms"
    options = ask(f"{line} --on any", "plan")["prediction"]["options"]
    assert len(options) > 3
    assert all(ask(f"{line} --on {option['on']}", "plan")["fits"] for option in options[:4])


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("llama-3.1-8b --on 3xh100 --tp 3", "--tp 1 or 2"),
        ("qwen3-8b --on h100 --max-model-len 1M", "40,960"),
        ("qwen3-8b --on h100 --seq 4k --max-model-len 2k", "--max-model-len 4352"),
        ("qwen3-8b --on mi300x --quantize nvfp4", "FP8 or AWQ"),
        ("gpt-oss-20b --on 2xt4", "compute capability 8.0"),
        ("qwen3-8b --on h100 --quantize nf4", "fp8, awq"),
        ("qwen3-8b --on m4-max", "llama.cpp"),
        ("qwen3-8b --on 2xh100 --ep 2", "has none"),
        ("qwen3-8b --on h100 --batch 8", "--concurrency 8"),
        ("qwen3-8b --on h100 --tp 2", "1 is listed"),
        ("qwen3-8b --on h100 --cache-dtype q4_0", "auto or fp8"),
        ("gpt-oss-20b --on h100 --stack vllm@0.9.2", "vllm@0.10"),
        ("qwen3-8b --on h100 --lora 8", "--lora"),
    ],
)
def test_bad_input_is_refused_with_what_would_work(cli, line, words):
    result = cli("estimate", *line.split(), "--task", "serve")
    assert result.status == 2 and words in " ".join(result.err.split())


def test_generate_at_a_large_batch_points_here(cli):
    shown = cli("estimate", "qwen3-8b", "--task", "generate", "--on", "h100", "--batch", 64).out
    assert "--task serve" in " ".join(shown.split())


def test_an_exported_script_passes_the_name_as_one_word(cli, tmp_path):
    folder = tmp_path / "a model; $(touch x) 'q'"
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "max_position_embeddings": 4096}))
    answer = cli("plan", folder, "--task", "serve", "--on", "2xh100", "--export", tmp_path / "out", "--json").json
    (tmp_path / "vllm").write_text('#!/bin/sh\nprintf "%s\\n" vllm "$@"\n')
    (tmp_path / "vllm").chmod(0o755)
    for script, key in (("vllm-serve.sh", "command"), ("vllm-bench.sh", "bench_command")):
        done = subprocess.run(
            ["/bin/sh", tmp_path / "out" / script], env={"PATH": tmp_path}, capture_output=True, text=True, check=True
        )
        assert done.stdout.splitlines() == answer[key] and str(folder) in answer[key]


def test_a_saved_plan_gives_the_same_prediction(cli, ask, tmp_path):
    planned = ask(f"qwen3-30b-a3b --on 4xh100 --tpot 30ms -o {tmp_path / 'plan.json'}", "plan")["prediction"]
    again = cli("estimate", "qwen3-30b-a3b", "--plan", tmp_path / "plan.json", "--json").json
    assert all(again[key] == planned[key] for key in ("setup", "kv_cache_tokens", "ttft_seconds", "tpot_seconds"))


def test_a_hybrid_starts_only_with_a_block_for_each_sequence(cli, ask):
    line = "qwen3.5-27b --on h100"
    lowered = ask(line)
    seqs, block = lowered["setup"]["max_seqs"], 16 * 784 * 2 * 4 * 256 * 2  # 16 layers a group, 784 tokens a block
    blocks = lowered["devices"][0]["parts"]["cache"] // block
    assert lowered["fits"] and not lowered["tight"] and 0.8 * blocks < seqs <= blocks < 1024
    assert f"--max-num-seqs {seqs}" in " ".join(cli("estimate", *line.split(), "--task", "serve").err.split())
    for users in (1, 2000):
        refused = ask(asked := f"{line} --max-seqs 1024 --concurrency {users}")
        assert not refused["fits"] and refused["devices"][0]["parts"]["cache"] == 1024 * block
        fewer = [fix["flags"] for fix in refused["fixes"] if "--max-seqs" in fix["flags"]]
        assert fewer and ask(f"{asked} {fewer[0]}")["fits"]
    crowded = ask(f"{line} --concurrency 2000", "plan")["prediction"]
    assert crowded["fits"] and crowded["setup"]["max_seqs"] <= crowded["devices"][0]["parts"]["cache"] // block


def test_a_step_of_gemma_4_holds_a_video(cli, ask):
    assert ask("gemma-4-31b --on 2xh100 --tpot 30ms", "plan")["plan"]["prefill_chunk"] >= 2496
    assert ask("gemma-4-31b --on 2xl40s --tp 2")["setup"]["prefill_chunk"] == 2496
    assert ask("gemma-3-27b --on 2xl40s --tp 2")["setup"]["prefill_chunk"] == 2048
    short = cli("plan", "gemma-4-31b", "--task", "serve", "--on", "h200", "--prefill-chunk", 2048)
    assert "--language-model-only" in short.err


def test_a_plan_takes_steps_as_long_as_its_sequences(ask):
    answer = ask("qwen2.5-0.5b --on h200 --max-seqs 20000", "plan")
    assert answer["plan"]["prefill_chunk"] == 20000 and answer["plan"]["concurrency"] > 100


def test_a_line_that_would_load_other_weights_is_warned_of(cli):
    result = cli("plan", "qwen3-8b", "--task", "serve", "--on", "4090", "--quantize", "awq")
    assert "would load Qwen/Qwen3-8B as it is stored" in " ".join(result.err.split())


def test_where_no_card_will_do_the_nearest_is_shown(cli):
    result = cli("plan", *["qwen3-8b", "--task", "serve", "--on", "any", "--tp", 8, "--pp", 2, "--tpot", "1ms"])
    assert "nearest on 16 × B200" in result.out and "no card carries" in result.err


def test_prices_by_card_find_the_cheapest_that_carry_the_load(cli):
    load = ("plan", "qwen3-32b", "--concurrency", 100, "--tpot", "50ms", "--json", "--on")
    prices = {"a100-sxm-80gb": 1.0, "h100-sxm": 2.5, "b200": 30.0}
    found = cli(*load, "any", "--price", "a100=1,H100=$2.50,b200=30").json["prediction"]

    def carries(count, card):
        answer = cli(*load, f"{count}x{card}").json
        return answer["fits"] and not answer["fixes"]

    fewest = {card: next(count for count in range(1, 33) if carries(count, card)) for card in prices}
    costs = sorted((count * prices[card], f"{count}x{card}") for card, count in fewest.items())
    assert [(option["cost_per_hour"], option["on"]) for option in found["options"]] == costs
    assert found["cost_per_million_tokens"] * found["tokens_per_second"] * 3600 == pytest.approx(1e6 * costs[0][0])
    assert not costs[0][1].endswith("b200")  # the fewest cards, and the dearest


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--task serve --on h100 --price a100=1", "has none for h100-sxm"),
        ("--task serve --on any --price h1000=1", "unknown card in --price 'h1000'"),
        ("--task serve --on any --price h100=1,h100-sxm=2", "two prices"),
        ("--task serve --on any --price h100=1,b200", "h100=2.50,b200=5.50"),
        ("--task train --on h100 --tokens 1B --price h100=1", "goes with --task serve"),
        ("--stack llama.cpp --on h100 --price h100=1", "--price h100=1 does not go"),
    ],
)
def test_prices_by_card_are_checked(cli, flags, message):
    result = cli("plan", "qwen3-8b", *flags.split())
    assert result.status == 2 and message in result.err


LOAD = ("plan", "llama-3.3-70b", "--concurrency", 200, "--tpot", "50ms", "--json", "--on")


@pytest.mark.parametrize("flags", ["8xh100", "8xh100 --quantize fp8 --cache-dtype fp8", "2xh100"])
def test_a_queue_does_not_meet_a_limit_on_the_time_per_token(cli, flags):
    result = cli(*LOAD, *flags.split())
    assert result.status == 1
    assert result.json["prediction"]["unmet"]


def test_a_limit_that_only_the_range_passes_is_explained(cli):
    found = cli(*LOAD, "16xh100").json["prediction"]
    assert found["tpot"]["value"] < 0.05 < found["tpot"]["high"]
    assert any("whole range" in text for text in found["warnings"])


def test_no_more_gpus_are_offered_than_the_load_needs(cli):
    offered = next(fix["flags"] for fix in cli(*LOAD, "16xh100").json["fixes"] if fix["flags"].startswith("--on"))
    fewest = next(count for count in range(17, 33) if cli(*LOAD, f"{count}xh100").status == 0)
    assert offered == f"--on {fewest}xh100-sxm"


def test_a_priced_card_that_cannot_serve_is_named(cli):
    found = cli(*LOAD, "any", "--price", "b200=5,t4=0.1").json["prediction"]
    assert [option["on"] for option in found["options"]] == ["8xb200"]
    assert any(text.endswith("on t4") for text in found["assumptions"])
