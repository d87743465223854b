"""Defines `shardwise generate`. The text goes to stdout, and all else to stderr."""

import contextlib
import functools
import sys
from typing import TYPE_CHECKING, Any

import click

from shardwise.cli.flags import (
    flag,
    hardware_flags,
    model_flags,
    option_flags,
    plan_flag,
    run_flags,
)
from shardwise.cli.output import Output, output_flags
from shardwise.cli.prompts import PromptingCommand, decoded, read_prompts
from shardwise.spec.commands.generation import Decoding, Generation, Placing
from shardwise.spec.errors import InputError
from shardwise.spec.limits import MAX_DOCUMENT_BYTES
from shardwise.spec.prediction import Prediction
from shardwise.spec.settings import Hardware, ModelRef, Settings

if TYPE_CHECKING:
    from shardwise.api.generation import GenerationRequest

EPILOG = """\b
Examples:
  shardwise generate HuggingFaceTB/SmolLM2-135M-Instruct --prompt "Name a moon."
  shardwise generate ./model --on cpu:4GiB,disk --prompt-file questions.txt
  shardwise generate ./model --num-gpus 2 --chat
  shardwise generate ./model --temperature 0 < long-prompt.txt"""

_prompting = functools.partial(flag, group="Prompts")


@click.command(cls=PromptingCommand, epilog=EPILOG)
@model_flags
@plan_flag
@_prompting("--prompt", "-p", "texts", metavar="TEXT...", multiple=True, help="One prompt or several.")
@_prompting("--prompt-file", metavar="FILE", help="A prompt on each line; .jsonl may hold chat messages.")
@_prompting("--chat", is_flag=True, help="Talk with the model, within --seq tokens of history.")
@option_flags("decoding", Decoding)
@hardware_flags
@flag("--no-offload", group="Hardware", is_flag=True, help="Refuse, in place of streaming weights.")
@flag("--force", group="Hardware", is_flag=True, help="Run even if it is predicted not to fit.")
@run_flags(without=("task", "kernels", "Training", "LoRA", "Parallelism"))
@output_flags()
def command(
    model: ModelRef, hardware: Hardware, settings: Settings, decoding: Decoding, output: Output, **flags: Any
) -> int:
    """Load MODEL across GPUs, RAM and disk, and generate. With no prompt given, standard input is the prompt."""
    from shardwise.api.generation import GenerationRequest
    from shardwise.report.terminal import show

    prompts = [*flags["texts"], *(read_prompts(flags["prompt_file"]) if flags["prompt_file"] else ())]
    if not prompts and not flags["chat"]:
        prompts = [_standard_input()]
    offload, force = not flags["no_offload"], flags["force"]
    request = GenerationRequest(
        model, settings, hardware, flags["plan_file"], decoding, offload, force, _show_placement
    )
    text = _Text(shown=not output.as_json)
    with contextlib.redirect_stdout(sys.stderr):  # a model's own code may print
        generation = (_chat if flags["chat"] else _answer)(request, prompts, text)
    if output.as_json:
        output.emit(generation)
    else:
        click.echo(err=True)
        show(generation, stderr=True)
    return 0


class _Text:
    """This writer streams answers to stdout as they come."""

    def __init__(self, *, shown: bool) -> None:
        self.shown = shown
        self._stream = sys.stdout

    def write(self, text: str) -> None:
        if self.shown:
            encoding = getattr(self._stream, "encoding", None) or "utf-8"
            if self._stream.isatty():  # a model's text must not drive the terminal
                text = "".join(each for each in text if each in "\n\t" or not (each < " " or "\x7f" <= each < "\xa0"))
            self._stream.write(text.encode(encoding, "replace").decode(encoding))
            self._stream.flush()

    def add(self, index: int, text: str) -> None:
        self.write(text)


def _show_placement(prediction: Prediction) -> None:
    from shardwise.report.terminal import show

    show(Placing(prediction=prediction), stderr=True)


def _standard_input() -> str:
    text = (
        ""
        if sys.stdin is None or sys.stdin.isatty()
        else decoded(sys.stdin.buffer.read(MAX_DOCUMENT_BYTES + 1), "the input")
    )
    if not text.strip():
        raise InputError("there is no prompt", 'give --prompt "Some text", --prompt-file FILE or --chat')
    return text.removesuffix("\n")


def _answer(request: "GenerationRequest", prompts: list[Any], text: _Text) -> Generation:
    from shardwise.api.generation import answer

    if len(prompts) == 1:
        generation = answer(request, prompts, text.add if text.shown else None)
        text.write("\n")
        return generation
    generation = answer(request, prompts, None)
    for number, completion in enumerate(generation.outputs, 1):
        gap = "\n" if number > 1 else ""
        text.write(f"{gap}[{number}] {completion.text}\n")
    return generation


def _chat(request: "GenerationRequest", openers: list[Any], text: _Text) -> Generation:
    from shardwise.api.generation import Chat
    from shardwise.console import say, warn

    if not all(isinstance(opener, str) for opener in openers):
        raise InputError("--chat opens with plain text, not with messages or token ids", "leave out --prompt-file")
    chat = Chat(request)
    say("Type a message. /clear forgets the conversation; /exit or Ctrl-D ends it.")
    while True:
        try:
            line = openers.pop(0) if openers else input("\n> " if sys.stdin.isatty() else "")
        except (EOFError, KeyboardInterrupt):
            return chat.result()
        if line.strip() in ("/exit", "/quit"):
            return chat.result()
        if line.strip() == "/clear":
            chat.clear()
        elif line.strip():
            try:
                with contextlib.suppress(KeyboardInterrupt):  # ends this answer only
                    chat.reply(line, text.add)
                text.write("\n")
            except InputError as error:
                warn(f"{error.message}; {error.hint}")
