"""Gives typed access to one mapping of a job file, with errors that name the file and the key."""

from difflib import get_close_matches
from typing import Any

from shardwise.spec import parsers
from shardwise.spec.errors import InputError, shown
from shardwise.spec.units import parse_count
from shardwise.spec.zero import AUTO

_ALIKE = 0.88  # above the likeness of the batch sizes for training and evaluation
_SWITCHES = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)


class JobKeys:
    """These are the keys of a file, or of a section of it. A key that is empty or null counts as absent."""

    def __init__(self, values: dict[str, Any], file: str, prefix: str = "") -> None:
        self.values = values
        self.file = file
        self.prefix = prefix

    def __contains__(self, key: str) -> bool:
        return self.get(key) is not None

    def get(self, key: str) -> Any:
        value = self.values.get(key)
        return (value.strip() or None) if isinstance(value, str) else value

    def spelling(self, *keys: str) -> str:
        """Return whichever of a key's spellings the file has, or else the first."""
        return next((key for key in keys if key in self), keys[0])

    def misspelling(self, key: str) -> str | None:
        """Return a key of the file that is nearly this one."""
        others = [str(other) for other in self.values if other != key]
        return next(iter(get_close_matches(key, others, n=1, cutoff=_ALIKE)), None)

    def label(self, key: str) -> str:
        return f"`{self.prefix}{key}` in {self.file}"

    def states(self, key: str) -> bool:
        """Say whether the key has a value of its own, and does not leave it to another file."""
        return key in self and self.word(key) != AUTO

    def is_on(self, key: str) -> bool:
        """Say whether a key of any type asks for something."""
        return bool(self.get(key)) and self.word(key) != "none" and _SWITCHES.get(self.word(key), True)

    def word(self, key: str, default: str = "") -> str:
        value = self.get(key)
        value = int(value) if isinstance(value, float) and value.is_integer() else value
        return default if value is None else str(value).lower()

    def choice(self, key: str, choices: dict[str, Any], default: str) -> Any:
        if (word := self.word(key, default)) not in choices:
            raise InputError(f"{self.label(key)} is {shown(self.get(key))}", f"write one of: {', '.join(choices)}")
        return choices[word]

    def switch(self, key: str, default: bool = False) -> bool:
        if key not in self:
            return default
        if self.word(key) not in _SWITCHES:
            raise InputError(f"{self.label(key)} is {shown(self.get(key))}", "write true or false")
        return _SWITCHES[self.word(key)]

    def count(self, key: str, default: int = 1, *, least: int = 1) -> int:
        return parse_count(self.get(key), self.label(key), least=least) if key in self else default

    def number(self, key: str, default: float = 0) -> float:
        return parsers.number("0.5")(self.get(key), self.label(key)) if key in self else default

    def names(self, key: str) -> list[str]:
        """Return a list, which may also be written with commas or spaces."""
        value = self.get(key) or []
        return [str(item) for item in value] if isinstance(value, list) else str(value).replace(",", " ").split()

    def section(self, key: str) -> "JobKeys":
        if not isinstance(values := self.get(key) or {}, dict):
            raise InputError(f"{self.label(key)} is {shown(values)}", "it must hold keys of its own")
        return JobKeys(values, self.file, f"{self.prefix}{key}.")

    def opened(self, key: str) -> "JobKeys":
        """Return a section to write in, which is added if the file has none."""
        section = self.section(key)
        self.values[key] = section.values
        return section

    def set(self, key: str, value: Any) -> None:
        self.values[key] = value

    def replace(self, key: str, value: Any) -> None:
        """Set a key only if the file states it."""
        if self.states(key):
            self.values[key] = value
