"""`shardwise train`."""

import functools

import click

from shardwise.cli.flags import Command, flag, gathered, hardware_flags, model_flags, plan_flag, settings_flags
from shardwise.cli.output import Output, output_flags
from shardwise.spec.commands.training import TrainOptions
from shardwise.spec.settings import Hardware, ModelRef, Settings

STOPPED = 130  # as for any interrupted command, so that `train && deploy` does not go on

EPILOG = """\b
Examples:
  shardwise train Qwen/Qwen3-0.6B --data chats.jsonl --lora 16 --out run
  shardwise train my-config --from-scratch --data ids.npy --on 2xcpu --out run
  shardwise train my-config --data ids.npy --out run --resume

SIGTERM or Ctrl-C saves a checkpoint and exits with status 130."""

_data = functools.partial(flag, group="Data")
_learning = functools.partial(flag, group="Learning")
_saving = functools.partial(flag, group="Checkpoints and logs")

options_flags = gathered(
    "options",
    TrainOptions,
    TrainOptions.__struct_fields__,
    [
        _data("--eval-data", metavar="PATH", multiple=True, help="Validate on this with each checkpoint."),
        _data("--eval-every", metavar="N", help="Also validate every N steps."),
        _data("--eval-batches", metavar="N", help="Validate on N global batches. Default: all."),
        _data("--tokenizer", metavar="NAME", help="A folder or Hub id. Default: the model's own."),
        _learning("--steps", metavar="N", help="The last step, counted from the run's start. Default: one epoch."),
        _learning("--epochs", metavar="X", help="In place of --steps."),
        _learning("--lr", metavar="X", help="Default: 2e-5; 2e-4 with LoRA; 3e-4 from scratch."),
        _learning("--warmup", metavar="N", help="Steps over which the rate rises. Default: 0."),
        _learning("--decay", metavar="constant|linear|cosine", help="After the warm-up. Default: constant."),
        _learning("--min-lr", metavar="X", help="Where the decay ends. Default: 0."),
        _learning("--weight-decay", metavar="X", help="On matrices only. Default: 0."),
        _learning("--betas", metavar="X,X", help="Adam's. Default: 0.9,0.999."),
        _learning("--clip", metavar="X", help="The largest gradient norm; 0 for any. Default: 1."),
        _learning("--loss-scale", metavar="X", help="Where fp16's starts. Default: 65536."),
        _learning("--seed", metavar="N", help="Of the data's order, dropout and new weights. Default: 0."),
        _learning("--from-scratch", is_flag=True, help="Start from random weights."),
        _learning("--compile/--no-compile", default=None, help="Use torch.compile."),
        _saving("--resume", is_flag=True, help="Carry on from the newest whole checkpoint in --out."),
        _saving("--save-every", metavar="N", help="Steps; 0 saves only at the end. Default: 500."),
        _saving("--keep", metavar="N", help="Keep the newest N, and the best. Default: all."),
        _saving("--background-save/--no-background-save", default=None, help="Default: if RAM holds the copy."),
        _saving("--log-every", metavar="N", help="Steps to a line of the logs. Default: 1."),
        flag("--force", group="Hardware", is_flag=True, help="Run even if it is predicted not to fit."),
    ],
)


@click.command("train", cls=Command, epilog=EPILOG)
@model_flags
@plan_flag
@_data(
    "--data",
    metavar="PATH",
    multiple=True,
    required=True,
    help="Text, JSON Lines (text or messages), .npy token ids, Parquet, a folder of them, or a Hub data set.",
)
@_saving("--out", metavar="DIR", required=True, help="For the model, its checkpoints and its logs.")
@options_flags
@hardware_flags
@settings_flags(without=("task", "Generation", "Cost"))
@output_flags(html=True)
def command(
    *,
    model: ModelRef,
    plan_file: str | None,
    data: tuple[str, ...],
    out: str,
    options: TrainOptions,
    hardware: Hardware,
    settings: Settings,
    output: Output,
) -> int:
    """Train or fine-tune MODEL under any plan. Without --plan, one is made around the flags given."""
    from shardwise.api.training import train
    from shardwise.launcher.rank import is_main

    result = train(model, data, out, options, settings=settings, on=hardware, plan=plan_file)
    if is_main():
        output.emit(result)
    return 0 if result.finished else STOPPED
