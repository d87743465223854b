"""Questions that people bring, and what an expert would answer."""

import pytest

import shardwise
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

    assert cli(*command.split(), *fix["flags"].split()).status == 0
    assert cli(*command.split(), *fix["flags"].split(), "--on", "24xh100").status == 1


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
