"""Will this transformer fit, how should it be split, and how fast will it run? Then run it.

The names in `__all__` are the public API. Everything else may change between releases.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# Names load on first use, so that the command starts fast and a plain install never touches torch.
_HOMES = {
    "Hardware": "spec.settings",
    "InputError": "spec.errors",
    "ModelRef": "spec.settings",
    "Settings": "spec.settings",
    "ShardwiseError": "spec.errors",
}

__all__ = [
    "Hardware",
    "InputError",
    "ModelRef",
    "Settings",
    "ShardwiseError",
]

if TYPE_CHECKING:
    from shardwise.spec.errors import InputError, ShardwiseError
    from shardwise.spec.settings import Hardware, ModelRef, Settings
else:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'shardwise' has no attribute {name!r}")
        return getattr(import_module(f"shardwise.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
