"""Switches on the expandable segments of CUDA's caching allocator, which keep a run's memory from fragmenting.

The setting goes to the allocator itself. In the environment it would reach the caller's child processes, and be too
late once torch has read it.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from shardwise.hardware.reserve import can_expand_segments, configured_allocator
from shardwise.launcher.torch_private import allocator_settings, set_allocator_settings

_ON, _OFF = "expandable_segments:True", "expandable_segments:False"
_given: list[str] = []  # the settings that this module has given, the latest last


def expand_segments() -> bool:
    """Have new segments expand, unless the user configured the allocator or the platform lacks them.

    Returns whether this call switched them on.
    """
    import torch

    ours = _given[-1] if _given else ""
    is_configured = configured_allocator() is not None or allocator_settings() not in ("", ours)
    if ours == _ON or is_configured or torch.version.hip or not can_expand_segments():
        return False
    _give(_ON)
    return True


@contextmanager
def expanding_segments() -> Iterator[None]:
    """Do as `expand_segments` for a run that ends with the block, and then leave the allocator as it was."""
    switched = expand_segments()
    try:
        yield
    finally:
        if switched:
            _give(_OFF)


def _give(settings: str) -> None:
    set_allocator_settings(settings)
    _given[:] = [settings]
