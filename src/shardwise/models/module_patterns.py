"""Matches the names of modules against the lists by which quantizers include and ignore them."""

import re
from collections.abc import Iterable

from shardwise.models.config import Config


class ModulePatterns:
    """Each pattern is `re:` and a regular expression, or else a run of a name's parts in which `*` stands for anything.

    That is wide enough for every quantizer's dialect: full names, prefixes, endings and globs.
    """

    def __init__(self, patterns: Iterable[str] = ()) -> None:
        patterns = list(patterns)
        # Lists may spell out thousands of names, which are looked up and not scanned.
        self._literals = {text.strip(".") for text in patterns if "*" not in text and not text.startswith("re:")}
        self._expressions = [_expression(text) for text in patterns if text.strip(".") not in self._literals]
        self.by_block = any(re.search(r"\d|\\d", text) for text in patterns)  # it may tell equal blocks apart

    @classmethod
    def read(cls, config: Config, *keys: str) -> "ModulePatterns":
        """Read the patterns under all of `keys`."""
        return cls.checked(config, keys[0], [text for key in keys for text in _texts(config, key)])

    @classmethod
    def checked(cls, config: Config, key: str, patterns: list[str]) -> "ModulePatterns":
        try:
            return cls(patterns)
        except re.error as error:
            raise config.fault(key, error.pattern, f"a regular expression ({error.msg})") from error

    def __bool__(self) -> bool:
        return bool(self._literals or self._expressions)

    def match(self, names: Iterable[str]) -> bool:
        """Say whether any of a module's names is listed."""
        return any(self._has_run(name) or any(each.match(name) for each in self._expressions) for name in names)

    def _has_run(self, name: str) -> bool:
        parts = name.split(".") if self._literals else []
        runs = (".".join(parts[start:end]) for end in range(len(parts), 0, -1) for start in range(end))
        return not self._literals.isdisjoint(runs)


def _expression(pattern: str) -> re.Pattern[str]:
    if pattern.startswith("re:"):
        return re.compile(pattern.removeprefix("re:"))
    return re.compile(r"(.*\.)?" + ".*".join(map(re.escape, re.split(r"\*+", pattern.strip(".")))) + r"(\.|$)")


def _texts(config: Config, key: str) -> list[str]:
    """Return a list of names. GPTQ nests its own one level deeper."""
    value = config.get(key) or []
    if isinstance(value, list):
        flat = [text for item in value for text in (item if isinstance(item, list) else [item])]
        if all(isinstance(text, str) for text in flat):
            return flat
    raise config.fault(key, value, "a list of modules' names")
