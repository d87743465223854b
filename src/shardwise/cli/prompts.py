"""Reads prompts from one flag or several, from a file, or from standard input."""

import json
from pathlib import Path
from typing import Any

import click

from shardwise.cli.flags import Command
from shardwise.spec.errors import InputError, shown
from shardwise.spec.limits import MAX_DOCUMENT_BYTES
from shardwise.spec.units import format_bytes

_PROMPT_FLAGS = ("--prompt", "-p")
_KEYS = ("messages", "prompt", "text")
_FORMS = 'write each as "text", {"prompt": "text"} or {"messages": [...]}'


class PromptingCommand(Command):
    """A prompting command reads `--prompt A B` as `--prompt A --prompt B`, which click cannot."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        options = (param for param in self.params if isinstance(param, click.Option) and not param.is_flag)
        takes_value = {name for option in options for name in option.opts}
        extra: list[int] = []
        flag, is_value, has_model = "", False, False
        for at, arg in enumerate(args):
            if is_value:
                is_value = False
            elif arg == "--":
                has_model = has_model or at + 1 < len(args)
                break
            elif arg.startswith("-") and not any(map(str.isspace, arg.partition("=")[0])):
                flag, is_value = arg.partition("=")[0], arg in takes_value
            elif flag in _PROMPT_FLAGS:
                extra.append(at)
            else:
                has_model = True
        more = set(extra if has_model else extra[:-1])  # otherwise the last one is the model
        return super().parse_args(ctx, [f"--prompt={arg}" if at in more else arg for at, arg in enumerate(args)])


def decoded(data: bytes, origin: str) -> str:
    """Decode UTF-8, UTF-16 or UTF-32 text, and normalize its line ends."""
    if len(data) > MAX_DOCUMENT_BYTES:
        raise InputError(f"{origin} is larger than {format_bytes(MAX_DOCUMENT_BYTES)}", "split it up")
    try:
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeError as error:
        raise InputError(f"{origin} is not UTF-8 text ({error})", "save it as UTF-8") from error


def read_prompts(name: str) -> list[Any]:
    """Read a file of prompts: one on each line, a JSON value on each line of a .jsonl file, or a .json list."""
    path = Path(name).expanduser()
    try:
        with path.open("rb") as file:
            text = decoded(file.read(MAX_DOCUMENT_BYTES + 1), name)
    except OSError as error:
        raise InputError(f"cannot read the prompts in {name}: {error.strerror}", "give a text file") from error
    lines = [(f"{name}, line {number}", line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if not lines:
        raise InputError(f"{name} holds no prompts", "write one on each line")
    if path.suffix.lower() == ".json":
        values = _parsed(text, name)
        values = values if isinstance(values, list) else [values]
        return [_prompt(value, f"{name}, item {number}") for number, value in enumerate(values, 1)]
    if path.suffix.lower() in (".jsonl", ".ndjson"):
        return [_prompt(_parsed(line, where), where) for where, line in lines]
    return [line for _, line in lines]


def _parsed(text: str, where: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{where} is not JSON: {error}", _FORMS) from error


def _prompt(value: Any, where: str) -> Any:
    prompt = next((value[key] for key in _KEYS if key in value), None) if isinstance(value, dict) else value
    if not prompt or not isinstance(prompt, str | list):
        raise InputError(f"{where} holds no prompt: {shown(value)}", _FORMS)
    return prompt
