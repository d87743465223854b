"""Describes the mixers whose state has a fixed size for each sequence, however long it grows."""

from shardwise.spec.shape import Linear, Mixer


class Recurrent(Mixer, frozen=True, kw_only=True):
    """A recurrent mixer runs a short causal convolution over its projected input, and then a scan."""

    projections: tuple[Linear, ...]
    output: Linear
    heads: int  # each has a state of `head_dim` × `state_dim`
    head_dim: int
    state_dim: int
    groups: int  # of heads, which share the vectors that write and read their states
    conv_kernel: int
    conv_bias: bool = False

    def linears(self) -> tuple[Linear, ...]:
        return (*self.projections, self.output)

    @property
    def width(self) -> int:
        return self.heads * self.head_dim

    @property
    def conv_channels(self) -> int:
        return self.width + 2 * self.groups * self.state_dim

    @property
    def conv_parameters(self) -> int:
        return self.conv_channels * (self.conv_kernel + self.conv_bias)


class GatedDeltaNet(Recurrent, frozen=True, kw_only=True):
    """This is gated linear attention under the delta rule. Its heads are value heads, and its groups key heads.

    Its projections are two packed ones, or four: to queries, keys and values, to the output gate, to the write
    strength and to the decay.
    """

    @property
    def vector_parameters(self) -> int:
        return self.conv_parameters + 2 * self.heads + self.head_dim  # a decay and a time-step bias, and a head norm

    def tp_sizes(self) -> tuple[tuple[str, int], ...]:
        return ("linear-attention value heads", self.heads), ("linear-attention key heads", self.groups)


class Mamba2(Recurrent, frozen=True, kw_only=True):
    """This is Mamba 2's state-space layer, which scans in chunks."""

    chunk: int

    @property
    def vector_parameters(self) -> int:
        return self.conv_parameters + 3 * self.heads + self.width  # a decay, a time-step bias and a skip, and a norm

    def tp_sizes(self) -> tuple[tuple[str, int], ...]:
        return ("Mamba heads", self.heads), ("Mamba groups", self.groups)


class Mamba(Recurrent, frozen=True, kw_only=True):
    """This is the first Mamba's selective scan, in which each channel is a head, with a decay for each state element.

    Its projections are the one in, one to the time step's bottleneck and the state's vectors, and one to the time step.
    """

    @property
    def conv_channels(self) -> int:
        return self.width

    @property
    def vector_parameters(self) -> int:
        return self.conv_parameters + self.width * (self.state_dim + 1)

    def tp_sizes(self) -> tuple[tuple[str, int], ...]:
        return (("Mamba channels", self.width),)
