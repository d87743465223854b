"""Drives a run from the launching process: checks the inputs, starts the ranks, logs metrics, exports the model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from shardwise.checkpoint.lora.origin import weights_digest
from shardwise.checkpoint.store.run_folder import RunFolder
from shardwise.checkpoint.store.saved_step import PLAN_FILE, STATE_FILE, SavedStep
from shardwise.checkpoint.weights import open_weights
from shardwise.console import progress, say, warn
from shardwise.cost.timing.throughput import mfu_warnings
from shardwise.engine.build import EngineConfig
from shardwise.hardware.host import find_host
from shardwise.launcher.launch import LaunchConfig, is_main, launch
from shardwise.launcher.rank_zero import on_rank_zero
from shardwise.modeling.packing import shape_packs
from shardwise.regression.subject import subject_of
from shardwise.report.data import short_form
from shardwise.report.phrases import describe_setup
from shardwise.spec.commands.data import DataSummary
from shardwise.spec.commands.training import RunState, TrainConfig, TrainOptions, TrainResult, Validation
from shardwise.spec.documents import to_json
from shardwise.spec.engine import Tuning
from shardwise.spec.errors import InputError
from shardwise.spec.measurement import Run
from shardwise.spec.plan import PreparedRun, TrainingPlan
from shardwise.spec.record import Record
from shardwise.spec.streams import guarded_streams
from shardwise.spec.units import GiB
from shardwise.training.config import resolve_train_config
from shardwise.training.datasets import DataRequest, RunData, read_data
from shardwise.training.events import Saving, Stepped
from shardwise.training.inputs import Inputs
from shardwise.training.loop import Outcome, RankTask, run_rank
from shardwise.training.metrics import open_metrics
from shardwise.training.out_folder import check_fixed_names, check_run_names, earlier_model
from shardwise.training.resume import Resumed, changes, require_same_run
from shardwise.training.throughput import throughput, timed_steps

# Both are assumed. Free RAM is read before the ranks start, and each then loads torch, CUDA and NCCL.
GPU_RANK_HOST_BYTES = 2 * GiB
BACKGROUND_SAVE_RAM_SHARE = 0.8  # the rest is for the file's pages until they reach the disk, and for other programs


class TrainingRequest(Record, frozen=True, kw_only=True):
    """A training request holds the checked arguments of `train`."""

    prepared: PreparedRun
    data: Sequence[str]
    out: Path
    options: TrainOptions
    resumed: Resumed | None
    read: tuple[Inputs, RunData] | None = None  # if the data was read in order to plan

    @property
    def plan(self) -> TrainingPlan:
        assert isinstance(self.prepared.plan, TrainingPlan)
        return self.prepared.plan

    @property
    def first_step(self) -> int:
        return self.resumed.step + 1 if self.resumed else 1


@guarded_streams()
def run_training(request: TrainingRequest) -> TrainResult:
    """Train, and export the model if the run finishes. The caller holds the lock on the run's folder."""
    out, adapters = request.out, request.plan.workload.lora is not None
    is_known = request.resumed is not None or _lends_tokenizer(out, request.options)
    on_rank_zero(lambda: check_fixed_names(out, adapters=adapters, is_known=is_known))
    task, notes = _rank_task(request)
    steps = range(request.first_step, task.recipe.steps + 1)
    on_rank_zero(lambda: check_run_names(out, task.assets, steps))
    earlier = earlier_model(out) if steps and is_main() else None
    if earlier:  # said now, as a kill or a failure leaves no chance to
        say(f"Until this run finishes, {earlier}")
    result = _result(request, task, _train(request, task) if steps else [], notes)
    if result.finished and result.checkpoint and is_main():
        with progress(f"Writing the model to {out}"):
            RunFolder(out).export(SavedStep(Path(result.checkpoint)))
    elif earlier:
        note = f"{earlier}. `--resume --steps {result.last_step}` replaces it with that of step {result.last_step}"
        warn(note)
        return result.replace(notes=(*result.notes, note))
    return result


def check_new_folder(out: Path, options: TrainOptions, *, adapters: bool) -> None:
    """Refuse a folder that a new run could not use, without making one."""
    if out.exists():
        with RunFolder(out).claim(resume=False):
            check_fixed_names(out, adapters=adapters, is_known=_lends_tokenizer(out, options))


def _lends_tokenizer(out: Path, options: TrainOptions) -> bool:
    return options.tokenizer is not None and Path(options.tokenizer).expanduser().resolve() == out.resolve()


def _rank_task(request: TrainingRequest) -> tuple[RankTask, list[str]]:
    """Build the ranks' task, and return it with the warnings that the user should see."""
    options, resumed, plan, model = request.options, request.resumed, request.plan, request.prepared.model
    before = resumed.state if resumed else None
    tokenizer = options.tokenizer or (resumed.path if resumed and resumed.state.other_tokenizer else None)
    inputs, data = request.read or (Inputs(model, tokenizer), None)
    weights, seq = _starting_weights(request, inputs), plan.workload.seq
    data = data or read_data(DataRequest(request.data, options, request.out, before), inputs, seq, examples=1)
    limit = before.seq_limit if before else data.summary.seq
    corpus, eval_corpus = data.corpus, data.eval_corpus
    recipe = resolve_train_config(options, plan, data.summary.samples, before.recipe if before else None)
    base = weights if plan.workload.lora and weights != "random" else None
    state = RunState(
        recipe=recipe,
        data=corpus.names,
        data_digest=corpus.digest,
        data_rules=data.rules,
        seq_limit=None if limit == seq else limit,
        eval_data=data.eval_names,
        eval_digest=eval_corpus.digest if eval_corpus else None,
        base_digest=weights_digest(open_weights(base, verify=False)) if base else None,
        other_tokenizer=tokenizer is not None,
        config=model.config,
        overrides=model.overrides,
    )
    notes = data.summary.warnings
    if plan.workload.lora and recipe.from_scratch:
        notes.append("the adapters sit on random weights that are not saved, so nothing can load them but --resume")
    if resumed:
        require_same_run(resumed, plan, state)
        notes += changes(resumed, plan, state)
    if recipe.isolate_documents:
        _require_isolation(request, data, inputs)
    if is_main():
        for note in notes:
            warn(note)
        _announce(request, recipe, data.summary)

    task = RankTask(
        setup=EngineConfig(
            model=model,
            workload=plan.workload,
            layout=plan.layout,
            tuning=_tuning(recipe),
            weights=weights,
            folder=inputs.folder,
        ),
        recipe=recipe,
        corpus=corpus,
        eval_corpus=eval_corpus,
        out=request.out.resolve(),
        assets=inputs.assets(data.stop_ids) | {PLAN_FILE: to_json(plan).encode(), STATE_FILE: to_json(state).encode()},
        base_model=inputs.lasting_name,
        resume_from=Path(resumed.path).resolve() if resumed else None,
        background_save=_has_room_for_copy(request) if recipe.background_save is None else recipe.background_save,
        end_ids=tuple(inputs.end_ids) if recipe.isolate_documents else None,
    )
    return task, [*(resumed.warnings if resumed else ()), *notes]


def _require_isolation(request: TrainingRequest, data: RunData, inputs: Inputs) -> None:
    model, stack = request.prepared.model, request.plan.workload.facts
    if not stack.packs_sequences:
        raise InputError(f"the {stack.name} stack cannot keep documents apart", "use --stack shardwise")
    if not shape_packs(model.shape):
        raise InputError(
            f"{model.id.model_type} cannot keep documents apart, as its layers do not take their boundaries",
            "leave out --isolate-documents",
        )
    if not inputs.end_ids and any(corpus and corpus.id_files for corpus in (data.corpus, data.eval_corpus)):
        raise InputError(
            f"in token ids a document ends at the model's end id, and {model.id.name} has none",
            "name it with --set eos_token_id=N, or leave out --isolate-documents",
        )


def _starting_weights(request: TrainingRequest, inputs: Inputs) -> Path | Literal["random"]:
    resumed = request.resumed
    if resumed and not request.plan.workload.lora:
        return Path(resumed.path).resolve()
    from_scratch = resumed.state.recipe.from_scratch if resumed else request.options.from_scratch
    return "random" if from_scratch else inputs.weights().absolute()


def _tuning(recipe: TrainConfig) -> Tuning:
    shared = set(Tuning.__struct_fields__) & set(TrainConfig.__struct_fields__)
    return Tuning(**{name: getattr(recipe, name) for name in shared})


def _has_room_for_copy(request: TrainingRequest) -> bool:
    """Say whether RAM has room for the state that a background save copies, lest it cost a run that barely fits."""
    device, plan = request.prepared.prediction.tightest, request.plan
    copy_bytes = device.state["optimizer"] + device.state["gradients" if plan.workload.lora else "weights"]
    if plan.cluster.compute_kind == "cpu":
        return copy_bytes <= device.spare_bytes
    ranks_here = min(plan.ranks, plan.cluster.gpus_per_node)
    return (copy_bytes + GPU_RANK_HOST_BYTES) * ranks_here <= BACKGROUND_SAVE_RAM_SHARE * find_host().free_bytes


def _announce(request: TrainingRequest, recipe: TrainConfig, data: DataSummary) -> None:
    plan, samples = request.plan, data.samples
    if request.resumed:
        say(f"Resuming from {request.resumed.path}")
    say(f"Set-up: {describe_setup(request.prepared.prediction)}")
    for line in short_form(data):
        say(line)
    epochs = recipe.steps * plan.global_batch / samples
    up_to = "up to " if data.conversations or data.seq != plan.workload.seq else ""
    say(f"Samples: {samples:,} of {up_to}{plan.workload.seq:,} tokens, {plan.global_batch:,} a step")
    say(f"Steps: {recipe.steps:,} ({epochs:,.2f} epochs) at a learning rate of {recipe.lr:g}")


def _train(request: TrainingRequest, task: RankTask) -> list[Outcome]:
    ranks = LaunchConfig(count=request.plan.ranks, kind=request.plan.cluster.compute_kind, graceful=True)
    if not is_main():
        return launch(run_rank, task, ranks=ranks)
    with open_metrics(request.out, request.first_step, task.recipe, request.prepared.prediction) as metrics:
        return launch(run_rank, task, ranks=ranks, on_event=metrics.record)


def _result(request: TrainingRequest, task: RankTask, outcomes: list[Outcome], notes: list[str]) -> TrainResult:
    plan, prediction = request.plan, request.prepared.prediction
    events = outcomes[0].events if outcomes else ()
    steps = [event for event in events if isinstance(event, Stepped)]
    last_step = request.first_step + len(steps) - 1
    checkpoint = outcomes[0].checkpoint if outcomes else task.resume_from
    result = TrainResult(
        command="train",
        subject=subject_of(plan),
        runs=(),
        prediction=prediction,
        notes=tuple(notes),
        first_step=request.first_step,
        losses=tuple(step.loss for step in steps),
        grad_norms=tuple(step.grad_norm for step in steps),
        learning_rates=tuple(step.lr for step in steps),
        validations=tuple(event for event in events if isinstance(event, Validation)),
        steps=task.recipe.steps,
        finished=last_step == task.recipe.steps,
        out=str(request.out),
        checkpoint=str(request.out / checkpoint.name) if checkpoint else None,
        save_seconds=tuple(event.held_seconds for event in events if isinstance(event, Saving)),
    )
    if not steps:
        return result
    timed = timed_steps(steps)
    speed = throughput(timed, prediction)
    run = Run(
        tokens_per_second=speed.tokens_per_second,
        peak_bytes=tuple(outcome.peak_bytes for outcome in outcomes),
        loss=steps[-1].loss,
        step_seconds=speed.step_seconds,
        samples_seconds=tuple(step.seconds for step in timed),
        phases=tuple(outcome.phases for outcome in outcomes),
    )
    if not timed[0].typical:
        notes = [*notes, "the speed is that of a step that was warming up and being metered: take more for a true one"]
    if skipped := sum(step.grad_norm is None for step in steps):
        notes = [*notes, f"{skipped} of {len(steps)} steps overflowed in fp16 and were skipped, as the loss scale fell"]
    return result.replace(
        runs=(run,),
        machine=outcomes[0].machine.replace(devices=tuple(outcome.machine.devices[0] for outcome in outcomes)),
        notes=(*notes, *(note.text for note in mfu_warnings(speed.mfu))),
        real_tokens_per_second=speed.real_tokens_per_second,
        mfu=speed.mfu,
    )
