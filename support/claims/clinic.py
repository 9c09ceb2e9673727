"""How usable is a detector's default output?

    python -m support.claims.clinic --data DIR [--shot 1,10] [--seed 0,5,10] [--pick random,typical]
    python -m support.claims.clinic --runs RUN...                 runs that are already trained

Each run is trained, or resumed, and then measured. Any other flag is train.py's. The operating
points are fitted again from the shots, so `--on unused` can judge a new rule with no training and
no test image.
"""

import json
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch

from continual import Method, answer
from data import InputError, Prediction, Task
from support.backbones.cache import load_trunk
from support.clinic import operating, outcomes, reading
from support.command import Parser, one_line_errors
from support.files import write
from support.options import parse
from support.run import benchmarks, commands, findings, report, runs, scoring, store
from support.run.findings import Point
from train import learn_tasks
from trunk import Trunk

Figures = dict[str, Any]
GRID = {"method": "idpa", "shot": "1,10", "pick": "random", "seed": "0"}
MACHINE = ("device", "precision", "weights", "cache", "cache_gb")
COLUMNS = ["AP", "F1", "hindsight", "no point", "own", "strangers"]
LEGEND = """Means over the tasks, in percent. F1 is the default output's, at IoU 0.5. Hindsight is
that of the best threshold for these very images, merged or not, and no point that of format 1's.
With every second task learned, own and strangers are the images called unfamiliar."""


@torch.no_grad()
def measure(folder: Path, on: str, machine: dict[str, Any], most: int | None) -> dict[str, Figures]:
    """Task -> its figures, on at most so many images."""
    record = store.read_record(folder)
    if record["kind"] != "detection":
        raise InputError(f"{folder}: these figures are a detector's")
    method_class, options = runs.configure(store.settings(record) | machine, "detection")
    trunk = load_trunk("detection", options, method_class.top_blocks(options))
    method = method_class(trunk.model, options)
    store.load_pool(folder, method, record)
    figures, distances, reaches = {}, [], []
    for i, task in enumerate(method.tasks):
        origin = task.origin
        place = benchmarks.Place(
            task.name, origin["folder"] and Path(origin["folder"]), origin["phantom"]
        )
        read = replace(options, **origin["options"] | {"max_test": most})
        again, _ = benchmarks.load_task(place, read)
        if again.origin["train"] != origin["train"]:
            raise InputError(f"{task.name}: its shots are no longer those that {folder} learned")
        task.train, task.test = again.train, again.test
        if on == "unused":
            shots = {sample.digest for sample in task.train}
            whole, _ = benchmarks.load_task(place, replace(read, shot=None))
            task.test = [sample for sample in whole.train if sample.digest not in shots][:most]
        if not task.test:
            raise InputError(f"{task.name}: it has no {on} images")
        point = operating.fit(method, i, trunk)
        figures[task.name] = _f1s(method, task, point, trunk)
        distances.append(1 - method.similarity(reading.queries(method, task.test, trunk)).cpu())
        reaches.append(point["reach"])
    for each, shares in zip(figures.values(), unfamiliar(distances, torch.tensor(reaches))):
        each |= shares
    return figures


def _f1s(method: Method, task: Task, point: Point, trunk: Trunk) -> Figures:
    answers = list(answer(method, task.test, trunk))
    guesses = [each.prediction for each in answers]

    def curve(shown: Sequence[Prediction]) -> np.ndarray:
        judged = [outcomes.judged(task, *pair) for pair in zip(task.test, shown)]
        return np.append(0, outcomes.sweep(judged).f1)

    merged = [findings.shown(p, point | {"threshold": 0}) for p in guesses]
    return {
        "AP": scoring.score(task, answers)["AP"],
        "F1": curve([findings.shown(p, point) for p in guesses])[-1],
        "hindsight": max(curve(merged).max(), curve(guesses).max()),
        "no point": curve([findings.shown(p, None) for p in guesses])[-1],
    }


def unfamiliar(distances: list[torch.Tensor], reaches: torch.Tensor) -> list[Figures]:
    """Per task, its images' distances to every task's keys [n, N] -> the shares called unfamiliar.

    A task's keys and reach depend on no other task, so half of a pool is a pool too.
    """
    shares: list[Figures] = [{} for _ in distances]
    for (i, own), key in product(enumerate(distances), ("own", "strangers")):
        half = slice((i + (key == "strangers")) % 2, None, 2)
        if len(reaches[half]):
            nearest, routed = own[:, half].min(1)
            shares[i][key] = 100 * float((nearest > reaches[half][routed]).float().mean())
    return shares


def main(argv: list[str] | None = None) -> None:
    with one_line_errors():
        parser = Parser(description=__doc__.splitlines()[0], allow_abbrev=False)
        parser.add_argument("--runs", nargs="+", type=Path, default=[], metavar="RUN")
        parser.add_argument("--on", default="test", choices=["test", "unused"])
        parser.add_argument("--out", default="runs/clinic-figures", type=Path)
        for name, default in GRID.items():
            parser.add_argument(f"--{name}", default=default, help=f"a list (default: {default})")
        args, flags = parser.parse_known_args(argv)
        given = parse(flags)
        machine = {name: value for name, value in given.items() if name in MACHINE}
        grid = [] if args.runs else product(*(getattr(args, name).split(",") for name in GRID))
        rows = [["Run", *COLUMNS]]
        for each in [*args.runs, *grid]:
            folder = each if isinstance(each, Path) else _trained(each, args.out, flags)
            figures = measure(folder, args.on, machine, given.get("max_test"))
            write(
                args.out / f"{folder.name}-{args.on}.json", json.dumps(figures, indent=1).encode()
            )
            columns = (
                [f[key] for f in figures.values() if f.get(key) is not None] for key in COLUMNS
            )
            rows.append([folder.name, *(f"{np.mean(c):.1f}" if c else "-" for c in columns)])
        print(f"\n{report.markdown(rows)}\n\n{LEGEND}\nEach task's figures are in {args.out}")


def _trained(values: Sequence[str], out: Path, flags: list[str]) -> Path:
    folder = out / "-".join(values)
    own = [f"--{name}={value}" for name, value in zip(GRID, values)]
    unscored = ["--rows=ends", "--max-test=1"]  # `measure` scores them
    given = parse(["--tasks=odinm13", *flags, *unscored, *own, f"--out={folder}"])
    learn_tasks(commands.one_run(given | {"resume": store.is_used(folder)}))
    return folder


if __name__ == "__main__":
    main()
