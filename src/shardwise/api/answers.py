"""Puts a whole answer together: the prediction, with its limits, fixes, notes and choice of hardware."""

from shardwise.api.requests import wants_any
from shardwise.search.advice.any_gpu import MOST_SPREAD, fewest_cards, least_cards, option_of
from shardwise.search.advice.fixes import find_advice
from shardwise.search.advice.notes import annotated
from shardwise.search.estimator import Estimator, with_limits
from shardwise.search.request import Request, Solver
from shardwise.spec.errors import InputError
from shardwise.spec.plan import PlanResult, plan_of
from shardwise.spec.prediction import HardwareOption, Prediction


def estimate_of(request: Request, *, trace: bool = False) -> Prediction:
    solver = Estimator()
    request, options = _on_chosen_cards(request, solver)
    if trace or request.model.shape is None:
        from shardwise.api.traced import traced_estimate

        prediction = traced_estimate(request)
    else:
        prediction = with_limits(request, solver.predict(request))
        prediction = prediction.replace(fixes=find_advice(request, prediction, solver))
    return annotated(request, prediction.replace(options=options), searched=False)


def plan_result(request: Request, *, limits: bool = True) -> PlanResult:
    from shardwise.search.planner import Planner

    solver = Planner()
    request, options = _on_chosen_cards(request, Planner("quick"))
    if request.model.shape is None:
        from shardwise.api.traced import traced_plan

        prediction, alternatives = traced_plan(request)
    else:
        prediction, alternatives = solver.compare(request)
        if limits or not prediction.fits:
            prediction = prediction.replace(fixes=find_advice(request, prediction, solver))
        if limits and prediction.fits and prediction.placement:
            prediction = with_limits(request, prediction)
    if options:  # the first has now had the full search
        options = (option_of(request, prediction), *options[1:])
    prediction = annotated(request, prediction.replace(options=options), searched=True)
    return PlanResult(
        fits=prediction.fits,
        plan=plan_of(prediction),
        prediction=prediction,
        alternatives=alternatives,
        fixes=prediction.fixes,
    )


def _on_chosen_cards(request: Request, solver: Solver) -> tuple[Request, tuple[HardwareOption, ...]]:
    """Under `--on any`: the request on the smallest set-up that does the job, and the list of them all."""
    if not wants_any(request.hardware):
        return request, ()
    from shardwise.console import progress
    from shardwise.hardware.catalogue import catalogue

    if request.model.shape is None:
        raise InputError(
            f"--on any would need hundreds of traces of this {request.model.id.model_type} model",
            "ask with --on h100, and compare the peak with the cards of `shardwise hardware list`",
        )
    cards = sorted(catalogue(), key=lambda card: -card.memory_bytes)
    found: list[tuple[Request, HardwareOption]] = []
    slow = solver.searches and request.task == "train"
    with progress("Trying each card", len(cards), enabled=slow) as bar:
        for card in cards:  # a smaller card needs at least as many
            counts = range(found[-1][1].count, MOST_SPREAD * found[0][1].count + 1) if found else None
            sized = fewest_cards(request, card, solver, counts)
            if sized is None:
                break
            found.append((sized, option_of(sized, solver.predict(sized))))
            bar.advance(note=card.id)
    if not found:
        largest = request.changed(on=f"{least_cards(request)}x{cards[0].id}")
        return largest.replace(notes=("No number of any card does this job; this is the largest card",)), ()
    found.sort(key=lambda pair: (pair[1].count, pair[1].capacity_bytes, -(pair[1].tokens_per_second or 0)))
    return found[0][0], tuple(option for _, option in found)
