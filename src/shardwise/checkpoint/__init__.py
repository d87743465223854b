"""Save, load, inspect, verify and convert checkpoints. Needs the `run` extra.

The names in `__all__` are public. The modules of this package are not.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

# Names load on first use, so that importing this package takes no torch.
_HOMES = {
    "Conversion": "spec.checkpoint",
    "ConvertOptions": "spec.checkpoint",
    "Inspection": "spec.checkpoint",
    "Loaded": "spec.checkpoint",
    "Verification": "spec.checkpoint",
    "Writer": "checkpoint.loops",
    "convert": "checkpoint.conversion",
    "inspect": "checkpoint.inspection",
    "load": "checkpoint.loops",
    "save": "checkpoint.loops",
    "verify": "checkpoint.inspection",
}

__all__ = [
    "Conversion",
    "ConvertOptions",
    "Inspection",
    "Loaded",
    "Verification",
    "Writer",
    "convert",
    "inspect",
    "load",
    "save",
    "verify",
]

if TYPE_CHECKING:
    from shardwise.checkpoint.conversion import convert
    from shardwise.checkpoint.inspection import inspect, verify
    from shardwise.checkpoint.loops import Writer, load, save
    from shardwise.spec.checkpoint import Conversion, ConvertOptions, Inspection, Loaded, Verification
else:

    def __getattr__(name: str) -> Any:
        from shardwise.spec.errors import require_extra

        if name not in _HOMES:
            raise AttributeError(f"module 'shardwise.checkpoint' has no attribute {name!r}")
        if _HOMES[name].startswith("checkpoint."):
            require_extra("run", f"`checkpoint {name}`")
        return getattr(import_module(f"shardwise.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return list(__all__)
