"""Predicted peaks and verdicts beside the published runs of today's trainers. No constant of memory is fitted to them.

    SHARDWISE_REFERENCE_DATA=DIR python benchmarks/published_memory.py [--list]

Where a source gives only the allocator's reserve or nvidia-smi's figure, that is an upper bound on the peak.
"""

import argparse
import os
import statistics
import tempfile
from collections import defaultdict

from published_runs import predicted, read_rows

GIB = 2**30


def skips_upcast(row: dict) -> bool:
    return "k-bit preparation was skipped" in row.get("caveat", "") and "peak_bytes" in row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--list", action="store_true", help="show each run")
    args, errors, found = parser.parse_args(), defaultdict(list), defaultdict(list)
    with tempfile.TemporaryDirectory() as home:
        os.environ["SHARDWISE_HOME"] = home
        for row in read_rows("trainers"):
            prediction = predicted(row)
            found["can be expressed"].append(prediction is not None)
            if skips_upcast(row):
                narrow = predicted(row | {"flags": f"{row['flags']} --upcast never"})
                errors["QLoRA, --upcast never"].append(narrow.peak_bytes / row["peak_bytes"] - 1)
            if prediction is None or row.get("caveat"):
                continue
            peak, measured, bound = prediction.peak_bytes, row.get("peak_bytes"), row.get("reserved_bytes")
            failed = bool(row.get("out_of_memory"))
            found["out of memory, and refused" if failed else "completed, and said to fit"].append(
                prediction.fits != failed
            )
            if measured:
                for name in (row["set"], "all"):
                    errors[name].append(peak / measured - 1)
            elif bound:
                found["peak is under the reserve"].append(peak <= bound)
            if args.list and (measured or bound or failed or not prediction.fits):
                sizes = " ".join(f"{(size or 0) / GIB:6.1f}" for size in (peak, measured, bound))
                print(f"{sizes} {'wrong' * (prediction.fits == failed):5} {row['model']} {row['flags']}")
    print(f"{'set':24}{'runs':>5}{'median':>8}{'worst':>8}")
    for name, each in sorted(errors.items(), key=lambda item: item[0] == "all"):
        print(f"{name:24}{len(each):5}{statistics.median(map(abs, each)):8.1%}{max(each, key=abs):+8.1%}")
    for name, each in found.items():
        print(f"{sum(each)} of {len(each)} {name}")


if __name__ == "__main__":
    main()
