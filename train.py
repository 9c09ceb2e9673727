"""Learn tasks one after another, and score them all.

    python train.py --tasks odinm13 --shot 1                       drawn phantoms
    python train.py --tasks scans/a,scans/b --out clinic           your own folders
    python train.py --tasks scans/c --out clinic --resume          one more, next month
    python train.py --tasks dr --method tore,linear --seed 0,5     a comparison

This file parses, calls and prints. The options are in support/options.py, the methods in
support/catalogue.py, and the loop in continual.py.
"""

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
    entries = [entry.strip() for entry in given.pop("method", "").split(",") if entry.strip()]
    entries, seeds = list(dict.fromkeys(entries)), parse_seeds(given.pop("seed", ""))
    comparing = len(entries) > 1 or len(seeds) > 1
    folder = Path(given.get("out") or default_folder(given, comparing)).expanduser()
    given["out"], before = str(folder), pool_stamp(folder)
    try:
        if comparing:
            table = compare(given, entries or [""], seeds or [0])
        else:
            given |= entry_options(entries[0]) if entries else {}
            table = report.closing_table(runs.run(given | ({"seed": seeds[0]} if seeds else {})))
    except KeyboardInterrupt:
        advice = f'Finished tasks are kept: repeat the command with --out "{folder}" --resume'
        if given.get("overwrite"):
            advice += " in place of --overwrite"
            if before and before == pool_stamp(folder):  # --resume would go on with the old run
                advice = f"{folder} still holds the old run: repeat the command as it is"
        raise KeyboardInterrupt(advice) from None
    print(f"\n{table}\nSaved in {folder}")


def pool_stamp(folder: Path) -> int | None:
    pool = folder / store.POOL
    return pool.stat().st_mtime_ns if pool.is_file() else None


def parse_seeds(text: str) -> list[int]:
    seeds = text.split(",") if text else []
    if not all(seed.strip().isdecimal() for seed in seeds):
        raise InputError(f"--seed {text}: give whole numbers from 0 up, such as 0 or 0,5,10")
    return list(dict.fromkeys(map(int, seeds)))


def default_folder(given: dict[str, Any], comparing: bool) -> Path:
    """The first free one of runs/NAME, runs/NAME-2, ...; to resume, the last one used."""
    name = given.get("tasks", "").lower()
    last = first = Path("runs", name if name in BENCHMARKS else "run")
    if comparing:  # always the same one, so that finished runs are found
        return first.with_name(f"{first.name}-comparison")
    for n in count(1):
        folder = first.with_name(f"{first.name}-{n}") if n > 1 else first
        if not folder.exists():
            break
        last = folder
    return last if given.get("resume") or given.get("overwrite") else folder


def main(argv: list[str] | None = None) -> None:
    with one_line_errors():
        train(argv)


if __name__ == "__main__":
    main()
