"""Trains on ragged chats: beside the padded batch on the CPU, beside the prediction, and beside Trainer and TRL."""

import subprocess
import sys
from unittest import mock

import torch

import shardwise
from gpu_checks import card
from gpu_checks.checks.speed import BENCHMARKS
from gpu_checks.checks.training import TOLERANCES
from gpu_checks.findings import finding
from shardwise.modeling import varlen
from shardwise.modeling.kernels import target_of
from shardwise.spec.kernel_choice import sdpa_kernel
from tests.parallel.reference import error
from tests.parallel.test_families import CONFIGS
from tests.parallel.test_packing import chats, documents, engine_for, plain
from tests.tiny import TINY_LLAMA
from tests.training.chats import VOCAB, answer, byte_tokenizer, user, write_rows

# Each has its config, and whether the variable-length kernel takes its heads.
MODELS = {
    "grouped queries": (CONFIGS["llama"], True),
    "a sliding window": (CONFIGS["mistral"], True),
    "latent attention": (CONFIGS["deepseek_v3"] | {"first_k_dense_replace": 2}, False),
    "a recurrent mixer": (CONFIGS["mamba2"], False),
}
SIZES = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16, "num_key_value_heads": 4}


def compare(name: str, precision: str, *, isolated: bool = False) -> None:
    config, suits_kernel = MODELS[name]
    with finding(f"{name}, {precision}" + ", isolated documents" * isolated) as figures:
        ours, padded = documents() if isolated else (chats(), chats())
        loss, gradients = plain(config, padded)
        engine, tolerance = engine_for(config, card.DEVICE, {"precision": precision}), TOLERANCES[precision[:4]]
        with mock.patch.object(varlen, "varlen_attn", wraps=torch.nn.attention.varlen.varlen_attn) as kernel:
            figures["loss_error"] = abs(engine.backward(ours).item() - loss)
        figures |= {"gradient_error": error(engine.gather("gradients"), gradients), "kernel_calls": kernel.call_count}
        assert max(figures["loss_error"], figures["gradient_error"]) < tolerance
        has_flash = not card.REHEARSING and sdpa_kernel(target_of(card.DEVICE), "bfloat16") == "flash"
        assert kernel.called == (suits_kernel and precision != "fp32" and has_flash and not torch.version.hip)


def peak(**settings: object) -> None:
    with finding(f"peak with {settings}") as figures:
        config = TINY_LLAMA | {"vocab_size": VOCAB, "max_position_embeddings": 2048}
        folder = card.config_folder(config if card.REHEARSING else config | SIZES)
        byte_tokenizer().save_pretrained(folder)
        rows = ({"messages": [user("q" * size), answer("a" * size)]} for size in range(6, 240, 5))
        result = shardwise.train(
            folder,
            write_rows(folder / "chats.jsonl", *rows),
            folder / "run",
            shardwise.TrainOptions(from_scratch=True, steps=4),
            settings=shardwise.Settings(global_batch=8, **settings),  # type: ignore[arg-type]
            on=shardwise.Hardware(on="cpu") if card.REHEARSING else shardwise.Hardware(num_gpus=1),
        )
        assert result.prediction is not None
        measured = result.runs[0].peak_bytes[0] - card.workspace_bytes()
        figures |= {"measured_bytes": measured, "predicted_bytes": result.prediction.peak_bytes}
        assert measured <= result.prediction.peak_bytes


def speed() -> None:
    small = TINY_LLAMA | {"max_position_embeddings": 2048}
    arguments = ["--model", str(card.config_folder(small)), "--steps", "2"] if card.REHEARSING else []
    with finding("ragged_chats.py", "measured") as figures:
        command = [sys.executable, str(BENCHMARKS / "ragged_chats.py"), *arguments]
        done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
        print(done.stdout)
        figures["printed"] = done.stdout
        done.check_returncode()


def main() -> None:
    if sys.argv[1:] == ["speed"]:
        speed()
        return
    for name in MODELS:
        for precision in ("fp32", "bf16-mixed", "bf16-true"):
            compare(name, precision)
    compare("a sliding window", "bf16-mixed", isolated=True)
    peak(batch=2, loss="plain")
    peak(batch=1, loss="chunked", recompute="full", lora=16)


if __name__ == "__main__":
    main()
