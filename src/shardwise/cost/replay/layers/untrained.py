"""Records the weights that text never reaches. They get no gradient and no optimizer state."""

from collections.abc import Sequence

from shardwise.cost.replay.config import Replay, is_quantized
from shardwise.cost.segments import Weight
from shardwise.spec.shape import Linear


def hold(run: Replay, count: int, linears: Sequence[Linear]) -> None:
    """Record `count` parameters, among them those of `linears`, on which peft puts adapters all the same."""
    config = run.config
    for linear in linears:
        if config.quantization and is_quantized(linear, config.quantization):
            run.packed(1, linear.outputs, linear.inputs, linear.scheme or config.quantization)
            count -= linear.outputs * linear.inputs
    adapters = config.lora.rank * sum(m.inputs + m.outputs for m in linears if m.adaptable) if config.lora else 0
    for size, itemsize in ((count, config.itemsize), (adapters, config.adapter_itemsize)):
        if size:
            run.weights.append(Weight(size, size, size * itemsize, False, itemsize))
