"""`shardwise.train` on chats of 30 to 500 tokens, 8 a step, beside transformers' Trainer and TRL's SFTTrainer.

    python benchmarks/ragged_chats.py [--lengths log-uniform|uniform] [--steps N] [--rounds N] [--model MODEL]

All start from the same random weights and see the same chats in each step, in a fresh process each. Half of a chat is
its answer, which alone is learnt. Trainer pads each batch to its longest. TRL, if it is installed, runs at each setting
that keeps a step's chats, without activation checkpointing; its fastest with Trainer's losses is the one that counts.
shardwise plans for itself at its default --seq. Every step but the first is timed, and nobody saves.

On a CPU: a third of SmolLM2-135M (of its blocks and of its vocabulary), in fp32. With CUDA: Llama-3.2-1B's shape, under
bf16 autocast. On a busy machine, run it with OMP_NUM_THREADS=1 and --cpu-time.
"""

import argparse
import importlib.util
import json
import multiprocessing
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import shardwise
from shardwise.meter.clock import now
from shardwise.meter.machine import describe_machine
from shardwise.models.read import read_model
from shardwise.report.phrases import describe_setup
from shardwise.training.data.shuffle import sample_at

SHORTEST, LONGEST, CHATS_A_STEP, LR = 30, 500, 8, 1e-4
SPREADS = {"log-uniform": np.geomspace, "uniform": np.linspace}
MARKS = ("<pad>", "<user>", "<assistant>", "<end>")
PAD, USER, ASSISTANT, END = range(len(MARKS))
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
LOSS_TOLERANCE = {"cpu": 1e-3, "cuda": 2e-2}  # of fp32, and of bf16
TRAINER, OURS = "Trainer, padded to the longest", "shardwise, as planned"
TRL_SETTINGS = {
    "TRL, padded to the longest": {},
    "TRL, padding_free": {"padding_free": True},
    "TRL, one chat a micro-batch": {"per_device_train_batch_size": 1, "gradient_accumulation_steps": CHATS_A_STEP},
}


@dataclass(frozen=True)
class Case:
    folder: Path
    rows: list[dict[str, list[int]]]  # in the order in which they are trained on
    device: str
    cpu_time: bool

    def clock(self, *_: object) -> float:
        return time.process_time() if self.cpu_time else now(self.device)


class Turn(NamedTuple):
    losses: list[float]
    seconds: float
    remark: str = ""


def write_model(folder: Path, config: dict[str, Any], device: str) -> int:
    """Save random weights, and a tokenizer whose words are the ids. Return how many it has."""
    torch.manual_seed(0)
    marked = config | {"pad_token_id": PAD, "bos_token_id": None, "eos_token_id": END}
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**marked))
    model.float().save_pretrained(folder)
    words = [*MARKS, *map(str, range(len(MARKS), model.config.get_text_config().vocab_size))]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="<pad>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(list(MARKS))
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", eos_token="<end>", chat_template=TEMPLATE
    ).save_pretrained(folder)
    return len(words)


def write_chats(path: Path, lengths: np.ndarray, vocab: int) -> list[dict[str, list[int]]]:
    """Write chats for shardwise. Return them as the peers take them, in shardwise's order."""
    random, rows, lines = np.random.default_rng(0), [], []
    for length in lengths.round().astype(int):
        asked, said = (part.tolist() for part in np.array_split(random.integers(len(MARKS), vocab, length - 4), 2))
        prompt, answer = [USER, *asked, END, ASSISTANT], [*said, END]
        rows.append({"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer})
        turns = {"user": asked, "assistant": said}
        lines.append({"messages": [{"role": role, "content": " ".join(map(str, ids))} for role, ids in turns.items()]})
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return [rows[sample_at(position, len(rows), 0)] for position in range(len(rows))]


def run_peer(case: Case, trl_settings: dict[str, Any] | None = None) -> Turn:
    model = transformers.AutoModelForCausalLM.from_pretrained(case.folder / "model", dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(case.folder / "model")
    ends = []

    class Watch(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            ends.append(case.clock())

    shared = {
        "output_dir": case.folder / "peer",
        "per_device_train_batch_size": CHATS_A_STEP,
        "num_train_epochs": 1,
        "learning_rate": LR,
        "lr_scheduler_type": "constant",
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
        "use_cpu": case.device == "cpu",
        "bf16": case.device == "cuda",
    }
    if trl_settings is None:
        settings = transformers.TrainingArguments(**shared)
        collator = transformers.DataCollatorForSeq2Seq(tokenizer)
        make = partial(transformers.Trainer, train_dataset=case.rows, data_collator=collator)
    else:
        import datasets
        import trl

        settings = trl.SFTConfig(**shared | trl_settings, gradient_checkpointing=False, max_length=None)
        make = partial(trl.SFTTrainer, train_dataset=datasets.Dataset.from_list(case.rows), processing_class=tokenizer)
    settings._n_gpu = min(1, settings.n_gpu)  # it would spread over every card
    trainer = make(model=model, args=settings, callbacks=[Watch()])
    trainer._get_train_sampler = lambda *_: torch.utils.data.SequentialSampler(case.rows)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    return Turn([line["loss"] for line in trainer.state.log_history if "loss" in line], ends[-1] - ends[0])


def run_shardwise(case: Case) -> Turn:
    with (
        tempfile.TemporaryDirectory() as out,
        mock.patch("shardwise.training.loop._Loop._save"),
        mock.patch("shardwise.training.loop.now", case.clock),
    ):
        result = shardwise.train(
            case.folder / "model",
            case.folder / "chats.jsonl",
            out,
            shardwise.TrainOptions(lr=LR),
            settings=shardwise.Settings(global_batch=CHATS_A_STEP),
            on=shardwise.Hardware(on="cpu") if case.device == "cpu" else shardwise.Hardware(num_gpus=1),
        )
        log = [json.loads(line) for line in Path(out, "log.jsonl").read_text().splitlines()]
    if not result.finished:
        raise KeyboardInterrupt
    share = result.runs[0].peak_bytes[0] / result.prediction.peak_bytes
    remark = f"{describe_setup(result.prediction)}; its peak was {share:.1%} of the prediction"
    return Turn(list(result.losses), sum(line["step_seconds"] for line in log[1:]), remark)


def report(case: Case, turns: dict[str, list[Turn]]) -> bool:
    """Print the figures. Say whether shardwise had Trainer's losses."""
    lengths = np.array([len(row["input_ids"]) for row in case.rows]).reshape(-1, CHATS_A_STEP)[1:]
    padded = lengths.max(axis=1).sum() * CHATS_A_STEP / lengths.sum()
    print(
        f"{len(lengths)} steps; chats have {lengths.mean():.0f} tokens on average, and padded {padded:.2f} times that"
    )
    print(f"{'':32}{'real tokens/s':>14}{'ratio':>7}{'loss differs by':>17}")
    rates = {name: lengths.sum() / np.median([turn.seconds for turn in own]) for name, own in turns.items()}
    gaps = {name: np.abs(np.subtract(own[0].losses, turns[TRAINER][0].losses)).max() for name, own in turns.items()}
    for name, rate in rates.items():
        print(f"{name:32}{rate:14,.0f}{rate / rates[TRAINER]:7.2f}{gaps[name]:17.1e}")
    correct = [name for name in turns if gaps[name] <= LOSS_TOLERANCE[case.device]]
    if best := max((name for name in correct if name in TRL_SETTINGS), key=rates.__getitem__, default=None):
        print(f"shardwise runs at {rates[OURS] / rates[best]:.2f} times the fastest correct TRL ({best})")
    print(f"shardwise: {turns[OURS][0].remark}")
    return OURS in correct


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--lengths", choices=SPREADS, default="log-uniform", help="how they spread from 30 to 500")
    parser.add_argument("--steps", type=int, default=8, help="timed steps in each turn")
    parser.add_argument("--rounds", type=int, default=1, help="take turns this many times")
    parser.add_argument("--model", help="another preset, or a folder with a config")
    parser.add_argument("--no-trl", action="store_true")
    parser.add_argument("--cpu-time", action="store_true", help="count the process's CPU time, not the wall clock's")
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    config = read_model(args.model or ("llama-3.2-1b" if device == "cuda" else "smollm2-135m")).config
    if device == "cpu" and not args.model:
        config = config | {name: config[name] // 3 for name in ("num_hidden_layers", "vocab_size")}
    contenders: dict[str, Callable[[Case], Turn]] = {TRAINER: run_peer, OURS: run_shardwise}
    if not args.no_trl and importlib.util.find_spec("trl"):
        contenders |= {name: partial(run_peer, trl_settings=each) for name, each in TRL_SETTINGS.items()}

    def afresh(function: Callable[..., Any], *arguments: object) -> Any:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(function, *arguments).result()

    turns: dict[str, list[Turn]] = {name: [] for name in contenders}
    with tempfile.TemporaryDirectory() as work:
        vocab = afresh(write_model, Path(work, "model"), config, device)
        lengths = SPREADS[args.lengths](SHORTEST, LONGEST, (args.steps + 1) * CHATS_A_STEP)
        case = Case(Path(work), write_chats(Path(work, "chats.jsonl"), lengths, vocab), device, args.cpu_time)
        for _ in range(args.rounds):
            for name, run in contenders.items():
                turns[name].append(afresh(run, case))
                print(f"{name}: {turns[name][-1].seconds:.1f} s", file=sys.stderr)
    machine = describe_machine([device])
    print(f"{args.lengths} lengths, on {machine.devices[0]}, {machine.versions}")
    if not report(case, turns):
        sys.exit("shardwise's losses are not Trainer's")


if __name__ == "__main__":
    main()
