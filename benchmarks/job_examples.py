"""Tries every example that Axolotl, LLaMA-Factory and TRL ship, and holds each fix to the figure that it promised.

    python benchmarks/job_examples.py AXOLOTL_CHECKOUT LLAMA_FACTORY_CHECKOUT TRL_CHECKOUT [--list]

No model is downloaded. A job whose model has no preset of its shape is counted apart, and is tried on a stand-in. So
is a DeepSpeed or accelerate config, which names none.
"""

import argparse
import json
import re
import shlex
import tempfile
from collections import Counter
from contextlib import chdir, redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path

import yaml

from shardwise import InputError, estimate
from shardwise.cli.main import main as command
from shardwise.job_files.files import open_job
from shardwise.job_files.twins import twin_preset
from shardwise.models.presets import find_preset
from shardwise.spec.prediction import Fix

FOLDERS = ("examples", "deepspeed_configs", "trl/accelerate_configs")
STAND_INS = ("llama-3.1-8b", "qwen3.5-35b-a3b", "gemma-4-26b-a4b")  # the first on which the job's targets match
CARD, CARDS = "rtx-4090", 2


def examples(root: Path) -> list[Path]:
    found = (path for folder in FOLDERS for path in (root / folder).rglob("*"))
    return sorted(path.relative_to(root) for path in found if path.suffix in (".yml", ".yaml", ".json"))


def kept_promise(path: Path, model: str, on: str, fix: Fix) -> bool:
    """Save the edited file, and ask the command again."""
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(StringIO()) as out, redirect_stderr(StringIO()):
        edited = Path(folder, "edited.yml")
        edited.write_text(yaml.safe_dump(yaml.safe_load(path.read_bytes()) | fix.edits))
        status = command(["estimate", model, "--job", str(edited), "--on", on, *shlex.split(fix.other_flags), "--json"])
    answer = json.loads(out.getvalue() or "{}")
    return status == 0 and (answer["peak_bytes"], answer["tokens_per_second"]) == (
        fix.peak_bytes,
        fix.tokens_per_second,
    )


def answered(path: Path, model: str, promises: Counter[bool]) -> None:
    on = f"{CARDS}x{CARD}"
    try:
        answer = estimate(model, on=on, job=path)
    except InputError as error:
        if not (devices := re.search(r"takes (\d+) devices", error.message)):
            raise
        answer = estimate(model, on=(on := f"{devices[1]}x{CARD}"), job=path)  # the file fixes their number
    if fix := next((fix for fix in answer.fixes if fix.edits), None):
        promises[kept := kept_promise(path, model, on, fix)] += 1
        if not kept:
            print(f"  BROKEN PROMISE in {path}: {fix.flags}")


def outcome(path: Path, promises: Counter[bool]) -> str:
    try:
        named = open_job([path]).model_named()
        if named and find_preset(str(named.name)):
            answered(path, str(named.name), promises)
            return "answered"
        if named and (twin := twin_preset(str(named.name))):
            answered(path, twin, promises)
            return "answered on the preset of its shape"
        for model in STAND_INS:
            try:
                answered(path, model, promises)
                return "model is no preset: answered on a stand-in" if named else "answered with --job"
            except InputError as error:
                last = error
        if not named:
            raise last
        return f"model is no preset, and no stand-in suits: {last.message.replace(str(path), 'FILE')[:70]}"
    except InputError as error:
        if refused := re.search(r"asks for (.*), which shardwise cannot describe", error.message):
            return f"refused: {refused[1]}"
        return f"error: {error.message.replace(str(path), 'FILE')}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkouts", nargs="+", type=Path)
    parser.add_argument("--list", action="store_true", help="name the files that are not answered")
    options = parser.parse_args()
    promises: Counter[bool] = Counter()
    for root in (path.absolute() for path in options.checkouts):
        with chdir(root):
            outcomes = {path: outcome(path, promises) for path in examples(root)}
        print(f"{root.name}: {len(outcomes)} files")
        for words, count in Counter(outcomes.values()).most_common():
            files = [str(path) for path, each in outcomes.items() if each == words and "answered" not in words]
            print(f"  {count:4}  {words}", *(files if options.list else ()), sep="\n          ", flush=True)
    print(f"Edited and estimated again: {promises[True]} of {promises.total()} first fixes gave their figures")


if __name__ == "__main__":
    main()
