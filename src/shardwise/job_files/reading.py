"""Gathers what the files of one job say, and turns it into settings."""

import json
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple, cast

from shardwise.job_files.keys import JobKeys
from shardwise.spec.allowance import Allocator
from shardwise.spec.errors import InputError
from shardwise.spec.model import Model
from shardwise.spec.notes import Note, assumption, warning
from shardwise.spec.plan_options import OPTIONS, ZERO_OPTIONS
from shardwise.spec.settings import Settings
from shardwise.spec.stack import BY_KERNELS, DEEPSPEED, DEEPSPEED_LIGER, LIGER, STACKS, TRANSFORMERS, Kernels, Stack
from shardwise.spec.workload import Upcast

Width = Literal["fp32", "bf16", "fp16"]
Sharder = Literal["fsdp", "deepspeed"]


class Circumstances(NamedTuple):
    """These are what the meaning of a file depends on, apart from its keys."""

    model: Model | None = None
    flags: Settings = Settings()
    devices: int = 1
    nodes: int = 1
    has_bf16: bool = True


class Reading:
    """A reading is filled by each file in turn. What is stated outranks a default, and else the earlier file wins."""

    def __init__(self, given: Circumstances) -> None:
        self.given = given
        self.values: dict[str, Any] = {}  # by the fields of `Settings`
        self.weights: Width | None = None  # as they are loaded, where a file says
        self.mixed: Width | None = None  # the mixed precision: fp32 is none, and None is not said
        self.widens_trained = False  # weights that are trained become fp32
        self.upcast: Upcast = "always"  # of what lies beside quantized weights
        self.liger = False
        self.sharder: Sharder | None = None
        self.sharded_in: JobKeys | None = None  # the keys that chose the sharder
        self.syncs_each_batch = False
        self.allocator: Allocator | None = None
        self._stated: dict[str, str] = {}  # the key behind each value
        self._absent: dict[str, str] = {}
        self._left_out: dict[str, bool] = {}  # whether each may take more memory
        self._notes: list[Note] = []

    def state(self, name: str, value: Any, keys: JobKeys, key: str) -> None:
        """Record a setting that a key gives, or its default if the key is absent."""
        if key not in keys:
            if name not in self.values:
                self.values[name] = value
                self._absent[name] = f"{keys.prefix}{key}"
                if typo := keys.misspelling(key):
                    self.warn("misspelt-key", f"{keys.label(typo)} is not read: did you mean `{key}`?")
            return
        parse = OPTIONS[name].parse
        value = parse(value, keys.label(key)) if parse else value
        if name not in self._stated:
            self.values[name], self._stated[name] = value, keys.label(key)
            self._absent.pop(name, None)
        elif self.values[name] != value:
            first = self._stated[name]
            self.warn("files-disagree", f"{keys.label(key)} disagrees with {first}, which this answer follows")

    def is_stated(self, name: str) -> bool:
        return name in self._stated

    def shard_with(self, sharder: Sharder, keys: JobKeys) -> None:
        if self.sharded_in and self.sharder != sharder:
            files = " and ".join(dict.fromkeys((self.sharded_in.file, keys.file)))
            raise InputError(f"both FSDP and DeepSpeed are asked for, in {files}", "keep one of them")
        self.sharder, self.sharded_in = sharder, self.sharded_in or keys

    @property
    def is_quantized(self) -> bool:
        stored = self.given.model and self.given.model.is_stored_quantized
        return bool(self.values.get("quantize") or self.given.flags.quantize or stored)

    def offload(self, *what: str) -> None:
        self.values["offload"] = (*self.values.get("offload", ()), *what)

    def offload_change(self, wanted: dict[str, Any], what: str) -> bool | None:
        """Return whether `what` is wanted in RAM, or None if it stays where it is."""
        now = what in self.values.get("offload", ())
        return None if "offload" not in wanted or (what in wanted["offload"]) == now else not now

    def leave_out(self, keys: JobKeys, *, more: Iterable[str] = (), less: Iterable[str] = ()) -> None:
        """Name those of these keys that are on: they bear on memory, and are not modelled."""
        for names, needs_more in ((more, True), (less, False)):
            for key in filter(keys.is_on, names):
                self.unmodelled(f"{keys.prefix}{key}", more=needs_more)

    def unmodelled(self, words: str, *, more: bool) -> None:
        self._left_out[words] = more

    def assume(self, code: str, text: str) -> None:
        self._notes.append(assumption(code, text))

    def warn(self, code: str, text: str) -> None:
        self._notes.append(warning(code, text))

    def settings(self) -> Settings:
        """Return the job's settings, under the flags."""
        flags, values = self.given.flags, dict(self.values)
        if flags.global_batch:  # it outranks the file's factors
            values.pop("batch" if flags.grad_accum else "grad_accum", None)
        stack = self._stack()
        if values.get("loss") == "tiled" and "loss tiled" not in stack.features:
            values["loss"] = "chunked"
        if not stack.gradients.zero_engine:
            values = {name: value for name, value in values.items() if name not in ZERO_OPTIONS.values()}
        return Settings(**self._implied(stack) | values | flags.given())

    def _stack(self) -> Stack:
        flags = self.given.flags
        if flags.stack or flags.kernels:
            return STACKS[flags.stack] if flags.stack else BY_KERNELS[cast(Kernels, flags.kernels)]
        return ((DEEPSPEED, DEEPSPEED_LIGER) if self.sharder == "deepspeed" else (TRANSFORMERS, LIGER))[self.liger]

    def _implied(self, stack: Stack) -> dict[str, Any]:
        is_zero = stack.gradients.zero_engine
        return {
            "task": "train",
            "stack": stack.name,
            "precision": self._precision(is_zero),
            "upcast": self.upcast if self.is_quantized and self._has_adapters else None,
            "shard": "none",
            # Left alone, the Trainer keeps whole gradients on each device while it accumulates.
            "defer_reduce": self.sharder == "fsdp" and not (self.syncs_each_batch or is_zero),
        }

    @property
    def _has_adapters(self) -> bool:
        return bool(self.values.get("lora") or self.given.flags.lora)

    def _precision(self, is_zero: bool) -> str | None:
        mixed, has_adapters = self.mixed, self._has_adapters
        if mixed is None:
            return None
        if is_zero:
            return "fp32" if mixed == "fp32" else f"{mixed}-master"
        weights = self.weights or (mixed if has_adapters else "fp32")
        # accelerate gives FSDP's trained weights an fp32 copy under any mixed precision.
        if not has_adapters and (self.widens_trained or (self.sharder == "fsdp" and mixed != "fp32")):
            weights = "fp32"
        if weights != "fp32":
            return f"{weights}-true"
        return "fp32" if mixed == "fp32" else f"{mixed}-mixed"

    def notes(self) -> tuple[Note, ...]:
        notes, flagged = [], self.given.flags.given()
        if absent := [self._default_words(name) for name in self._absent if name not in flagged]:
            notes.append(assumption("job-defaults", f"Absent, so at the tool's defaults: {', '.join(absent)}"))
        if self._left_out:
            notes.append(assumption("not-modelled", f"Not modelled: {', '.join(self._left_out)}"))
        if more := [words for words, needs_more in self._left_out.items() if needs_more]:
            text = f"the job may need more memory than this, for what is not modelled: {', '.join(more)}"
            notes.append(warning("may-need-more", text))
        return (*notes, *self._notes)

    def _default_words(self, name: str) -> str:
        value = self.values[name]
        return f"{self._absent[name]} {json.dumps(value)}" if isinstance(value, int | float) else self._absent[name]


def refusal(keys: JobKeys, key: str, what: str) -> InputError:
    """Make the error for a job that cannot be described."""
    return InputError(
        f"{keys.label(key)} asks for {what}, which shardwise cannot describe",
        "it describes supervised fine-tuning and pre-training on text, in full or with LoRA or QLoRA",
    )
