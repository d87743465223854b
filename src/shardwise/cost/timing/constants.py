"""Loads the time model's constants. `constants.json` says what each means; `benchmarks/fit_time.py` fits them."""

import functools
from pathlib import Path

import msgspec

FILE = Path(__file__).with_name("constants.json")


class Constants:
    """This table holds the constants by name, where `name.variant` is a special case of `name`.

    It is compared by identity, so that caches can key on it.
    """

    def __init__(self, values: dict[str, float]) -> None:
        self.values = values

    def __getitem__(self, name: str) -> float:
        return self.values[name]

    def of(self, name: str, variant: str, default: float | None = None) -> float:
        """Return the variant's own value if it has one, or else `default`, or else the general value."""
        if (special := self.values.get(f"{name}.{variant}")) is not None:
            return special
        return self.values[name] if default is None else default


@functools.cache
def fitted(file: Path = FILE) -> Constants:
    return Constants({name: float(entry["value"]) for name, entry in msgspec.json.decode(file.read_bytes()).items()})
