"""Declares a flag once, on the field that takes its value.

A record such as `Settings` annotates each field with an `Option`. That one entry yields the flag and its help, the
parsing of its value, its place in a plan, and what `--resume` does when it changes.
"""

import functools
import shlex
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, get_args

from msgspec.structs import force_setattr

from shardwise.spec.record import Record
from shardwise.spec.stack import Task

Parser = Callable[[Any, str], Any]  # takes a value as it was typed, and the flag to name in an error
# refuse: a change would make it another run. warn: it changes what is learnt from here on. keep: the run's value stays
# unless another is given. free: it may be chosen anew.
OnResume = Literal["refuse", "warn", "keep", "free"]


class Option(NamedTuple):
    """An option is all that is known of one flag."""

    group: str  # its heading in `--help`
    metavar: str  # empty for a switch; `a|b` is also what the shell completes
    help: str = ""
    parse: Parser | None = None
    multiple: bool = False  # the flag may repeat
    aliases: tuple[str, ...] = ()
    tasks: tuple[Task, ...] = get_args(Task)  # to which it means something
    servers: tuple[str, ...] = ()  # the inference servers whose flag it is, if no other stack has it
    field: str = ""  # where a plan keeps it: `workload.NAME`, `workload.lora.NAME` or `split.NAME`
    searched: bool = False  # `plan` chooses it, unless it is given
    needs: str = ""  # the degree of a layout that must be above 1 for it to have an effect
    unsaid: Any = None  # the value at which answers leave it out
    on_resume: OnResume = "refuse"


@functools.cache
def options_of(record: type[Record]) -> dict[str, Option]:
    """Return the table of a record's options, in the order of its fields."""
    annotations = {
        name: kind for base in record.__mro__[::-1] for name, kind in vars(base).get("__annotations__", {}).items()
    }
    return {name: kind.__metadata__[0] for name, kind in annotations.items() if hasattr(kind, "__metadata__")}


def parse_options(record: Record) -> None:
    """Check each value that is set, and replace it by its parsed form."""
    for name, option in options_of(type(record)).items():
        if option.parse and (value := getattr(record, name)) is not None:
            force_setattr(record, name, option.parse(value, flag_of(name)))


def flag_of(field: str) -> str:
    return "--" + field.replace("_", "-")


def as_flags(values: Mapping[str, Any]) -> str:
    """Spell `{"grad_accum": 4}` as `--grad-accum 4`, quoted for a shell."""
    return " ".join(_flag(name, value) for name, value in values.items())


def as_list(values: Mapping[str, Any]) -> str:
    """Spell values as `batch 1, grad-accum 4`."""
    return ", ".join(_flag(name, value).removeprefix("--") for name, value in values.items())


def _flag(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return flag_of(name if value else f"no_{name}")
    if name in ("ttft", "tpot"):
        return f"{flag_of(name)} {value * 1000:g}ms"
    if name == "price" and isinstance(value, tuple):
        value = ",".join(f"{card}={price:g}" for card, price in value)
    empty = "all-linear" if name == "lora_targets" else "none"
    text = (",".join(map(str, value)) or empty) if isinstance(value, tuple) else str(value)
    return f"{flag_of(name)} {shlex.quote(text)}"
