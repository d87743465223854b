"""Runs every layout of the test suite that this machine has the GPUs for, over NCCL, beside a plain loop."""

import shardwise
from gpu_checks import card
from gpu_checks.checks.peaks import LLAMA
from gpu_checks.findings import finding, record
from shardwise import Settings
from tests.parallel.reference import assert_matches, expected, run_cases
from tests.parallel.test_axes import PLAIN
from tests.parallel.test_layouts import CASES as LAYOUTS

CASES = LAYOUTS | PLAIN
REHEARSED_EVERY = 6  # the suite runs them all on CPUs


def main() -> None:
    if card.count() == 1:
        record("layouts", "skipped", reason="there is one GPU")
        return
    for ranks in range(2, card.count() + 1):
        names = [name for name, case in CASES.items() if case.ranks == ranks]
        cases = {name: CASES[name] for name in names[:: REHEARSED_EVERY if card.REHEARSING else 1]}
        traces = run_cases(cases, card.KIND)
        for name, case in cases.items():
            with finding(name):
                assert_matches(traces[name], expected(case), gradients=1e-4, figures=1e-3)
    model, seq = (card.config_folder(LLAMA), 16) if card.REHEARSING else ("llama-3.2-1b", 2048)
    for shard in ("none", "full"):
        with finding(f"--dp {card.count()} --shard {shard}", "measured") as figures:
            settings = Settings(task="train", seq=seq, batch=1, dp=card.count(), shard=shard)
            done = shardwise.measure(model, settings, f"{card.count()}x{card.KIND}")
            assert done.prediction
            figures |= {"peak_bytes": max(done.runs[0].peak_bytes), "predicted_bytes": done.prediction.peak_bytes}
            figures |= {"step_s": done.runs[0].step_seconds, "predicted_step_s": done.prediction.step_seconds}


if __name__ == "__main__":
    main()
