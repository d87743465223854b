"""Checks a question about vLLM, and fills in what it leaves out."""

import functools
import statistics

from shardwise.cost.vllm.predict import outcome_within_states
from shardwise.cost.vllm.weights import Served, served
from shardwise.hardware.catalogue import device_ids, match_typed_name
from shardwise.search.defaults import default_lengths
from shardwise.search.servers import ServerRequest
from shardwise.search.validity.problem import divisors, uneven
from shardwise.spec.architecture import CAPABILITY, VENDOR
from shardwise.spec.errors import InputError, unknown
from shardwise.spec.hardware import Device
from shardwise.spec.model import Model
from shardwise.spec.recurrent import Mamba2
from shardwise.spec.shape import Attention, Experts, Shape
from shardwise.spec.stack import STACKS, VLLM
from shardwise.spec.units import GiB
from shardwise.spec.vllm import VllmSetup

LEAST_CAPABILITY = 75
# From `get_min_capability` in vLLM's `layers/quantization/`. Its ROCm builds have no kernels for NVFP4.
_LEAST_BY_ARITHMETIC = {"mxfp4": 80}


class VllmRequest(ServerRequest, frozen=True, kw_only=True):
    model: Model

    @property
    def served(self) -> Served:
        return served(self.model, self.settings.quantize)

    @property
    def gpus(self) -> int:
        return self.cluster.count("gpu")

    @property
    def card_prices(self) -> dict[str, float]:
        """Return the price of an hour by each card's id. It is empty unless --price names cards."""
        prices: dict[str, float] = {}
        for name, price in self.settings.price if isinstance(self.settings.price, tuple) else ():
            if (card := match_typed_name(name)) is None:
                raise unknown("card in --price", name, device_ids(), "`shardwise hardware list` shows all")
            if prices.setdefault(card.id, price) != price:
                raise InputError(f"--price has two prices for {card.id}", "give one for each card")
        return prices

    @property
    def price(self) -> float | None:
        """Return the price of an hour on one of the listed GPUs."""
        if not (prices := self.card_prices):
            return self.settings.one_price
        if missing := [gpu.id for gpu in self.cluster.devices("gpu") if gpu.id not in prices]:
            raise InputError(f"--price has none for {missing[0]}", f"add {missing[0]}=X, or give one price for all")
        return statistics.fmean(prices[gpu.id] for gpu in self.cluster.devices("gpu"))


def server_defaults(device: Device) -> tuple[int, int]:
    """Return the tokens of a step and the most sequences, as `vllm serve` sets them for a card."""
    if device.capacity_bytes >= 160 * GiB:
        return 16384, 1024
    return (8192, 1024) if device.capacity_bytes >= 70 * GiB and "a100" not in device.name.lower() else (2048, 256)


def described_setup(request: VllmRequest) -> VllmSetup:
    """Return the set-up that the flags and vLLM's defaults describe. The GPUs that remain hold more replicas."""
    settings, model = request.settings, request.served
    _check_model(request, model)
    (seq, new_tokens), limit = default_lengths(settings, model.shape.max_seq), model.shape.max_seq
    tokens, seqs = server_defaults(request.cluster.smallest)
    length = settings.max_model_len or seq + new_tokens
    tp = settings.tp or settings.ep or 1
    setup = VllmSetup(
        stack=settings.stack or VLLM.name,
        seq=seq,
        new_tokens=new_tokens,
        concurrency=settings.concurrency or 1,
        max_model_len=length,
        tp=tp,
        pp=settings.pp or 1,
        ep=settings.ep or 1,
        prefill_chunk=max(tokens, settings.max_seqs or 0, model.least_step_tokens)
        if settings.prefill_chunk is None
        else settings.prefill_chunk or length,
        max_seqs=settings.max_seqs or min(seqs, settings.prefill_chunk or seqs),
        memory_utilization=settings.memory_utilization,
        cache_dtype="auto" if settings.cache_dtype in (None, "f16", "bf16") else settings.cache_dtype,
        quantize=None if request.model.is_stored_quantized else settings.quantize,
    )
    if seq + new_tokens > length:
        raise InputError(
            f"{seq:,} tokens in and {new_tokens:,} out are past --max-model-len {length}",
            f"use --max-model-len {seq + new_tokens}, or a shorter --seq",
        )
    if limit and length > limit:
        raise InputError(
            f"a request of {length:,} tokens is past the model's limit of {limit:,}, and vLLM refuses that",
            f"keep --seq + --new-tokens and --max-model-len within {limit:,}, or --set more max_position_embeddings",
        )
    if setup.cache_dtype not in ("auto", "fp8"):
        raise InputError(f"vLLM has no --cache-dtype {setup.cache_dtype}", "use auto or fp8")
    if setup.max_seqs > setup.prefill_chunk:
        raise InputError(
            f"--max-seqs {setup.max_seqs} is more than the {setup.prefill_chunk:,} tokens of a step",
            f"use --prefill-chunk {setup.max_seqs} or more",
        )
    setup = setup.replace(dp=settings.dp or max(request.gpus // setup.replica_gpus, 1))
    if problem := split_problem(model.shape, setup, request.gpus):
        raise problem
    return setup if settings.max_seqs else outcome_within_states(model, setup, request.cluster).setup


def split_problem(shape: Shape, setup: VllmSetup, gpus: int) -> InputError | None:
    if conflict := _tp_conflict(shape, setup.tp):
        heads = max((mixer.heads for mixer in shape.attentions), default=setup.tp)
        able = [
            str(degree)
            for degree in divisors(heads)
            if degree <= max(gpus, setup.tp) and not _tp_conflict(shape, degree)
        ]
        return InputError(
            uneven(*conflict, setup.tp),
            f"use --tp {' or '.join(able)}, and --pp for more GPUs",
        )
    if setup.pp > len(shape.blocks):
        return InputError(
            f"{len(shape.blocks)} blocks cannot fill {setup.pp} stages", f"use --pp {len(shape.blocks)} at most"
        )
    if setup.ep > 1 and not shape.has_experts:
        return InputError("--ep divides experts, and this model has none", "leave it out")
    if setup.ep not in (1, setup.tp):
        return InputError(
            f"vLLM's expert parallelism spans all of --tp {setup.tp}", f"use --ep {setup.tp}, or leave it out"
        )
    if setup.gpus > gpus:
        listed = f"{gpus:,} {'is' if gpus == 1 else 'are'} listed"
        return InputError(
            f"tp × pp × dp takes {setup.gpus:,} GPUs, and {listed}", "list more with --on, or lower a degree"
        )
    return None


@functools.lru_cache(maxsize=256)
def _tp_conflict(shape: Shape, tp: int) -> tuple[str, int] | None:
    for block in dict.fromkeys(shape.blocks):
        mixer, mlp = block.mixer, block.mlp.mlp if isinstance(block.mlp, Experts) else block.mlp
        if isinstance(mixer, Mamba2) and mixer.groups == 1:  # vLLM gives each rank a copy of a lone group
            mixer = mixer.replace(groups=tp)
        is_latent = isinstance(mixer, Attention) and mixer.latent
        if conflict := mixer.replace(kv_heads=1).tp_conflict(tp) if is_latent else mixer.tp_conflict(tp):
            return conflict
        if mlp and mlp.output.inputs % tp:
            return "MLP channels", mlp.output.inputs
    return None


def _check_model(request: VllmRequest, model: Served) -> None:
    cluster, settings, stored = request.cluster, request.settings, model.shape.quantization
    if cluster.compute_kind != "gpu" or any(gpu.target == "apple" for gpu in cluster.computing):
        raise InputError(
            "vLLM is described on NVIDIA and AMD GPUs, and none is listed",
            "name some, like --on 2xh100; on a CPU or a Mac, use --stack llama.cpp with --task generate",
        )
    if stored and stored.loader in ("bitsandbytes", "own code"):
        raise InputError(
            f"vLLM is not described for weights in {stored.method} under {stored.loader}",
            "name the 16-bit model, and add --quantize fp8 or awq",
        )
    own = request.model.shape and request.model.shape.quantization
    if own and settings.quantize and settings.quantize not in own.method.lower():
        raise InputError(
            f"this model is stored as {own.method} already", "leave out --quantize, or name the 16-bit model"
        )
    facts = STACKS[settings.stack or VLLM.name].serving
    if model.arithmetic == "mxfp4" and not facts.reads_mxfp4:
        raise InputError("this release of vLLM cannot read MXFP4 weights", "use --stack vllm@0.10 or later")
    least = _LEAST_BY_ARITHMETIC.get(model.arithmetic, LEAST_CAPABILITY if stored or facts.budgets_graphs else 0)
    for gpu in cluster.computing:
        if CAPABILITY.get(gpu.target, least) < least:
            what = f"{stored.method} weights in vLLM need" if stored else "this release of vLLM needs"
            way = "name a 16-bit model" if stored else "use --stack vllm@0.9"
            raise InputError(
                f"{what} compute capability {least / 10}, which the {gpu.name} lacks",
                f"{way}, or use --stack llama.cpp",
            )
        if model.arithmetic == "fp4" and VENDOR.get(gpu.target) == "amd":
            raise InputError(f"vLLM has no NVFP4 kernels for the {gpu.name}", "use an FP8 or AWQ checkpoint")
