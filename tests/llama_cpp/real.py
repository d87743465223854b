"""Runs the real llama.cpp, and reads what it allocates from its log."""

import os
import re
import shutil
import socket
import subprocess
from collections import Counter, defaultdict
from pathlib import Path

import pytest

MiB = 2**20
SERVER = shutil.which("llama-server")
# Mesa's software driver, if it is installed beside llama.cpp. It can be shown as any number of GPUs.
DRIVERS = sorted(Path(SERVER or "/").resolve().parent.parent.glob("share/vulkan/icd.d/lvp_icd*.json"))

needs_llama_cpp = pytest.mark.skipif(not SERVER, reason="llama.cpp is not on PATH")
needs_simulated_gpus = pytest.mark.skipif(not DRIVERS, reason="llama.cpp and Mesa's lavapipe are not on PATH")


def environment(gpus=0):
    kept = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
    return kept | {"GGML_VK_VISIBLE_DEVICES": ",".join("0" * gpus), "VK_DRIVER_FILES": ":".join(map(str, DRIVERS))}


def run(*words):
    done = subprocess.run(list(map(str, words)), env=environment(), capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr[-1500:]
    return done


def quantized_types(path, quant):
    log = run("llama-quantize", "--dry-run", path, quant.upper()).stderr
    entries = re.split(r"\[ *\d+/ *\d+\] ", log)[1:]
    changes = ((entry.split()[0], re.search(r"-> +[\d.]+ MiB \((\w+)\)", entry)) for entry in entries)
    return {name: change[1].upper() for name, change in changes if change}


def served(command, gpus=0):
    """Start `llama-server` by a printed line, on loopback. Return its buffers by device, once it has made them all."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    added = ["--host", "127.0.0.1", "--port", str(port), "--no-warmup", "--no-repack", "--no-mmap", "--verbose"]
    return _buffers(_log([*command, *added], gpus, "initializing slots"), "initializing slots")


def planned(command, gpus=0):
    """Return the buffers of the same line from `llama-fit-params`, which allocates nothing and so takes any size."""
    for _ in range(10):  # it may exit before its logging thread has caught up
        log = _log(["llama-fit-params", *command[1:], "--fit-print", "on", "-v"], gpus, "reserve took")
        if "reserve took" in log or "fatal error" in log:
            break
    return None if "fatal error" in log else _buffers(log, "reserve took")


def _log(command, gpus, last_words):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
    with subprocess.Popen(command, env=environment(gpus), **pipes) as process:
        lines = []
        for line in process.stdout:
            lines.append(line)
            if last_words in line:
                break
        process.kill()
    return "".join(lines)


def _buffers(log, last_words):
    assert last_words in log, log[-1500:]
    devices = defaultdict(Counter)
    for buffer, kind, size in re.findall(r"(\S+) +(model|KV|RS) buffer size = +([\d.]+) MiB", log):
        devices[_device(buffer)]["weights" if kind == "model" else "cache"] += float(size) * MiB
    # BLAS shares the CPU's compute buffer, which is then logged twice.
    for buffer, size in dict(re.findall(r"(\S+) compute buffer size = +([\d.]+) MiB", log)).items():
        devices[_device(buffer)]["compute"] += float(size) * MiB
    for device in dict(re.findall(r"layer +(\d+) assigned to device (\w+)", log)).values():
        devices[_device(device)]["units"] += 1
    devices["all"]["cache"] = MiB * sum(map(float, re.findall(r"(?:kv_cache|recurrent): size = +([\d.]+) MiB", log)))
    return devices


def _device(buffer):
    return int(found[1]) if (found := re.fullmatch(r"Vulkan(\d+)", buffer)) else "host"
