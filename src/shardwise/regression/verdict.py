"""Decides whether two recordings can be compared, and joins the checks into one verdict."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from shardwise.regression import checks
from shardwise.regression.reading import Recording, Series
from shardwise.spec.commands.gate import Check, Difference, GateResult, GateRules, Verdict
from shardwise.spec.errors import InputError

_WORST_FIRST: tuple[Verdict, ...] = ("regression", "inconclusive", "pass")
_NAMED_IN_SUMMARY = 3
_UNSET_IF_ABSENT = ("lora", "quantize")  # some files of `train` leave these out where they are not set


def judge(golden: Recording, run: Recording, rules: GateRules) -> GateResult:
    devices = _differing(golden.device, run.device)
    changes = (*(devices if rules.any_device else ()), *_differing(golden.setting, run.setting))
    differences = (*_other_subject(golden, run), *(() if rules.any_device else devices))
    if differences := differences or tuple(_other_runs(golden, run)):
        named = [f"{item.name} was {item.golden} and is {item.run}" for item in differences]
        return GateResult(
            verdict="not-comparable", summary=_listed(named), differences=differences, changes=changes, rules=rules
        )

    notes = [f"Mode {mode} has no golden runs." for mode in run.series if mode and mode not in golden.series]
    if uncompared := sorted(_one_sided(golden, run).difference(_UNSET_IF_ABSENT)):
        notes.append(f"Only one side records {', '.join(uncompared)}, so the two may differ in that.")
    same_steps = None in (golden.last_step, run.last_step) or golden.last_step == run.last_step
    found: list[Check] = []
    for mode, old in golden.series.items():
        new = run.series[mode]
        with_loss = "loss" in rules.only and bool(old.losses and new.losses)
        if with_loss and not all(map(math.isfinite, old.losses)):
            raise InputError(f"{golden.origin} has a loss that is not finite", "record a run that does not diverge")
        if with_loss and not same_steps:
            notes.append(f"Loss is not compared: the runs end at steps {golden.last_step} and {run.last_step}.")
        elif "loss" in rules.only and bool(old.losses) != bool(new.losses):
            notes.append("Loss is not compared: only one side has it.")
        found += [check.replace(mode=mode) for check in _checks(old, new, rules, with_loss and same_steps)]
    if not found:
        reason = f"the two sides have no {' or '.join(rules.only)} to compare"
        return GateResult(verdict="inconclusive", summary=reason, changes=changes, notes=tuple(notes), rules=rules)

    verdict = next(verdict for verdict in _WORST_FIRST if any(check.verdict == verdict for check in found))
    return GateResult(
        verdict=verdict,
        summary=_summary(verdict, found),
        checks=tuple(found),
        changes=changes,
        notes=tuple(dict.fromkeys(notes)),
        rules=rules,
    )


def _checks(golden: Series, run: Series, rules: GateRules, with_loss: bool) -> Iterator[Check]:
    if "speed" in rules.only and golden.latencies:
        yield from checks.served(golden, run, rules.tolerance)
    elif "speed" in rules.only and rules.rule == "sigma":
        yield checks.sigma_speed(golden.speeds, run.speeds)
    elif "speed" in rules.only:
        yield checks.robust_speed(golden.speeds, run.speeds, rules.tolerance)
    if "memory" in rules.only and (golden.peaks or run.peaks):
        yield from checks.memory(golden.peaks, run.peaks, rules.memory_tolerance)
    if with_loss:
        yield checks.final_loss(golden.losses, run.losses, rules.loss_tolerance)


def _other_subject(golden: Recording, run: Recording) -> list[Difference]:
    if commands := _differing({"command": golden.command}, {"command": run.command}):
        return commands
    if not (golden.subject and run.subject):  # a file with nothing but runs makes no claim
        return []
    # A setting that only one side knows of came with a later version, and is no claim of the other.
    both = [
        name for name in golden.subject | run.subject if name in _UNSET_IF_ABSENT or name not in _one_sided(golden, run)
    ]
    pairs = {name: (golden.subject.get(name), run.subject.get(name)) for name in both}
    return [
        Difference(name=name, golden=_text(old), run=_text(new)) for name, (old, new) in pairs.items() if old != new
    ]


def _one_sided(golden: Recording, run: Recording) -> set[str]:
    return golden.subject.keys() ^ run.subject.keys() if golden.subject and run.subject else set()


def _other_runs(golden: Recording, run: Recording) -> Iterator[Difference]:
    if not golden.series.keys() <= run.series.keys():
        old_modes, new_modes = (", ".join(filter(None, side.series)) or "none" for side in (golden, run))
        yield Difference(name="modes", golden=old_modes, run=new_modes)
        return
    for mode, old in golden.series.items():
        new = run.series[mode]
        if old.peaks and new.peaks and len(old.peaks) != len(new.peaks):
            name = "the number of devices" + (f" in {mode}" if mode else "")
            yield Difference(name=name, golden=str(len(old.peaks)), run=str(len(new.peaks)))


def _differing(golden: Mapping[str, Any], run: Mapping[str, Any]) -> list[Difference]:
    """List the differences among the things that both sides recorded."""
    return [
        Difference(name=name, golden=_text(value), run=_text(run[name]))
        for name, value in golden.items()
        if value and run.get(name) and value != run[name]
    ]


def _text(value: object) -> str:
    if isinstance(value, list | tuple):
        return ", ".join(
            name if count == 1 else f"{count} × {name}" for name, count in Counter(map(str, value)).items()
        )
    return "none" if value is None else str(value)


def _summary(verdict: Verdict, found: list[Check]) -> str:
    if verdict != "pass":
        return _listed([f"{check.label}: {check.reason}" for check in found if check.verdict == verdict])
    *others, last = dict.fromkeys(check.figure for check in found)
    return f"no regression in {', '.join(others)}{' or ' if others else ''}{last}"


def _listed(items: list[str]) -> str:
    more = len(items) - _NAMED_IN_SUMMARY
    return "; ".join(items[:_NAMED_IN_SUMMARY]) + (f"; and {more} more" if more > 0 else "")
