"""Defines the pass that a replay runs, and the replay that records the weights that it meets."""

from typing import NamedTuple

from shardwise.cost.replay.autograd.ops import Ops
from shardwise.cost.replay.autograd.tape import FP32, Node, Tensor
from shardwise.cost.segments import Weight
from shardwise.spec.kernel_choice import ExpertKernels, SdpaKernel
from shardwise.spec.lora_targets import matches
from shardwise.spec.quantization import Quantization
from shardwise.spec.quirks import Quirks
from shardwise.spec.shape import Linear
from shardwise.spec.stack import LayerFacts
from shardwise.spec.workload import AttentionImpl, Lora


class PassConfig(NamedTuple):
    """A pass config describes one pass of one micro-batch through one tensor-parallel rank."""

    batch: int
    tokens: int
    cuda: bool
    itemsize: int  # bytes an element, of the weights as the layers see them
    autocast: bool = False
    training: bool = False
    attention: AttentionImpl = "sdpa"
    sdpa_kernel: SdpaKernel = "flash"  # the best that the GPU has in this dtype
    expert_kernels: ExpertKernels = ExpertKernels()
    layers: LayerFacts = LayerFacts()
    quirks: Quirks = Quirks()
    lora: Lora | None = None
    adapter_itemsize: int = FP32
    quantization: Quantization | None = None
    scale_group: int = 0  # unpacked linear layers keep a scale for so many weights
    tp: int = 1
    sequence_parallel: bool = False
    # Training
    cp: int = 1  # `tokens` is then this rank's part of a sequence
    ep: int = 1
    fp8: bool = False
    compiled: bool = False
    selective: bool = False  # checkpoints keep what is dear to make again
    recompute_attention: bool = False
    chunked_loss: bool = False
    tiled_loss: bool = False  # the chunked loss is TRL's
    deferred_loss: bool = False  # the chunked loss makes its gradients in backward
    pipelined: bool = False
    fp32_gradients: bool = False
    offloads_inputs: bool = False  # those of checkpointed blocks
    # Generation
    cached: bool = False
    padded: bool = False  # each sequence has a mask of its own
    past: int = 0  # positions in the cache
    previous_tokens: int = 0  # how many of them the pass before this one added

    @property
    def rows(self) -> int:
        return self.batch * self.tokens

    @property
    def residual_rows(self) -> int:
        return self.batch * share(self.tokens, self.tp) if self.sequence_parallel else self.rows

    @property
    def is_lean(self) -> bool:
        return self.training and self.layers.lean_backward

    @property
    def compute_itemsize(self) -> int:
        return 2 if self.autocast else self.itemsize

    def visible(self, window: int | None) -> int:
        """Count the keys that this pass attends to, which is also how many the KV cache holds after it."""
        return self.tokens + (min(self.past, window - 1) if window else self.past)

    def held(self, window: int | None) -> int:
        """Count the positions that the KV cache holds before this pass.

        A sliding-window cache is a view that keeps its whole storage.
        """
        older = self.past - self.previous_tokens
        return self.previous_tokens + (min(older, window - 1) if window else older)


def share(size: int, ranks: int) -> int:
    """Return the size of the largest shard, when `size` is divided among `ranks`."""
    return -(-size // ranks)


def is_quantized(linear: Linear, quantization: Quantization | None) -> bool:
    if quantization is None:
        return False
    return linear.packed and quantization.reaches(stacked=linear.copies > 1, module=linear.module)


class Replay(Ops):
    def __init__(self, config: PassConfig) -> None:
        super().__init__(cuda=config.cuda, recording=config.training, autocast=config.autocast)
        self.config, self.quirks = config, config.quirks
        self.fp32_gradients = config.fp32_gradients
        self.stops_early = not config.layers.recomputes_to_the_end
        self.weights: list[Weight] = []

    def targets(self, module: str | None) -> bool:
        """Say whether a LoRA target names this embedding or head."""
        return bool(module and self.config.lora and matches(module, self.config.lora.targets))

    def rate(self, dropout: float) -> float:
        return dropout if self.config.training else 0.0

    def parameter(self, rows: int, columns: int = 1, *, itemsize: int = 0, adapter: bool = False) -> Tensor:
        itemsize, trainable = itemsize or self.config.itemsize, adapter or self.config.lora is None
        made = Tensor(None, rows * columns, itemsize)
        if trainable:
            made.node = Node(made.count, itemsize, None, ())
        self.weights.append(Weight(made.count, rows, made.size_bytes, trainable, itemsize))
        return made

    def packed(self, copies: int, outputs: int, inputs: int, quantization: Quantization) -> None:
        """Record the weight of a quantized matrix, which is never trained."""
        count = copies * outputs * inputs
        size_bytes = quantization.matrix_bytes(outputs, inputs, copies)
        scales = size_bytes - count * quantization.bits // 8 if quantization.loader == "bitsandbytes" else 0
        self.weights.append(Weight(count, count, size_bytes, False, self.config.itemsize, unsharded_bytes=scales))

    def sides(self, linear: Linear) -> tuple[int, int]:
        """Return the input and output features of this rank's shard of a linear layer."""
        tp = self.config.tp
        return (
            share(linear.inputs, tp) if linear.split == "rows" else linear.inputs,
            share(linear.outputs, tp) if linear.split == "columns" else linear.outputs,
        )
