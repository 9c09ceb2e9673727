"""Several methods and seeds in one command, on shared trunk features.

Each run's folder is named after a hash of its code, options and data. A finished run is therefore
skipped, an interrupted one resumes, and a change to any of the three starts a new one.
"""

import csv
import hashlib
import io
import json
import re
import statistics
from pathlib import Path
from typing import Any

import metrics
from support import plots, report, runs, scoring, store
from support.cache import Trunk
from support.catalogue import find_method
from support.options import Options, flag, in_scope, parse
from support.outputs import as_text
from support.samples import InputError, Kind
from support.store import Record

_ROOT = Path(__file__).parents[1]
_CORE = (
    "classifier continual data dpa glip_mini ipg losses methods metrics plus recursion transformer"
)


def entry_options(entry: str) -> dict[str, Any]:
    """ "idpa:ipg=off:lr=0.03" -> its options."""
    name, *changes = entry.split(":")
    find_method(name)
    options = parse(
        [flag(change.partition("=")[0]) + "=" + change.partition("=")[2] for change in changes]
    )
    if wrong := options.keys() & {"seed", "method", *in_scope("command")} - {"precision"}:
        raise InputError(f"--method {entry}: {flag(min(wrong))} cannot differ between entries")
    return options | {"method": name}


def code_hash() -> str:
    files = [_ROOT / f"{name}.py" for name in _CORE.split()]
    files += sorted([*_ROOT.glob("baselines/*.py"), *_ROOT.glob("support/*.py")])
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


def compare(given: dict[str, Any], entries: list[str], seeds: list[int]) -> str:
    """Run every entry with every seed, save the table and figures, and return the table."""
    folder = Path(given["out"])
    if (folder / store.POOL).exists() or "replace" in given or "remove" in given:
        raise InputError(f"{folder}: a comparison needs a folder of its own, and changes no run")
    changes = {entry: entry_options(entry) for entry in entries if entry}
    if len({options["method"] for options in changes.values()}) > 1:
        given = {"vocabulary": "seen"} | given  # those that share weights have no other choice
    trunks: dict[Any, Trunk] = {}

    def shared_trunk(kind: Kind, options: Options, top: int) -> Trunk:
        key = (top, options.backbone, options.precision)
        if key not in trunks:
            trunks.clear()  # one backbone and one cache at a time
            trunks[key] = runs.new_trunk(kind, options, top)
        return trunks[key]

    results: dict[str, list[Record]] = {}
    with store.locked(folder):
        for seed in seeds:
            for entry in entries:
                options = given | changes.get(entry, {}) | {"seed": seed}
                found = _run_or_reuse(folder, entry, options, changes, shared_trunk)
                results.setdefault(entry or found["settings"]["method"], []).append(found)
        return _save(folder, results)


def _run_or_reuse(
    folder: Path, entry: str, given: dict[str, Any], changes: Record, make_trunk: runs.MakeTrunk
) -> Record:
    tasks = runs.load_tasks(Options(**given), None)
    for options in changes.values():
        find_method(options["method"], tasks[0].kind)
    ignored = {"out", "resume", "overwrite", "cache_mb", "data", "tasks"}
    settings = sorted(item for item in given.items() if item[0] not in ignored)
    data = [(task.name, task.origin["train"], task.origin["test"]) for task in tasks]
    weights = [p.stat().st_mtime for p in Path(given.get("weights", "")).glob("model.safetensors")]
    stamp = hashlib.sha256(repr((code_hash(), settings, data, weights)).encode()).hexdigest()[:8]
    name = re.sub(r"[^\w+.=-]", "_", entry or "default")
    out, again = folder / f"{name}-seed{given['seed']}-{stamp}", bool(given.get("overwrite"))
    if (out / store.RESULTS).exists() and not again:
        finished = json.loads((out / store.RESULTS).read_bytes())
        if len(finished["tasks"]) == len(tasks):
            print(f"{out.name}: finished earlier, skipped")
            return finished
    return runs.run(given | {"out": str(out), "resume": not again}, make_trunk, tasks)


def _spread(values: list[float | None]) -> tuple[float | None, float | None]:
    known = [value for value in values if value is not None]
    return (
        statistics.mean(known) if known else None,
        statistics.stdev(known) if len(known) > 1 else None,
    )


def _cell(mean: float | None, deviation: float | None) -> str:
    return report.number(mean) + ("" if deviation is None else f" ± {deviation:.2f}")


def _save(folder: Path, results: dict[str, list[Record]]) -> str:
    first = next(iter(results.values()))[0]
    kind, tasks, note = first["kind"], report.columns(first), report.source(first)
    main, headline = scoring.MAIN_SCORE[kind], [*report.HEADLINE[kind], "routing_accuracy"]
    costs = ["trainable_parameters", "stored_bytes_per_task", "training_seconds"]
    shown: list[list[str]] = [
        [
            note,
            *tasks,
            *(h.split("_")[0] for h in headline),
            "parameters",
            "bytes a task",
            "seconds",
        ]
    ]
    sheet: list[list[Any]] = [["method", "source", "seeds", *map(as_text, tasks)]]
    sheet[0] += [f"{name}{part}" for name in headline for part in ("", "_deviation")] + costs

    def per_task(each: list[Record], score: str) -> list[float | None]:
        return [_spread([r["scores"].get(t, {}).get(score) for r in each])[0] for t in tasks]

    for entry, each in results.items():
        name = entry + (" (bound)" if each[0]["bound"] else "")
        summary = [_spread([r[name] for r in each]) for name in headline]
        cost = [round(statistics.mean(r[name] for r in each)) for name in costs]
        cells = [*map(report.number, per_task(each, main)), *(_cell(*pair) for pair in summary)]
        shown.append([name, *cells, *(f"{value:,}" for value in cost)])
        sheet.append([name, note, len(each), *per_task(each, main), *sum(summary, ()), *cost])

    table = report.markdown(shown)
    if kind == "classification":
        table += _intervals(results)
        f1 = {entry: per_task(each, "F1") for entry, each in results.items()}
        plots.bars(folder / "f1.png", f1, tasks, "macro-F1", note)
    curves = {
        entry: [_spread(list(step))[0] for step in zip(*map(report.curve, each))]
        for entry, each in results.items()
    }
    plots.curves(folder / "curves.png", curves, main, note)
    text = io.StringIO()
    csv.writer(text).writerows(sheet)
    store.write(folder / "table.csv", text.getvalue().encode())
    store.write(folder / "table.md", f"{table}\n".encode())
    return table


def _intervals(results: dict[str, list[Record]]) -> str:
    """The first entry's macro-F1 minus each other's, on the same resampled test images."""
    (first, ours), *others = results.items()
    tasks = ours[0]["covers"]

    def rows(run: Record, part: str) -> list:
        scores = [run["scores"][task] for task in tasks]
        return [scoring.label_rows(score[part], len(score["recall"])) for score in scores]

    def truth(run: Record) -> list:
        return [run["scores"][task]["truth"] for task in tasks]

    if not tasks or any(truth(r) != truth(ours[0]) for each in results.values() for r in each):
        return ""  # the seeds split the data differently, so nothing is paired
    multilabel = any(len(labels) != 1 for task in truth(ours[0]) for labels in task)
    lines = [""] * bool(others)
    for entry, theirs in others:
        a, b = ([rows(run, "predicted") for run in each] for each in (ours, theirs))
        gap, low, high = metrics.paired_bootstrap(
            rows(ours[0], "truth"), a, b, multilabel=multilabel
        )
        lines.append(
            f"- F1, {first} minus {entry}: {gap:+.2f} (95% interval {low:+.2f} to {high:+.2f})"
        )
    return "".join(f"\n{line}" for line in lines)
