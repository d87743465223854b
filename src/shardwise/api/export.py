"""Writes a plan as files that transformers and accelerate load."""

import json
from pathlib import Path
from typing import Any

from shardwise.api.plan_files import PlanLike, plan_from
from shardwise.console import warn
from shardwise.export import trainer
from shardwise.spec.errors import InputError
from shardwise.spec.files import PathLike, write_whole
from shardwise.spec.plan import GenerationPlan, Plan, TrainingPlan

_ATTENTION = {"sdpa": "sdpa", "eager": "eager", "flash": "flash_attention_2"}


def export_plan(plan: PlanLike, folder: PathLike) -> list[Path]:
    """Write a plan into `folder` for other tools, and return the files.

    Generation gives `device_map.json` for `from_pretrained`. Data-parallel training gives `accelerate.yaml`, and
    `training_arguments.json` with keywords for `TrainingArguments`; under LoRA also `lora_config.json`. Both give
    `from_pretrained.json`, with the keywords that load the model as planned. Warns where those tools will differ.
    """
    chosen = plan_from(plan)
    files = _generation_files(chosen) if isinstance(chosen, GenerationPlan) else _training_files(chosen)
    paths = [Path(folder).expanduser() / name for name in files]
    for path, text in zip(paths, files.values(), strict=True):
        write_whole(path, text.encode())
    return paths


def _generation_files(plan: GenerationPlan) -> dict[str, str]:
    if plan.tp > 1:
        raise InputError(f"a device map cannot express --tp {plan.tp}", "plan again without --tp")
    if plan.prefill_chunk:
        warn(f"the plan reads the prompt in chunks: pass prefill_chunk_size={plan.prefill_chunk} to `generate`")
    if set(plan.device_map.values()) == {"disk"}:
        warn("transformers refuses a map that leaves the whole model on disk; `shardwise generate` runs it")
    keywords = _loading(plan) | {"device_map": plan.device_map}
    if "disk" in plan.device_map.values():
        keywords["offload_folder"] = "offload"
    return {"device_map.json": _json(plan.device_map), "from_pretrained.json": _json(keywords)}


def _training_files(plan: TrainingPlan) -> dict[str, str]:
    trainer.require_data_parallel(plan)
    for difference in trainer.differences(plan):
        warn(difference)
    files = {
        "accelerate.yaml": _yaml(trainer.accelerate_config(plan)),
        "training_arguments.json": _json(trainer.training_arguments(plan)),
        "from_pretrained.json": _json(_loading(plan)),
    }
    lora = trainer.lora_config(plan)
    return files | ({"lora_config.json": _json(lora)} if lora else {})


def _loading(plan: Plan) -> dict[str, Any]:
    workload = plan.workload
    if workload.quantize:
        warn(f"the plan counts {workload.quantize} weights: pass a BitsAndBytesConfig to `from_pretrained` as well")
    keywords = {"dtype": "float32" if workload.master_weights and workload.task == "train" else workload.weight_dtype}
    # Left alone, transformers takes SDPA wherever the model has it.
    return keywords | ({} if workload.attention == "sdpa" else {"attn_implementation": _ATTENTION[workload.attention]})


def _json(value: object) -> str:
    return json.dumps(value, indent=2) + "\n"


def _yaml(config: dict[str, Any], indent: str = "") -> str:
    """A JSON scalar is a YAML one, and its quotes keep `no` from turning into false."""
    return "".join(
        f"{indent}{key}:\n{_yaml(value, indent + '  ')}"
        if isinstance(value, dict)
        else f"{indent}{key}: {json.dumps(value)}\n"
        for key, value in config.items()
    )
