"""Predicts the memory of a forward pass or a whole generation."""

from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from shardwise.cost.memory.device import highest_phase
from shardwise.cost.profile import base_pass, profile_of
from shardwise.cost.replay.config import PassConfig, is_quantized
from shardwise.cost.replay.layers.mixers import MIXERS
from shardwise.cost.segments import ExpertSizes, Piece, Profile, Segment
from shardwise.cost.spans import INDEX, Bytes, Span, chain, change, named, plus
from shardwise.spec.architecture import Target
from shardwise.spec.hardware import Device
from shardwise.spec.layout import Placement
from shardwise.spec.prediction import DeviceMemory, Moment
from shardwise.spec.shape import Block, Experts, Mixer, Shape
from shardwise.spec.workload import Workload

_CACHE = INDEX["cache"]
_ID_BYTES, _SCORE_BYTES = 8, 4
_ID_COPIES = 3  # `generate` keeps the token ids, a mask and the positions
_SCORE_COPIES = 2  # and the last logits in fp32, before and after its processors
_PROCESSING_COPIES = 4  # alive while two processors run, as for a minimum length or for sampling


class _PassLengths(NamedTuple):
    """These lengths place one pass within a generation, under the names that `PassConfig` gives them."""

    tokens: int
    past: int
    previous_tokens: int


class _CriticalPass(NamedTuple):
    """A critical pass is one of the passes in which the peak can lie."""

    phase: str
    config: PassConfig
    profile: Profile
    beside: Span  # what `generate` holds meanwhile
    after: Span  # and takes, once it has the logits


def _critical_passes(shape: Shape, workload: Workload, target: Target, placement: Placement) -> list[_CriticalPass]:
    seq, batch = workload.seq, placement.batch
    whole = base_pass(shape, workload, target, batch, seq)._replace(tp=placement.tp)
    if workload.task != "generate":
        return [
            _CriticalPass(
                "forward", whole, profile_of(shape, whole), change("activations", batch * seq * _ID_BYTES), Span()
            )
        ]
    chunk = min(placement.prefill_chunk or seq, seq)
    full, rest = divmod(seq, chunk)
    prefill = [_PassLengths(tokens=chunk, past=(full - 1) * chunk, previous_tokens=chunk if full > 1 else 0)]
    if rest:
        prefill.append(_PassLengths(tokens=rest, past=full * chunk, previous_tokens=chunk))
    decode: list[_PassLengths] = []
    if workload.new_tokens > 1:
        decode.append(_PassLengths(tokens=1, past=seq, previous_tokens=rest or chunk))
    if workload.new_tokens > 2:  # the last new token is never fed back
        decode.append(_PassLengths(tokens=1, past=seq + workload.new_tokens - 2, previous_tokens=1))
    scores = batch * shape.vocab * _SCORE_BYTES
    processing = _PROCESSING_COPIES * scores + shape.vocab * (_ID_BYTES + 1)  # with a mask over the token ids
    critical_passes = []
    for phase, passes in (("prefill", prefill), ("decode", decode)):
        for tokens, past, previous in passes:
            config = whole._replace(cached=True, tokens=tokens, past=past, previous_tokens=previous)
            held = _SCORE_COPIES * scores if phase == "decode" else 0
            beside = change("activations", _ID_COPIES * batch * max(seq, past + 1) * _ID_BYTES).then(
                change("logits", held)
            )
            critical_passes.append(
                _CriticalPass(
                    phase, config, profile_of(shape, config), beside, change("logits", processing - held // 2)
                )
            )
    return critical_passes


def _layer_cache(mixer: Mixer, config: PassConfig, positions: int) -> int:
    if not (config.cached and positions):
        return 0
    return config.batch * MIXERS[type(mixer)].state_bytes(mixer, config, positions)


def _mixers(shape: Shape) -> Iterator[tuple[Mixer, int]]:
    return ((block.mixer, count) for block, count in Counter(shape.blocks).items())


def kv_cache_bytes(shape: Shape, workload: Workload, batch: int) -> int:
    """Return the size of the whole model's KV cache, with the prompt and all new tokens in it.

    A sliding-window layer counts at most its window.
    """
    config = base_pass(shape, workload, "gpu", batch, 1)._replace(cached=workload.task == "generate")
    length = workload.seq + workload.new_tokens
    return sum(n * _layer_cache(spec, config, min(length, spec.window or length)) for spec, n in _mixers(shape))


def _weight_bytes(profile: Profile) -> int:
    blocks = sum(segment.weight_bytes * count for segment, count in Counter(profile.blocks).items())
    return profile.embedding.weight_bytes + blocks + profile.head.weight_bytes - _tied_bytes(profile)


def _tied_bytes(profile: Profile) -> int:
    return sum(weight.stored_bytes for weight in profile.head.weights if weight.tied)


def _start(shape: Shape, critical: _CriticalPass) -> Span:
    cache = sum(
        n * _layer_cache(spec, critical.config, critical.config.held(spec.window)) for spec, n in _mixers(shape)
    )
    return change("weights", _weight_bytes(critical.profile) + shape.buffer_bytes).then(
        change("cache", cache), critical.beside
    )


def _spans(critical: _CriticalPass) -> list[tuple[Span, int]]:
    profile = critical.profile
    blocks = [(segment.forward, len(list(run))) for segment, run in groupby(profile.blocks)]
    head = profile.head.forward.then(critical.after)
    return [(profile.embedding.forward, 1), (profile.context.forward, 1), *blocks, (head, 1)]


def resident_memory(shape: Shape, workload: Workload, placement: Placement, device: Device) -> DeviceMemory:
    """Predict the memory of `device` when it holds the whole model, or one tensor-parallel shard of it."""
    peaks: dict[str, Bytes] = {}
    critical_passes = _critical_passes(shape, workload, device.target, placement)
    for critical in critical_passes:
        peak = _start(shape, critical).then(chain(_spans(critical))).peak
        peaks[critical.phase] = max(peak, peaks.get(critical.phase, peak), key=sum)
    state = {"weights": _weight_bytes(critical_passes[0].profile)}
    return highest_phase(device, peaks, state, blocks=len(shape.blocks), ranks=placement.tp)


def resident_timeline(shape: Shape, workload: Workload, placement: Placement, target: Target) -> list[Moment]:
    """Return the memory through the end of prefill and the first and last decoding pass, segment by segment."""
    moments = []
    for critical in _critical_passes(shape, workload, target, placement):
        live = _start(shape, critical).net
        moments.append(Moment(phase=critical.phase, parts=named(live)))
        for span, count in _spans(critical):
            for _ in range(count):
                moments += [Moment(phase=critical.phase, parts=named(plus(live, point))) for point in span]
                live = plus(live, span.net)
    return moments


def shape_pieces(
    shape: Shape, workload: Workload, target: Target, *, batch: int, prefill_chunk: int
) -> tuple[Piece, ...]:
    """Return the pieces that a device map places. Each figure is the maximum over all passes."""
    critical_passes = _critical_passes(
        shape, workload, target, Placement(device_map={}, batch=batch, prefill_chunk=prefill_chunk)
    )
    working = [max(figures) for figures in zip(*map(_working_bytes, critical_passes), strict=True)]
    caches = {
        block: max(
            _layer_cache(block.mixer, critical.config, critical.config.visible(block.mixer.window))
            for critical in critical_passes
        )
        for block in set(shape.blocks)
    }
    profile, names = critical_passes[0].profile, shape.modules
    weights = {segment: segment.weight_bytes for segment in set(profile.blocks)}
    experts = {block: _expert_sizes(block, critical_passes[0].config) for block in caches}
    blocks = (
        Piece(
            role="block",
            modules=(f"{names.blocks}.{index}",),
            weight_bytes=weights[segment],
            cache_bytes=caches[block],
            working_bytes=working[index + 1],
            experts=experts[block],
        )
        for index, (block, segment) in enumerate(zip(shape.blocks, profile.blocks, strict=True))
    )
    first_bytes, last_bytes = profile.embedding.weight_bytes + shape.buffer_bytes, profile.head.weight_bytes
    return (
        Piece(role="embedding", modules=names.before, weight_bytes=first_bytes, working_bytes=working[0]),
        *blocks,
        Piece(
            role="head",
            modules=names.after,
            weight_bytes=last_bytes,
            tied_bytes=_tied_bytes(profile),
            working_bytes=working[-1],
        ),
    )


def _expert_sizes(block: Block, config: PassConfig) -> ExpertSizes | None:
    """Return the sizes of a block's experts, unless there are none, or they are packed, or every token takes all."""
    spec = block.mlp
    if not isinstance(spec, Experts) or spec.active >= spec.count or is_quantized(spec.mlp.output, config.quantization):
        return None
    parameters = sum(linear.inputs * linear.outputs for linear in spec.mlp.linears())
    return ExpertSizes(count=spec.count, active=spec.active, expert_bytes=parameters * config.itemsize)


def _working_bytes(critical: _CriticalPass) -> list[int]:
    """Return the peak bytes of the embedding, each block and the head, beside weights and the fullest KV caches."""
    profile = critical.profile
    opening = critical.beside.then(profile.embedding.forward, profile.context.forward)
    live, found = sum(opening.net), [sum(opening.peak)]
    changes: dict[Segment, tuple[int, int]] = {}
    for segment in profile.blocks:
        if segment not in changes:
            peak, net = segment.forward
            changes[segment] = sum(peak) - max(min(peak[_CACHE], net[_CACHE]), 0), sum(net) - net[_CACHE]
        found.append(live + changes[segment][0])
        live += changes[segment][1]
    return [*found, live + sum(profile.head.forward.then(critical.after).peak)]
