"""A stack says whose code runs. The same model and split take other memory and time under each.

Cost code reads the facts of a stack, and never its name. So a new trainer is one more record in `STACKS`.
"""

import re
from typing import Literal, NamedTuple

from shardwise.spec.errors import InputError, unknown
from shardwise.spec.gradients import (
    DEEPSPEED_GRADIENTS,
    ENGINE_GRADIENTS,
    MEGATRON_GRADIENTS,
    TORCHTITAN_GRADIENTS,
    TRAINER_GRADIENTS,
    GradientFacts,
)
from shardwise.spec.quantization import TRANSFORMERS_5_17_FORMATS, TRANSFORMERS_FORMATS, PackedFormat
from shardwise.spec.quirks import Quirks
from shardwise.spec.record import Record

Task = Literal["train", "generate", "forward", "serve"]
Kernels = Literal["stock", "fused"]
# When a GPU gives each token a copy of its experts' weights, in a pass without gradients.
ExpertCopies = Literal["when-faster", "when-small", "in-decoding", "never"]
Feature = Literal[
    "fp8",
    "compile",
    "offload weights",
    "offload activations",
    "recompute attention",
    "recompute selective",
    "shard optimizer",
    "tp alone",
    "loss tiled",
]


class LayerFacts(NamedTuple):
    """These facts say how a stack runs a model's layers. The defaults are transformers' own modules."""

    fused_elementwise: bool = False  # a norm, an activation, a rotation or a dropout is one kernel
    fused_recurrence: bool = False  # linear attention and Mamba run in flash-linear-attention and mamba-ssm
    packed_projections: bool = False  # queries, keys and values share one matrix, and so do gate and up
    own_attention: bool = False  # causal kernels that need no mask, whatever the family's code does
    in_place_loss: bool = False  # one fp32 copy of the logits becomes their gradient
    fused_tensor_parallel: bool = False  # sums in place, and under sequence parallelism gathers again in backward
    # Adapters, RMSNorm and gates keep only their inputs for backward, QLoRA runs in 16 bits, and MLPs in tiles.
    lean_backward: bool = False
    # On GPUs
    keeps_sdpa_fused: bool = False  # where flash cannot run, each query head gets its keys, and no scores are held
    folds_decoding_queries: bool = True  # under a mask, one new token does not repeat the KV cache for each head
    cudnn_decoding: bool = True  # SDPA may choose cuDNN in generation
    expert_copies: ExpertCopies = "when-faster"
    autocasts_experts: bool = False  # under autocast they run in 16 bits, as linear layers do
    own_grouped_matmul: bool = False  # one kernel for all experts, on any card
    # Each rank routes only its own positions, and runs only the chosen experts, whatever the family's code does.
    own_experts: bool = False
    always_dispatches: bool = False  # even without `--ep`, rows are sorted twice, and gathered after the first sort
    own_quirks: Quirks | None = None  # how its own models are written, in place of each family's code in transformers
    fused_norms: bool = False  # even where the other element-wise work is not
    shards_loss_in_place: bool = True  # under tensor parallelism
    recomputes_to_the_end: bool = False  # torch's own checkpoint stops once it has all that was saved
    compiles_loss: bool = False  # `--compile` covers it, as well as the blocks
    loss_chunks: Literal["rows", "like-hidden"] = "rows"  # so many rows, or logits as large as the head's input
    keeps_fp8_inputs: bool = False  # a product saves its input as it was cast, and not in 16 bits
    # How context-parallel ranks attend: each to the whole sequence for some heads, or to keys that go round a ring.
    context: Literal["all-to-all", "ring"] = "all-to-all"


class ServingFacts(NamedTuple):
    """These facts say how a release of vLLM sizes its KV cache and runs its steps."""

    utilization: float = 0.9  # the default of `--gpu-memory-utilization`
    sorts_logits: bool = False  # its sampler does, in the step that is profiled
    budgets_graphs: bool = True  # CUDA graphs count against the utilization
    measures_memory: bool = False  # the cache takes what is free after warm-up, less some headroom
    schedules_ahead: bool = True  # by default the host prepares a step while the GPU runs the last
    reads_mxfp4: bool = True


class Stack(Record, frozen=True, kw_only=True, cache_hash=True):
    """A stack is a record of separate facts about one trainer or engine."""

    name: str
    summary: str
    tasks: tuple[Task, ...] = ("train", "generate", "forward")
    version: str | None = None  # the release that the facts were read from
    kernels: Kernels = "stock"  # whose fitted rates apply, as `--kernels` names them
    layers: LayerFacts = LayerFacts()
    gradients: GradientFacts = GradientFacts()
    packed_formats: tuple[PackedFormat, ...] = TRANSFORMERS_FORMATS  # the quantized checkpoints that it reads
    scatters_pipeline_sends: bool = False  # each tensor-parallel rank sends a slice, and the receivers gather
    widens_fp16_update: bool = False  # the optimizer steps fp16 weights in fp32, a slice at a time
    whole_batch_router_loss: bool = False  # which takes one more forward pass where the batch is cut
    streams_experts: bool = False  # of an offloaded block it reads only the routed experts, and caches the most used
    packs_sequences: bool = False  # sequences of unequal lengths lie end to end, and padding takes no work
    expandable_segments: bool = False  # it has CUDA's allocator grow its segments, which leaves few holes
    fsdp_fragments: bool = True  # under FSDP, published runs lose far more to the default allocator's holes
    runs_here: bool = False  # `train`, `generate`, `measure` and the trace can run it
    engine_limits: bool = False  # it has only the splits that shardwise's engine has
    # What it has of the choices that only some trainers offer
    features: frozenset[Feature] = frozenset(
        {
            "compile",
            "offload weights",
            "offload activations",
            "recompute attention",
            "shard optimizer",
            "tp alone",
            "loss tiled",
        }
    )
    has_chunked_loss: bool = True  # without, `--loss chunked` is described, and never chosen
    shards_in_pipelines: bool = True  # without, ZeRO-2 and 3 under `--pp` are described, and never chosen
    can_defer_reduce: bool = True  # without, `--defer-reduce` is described, and never chosen
    # Where it can checkpoint just the model's first so many blocks. Elsewhere that is described, and never chosen.
    recomputes_counts: Literal["anywhere", "outside-pipelines", "nowhere"] = "anywhere"
    default_loss: Literal["plain", "chunked"] = "plain"
    default_mixing: Literal["mixed", "master"] = "mixed"  # how it trains in 16 bits, where no `--precision` says
    counts_ends: bool = False  # the embedding and the loss each count as a block when it cuts pipeline stages
    serving: ServingFacts = ServingFacts()
    server: str | None = None  # for an inference server, the module under `shardwise.api` that answers for it
    exporter: str | None = None  # the module under `shardwise.export` that writes its plans

    @property
    def release(self) -> str:
        """Return the name with the version that is described, which need not be the one that was asked for."""
        return f"{self.name} {self.version}" if self.version and "@" not in self.name else self.name


TRANSFORMERS = Stack(
    name="transformers",
    summary="stock modules and peft, as Trainer runs them",
    version="5.27",
    gradients=TRAINER_GRADIENTS,
    widens_fp16_update=True,
    runs_here=True,
    exporter="trainer",
)
TRANSFORMERS_5_17 = TRANSFORMERS.replace(
    name="transformers@5.17",
    version="5.17",
    layers=LayerFacts(folds_decoding_queries=False, expert_copies="in-decoding"),
    packed_formats=TRANSFORMERS_5_17_FORMATS,
)
SHARDWISE = TRANSFORMERS.replace(
    name="shardwise",
    summary="what its train, generate and measure run",
    version=None,
    layers=LayerFacts(
        lean_backward=True,
        keeps_sdpa_fused=True,
        cudnn_decoding=False,
        expert_copies="when-small",
        autocasts_experts=True,
    ),
    gradients=ENGINE_GRADIENTS,
    features=TRANSFORMERS.features - {"loss tiled"},
    streams_experts=True,
    expandable_segments=True,
    whole_batch_router_loss=True,
    packs_sequences=True,
    engine_limits=True,
)
LIGER = TRANSFORMERS.replace(
    name="liger",
    summary="transformers with Liger's fused kernels",
    tasks=("train",),
    version="0.8.7",
    layers=LayerFacts(fused_elementwise=True, loss_chunks="like-hidden"),
    default_loss="chunked",
    runs_here=False,
)
DEEPSPEED = Stack(
    name="deepspeed",
    summary="transformers under DeepSpeed's ZeRO",
    tasks=("train",),
    version="0.20.4",
    gradients=DEEPSPEED_GRADIENTS,
    default_mixing="master",
    has_chunked_loss=False,
    can_defer_reduce=False,
    recomputes_counts="nowhere",
    exporter="deepspeed",
)
DEEPSPEED_LIGER = DEEPSPEED.replace(
    name="deepspeed+liger",
    summary=f"the kernels of Liger {LIGER.version}, under DeepSpeed's ZeRO",
    layers=LIGER.layers,
    default_loss=LIGER.default_loss,
    has_chunked_loss=True,
)
TORCHTITAN = Stack(
    name="torchtitan",
    summary="its own models on FSDP2",
    version="0.2.2",
    exporter="torchtitan",
    tasks=("train",),
    layers=LayerFacts(
        own_attention=True,
        autocasts_experts=True,
        own_experts=True,
        recomputes_to_the_end=True,
        own_quirks=Quirks(rotary="complex"),
        fused_norms=True,
        shards_loss_in_place=False,
        compiles_loss=True,
        context="ring",
    ),
    features=frozenset({"fp8", "compile", "offload weights", "recompute selective"}),
    gradients=TORCHTITAN_GRADIENTS,
    expandable_segments=True,
    has_chunked_loss=False,
    can_defer_reduce=False,
    recomputes_counts="nowhere",
    counts_ends=True,
)
MEGATRON = Stack(
    name="megatron",
    summary="fused kernels, as Megatron-LM or nanotron run them",
    version="0.19.0",
    exporter="megatron",
    tasks=("train",),
    kernels="fused",
    layers=LayerFacts(
        fused_elementwise=True,
        fused_recurrence=True,
        packed_projections=True,
        own_attention=True,
        in_place_loss=True,
        fused_tensor_parallel=True,
        cudnn_decoding=False,
        expert_copies="never",
        autocasts_experts=True,
        own_grouped_matmul=True,
        own_experts=True,
        recomputes_to_the_end=True,
        keeps_fp8_inputs=True,
        always_dispatches=True,
        context="ring",
    ),
    features=frozenset({"fp8", "recompute attention", "shard optimizer", "tp alone"}),
    default_mixing="master",
    shards_in_pipelines=False,
    can_defer_reduce=False,
    recomputes_counts="outside-pipelines",
    has_chunked_loss=False,
    counts_ends=True,
    gradients=MEGATRON_GRADIENTS,
    scatters_pipeline_sends=True,
    fsdp_fragments=False,
)
LLAMA_CPP = Stack(
    name="llama.cpp",
    summary="also under Ollama and LM Studio",
    tasks=("generate",),
    server="llama_cpp",
)
VLLM = Stack(
    name="vllm",
    summary="which measures its memory after warm-up",
    tasks=("serve",),
    version="0.35",
    server="vllm",
    serving=ServingFacts(utilization=1.0, measures_memory=True),
)
_EARLY_VLLM = ServingFacts(budgets_graphs=False, sorts_logits=True, schedules_ahead=False)
OLDER_VLLM = tuple(
    VLLM.replace(name=f"vllm@{version}", version=version, summary=f"as {span} size their cache", serving=facts)
    for version, span, facts in (
        ("0.21", "0.21 to 0.34", ServingFacts(utilization=0.92)),
        ("0.17", "0.17 to 0.20", ServingFacts(budgets_graphs=False)),
        ("0.14", "0.14 to 0.16", ServingFacts(budgets_graphs=False, sorts_logits=True)),
        ("0.10", "0.10 to 0.13", _EARLY_VLLM),
        ("0.9", "0.9 and earlier", _EARLY_VLLM._replace(reads_mxfp4=False)),
    )
)

STACKS = {
    stack.name: stack
    for stack in (
        TRANSFORMERS,
        SHARDWISE,
        LIGER,
        DEEPSPEED,
        DEEPSPEED_LIGER,
        TORCHTITAN,
        MEGATRON,
        TRANSFORMERS_5_17,
        LLAMA_CPP,
        VLLM,
        *OLDER_VLLM,
    )
}
_SPELLINGS = dict.fromkeys(("llamacpp", "llama-cpp", "llama_cpp", "ollama", "lmstudio", "lm-studio"), LLAMA_CPP.name)
_SPELLINGS["liger+deepspeed"] = DEEPSPEED_LIGER.name
BY_KERNELS: dict[Kernels, Stack] = {"stock": TRANSFORMERS, "fused": MEGATRON}


def parse_stack(value: object, flag: str = "--stack") -> str:
    """Return the name in `STACKS` that `NAME[@VERSION]` stands for.

    A release between two that are described takes the older one's facts. Another major version is refused.
    """
    name, at, version = (part.strip() for part in str(value).lower().partition("@"))
    name = _SPELLINGS.get(name, name)
    if name not in STACKS:
        raise unknown(f"{flag} value", value, STACKS)
    if not at:
        return name
    releases = {
        _numbers(stack.version): stack.name
        for stack in STACKS.values()
        if stack.version and stack.name.partition("@")[0] == name
    }
    asked = _numbers(version)
    same_major = sorted(release for release in releases if release[:1] == asked[:1])
    if not same_major:
        majors = " and ".join(sorted({str(release[0]) for release in releases}))
        known = f"only {name} {majors} is described" if releases else f"{name} is not described by version"
        raise InputError(f"{flag} asks for version {version!r}, and {known}", f"use {flag} {name}")
    reached = [release for release in same_major if release[: len(asked)] <= asked]
    return releases[reached[-1] if reached else same_major[0]]


def _numbers(version: str) -> tuple[int, ...]:
    """Return a version's major and minor numbers, as far as it gives them."""
    found = re.match(r"v?(\d{1,4})(?:\.(\d{1,4})|\.|$)", version)
    return tuple(int(number) for number in found.groups() if number) if found else ()


def check_kernels(stack: str, kernels: str) -> None:
    """Refuse a stack and a `--kernels` value that contradict each other."""
    if kernels != (own := STACKS[stack].kernels):
        raise InputError(
            f"--stack {stack} has {own} kernels, and --kernels says {kernels}", f"leave out --kernels, or make it {own}"
        )
