"""Gives a figure of an inference server its range and its causes."""

from collections.abc import Mapping

from shardwise.spec.prediction import Speed


def speed_with_range(value: float, causes: Mapping[str, float], spread: float) -> Speed:
    """Make a speed whose range is a factor of `spread` either way. `causes` are in seconds."""
    total = sum(causes.values())
    shares = {cause: causes[cause] / total for cause in sorted(causes, key=lambda cause: -causes[cause])}
    return Speed(value=value, low=value / spread, high=value * spread, causes=shares)
