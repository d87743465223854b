"""What a newcomer meets first: the help, and flags typed as another tool spells them."""

import re
import shlex
from pathlib import Path

import pytest

from shardwise.cli.main import COMMANDS
from shardwise.cli.other_tools import THEIR_NAMES

FLAGS_PAGE = (Path(__file__).parents[2] / "docs/flags.md").read_text()


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_shows_an_example_on_its_first_screen(cli, command):
    assert "Examples:" in "".join(cli(command, "--help").out.splitlines()[:24])


@pytest.mark.parametrize("command", ["train", "generate", "measure"])
def test_a_run_lists_no_flag_of_a_stack_that_it_cannot_run(cli, command):
    assert not re.search("--zero-|--gpu-layers|--ttft|GGUF|liger", cli(command, "--help").out)


def test_the_first_examples_work(cli):
    lines = re.findall(r"^ +shardwise (.*)", cli("--help").out, flags=re.MULTILINE)
    statuses = [cli(*shlex.split(line)).status for line in lines if "job.yml" not in line]
    assert statuses == [0] * 5


def test_each_name_in_the_manuals_table_leads_to_the_flag_of_its_row(cli):
    rows = [re.findall("`(.*?)`", row) for row in re.findall(r"^\| `--.*", FLAGS_PAGE, flags=re.MULTILINE)]
    assert len(rows) > 20
    for ours, *theirs in rows:
        for name in theirs:
            result = cli("estimate", "gpt2", name if name.startswith("-") else f"--{name}", "1")
            assert result.status == 2 and f"here that is `{ours} " in result.err, name


def test_every_flag_that_is_suggested_exists(cli):
    shown = cli("estimate", "--help").out + cli("train", "--help").out
    assert [ours for ours in THEIR_NAMES if f"  {ours.split()[0]} " not in shown] == []


def test_a_flag_is_suggested_only_where_the_command_has_it(cli):
    assert "`--lr X`" in cli("train", "gpt2", "--learning-rate=1e-4").err
    assert "--lr" not in cli("estimate", "gpt2", "--learning-rate=1e-4").err
