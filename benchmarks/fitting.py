"""Fits a table of constants to measured runs, with groups of runs left out in turn. It needs scipy."""

import json
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

TYPICAL_ERROR = 0.1  # log errors beyond this count less and less, so outliers cannot steer the fit


class Table:
    """Constants with a `start` are fitted. The start is also a weak prior, so one that no run shows stays there.

    A `least` keeps a constant from beating the datasheet.
    """

    def __init__(self, file: Path, prior_weight: float) -> None:
        self.file, self.prior_weight = file, prior_weight
        self.entries = json.loads(file.read_text(encoding="utf-8"))
        self.names = [name for name, entry in self.entries.items() if "start" in entry]
        self.starts = np.array([self.entries[name]["start"] for name in self.names], dtype=float)

    def values(self, steps: np.ndarray) -> dict[str, float]:
        fitted = dict(zip(self.names, map(float, self.starts * np.exp(steps)), strict=True))
        return {name: entry["value"] for name, entry in self.entries.items()} | fitted

    def fit(self, log_errors: Callable[[dict[str, float]], np.ndarray], used: np.ndarray) -> np.ndarray:
        def residuals(steps: np.ndarray) -> np.ndarray:
            errors = log_errors(self.values(steps))[used]
            softened = errors * np.sqrt(2 / (1 + np.hypot(1, errors / TYPICAL_ERROR)))
            return np.concatenate([softened, self.prior_weight * steps])

        least = np.log([self.entries[name].get("least", 1e-30) for name in self.names] / self.starts)
        return least_squares(residuals, np.zeros(len(self.names)), bounds=(least, np.inf), ftol=1e-5).x

    def left_out(self, log_errors: Callable, used: np.ndarray, groups: Sequence[Hashable]) -> tuple[dict, dict]:
        """Return the constants fitted to all the used runs, and those fitted without each group."""
        without = {
            group: self.values(self.fit(log_errors, used & np.array([each != group for each in groups])))
            for group in dict.fromkeys(group for group, is_used in zip(groups, used, strict=True) if is_used)
        }
        return self.values(self.fit(log_errors, used)), without

    def write(self, values: dict[str, float]) -> None:
        entries = {name: entry | {"value": float(f"{values[name]:.3g}")} for name, entry in self.entries.items()}
        lines = (f"  {json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries.items())
        self.file.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


def score(log_errors: Sequence[float]) -> str:
    errors = np.abs(np.expm1(log_errors))
    return (
        f"{len(errors):6}{np.median(errors):8.1%}{np.quantile(errors, 0.9):8.1%}{np.expm1(np.median(log_errors)):+8.1%}"
    )


SCORE_HEADING = f"{'runs':>6}{'median':>8}{'p90':>8}{'bias':>8}"


def spread(log_errors: Sequence[float]) -> float:
    """Return the factor within which four runs in five lie."""
    return float(np.exp(np.quantile(np.abs(log_errors), 0.8)))
