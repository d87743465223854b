"""Puts a whole answer together: the prediction, with its limits, fixes, notes and choice of hardware."""

from shardwise.api.plan_files import check_flags, check_model, settings_in
from shardwise.api.predictors import predictor_for
from shardwise.api.requests import wants_any
from shardwise.cost.predictor import predict
from shardwise.hardware.cluster import describe
from shardwise.hardware.rates import with_known_rates
from shardwise.search.advice.any_gpu import option_of, smallest_setups
from shardwise.search.advice.fixes import find_advice, find_fixes
from shardwise.search.advice.limits import with_limits
from shardwise.search.advice.notes import annotated
from shardwise.search.defaults import least_devices
from shardwise.search.estimator import Estimator, described_layout
from shardwise.search.request import Request, Solver
from shardwise.search.validity.layout import placement_problems, require_valid
from shardwise.search.validity.problem import raise_first
from shardwise.search.validity.runnable import length_problems, unsupported_layout, unsupported_workload
from shardwise.spec.errors import InputError
from shardwise.spec.layout import Layout
from shardwise.spec.model import Model
from shardwise.spec.notes import assumption
from shardwise.spec.plan import Alternative, Plan, PlanResult, Reason, TrainingPlan, plan_of
from shardwise.spec.prediction import HardwareOption, Prediction
from shardwise.spec.settings import Hardware, Settings


def estimate_of(request: Request, *, trace: bool = False) -> Prediction:
    request, options = _on_chosen_cards(request, Estimator())
    if request.workload.facts.engine_limits:
        _require_engine_runs(request)
    with predictor_for(request.model, trace=trace) as predictor:
        solver = Estimator(predictor)
        prediction = solver.predict(request)
    if predictor.QUICK:
        prediction = with_limits(request, prediction)
        prediction = prediction.replace(fixes=find_advice(request, prediction, solver))
    return annotated(request, prediction.replace(options=options), searched=False)


def _require_engine_runs(request: Request) -> None:
    model, workload = request.model, request.workload
    raise_first(unsupported_workload(model, workload, request.cluster, tp=request.settings.tp or 1))
    raise_first(length_problems(model, workload))
    if request.task == "train":
        raise_first(unsupported_layout(model, workload, described_layout(request)))


def plan_result(request: Request, *, limits: bool = True) -> PlanResult:
    from shardwise.search.layouts.shortlist import first_that_fits
    from shardwise.search.planner import Planner

    solver = Planner()
    request, options = _on_chosen_cards(request, Planner("quick"))
    alternatives: tuple[Alternative, ...] = ()
    reasons: tuple[Reason, ...] = ()
    with predictor_for(request.model) as predictor:
        if predictor.QUICK:
            prediction, alternatives, reasons = solver.compare(request)
        elif request.task == "train":
            prediction, alternatives = first_that_fits(request, predictor)
        else:
            prediction = Estimator(predictor).predict(request)
    if predictor.QUICK and (limits or prediction.tight or not prediction.fits):
        prediction = prediction.replace(fixes=find_advice(request, prediction, solver))
    if predictor.QUICK and limits and prediction.fits and prediction.placement:
        prediction = with_limits(request, prediction)
    if options:  # the first has now had the full search
        options = (option_of(request, prediction), *options[1:])
    prediction = annotated(request, prediction.replace(options=options), searched=True)
    return PlanResult(
        fits=prediction.fits,
        plan=plan_of(prediction),
        prediction=prediction,
        alternatives=alternatives,
        reasons=reasons,
        fixes=prediction.fixes,
    )


def planned_request(plan: Plan, model: Model, settings: Settings, hardware: Hardware) -> Request:
    """Rebuild the request that a plan answers. Raise if the model or a flag contradicts the plan."""
    check_model(plan.model, model.id)
    check_flags(plan, model, settings, hardware)
    held = settings_in(plan).replace(tokens=settings.tokens, price=settings.price)
    return Request(
        model=model.replace(defaults={}),
        asked=held,
        settings=held,
        task=plan.workload.task,
        hardware=hardware.replace(on=describe(plan.cluster), num_gpus=None),
        cluster=with_known_rates(plan.cluster),
    )


def planned_prediction(request: Request, plan: Plan, *, trace: bool = False, to_run: bool = False) -> Prediction:
    """Predict the plan's layout or placement under the request's workload and devices."""
    model, workload, cluster = request.model, request.workload, request.cluster
    split = plan.layout if isinstance(plan, TrainingPlan) else plan.placement.replace(batch=request.settings.batch)
    if isinstance(split, Layout):
        require_valid(model, workload, split, cluster, to_run=to_run)
    else:
        raise_first(placement_problems(model, workload, split.tp, cluster))
    with predictor_for(model, trace=trace) as predictor:
        prediction = predict(predictor, model, workload, split, cluster)
    if predictor.QUICK and (prediction.tight or not prediction.fits):
        prediction = prediction.replace(fixes=find_fixes(request, prediction, Estimator()))
    return annotated(request, prediction, searched=False)


def _on_chosen_cards(request: Request, solver: Solver) -> tuple[Request, tuple[HardwareOption, ...]]:
    """Resolve `--on any`: return the request on the smallest set-up that suffices, and all such set-ups."""
    if not wants_any(request.hardware):
        return request, ()
    from shardwise.console import progress
    from shardwise.hardware.catalogue import catalogue

    if request.model.shape is None:
        raise InputError(
            f"--on any would need hundreds of traces of this {request.model.id.model_type} model",
            "ask with --on h100, and compare the peak with the cards of `shardwise hardware list`",
        )
    cards = sorted((card for card in catalogue() if card.scales), key=lambda card: -card.memory_bytes)
    with progress("Trying each card", len(cards), enabled=solver.searches and request.task == "train") as bar:
        found = list(smallest_setups(request, cards, solver, lambda card: bar.advance(note=card.id)))
    if not found:
        largest = request.changed(on=f"{least_devices(request.settings, request.task)}x{cards[0].id}")
        note = assumption("no-card-fits", "No number of any card does this job; this is the largest card")
        return largest.replace(notes=(note,)), ()
    found.sort(key=lambda pair: (pair[1].count, pair[1].capacity_bytes, -(pair[1].tokens_per_second or 0)))
    return found[0][0], tuple(option for _, option in found)
