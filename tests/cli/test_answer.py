"""How answers read in a terminal."""

import contextlib
import io
import os
import re
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardwise import console as reporting
from shardwise.cli.main import main
from shardwise.report.sheet import bar
from tests.tiny import write_config

SCREEN_LINES = 40


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("command", "verdict"),
    [
        ("estimate llama-3.1-8b --task train --on rtx-4090 --lora 16 --seq 4096", "Does not fit: "),
        ("estimate llama-3.1-8b --on rtx-4090", "Generation fits: "),
        ("estimate llama-3.1-405b --task train --on 512xh100 --tp 8 --pp 16 --recompute full", "Fits: "),
        ("estimate llama-3.1-8b --task generate --on any", "Fits: "),
        ("plan llama-3.1-8b --task train --on 4xa100", "Fits: "),
        ("plan llama-3.1-70b --on rtx-4090,rtx-3060,cpu:64GiB,disk", "Fits with RAM and disk: "),
    ],
)
def test_the_verdict_leads_one_plain_screen(cli, command, verdict):
    lines = cli(*command.split()).out.splitlines()

    assert lines[0].startswith(verdict)
    assert re.search(r"[\d.]+ GiB needed, [\d.]+ usable on \w", lines[0])
    assert len(lines) <= SCREEN_LINES
    assert max(map(len, lines)) <= 80
    assert all(line.isprintable() and line == line.rstrip() for line in lines)
    assert any(line.startswith("Assumed  Defaults") for line in lines)


def test_each_part_and_the_allowance_has_its_own_line(cli):
    flags = ("estimate", "llama-3.1-8b", "--task", "train", "--on", "8xa100", "--grad-accum", 2)
    (device,) = cli(*flags, "--json").json["devices"]
    out = cli(*flags).out
    for label, size in {**device["parts"], "allowance": device["reserve_bytes"]}.items():
        assert size < 2**30 or re.search(rf"^  {label} +{size / 2**30:.1f} GiB", out, re.MULTILINE)


def test_a_near_miss_shows_the_digits_that_differ(cli):
    flags = ("estimate", "gpt2", "--task", "train", "--reserve", 0, "--on")
    peak = cli(*flags, "a100", "--json").json["peak_bytes"]
    assert f"{peak:,} B needed, {peak - 1:,} usable" in cli(*flags, f"gpu:{peak - 1}B").out
    assert cli(*flags, f"gpu:{peak}B").status == 0


@pytest.mark.parametrize("encoding", ["ascii", "cp1252"])
def test_a_terminal_without_utf8_gets_plain_bars(encoding):
    out = io.TextIOWrapper(io.BytesIO(), encoding=encoding)
    with contextlib.redirect_stdout(out):
        main(["estimate", "llama-3.1-8b", "--task", "train", "--on", "4xt4", "--tp", "2"])
    text = out.buffer.getvalue().decode("ascii")
    assert "?" not in text
    assert "##|++" in text
    assert "dp 2 x tp 2" in text


def test_colour_is_for_terminals_that_want_it(monkeypatch):
    def colours(**environment):
        monkeypatch.setattr(os, "environ", {"TERM": "xterm", "COLUMNS": "60", **environment})
        monkeypatch.setattr("rich.console.Console._environ", os.environ)
        with contextlib.redirect_stdout(out := Terminal()):
            main(["estimate", "gpt2", "--task", "train", "--on", "a100"])
        assert max(map(len, re.sub(r"\x1b\[[\d;]*m", "", out.getvalue()).splitlines())) <= 60
        return re.findall(r"\x1b\[(?:\d;)?[39]\dm", out.getvalue())

    assert colours()
    assert not colours(NO_COLOR="1")


def test_a_models_name_stays_text(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_config(tmp_path / "[red]a\x1b[2Jb")
    assert "[red]a?[2Jb (" in cli("estimate", "[red]a\x1b[2Jb", "--on", "a100").out


@given(st.integers(0, 1000), st.integers(0, 1000), st.integers(0, 3000), st.integers(1, 60))
def test_a_bar_shows_any_size_and_any_overflow(start, size, limit, cells):
    drawn = bar(start, start + size, limit, max(start + size, limit, 1), cells, "").plain
    assert len(drawn) <= cells + 2
    assert ("▒" in drawn) == (start + size > limit) or size == 0
    assert bool(drawn.strip(" │")) or size == 0


def test_piped_progress_is_a_line_now_and_then(capsys, monkeypatch):
    clock = iter(range(0, 1000, 2))
    monkeypatch.setattr(reporting.time, "monotonic", lambda: next(clock))
    with reporting.progress("Loading", 4, unit="blocks") as loading:
        for _ in range(4):
            loading.advance(note="[bold]")
    assert capsys.readouterr() == ("", "Loading...\nLoading: 3/4 blocks  [bold]\n")


def test_live_progress_keeps_lines_and_leaves_stdout_alone(capsys, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    with reporting.progress("Copying", 2**21, unit="bytes") as copying:
        copying.advance(2**20)
        reporting.warn("[red] stays")
        print("result")
    assert "1.0 MiB of 2.0 MiB" in terminal.getvalue()
    assert "warning: [red] stays" in terminal.getvalue()
    assert capsys.readouterr().out == "result\n"
