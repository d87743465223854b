"""Checks a question about llama.cpp, and fills in what it leaves out."""

from shardwise.cost.llama_cpp.memory import slot_cells
from shardwise.models.gguf.source import GgufSource
from shardwise.search.defaults import default_lengths
from shardwise.search.servers import ServerRequest
from shardwise.spec.errors import InputError
from shardwise.spec.gguf import CACHE_TYPES, FLOAT_TYPES, GGML_TYPES, GgufArchitecture
from shardwise.spec.hardware import Cluster
from shardwise.spec.llama_cpp import MICRO_BATCH, LlamaCppSetup

MOST_GPUS = 16  # llama_max_devices()
MOST_SLOTS = 256  # LLAMA_MAX_SEQ
PLACEMENT = ("gpu_layers", "cpu_moe", "tensor_split")
MOST_CELLS = 2**31 - 1


class LlamaCppRequest(ServerRequest, frozen=True, kw_only=True):
    source: GgufSource
    offload: bool = True

    @property
    def may_offload(self) -> bool:
        """Say whether we may move weights to RAM. Like llama.cpp's `--fit`, `estimate` keeps a given placement."""
        is_placed = any(getattr(self.settings, name) is not None for name in PLACEMENT)
        return self.offload and self.cluster.count("cpu") > 0 and (self.searches or not is_placed)


def described_setup(request: LlamaCppRequest, quant: str) -> LlamaCppSetup:
    """Return the set-up that the flags describe, with every layer on the GPUs unless they say otherwise."""
    settings, architecture, cluster = request.settings, request.source.architecture, request.cluster
    _check_placement(request)
    seq, new_tokens = default_lengths(settings, architecture.max_seq)
    layers = len(architecture.states)
    setup = LlamaCppSetup(
        quantize=quant,
        seq=seq,
        new_tokens=new_tokens,
        max_model_len=settings.max_model_len or seq + new_tokens,
        batch=settings.batch or 1,
        cache_dtype=settings.cache_dtype if settings.cache_dtype not in (None, "auto") else "f16",
        attention="eager" if settings.attention == "eager" else "flash",
        prefill_chunk=MICRO_BATCH if settings.prefill_chunk is None else settings.prefill_chunk or seq,
        gpu_layers=min(layers + 1, layers + 1 if settings.gpu_layers is None else settings.gpu_layers)
        * _has_gpu(cluster),
        cpu_moe=min(settings.cpu_moe or 0, layers) if architecture.experts else 0,
        tensor_split=tuple(settings.tensor_split) if settings.tensor_split else None,
    )
    _check_lengths(setup)
    if problem := cache_problem(architecture, setup):
        raise problem
    return setup


def cache_problem(architecture: GgufArchitecture, setup: LlamaCppSetup) -> InputError | None:
    kind = setup.cache_dtype
    if kind not in CACHE_TYPES:
        return InputError(f"llama.cpp has no --cache-dtype {kind}", "use f16, q8_0 or q4_0")
    if kind not in FLOAT_TYPES and setup.attention == "eager":
        return InputError(
            f"a {kind} cache needs flash attention", "leave out --attention eager, or use --cache-dtype f16"
        )
    block = GGML_TYPES[kind].block
    if odd := [dim for state in set(architecture.states) for dim in (state.key_dim, state.value_dim) if dim % block]:
        return InputError(f"a {kind} cache has blocks of {block}, and this model's heads have {odd[0]}", "use f16")
    return None


def _has_gpu(cluster: Cluster) -> bool:
    return cluster.compute_kind == "gpu"


def _check_placement(request: LlamaCppRequest) -> None:
    settings, gpus = request.settings, request.cluster.count("gpu")
    if gpus > MOST_GPUS:
        raise InputError(f"llama.cpp takes at most {MOST_GPUS} GPUs, and {gpus:,} are listed", "list fewer")
    if not gpus and settings.gpu_layers:
        raise InputError(
            "--gpu-layers needs a GPU, and none is listed", "add one to --on, like --on rtx-3060,cpu:32GiB"
        )
    if settings.tensor_split and len(settings.tensor_split) != gpus:
        raise InputError(
            f"--tensor-split has {len(settings.tensor_split)} shares, for {gpus} GPU{'s' * (gpus != 1)}",
            "give one share for each GPU of --on, like --on rtx-4090,rtx-3060 --tensor-split 2,1",
        )
    if settings.cpu_moe and not request.source.architecture.experts:
        raise InputError("--cpu-moe moves experts, and this model has none", "use --gpu-layers to leave layers in RAM")


def _check_lengths(setup: LlamaCppSetup) -> None:
    if (length := setup.seq + setup.new_tokens) > max(slot_cells(setup), setup.max_model_len + 1):
        raise InputError(
            f"{setup.seq:,} tokens in and {setup.new_tokens:,} out are past --max-model-len {setup.max_model_len}",
            f"use --max-model-len {length}, or a shorter --seq",
        )
    if setup.batch > MOST_SLOTS:
        raise InputError(f"llama.cpp has at most {MOST_SLOTS} slots, not {setup.batch:,}", "for more, use --task serve")
    if setup.batch * slot_cells(setup) > MOST_CELLS:
        raise InputError(
            f"llama.cpp's slots hold at most {MOST_CELLS:,} tokens in all", "use a shorter --max-model-len"
        )
