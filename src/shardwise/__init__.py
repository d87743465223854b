"""Will this transformer fit, how should it be split, and how fast will it run? Then run it.

The names in `__all__` are the public API. Everything else may change between releases.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# Names load on first use, so that the command starts fast and a plain install never touches torch.
_HOMES = {
    "GateResult": "spec.gate",
    "GateRules": "spec.gate",
    "Hardware": "spec.settings",
    "InputError": "spec.errors",
    "Linear2D": "api.layers",
    "Linear2p5D": "api.layers",
    "Linear3D": "api.layers",
    "ModelRef": "spec.settings",
    "Settings": "spec.settings",
    "ShardwiseError": "spec.errors",
    "assert_no_regression": "api.gating",
    "gate": "api.gating",
}

__all__ = [
    "GateResult",
    "GateRules",
    "Hardware",
    "InputError",
    "Linear2D",
    "Linear2p5D",
    "Linear3D",
    "ModelRef",
    "Settings",
    "ShardwiseError",
    "assert_no_regression",
    "gate",
]

if TYPE_CHECKING:
    from shardwise.api.gating import assert_no_regression, gate
    from shardwise.api.layers import Linear2D, Linear2p5D, Linear3D
    from shardwise.spec.errors import InputError, ShardwiseError
    from shardwise.spec.gate import GateResult, GateRules
    from shardwise.spec.settings import Hardware, ModelRef, Settings
else:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'shardwise' has no attribute {name!r}")
        return getattr(import_module(f"shardwise.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
