"""Defines the flags that commands share. Each decorator adds a group, and hands the command one record for it."""

import functools
import json
from collections.abc import Callable, Collection
from typing import Any

import click

from shardwise.spec.errors import InputError, shown
from shardwise.spec.options import Option, flag_of, options_of
from shardwise.spec.record import Record
from shardwise.spec.settings import Hardware, ModelRef, Settings

Callback = Callable[..., Any]
Decorator = Callable[[Callback], Callback]

_UNPARSED_TYPES = {"N": int, "X": float}  # by metavar, for an option whose record has no parser for it
_LONGEST_METAVAR = 24  # a longer list of choices is left to the help text
# Headings of flags that no command which runs a model has.
_DESCRIBED_ONLY = ("llama.cpp and vLLM", "llama.cpp", "vLLM", "DeepSpeed", "Cost")
# The metavar and help of flags that take fewer values in such a command.
_WHEN_RUN = {
    "stack": ("shardwise|transformers", "Whose code runs. Default: shardwise."),
    "quantize": ("nf4|int8", "Quantize through bitsandbytes. With --lora, nf4 is QLoRA."),
}
# A command's own headings come before these.
_LAST_GROUPS = (
    *("Hardware", "Workload", "Training", "LoRA", "Parallelism", "Generation"),
    *(*_DESCRIBED_ONLY, "Hardware in detail", "Output"),
)


class Flag(click.Option):
    """A flag is an option that `--help` lists under a heading."""

    def __init__(self, *args: Any, group: str = "Options", **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.group = group


class Command(click.Command):
    """A command's `--help` has examples, and then flags by group. Its callback gives the exit status."""

    def format_help(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        self.format_usage(ctx, formatter)
        self.format_help_text(ctx, formatter)
        self.format_epilog(ctx, formatter)
        self.format_options(ctx, formatter)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        groups: dict[str, list[tuple[str, str]]] = {}
        for param in self.get_params(ctx):
            if isinstance(param, click.Option) and (row := param.get_help_record(ctx)):
                groups.setdefault(getattr(param, "group", "Output"), []).append(row)
        for heading in sorted(groups, key=lambda name: _LAST_GROUPS.index(name) if name in _LAST_GROUPS else -1):
            with formatter.section(heading):
                formatter.write_dl(groups[heading], col_max=26)


def flag(*names: str, group: str, **kwargs: Any) -> Decorator:
    return click.option(*names, cls=Flag, group=group, **kwargs)


def gathered(keyword: str, build: Callback, fields: Collection[str], flags: list[Decorator]) -> Decorator:
    """Add `flags`, and pass the callback `keyword=build(**values of fields)` in their place."""

    def decorate(callback: Callback) -> Callback:
        @functools.wraps(callback)
        def gather(**values: Any) -> Any:
            record = build(**{name: values.pop(name) for name in fields})
            return callback(**values, **{keyword: record})

        decorated: Callback = gather
        for add in reversed(flags):
            decorated = add(decorated)
        return decorated

    return decorate


def _override(text: str) -> tuple[str, Any]:
    key, equals, value = (part.strip() for part in text.partition("="))
    if not key or not equals:
        raise InputError(f"--set takes KEY=VALUE, not {shown(text)}", "write it like --set num_hidden_layers=16")
    try:
        return key, json.loads({"true": "true", "false": "false", "none": "null"}.get(value.lower(), value))
    except (ValueError, RecursionError):
        return key, value


def _model(name: str, revision: str | None, overrides: tuple[str, ...], trust_remote_code: bool) -> ModelRef:
    changes = dict(map(_override, overrides))
    model = ModelRef(name=name, revision=revision, overrides=changes, trust_remote_code=trust_remote_code)
    click.get_current_context().meta["model"] = model  # for the charts of `--html`
    return model


def _complete_model(ctx: click.Context, param: click.Parameter, start: str) -> list[Any]:
    from click.shell_completion import CompletionItem

    from shardwise.models.presets import presets

    return [name for name in presets() if name.startswith(start)] or [CompletionItem(start, type="file")]


def _complete_device(ctx: click.Context, param: click.Parameter, start: str) -> list[str]:
    import re

    from shardwise.hardware.catalogue import device_ids

    typed = re.fullmatch(r"((?:.*,)?(?:\d+x)?)(.*)", start, re.DOTALL)
    return [typed[1] + name for name in device_ids() if name.startswith(typed[2])] if typed else []


model_flags = gathered(
    "model",
    _model,
    ("name", "revision", "overrides", "trust_remote_code"),
    [
        click.argument("name", metavar="MODEL", shell_complete=_complete_model),
        flag("--revision", group="Model", metavar="REV", help="A branch, tag or commit on the Hub."),
        flag("--set", "overrides", group="Model", metavar="KEY=VALUE", multiple=True, help="Change a config value."),
        flag("--trust-remote-code", group="Model", is_flag=True, help="Let the model's own code run."),
    ],
)


def option_flags(keyword: str, record: type[Record], *, without: Collection[str] = ()) -> Decorator:
    """Add a flag for each option of `record`, and pass the record as `keyword`. `without` names fields or groups."""
    return _flags_of(keyword, record, options_of(record), without)


def _flags_of(keyword: str, record: type[Record], table: dict[str, Option], without: Collection[str]) -> Decorator:
    options = {name: option for name, option in table.items() if {name, option.group}.isdisjoint(without)}
    defaults = record()
    return gathered(
        keyword, record, options, [_option_flag(*each, getattr(defaults, each[0])) for each in options.items()]
    )


def _option_flag(name: str, option: Option, default: object) -> Decorator:
    shown_as = functools.partial(flag, group=option.group, help=option.help)
    if not option.metavar and default is None:  # a switch that may also be left to us
        return shown_as(f"{flag_of(name)}/{flag_of('no_' + name)}", default=None)
    if not option.metavar:
        return shown_as(flag_of(name), is_flag=True)
    choices = option.metavar.split("|") if "|" in option.metavar else []

    def complete_choice(ctx: click.Context, param: click.Parameter, start: str) -> list[str]:
        return [choice for choice in choices if choice.startswith(start)]

    return shown_as(
        flag_of(name),
        *option.aliases,
        metavar=option.metavar if len(option.metavar) <= _LONGEST_METAVAR else "NAME",
        multiple=option.multiple,
        type=None if option.parse else _UNPARSED_TYPES.get(option.metavar),
        shell_complete=_complete_device if option.metavar == "DEVICES" else complete_choice,
    )


hardware_flags = option_flags("hardware", Hardware)


def settings_flags() -> Decorator:
    """Add the flags of the workload and the split, as `settings`."""
    return option_flags("settings", Settings)


def run_flags(*, without: Collection[str] = ()) -> Decorator:
    """Add the flags of the workload and the split that shardwise can run, as `settings`."""
    table = dict(options_of(Settings))
    for name, (metavar, text) in _WHEN_RUN.items():
        table[name] = table[name]._replace(metavar=metavar, help=text)
    return _flags_of("settings", Settings, table, (*without, *_DESCRIBED_ONLY))


job_flag = flag(
    "--job",
    group="Model",
    metavar="FILE",
    multiple=True,
    help="A DeepSpeed or accelerate config, or TrainingArguments as JSON. It may repeat; flags override files.",
)
plan_flag = flag("--plan", "plan_file", group="Model", metavar="FILE", help="Run this plan, in place of making one.")
