"""The manual's quick examples run, its links lead somewhere, and its table of families is true.

Blocks fenced as `console` or `python` run in order, in one empty folder a page. `sh` and `py` blocks do not run.
"""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from shardwise.models.read import model_from_config
from shardwise.models.registry import families

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SAME_EVERYWHERE = re.compile(r"shardwise (estimate|plan) .*--on (?!\S*cpu(?!:))")


def examples(page):
    return re.findall(r"^```(console|python)\n(.*?)^```", page.read_text(), flags=re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_examples_run(page, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for kind, text in examples(page):
        if kind == "python":
            exec(compile(text, page.name, "exec"), names)
            continue
        for entry in re.split(r"^\$ ", text.replace("\\\n", " "), flags=re.MULTILINE)[1:]:
            command, _, shown = entry.partition("\n")
            words = shlex.split(command, comments=True)
            if words[0] != "shardwise" or {"|", ">", "&&"} & set(words):
                monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
                subprocess.run(command, shell=True, check=True, capture_output=True)
                continue
            result = cli(*words[1:])
            assert result.status in ((2,) if shown.startswith("error:") else (0, 1)), f"{command}\n{result.err}"
            if SAME_EVERYWHERE.match(command):
                printed = (result.out + result.err).splitlines()
                assert [line for line in shown.splitlines() if line.strip(" .") and line not in printed] == [], command


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, _, anchor in (link.partition("#") for link in re.findall(r"\]\((?!http)([^) ]+)\)", page.read_text())):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), flags=re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


def test_the_table_of_families_is_what_the_code_does():
    sizes = dict.fromkeys(
        ("hidden_size", "ffn_hidden_size", "intermediate_size", "padded_vocab_size", "vocab_size"), 64
    )
    own_code = sizes | dict.fromkeys(("num_attention_heads", "kv_channels", "num_layers", "num_hidden_layers"), 8)
    rows = []
    for model_type, family in sorted(families().items()):
        needed = {"num_experts_per_tok": 2} if model_type not in ("chatglm", "qwen") else own_code
        shape = model_from_config({"model_type": model_type, **needed}).shape
        facts = shape.native, shape.tensor_parallel, shape.quirks.has_sdpa and model_type not in ("mamba", "mamba2")
        marks = ("yes" if mark else "" for mark in facts)
        rows.append(f"| `{model_type}` | {family.title} | {' | '.join(marks)} |")
    assert re.findall(r"^\| `(?!model_type).*", (ROOT / "docs/families.md").read_text(), flags=re.MULTILINE) == rows
