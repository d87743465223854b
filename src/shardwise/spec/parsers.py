"""These parsers check the values of options, as people type them or as Python passes them."""

import math
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from shardwise.spec.errors import InputError, shown, unknown
from shardwise.spec.limits import MAX_LAYERS
from shardwise.spec.options import Parser
from shardwise.spec.units import parse_count, parse_number, parse_tokens
from shardwise.spec.zero import AUTO

CardPrices = tuple[tuple[str, float], ...]  # each card as it was typed, and its price


def choice(names: Sequence[str], aliases: dict[str, str] | None = None) -> Parser:
    def parse(value: object, flag: str) -> str:
        name = str(value).strip().lower().replace("_", "-")
        name = (aliases or {}).get(name, name)
        if name not in names:
            raise unknown(f"{flag} value", value, names)
        return name

    return parse


def some_of(names: Sequence[str]) -> Parser:
    """Make the parser of a list with commas, or of `none`."""
    one = choice((*names, "none"))

    def parse(value: object, flag: str) -> tuple[str, ...]:
        items = value if isinstance(value, list | tuple | set) else str(value).replace(",", " ").split()
        given = {one(item, flag) for item in items}
        return tuple(name for name in names if name in given)

    return parse


def count(least: int = 1, **limit: int) -> Parser:
    return lambda value, flag: parse_count(value, flag, least=least, **limit)


def elements(least: int = 0, *, auto: bool = False) -> Parser:
    """Make the parser of a size in a DeepSpeed config, which people write as `5e8`."""

    def parse(value: object, flag: str) -> int | str:
        if auto and str(value).strip().lower() == AUTO:
            return AUTO
        if (size := number("5e8, or auto" if auto else "1e9", positive=least > 0)(value, flag)) % 1:
            raise InputError(f"{flag} counts elements, and {shown(value)} is not whole", f"use {math.ceil(size)}")
        return min(int(size), sys.maxsize)

    return parse


def recompute(value: object, flag: str) -> str | int:
    if str(value).strip().lstrip("+-")[:1].isdigit():
        return parse_count(value, flag, least=0, most=MAX_LAYERS) or "none"
    names = ("none", "attention", "selective", "full")
    if (name := str(value).strip().lower()) not in names:
        raise unknown(
            f"{flag} value", value, names, "Choose from: none, attention, selective, full, or a number of blocks"
        )
    return name


def lora_targets(value: Any, flag: str) -> tuple[str, ...]:
    items = value if isinstance(value, list | tuple | set) else str(value).replace(",", " ").split()
    names = tuple(dict.fromkeys(str(name) for name in items))
    return () if names == ("all-linear",) else names


def lora_alpha(value: object, flag: str) -> float:
    alpha = number("32", positive=True)(value, flag)
    return int(alpha) if alpha.is_integer() else float(alpha)


def dropout(value: object, flag: str) -> float:
    if (rate := parse_number(value, flag, example="0.05")) >= 1:
        raise InputError(f"{flag} must be below 1, not {shown(value)}", "write it like 0.05")
    return rate


def switch(value: object, flag: str) -> bool:
    if not isinstance(value, bool):
        raise InputError(f"{flag} must be True or False, not {shown(value)}")
    return value


def steps(least: int) -> Parser:
    def parse(value: object, flag: str) -> int:
        try:
            return parse_count(value, flag, least=least) if not _scaled(value) else parse_tokens(value, flag)
        except InputError as error:
            raise InputError(error.message, f"give a whole number, {least} or more") from None

    return parse


def _scaled(value: object) -> bool:
    """Say whether a value has a suffix: `10k` steps are 10,000, though a length of `8k` is 8,192."""
    return str(value).strip()[-1:].isalpha()


def number(example: str, *, positive: bool = False, most: float = math.inf) -> Parser:
    def parse(value: object, flag: str) -> float:
        try:
            number = math.nan if isinstance(value, bool) else float(value)  # type: ignore[arg-type]
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        if not math.isfinite(number) or number < 0 or (positive and number == 0):
            least = "above 0" if positive else "of 0 or more"
            raise InputError(f"{flag} must be a number {least}, not {shown(value)}", f"write it like {example}")
        if number > most:
            raise InputError(f"{flag} must be at most {most:g}, not {shown(value)}", f"write it like {example}")
        return number

    return parse


def betas(value: Any, flag: str) -> tuple[float, ...]:
    items = value if isinstance(value, list | tuple) else str(value).replace(",", " ").split()
    betas = tuple(parse_number(item, flag, example="0.9,0.95") for item in items)
    if len(betas) != 2 or max(betas) >= 1:
        raise InputError(f"{flag} takes two numbers below 1, not {shown(value)}", "write it like 0.9,0.95")
    return betas


def price(value: object, flag: str) -> float | CardPrices:
    """Parse one price, or one for each card: `h100=2.5,b200=5.5`, a dict, or its pairs."""

    def one(amount: object) -> float:
        return parse_number(str(amount).strip().removeprefix("$"), flag, example="2.50, or h100=2.50,b200=5.50")

    if isinstance(value, str) and "=" in value:
        value = [item.partition("=")[::2] for item in value.split(",")]
    pairs = list(value.items()) if isinstance(value, Mapping) else value
    if isinstance(pairs, list | tuple) and pairs and all(isinstance(pair, tuple) and len(pair) == 2 for pair in pairs):
        return tuple((str(card).strip(), one(amount)) for card, amount in pairs)
    return one(value)


def spelt(names: Sequence[str], aliases: dict[str, str]) -> Parser:
    """Make the parser of a choice among names that have underscores."""

    def parse(value: object, flag: str) -> str:
        name = str(value).strip().lower().replace("-", "_")
        if (name := aliases.get(name, name)) not in names:
            raise unknown(f"{flag} value", value, names)
        return name

    return parse


def gpu_layers(value: object, flag: str) -> int:
    """Parse a number of layers as llama.cpp does, where `all`, -1 and any large number mean every layer."""
    return MAX_LAYERS if str(value).strip().lower() in ("all", "-1") else parse_count(value, flag, least=0)


def shares(value: Any, flag: str) -> tuple[float, ...]:
    items = value if isinstance(value, list | tuple) else str(value).replace("/", ",").split(",")
    parsed = [parse_number(item, flag, example="3,1") for item in items]
    if not any(parsed):
        raise InputError(f"{flag} gives no GPU a share", "write it like 3,1")
    return tuple(int(share) if share.is_integer() else share for share in parsed)


def seconds(value: object, flag: str) -> float:
    """Parse a time such as `500ms` or `2s`. A bare number is seconds only from Python, since people mean either."""
    found = re.fullmatch(r"(.*?)\s*(ms|s)", value.strip().lower()) if isinstance(value, str) else None
    if isinstance(value, str) and not found:
        raise InputError(f"{flag} needs a unit of time: {shown(value)}", "write it like 500ms or 2s")
    amount = number("500ms or 2s", positive=True)(found[1] if found else value, flag)
    return float(amount / 1000 if found and found[2] == "ms" else amount)
