"""Reserves the RAM that a generating process holds beside its tensors.

On a small budget that is more than the usual reserve.
"""

from pathlib import Path

from shardwise.spec.hardware import Cluster
from shardwise.spec.model import Model
from shardwise.spec.units import MiB

# Measured on x86 Linux with torch 2.13: kernels' code as it is first run, thread stacks, and the model's own objects.
PROCESS_BYTES = 32 * MiB
# A BPE tokenizer's tables, for each entry of its vocabulary.
TOKENIZER_BYTES_PER_ENTRY = 640
# A toy model is lighter than the process around it. No budget near its size can hold, and refusing one helps nobody.
TOY_PARAMETERS = 30_000_000
TOY_WIDTH = 256  # tells the same of a model whose parameters are not counted yet


def with_host_reserve(cluster: Cluster, model: Model) -> Cluster:
    """Return `cluster`, with a reserve in its RAM that covers at least the process and its tokenizer."""
    if model.shape and model.shape.parameters < TOY_PARAMETERS:
        return cluster
    vocab = model.shape.vocab if model.shape else model.config.get("vocab_size")
    width = model.config.get("hidden_size") or model.config.get("d_model")
    if not isinstance(vocab, int) or (not model.shape and isinstance(width, int) and width < TOY_WIDTH):
        return cluster
    least = PROCESS_BYTES
    if _may_have_tokenizer(model):
        least += TOKENIZER_BYTES_PER_ENTRY * vocab
    return cluster.with_devices(lambda ram: ram.replace(reserve_bytes=max(ram.reserve_bytes, least)), "cpu")


def _may_have_tokenizer(model: Model) -> bool:
    folder = Path(model.location or "")
    return not model.location or not folder.is_dir() or any(folder.glob("*token*")) or any(folder.glob("adapter_*"))
