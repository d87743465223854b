"""Finds each file's tool, follows the references between files, and reads or edits them as one job."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from shardwise.job_files import accelerate, axolotl, deepspeed, llama_factory, script, trainer, trl
from shardwise.job_files.keys import JobKeys
from shardwise.job_files.reading import Circumstances, Reading, Width
from shardwise.job_files.text import plain, read_values
from shardwise.spec.errors import InputError, shown
from shardwise.spec.files import PathLike
from shardwise.spec.prediction import Edit
from shardwise.spec.settings import ModelRef


class Tool(Protocol):
    """A tool is a module of this package."""

    @property
    def TITLE(self) -> str:
        """Its name, with the version that its defaults were read from."""

    @property
    def MARKS(self) -> tuple[str, ...]:
        """The keys that give its files away."""

    def read(self, keys: JobKeys, reading: Reading) -> None: ...

    def write(self, keys: JobKeys, reading: Reading, wanted: dict[str, Any], *, leads: bool) -> None:
        """Say as many `wanted` settings as these keys can. The file that `leads` adds keys that another might have."""


class Recipe(Tool, Protocol):
    """A recipe's files describe a whole job, and name its model."""

    def model_named(self, keys: JobKeys) -> ModelRef | None: ...

    def refuse(self, keys: JobKeys) -> None:
        """Raise for a job that cannot be described."""


_RECIPES: tuple[Recipe, ...] = (axolotl, llama_factory, script, trl)
_TOOLS: tuple[Tool, ...] = (*_RECIPES, trainer, deepspeed, accelerate)  # in the order in which they are read
_REFERENCES = ("deepspeed", "fsdp_config", "accelerator_config")  # each is a path, or the keys of that file


class JobFile(NamedTuple):
    name: str
    tool: Tool
    values: dict[str, Any]  # with the files that it refers to in place
    references: dict[str, str]  # the name of the file behind each such key

    @property
    def keys(self) -> JobKeys:
        return JobKeys(self.values, self.name)


class JobFiles:
    """These are all the files of one job. They are read once, and never written."""

    def __init__(self, files: Sequence[JobFile], weights: Width | None = None) -> None:
        self.weights = weights  # of a live model, which outranks what any key says
        self.files = sorted(files, key=lambda file: _TOOLS.index(file.tool))
        first = self.files[0]
        self.recipe = first.tool if first.tool in _RECIPES else None

    @property
    def title(self) -> str:
        return ", ".join(f"{file.name} ({file.tool.TITLE})" for file in self.files)

    def model_named(self) -> ModelRef | None:
        """Return the recipe's model. A folder may also lie beside the file."""
        if self.recipe is None or (ref := self.recipe.model_named(self.files[0].keys)) is None:
            return None
        beside = Path(self.files[0].name).parent / ref.name
        return ref.replace(name=str(beside)) if os.path.exists(beside) and not os.path.exists(ref.name) else ref  # noqa: PTH110

    def _parts(self) -> Iterator[tuple[Tool, JobKeys]]:
        """Yield each tool's keys. A DeepSpeed config is read alike where it stands within another file."""
        for file in self.files:
            yield file.tool, file.keys
            if file.keys.is_on("deepspeed"):
                inner, name = file.keys.section("deepspeed").values, file.references.get("deepspeed")
                yield deepspeed, JobKeys(inner, name or file.name, "" if name else "deepspeed.")

    def read(self, given: Circumstances) -> Reading:
        reading = Reading(given)
        for tool, keys in self._parts():
            tool.read(keys, reading)
        if self.weights:  # whatever was to be upcast has been
            reading.weights, reading.upcast = self.weights, "always" if self.weights == "fp32" else "never"
        return reading

    def edited(self, reading: Reading, wanted: dict[str, Any]) -> "JobFiles":
        """Return a copy that says as many of the `wanted` settings as it can. `reading` is that of these files."""
        copy = JobFiles([file._replace(values=plain(file.values, file.name)) for file in self.files], self.weights)
        for index, (tool, keys) in enumerate(copy._parts()):
            tool.write(keys, reading, wanted, leads=index == 0)
        return copy

    def edits(self, edited: "JobFiles") -> dict[str, Any]:
        """Return the top-level keys that differ, each with its whole new value."""
        pairs = zip(self.files, edited.files, strict=True)
        return {key: value for old, new in pairs for key, value in new.values.items() if old.values.get(key) != value}

    def diff(self, edited: "JobFiles") -> tuple[Edit, ...]:
        """Return the innermost keys that differ, each in the file where it stands."""
        found: list[Edit] = []
        for old, new in zip(self.files, edited.files, strict=True):
            for key, value in new.values.items():
                file, path = (old.references[key], ()) if key in old.references else (old.name, (key,))
                found += _differences(file, path, old.values.get(key), value)
        names = [edit.file for edit in found]
        return tuple(sorted(found, key=lambda edit: names.index(edit.file)))


def _differences(file: str, path: tuple[str, ...], old: Any, new: Any) -> Iterator[Edit]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key, value in new.items():
            yield from _differences(file, (*path, key), old.get(key), value)
    elif old != new:
        yield Edit(file=file, key=".".join(path), old=old, new=new)


def open_job(paths: Sequence[PathLike], *, follow: bool = True) -> JobFiles:
    """Read the files, and with `follow` those that they refer to."""
    names = [os.path.expanduser(path) for path in paths]  # noqa: PTH111
    files = [_job_file(read_values(Path(name)), name) for name in names]
    if not follow:
        return JobFiles(files)
    for file in [file for file in files if file.tool is accelerate]:
        config = file.keys.section("deepspeed_config")
        if "deepspeed_config_file" in config and not any(_has_deepspeed(each) for each in files):
            path = _referred(config, "deepspeed_config_file")
            files.append(JobFile(str(path), deepspeed, read_values(path), {}))
    by_role: dict[object, str] = {}
    for file in files:
        role = file.tool if file.tool in (deepspeed, accelerate) else trainer
        if role in by_role:
            raise InputError(f"{by_role[role]} and {file.name} are files of the same kind", "give one of them")
        by_role[role] = file.name
    return JobFiles([_followed(file, has_deepspeed=deepspeed in by_role) for file in files])


def live_job(arguments: Mapping[str, Any], weights: Width | None) -> JobFiles:
    """Return the job of a running Trainer, from `TrainingArguments.to_dict()` and the dtype of its model."""
    name = "TrainingArguments"
    return JobFiles([_followed(JobFile(name, trainer, plain(arguments, name), {}))], weights)


def _has_deepspeed(file: JobFile) -> bool:
    return file.tool is deepspeed or file.keys.is_on("deepspeed")


def _job_file(values: Mapping[str, Any], name: str) -> JobFile:
    """Find a file's tool by its keys, and refuse a job that cannot be described."""
    # `TrainingArguments.to_json_string` of old releases has `train_batch_size`, and DeepSpeed's `bf16` is a section.
    is_trainer = "per_device_train_batch_size" in values
    has_sections = any(isinstance(values.get(key), dict) for key in ("bf16", "fp16", "optimizer"))
    order: tuple[Tool, ...] = (
        *_RECIPES,
        accelerate,
        *([] if is_trainer else [deepspeed]),
        deepspeed if has_sections else trainer,
    )
    marks = {*values, *(deepspeed.MARKS if has_sections else ())}
    if (tool := next((tool for tool in order if not marks.isdisjoint(tool.MARKS)), None)) is None:
        raise InputError(
            f"{name} is no job file that shardwise knows",
            "give a file of Axolotl, LLaMA-Factory, TRL, DeepSpeed or accelerate, or TrainingArguments as JSON",
        )
    file = JobFile(name, tool, dict(values), {})
    if tool in _RECIPES:
        tool.refuse(file.keys)
    return file


def _followed(file: JobFile, *, has_deepspeed: bool = False) -> JobFile:
    """Put the files that this one refers to in place. A DeepSpeed file that is given apart replaces its own."""
    values, references = dict(file.values), {}
    if has_deepspeed:
        values.pop("deepspeed", None)
    for key in _REFERENCES:
        if isinstance(values.get(key), str) and file.keys.is_on(key):
            path = _referred(file.keys, key)
            values[key], references[key] = read_values(path), str(path)
    return file._replace(values=values, references=references)


def _referred(keys: JobKeys, key: str) -> Path:
    """Find a file from the working folder, as the tools do, or else from the job file's folder or one above it."""
    name = os.path.expanduser(str(keys.get(key)))  # noqa: PTH111 (Path's own raises on an unknown user)
    for folder in (Path(), Path(keys.file).parent, *Path(keys.file).absolute().parents):
        if os.path.isfile(folder / name):  # noqa: PTH113 (and on a long name)
            return folder / name
    raise InputError(
        f"{keys.label(key)} names {shown(name)}, which is not here",
        "run this from the folder that you train in" + (", or give that file with --job" if "deepspeed" in key else ""),
    )
