"""Finds how much room an answer leaves: the largest batch and the longest sequence that fit safely."""

from shardwise.cost.memory.offload import offloads
from shardwise.search.advice.changes import PREFILL_CHUNK
from shardwise.search.advice.largest import largest
from shardwise.search.defaults import length_limit
from shardwise.search.estimator import Estimator
from shardwise.search.request import Request
from shardwise.spec.layout import Layout
from shardwise.spec.limits import MAX_DIMENSION
from shardwise.spec.prediction import Prediction

MOST_PLACED_FOR_LIMITS = 16  # each try places the whole model anew, which takes long on more devices
CHUNKS_WORTH_SAYING = 1.25  # times the longest prompt that is taken whole


def with_limits(request: Request, prediction: Prediction) -> Prediction:
    """Add the largest batch and the longest sequence that fit safely, each with all else as it is."""
    split = prediction.layout or prediction.placement
    assert split
    if isinstance(split, Layout):
        request = request.changed(batch=split.batch, grad_accum=split.grad_accum, global_batch=None)
    elif split.tp == 1 and request.devices > MOST_PLACED_FOR_LIMITS:
        return prediction
    else:  # what stays on the devices should stay there
        resident = prediction.fits and not offloads(split.device_map, request.cluster)
        request = request.changed(prefill_chunk=split.prefill_chunk).replace(offload=request.offload and not resident)
    spare, limit, seq = Estimator().spare_bytes, length_limit(request.model), prediction.workload.seq
    most = limit if limit and request.shape.hard_limit else max(limit or MAX_DIMENSION, seq)

    def longest(request: Request, start: int) -> int:
        least = split.cp if isinstance(split, Layout) else 1  # each context-parallel rank needs a position
        return largest(lambda seq: spare(request.changed(seq=max(seq, least))), start, most)

    max_seq, chunked = longest(request, seq), 0
    is_whole = request.task == "generate" and not request.settings.prefill_chunk
    if is_whole and PREFILL_CHUNK < max_seq <= most / CHUNKS_WORTH_SAYING:
        chunked = longest(request.changed(prefill_chunk=PREFILL_CHUNK), max_seq)
    return prediction.replace(
        max_batch=largest(lambda batch: spare(request.changed(batch=batch)), split.batch, MAX_DIMENSION),
        max_seq=max_seq,
        max_seq_chunked=chunked if chunked and chunked >= CHUNKS_WORTH_SAYING * max_seq else None,
        model_max_seq=limit,
    )
