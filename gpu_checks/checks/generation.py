"""Generates with offload, padded batches and experts. Plain transformers, in fp32 on the CPU, judges each token."""

import tempfile
from pathlib import Path
from typing import Any

import torch

import shardwise
from gpu_checks import card
from gpu_checks.findings import finding
from shardwise import Decoding, Hardware, Settings
from tests.inference.folders import reference, save
from tests.tiny import TINY_LLAMA

DENSE = TINY_LLAMA | {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 6, "eos_token_id": None}
EXPERTS = DENSE | {"model_type": "mixtral", "intermediate_size": 256, "num_local_experts": 4, "num_hidden_layers": 2}
NEW_TOKENS = 16
# The most that a chosen token may lie below the reference's best, on average, in standard deviations of the logits.
# A token at random lies 2.8 below. Rounding only settles near ties, which is why tokens are not compared.
MOST_REGRET = {"fp32": 0.005, "bf16": 0.1}

ONE, PADDED = (24,), (3, 40, 17, 9, 33, 1, 25, 12)  # prompts' lengths
_LOWER = "disk" if card.REHEARSING else "cpu"
# name: (config, precision, prompts' lengths, --on, the places that must hold weights)
CASES = {
    "resident": (DENSE, "bf16", ONE, card.KIND, 1),
    "padded batch": (DENSE, "bf16", PADDED, card.KIND, 1),
    "padded batch in fp32": (DENSE, "fp32", PADDED, card.KIND, 1),
    "offload": (DENSE, "bf16", ONE, f"{card.KIND}:8MiB,{_LOWER}", 2),
    "offload to disk, padded": (DENSE, "fp32", PADDED, f"{card.KIND}:20MiB,disk", 2),
    "experts": (EXPERTS, "bf16", ONE, card.KIND, 1),
    "experts, padded batch": (EXPERTS, "bf16", PADDED, card.KIND, 1),
    "experts in fp32": (EXPERTS, "fp32", PADDED, card.KIND, 1),
}
if card.count() > 1 and not card.REHEARSING:
    CASES["split over two GPUs"] = (DENSE, "bf16", PADDED, "2xgpu:10MiB", 2)


def regret(model: Any, prompt: list[int], answer: list[int]) -> float:
    with torch.no_grad():
        logits = model(torch.tensor([prompt + answer[:-1]])).logits[0, len(prompt) - 1 :]
    chosen = logits[range(len(answer)), answer]
    return float(((logits.amax(-1) - chosen) / logits.std(-1)).mean())


def main() -> None:
    folders = {config["model_type"]: save(Path(tempfile.mkdtemp()), config) for config in (DENSE, EXPERTS)}
    generator = torch.Generator().manual_seed(0)
    for name, (config, precision, lengths, on, places) in CASES.items():
        with finding(name) as figures:
            folder = folders[config["model_type"]]
            prompts = [torch.randint(3, 256, (length,), generator=generator).tolist() for length in lengths]
            settings = Settings(precision=precision, new_tokens=NEW_TOKENS, batch=len(prompts))
            done = shardwise.generate(
                folder, prompts, settings, Hardware(on=on, reserve=0), decoding=Decoding(temperature=0)
            )
            assert done.prediction and done.prediction.placement
            used = sorted(map(str, set(done.prediction.placement.device_map.values())))
            judge, answers = reference(folder), [list(output.token_ids) for output in done.outputs]
            regrets = [regret(judge, *pair) for pair in zip(prompts, answers, strict=True)]
            figures |= {"places": used, "regret": sum(regrets) / len(regrets)}
            assert len(used) >= places, "the weights were not split, so this case shows nothing"
            assert figures["regret"] <= MOST_REGRET[precision], "the tokens are not those of the model"


if __name__ == "__main__":
    main()
