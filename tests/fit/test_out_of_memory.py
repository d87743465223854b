"""The flags that an out-of-memory error offers are added to the command, as a user would."""

import re

import pytest

import shardwise
from shardwise.api.requests import model_of
from shardwise.api.running import guarded_run
from shardwise.spec.errors import Shortage
from shardwise.spec.plan import PreparedRun
from shardwise.spec.units import GiB


def failed(monkeypatch, model, settings, on, *, over_bytes):
    """Return the predicted peak of a planned job, and the hint when its tensors reach that much more."""
    monkeypatch.setattr("shardwise.api.running._own_gpus", lambda job: [])
    result = shardwise.plan(model, shardwise.Settings(**settings), on)
    peak, card = result.prediction.peak_bytes, result.prediction.devices[0].capacity_bytes
    job = PreparedRun(model=model_of(model), plan=result.plan, prediction=result.prediction)
    with pytest.raises(shardwise.GpuMemoryError) as caught, guarded_run(job):
        raise shardwise.GpuMemoryError("full", shortage=Shortage(0, card, peak + over_bytes, card - peak))
    return peak, caught.value.hint


@pytest.mark.parametrize(
    ("model", "settings", "on"),
    [
        ("llama-3.2-1b", {"task": "train"}, "4090"),
        ("llama-3.1-8b", {"task": "train", "lora": 16}, "4090"),
        ("llama-3.1-8b", {"task": "generate", "batch": 8, "seq": 4096}, "4090"),
    ],
)
def test_each_line_of_the_hint_leaves_room_for_what_was_not_foreseen(cli, monkeypatch, model, settings, on):
    peak, hint = failed(monkeypatch, model, settings, on, over_bytes=2 * GiB)
    reserve = re.match(r"try (--reserve \d+MiB)", hint)[1].split()
    offered = re.findall(r"^  (--.*?)  \(", hint, re.MULTILINE)
    given = [word for name, value in settings.items() for word in (f"--{name}", value)]

    assert len(offered) >= 2
    assert settings["task"] == "train" or "--seq" not in hint
    for flags in offered:
        result = cli("plan", model, "--on", on, *given, *reserve, *flags.split(), "--json")
        assert result.status == 0 and result.json["prediction"]["peak_bytes"] <= peak - 2 * GiB, flags


def test_an_allocator_that_the_user_set_up_to_fragment_is_named(monkeypatch):
    def hint():
        return failed(monkeypatch, "llama-3.2-1b", {"task": "train", "lora": 8, "batch": 1}, "4090", over_bytes=GiB)[1]

    assert "expandable_segments" not in hint()
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "max_split_size_mb:128")
    assert "expandable_segments:True" in hint()
