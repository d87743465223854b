"""Finds the preset with the shape of a job's model, for when the Hub does not give that model's own config."""

import re

from shardwise.models.presets import presets

# Their 16-bit copies of these families keep the original's name and sizes. Unsloth's Phi models are rebuilt.
_MIRROR = re.compile(r"(?:nousresearch|unsloth)/((?:meta-)?llama-.*|qwen.*|gemma-.*|mistral-.*)")
# Qwen's tunes of one size differ in their weights and their longest context alone.
_QWEN_TUNE = re.compile(
    r"qwen/(qwen[\d.]+)(?:-coder)?(-[\d.]+b(?:-a[\d.]+b)?)(?:-base|-instruct|-(?:instruct|thinking)-2507)?"
)


def twin_preset(hub_id: str) -> str | None:
    """Return the preset's name. A name that says anything more, such as `-bnb-4bit` or `-AWQ`, has none."""
    wanted = hub_id.lower()
    if mirror := _MIRROR.fullmatch(wanted):
        for name, preset in presets().items():
            if mirror[1].removeprefix("meta-") in (_repository(each) for each in preset.hub):
                return name
        wanted = f"qwen/{mirror[1]}"
    tune = _QWEN_TUNE.fullmatch(wanted)
    return name if tune and (name := tune[1] + tune[2]) in presets() else None


def _repository(hub_id: str) -> str:
    return hub_id.lower().partition("/")[2].removeprefix("meta-")
