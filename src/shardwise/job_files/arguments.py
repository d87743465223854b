"""Turns the arguments of a live Trainer into settings."""

from collections.abc import Mapping
from typing import Any

from shardwise.job_files import trainer
from shardwise.job_files.files import JobFile, JobFiles, followed
from shardwise.job_files.reading import Circumstances, Width
from shardwise.job_files.text import plain
from shardwise.spec.notes import Note
from shardwise.spec.settings import Settings

_NAME = "TrainingArguments"


def arguments_as_job(arguments: Mapping[str, Any], *, weights: Width | None = None) -> JobFiles:
    return JobFiles([followed(JobFile(_NAME, trainer, plain(arguments, _NAME), {}))], weights)


def settings_of_arguments(
    arguments: Mapping[str, Any], known: Settings | None = None, *, devices: int = 1, weights: Width | None = None
) -> tuple[Settings, tuple[Note, ...]]:
    """Return the settings that `TrainingArguments.to_dict()` describes, and notes on the keys that are not modelled.

    `known` is what the live model says, such as its adapters and the length, and outranks the arguments. `weights` is
    the dtype that the model was loaded in.
    """
    reading = arguments_as_job(arguments, weights=weights).read(
        Circumstances(flags=known or Settings(), devices=devices)
    )
    return reading.settings(), reading.notes()
