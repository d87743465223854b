"""Counts model FLOPs as torch's counter does: matrix products only, attention in full, nothing recomputed."""

from collections import Counter

from shardwise.cost.profile import base_pass, profile_of
from shardwise.spec.shape import Shape
from shardwise.spec.stack import LayerFacts
from shardwise.spec.workload import Workload


def flops_per_token(shape: Shape, workload: Workload) -> int:
    """Count the model FLOPs of one token, with the backward pass in training.

    In generation, the token is the one decoded halfway through the answer, since the cost grows with the KV cache.
    """
    config = base_pass(shape, workload, "gpu", 1, workload.seq)
    config = config._replace(
        attention="eager", layers=LayerFacts(), quantization=None, training=workload.task == "train"
    )
    if workload.facts.layers.own_experts:
        config = config._replace(quirks=config.quirks.replace(dense_experts=False))
    if workload.task == "generate":
        config = config._replace(cached=True, tokens=1, past=workload.seq + workload.new_tokens // 2 - 1)
    profile = profile_of(shape, config)
    segments = Counter((profile.embedding, *profile.blocks, profile.head))
    total = sum(
        count * kernel.flops
        for segment, count in segments.items()
        for kernel in (*segment.forward_kernels, *segment.backward_kernels)
    )
    return round(total / config.tokens)
