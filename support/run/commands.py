"""What a command line asks for: one run or a comparison, and in which folder."""

import re
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from data import InputError
from support.command import printable
from support.options import in_scope
from support.run import report, store
from support.run.benchmarks import BENCHMARKS
from support.run.compare import Learn, compare, entry_options


def carry_out(given: dict[str, Any], learn: Learn) -> str:
    """Returns what to print at the end."""
    entries, seeds = _entries(given.get("method", "")), parse_seeds(given.get("seed", ""))
    comparing = len(entries) > 1 or len(seeds) > 1
    if comparing:
        given = {name: value for name, value in given.items() if name not in ("method", "seed")}
        given["out"] = str(Path(given.get("out") or default_folder(given, True)).expanduser())
    else:
        given = one_run(given)
    folder = Path(given["out"])
    before = pool_stamp(folder)
    try:
        if comparing:
            text, after = compare(given, entries or [""], seeds or [0], learn), ""
        else:
            results = learn(given)
            text, after = report.closing_table(results), f"\n{report.next_step(results)}"
    except KeyboardInterrupt:
        advice = f'Finished tasks are kept: repeat the command with --out "{folder}" --resume'
        if given.get("overwrite"):
            advice += " in place of --overwrite"
            if before and before == pool_stamp(folder):  # --resume would go on with the old run
                advice = f"{folder} still holds the old run: repeat the command as it is"
        raise KeyboardInterrupt(advice) from None
    return f"\n{text}\n\nSaved in {printable(str(folder))}{after}"


def one_run(given: dict[str, Any]) -> dict[str, Any]:
    """The options with their one method, seed and folder settled."""
    given = dict(given)
    method, seeds = given.pop("method", ""), parse_seeds(given.pop("seed", ""))
    entries = _entries(method) if isinstance(method, str) else [method]
    if len(entries) > 1 or len(seeds) > 1:
        raise InputError("fit takes one method and one seed; to compare, call it for each")
    if entries:
        given |= entry_options(entries[0]) if isinstance(method, str) else {"method": method}
    given |= {"seed": seeds[0]} if seeds else {}
    return given | {"out": str(Path(given.get("out") or default_folder(given, False)).expanduser())}


def _entries(text: str) -> list[str]:
    return list(dict.fromkeys(filter(None, re.split(r"\s*,\s*", text.strip()))))


def parse_seeds(text: str) -> list[int]:
    seeds = text.split(",") if text else []
    if not all(seed.strip().isdecimal() for seed in seeds):
        raise InputError(f"--seed {text}: give whole numbers from 0 up, such as 0 or 0,5,10")
    return list(dict.fromkeys(map(int, seeds)))


def pool_stamp(folder: Path) -> int | None:
    pool = folder / store.POOL
    return pool.stat().st_mtime_ns if pool.is_file() else None


def default_folder(given: dict[str, Any], comparing: bool) -> Path:
    """The first free one of runs/NAME, runs/NAME-2, ...

    --resume and --overwrite take the last that was made with these tasks, and never another.
    """
    name = given.get("tasks", "").lower()
    first = Path("runs", name if name in BENCHMARKS else "run")
    if comparing:  # always the same one, so that finished runs are found
        return first.with_name(f"{first.name}-comparison")
    if changes := [change for change in ("replace", "remove", "calibrate") if given.get(change)]:
        raise InputError(f"--{changes[0]} changes a stored run: name it with --out, add --resume")
    same = None
    for n in count(1):
        folder = first.with_name(f"{first.name}-{n}") if n > 1 else first
        if not folder.exists():
            break
        if (given.get("resume") or given.get("overwrite")) and _same_command(folder, given):
            same = folder
    return same or folder


def _same_command(folder: Path, given: dict[str, Any]) -> bool:
    if not store.is_used(folder):  # all that a kill in the first task leaves
        return True
    with suppress(InputError):
        stored = store.read_record(folder)["settings"]
        if not given.get("tasks"):  # nothing would be added
            return True
        settings = [name for name in given if name in in_scope("run") + in_scope("task")]
        if not isinstance(given.get("method"), str) or given["method"].endswith(".py"):
            settings = [name for name in settings if name != "method"]  # it is checked on opening
        names = ["tasks", "data", *(settings if given.get("resume") else [])]
        return all(stored.get(name) == given.get(name) for name in names)
    return False
