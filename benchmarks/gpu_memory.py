"""Predicted and traced peaks beside `torch.cuda.max_memory_allocated`, on this machine's first GPU.

    python benchmarks/gpu_memory.py [--quick] [-o gpu-memory.json]

The peaks are saved with the hardware and the versions. Models are random, and nothing is downloaded.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from shardwise.meter.machine import describe_machine
from shardwise.spec.documents import write_document
from shardwise.spec.files import check_writable
from tests.gpu.cases import CASES, TOLERANCE, compare

QUICK_CASES = 5


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help=f"the first {QUICK_CASES} cases")
    parser.add_argument("-o", "--output", default="gpu-memory.json")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        print("Skipped: there is no CUDA device.")
        return 0
    check_writable(args.output)
    machine, rows = describe_machine(["cuda:0"]), []
    print(f"{machine.devices[0]}, {machine.versions}\n{'':32}{'measured':>12}{'predicted':>11}{'traced':>9}")
    for name in list(CASES)[: QUICK_CASES if args.quick else None]:
        with tempfile.TemporaryDirectory() as folder:
            peaks = compare(name, Path(folder))
        errors = {way: peaks[way] / peaks["measured"] - 1 for way in ("predicted", "traced")}
        rows.append({"name": name, "config": CASES[name][0], "settings": CASES[name][1], **peaks, "errors": errors})
        write_document(args.output, {"machine": machine, "cases": rows})
        print(f"{name:32}{peaks['measured'] / 2**20:8,.0f} MiB{errors['predicted']:+11.1%}{errors['traced']:+9.1%}")
    worst = max(abs(error) for row in rows for error in row["errors"].values())
    print(f"Worst error {worst:.1%}, against a target of {TOLERANCE:.0%}. Saved to {args.output}.")
    return int(worst > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
