"""Holds the training step's settings and constants, which the engine runs by and the cost model predicts from."""

import math
from typing import get_args

from shardwise.spec.errors import InputError, shown, unknown
from shardwise.spec.hardware import DeviceKind
from shardwise.spec.layout import Schedule
from shardwise.spec.record import Record
from shardwise.spec.shape import Block, Mlp
from shardwise.spec.workload import Optimizer, Precision

# Positions whose logits the chunked loss holds at once. Each chunk reads the whole head and updates its whole
# gradient, so a chunk must be long enough for the arithmetic to outweigh that traffic.
LOSS_CHUNK_ROWS: dict[DeviceKind, int] = {"cpu": 256, "gpu": 1024}

# The most positions that a tile of an MLP has. Each tile reads, and under QLoRA unpacks, the whole of its matrices.
MLP_TILE_ROWS: dict[DeviceKind, int] = {"cpu": 512, "gpu": 4096}

# Under fp16-true the optimizer works in fp32 on this many elements at a time: 64 MiB of temporaries with Adam.
WIDE_SLICE_ELEMENTS = 2**22

# Dynamic loss scaling, with the defaults of torch.amp.GradScaler.
INITIAL_LOSS_SCALE = 65536.0
LOSS_SCALE_GROWTH_STEPS = 2000
MIN_LOSS_SCALE = 1.0  # as in Megatron-LM: gradients that are not finite unscaled did not overflow by scaling


def mlp_tiles(rows: int, kind: DeviceKind) -> int:
    return -(-rows // MLP_TILE_ROWS[kind])


def can_tile(block: Block) -> bool:
    """Say whether a block ends with a dense, gated MLP. Anything saved after it would make its tiles run thrice."""
    ends_with_mlp = block.wiring == "pre" and not (block.residual_dropout or block.per_layer or block.other_parameters)
    return ends_with_mlp and isinstance(block.mlp, Mlp) and block.mlp.gated


class Tuning(Record, frozen=True, kw_only=True):
    """A tuning holds the hyperparameters, which steer learning without changing the plan."""

    lr: float = 1e-5
    weight_decay: float = 0.0  # on matrices; norms and biases are spared
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    clip: float | None = 1.0  # the largest global gradient norm; 0 or None for no clipping
    loss_scale: float = INITIAL_LOSS_SCALE  # where fp16 starts
    seed: int = 0  # of fresh weights and of dropout
    compile: bool = False

    def __post_init__(self) -> None:
        amounts = {"lr": self.lr, "weight_decay": self.weight_decay, "eps": self.eps, "clip": self.clip or 0}
        for name, value in amounts.items():
            if not _within(value, 0, math.inf):
                raise InputError(f"{name} must be a number that is not negative, not {shown(value)}")
        if len(self.betas) != 2 or not all(_within(beta, 0, 1) for beta in self.betas):
            raise InputError(f"betas must be two numbers from 0 to below 1, not {shown(self.betas)}")
        if not _within(self.loss_scale, 0, math.inf) or not self.loss_scale:
            raise InputError(f"loss_scale must be a positive number, not {shown(self.loss_scale)}")


class Pipelining(Record, frozen=True, kw_only=True):
    """These options say how an `nn.Sequential` is pipelined."""

    balance: tuple[int, ...] | None = None  # layers in each stage; by default, parameters are shared out evenly
    micro_batches: int | None = None  # by default one for each stage
    schedule: Schedule = "1f1b"
    precision: Precision = "fp32"
    optimizer: Optimizer = "adamw"
    loss_in_last: bool = False  # call `loss(last_layer, its_input, targets)`, so that the two can be fused

    def __post_init__(self) -> None:
        for name, kind in (("schedule", Schedule), ("precision", Precision), ("optimizer", Optimizer)):
            if getattr(self, name) not in get_args(kind):
                raise unknown(name, getattr(self, name), get_args(kind))
        for count in (*(self.balance or ()), 1 if self.micro_batches is None else self.micro_batches):
            if not isinstance(count, int) or count < 1:
                raise InputError(f"balance and micro_batches take whole numbers of at least 1, not {shown(count)}")


def _within(value: object, least: float, limit: float) -> bool:
    return isinstance(value, int | float) and least <= value < limit
