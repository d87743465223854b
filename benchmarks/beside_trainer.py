"""`shardwise.train` beside transformers' Trainer: the same model, global batch and tokens, each in a fresh process.

    python benchmarks/beside_trainer.py [--quick] [--rounds N] [--steps N] [--model MODEL] [--lora RANK] [--cpu-time]

On a CPU: SmolLM2-135M's shape at 2 × 1,024 tokens in fp32. With CUDA: Llama-3.2-1B's at 4 × 2,048, where Trainer runs
with bf16=True, and with its defaults, which an 80 GB card may not hold.
Weights and tokens are random, which changes neither speed nor memory. Neither side saves.
Peak memory is live tensor bytes, taken by one meter on a step that is not timed. RSS is the process's own peak.
Activations are that peak less the weights, gradients and optimizer state. With --lora, Trainer runs peft's adapters on
all linear layers, and with CUDA both sides hold the frozen weights in bf16.
"""

import argparse
import multiprocessing
import resource
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import peft
import torch
import transformers

import shardwise
from shardwise.meter.clock import now
from shardwise.meter.machine import describe_machine
from shardwise.meter.memory import MemoryMeter
from shardwise.models.read import read_model
from shardwise.report.phrases import describe_setup

GIB = 2**30


@dataclass(frozen=True)
class Case:
    preset: str
    batch: int
    seq: int
    steps: int  # timed ones
    device: str
    lora: int | None = None
    cpu_time: bool = False

    def clock(self, _: object = None) -> float:
        return time.process_time() if self.cpu_time else now(self.device)

    def ids(self) -> np.ndarray:
        vocab = read_model(self.preset).config["vocab_size"]
        return np.random.default_rng(0).integers(0, vocab, (self.batch * (self.steps + 2), self.seq))


@dataclass(frozen=True)
class Figures:
    step_seconds: list[float]
    peak_bytes: int
    state_bytes: int
    rss_bytes: int
    remark: str = ""


def peak_rss() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def run_trainer(case: Case, **arguments: bool) -> Figures:
    dtype = torch.bfloat16 if case.lora and case.device == "cuda" else torch.float32
    with torch.device(case.device):
        config = transformers.AutoConfig.for_model(**read_model(case.preset).config)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    if case.lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=case.lora, target_modules="all-linear"))
    state_bytes = sum(weight.nbytes * (4 if weight.requires_grad else 1) for weight in model.parameters())  # with Adam
    ends = []

    class Watch(transformers.TrainerCallback):
        """The first step makes the optimizer's state, the second is metered, and the rest are timed."""

        def on_step_begin(self, args, state, control, optimizer, **_):
            if state.global_step == 1:
                self.meter = MemoryMeter(case.device, holding=(model, optimizer)).__enter__()

        def on_step_end(self, args, state, control, **_):
            if state.global_step == 2:
                self.meter.__exit__(None, None, None)
            ends.append(case.clock())

    watch = Watch()
    with tempfile.TemporaryDirectory() as out:
        settings = transformers.TrainingArguments(
            out,
            per_device_train_batch_size=case.batch,
            max_steps=case.steps + 2,
            save_strategy="no",
            disable_tqdm=True,
            use_cpu=case.device == "cpu",
            **arguments,
        )
        settings._n_gpu = min(1, settings.n_gpu)  # it would spread over every card
        rows = [{"input_ids": row, "labels": row} for row in torch.from_numpy(case.ids())]
        trainer = transformers.Trainer(model, settings, train_dataset=rows, callbacks=[watch])
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return Figures(np.diff(ends[1:]).tolist(), watch.meter.peak_bytes, state_bytes, peak_rss())


def run_shardwise(case: Case, *, compile: bool = False, **fixed: object) -> Figures:
    with (
        tempfile.TemporaryDirectory() as work,
        mock.patch("shardwise.training.loop._Loop._save"),
        mock.patch("shardwise.training.loop.now", case.clock),
    ):
        np.save(Path(work) / "ids.npy", case.ids())
        result = shardwise.train(
            case.preset,
            Path(work) / "ids.npy",
            Path(work) / "run",
            shardwise.TrainOptions(steps=case.steps + 1 + compile, lr=5e-5, from_scratch=True, compile=compile),
            settings=shardwise.Settings(seq=case.seq, global_batch=case.batch, lora=case.lora, **fixed),
            on=shardwise.Hardware(on="cpu") if case.device == "cpu" else shardwise.Hardware(num_gpus=1),
        )
    if not result.finished:
        raise KeyboardInterrupt
    [run] = result.runs
    remark = describe_setup(result.prediction) + (f"; MFU {result.mfu:.1%}" if result.mfu else "")
    state_bytes = sum(result.prediction.devices[0].state.values())
    return Figures(list(run.samples_seconds), run.peak_bytes[0], state_bytes, peak_rss(), remark)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="fewer steps and contenders; on a CPU, shorter sequences")
    parser.add_argument("--rounds", type=int, default=1, help="take turns this many times")
    parser.add_argument("--steps", type=int, help="timed steps in each turn")
    parser.add_argument("--model", help="another preset, or a folder with a config")
    parser.add_argument("--lora", type=int, help="train adapters of this rank")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine, with OMP_NUM_THREADS=1")
    args = parser.parse_args()
    contenders = {"Trainer, defaults": run_trainer, "shardwise, as planned": run_shardwise}
    if torch.cuda.is_available():
        case = Case("llama-3.2-1b", batch=4, seq=2048, steps=4 if args.quick else 20, device="cuda")
        contenders = {"Trainer, bf16=True": partial(run_trainer, bf16=True), "shardwise, as planned": run_shardwise}
        if args.lora:
            contenders["shardwise --batch 4"] = partial(run_shardwise, batch=4, recompute="none")
        if not args.quick:
            contenders["Trainer, defaults"] = run_trainer
            contenders["shardwise --compile"] = partial(run_shardwise, compile=True)
    else:
        case = Case("smollm2-135m", batch=2, seq=128 if args.quick else 1024, steps=3, device="cpu")
        contenders["shardwise --batch 2"] = partial(run_shardwise, batch=2)
    case = replace(
        case, steps=args.steps or case.steps, preset=args.model or case.preset, lora=args.lora, cpu_time=args.cpu_time
    )

    turns: dict[str, list[Figures]] = {name: [] for name in contenders}
    for _ in range(args.rounds):
        for name, run in contenders.items():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool, suppress(torch.OutOfMemoryError):
                turns[name].append(pool.submit(run, case).result())

    machine = describe_machine([case.device])
    print(f"{case.preset}, {case.batch} × {case.seq} tokens, on {machine.devices[0]}, {machine.versions}")
    print(f"{'':24}{'tokens/s':>10}{'ratio':>7}{'peak GiB':>10}{'ratio':>7}{'RSS GiB':>9}{'ratio':>7}", end="")
    print(f"{'activations':>13}{'ratio':>7}")
    peer = None
    for name, figures in turns.items():
        if not figures:
            print(f"{name:24}out of memory")
            continue
        rate = case.batch * case.seq / statistics.median(s for turn in figures for s in turn.step_seconds)
        peak, rss = max(turn.peak_bytes for turn in figures) / GIB, max(turn.rss_bytes for turn in figures) / GIB
        activations = peak - figures[0].state_bytes / GIB
        peer = peer or (rate, peak, rss, activations)
        print(
            f"{name:24}{rate:10,.0f}{rate / peer[0]:7.2f}{peak:10.2f}{peak / peer[1]:7.2f}"
            f"{rss:9.2f}{rss / peer[2]:7.2f}{activations:13.2f}{activations / peer[3]:7.2f}  {figures[0].remark}"
        )


if __name__ == "__main__":
    main()
