"""Questions that people bring, and what an expert would answer."""

import pytest

import shardwise
from shardwise.search.estimator import Estimator
from tests.tiny import TINY_LLAMA


def fixes(cli, command):
    document = cli(*command.split(), "--json").json
    return document["fixes"]


def test_of_fixes_that_cost_the_same_the_safest_leads_and_qlora_is_offered(cli):
    found = fixes(cli, "estimate llama-3.1-8b --task train --on 4090 --lora 16 --seq 4096")

    assert found[0]["flags"] == "--loss chunked --recompute full"
    assert any("--quantize nf4" in fix["flags"] for fix in found)


def test_fixes_that_keep_full_training_come_before_adapters(cli):
    found = fixes(cli, "plan llama-3.1-8b --task train --on 2xa6000 --seq 4k")
    flags = [fix["flags"] for fix in found]

    assert flags.index("--precision bf16-true") < flags.index("--lora 16")
    assert any("adamw-8bit" in each for each in flags[: flags.index("--lora 16")])
    assert [fix["changes_method"] for fix in found] == sorted(fix["changes_method"] for fix in found)


def test_where_nothing_fits_the_answer_gives_the_fewest_cards(cli):
    command = "estimate kimi-k2 --task train --on 8xh100 --lora 16 --seq 1024"
    fix = next(fix for fix in fixes(cli, command) if "xh100" in fix["flags"])

    assert "--on 24xh100-sxm " in fix["flags"] and cli(*command.split(), *fix["flags"].split()).status == 0
    assert cli("plan", *command.split()[1:], "--stack", "transformers", "--on", "16xh100").status == 1


def test_the_room_for_a_prompt_is_also_given_for_chunked_prefill(cli):
    command = ["estimate", "gpt-oss-20b", "--task", "generate", "--on", "4090"]
    answer = cli(*command, "--json").json
    longest = answer["max_seq_chunked"]

    assert longest > 5 * answer["max_seq"]
    assert f"{longest:,}" in cli(*command).out
    assert cli(*command, "--seq", longest, "--prefill-chunk", 512).status == 0


def test_a_large_batch_split_by_layers_is_told_that_this_is_no_server(cli):
    def codes(batch):
        command = f"plan llama-3.3-70b --task generate --on 8xh100 --batch {batch} --json"
        return [note["code"] for note in cli(*command.split()).json["prediction"]["notes"]]

    assert "not-a-server" in codes(200)
    assert "not-a-server" not in codes(1)


def test_the_terminal_and_the_page_count_the_same_layouts(cli, tmp_path):
    pytest.importorskip("plotly")
    command = ["plan", "llama-3.1-8b", "--task", "train", "--on", "8xh100"]
    tried = len(cli(*command, "--json").json["alternatives"]) + 1
    shown = cli(*command, "--html", tmp_path / "plan.html").out

    assert f"of {tried} tried" in shown
    assert f"{tried} layouts" in (tmp_path / "plan.html").read_text()


def test_a_model_may_be_a_name_a_dict_or_a_transformers_config():
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(**TINY_LLAMA)
    real = transformers.AutoModelForCausalLM.from_config(config).num_parameters()

    def parameters(model):
        return shardwise.estimate(model, shardwise.Settings(task="generate"), "4090").parameters

    assert parameters(TINY_LLAMA) == parameters(config) == real
    assert parameters(shardwise.ModelRef("gpt2")) == 124_439_808


def test_the_reduction_is_held_back_where_the_network_is_slow_and_memory_allows():
    settings = shardwise.Settings(task="train", global_batch=256, batch=1, shard="full", tp=1, pp=1, dp_replicate=1)
    slow = shardwise.Hardware(on="16xh100", network="100Gbit/s")
    chosen = shardwise.plan("llama-3.2-3b", settings, slow)
    eager = shardwise.estimate("llama-3.2-3b", settings.replace(stack="shardwise"), slow)

    assert chosen.plan.defer_reduce
    assert chosen.prediction.tokens_per_second > 1.1 * eager.tokens_per_second
    assert not shardwise.plan("llama-3.1-70b", settings, slow.replace(on="32xh100")).plan.defer_reduce


def test_fused_kernels_join_a_fix_that_they_speed_up(cli):
    command = "estimate qwen3.5-27b --task train --lora 16 --on h100"
    fused, plain, *_ = fixes(cli, command)
    run = cli(*command.split(), *fused["flags"].split(), "--json").json

    assert fused["flags"] == f"--recurrence fused {plain['flags']}"
    assert (run["fits"], run["tokens_per_second"]) == (True, fused["tokens_per_second"])
    assert fused["tokens_per_second"] > plain["tokens_per_second"]


@pytest.mark.parametrize("held", ["", "--dp 4 --batch 2 --grad-accum 3", "--global-batch 8"])
def test_another_split_of_the_same_cards_comes_before_more_cards(cli, held):
    command = f"estimate llama-3.1-8b --task train --on 4x4090 --lora 16 --seq 64k {held}"
    asked = cli(*command.split(), "--json").json
    flags = asked["fixes"][0]["flags"].split()
    fixed = cli(*command.split(), *flags, "--json").json

    def global_batch(layout):
        return layout["dp"] * layout["batch"] * layout["grad_accum"]

    assert "--tp" in flags and "--on" not in flags
    assert (fixed["fits"], fixed["tight"]) == (True, False)
    assert global_batch(fixed["layout"]) == global_batch(asked["layout"])


@pytest.mark.parametrize(
    "command",
    [
        "estimate llama-3.1-8b --task train --on 4090 --lora 16 --seq 4096",
        "estimate llama-3.2-3b --task generate --on t4 --seq 8k",
        "estimate llama-3.1-8b --task generate --on 4090 --batch 16",
    ],
)
def test_no_fix_adds_a_needless_sacrifice_to_another(cli, command):
    found = [set(fix["flags"].removeprefix("--").split(" --")) for fix in fixes(cli, command)]
    extras = [longer - shorter for longer in found for shorter in found if shorter < longer]

    assert len(found) > 3
    assert all(extra == {"quantize nf4"} for extra in extras), extras


def test_more_cards_are_offered_only_in_numbers_that_make_sense(cli):
    def counts(command):
        flags = [fix["flags"].split() for fix in fixes(cli, command)]
        return [int(each[each.index("--on") + 1].partition("x")[0]) for each in flags if "--on" in each]

    assert counts("estimate llama-3.1-8b --task train --on 8xa100-40gb --batch 4 --shard none") == []
    assert set(counts("estimate mixtral-8x7b --task train --lora 8 --on a100")) == {2}


def test_the_room_for_a_sequence_ends_with_the_position_table():
    assert shardwise.estimate("gpt2", shardwise.Settings(task="train", seq=2048), "a100").max_seq == 1024


def test_a_change_that_fits_alone_is_not_tried_with_helpers(monkeypatch):
    tried, fits = [], Estimator.fits
    monkeypatch.setattr(Estimator, "fits", lambda self, request: tried.append(request.settings) or fits(self, request))
    found = shardwise.estimate("llama-3.1-8b", shardwise.Settings(task="train"), "h100").fixes

    assert "--precision bf16-true" in [fix.flags for fix in found]
    assert {each.recompute for each in tried if each.precision == "bf16-true"} == {None}
    assert len([each for each in tried if each.seq]) == 1  # the state alone is too large, whatever the length
