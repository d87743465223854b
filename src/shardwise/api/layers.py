"""Exports the 2D, 2.5D and 3D linear layers. Without torch they still import, and using one says what to install."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

from shardwise.spec.errors import require_extra

__all__ = ["Linear2D", "Linear2p5D", "Linear3D"]

if TYPE_CHECKING or find_spec("torch"):
    from shardwise.parallel.multidim.layers import Linear2D, Linear2p5D, Linear3D
else:

    class _NeedsTorch:
        def __init__(self, *args, **kwargs):
            require_extra("run", "A grid layer")

    Linear2D = Linear2p5D = Linear3D = _NeedsTorch
