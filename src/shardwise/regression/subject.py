"""Says what a measurement is of. Two measurements can be compared only if their subjects agree."""

from typing import Any

import msgspec

from shardwise.cost.memory.offload import device_places
from shardwise.spec.hardware import Cluster
from shardwise.spec.layout import Layout, Placement
from shardwise.spec.plan import Plan, TrainingPlan
from shardwise.spec.plan_options import stored_values
from shardwise.spec.workload import Workload

Subject = dict[str, str | int | float | bool | None]


def subject_of(plan: Plan) -> Subject:
    """Return the model, and every setting of the plan."""
    split = plan.layout if isinstance(plan, TrainingPlan) else plan.placement
    return {"model": plan.model.fingerprint, **_settings(plan.workload, split, plan.cluster)}


def implied_subject(prediction: Any) -> Subject:
    """Return the settings that a saved prediction states, with defaults for those that its version did not have."""
    try:
        split = prediction["layout"] or prediction["placement"]
        return _settings(
            msgspec.convert(prediction["workload"], Workload),
            msgspec.convert(split, Layout) if prediction["layout"] else msgspec.convert(split, Placement),
            msgspec.convert(prediction["cluster"], Cluster),
        )
    except (LookupError, TypeError, ValueError, AttributeError):  # the gate is strict about `runs` alone
        return {}


def _settings(workload: Workload, split: Layout | Placement, cluster: Cluster) -> Subject:
    values = workload.to_dict() | split.to_dict() | stored_values(workload, split)
    del values["stack"]  # like a library's version, it is what a comparison is made to judge
    if isinstance(split, Placement):
        values["device_map"] = ",".join(map(str, device_places(split.weight_map, cluster)))
        del values["dense_map"]
    if workload.lora:
        values["lora_targets"] = ",".join(sorted(workload.lora.targets))
    return {name: str(value) if isinstance(value, list | tuple | dict) else value for name, value in values.items()}
