"""Looks up known devices in our own list and in the user's `devices.json`, which has the same form and wins."""

import functools
import re
from pathlib import Path
from typing import Any

import msgspec

from shardwise.spec.commands.catalogue import Card
from shardwise.spec.commands.detection import FoundGpu
from shardwise.spec.documents import SCHEMA
from shardwise.spec.errors import InputError, shown
from shardwise.spec.files import read_json
from shardwise.spec.limits import MAX_CONFIG_BYTES
from shardwise.spec.paths import config_folder
from shardwise.spec.units import KiB, parse_bytes

GENERIC_NAMES = ("gpu", "cpu", "disk")
HIDDEN_SHARE = 0.09  # the most that a card shows less than it is sold with: a T4 has 14.6 GiB of 16

_BUILT_IN = Path(__file__).with_name("devices.json")
_VENDOR_WORDS = re.compile(r"^(?:(?:nvidia|tesla|geforce|amd|instinct|radeon(?:\(tm\))?|apple)[\s_-]+)+")
# NVIDIA's is not among these: its driver calls some variants by a bare name, such as "NVIDIA H100".
_OPTIONAL_WORDS = re.compile(r"^(?:(?:amd|radeon|apple|i?mac(?:book)?(?:[\s_-]*(?:air|pro|mini|studio))?)[\s_-]+)+")
_MAC = re.compile(r"i?mac")  # the catalogue lists chips, and people know the computers
_EXAMPLE = 'write it like {"devices": [{"id": "my-card", "memory": "48GiB", "tflops": {"bf16": 150}}]}'


def user_file() -> Path:
    return config_folder() / "devices.json"


def catalogue() -> tuple[Card, ...]:
    """Return every known GPU."""
    path = user_file()
    try:
        status = path.stat()
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return _built_in()
    return _with_own(path, status.st_mtime_ns, status.st_size)


def device_ids() -> tuple[str, ...]:
    """Return the names that `--on` takes."""
    return (*(card.id for card in catalogue()), *GENERIC_NAMES)


def source_credits() -> dict[str, str]:
    """Return what the keys in a card's `sources` stand for."""
    sources: dict[str, str] = msgspec.json.decode(_BUILT_IN.read_bytes())["sources"]
    return sources


def card_by_id(card_id: str) -> Card | None:
    return next((card for card in catalogue() if card.id == card_id), None)


def card_name(gpu: FoundGpu) -> str:
    """Return the name by which answers and calibrations know a GPU of this machine."""
    card = card_by_id(gpu.id)
    return card.name or card.id if card else gpu.name


def match_driver_name(name: str) -> Card | None:
    """Find the card that a driver calls `name`.

    Only whole names match: an L40 is not an L4, nor a laptop's 4090 a 4090.
    """
    wanted = _product(name)
    return next((card for card in reversed(catalogue()) if wanted in map(_product, card.driver_names)), None)


def match_typed_name(name: str) -> Card | None:
    """Find the card that a person means by `name`: its id, its name, a short form, or what the driver calls it."""
    wanted = _plain(name)
    cards = catalogue()[::-1]
    return (
        next((card for card in cards if wanted == _plain(card.id)), None)
        or next((card for card in cards if wanted in map(_plain, (card.name or card.id, *card.aliases))), None)
        or match_driver_name(name)
        or (match_typed_name(bare) if (bare := _OPTIONAL_WORDS.sub("", name.lower())) != name.lower() else None)
    )


def is_called(card: Card, text: str) -> bool:
    """Say whether `text` begins at a word of one of a card's names, or is its vendor or architecture."""
    names = (card.id, card.name, *card.aliases, *card.driver_names)
    tails = (_plain(name[word.start() :]) for name in names for word in re.finditer(r"[^\s_-]+", name))
    kind = "apple" if _MAC.match(_plain(text)) else text.strip().lower()
    return kind in (card.vendor, card.architecture) or any(tail.startswith(_plain(text)) for tail in tails)


def parse_memory(text: str, what: str) -> int:
    """Parse a device's memory. A small bare number is refused: it is gigabytes with no unit, and not bytes."""
    size = parse_bytes(text, what)
    if size < KiB and not text.strip()[-1].isalpha():
        raise InputError(f"{what} has no unit", f"write it like {text.strip()}GiB")
    return size


@functools.lru_cache(maxsize=2048)
def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name.lower())


@functools.lru_cache(maxsize=2048)
def _product(name: str) -> str:
    return _plain(_VENDOR_WORDS.sub("", name.strip().lower()))


@functools.cache
def _built_in() -> tuple[Card, ...]:
    return msgspec.convert(msgspec.json.decode(_BUILT_IN.read_bytes())["devices"], tuple[Card, ...])


@functools.lru_cache(maxsize=4)
def _with_own(path: Path, *_version: int) -> tuple[Card, ...]:
    data = read_json(path, "device file", limit_bytes=MAX_CONFIG_BYTES)
    if data.get("schema", SCHEMA) != SCHEMA:
        raise InputError(
            f"{path} has the schema {shown(data['schema'])}, and this shardwise reads schema {SCHEMA}",
            "upgrade shardwise, or correct the number",
        )
    if not isinstance(data.get("devices"), list):
        raise InputError(f"{path} has no list of `devices`", _EXAMPLE)
    cards = {card.id: card for card in _built_in()}
    for number, entry in enumerate(data["devices"], start=1):
        card = _own_card(entry, cards, f"device {number} in {path}")
        cards[card.id] = card
    return tuple(cards.values())


def _own_card(entry: Any, known: dict[str, Card], where: str) -> Card:
    """Make a card from a user's entry. An entry with a known id changes only the fields that it gives."""
    if not isinstance(entry, dict) or not isinstance(entry.get("id"), str):
        raise InputError(f"{where} has no `id`", _EXAMPLE)
    card_id = entry["id"].lower()
    if not re.fullmatch(r"(?!\d+x)[a-z0-9][a-z0-9._-]{0,63}", card_id) or _plain(card_id) in (*GENERIC_NAMES, "any"):
        raise InputError(
            f"{where} has the id {shown(entry['id'])}, which `--on` could not take",
            "use letters, digits and dashes, not starting like `2x`, and none of gpu, cpu, disk or any",
        )
    base = known[card_id].to_dict() if card_id in known else {"name": entry["id"]}
    merged = base | entry | {"id": card_id}
    if isinstance(entry.get("tflops"), dict):
        merged["tflops"] = base.get("tflops", {}) | entry["tflops"]
    try:
        card = msgspec.convert(merged, Card, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InputError(f"{where} ({card_id}) cannot be used: {error}", _EXAMPLE) from error
    parse_memory(card.memory, f"the memory of {where}")
    if card.gpu_share and not card.unified:
        raise InputError(f"{where} ({card_id}) has a `gpu_share` of no unified memory", 'add "unified": true')
    return card
