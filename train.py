"""Learn tasks one after another, and score them all.

    python train.py --tasks odinm13 --shot 1                       drawn phantoms
    python train.py --tasks scans/a,scans/b --out clinic           your own folders
    python train.py --tasks scans/c --out clinic --resume          one more, next month
    python train.py --tasks dr --method tore,linear --seed 0,5     a comparison

This file parses, calls and prints. The options are in support/options.py, the methods in
support/catalogue.py, and the loop in continual.py.
"""

import sys
from itertools import count
from pathlib import Path
from typing import Any

from support import report, runs, store
from support.benchmarks import BENCHMARKS
from support.catalogue import METHODS
from support.command import one_line_errors
from support.compare import compare, entry_options
from support.options import parse
from support.samples import InputError


def train(argv: list[str] | None = None) -> None:
    given = parse(argv, epilog=f"methods: {', '.join(METHODS)}")
    entries = list(dict.fromkeys(entry.strip() for entry in given.pop("method", "").split(",")))
    seeds = parse_seeds(given.pop("seed", ""))
    given.setdefault("out", str(default_folder(given)))
    try:
        if len(entries) > 1 or len(seeds) > 1:
            table = compare(given, entries, seeds or [0])
        else:
            given |= entry_options(entries[0]) if entries[0] else {}
            table = report.closing_table(runs.run(given | ({"seed": seeds[0]} if seeds else {})))
    except KeyboardInterrupt:
        again = f"--out {given['out']} --resume" + " in place of --overwrite" * (
            "overwrite" in given
        )
        print(
            f"\nStopped. Finished tasks are kept: repeat the command with {again}", file=sys.stderr
        )
        sys.exit(130)
    print(f"\n{table}\nSaved in {given['out']}")


def parse_seeds(text: str) -> list[int]:
    seeds = text.split(",") if text else []
    if not all(seed.strip().isdecimal() for seed in seeds):
        raise InputError(f"--seed {text}: give whole numbers from 0 up, such as 0 or 0,5,10")
    return list(dict.fromkeys(map(int, seeds)))


def default_folder(given: dict[str, Any]) -> Path:
    """The first free one of runs/NAME, runs/NAME-2, ...; to resume, the last one used."""
    name = given.get("tasks", "").lower()
    last = first = Path("runs", name if name in BENCHMARKS else "run")
    for n in count(1):
        folder = first.with_name(f"{first.name}-{n}") if n > 1 else first
        if not store.is_used(folder):
            break
        last = folder
    return last if given.get("resume") or given.get("overwrite") else folder


def main(argv: list[str] | None = None) -> None:
    with one_line_errors():
        train(argv)


if __name__ == "__main__":
    main()
