"""The table of options, and the plan files that follow from it."""

import json
from functools import reduce

import pytest

from shardwise import Settings, plan
from shardwise.spec.layout import Layout, Placement
from shardwise.spec.options import flag_of
from shardwise.spec.plan_options import OPTIONS
from shardwise.spec.workload import Lora, Workload
from shardwise.spec.zero import ZeroConfig

# What the search alone decides, and a nested record.
NO_FLAG = {"workload.lora", "workload.zero", "split.stages", "split.device_map", "split.dense_map"}


def test_every_field_of_a_plan_has_an_option():
    """A field without one would be lost on `--resume`, and could not be held fixed."""
    records = [
        ("workload", Workload),
        ("workload.lora", Lora),
        ("workload.zero", ZeroConfig),
        ("split", Layout),
        ("split", Placement),
    ]
    fields = {f"{owner}.{name}" for owner, record in records for name in record.__struct_fields__}
    assert fields - {option.field for option in OPTIONS.values()} == NO_FLAG


@pytest.mark.parametrize("command", ["estimate", "plan"])
def test_every_option_is_a_flag(cli, command):
    shown = cli(command, "--help").out
    assert [name for name in OPTIONS if flag_of(name) not in shown] == []


@pytest.mark.parametrize(
    ("where", "key", "hint"),
    [((), "recompte", "recompute"), ((), "future_axis", "newer"), (("workload",), "offload_optimizer", "newer")],
)
def test_a_plan_with_an_unknown_key_is_refused_by_name(cli, tmp_path, where, key, hint):
    path = tmp_path / "plan.json"
    assert cli("plan", "llama-3.2-1b", "--task", "train", "--on", "a100", "-o", path).status == 0
    document = json.loads(path.read_text())
    reduce(dict.get, where, document)[key] = 4
    path.write_text(json.dumps(document))
    result = cli("estimate", "llama-3.2-1b", "--plan", path)
    assert result.status == 2 and key in result.err and hint in result.err


def test_notes_have_codes_and_the_released_lists_hold_their_texts():
    prediction = plan("llama-3.2-1b", Settings(task="train", new_tokens=5), "a100").prediction
    by_code = {note.code: note for note in prediction.notes}
    assert by_code["default-global-batch"].text in prediction.assumptions
    assert prediction.warnings == (by_code["no-effect"].text,)


def test_a_subclass_of_settings_parses_too():
    class Mine(Settings, frozen=True, kw_only=True):
        label: str = ""

    assert Mine(seq="8k").seq == 8192
