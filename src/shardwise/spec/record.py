"""The base of every record."""

from importlib import import_module
from typing import Any, Self

import msgspec


class Record(msgspec.Struct, frozen=True, kw_only=True):
    """Immutable, compared by value, and convertible to JSON. Subclasses repeat `frozen` and `kw_only`."""

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed."""
        return type(self)(**{**msgspec.structs.asdict(self), **changes})

    def to_dict(self) -> dict[str, Any]:
        """The record as plain dicts, lists and numbers: what `--json` prints."""
        plain: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(self))
        return plain

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        """A notebook shows a result as the terminal does. Looked up late, since views are built on records."""
        views = import_module("shardwise.report.terminal")
        if not views.has_view(self):
            return {}
        return {"text/plain": views.plain_text(self), "text/html": views.notebook_html(self)}
