"""Holds the table of mixers, which says how each kind is replayed and what state it keeps between tokens."""

from collections.abc import Callable
from typing import Any, NamedTuple

from shardwise.cost.replay.autograd.tape import Tensor
from shardwise.cost.replay.config import PassConfig, Replay
from shardwise.cost.replay.layers.attention import attention, kv_cache_bytes
from shardwise.cost.replay.layers.delta_net import delta_net
from shardwise.cost.replay.layers.mamba import mamba
from shardwise.cost.replay.layers.mamba2 import mamba2
from shardwise.cost.replay.layers.positions import Positions
from shardwise.cost.replay.layers.recurrent import state_bytes
from shardwise.spec.recurrent import GatedDeltaNet, Mamba, Mamba2
from shardwise.spec.shape import Attention, Mixer, NoMixer


class MixerCost(NamedTuple):
    """These two functions are all that the cost model knows of a kind of mixer."""

    # Replays it. Returns its output, and any attention weights that the family's code hands back.
    forward: Callable[[Replay, Tensor, Any, Positions], tuple[Tensor, Tensor | None]]
    # Returns the bytes that one sequence keeps on one rank, once it has so many positions.
    state_bytes: Callable[[Any, PassConfig, int], int]


MIXERS: dict[type[Mixer], MixerCost] = {
    Attention: MixerCost(attention, kv_cache_bytes),
    GatedDeltaNet: MixerCost(delta_net, state_bytes),
    Mamba2: MixerCost(mamba2, state_bytes),
    Mamba: MixerCost(mamba, state_bytes),
    NoMixer: MixerCost(lambda run, x, *_: (x, None), lambda *_: 0),
}
