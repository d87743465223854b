"""Flags that several commands share. Each decorator adds a group, and hands the command one record for it."""

import functools
import json
from collections.abc import Callable, Collection
from typing import Any

import click

from shardwise.spec.errors import InputError, shown
from shardwise.spec.settings import Hardware, ModelRef, Settings, flag_of

Callback = Callable[..., Any]
Decorator = Callable[[Callback], Callback]


class Flag(click.Option):
    """An option that `--help` lists under a heading."""

    def __init__(self, *args: Any, group: str = "Options", **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.group = group


class Command(click.Command):
    """Lists flags by group. The callback returns the exit status."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        groups: dict[str, list[tuple[str, str]]] = {}
        for param in self.get_params(ctx):
            if isinstance(param, click.Option) and (row := param.get_help_record(ctx)):
                groups.setdefault(getattr(param, "group", "Output"), []).append(row)
        for heading in sorted(groups, key=lambda name: name == "Output"):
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

_hardware = functools.partial(flag, group="Hardware")
hardware_flags = gathered(
    "hardware",
    Hardware,
    Hardware.__struct_fields__,
    [
        _hardware(
            "--on",
            metavar="DEVICES",
            shell_complete=_complete_device,
            help="[COUNTx]NAME[:SIZE], with commas: 8xh100, 4xcpu, rtx-4090,cpu:64GiB,disk. Default: this machine.",
        ),
        _hardware("--num-gpus", "--num_gpus", metavar="N", type=int, help="Use this machine's first N GPUs."),
        _hardware("--reserve", metavar="SIZE", help="Allowance per device for context and fragmentation."),
        _hardware("--gpus-per-node", metavar="N", type=int, help="Default: 8."),
        _hardware("--network", metavar="RATE", help="Per node, such as 3200Gbit/s."),
        _hardware("--peak-tflops", metavar="X", type=float, help="The peak behind MFU, per device."),
    ],
)

# field: (group, value, help). A value of the form a|b is also what the shell completes.
_SETTINGS = {
    "task": ("Workload", "train|generate|forward", ""),
    "batch": ("Workload", "N", "Sequences in a micro-batch of one replica."),
    "seq": ("Workload", "N", "Their length (8k is 8,192); in generation, the prompt's."),
    "precision": ("Workload", "NAME", "fp32, or bf16 or fp16 with -mixed, -true or -master."),
    "attention": ("Workload", "sdpa|flash|eager", "Default: sdpa."),
    "quantize": ("Workload", "nf4|int8", "Through bitsandbytes."),
    "kernels": ("Workload", "stock|fused", "fused describes trainers like Megatron-LM."),
    "new_tokens": ("Generation", "N", "Default: 256."),
    "prefill_chunk": ("Generation", "N", "Read the prompt in chunks; 0 takes it whole."),
    "grad_accum": ("Training", "N", "Micro-batches per replica and step."),
    "global_batch": ("Training", "N", "batch × grad-accum × dp."),
    "optimizer": ("Training", "NAME", "adamw, adam, sgd, sgd-momentum, rmsprop, adagrad, adafactor or adamw-8bit."),
    "optimizer_impl": ("Training", "fused|foreach|loop", ""),
    "recompute": ("Training", "WHAT", "none, attention, full, or a number of blocks."),
    "loss": ("Training", "plain|chunked", "chunked never holds all logits."),
    "lora": ("Training", "RANK", "Train LoRA adapters only."),
    "lora_targets": ("Training", "NAMES", "With commas. Default: every linear layer but the head."),
    "lora_dropout": ("Training", "P", "Default: 0."),
    "dp": ("Split", "N", "Data-parallel replicas."),
    "tp": ("Split", "N", "Tensor-parallel ranks."),
    "pp": ("Split", "N", "Pipeline ranks."),
    "sequence_parallel": ("Split", "", "Also divide norms and residuals under --tp."),
    "shard": ("Split", "none|optimizer|gradients|full", "ZeRO 0 to 3."),
    "schedule": ("Split", "gpipe|1f1b|interleaved", ""),
    "virtual_stages": ("Split", "N", "Stages per rank, when interleaved."),
    "tokens": ("Cost", "N", "Tokens to train on, such as 1T: gives days and GPU-hours."),
    "price": ("Cost", "X", "Per GPU-hour: gives the cost."),
}


def _setting(name: str) -> Decorator:
    group, value, text = _SETTINGS[name]
    if not value:
        return flag(f"{flag_of(name)}/{flag_of('no_' + name)}", group=group, default=None, help=text)
    choices = value.split("|") if "|" in value else []
    return flag(
        flag_of(name),
        group=group,
        metavar=value,
        help=text,
        shell_complete=lambda ctx, param, start: [choice for choice in choices if choice.startswith(start)],
    )


def settings_flags(*, without: Collection[str] = ()) -> Decorator:
    """The workload and split, as `settings`. `without` names fields or whole groups that the command has no use for."""
    names = [name for name, (group, _, _) in _SETTINGS.items() if name not in without and group not in without]
    return gathered("settings", Settings, names, [_setting(name) for name in names])


plan_flag = flag("--plan", "plan_file", group="Model", metavar="FILE", help="Run this plan, in place of making one.")
