"""Will this transformer fit, how should it be split, and how fast will it run? Then run it.

The names in `__all__` are the public API. Everything else may change between releases.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from shardwise import _moved
from shardwise.spec import notebook as _notebook

__version__ = "0.1.0"


def _render_in_notebook(record: object) -> dict[str, str]:
    from shardwise.report.terminal import mime_bundle

    return mime_bundle(record)


_notebook.renderers.append(_render_in_notebook)
_moved.install()

# Names load on first use, so that the command starts fast and a plain install never touches torch.
_HOMES = {
    "Completion": "spec.commands.generation",
    "DataSummary": "spec.commands.data",
    "Decoding": "spec.commands.generation",
    "DoesNotFitError": "spec.errors",
    "GateResult": "spec.commands.gate",
    "GateRules": "spec.commands.gate",
    "Generation": "spec.commands.generation",
    "GenerationPlan": "spec.plan",
    "GpuMemoryError": "spec.errors",
    "Hardware": "spec.settings",
    "InputError": "spec.errors",
    "Linear2D": "api.layers",
    "Linear2p5D": "api.layers",
    "Linear3D": "api.layers",
    "LlamaCppPlan": "spec.llama_cpp",
    "LlamaCppPrediction": "spec.llama_cpp",
    "Measurement": "spec.measurement",
    "ModelRef": "spec.settings",
    "Overview": "spec.prediction",
    "Pipelining": "spec.engine",
    "PlanResult": "spec.plan",
    "Prediction": "spec.prediction",
    "RunError": "spec.errors",
    "ServerPlanResult": "spec.server_plan",
    "Settings": "spec.settings",
    "ShardwiseCallback": "api.callback",
    "ShardwiseError": "spec.errors",
    "TrainOptions": "spec.commands.training",
    "TrainResult": "spec.commands.training",
    "TrainingPlan": "spec.plan",
    "Tuning": "spec.engine",
    "VllmPlan": "spec.vllm",
    "VllmPrediction": "spec.vllm",
    "assert_no_regression": "api.gating",
    "calibrate_hardware": "api.hardware",
    "detect_hardware": "api.hardware",
    "estimate": "api.planning",
    "export_plan": "api.export",
    "gate": "api.gating",
    "generate": "api.generation",
    "launch": "api.parallel",
    "list_hardware": "api.hardware",
    "list_models": "api.models",
    "load": "api.loading",
    "measure": "api.measuring",
    "parallelize": "api.parallel",
    "pipeline": "api.parallel",
    "plan": "api.planning",
    "preview_data": "api.data",
    "read_plan": "api.plan_files",
    "trace": "api.tracing",
    "train": "api.training",
    "write_html": "api.pages",
    "write_plan": "api.plan_files",
}

__all__ = [
    "Completion",
    "DataSummary",
    "Decoding",
    "DoesNotFitError",
    "GateResult",
    "GateRules",
    "Generation",
    "GenerationPlan",
    "GpuMemoryError",
    "Hardware",
    "InputError",
    "Linear2D",
    "Linear2p5D",
    "Linear3D",
    "LlamaCppPlan",
    "LlamaCppPrediction",
    "Measurement",
    "ModelRef",
    "Overview",
    "Pipelining",
    "PlanResult",
    "Prediction",
    "RunError",
    "ServerPlanResult",
    "Settings",
    "ShardwiseCallback",
    "ShardwiseError",
    "TrainOptions",
    "TrainResult",
    "TrainingPlan",
    "Tuning",
    "VllmPlan",
    "VllmPrediction",
    "assert_no_regression",
    "calibrate_hardware",
    "checkpoint",
    "detect_hardware",
    "estimate",
    "export_plan",
    "gate",
    "generate",
    "launch",
    "list_hardware",
    "list_models",
    "load",
    "measure",
    "parallelize",
    "pipeline",
    "plan",
    "preview_data",
    "read_plan",
    "trace",
    "train",
    "write_html",
    "write_plan",
]

if TYPE_CHECKING:
    from shardwise import checkpoint
    from shardwise.api.callback import ShardwiseCallback
    from shardwise.api.data import preview_data
    from shardwise.api.export import export_plan
    from shardwise.api.gating import assert_no_regression, gate
    from shardwise.api.generation import generate
    from shardwise.api.hardware import calibrate_hardware, detect_hardware, list_hardware
    from shardwise.api.layers import Linear2D, Linear2p5D, Linear3D
    from shardwise.api.loading import load
    from shardwise.api.measuring import measure
    from shardwise.api.models import list_models
    from shardwise.api.pages import write_html
    from shardwise.api.parallel import launch, parallelize, pipeline
    from shardwise.api.plan_files import read_plan, write_plan
    from shardwise.api.planning import estimate, plan
    from shardwise.api.tracing import trace
    from shardwise.api.training import train
    from shardwise.spec.commands.data import DataSummary
    from shardwise.spec.commands.gate import GateResult, GateRules
    from shardwise.spec.commands.generation import Completion, Decoding, Generation
    from shardwise.spec.commands.training import TrainOptions, TrainResult
    from shardwise.spec.engine import Pipelining, Tuning
    from shardwise.spec.errors import DoesNotFitError, GpuMemoryError, InputError, RunError, ShardwiseError
    from shardwise.spec.llama_cpp import LlamaCppPlan, LlamaCppPrediction
    from shardwise.spec.measurement import Measurement
    from shardwise.spec.plan import GenerationPlan, PlanResult, TrainingPlan
    from shardwise.spec.prediction import Overview, Prediction
    from shardwise.spec.server_plan import ServerPlanResult
    from shardwise.spec.settings import Hardware, ModelRef, Settings
    from shardwise.spec.vllm import VllmPlan, VllmPrediction
else:

    def __getattr__(name: str) -> Any:
        if name == "checkpoint":  # a namespace of its own
            return import_module("shardwise.checkpoint")
        if name not in _HOMES:
            raise AttributeError(f"module 'shardwise' has no attribute {name!r}")
        return getattr(import_module(f"shardwise.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
