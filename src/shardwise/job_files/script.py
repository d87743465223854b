"""Reads and edits the arguments of a script on the plain Trainer, such as transformers' `run_clm.py` or Alpaca's."""

from typing import Any

from shardwise.job_files import trainer
from shardwise.job_files.keys import JobKeys
from shardwise.job_files.names import loaded_width
from shardwise.job_files.reading import Reading
from shardwise.job_files.trl import model_named

__all__ = ["MARKS", "TITLE", "model_named", "read", "refuse", "write"]

TITLE = trainer.TITLE
MARKS = ("block_size", "model_max_length")  # TRL has neither, and its defaults take far less memory


def refuse(keys: JobKeys) -> None:
    """Such a script trains on text."""


def read(keys: JobKeys, reading: Reading) -> None:
    trainer.read(keys, reading)
    if (key := keys.spelling(*MARKS)) in keys:
        reading.state("seq", keys.count(key), keys, key)
    if (key := keys.spelling("dtype", "torch_dtype")) in keys:
        reading.weights = loaded_width(keys, key, reading)
    reading.leave_out(keys, less=("use_peft", "use_lora", "lora_enable", "lora_r", "q_lora", "load_in_4bit"))


def write(keys: JobKeys, reading: Reading, wanted: dict[str, Any], *, leads: bool) -> None:
    trainer.write(keys, reading, wanted, leads=leads)
    if "seq" in wanted:
        keys.set(keys.spelling(*MARKS), wanted["seq"])
