import json

import pytest


def saved(path, tpot_ms, ttft_ms=200.0, **changes):
    """Write the keys that vLLM 0.35's `benchmarks/serve.py` saves, for 64 users."""
    seconds = 10 * (ttft_ms + 255 * tpot_ms) / 1e3
    row = {"backend": "openai", "model_id": "Qwen/Qwen3-8B", "num_prompts": 640, "request_rate": "inf"}
    row |= {"max_concurrency": 64, "duration": seconds, "completed": 640, "failed": 0}
    row |= {"total_input_tokens": 640 * 1024, "total_output_tokens": 640 * 256, "output_throughput": 163840 / seconds}
    row |= {"mean_ttft_ms": ttft_ms, "std_ttft_ms": ttft_ms / 4, "mean_tpot_ms": tpot_ms, "std_tpot_ms": tpot_ms / 20}
    path.write_text(json.dumps(row | changes))
    return path


@pytest.mark.parametrize(
    ("changes", "verdict"),
    [
        ({"tpot_ms": 16.1}, "pass"),
        ({"tpot_ms": 20}, "regression"),
        ({"tpot_ms": 15, "ttft_ms": 400}, "regression"),
        ({"tpot_ms": 16, "failed": 3}, "regression"),
        ({"tpot_ms": 16, "model_id": "another"}, "not-comparable"),
        ({"tpot_ms": 16, "max_concurrency": 8}, "not-comparable"),
    ],
)
def test_two_runs(cli, tmp_path, changes, verdict):
    files = saved(tmp_path / "a.json", 16), saved(tmp_path / "b.json", **changes)
    assert cli("gate", *files, "--json").json["verdict"] == verdict


def test_a_run_beside_its_prediction(cli, tmp_path):
    plan = tmp_path / "plan.json"
    flags = "qwen3-8b --task serve --on h100 --seq 1024 --new-tokens 256 --concurrency 64 --json"
    predicted = cli("plan", *flags.split(), "-o", plan).json["prediction"]
    tpot, ttft = 1e3 * predicted["tpot_seconds"], 1e3 * predicted["ttft_seconds"]
    near = cli("gate", plan, saved(tmp_path / "near.json", 1.1 * tpot, ttft))
    assert near.status == 0 and "TPOT" in near.out and "TTFT" in near.out
    assert cli("gate", plan, saved(tmp_path / "slow.json", 2 * tpot, ttft), "--json").json["verdict"] == "regression"


def test_appended_results_are_each_a_load(cli, tmp_path):
    rows = [saved(tmp_path / "one.json", 16, max_concurrency=users).read_text() for users in (8, 64)]
    (tmp_path / "both.json").write_text("\n".join(rows))
    shown = cli("gate", tmp_path / "both.json", tmp_path / "both.json")
    assert shown.status == 0 and "8×(" in shown.out and "64×(" in shown.out


@pytest.mark.parametrize("key", ["completed", "output_throughput", "total_output_tokens"])
def test_a_run_in_which_nothing_ended_is_refused(cli, tmp_path, key):
    result = cli("gate", saved(tmp_path / "a.json", 16), saved(tmp_path / "b.json", 16, **{key: 0}))
    assert result.status == 2 and key in result.err


def test_appended_results_of_two_models_are_refused(cli, tmp_path):
    rows = [saved(tmp_path / "one.json", 16, model_id=name).read_text() for name in ("Qwen/Qwen3-8B", "another")]
    (tmp_path / "both.json").write_text("\n".join(rows))
    result = cli("gate", saved(tmp_path / "a.json", 16), tmp_path / "both.json")
    assert result.status == 2 and "several models" in " ".join(result.err.split())
