"""Runs the benchmarks that set training beside transformers' Trainer, and offloaded generation beside accelerate."""

import subprocess
import sys
import tempfile
from pathlib import Path

from gpu_checks import card
from gpu_checks.findings import finding
from tests.inference.folders import save
from tests.tiny import TINY_LLAMA

BENCHMARKS = Path(__file__).resolve().parents[2] / "benchmarks"


def main() -> None:
    scripts: dict[str, list[object]] = {"beside_trainer.py": [], "offload.py": []}
    if card.REHEARSING:
        models = Path(tempfile.mkdtemp())
        # The benchmark allows a quarter of its size, which must hold a few blocks.
        small = TINY_LLAMA | {"vocab_size": 32000, "intermediate_size": 4096, "num_hidden_layers": 22}
        save(models / "dense", small)
        scripts = {
            "beside_trainer.py": ["--model", card.config_folder(TINY_LLAMA)],
            "offload.py": ["--folder", models, "--tokens", 4],
        }
    scripts["beside_trainer.py --lora 16"] = scripts["beside_trainer.py"]
    for name, arguments in scripts.items():
        script, *flags = name.split()
        with finding(name, "measured") as figures:
            command = map(str, [sys.executable, BENCHMARKS / script, "--quick", *flags, *arguments])
            printed = subprocess.run(list(command), stdout=subprocess.PIPE, text=True, check=True).stdout
            print(printed)
            figures["printed"] = printed


if __name__ == "__main__":
    main()
