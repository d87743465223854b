"""The verdict of `estimate` on published training runs that completed, and on those that ran out of memory.

SHARDWISE_REFERENCE_DATA=DIR python benchmarks/published_verdicts.py [--list]
"""

import argparse
import os
import tempfile
from collections import Counter

from published_runs import predicted, read_rows, stack_of


def verdict(row: dict) -> str:
    answer = predicted(row)
    if answer is None:
        return "not expressible"
    return "does not fit" if not answer.fits else "tight" if answer.tight else "fits"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--list", action="store_true", help="list the runs whose verdict is wrong")
    args = parser.parse_args()
    counts: Counter[tuple[str, str]] = Counter()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["SHARDWISE_HOME"] = folder
        for name in ("memory", "speed", "layouts", "trainers"):
            for row in read_rows(name):
                if "caveat" in row:
                    continue
                outcome, said = "out of memory" if row.get("out_of_memory") else "completed", verdict(row)
                counts[outcome, said] += 1
                counts[f"{outcome}: {stack_of(row['flags'])}", said] += 1
                if args.list and said in (("fits", "tight") if row.get("out_of_memory") else ("does not fit",)):
                    print(f"{outcome}, {said}: {name}/{row['set']} {row['model']} {row['flags']}")
    verdicts = ("fits", "tight", "does not fit", "not expressible")
    print(f"{'':28}" + "".join(f"{said:>17}" for said in verdicts))
    for outcome in sorted({outcome for outcome, _ in counts}):
        print(f"{outcome:28}" + "".join(f"{counts[outcome, said]:17}" for said in verdicts))


if __name__ == "__main__":
    main()
