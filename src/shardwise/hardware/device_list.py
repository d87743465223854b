"""Parses the text of `--on`, which lists `[COUNTx]NAME[:SIZE]` with commas."""

import re
from typing import NamedTuple

from shardwise.hardware.catalogue import (
    GENERIC_NAMES,
    HIDDEN_SHARE,
    catalogue,
    is_called,
    match_typed_name,
    parse_memory,
)
from shardwise.spec.commands.catalogue import Card
from shardwise.spec.errors import InputError, nearest, shown
from shardwise.spec.hardware import DeviceKind
from shardwise.spec.limits import MAX_DEVICES
from shardwise.spec.units import GiB, format_bytes, parse_count

_MAX_ITEMS = 1024
_MAX_ITEM_LENGTH = 200
_MOST_NAMED = 8  # a word that begins more names than this is a family's, and no typo
_ITEM = re.compile(r"(?:(?P<count>[+-]?[\d.]+)\s*[x×*]\s*)?(?P<name>[^:]*)(?::(?P<size>.*))?", re.I | re.S)
_SOLD_AS = re.compile(r"(?P<name>.+?)[\s_-]+(?P<size>[1-9]\d*)\s*g(?:i?b)?", re.I)
_FORM = "write it like 8xh100, 4xcpu, gpu:24GiB or rtx-4090,cpu:64GiB,disk"
_KINDS: dict[str, DeviceKind] = {"gpu": "gpu", "cpu": "cpu", "ram": "cpu", "disk": "disk"}


class Item(NamedTuple):
    kind: DeviceKind
    card: Card | None = None  # None for `gpu`, `cpu` and `disk`
    copies: int = 1
    cap_bytes: int | None = None  # of a card with unified memory, its whole RAM


def parse_listing(text: object) -> list[Item]:
    if not isinstance(text, str):
        raise InputError(f"--on takes text, not {shown(text)}", _FORM)
    pieces = [piece.strip() for piece in text.split(",", _MAX_ITEMS)]
    if len(pieces) > _MAX_ITEMS:
        raise InputError(f"--on has more than {_MAX_ITEMS:,} entries", "count equal devices, like 512xh100")
    items = [_item(piece) for piece in pieces if piece]
    if all(item.kind == "disk" for item in items):
        raise InputError(f"--on {shown(text)} lists no device that computes", _FORM)
    if (total := sum(item.copies for item in items)) > MAX_DEVICES:
        raise InputError(f"--on lists {total:,} devices, past the limit of {MAX_DEVICES:,}", "list fewer")
    if sum(item.copies for item in items if item.kind == "disk") > 1:
        raise InputError(f"--on {shown(text)} lists more than one disk", "list it once, like disk or disk:2TB")
    _refuse_cards_without_a_slot(items)
    return items


def _refuse_cards_without_a_slot(items: list[Item]) -> None:
    """Macs and the DGX Spark take no graphics card. Some machines with a Strix Halo do."""
    closed = [item.card for item in items if item.card and (item.card.vendor == "apple" or item.card.id == "dgx-spark")]
    cards = [item.card for item in items if item.card and not item.card.unified]
    if closed and cards:
        raise InputError(
            f"--on lists {closed[0].id} with {cards[0].id}, but that machine takes no graphics card",
            f"ask about each by itself: --on {closed[0].id}, and --on {cards[0].id}",
        )


def _item(text: str) -> Item:
    match = _ITEM.fullmatch(text) if len(text) <= _MAX_ITEM_LENGTH else None
    if match is None or not (name := match["name"].strip()):
        raise InputError(f"--on has an entry that names no device: {shown(text)}", _FORM)
    count, card = match["count"], None if name.lower() in _KINDS else match_typed_name(name)
    whole = text.partition(":")[0].strip()
    if count and card is None and match_typed_name(sold["name"] if (sold := _SOLD_AS.fullmatch(whole)) else whole):
        count, name, card = None, whole, match_typed_name(whole)  # `7900xtx` is one card
    copies = parse_count(count or 1, f"the count in --on {shown(text)}", most=MAX_DEVICES)
    cap = None if match["size"] is None else parse_memory(match["size"], f"the size in --on {shown(text)}")
    if card is None and name.lower() not in _KINDS:
        card, ram = _sold_as(name)
        cap = cap or ram
    if cap and card and card.unified and cap % 10**9 == 0 and cap % GiB:
        cap = cap // 10**9 * GiB  # RAM is sold in binary gigabytes, so a Mac of "64GB" has 64 GiB
    return Item(_KINDS.get(name.lower(), "gpu"), card, copies, cap)


def _sold_as(name: str) -> tuple[Card, int | None]:
    """Read a name that ends in its memory, as in a shop: `3060-12gb`. Return the card, and the RAM of a unified one."""
    sold = _SOLD_AS.fullmatch(name)
    if not sold or (card := match_typed_name(sold["name"])) is None:
        raise _unknown(name)
    size, typed = int(sold["size"]) * GiB, f"{sold['size']}GiB"
    if card.unified:
        return card, parse_memory(typed, f"the size in --on {shown(name)}")
    if (1 - HIDDEN_SHARE) * size <= card.listed_bytes <= size:
        return card, None
    other = f"{card.id}:{typed} caps it" if size < card.listed_bytes else f"gpu:{typed} describes a card of that size"
    raise InputError(
        f"unknown device {shown(name)}: {card.id} has {format_bytes(card.listed_bytes)}",
        f"{other}; `shardwise hardware list` shows all",
    )


def _unknown(name: str) -> InputError:
    message = f"unknown device {shown(name)}"
    if name.lower() == "any":
        return InputError("--on any asks for a choice of hardware", "use it alone, with `shardwise plan`")
    if name.lower() in ("cuda", "mps", "auto"):
        return InputError(message, "leave --on out to use this machine, or write `gpu`, `gpu:24GiB` or `cpu`")
    if re.fullmatch(r"[\d.]+\s*[GT]i?B?", name, re.I):
        return InputError(message, f"say what has that memory: gpu:{name} is a card, and cpu:{name} is RAM")
    if name.lower() in ("mac", "apple"):
        return InputError(message, "name the Mac's chip and its RAM, as m4:32GB or m3-max:64GB")
    if (turned := re.fullmatch(r"(.+?)\s*[x×*]\s*(\d+)", name, re.I)) and (card := match_typed_name(turned[1])):
        return InputError(message, f"the count comes first: {turned[2]}x{card.id}")
    spellings = {spelling: card.id for card in catalogue() for spelling in (card.id, *card.aliases)}
    bare = re.sub(r"(?i)^(?:nvidia|amd)[\s-]+", "", name)
    begun = [card.id for card in catalogue() if is_called(card, bare)]
    if len(begun) > _MOST_NAMED:
        return InputError(message, f"`shardwise hardware list {bare}` shows the {len(begun)} that it could mean")
    close = nearest(bare, [*spellings, *GENERIC_NAMES])
    if begun and not (close and spellings.get(close[0]) in begun):
        close = begun
    guess = f"did you mean `{spellings.get(close[0], close[0])}`? " if close else ""
    return InputError(message, f"{guess}`shardwise hardware list` shows all; gpu:SIZE describes any other card")
