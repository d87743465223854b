"""Writes a plan as files that transformers and accelerate load."""

from pathlib import Path

from shardwise.api.plan_files import PlanLike, plan_from
from shardwise.export.registry import exporter_of
from shardwise.spec.files import PathLike, write_whole


def export_plan(plan: PlanLike, folder: PathLike) -> list[Path]:
    """Write a plan into `folder` for other tools, and return the files.

    Generation gives `device_map.json` for `from_pretrained`. Data-parallel training gives `accelerate.yaml`, and
    `training_arguments.json` with keywords for `TrainingArguments`; under LoRA also `lora_config.json`. Both give
    `from_pretrained.json`, with the keywords that load the model as planned. Warns where those tools will differ.
    """
    chosen = plan_from(plan)
    files = exporter_of(chosen.workload.stack).files(chosen)
    paths = [Path(folder).expanduser() / name for name in files]
    for path, text in zip(paths, files.values(), strict=True):
        write_whole(path, text.encode())
    return paths
