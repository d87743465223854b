"""Answers a question about llama.cpp: one quant's prediction, or the ladder of quants and the best of them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from shardwise.cost.llama_cpp.predict import by_context, host_of, predict
from shardwise.hardware.notes import memory_notes
from shardwise.search.llama_cpp.placement import longest_context, longest_placed_anew, placed
from shardwise.search.llama_cpp.request import LlamaCppRequest, described_setup
from shardwise.search.servers import defaults_note
from shardwise.spec.gguf import CACHE_TYPES, GGML_TYPES, QUANTS, USUAL_QUANT, is_coarse
from shardwise.spec.llama_cpp import MICRO_BATCH, LlamaCppPrediction, LlamaCppSetup, Rung
from shardwise.spec.notes import Note, assumption, warning


class Placed(NamedTuple):
    prediction: LlamaCppPrediction
    others: list[LlamaCppSetup]  # that fit too, the fastest first

    @property
    def is_safe(self) -> bool:
        return self.prediction.fits and not self.prediction.tight

    @property
    def is_resident(self) -> bool:
        return self.is_safe and not self.prediction.offloads

    @property
    def cache_dtype(self) -> str:
        return self.prediction.setup.cache_dtype


def named_quant(request: LlamaCppRequest) -> str | None:
    return (
        request.source.own_quant
        if request.settings.quantize is None
        else request.source.named(request.settings.quantize)
    )


def solve(request: LlamaCppRequest, quant: str) -> Placed:
    """Predict the best placement of a quant. If none fits safely, predict the one that the flags describe."""
    best, *others = placed(request, quant) or [_closest(request, quant)]
    return Placed(predict(request.source, best, request.cluster), others)


def best_quant(request: LlamaCppRequest, quants: tuple[str, ...], known: dict[str, Placed]) -> str:
    """Pick the largest quant that stays on the GPUs. Else pick the usual one, or the largest below it that fits.

    Down to the usual quant, the weights give way before the cache does. Below 4 bits quality falls quickly, and experts
    in RAM cost little speed, so a mixture goes there first. `known` takes what is solved on the way.
    """
    cluster = request.cluster
    on_gpus = sum(gpu.usable_bytes for gpu in cluster.devices("gpu"))
    in_all = on_gpus + host_of(cluster).usable_bytes

    def solved(quant: str, room_bytes: int) -> Placed | None:
        if quant not in known and _least_bytes(request, quant) <= room_bytes:
            known[quant] = solve(request, quant)
        return known.get(quant)

    usual = quants.index(usual_quant(quants))
    for candidates, caches in (
        (quants[: usual + 1], ("f16",)),
        (quants[: usual + 1], ("q8_0",)),
        (quants, CACHE_TYPES),
    ):
        for quant in candidates:
            if (found := solved(quant, on_gpus or in_all)) and found.is_resident and found.cache_dtype in caches:
                spares_quality = is_coarse(quant) and request.source.architecture.experts > 1 and request.may_offload
                if spares_quality and (with_ram := solved(quants[usual], in_all)) and with_ram.is_safe:
                    return quants[usual]
                return quant
    return next((each for each in quants[usual:] if (found := solved(each, in_all)) and found.is_safe), quants[usual])


def usual_quant(quants: tuple[str, ...]) -> str:
    return next((quant for quant in quants if quant.endswith(USUAL_QUANT)), quants[len(quants) // 2])


def answer(request: LlamaCppRequest) -> Placed:
    source, ladder = request.source, list[Rung]()
    if quant := named_quant(request):
        chosen = solve(request, quant)
    else:
        known = {quant: solve(request, quant) for quant in source.quants}
        chosen = known[best_quant(request, source.quants, known)]
        ladder = [rung_of(request, each, chosen=each is chosen) for each in known.values()]
    prediction = chosen.prediction
    model, setup = source.at(prediction.setup.quantize), prediction.setup
    longest = longest_context(model, setup, request.cluster)
    curve = by_context(model, setup, request.cluster, max(longest, setup.max_model_len)) if prediction.decode else ()
    prediction = prediction.replace(max_context=longest, by_context=curve, ladder=tuple(ladder))
    return chosen._replace(prediction=prediction.noted(*_notes(request, prediction), first=True))


def placement_values(setup: LlamaCppSetup, layers: int, gpus: int) -> dict[str, Any]:
    """Return the settings in which a set-up differs from all on the GPUs, under llama.cpp's defaults."""
    values = {
        "gpu_layers": setup.gpu_layers if gpus and setup.gpu_layers <= layers else None,
        "cpu_moe": setup.cpu_moe or None,
        "tensor_split": setup.tensor_split,
        "prefill_chunk": setup.prefill_chunk if setup.prefill_chunk != MICRO_BATCH else None,
        "cache_dtype": setup.cache_dtype if setup.cache_dtype != "f16" else None,
    }
    return {name: value for name, value in values.items() if value is not None}


def _closest(request: LlamaCppRequest, quant: str) -> LlamaCppSetup:
    """Where the GPUs could be made to fit, fill them, so that the answer shows how much RAM is lacking."""
    if request.may_offload and request.cluster.count("gpu"):
        roomy = request.cluster.with_devices(lambda ram: ram.replace(capacity_bytes=2**50), "cpu")
        if found := placed(request.replace(cluster=roomy), quant):
            return found[0]
    return described_setup(request, quant)


def _least_bytes(request: LlamaCppRequest, quant: str) -> int:
    """Return a size below that of a quant's layers, without giving each tensor its type."""
    return GGML_TYPES[QUANTS[quant].base].size_bytes(request.source.layer_weights) * 7 // 8 if quant in QUANTS else 0


def rung_of(request: LlamaCppRequest, solved: Placed, *, chosen: bool = False) -> Rung:
    prediction = solved.prediction
    model = request.source.at(prediction.setup.quantize)
    longest = longest_context(model, prediction.setup, request.cluster)
    if prediction.offloads and request.may_offload and solved.is_safe:  # more could go to RAM
        longest = longest_placed_anew(request, prediction.setup, longest)
    return Rung(
        quantize=model.quant,
        weight_bytes=model.weight_bytes,
        fits=prediction.fits,
        tight=prediction.tight,
        offloads=prediction.offloads,
        max_context=longest,
        prefill_tokens_per_second=prediction.prefill_tokens_per_second,
        decode_tokens_per_second=prediction.decode_tokens_per_second,
        cache_dtype=solved.cache_dtype,
        chosen=chosen,
    )


def _notes(request: LlamaCppRequest, prediction: LlamaCppPrediction) -> Iterator[Note]:
    settings, setup = request.settings, prediction.setup
    names = ("seq", "new_tokens", "max_model_len", "batch")
    yield from defaults_note(settings, {name: getattr(setup, name) for name in names})
    if settings.cache_dtype is None and setup.cache_dtype != "f16":
        text = f"{setup.quantize.upper()} fits only with a {setup.cache_dtype} cache, which alters the result"
        yield warning("cache-quantized", text)
    if prediction.ladder and prediction.fits and is_coarse(setup.quantize):
        yield assumption("coarse-quant", "Below 4 bits a model loses noticeable quality, so compare a smaller one")
    if prediction.ladder and len(request.source.files) > 1:
        yield assumption("ladder-by-size", "Other quants are taken to be that one, scaled to the sizes of their files")
    yield from memory_notes(request.cluster)
