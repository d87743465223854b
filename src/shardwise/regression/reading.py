"""Takes what the gate needs from a measurement: strict about `runs`, lenient about everything else."""

import math
from collections.abc import Mapping
from typing import Any, TypeGuard

from shardwise.regression.subject import implied_subject
from shardwise.spec.documents import Document, decode_document
from shardwise.spec.errors import InputError, shown
from shardwise.spec.limits import MAX_BYTES
from shardwise.spec.record import Record

# Every run is paired with every run of the other side.
MAX_RUNS = 2000
# Wider than any real speed, and narrow enough that the ratio of two never overflows.
SPEED_RANGE = (1e-18, 1e18)
_PLANNED_COMMANDS = ("measure", "train", "generate")
_RECORD_HINT = "record one with `shardwise measure MODEL --runs 10 -o FILE`, or with `bench` or `train`"


class Series(Record, frozen=True, kw_only=True):
    """A series holds the figures of one list of runs. A figure that the runs do not hold is empty."""

    speeds: tuple[float, ...] = ()
    peaks: tuple[float, ...] = ()  # per device, the highest of all runs
    losses: tuple[float, ...] = ()
    # Of a server's benchmark, whose one speed is over many requests: each latency's mean, and its standard error.
    latencies: dict[str, tuple[float, float]] = {}
    failed: int = 0  # requests


class Recording(Record, frozen=True, kw_only=True):
    origin: str  # names it in messages
    series: dict[str | None, Series]  # by mode; None is the document's own `runs`
    command: Any = None
    subject: dict[str, Any] = {}  # model, workload and split
    device: dict[str, Any] = {}  # what ran it
    setting: dict[str, Any] = {}  # versions and the like, which may differ
    last_step: int | None = None  # of a training run
    cases: dict[str, dict[str, Any]] = {}  # of a server's own benchmark: what each mode asked, and under which settings


def read_recording(data: Mapping[str, Any], origin: str) -> Recording:
    decode_document({key: data[key] for key in ("schema",) if key in data}, Document, origin)
    series: dict[str | None, Series] = {}
    modes, subject = _mapping(data.get("modes")), _subject(data)
    command = data.get("command")
    has_loss = command == "bench lm" or (command in _PLANNED_COMMANDS and subject.get("task") == "train")
    if data.get("runs") or ("runs" in data and not modes):
        series[None] = _series(data["runs"], "runs", origin, has_loss=has_loss)
    for mode, result in modes.items():
        series[str(mode)] = _series(_mapping(result).get("runs"), f"modes[{shown(mode)}].runs", origin)
    if not series:
        kind = f": it is a {shown(data['kind'])} document" if "kind" in data else ""
        raise InputError(f"{origin} has no `runs`{kind}", _RECORD_HINT)

    machine = _mapping(data.get("machine"))
    device = {"devices": machine.get("devices")}
    setting = {**_mapping(machine.get("versions")), "system": machine.get("system"), "stack": data.get("stack")}
    (device if _ran_on_cpu(data) else setting)["cores"] = machine.get("cores")
    losses, first_step = data.get("losses"), data.get("first_step", 1)
    return Recording(
        origin=origin,
        series=series,
        command=command,
        subject=subject,
        device=device,
        setting=setting,
        last_step=first_step + len(losses) - 1 if isinstance(losses, list) and type(first_step) is int else None,
    )


def _subject(data: Mapping[str, Any]) -> dict[str, Any]:
    """Return the subject as it was recorded, completed from the prediction where the file records less."""
    subject = dict(_mapping(data.get("subject")))
    if not subject or data.get("command") not in _PLANNED_COMMANDS:
        return subject
    implied = implied_subject(data.get("prediction"))
    if implied and isinstance(subject.get("lora"), str):  # some files of `measure` hold the whole record as text
        del subject["lora"]
    return implied | subject


def _mapping(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}


def _ran_on_cpu(data: Mapping[str, Any]) -> bool:
    cluster = data.get("cluster") or _mapping(data.get("prediction")).get("cluster")
    groups = _mapping(cluster).get("groups")
    return isinstance(groups, list) and all(
        _mapping(_mapping(group).get("device")).get("kind") != "gpu" for group in groups
    )


def _series(runs: object, path: str, origin: str, *, has_loss: bool = False) -> Series:
    """Read some runs. Where every run `has_loss`, a null one diverged: JSON has no NaN and no infinity."""
    if not isinstance(runs, list | tuple) or not runs:
        raise InputError(f"`{path}` in {origin} must be a list of one or more runs, not {shown(runs)}", _RECORD_HINT)
    if len(runs) > MAX_RUNS:
        raise InputError(f"{origin} has {len(runs):,} runs, past the limit of {MAX_RUNS:,}", "keep the newest ones")
    speeds, peaks, losses = [], [], []
    for index, run in enumerate(runs):
        place = f"{path}[{index}]"
        if not isinstance(run, Mapping):
            raise nonsense(place, origin, "an object with `tokens_per_second` and `peak_bytes`", run)
        speed = run.get("tokens_per_second")
        if not (is_number(speed) and SPEED_RANGE[0] <= speed <= SPEED_RANGE[1]):
            raise nonsense(f"{place}.tokens_per_second", origin, "a positive, finite number", speed)
        speeds.append(float(speed))
        peaks.append(_peaks(run.get("peak_bytes"), f"{place}.peak_bytes", origin))
        if len(peaks[-1]) != len(peaks[0]):
            wanted = f"a list of {len(peaks[0])}, one for each device as in the first run"
            raise nonsense(f"{place}.peak_bytes", origin, wanted, run.get("peak_bytes"))
        if (loss := run.get("loss")) is not None:  # NaN is no nonsense here: a run can diverge
            if not is_number(loss):
                raise nonsense(f"{place}.loss", origin, "a number", loss)
            losses.append(float(loss) if abs(loss) <= MAX_BYTES else math.inf)
        elif has_loss and "loss" in run:
            losses.append(math.inf)
    return Series(speeds=tuple(speeds), peaks=tuple(map(max, zip(*peaks, strict=True))), losses=tuple(losses))


def _peaks(value: Any, place: str, origin: str) -> list[float]:
    if value is None:
        return []
    sizes = list(value) if isinstance(value, list | tuple) else [value]
    if not sizes or not all(is_number(size) and (size == 0 or 1 <= size <= MAX_BYTES) for size in sizes):
        raise nonsense(place, origin, "a list of byte counts, one for each device", value)
    return sizes


def is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool)


def nonsense(place: str, origin: str, wanted: str, value: object) -> InputError:
    found = "but it is missing" if value is None else f"not {shown(value)}"
    return InputError(f"`{place}` in {origin} must be {wanted}, {found}", "mend that entry, or record the file again")
