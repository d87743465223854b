"""Checks shardwise on this machine's GPUs, the most valuable check first. It needs no network."""

import argparse
import os
import re
import signal
import sys
import sysconfig
import tempfile
import tomllib
from dataclasses import replace
from importlib import metadata
from pathlib import Path

from gpu_checks.driver import Check, Driver

ROOT = Path(__file__).resolve().parent.parent


def module(name: str, *arguments: str) -> list[str]:
    return ["-m", f"gpu_checks.checks.{name}", *arguments]


CHECKS = (
    Check("machine", module("machine"), 120, vital=True),
    Check("allowance", module("allowance"), 90),
    Check("fits", module("fits", "expandable"), 150),
    Check("peaks", module("peaks"), 180),
    Check("generation", module("generation"), 90),
    Check("streamed-experts", module("streamed_experts", "results"), 60),
    Check("training", module("training"), 90),
    Check("packing", module("packing"), 60),
    Check(
        "fits-default-allocator",
        module("fits", "default"),
        150,
        {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:False"},
    ),
    Check("tests", module("marked_tests"), 240, {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}),
    Check("several-gpus", module("several_gpus"), 240),
    Check("speed", module("speed"), 180, optional=True),
    Check("packing-speed", module("packing", "speed"), 240, optional=True),
    Check("streamed-experts-speed", module("streamed_experts", "speed"), 120, optional=True),
)
REHEARSAL_PATIENCE = 5  # a few busy cores take that much longer than a GPU's host


def main() -> int:
    names = [check.name for check in CHECKS]
    parser = argparse.ArgumentParser(prog="dev.py gpu", description=__doc__)
    parser.add_argument("checks", nargs="*", metavar="CHECK", help=f"of {', '.join(names)}; default: all")
    parser.add_argument("--out", type=Path, default=ROOT / "build/gpu", help="where results.jsonl and log.txt go")
    parser.add_argument("--minutes", type=float, help="for all checks together; default: 9, or 45 in a rehearsal")
    parser.add_argument("--rehearse", action="store_true", help="run the checks at tiny sizes on the CPU")
    parser.add_argument("--wheels", metavar="DIR", help="a folder of wheels for the packages that this Python lacks")
    options = parser.parse_args()
    if unknown := sorted(set(options.checks) - set(names)):
        parser.error(f"there is no check {unknown[0]}; choose from {', '.join(names)}")
    if absent := " ".join(absent_packages()):
        download = f"pip download --no-deps --python-version {sysconfig.get_python_version()} -d wheels {absent}"
        parser.error(f"this Python lacks {absent}: run `{download}` where there is a network, and pass --wheels wheels")
    patience = REHEARSAL_PATIENCE if options.rehearse else 1
    chosen = [
        replace(check, seconds=check.seconds * patience)
        for check in CHECKS
        if check.vital or check.name in (options.checks or names)
    ]
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the running check is ended too
    with tempfile.TemporaryDirectory(prefix="shardwise-gpu-", ignore_cleanup_errors=True) as scratch:
        driver = Driver(options.out.resolve(), environment(scratch, options.rehearse), rehearsal=options.rehearse)
        return 0 if driver.run(chosen, 60 * (9 * patience if options.minutes is None else options.minutes)) else 1


def absent_packages() -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    needed = (*project["dependencies"], *project["optional-dependencies"]["run"], "pytest", "hypothesis")
    names = (re.split(r"[^\w.-]", requirement)[0] for requirement in needed)
    return [name for name in names if not any(metadata.distributions(name=name))]


def environment(scratch: str, rehearsal: bool) -> dict[str, str]:
    """Return the checks' environment, in which no calibration or allocator setting of the user's has a say."""
    kept = {name: value for name, value in os.environ.items() if not name.endswith("_ALLOC_CONF")}
    paths = [str(ROOT / "src"), str(ROOT), *filter(None, [kept.get("PYTHONPATH")])]
    own = {"PYTHONPATH": os.pathsep.join(paths), "SHARDWISE_HOME": scratch, "TMPDIR": scratch}
    quiet = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "PYTHONUNBUFFERED": "1"}
    return kept | own | quiet | ({"CUDA_VISIBLE_DEVICES": ""} if rehearsal else {})


if __name__ == "__main__":
    sys.exit(main())
