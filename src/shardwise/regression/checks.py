"""Judges each figure (speed, memory and loss) by its own rule."""

import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from statistics import NormalDist, fmean, median, stdev

from shardwise.regression.reading import Series
from shardwise.regression.shift import CONFIDENCE, MIN_RUNS, relative_shift
from shardwise.spec.commands.gate import Check, Verdict

# fairscale's benchmarks/pipe.py asserts a speed above the golden mean less three standard deviations.
SIGMAS = 3
_NORMAL_QUANTILE = NormalDist().inv_cdf((1 + CONFIDENCE) / 2)


def robust_speed(golden: Sequence[float], run: Sequence[float], tolerance: float) -> Check:
    """Judge speed by the Hodges-Lehmann shift. A verdict needs the whole interval on one side of the tolerance."""
    change, interval = relative_shift(golden, run)
    verdict: Verdict = "inconclusive"
    if interval is None:
        reason = f"too few runs ({len(golden)} golden, {len(run)} new): each side needs {MIN_RUNS}, and 10 is better"
    else:
        reason = f"{change:+.1%} ({CONFIDENCE:.0%} interval {interval[0]:+.1%} to {interval[1]:+.1%})"
        if interval[1] < -tolerance:
            verdict, reason = "regression", f"{reason}, past the tolerance of {_percent(tolerance)}"
        elif interval[0] >= -tolerance:
            verdict = "pass"
        else:
            reason += f" may or may not be past the tolerance of {_percent(tolerance)}; record more or quieter runs"
    return Check(
        figure="speed",
        verdict=verdict,
        golden=median(golden),
        run=median(run),
        change=change,
        interval=interval,
        confidence=CONFIDENCE if interval else None,
        limit=-tolerance,
        reason=reason,
    )


def sigma_speed(golden: Sequence[float], run: Sequence[float]) -> Check:
    old, new = fmean(golden), fmean(run)
    check = Check(figure="speed", verdict="inconclusive", golden=old, run=new, change=new / old - 1)
    if len(golden) < 2:
        return check.replace(reason="too few runs: one golden run has no standard deviation")
    floor = old - SIGMAS * stdev(golden)
    if floor <= 0:
        return check.replace(reason=f"too noisy: the golden mean is within {SIGMAS} standard deviations of zero")
    passed = new >= floor or math.isclose(new, floor)
    side, limit = "above" if passed else "below", floor / old - 1
    return check.replace(
        verdict="pass" if passed else "regression",
        limit=limit,
        reason=f"{check.change:+.1%}, {side} the golden mean less {SIGMAS} standard deviations ({limit:+.1%})",
    )


def memory(golden: Sequence[float], run: Sequence[float], tolerance: float) -> Iterator[Check]:
    """Check each device against its own golden peak, so growth on a small device cannot hide behind a full one."""
    if not golden or not run:
        side = "neither side has" if golden == run else f"the {'new' if golden else 'golden'} runs have no"
        yield Check(figure="memory", verdict="inconclusive", reason=f"{side} `peak_bytes`")
        return
    for device, (old, new) in enumerate(zip(golden, run, strict=True)):
        passed = new <= old or Fraction(new) < Fraction(old) * (1 + Fraction(str(tolerance)))
        change = new / old - 1 if old else None if new else 0.0
        growth = "up from nothing" if change is None else f"{change:+.1%}"
        yield Check(
            figure="memory",
            verdict="pass" if passed else "regression",
            device=device,
            golden=old,
            run=new,
            change=change,
            limit=tolerance,
            reason=growth if passed else f"{growth}, and it must grow by less than {_percent(tolerance)}",
        )


def final_loss(golden: Sequence[float], run: Sequence[float], tolerance: float) -> Check:
    """Compare the median losses, with room for the golden runs' spread: a loss that they reached is no regression."""
    old = median(golden)
    if not all(map(math.isfinite, run)):
        return Check(figure="loss", verdict="regression", golden=old, reason="not a finite number: the run diverged")
    new = median(run)
    ceiling = max(old + tolerance * abs(old), *golden)
    passed = new <= ceiling
    return Check(
        figure="loss",
        verdict="pass" if passed else "regression",
        golden=old,
        run=new,
        change=(new - old) / abs(old) if old else None,
        limit=(ceiling - old) / abs(old) if old else None,
        reason=f"{old:.4g} became {new:.4g}" + ("" if passed else f", above the limit of {ceiling:.4g}"),
    )


def _percent(fraction: float) -> str:
    return f"{fraction * 100:g}%"


def served(golden: Series, run: Series, tolerance: float) -> Iterator[Check]:
    """Judge a server's throughput and mean latencies. A latency regresses once its noise cannot explain the excess."""
    old, new = golden.speeds[0], run.speeds[0]
    reason = f"{new / old - 1:+.1%}" + (f", and {run.failed:,} requests failed" if run.failed > golden.failed else "")
    passed = new >= old * (1 - tolerance) and run.failed <= golden.failed
    verdict: Verdict = "pass" if passed else "regression"
    yield Check(
        figure="speed", verdict=verdict, golden=old, run=new, change=new / old - 1, limit=-tolerance, reason=reason
    )
    for name in (name for name in golden.latencies if name in run.latencies):
        (old, old_error), (new, new_error) = golden.latencies[name], run.latencies[name]
        change, noise = new / old - 1, _NORMAL_QUANTILE * math.hypot(old_error, new_error) / old
        yield Check(
            figure="latency",
            name=name.upper(),
            verdict="pass" if change <= tolerance else "regression" if change - noise > tolerance else "inconclusive",
            golden=old,
            run=new,
            change=change,
            interval=(change - noise, change + noise),
            confidence=CONFIDENCE,
            limit=tolerance,
            reason=f"{change:+.1%}, give or take {noise:.1%}, against a tolerance of {_percent(tolerance)}",
        )
