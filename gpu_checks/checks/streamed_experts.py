"""Streams a mixture's experts to the card, and holds logits, memory and traffic to their targets; or times that."""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil
import torch

import shardwise
from gpu_checks import card
from gpu_checks.checks.speed import BENCHMARKS
from gpu_checks.findings import Figures, finding
from shardwise import Hardware, Settings
from shardwise.inference.offload.upload import Link
from shardwise.meter.memory import MemoryMeter
from tests.inference.folders import logits_of, save
from tests.tiny import TINY_LLAMA

BLOCKS, ACTIVE, HIDDEN, WIDTH = 3, 4, 256, 128
MIXTURE = TINY_LLAMA | {
    "model_type": "qwen3_moe",
    "hidden_size": HIDDEN,
    "num_hidden_layers": BLOCKS,
    "moe_intermediate_size": WIDTH,
    "num_experts": 64,
    "num_experts_per_tok": ACTIVE,
    "eos_token_id": None,
}
TOKEN_BYTES = BLOCKS * ACTIVE * 3 * HIDDEN * WIDTH * 2
MOST_MOVED = 1.2
MOST_OVER_BUDGET = 1.03  # as in `peaks`: the allocator rounds each tensor up
SETTINGS = Settings(seq=8, new_tokens=4, precision="bf16-true")
# The model takes 38 MiB. A GPU's room must also hold the copy of its experts that each token of the prompt gets.
CASES = {"from disk": f"{card.KIND}:16MiB,disk"}
if not card.REHEARSING:
    CASES |= {"from RAM": "gpu:16MiB,cpu", "from disk, by way of RAM": "gpu:16MiB,cpu:16MiB,disk"}


def moved_bytes(model: Any, token: int) -> int:
    """Return what one token reads from files or copies to the card, whichever is more."""
    with patch.object(Link, "copy", autospec=True, side_effect=Link.copy) as copy, torch.no_grad():
        before = psutil.Process().io_counters().read_chars
        model(torch.tensor([[token]], device=card.DEVICE))
        read = psutil.Process().io_counters().read_chars - before
    return int(max(read, sum(source.nbytes for call in copy.call_args_list for source in call.args[1])))


def compare(folder: Path, on: str, expected: torch.Tensor, figures: Figures) -> None:
    card.start_afresh()
    held_before = card.workspace_bytes()
    plan = shardwise.plan(folder, SETTINGS, Hardware(on=on, reserve=0)).plan
    assert isinstance(plan, shardwise.GenerationPlan) and plan.dense_map, "no experts stream, so this shows nothing"
    model, _ = shardwise.load(folder, plan=plan)
    with MemoryMeter(card.DEVICE, holding=model) as meter:
        figures["logits_differ_by"] = float((logits_of(model) - expected).abs().max())
    figures["peak_over_budget"] = (meter.peak_bytes - held_before) / plan.cluster.main.capacity_bytes
    figures["moved_over_needed"] = max(moved_bytes(model, token) for token in range(16)) / TOKEN_BYTES
    assert figures["logits_differ_by"] == 0, "the logits are not the resident model's"
    assert figures["peak_over_budget"] <= MOST_OVER_BUDGET, "the budget does not hold"
    assert 0 < figures["moved_over_needed"] <= MOST_MOVED, "a token moves more than its experts, or nothing was counted"


def results() -> None:
    folder = save(Path(tempfile.mkdtemp()), MIXTURE, dtype=torch.bfloat16)
    expected = logits_of(shardwise.load(folder, SETTINGS, card.KIND)[0])
    for name, on in CASES.items():
        with finding(name) as figures:
            compare(folder, on, expected, figures)


def speed() -> None:
    command: list[object] = [sys.executable, BENCHMARKS / "streamed_experts.py", "--quick"]
    if card.REHEARSING:
        models = Path(tempfile.mkdtemp())
        # The benchmark allows a quarter of its size, which must hold a few whole blocks.
        save(models / "mixture", MIXTURE | {"num_hidden_layers": 16, "hidden_size": 64}, dtype=torch.bfloat16)
        command += ["--folder", models, "--tokens", 4]
    with finding("streamed_experts.py", "measured") as figures:
        figures["printed"] = subprocess.run(
            list(map(str, command)), stdout=subprocess.PIPE, text=True, check=True
        ).stdout
        print(figures["printed"])


if __name__ == "__main__":
    {"results": results, "speed": speed}[sys.argv[1]]()
