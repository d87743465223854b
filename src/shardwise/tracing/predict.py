"""Predicts from a trace of any model that transformers can build. This module is a `Predictor`."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from shardwise.cost import predict as modelled
from shardwise.cost.kernel_notes import kernel_notes
from shardwise.cost.memory import offload
from shardwise.cost.memory.device import device_memory
from shardwise.cost.memory.host import offloaded_bytes, with_host
from shardwise.cost.predictor import ModelFigures, make_prediction, with_time
from shardwise.cost.profile import training_profile
from shardwise.cost.segments import Kernel, Piece, Profile, Segment, Weight
from shardwise.cost.spans import Span
from shardwise.cost.timing.overlap import kernels_seconds
from shardwise.cost.timing.throughput import basis_of
from shardwise.cost.timing.training import training_time
from shardwise.measuring.random_model import transformers_quiet
from shardwise.modeling.skeleton import model_class, transformers_config
from shardwise.models.quantization import quantization_config
from shardwise.search.validity.problem import raise_first
from shardwise.search.validity.runnable import missing_packages
from shardwise.spec.architecture import Target
from shardwise.spec.documents import to_json
from shardwise.spec.errors import InputError, RunError, ShardwiseError
from shardwise.spec.hardware import Cluster, Device
from shardwise.spec.layout import Layout, Placement
from shardwise.spec.model import Model
from shardwise.spec.notes import Note, assumption
from shardwise.spec.prediction import DeviceMemory, ModelId, Prediction, Timing
from shardwise.spec.workload import DTYPE_BYTES, Workload
from shardwise.tracing.inference import InferenceCase, trace_inference
from shardwise.tracing.module import Example, trace_example
from shardwise.tracing.summary import LEAD_IN, TraceSummary
from shardwise.tracing.training import TrainingCase, trace_step, traced_micro_batches

Case = TypeVar("Case", TrainingCase, InferenceCase)

_READING = ("forward", LEAD_IN, "prefill")
_REMEMBERED = 16
_traces: dict[tuple[str, object], TraceSummary] = {}

QUICK = False
TRACED = assumption(
    "traced",
    "Traced on hollow tensors, so a branch on computed values goes one way, and experts share the tokens evenly",
)
CUDA_RULES = assumption(
    "cuda-emulated", "CUDA's choice of kernels is emulated on the CPU, and has not been confirmed on a GPU"
)


def predict_training(model: Model, workload: Workload, layout: Layout, cluster: Cluster) -> Prediction:
    device = cluster.smallest
    stages = [
        _traced(model, TrainingCase(workload, layout, cluster.target, rank), trace_step) for rank in range(layout.pp)
    ]
    ranges = layout.stage_blocks(stages[0].counts["blocks"])
    devices = [
        _memory(summary, device, sum(map(len, ranges[rank :: layout.pp]))).replace(ranks=layout.ranks_per_stage)
        for rank, summary in enumerate(stages)
    ]
    first, micro_batches = stages[0], traced_micro_batches(layout)
    flops = sum(summary.flops.get(phase, 0) for summary in stages for phase in ("forward", "backward"))
    flops *= layout.ranks_per_stage // layout.dp
    figures = _figures(model.id, first, flops / (micro_batches * layout.batch * workload.seq))
    prediction = _prediction(figures, workload, layout, cluster, devices, first).noted(*_model_notes(model), first=True)
    prediction = prediction.noted(*kernel_notes(model.shape, workload, layout, cluster))
    if layout.offload:
        prediction = with_host(prediction, _offloaded(model, first, workload, layout, cluster))
    if model.shape:
        return with_time(prediction, modelled.predict_training(model, workload, layout, cluster).timing)
    return with_time(prediction, training_time(_profile(first, workload, micro_batches), workload, layout, cluster))


def _offloaded(
    model: Model, summary: TraceSummary, workload: Workload, layout: Layout, cluster: Cluster
) -> dict[str, int]:
    """Return the RAM that the fullest node pins. Only a described model has pipeline stages, whose ranks differ."""
    if model.shape:
        profile = training_profile(model.shape, workload, layout, cluster.target)
        return offloaded_bytes(profile, workload, layout, cluster)
    ranks, counts = min(cluster.ranks_per_node, layout.ranks), summary.counts
    return {"optimizer": ranks * counts["host_state_bytes"], "activations": ranks * counts["host_input_bytes"]}


def predict_inference(model: Model, workload: Workload, placement: Placement, cluster: Cluster) -> Prediction:
    if placement.tp > 1:
        raise InputError(f"--task {workload.task} does not run under --tp, so it cannot be traced", "leave out --tp")
    case = InferenceCase(workload, cluster.target, placement.batch, placement.prefill_chunk)
    summary = _traced(model, case, trace_inference)
    places = offload.device_places(placement.weight_map, cluster)
    streams = offload.offloads(placement.device_map, cluster)
    if len(places) > 1 or streams:
        devices = offload.device_memories(_pieces(summary), placement.weight_map, cluster)
    else:
        device = offload.device_at(places[0], cluster) if places else None
        devices = (_memory(summary, device or cluster.main, summary.counts["blocks"]),)
    figures = _figures(model.id, summary, _inference_flops(summary, case))
    figures = figures._replace(kv_cache_bytes=summary.counts["cache_bytes"])
    prediction = _prediction(figures, workload, placement, cluster, devices, summary)
    prediction = prediction.noted(*_model_notes(model), first=True)
    prediction = prediction.noted(*kernel_notes(model.shape, workload, placement, cluster))
    if model.shape:
        return with_time(prediction, modelled.predict_inference(model, workload, placement, cluster).timing)
    if streams:
        return prediction.noted(assumption("no-times", "A trace gives no times for offloading"))
    return with_time(prediction, _inference_time(summary, case, cluster))


def pieces(model: Model, workload: Workload, target: Target, *, batch: int, prefill_chunk: int) -> tuple[Piece, ...]:
    """Return the pieces that a placement assigns to devices, with the memory that the trace saw each use."""
    return _pieces(_traced(model, InferenceCase(workload, target, batch, prefill_chunk), trace_inference))


def _pieces(summary: TraceSummary) -> tuple[Piece, ...]:
    if summary.pieces:
        return summary.pieces
    weight_bytes = summary.parts["weights"]  # with no repeated block, it moves as a whole
    return (
        Piece(role="block", modules=("",), weight_bytes=weight_bytes, working_bytes=summary.peak_bytes - weight_bytes),
    )


def generates(model: Model) -> bool:
    """Say whether the model generates text, as an encoder such as BERT does not."""
    auto = model_class(transformers_config(model), trust_remote_code=model.trust_remote_code)
    return "MaskedLM" not in auto.__name__


def predict_module(example: Example, workload: Workload, batch: int, cluster: Cluster) -> Prediction:
    """Predict a training step or forward pass of any module, on the first device of `cluster`."""
    name = type(example.module).__name__
    with _explained(name):
        summary = trace_example(example, workload, cluster.target)
    identity = ModelId(name=name, model_type=name, blocks=0, fingerprint="")
    per_token = sum(summary.flops.get(phase, 0) for phase in ("forward", "backward")) / (batch * workload.seq)
    figures, devices = _figures(identity, summary, per_token), [_memory(summary, cluster.main, 0)]
    if workload.task == "train":
        layout = Layout(batch=batch)
        timing = training_time(_profile(summary, workload, 1), workload, layout, cluster)
        return with_time(_prediction(figures, workload, layout, cluster, devices, summary), timing)
    placement = Placement(device_map={"": 0 if cluster.compute_kind == "gpu" else "cpu"}, batch=batch)
    timing = _inference_time(summary, InferenceCase(workload, cluster.target, batch, 0), cluster)
    return with_time(_prediction(figures, workload, placement, cluster, devices, summary), timing)


def _traced(model: Model, case: Case, trace: Callable[[Model, Case], TraceSummary]) -> TraceSummary:
    key = to_json(model), case
    if key not in _traces:
        _require_traceable(case.workload)
        try:
            with _explained(f"this {model.id.model_type} model"), transformers_quiet():
                _traces[key] = trace(model, case)
        except RunError as error:
            limit = getattr(transformers_config(model).get_text_config(), "max_position_embeddings", None)
            written = case.workload.new_tokens
            if limit and case.workload.seq + written > limit:
                raise InputError(
                    f"{case.workload.seq + written:,} tokens are past the {limit:,} that this model has positions for, "
                    f"and {error.message}",
                    f"use a --seq of at most {max(limit - written, 1)}",
                ) from error
            raise
        if len(_traces) > _REMEMBERED:
            del _traces[next(iter(_traces))]
    return _traces[key]


def _require_traceable(workload: Workload) -> None:
    if not workload.facts.runs_here:
        raise InputError(
            f"the {workload.stack} stack is another trainer, which cannot be traced", "use --stack transformers"
        )
    if workload.quantize == "int8":
        raise InputError(
            "--quantize int8 cannot be traced: its kernels size their buffers by the outliers in real activations",
            "use --quantize nf4, or `shardwise measure`",
        )
    raise_first(missing_packages(workload.replace(attention="sdpa")))  # flash-attn has a stand-in


@contextlib.contextmanager
def _explained(subject: str) -> Iterator[None]:
    try:
        yield
    except ShardwiseError:
        raise
    except Exception as error:  # the model's own code ran, and may raise anything
        reason = next(iter(str(error).splitlines()), "")
        raise RunError(
            f"the trace of {subject} failed: {type(error).__name__}: {reason}",
            "a real run may fail alike: check the sizes; --debug shows where",
        ) from error


def _model_notes(model: Model) -> Iterator[Note]:
    yield from model.notes
    if isinstance(stored := quantization_config(model.config), dict):
        method = stored.get("quant_method", "quantized")
        text = f"Its {method} weights are counted unpacked, at the workload's precision: as stored they take less"
        yield assumption("unpacked", text)


def _memory(summary: TraceSummary, device: Device, blocks: int) -> DeviceMemory:
    phases = {"peak_phase": summary.peak_phase, "phases": summary.phases}
    return device_memory(device, summary.parts, summary.state, blocks=blocks, **phases)


def _figures(model: ModelId, summary: TraceSummary, flops_per_token: float) -> ModelFigures:
    return ModelFigures(model, summary.counts["parameters"], summary.counts["active"], round(flops_per_token))


def _prediction(
    figures: ModelFigures,
    workload: Workload,
    split: Layout | Placement,
    cluster: Cluster,
    devices: Sequence[DeviceMemory],
    summary: TraceSummary,
) -> Prediction:
    method = (TRACED, CUDA_RULES) if cluster.compute_kind == "gpu" else (TRACED,)
    return make_prediction(figures, workload, split, cluster, devices, (*method, *summary.notes)).replace(
        method="trace"
    )


def _inference_flops(summary: TraceSummary, case: InferenceCase) -> float:
    """Return the FLOPs per token read, or in generation per token written."""
    if decodes := summary.counts["decodes"]:
        return summary.flops["decode"] / decodes / case.batch
    return sum(summary.flops.get(phase, 0) for phase in _READING) / (case.batch * case.workload.seq)


def _kernels(summary: TraceSummary, *phases: str, share: int = 1) -> tuple[Kernel, ...]:
    counted = sum((summary.kernels.get(phase, Counter()) for phase in phases), Counter[Kernel]())
    return tuple(kernel for kernel, count in counted.items() if kernel.launches for _ in range(round(count / share)))


def _inference_time(summary: TraceSummary, case: InferenceCase, cluster: Cluster) -> Timing | None:
    workload = case.workload
    reading, decoding = (
        kernels_seconds(_kernels(summary, *phases), cluster, workload.compute_dtype)
        for phases in (_READING, ["decode"])
    )
    if not reading or decoding is None:
        return None
    if workload.task != "generate":
        return Timing(parts={"compute": reading}, basis=basis_of(cluster))
    step = decoding / (summary.counts["decodes"] or 1)
    return Timing(
        parts={"prefill": reading, "decode": step * (workload.new_tokens - 1)},
        basis=basis_of(cluster),
        first_token_seconds=reading,
        decode_tokens_per_second=case.batch / step if step else None,
    )


def _profile(summary: TraceSummary, workload: Workload, micro_batches: int) -> Profile:
    """Describe the whole model as one block, which is all that timing it without a pipeline needs."""
    size = DTYPE_BYTES[workload.weight_dtype]
    total, trained = summary.counts["parameters"], summary.counts["trained"]
    counts = ((trained, True), (max(total - trained, 0), False))
    whole = Segment(
        weights=tuple(Weight(count, count, count * size, trains, size) for count, trains in counts if count),
        forward=Span(),
        forward_kernels=_kernels(summary, "forward", share=micro_batches),
        backward_kernels=_kernels(summary, "backward", share=micro_batches),
    )
    nothing = Segment(weights=(), forward=Span(), forward_kernels=())
    return Profile(embedding=nothing, context=nothing, blocks=(whole,), head=nothing)
