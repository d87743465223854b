"""Holds the one table of optimizers, which the cost model, the engine, the validity check and the exports all read.

Its figures are counted from the operations of `torch.optim`.
"""

from typing import Literal, NamedTuple

from shardwise.spec.hardware import DeviceKind
from shardwise.spec.workload import Optimizer, OptimizerImpl


class OptimizerFacts(NamedTuple):
    """These facts describe one optimizer. A pass reads or writes one tensor of a parameter's size."""

    class_name: str
    states: int  # tensors of a parameter's size that it keeps
    foreach_copies: int  # temporary copies of all parameters at once
    loop_copies: int  # temporary copies of one parameter, beside one that lingers from the parameter before
    passes: int  # without a fused kernel
    operations: int  # without a fused kernel
    fused_passes: int = 0
    fused_on: tuple[DeviceKind, ...] = ()
    tuning: tuple[str, ...] = ()  # the fields of `Tuning` that it takes, beside the rate and the weight decay
    momentum: float | None = None
    state_form: Literal["full", "factored", "8-bit"] = "full"
    package: str | None = None  # where torch does not have it
    trainer_name: str | None = None  # the `optim` of transformers' Trainer

    @property
    def elementwise(self) -> bool:
        """Say whether it treats each element alone, and so can work on any shard of a parameter."""
        return self.state_form == "full"


_ANYWHERE: tuple[DeviceKind, ...] = ("cpu", "gpu")
_ADAM = OptimizerFacts(
    "Adam",
    states=2,
    foreach_copies=1,
    loop_copies=2,
    passes=18,
    operations=7,
    fused_passes=7,
    fused_on=_ANYWHERE,
    tuning=("betas", "eps"),
)
_SGD = OptimizerFacts(
    "SGD", states=0, foreach_copies=0, loop_copies=0, passes=3, operations=1, fused_passes=3, fused_on=_ANYWHERE
)

OPTIMIZERS: dict[Optimizer, OptimizerFacts] = {
    "adamw": _ADAM._replace(class_name="AdamW", passes=20, operations=8, trainer_name="adamw_torch"),
    "adam": _ADAM,
    "sgd": _SGD._replace(trainer_name="sgd"),
    "sgd-momentum": _SGD._replace(states=1, passes=8, operations=3, fused_passes=5, momentum=0.9),
    "rmsprop": OptimizerFacts(
        "RMSprop",
        states=1,
        foreach_copies=1,
        loop_copies=1,
        passes=13,
        operations=5,
        tuning=("eps",),
        trainer_name="rmsprop",
    ),
    "adagrad": OptimizerFacts(
        "Adagrad",
        states=1,
        foreach_copies=2,
        loop_copies=1,
        passes=11,
        operations=4,
        fused_passes=5,
        fused_on=("cpu",),
        trainer_name="adagrad",
    ),
    "adafactor": OptimizerFacts(
        "Adafactor",
        states=0,
        foreach_copies=1,
        loop_copies=1,
        passes=16,
        operations=14,
        state_form="factored",
        trainer_name="adafactor",
    ),
    "adamw-8bit": _ADAM._replace(
        class_name="AdamW8bit",
        states=0,
        foreach_copies=0,
        loop_copies=0,
        passes=4,
        operations=1,
        fused_passes=4,
        state_form="8-bit",
        package="bitsandbytes",
        trainer_name="adamw_bnb_8bit",
    ),
}


def implementation(optimizer: Optimizer, asked: OptimizerImpl, kind: DeviceKind) -> OptimizerImpl:
    """Return the implementation that was asked for, or `foreach` where torch has no fused kernel."""
    return "foreach" if asked == "fused" and kind not in OPTIMIZERS[optimizer].fused_on else asked
