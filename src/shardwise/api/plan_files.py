"""Reads and writes plans, and checks one against the model and the flags that come with it."""

import os
from collections.abc import Iterable, Iterator
from typing import Any

from msgspec import structs

from shardwise.hardware.cluster import describe, resolve_cluster
from shardwise.hardware.device_list import Item, parse_listing
from shardwise.search.defaults import resolve_workload
from shardwise.spec.documents import decode_document, to_json
from shardwise.spec.errors import InputError, shown
from shardwise.spec.files import PathLike, read_json
from shardwise.spec.hardware import Cluster, Device
from shardwise.spec.limits import MAX_DEVICES, MAX_DOCUMENT_BYTES
from shardwise.spec.model import Model
from shardwise.spec.options import as_flags, flag_of
from shardwise.spec.outputs import PLAN, SERVER_PLAN_KINDS, write_output
from shardwise.spec.plan import GenerationPlan, Plan, PlanResult, TrainingPlan
from shardwise.spec.plan_options import OPTIONS, has_effect, setup_values, stored_values
from shardwise.spec.prediction import ModelId
from shardwise.spec.server_plan import ServerPlan, ServerPlanResult, setting_values
from shardwise.spec.settings import Hardware, Settings
from shardwise.spec.units import parse_bytes

PlanLike = Plan | PlanResult | ServerPlan | ServerPlanResult | PathLike
_LEAST_RATE, _MOST_RATE = 1e-9, 1e30  # far from any real one; beyond them the arithmetic overflows
_RATE_FIELDS = {"network": "network_bytes_per_s", "ram_bandwidth": "ram_bytes_per_s", "pcie": "pcie_bytes_per_s"}

_REMAKE = "make it with `shardwise plan MODEL -o plan.json`"


def read_plan(path: PathLike) -> Plan | ServerPlan:
    """Read the plan in a file that `shardwise plan` wrote, with `-o` or with `--json`."""
    origin = f"the plan {path}"
    data = read_json(path, "plan", limit_bytes=MAX_DOCUMENT_BYTES)
    if isinstance(inner := data.get("plan"), dict):
        decode_document({"schema": data.get("schema", 1)}, dict, origin)
        data = inner
    if data.get("kind") not in ("training-plan", "generation-plan", *SERVER_PLAN_KINDS):
        decode_document({"schema": data.get("schema", 1)}, dict, origin)
        what = f"a {data['kind']}" if isinstance(data.get("kind"), str) else "something else"
        raise InputError(f"{path} holds {shown(what)[1:-1]}, not a plan", _REMAKE)
    plan: Plan | ServerPlan = decode_document(data, Plan | ServerPlan, origin, strict=True)
    return _sound(plan, origin)


def write_plan(plan: Plan | PlanResult | ServerPlan | ServerPlanResult, path: PathLike) -> None:
    """Save a plan for `read_plan` and for `--plan`. A file that holds anything but a plan is not replaced."""
    write_output(path, PLAN, to_json(any_plan_from(plan)) + "\n")


def plan_from(plan: PlanLike) -> Plan:
    """Return a plan that is for PyTorch's own loop."""
    if isinstance(chosen := any_plan_from(plan), ServerPlan):
        raise InputError(
            f"the plan is for {chosen.stack}, which shardwise does not run", "start the line that `plan` printed"
        )
    return chosen


def any_plan_from(plan: PlanLike) -> Plan | ServerPlan:
    if isinstance(plan, PlanResult | ServerPlanResult):
        return plan.plan
    if isinstance(plan, Plan | ServerPlan):
        return _sound(plan, "the plan")
    if not isinstance(plan, str | os.PathLike):
        raise InputError(f"a plan is what `plan` returns, or the path of its file, not a {type(plan).__name__}")
    return read_plan(plan)


def settings_in(plan: Plan) -> Settings:
    """Return the flags that would say the same as the plan."""
    return Settings(**setup_values(plan.workload, plan))


def _sound(plan: Plan | ServerPlan, origin: str) -> Plan | ServerPlan:
    """Give a plan's figures the checks that flags get, since people edit plans."""
    if isinstance(plan, ServerPlan):
        values, is_sound = setting_values(plan), f"{plan.stack.partition('@')[0]}-plan" == plan.__struct_config__.tag
    else:
        values = stored_values(plan.workload, plan) | {"global_batch": None}
        is_sound = isinstance(plan, TrainingPlan) == (plan.workload.task == "train")
    if not is_sound or plan.cluster.gpus_per_node < 1:
        raise InputError(f"{origin} contradicts itself", _REMAKE)
    try:
        Settings(**values)
    except InputError as error:
        raise InputError(f"{origin} has a bad value: {error.message}", error.hint) from error
    groups = plan.cluster.groups
    sizes_ok = all(g.count > 0 and g.device.capacity_bytes > 0 and g.device.reserve_bytes >= 0 for g in groups)
    if not (sizes_ok and 0 < plan.cluster.count(plan.cluster.compute_kind) <= MAX_DEVICES):
        raise InputError(f"{origin} lists no usable devices", _REMAKE)
    if isinstance(plan, GenerationPlan):
        _check_device_map(plan, origin)
    for record in (plan.cluster, *(group.device for group in groups)):
        for name, rate in structs.asdict(record).items():
            if isinstance(rate, float) and not _LEAST_RATE < rate < _MOST_RATE:
                raise InputError(f"{origin} has a bad value: {name} is {rate}", _REMAKE)
    return plan


def _check_device_map(plan: GenerationPlan, origin: str) -> None:
    if not plan.device_map:
        raise InputError(f"{origin} has an empty device map", _REMAKE)
    if plan.dense_map and not plan.workload.facts.streams_experts:
        raise InputError(f"{origin} streams experts, which the {plan.workload.facts.name} stack cannot do", _REMAKE)
    gpus = plan.cluster.count("gpu")
    for place in plan.weight_map.values():
        if isinstance(place, int) and not 0 <= place < gpus:
            raise InputError(f"{origin} puts weights on GPU {place}, which is not among its devices", _REMAKE)


def check_model(made_for: ModelId, given: ModelId) -> None:
    if made_for.fingerprint != given.fingerprint:
        raise InputError(
            f"the plan was made for another model: {shown(made_for.name)} ({made_for.model_type}, "
            f"{made_for.blocks} blocks), whose sizes differ from those of {shown(given.name)} "
            f"({given.model_type}, {given.blocks} blocks)",
            "name that model, with any --set that it had, or plan again for this one",
        )


def check_flags(plan: Plan, model: Model, settings: Settings, hardware: Hardware) -> None:
    """Raise if a flag contradicts the plan that it comes with. A flag may repeat the plan."""
    refuse_clashes(_setting_clashes(plan, model, settings), plan.cluster, hardware)


def refuse_clashes(of_settings: Iterable[tuple[str, Any, Any]], cluster: Cluster, hardware: Hardware) -> None:
    """Raise for the first clash, which is a flag's name with its given and its planned value."""
    for name, given, planned in (*of_settings, *_hardware_clashes(cluster, hardware)):
        has = f"no {flag_of(name)}" if planned is None else as_flags({name: planned})
        raise InputError(
            f"{as_flags({name: given})} contradicts the plan, which has {has}",
            f"leave out {flag_of(name)}, or plan again with it",
        )


def _setting_clashes(plan: Plan, model: Model, settings: Settings) -> Iterator[tuple[str, Any, Any]]:
    task = plan.workload.task
    planned, given = stored_values(plan.workload, plan), settings.given()
    if settings.precision:  # a bare `bf16` is spelt out first
        bare = Settings(precision=settings.precision)
        given["precision"] = resolve_workload(model, bare, plan.cluster, task).precision
    for name, value in given.items():
        if name in planned and has_effect(OPTIONS[name], plan) and value != planned[name]:
            yield name, value, planned[name]


def _hardware_clashes(cluster: Cluster, hardware: Hardware) -> Iterator[tuple[str, Any, Any]]:
    if hardware.on is not None and not _lists(hardware.on, cluster):
        yield "on", hardware.on, describe(cluster)
    if hardware.num_gpus not in (None, cluster.count("gpu")):
        yield "num_gpus", hardware.num_gpus, cluster.count("gpu")
    reserve = cluster.main.reserve_bytes
    if hardware.reserve is not None and parse_bytes(hardware.reserve, "--reserve", least=0) != reserve:
        yield "reserve", hardware.reserve, reserve
    asked = resolve_cluster(hardware.replace(on="gpu:1GiB", num_gpus=None), "train")
    if hardware.gpus_per_node is not None and asked.gpus_per_node != cluster.gpus_per_node:
        yield "gpus_per_node", hardware.gpus_per_node, cluster.gpus_per_node
    for name, field in _RATE_FIELDS.items():
        given, planned = getattr(hardware, name), getattr(cluster, field)
        if given is not None and getattr(asked, field) != planned:
            yield name, given, planned and f"{planned / 1e9:g}GB/s"
    peak = cluster.given_peak_flops
    if hardware.peak_tflops is not None and asked.given_peak_flops != peak:
        yield "peak_tflops", hardware.peak_tflops, peak and peak / 1e12


def _lists(on: str, cluster: Cluster) -> bool:
    """Say whether `on` names the devices of `cluster`. A size that it leaves out matches any."""
    items = parse_listing(on)
    if any(item.card and item.card.unified for item in items):  # RAM that is listed beside one is cut down, or dropped
        ram = resolve_cluster(on, "generate").devices("cpu")
        sized = any(item.kind == "cpu" and item.cap_bytes for item in items)
        items = [item for item in items if item.kind != "cpu"]
        items += [Item("cpu", cap_bytes=device.capacity_bytes if sized else None) for device in ram]
    for kind in ("gpu", "cpu", "disk"):
        listed = [item for item in items if item.kind == kind for _ in range(item.copies)]
        if len(listed) != cluster.count(kind):
            return False
        for item, device in zip(listed, cluster.devices(kind), strict=True):
            if not _names(item, device):
                return False
    return True


def _names(item: Item, device: Device) -> bool:
    card, size = item.card, item.cap_bytes
    if card is None:
        return size in (None, device.capacity_bytes)
    if card.id != device.id or size is None:
        return card.id == device.id
    return size == device.unified_bytes if card.unified else card.capacity_bytes(size) == device.capacity_bytes
