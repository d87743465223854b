"""The built wheel, used from elsewhere, by a Python that sees only a plain install's dependencies."""

import json
import os
import re
import subprocess
import sys
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import shardwise

ROOT = Path(__file__).parent.parent


def plain_dependencies(requirements):
    for requirement in map(Requirement, requirements or ()):
        if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
            yield metadata.distribution(requirement.name)
            yield from plain_dependencies(metadata.requires(requirement.name))


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], cwd=ROOT, check=True)
    site = folder / "site"
    zipfile.ZipFile(next(folder.glob("*.whl"))).extractall(site)
    for needed in plain_dependencies(next(metadata.distributions(path=[str(site)])).requires):
        for top in {file.parts[0] for file in needed.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(needed.locate_file(top))

    def run(*args, **environment):
        environment = os.environ | {"PYTHONPATH": str(site), "HF_HUB_OFFLINE": "1"} | environment
        command = [sys.executable, "-S", "-m", "shardwise", *args]
        return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)

    assert (site / "shardwise/py.typed").is_file()
    assert (site / "shardwise/report/page/page.html.j2").is_file()
    return run


def test_answers_need_no_torch_and_no_network(plain):
    assert plain("--version").stdout == f"shardwise {shardwise.__version__}\n"
    assert "llama-server" in plain("plan", "qwen3-8b", "--stack", "llama.cpp", "--on", "rtx-3060").stdout
    answer = plain("estimate", "meta-llama/Llama-3.1-8B", "--task", "train", "--on", "rtx-4090", "--json")
    assert (answer.returncode, json.loads(answer.stdout)["parameters"]) == (1, 8_030_261_248)
    for command in ("plan llama-3.1-8b --task train --on 8xh100", "hardware list", "hardware detect", "models"):
        assert plain(*command.split()).returncode == 0


@pytest.mark.parametrize(
    ("command", "extra"),
    [
        ("measure tiny-llama", "run"),
        ("train tiny-llama --data x.txt --out run", "run"),
        ("generate tiny-llama --prompt hello", "run"),
        ("checkpoint inspect .", "run"),
        ("bench tp", "run"),
        ("hardware calibrate", "run"),
        ("demo", "run"),
        ("estimate tiny-llama --trace --task train", "run"),
        ("estimate tiny-llama --set model_type=rwkv --task train", "run"),
        ("estimate tiny-llama --html page.html", "report"),
    ],
)
def test_a_command_names_the_line_that_installs_its_extra(plain, command, extra):
    result = plain(*command.split())
    assert result.returncode == 2
    assert re.search(rf"pip install .*shardwise\[{extra}\]", result.stderr)


def test_the_shell_completes_commands_models_devices_and_values(plain):
    def completions(line):
        words = {"COMP_WORDS": f"shardwise {line}", "COMP_CWORD": str(len(line.split()))}
        return [row.partition(",")[2] for row in plain(_SHARDWISE_COMPLETE="bash_complete", **words).stdout.split()]

    assert completions("est") == ["estimate"]
    assert completions("estimate llama-3.1-4") == ["llama-3.1-405b"]
    assert completions("plan gpt2 --on 8xh100-s") == ["8xh100-sxm"]
    assert completions("plan gpt2 --task tr") == ["train"]


def test_every_public_name_is_there_and_documented():
    manual = (ROOT / "docs/api.md").read_text()
    assert sorted(shardwise.__all__) == sorted([*shardwise._HOMES, "checkpoint"])
    assert [name for name in shardwise.__all__ if not getattr(shardwise, name) or f"`{name}`" not in manual] == []
