"""Where predict.py's results go: the console, --json, --csv, --summary, --draw and --export."""

import argparse
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from itertools import groupby
from pathlib import Path

from data import InputError
from support.clinic.answering import Answerer, Result, Row
from support.clinic.drawing import draw
from support.clinic.export import Export, exporting
from support.command import printable, warn
from support.readers.images import PICTURES
from support.readers.scans import open_scan
from support.run.outputs import csv_writer, json_writer

COLUMNS = ["file", "task", "label", "score", "x0", "y0", "x1", "y1"]
MARKS = ["runner_up", "runner_up_score", "unfamiliar"]
SLICES = ["slice", "i0", "j0", "k0", "i1", "j1", "k1"]
SUMMARY = ["file", "task", "status", "count", "best_score"]


def save(answerer: Answerer, args: argparse.Namespace) -> None:
    """All that can be written is, and only then does a failure end the command."""
    failures: Counter[str] = Counter()
    with ExitStack() as stack:
        writers = [stack.enter_context(json_writer(args.json))] if args.json else []
        if args.csv:
            more = MARKS * bool(answerer.points) + SLICES * any(map(_has_slices, args.files))
            writers.append(stack.enter_context(csv_writer(args.csv, COLUMNS + more)))
        summarise = args.summary and stack.enter_context(csv_writer(args.summary, SUMMARY))
        detection = answerer.method.tasks[0].kind == "detection"
        export = args.export and stack.enter_context(exporting(args.export, detection))
        for n, results in groupby(answerer(args.files), key=lambda pair: pair[0]):
            summary, rows = _one_file(
                args.files[n], (r for _, r in results), args, export, failures
            )
            for write in writers:
                write(rows)
            if summarise:
                summarise([summary])
    if failures:
        raise InputError("; ".join(what.format(n, "s" * (n > 1)) for what, n in failures.items()))


def _has_slices(file: Path) -> bool:
    with suppress(InputError):
        return file.suffix.lower() not in PICTURES and open_scan(file).slices[0] is not None
    return False


def _one_file(
    file: Path,
    results: Iterable[Result | InputError],
    args: argparse.Namespace,
    export: Export | None,
    failures: Counter[str],
) -> tuple[Row, list[Row]]:
    """Its row of the summary, and its own rows. A volume's slices vote on task and strangeness."""
    rows: list[Row] = []
    votes: list[tuple[str, bool]] = []
    for result in results:
        if isinstance(result, InputError):
            warn(f"skipped {result}")
            failures["{} unreadable image{} skipped"] += 1
            if export:
                export.take_back(len(votes))
            return {"file": str(file), "status": "unreadable"}, []
        rows += result.rows
        votes.append((result.said[0].task.name, result.unfamiliar))
        if export:
            export.add(result)
        try:
            if args.draw:
                draw(args.draw, result, args.depth)
        except InputError as error:
            warn(str(error))
            failures["{} drawing{} not written"] += 1
    rows.sort(key=lambda row: -row["score"])
    unfamiliar = is_unfamiliar(file, [strange for _, strange in votes])
    best = [f"{row['task']}: {row['label']} {row['score']:.2f}" for row in rows[:3]]
    more = f", and {len(rows) - 3} more" * (len(rows) > 3) + "  (unfamiliar)" * unfamiliar
    print(printable(f"{file}  {', '.join(best) or 'nothing found'}{more}"))
    return {
        "file": str(file),
        "task": Counter(task for task, _ in votes).most_common(1)[0][0],
        "status": "unfamiliar" if unfamiliar else "found" if rows else "nothing",
        "count": len(rows),
        "best_score": rows[0]["score"] if rows else None,
    }, rows


def is_unfamiliar(file: Path, strange: list[bool]) -> bool:
    """A file is if most of its images are, and then the user is told."""
    if most := 2 * sum(strange) > len(strange):
        warn(f"{file} resembles no learned task; its results are likely to be wrong")
    return most
