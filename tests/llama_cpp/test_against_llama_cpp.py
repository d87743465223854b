"""Types, sizes and placements beside those of the real llama.cpp, on files without weights."""

import json
import random
import subprocess

import pytest

import shardwise
from shardwise import Hardware, Settings
from shardwise.spec.gguf import QUANTS
from tests.llama_cpp import real
from tests.llama_cpp.models import CONFIGS, DENSE, EXPERTS

pytestmark = real.needs_llama_cpp
LOGGED = 0.02 * real.MiB  # the log rounds each buffer


@pytest.mark.parametrize("name", CONFIGS)
def test_every_quant_has_the_size_that_llama_quantize_gives(name, weightless, tmp_path):
    quants = [quant for quant in QUANTS if quant not in ("f32", "bf16")]
    for quant in (
        quants if name in ("dense", "8 experts") else ["q4_k_m", "iq2_m", *random.Random(name).sample(quants, 4)]
    ):
        stored = sum(size for _, size in weightless.write(tmp_path / "m.gguf", CONFIGS[name], quant).values())
        from_config = shardwise.estimate(CONFIGS[name], Settings(quantize=quant), "cpu:8GiB")
        from_header = shardwise.estimate(tmp_path / "m.gguf", on="cpu:8GiB")

        assert (from_header.weight_bytes, from_header.route, from_header.setup.quantize) == (stored, "header", quant)
        assert (from_config.weight_bytes, from_config.route) == (stored, "config"), quant


@pytest.mark.parametrize("name", CONFIGS)
def test_the_server_takes_the_line_and_allocates_what_was_said(name, weightless, tmp_path):
    rng, file = random.Random(name), tmp_path / "my model's; file.gguf"
    weightless.write(file, CONFIGS[name], "q4_k_m")
    cache = rng.choice(("f16", "q8_0", "q4_0"))
    settings = Settings(max_model_len=rng.choice((3000, 4096)), batch=rng.choice((1, 3)), cache_dtype=cache)
    settings = settings.replace(attention="eager" if cache == "f16" else None, prefill_chunk=rng.choice((256, 512)))
    result = shardwise.plan(file, settings, "cpu:8GiB")
    ours, found = result.prediction.devices[0].parts, real.served(result.command)["host"]

    assert ours["weights"] == pytest.approx(found["weights"], abs=LOGGED)
    assert ours["cache"] == pytest.approx(found["cache"], abs=LOGGED)
    assert (
        shardwise.estimate(CONFIGS[name], settings.replace(quantize="q4_k_m"), "cpu:8GiB").kv_cache_bytes
        == ours["cache"]
    )
    assert ours["activations"] == pytest.approx(found["compute"], rel=0.35)


@real.needs_simulated_gpus
@pytest.mark.parametrize(
    ("config", "on", "flags"),
    [
        (DENSE, "2xgpu:1GiB", {"tensor_split": "1,1"}),
        (DENSE, "2xgpu:1GiB", {"tensor_split": "0.7,0.3", "gpu_layers": 5}),
        (CONFIGS["windows"], "gpu:1GiB", {"gpu_layers": 8}),
        (DENSE, "gpu:36MiB,gpu:60MiB", {}),
        (DENSE, "gpu:32MiB,cpu:1GiB", {}),
        (EXPERTS, "gpu:64MiB,cpu:1GiB", {}),
        (EXPERTS, "gpu:44MiB,gpu:36MiB,cpu:1GiB", {}),
    ],
)
def test_each_gpu_gets_its_layers_and_has_room_for_them(config, on, flags, weightless, tmp_path):
    weightless.write(tmp_path / "m.gguf", config, "q4_k_m")
    result = shardwise.plan(tmp_path / "m.gguf", Settings(max_model_len=2048, **flags), Hardware(on=on, reserve=0))
    gpus = result.prediction.computing
    found = real.served(result.command, len(gpus))

    assert result.fits
    assert sum(found[index]["units"] for index in range(len(gpus))) == result.plan.gpu_layers
    for index, gpu in enumerate(gpus):
        assert gpu.parts["weights"] == pytest.approx(found[index]["weights"], abs=LOGGED)
        assert gpu.parts["cache"] == pytest.approx(found[index]["cache"], abs=LOGGED)
        assert sum(found[index][part] for part in ("weights", "cache", "compute")) <= gpu.capacity_bytes
    assert result.prediction.devices[-1].parts["weights"] == pytest.approx(found["host"]["weights"], abs=2 * LOGGED)


def test_a_model_that_llama_cpp_has_split_reads_as_the_whole(dense_file, cli, tmp_path):
    real.run("llama-gguf-split", "--split-max-tensors", 30, dense_file, tmp_path / "part")
    first, second, last = sorted(tmp_path.iterdir())
    whole = cli("estimate", dense_file, "--on", "4090", "--json").json

    for name in (first, last, tmp_path):
        answer = cli("plan", name, "--on", "4090", "--json").json
        assert answer["prediction"]["devices"] == whole["devices"]
        assert answer["command"][2] == str(first)
    second.unlink()
    assert f"{second} is missing" in cli("estimate", first).err
    assert "one of 3 parts" in cli("estimate", first.rename(tmp_path / "renamed.gguf")).err


def test_the_gate_reads_what_the_printed_bench_line_prints(dense_file, cli, tmp_path):
    saved = tmp_path / "plan.json"
    words = cli("plan", dense_file, "--on", "cpu:4GiB", "--seq", 40, "--new-tokens", 4, "-o", saved, "--json").json
    printed = subprocess.run(
        [*words["bench_command"], "-t", "1"], env=real.environment(), capture_output=True, check=True
    )
    (run := tmp_path / "run.json").write_bytes(printed.stdout)
    measured = {"pp40": json.loads(printed.stdout)[0]["samples_ts"], "tg4": json.loads(printed.stdout)[1]["samples_ts"]}
    checks = {check["mode"]: check for check in cli("gate", saved, run, "--json").json["checks"]}

    assert {mode: check["run"] for mode, check in checks.items()} == {
        mode: sorted(ts)[2] for mode, ts in measured.items()
    }
    assert checks["pp40"]["golden"] == pytest.approx(words["prediction"]["prefill_tokens_per_second"])
    assert [check["change"] for check in cli("gate", run, run, "--json").json["checks"]] == [0, 0]
