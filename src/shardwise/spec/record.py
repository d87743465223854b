"""Defines the base class of every record."""

from typing import Any, Self

import msgspec

from shardwise.spec import notebook


class Record(msgspec.Struct, frozen=True, kw_only=True):
    """A record is immutable, compared by value, and convertible to JSON. Subclasses repeat `frozen` and `kw_only`."""

    def replace(self, **changes: Any) -> Self:
        """Return a copy with some fields changed."""
        return type(self)(**{**msgspec.structs.asdict(self), **changes})

    def to_dict(self) -> dict[str, Any]:
        """Return the record as plain dicts, lists and numbers, which is what `--json` prints."""
        plain: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(self))
        return plain

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        """Show a result in a notebook as the terminal does."""
        return {kind: text for render in notebook.renderers for kind, text in render(self).items()}
