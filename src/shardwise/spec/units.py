"""Parses sizes, counts and rates as people type them, and formats them. Inside, all is bytes and seconds."""

import re
from decimal import Decimal

from shardwise.spec.errors import InputError, shown
from shardwise.spec.limits import MAX_BYTES, MAX_DIMENSION, MAX_TOKENS

KiB, MiB, GiB, TiB = 2**10, 2**20, 2**30, 2**40

_QUANTITY = re.compile(
    r"(?P<number>[+-]?(?:\d{1,3}(?:,\d{3})+|\d+(?:_\d+)*)?\.?\d*(?:e[+-]?\d{1,3})?)\s*(?P<unit>[a-z/]*)",
    re.IGNORECASE | re.ASCII,
)
_PREFIXES = {"k": 1, "m": 2, "g": 3, "t": 4, "p": 5}
_BYTE_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for prefix, power in _PREFIXES.items()
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}
_LENGTH_UNITS = {"": 1, "k": 1024, "m": 1024**2}
_TOKEN_UNITS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}


def _split(value: object, what: str, example: str) -> tuple[Decimal, str]:
    text = str(value).strip() if isinstance(value, str | int | float) and not isinstance(value, bool) else ""
    match = _QUANTITY.fullmatch(text) if len(text) < 64 else None
    if match is None or not re.match(r"[+-]?\.?\d", text):
        raise InputError(f"{what} must be a number, not {shown(value)}", f"write it like {example}")
    return Decimal(match["number"].replace(",", "")), match["unit"]


def _scaled(value: object, what: str, units: dict[str, int], example: str, least: int, most: int) -> Decimal:
    number, unit = _split(value, what, example)
    if unit.lower() not in units:
        raise InputError(f"{what} has the unknown unit {unit!r} in {shown(value)}", f"write it like {example}")
    amount = number * units[unit.lower()]
    if amount < least:
        raise InputError(f"{what} must be at least {least}, not {shown(value)}", f"write it like {example}")
    if amount > most:
        raise InputError(f"{what} is {shown(value)}, past the limit of {most:,}", f"use at most {most:,}")
    return amount


def _whole(amount: Decimal, value: object, what: str) -> int:
    if amount != amount.to_integral_value():
        raise InputError(f"{what} must be a whole number, not {shown(value)}", f"use {int(amount) + 1}")
    return int(amount)


def parse_bytes(value: object, what: str = "a size", *, least: int = 1) -> int:
    """Parse a size into bytes. `24GB` is 24 × 10^9 bytes; `24GiB` and `24g` are 24 × 2^30."""
    return int(_scaled(value, what, _BYTE_UNITS, "24GiB, 24GB or 512MiB", least, MAX_BYTES))


def parse_count(value: object, what: str, *, least: int = 1, most: int = MAX_DIMENSION) -> int:
    """Parse a length, a batch size or a parallel degree. `8k` is 8,192."""
    return _whole(_scaled(value, what, _LENGTH_UNITS, "4, 2048 or 8k", least, most), value, what)


def parse_tokens(value: object, what: str = "--tokens") -> int:
    """Parse an amount of training data, in tokens. `1T` and `1e12` are 10^12."""
    return _whole(_scaled(value, what, _TOKEN_UNITS, "1T, 300B or 1e12", 1, MAX_TOKENS), value, what)


def parse_number(value: object, what: str, *, example: str = "2.50") -> float:
    """Parse a plain number that is not negative."""
    return float(_scaled(value, what, {"": 1}, example, 0, MAX_TOKENS))


def parse_rate(value: object, what: str = "--network", *, example: str = "3200Gbit/s or 400GB/s") -> float:
    """Parse a bandwidth into bytes a second. `Gbit/s`, `Gbps` and `Gb/s` are bits; `GB/s` is bytes."""
    number, unit = _split(value, what, example)
    match = re.fullmatch(r"([kmgtKMGT])(i?)((?i:bits?|bytes?|b))(?i:/s|ps)?", unit)
    if match is None:
        raise InputError(f"{what} needs a unit of bits or bytes a second: {shown(value)}", f"write it like {example}")
    prefix, binary, base = match.groups()
    in_bits = base == "b" or base.lower().startswith("bit") or unit.endswith("BPS")
    rate = number * (1024 if binary else 1000) ** _PREFIXES[prefix.lower()] / (8 if in_bits else 1)
    if not 1 <= rate <= MAX_BYTES:
        raise InputError(f"{what} must be a positive, real rate, not {shown(value)}", f"write it like {example}")
    return float(rate)


def byte_unit(count: float) -> tuple[str, int]:
    """Return the name and the size of the binary unit in which `count` bytes read best."""
    for name, size, start in (("TiB", TiB, 10 * TiB), ("GiB", GiB, GiB), ("MiB", MiB, MiB), ("KiB", KiB, KiB)):
        if abs(count) >= start:
            return name, size
    return "B", 1


def format_bytes(count: float) -> str:
    name, size = byte_unit(count)
    return f"{count:,.0f} B" if size == 1 else f"{count / size:,.1f} {name}"


def format_count(count: float) -> str:
    """Format a count of parameters or tokens to three figures, as in `8.03B`, `135M` or `1T`."""
    count = float(f"{count:.3g}")
    for suffix, size in (("T", 1e12), ("B", 1e9), ("M", 1e6), ("k", 1e3)):
        if count >= size:
            return f"{count / size:,.4g}{suffix}" if count < 1e16 else f"{count:.3g}"
    return f"{count:g}"


def format_seconds(seconds: float) -> str:
    for name, size, start in (("days", 86400, 172800), ("h", 3600, 7200), ("min", 60, 180), ("s", 1, 1)):
        if seconds >= start:
            return f"{format_figure(seconds / size)} {name}"
    return f"{format_figure(seconds * 1e3)} ms"


def format_figure(value: float) -> str:
    """Format a number to about three significant figures, never with an exponent."""
    size = abs(value)
    return f"{value:,.{0 if size >= 100 or size == 0 else 1 if size >= 10 else 2 if size >= 0.1 else 4}f}"
