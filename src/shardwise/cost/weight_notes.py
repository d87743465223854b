"""Says how quantized weights are held, where that is not how they are stored, and what would change it."""

from collections.abc import Iterator

from shardwise.cost.held_weights import HeldWeights, held_weights
from shardwise.spec.architecture import Target
from shardwise.spec.notes import Note, assumption, warning
from shardwise.spec.quantization import Quantization
from shardwise.spec.shape import Shape
from shardwise.spec.units import format_bytes
from shardwise.spec.workload import Workload

_COVERED = {"linears": "the blocks' linear layers", "experts": "the experts", "both": "the blocks' matrices"}


def weight_notes(shape: Shape, workload: Workload, target: Target) -> Iterator[Note]:
    held, stored = held_weights(shape, workload, target), shape.quantization
    if stored and held.obstacle:
        yield _not_as_stored(stored, held, workload)
    elif held.packed:
        yield _coverage(shape, held.packed)
    if stored and workload.quantize:
        text = f"The model is quantized already, so --quantize {workload.quantize} changes nothing"
        yield assumption("quantized-already", text)
    is_lean = workload.quantize and workload.facts.layers.lean_backward
    if held.packed and workload.task == "train" and workload.upcast == "always" and not is_lean:
        yield assumption("k-bit-training", "What is not quantized is prepared as peft does for k-bit training")


def _coverage(shape: Shape, packed: Quantization) -> Note:
    rest = "; fused experts are not quantized" if shape.has_experts and packed.covers == "linears" else ""
    return assumption("quantized", f"{packed.method} covers {_COVERED[packed.covers]}, not the embedding or head{rest}")


def _not_as_stored(stored: Quantization, held: HeldWeights, workload: Workload) -> Note:
    method, training = stored.method, workload.task == "train"
    if held.obstacle == "full-training":
        return assumption("unpacked", f"Its {method} weights cannot be trained, so they count as unpacked")
    if held.obstacle == "asked":
        return assumption("unpacked", f"Its config asks for the {method} weights to be unpacked")
    text = f"{why_unpacked(stored, held)}, so they count as unpacked"
    if held.obstacle == "package":
        remedy = "; transformers 5.27 brings that package"
    elif training:
        remedy = "" if held.loads else "; train from its 16-bit weights"
    else:
        remedy = ", which vLLM can serve: see --task serve"
    text += f". As stored the model takes {format_bytes(stored.checkpoint_bytes)}{remedy}"
    return warning("unpacked" if held.loads else "cannot-load", text)


def why_unpacked(stored: Quantization, held: HeldWeights) -> str:
    method, known = stored.method, held.format
    if known is None:
        return f"transformers cannot load {method} weights that {stored.loader} wrote"
    least = f"compute capability {(known.least_capability or 0) / 10}"
    return {
        "experts": f"transformers {'unpacks' if held.loads else 'cannot load'} experts that are stored as {method}",
        "card": f"transformers runs {method} weights only on GPUs from {least}",
        "always": f"transformers unpacks {method} weights on the first forward pass",
        "no-gradients": f"transformers cannot train on {method} weights",
        "package": f"transformers runs {method} weights only with the `{known.lacks}` package",
    }[str(held.obstacle)]
