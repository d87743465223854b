"""Sets up all that a task needs in `.venv`, at pinned versions, and runs it. Needs only Python 3.11 or 3.12.

python scripts/dev.py demo    estimate, plan, train and generate, on a built-in tiny model
python scripts/dev.py test    lint, types, the import contract and the tests; more arguments go to pytest
python scripts/dev.py gpu     the checks on a real GPU, with this Python's own packages and no network; see --help
"""

import argparse
import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
BIN = VENV / ("Scripts" if os.name == "nt" else "bin")
PINS, TEST_REQUIREMENTS = ROOT / "requirements/pins.txt", ROOT / "requirements/test.txt"


def run(*command: object) -> None:
    if status := subprocess.run([str(word) for word in command], cwd=ROOT, check=False).returncode:
        sys.exit(status)


def install(task: str, *requirements: object) -> None:
    """Does nothing if the same was installed before."""
    inputs = b"".join(path.read_bytes() for path in (PINS, TEST_REQUIREMENTS, ROOT / "pyproject.toml"))
    stamp = VENV / f"installed-{task}-{hashlib.sha256(inputs + bytes(ROOT)).hexdigest()[:12]}"
    if stamp.exists():
        return
    print(f"Installing into {VENV}. The first time takes a few minutes.", file=sys.stderr)
    if not any(BIN.glob("pip*")):
        venv.create(VENV, with_pip=True, symlinks=os.name != "nt")
    run(BIN / "python", "-m", "pip", "install", "--quiet", "--constraint", PINS, *requirements)
    run(BIN / "python", "-m", "compileall", "-q", "src")  # pip does not, for an editable install
    stamp.touch()


def demo(arguments: list[str]) -> None:
    install("demo", "--editable", ".[run]")
    run(BIN / "shardwise", "demo", *arguments)


def test(arguments: list[str]) -> None:
    install("test", "--editable", ".[run,report]", "--requirement", TEST_REQUIREMENTS)
    run(BIN / "ruff", "check")
    run(BIN / "ruff", "format", "--check")
    run(BIN / "lint-imports")
    run(BIN / "mypy")
    run(BIN / "pytest", "-q", "--numprocesses=2", "--dist=loadfile", *arguments)


def gpu(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="dev.py gpu", add_help=False)  # the package takes the other arguments
    parser.add_argument("--wheels", type=Path)
    folder, extra = parser.parse_known_args(arguments)[0].wheels, ROOT / "build" / f"gpu-{sys.implementation.cache_tag}"
    if folder:
        if not (wheels := sorted(folder.resolve().glob("*.whl"))):
            parser.error(f"there are no wheels in {folder}")
        run(sys.executable, "-m", "pip", "install", "-qU", "--no-index", "--no-deps", "--target", extra, *wheels)
    paths = [ROOT, extra, *filter(None, [os.environ.get("PYTHONPATH")])]
    os.environ["PYTHONPATH"] = os.pathsep.join(map(str, paths))
    os.execv(sys.executable, [sys.executable, "-m", "gpu_checks", *arguments])


if __name__ == "__main__":
    tasks = {"demo": demo, "test": test, "gpu": gpu}
    if len(sys.argv) < 2 or sys.argv[1] not in tasks:
        sys.exit(__doc__)
    if sys.version_info < (3, 11):  # noqa: UP036 (this script runs before anything checks the version)
        sys.exit(f"shardwise needs Python 3.11 or newer, and this is {sys.version.split()[0]}")
    tasks[sys.argv[1]](sys.argv[2:])
