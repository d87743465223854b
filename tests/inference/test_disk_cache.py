"""The cache of converted weights: what its key covers, and what a kill leaves in it."""

import multiprocessing
import os
import shutil

import peft
import pytest
import torch

import shardwise
from shardwise.spec.paths import cache_folder
from tests.inference.folders import PROMPT, SHORT, edit_json, greedy, reference, save, streams

ON = shardwise.Hardware(on="cpu:600KiB,disk", reserve=0)


@pytest.fixture
def adapter(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDWISE_HOME", str(tmp_path / "home"))
    config = peft.LoraConfig(r=4, lora_alpha=4, target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(reference(save(tmp_path / "base")), config).save_pretrained(tmp_path / "adapter")
    return tmp_path / "adapter"


def streamed_tokens(folder):
    model, _ = shardwise.load(folder, SHORT, ON)
    assert streams(model)
    return greedy(model, PROMPT[0].tolist(), 4)


def pefts_tokens(folder):
    return greedy(peft.AutoPeftModelForCausalLM.from_pretrained(folder).merge_and_unload(), PROMPT[0].tolist(), 4)


def drafts():
    return list(cache_folder().rglob("*.partial"))


@pytest.mark.parametrize("changes", [{"lora_alpha": 32}, {"use_rslora": True}, {"alpha_pattern": {"down_proj": 64}}])
def test_a_changed_config_is_merged_again(adapter, changes):
    before = streamed_tokens(adapter)
    edit_json(adapter / "adapter_config.json", **changes)
    assert streamed_tokens(adapter) == pefts_tokens(adapter) != before


def test_a_file_that_keeps_its_size_and_date_is_merged_again_and_an_unchanged_one_is_not(adapter, tmp_path):
    before, file = streamed_tokens(adapter), adapter / "adapter_model.safetensors"
    assert (streamed_tokens(adapter), len(list(cache_folder().glob("converted/*")))) == (before, 1)
    other = peft.AutoPeftModelForCausalLM.from_pretrained(adapter)
    with torch.no_grad():
        for name, parameter in other.named_parameters():
            parameter.mul_(-4 if "lora_B" in name else 1)
    other.save_pretrained(tmp_path / "other")
    status = file.stat()
    shutil.copyfile(tmp_path / "other" / file.name, file)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert streamed_tokens(adapter) == pefts_tokens(adapter) != before


def convert_until_killed(folder, reached):
    """Load, and stop for good as the first draft is about to be renamed."""
    import sys
    import time

    def pause(event, arguments):
        if event == "os.rename" and str(arguments[0]).endswith(".partial"):
            reached.set()
            time.sleep(600)

    torch.set_num_threads(1)
    sys.addaudithook(pause)
    shardwise.load(folder, SHORT, ON)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_the_next_run_clears_a_killed_conversion_and_leaves_a_live_one(adapter, tmp_path):
    context = multiprocessing.get_context("fork")
    reached = context.Event()
    child = context.Process(target=convert_until_killed, args=(adapter, reached))
    child.start()
    try:
        assert reached.wait(120)
        shardwise.load(tmp_path / "base", SHORT, "cpu")
        assert len(drafts()) == 1
    finally:
        child.kill()
        child.join()
    assert len(drafts()) == 1
    shardwise.load(tmp_path / "base", SHORT, "cpu")  # of another model, with nothing to convert
    assert drafts() == []
    assert streamed_tokens(adapter) == pefts_tokens(adapter)
