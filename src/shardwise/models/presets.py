"""Loads the built-in configs of popular models, so that they need no network and no token."""

import functools
from pathlib import Path
from typing import Any

import msgspec

from shardwise.spec.record import Record


class Preset(Record, frozen=True, kw_only=True):
    hub: tuple[str, ...] = ()  # the Hub ids with this shape; the first is where the preset's weights come from
    config: dict[str, Any]


@functools.cache
def presets() -> dict[str, Preset]:
    """Return the presets by name. The figures are those of each model's published `config.json`."""
    return msgspec.json.decode(Path(__file__).with_name("presets.json").read_bytes(), type=dict[str, Preset])


def find_preset(name: str) -> tuple[Preset, str | None] | None:
    """Find the preset that a name or Hub id stands for, and the Hub id of its weights."""
    wanted = name.lower()
    for key, preset in presets().items():
        if wanted == key:
            return preset, preset.hub[0] if preset.hub else None
        for hub_id in preset.hub:
            if wanted in (hub_id.lower(), hub_id.lower().partition("/")[2]):
                return preset, hub_id
    return None
