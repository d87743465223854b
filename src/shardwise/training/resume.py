"""Decides what a resumed run keeps, what it may change with a warning, and what would make it another run."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shardwise.checkpoint.store.run_folder import RunFolder
from shardwise.checkpoint.store.saved_step import PLAN_FILE, STATE_FILE
from shardwise.spec.commands.training import RunState, TrainConfig, TrainOptions
from shardwise.spec.documents import read_document
from shardwise.spec.errors import InputError
from shardwise.spec.model import Model
from shardwise.spec.options import OnResume, flag_of, options_of
from shardwise.spec.plan import TrainingPlan
from shardwise.spec.plan_options import OPTIONS, stored_values
from shardwise.spec.record import Record
from shardwise.spec.settings import Settings

_INERT_CONFIG_KEYS = {"transformers_version", "_name_or_path", "architectures", "dtype", "torch_dtype", "use_cache"}


class Resumed(Record, frozen=True, kw_only=True):
    """This record describes the newest whole checkpoint of a run, from which it resumes."""

    path: str
    step: int
    plan: TrainingPlan
    state: RunState
    warnings: tuple[str, ...] = ()  # about newer ones that are damaged


def find_resumed(out: Path) -> Resumed:
    found = RunFolder(out).newest_whole()
    if found.step is None:
        raise InputError(
            f"{out} holds no checkpoint to resume", "check --out, or leave out --resume to start a new run"
        )
    path = found.step.path
    return Resumed(
        path=str(path),
        step=found.step.number,
        plan=read_document(path / PLAN_FILE, TrainingPlan, "plan", strict=True),
        state=read_document(path / STATE_FILE, RunState, "record of the run"),
        warnings=found.warnings,
    )


def kept_settings(plan: TrainingPlan) -> Settings:
    """Return what a resumed run keeps of its plan under another layout."""
    values = stored_values(plan.workload, plan)
    values["lora_targets"] = sorted(values["lora_targets"] or ()) or None  # their order means nothing
    return Settings(**{name: value for name, value in values.items() if OPTIONS[name].on_resume != "free"})


def _governed(record: type[Settings | TrainOptions], rule: OnResume) -> tuple[str, ...]:
    return tuple(name for name, option in options_of(record).items() if option.on_resume == rule)


def require_same_model(resumed: Resumed, model: Model) -> None:
    if model.id.fingerprint != resumed.plan.model.fingerprint:
        raise _another_run(
            resumed, f"it trains {resumed.plan.model.name}, and {model.id.name} has another architecture"
        )


def require_same_run(resumed: Resumed, plan: TrainingPlan, state: RunState) -> None:
    before, now = kept_settings(resumed.plan), kept_settings(plan)
    if now.seq != before.seq:  # the limit gives the same samples as the length that was planned for
        before = before.replace(seq=resumed.state.seq_limit or before.seq)
    faults = [
        *_differences(before, now, _governed(Settings, "refuse")),
        *_differences(resumed.state.recipe, state.recipe, _governed(TrainOptions, "refuse")),
    ]
    if state.data_digest != resumed.state.data_digest:
        faults.append(f"the tokens of {state.data} are not those that it trained on (then in {resumed.state.data})")
    if state.base_digest != resumed.state.base_digest and not faults:
        faults.append(f"its adapters were trained on other weights than those of {plan.model.name}")
    if faults:
        raise _another_run(resumed, "; ".join(faults))
    if state.recipe.steps < resumed.step:
        raise InputError(
            f"the run is at step {resumed.step} already, past --steps {state.recipe.steps}",
            f"--steps counts from the run's start: for so many more, say --steps {resumed.step + state.recipe.steps}",
        )


def changes(resumed: Resumed, plan: TrainingPlan, state: RunState) -> list[str]:
    """List the changes that make the rest of the run learn otherwise than it would have."""
    before, now = resumed.state, state
    options = _governed(TrainOptions, "warn") + (() if now.recipe.decay == "constant" else ("steps",))
    found = [
        *_differences(kept_settings(resumed.plan), kept_settings(plan), _governed(Settings, "warn")),
        *_differences(before.recipe, now.recipe, options),
    ]
    keys = (before.config.keys() & now.config.keys() | now.overrides.keys()) - _INERT_CONFIG_KEYS
    found += [
        f"the config's {key} was {before.config.get(key)} and is now {now.config.get(key)}"
        for key in sorted(keys)
        if before.config.get(key) != now.config.get(key)
    ]
    notes = [f"{change}: this changes what is learnt from step {resumed.step + 1} on" for change in found]
    if before.eval_digest and (before.eval_digest, before.recipe.eval_batches) != (
        now.eval_digest,
        now.recipe.eval_batches,
    ):
        notes.append("the validation data has changed: --keep now compares losses on different samples")
    return notes


def _differences(before: Settings | TrainConfig, now: Settings | TrainConfig, names: tuple[str, ...]) -> Iterator[str]:
    for name in names:
        if (old := getattr(before, name)) != (new := getattr(now, name)):
            yield f"{flag_of(name)} was {_spelt(old)} and is now {_spelt(new)}"


def _spelt(value: Any) -> str:
    return "not set" if value is None else ",".join(map(str, value)) if isinstance(value, tuple) else str(value)


def _another_run(resumed: Resumed, reason: str) -> InputError:
    return InputError(
        f"{Path(resumed.path).parent} holds another run: {reason}",
        f"resume it as it was; or start a new run from its weights, with {resumed.path} as MODEL and another --out",
    )
