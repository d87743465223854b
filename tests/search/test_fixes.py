"""Each fix is appended to the command that failed, as a user would."""

import shlex

import pytest

from tests.tiny import write_config


def answer(cli, command, *more):
    result = cli(*command.split(), *more, "--json")
    return result.status, result.json.get("prediction", result.json)


def is_safe(prediction):
    return prediction["fits"] and not prediction["tight"]


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("estimate llama-3.1-8b --task train --on rtx-4090 --lora 16 --seq 4k", ["--recompute full", "--seq"]),
        ("estimate llama-3.1-8b --task train --on a100 --batch 4", ["--lora 16", "--quantize nf4", "xa100"]),
        ("estimate llama-3.1-8b --task train --on 2xh200 --dp 2 --shard none --batch 8", ["--grad-accum"]),
        ("estimate llama-3.1-8b --task generate --on rtx-3060", ["nf4", "int8", "2xrtx-3060", "rtx-3060,cpu"]),
        ("estimate llama-3.1-8b --task generate --on rtx-4090 --seq 48k", ["--prefill-chunk"]),
        ("plan llama-3.1-70b --on a100 --no-offload", ["2xa100", "nf4"]),
        ("plan llama-3.1-8b --on rtx-4090 --lora 8 --batch 1 --seq 4k --recompute none", ["--recompute full"]),
        ("plan gpt2 --on cpu:40MiB,disk --seq 64", ["MiB,disk"]),
    ],
)
def test_every_fix_fits_with_the_figures_that_it_gave(cli, command, expected):
    status, prediction = answer(cli, command)
    offered = " | ".join(fix["flags"] for fix in prediction["fixes"])

    assert (status, prediction["fits"]) == (1, False)
    assert [flags for flags in expected if flags not in offered] == [], offered
    for fix in prediction["fixes"]:
        status, fixed = answer(cli, command, *shlex.split(fix["flags"]))
        assert (status, fixed["peak_bytes"]) == (0, fix["peak_bytes"]), fix["flags"]
        assert fixed["tokens_per_second"] == pytest.approx(fix["tokens_per_second"])
        assert fix["changes_result"] == any(
            flag in fix["flags"] for flag in ("--lora", "--quantize", "--seq ", "--precision", "--optimizer ")
        )


def test_a_fix_has_no_part_that_it_could_do_without(cli):
    command = "estimate llama-3.1-8b --task train --on rtx-4090 --lora 16 --seq 8k"
    fix = answer(cli, command)[1]["fixes"][0]

    assert fix["flags"] == "--loss chunked --recompute full"
    assert answer(cli, command, "--loss", "chunked")[0] == answer(cli, command, "--recompute", "full")[0] == 1


def test_a_large_vocabulary_is_told_of_the_chunked_loss_even_when_it_fits(cli, tmp_path):
    def advice(vocab):
        folder = write_config(tmp_path / str(vocab), vocab_size=vocab)
        return cli("estimate", folder, "--task", "train", "--lora", 4, "--seq", 512, "--on", "cpu:4GiB").out

    assert "--loss chunked" in advice(32_768)
    assert "--loss chunked" not in advice(256)


def test_no_offload_refuses_what_offloading_would_fit(cli):
    command = "plan llama-3.1-8b --task generate --on rtx-3060,cpu:32GiB"
    status, prediction = answer(cli, command)
    assert (status, set(prediction["placement"]["device_map"].values())) == (0, {0, "cpu"})
    status, prediction = answer(cli, command, "--no-offload")
    assert (status, set(prediction["placement"]["device_map"].values())) == (1, {0})


@pytest.mark.parametrize("command", ["estimate llama-3.1-70b --task generate", "plan llama-3.2-3b --global-batch 4"])
def test_on_any_lists_the_fewest_of_each_card(cli, command):
    status, prediction = answer(cli, command, "--on", "any")
    options = prediction["options"]
    last = options[-1]
    fewer = last["count"] - 1 if "generate" in command and last["count"] <= 8 else last["count"] // 2

    assert (status, prediction["peak_bytes"]) == (0, options[0]["peak_bytes"])
    assert options == sorted(options, key=lambda option: (option["count"], option["capacity_bytes"]))
    assert is_safe(answer(cli, command, "--on", last["on"])[1])
    assert not is_safe(answer(cli, command, "--on", f"{fewer}x{last['on'].partition('x')[2]}")[1])


@pytest.mark.parametrize("verb", ["estimate", "plan"])
def test_a_run_that_offloads_is_told_how_not_to(cli, verb):
    command = f"{verb} llama-3.1-70b --task generate --on 2x4090,cpu:64GiB,disk"
    status, prediction = answer(cli, command)

    assert status == 0
    assert "--quantize nf4" in [fix["flags"] for fix in prediction["fixes"]]
    assert "To avoid offloading" in cli(*command.split()).out
    for fix in prediction["fixes"]:
        fixed = answer(cli, command, *shlex.split(fix["flags"]))[1]
        assert not {"cpu", "disk"} & set(fixed["placement"]["device_map"].values())
        assert fixed["tokens_per_second"] == pytest.approx(fix["tokens_per_second"])
        assert fixed["tokens_per_second"] > prediction["tokens_per_second"]
