"""The commands that need no torch, in a Python from which all that only Linux has was taken away."""

import os
import subprocess
import sys

import pytest

PROGRAM = """
import os, shutil, signal, subprocess, sys, tempfile, types, warnings
import click, platformdirs, psutil, pynvml, rich.console  # they have seen the real system, and cope with the others

memory = psutil.virtual_memory()
psutil.virtual_memory = lambda: memory
sys.platform = sys.argv[1]
lacks = {os: ["sched_getaffinity", "posix_fadvise", "memfd_create"]}
if sys.platform == "win32":
    sys.modules.update(dict.fromkeys(["fcntl", "resource", "pwd", "grp", "termios"]))
    lacks[os] += ["fork", "getuid", "killpg", "setsid", "sysconf", "pread", "O_DIRECTORY", "O_CLOEXEC"]
    lacks[signal] = ["SIGHUP", "SIGKILL", "SIGPIPE", "pause", "setitimer"]
for module, names in lacks.items():
    for name in names:
        delattr(module, name)

def no_linux_files(event, arguments):
    if event == "open" and str(arguments[0]).startswith(("/proc/", "/sys/")):
        raise FileNotFoundError(arguments[0])

sys.addaudithook(no_linux_files)
warnings.filterwarnings("error", category=EncodingWarning, module="shardwise")
from shardwise.cli.main import main

for line in (
    "hardware list",
    "hardware detect",
    "models",
    "estimate gpt2",
    "estimate gpt2 --task train --on 2x4090 --json",
    "plan gpt2 --task train --on 2x4090 -o plän.json --export ausgabe-ü",
    "estimate gpt2 --plan plän.json",
):
    assert main([*line.split(), "--debug"]) == 0, line
assert main(["gate", "plän.json", "plän.json"]) == 2
"""


@pytest.mark.parametrize("system", ["darwin", "win32"])
def test_answers_assume_nothing_of_linux(system, tmp_path):
    environment = os.environ | {"PYTHONIOENCODING": "cp1252", "PYTHONPATH": os.pathsep.join(sys.path), "PATH": ""}
    command = [sys.executable, "-X", "warn_default_encoding", "-c", PROGRAM, system]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, check=False)
    assert done.returncode == 0, done.stderr.decode("cp1252")
    assert "m4-max" in done.stdout.decode("cp1252")
