"""How long a save holds training up, in the background and blocking, in two real runs of the same model.

    python benchmarks/background_save.py [--quick] [--on DEVICES] [--folder DIR]

"Held" is the time for which no step runs. "Lost" adds what the steps lose to the writer beside them: the time of a
stretch of steps with a save, less that of one without. Give --folder to write to the disk that you care about.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import numpy as np
import torch

import shardwise

SAVES = 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="a model of 8 blocks")
    parser.add_argument("--on", help="as for `shardwise train`; default: one GPU, or the CPU")
    parser.add_argument("--folder", help="default: the temporary folder")
    args = parser.parse_args()
    gpu = torch.cuda.is_available() and "cpu" not in (args.on or "")
    every = 60 if gpu else 8  # long enough for one save to end before the next, as in any real run
    model = shardwise.ModelRef(name="smollm2-135m", overrides={"num_hidden_layers": 8} if args.quick else {})

    figures = {}
    for name, background in (("blocking", False), ("background", True)):
        with tempfile.TemporaryDirectory(dir=args.folder) as work:
            np.save(Path(work) / "ids.npy", np.random.default_rng(0).integers(0, 49152, 2**16))
            options = shardwise.TrainOptions(
                steps=every * (SAVES + 1), save_every=every, keep=1, background_save=background, from_scratch=True
            )
            result = shardwise.train(
                model,
                Path(work) / "ids.npy",
                Path(work) / "run",
                options,
                settings=shardwise.Settings(seq=2048 if gpu else 32, global_batch=8 if gpu else 2),
                on=args.on or (shardwise.Hardware(num_gpus=1) if gpu else "cpu"),
            )
            size = sum(file.stat().st_size for file in Path(result.checkpoint).iterdir())
        steps = result.runs[0].samples_seconds  # from the second step on
        held = statistics.median(result.save_seconds[:SAVES])
        slowed = sum(steps[every - 1 :]) / SAVES - every * statistics.median(steps[: every - 1])
        figures[name] = held, held + slowed

    print(f"A checkpoint of {size / 2**30:.2f} GiB, on {', '.join(result.machine.devices)}; {SAVES} saves each")
    print(f"{'':12}{'held, s':>9}{'ratio':>7}{'lost, s':>9}{'ratio':>7}")
    for name, (held, lost) in figures.items():
        ratios = held / figures["blocking"][0], lost / figures["blocking"][1]
        print(f"{name:12}{held:9.2f}{ratios[0]:7.2f}{lost:9.2f}{ratios[1]:7.2f}")


if __name__ == "__main__":
    main()
