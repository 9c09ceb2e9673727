"""Run the arms of a trial, each at the rate that the same search finds for it, and keep the scores.

A run's scores are stored under a hash of its options, its data and its method's code, so whatever
has been run is read back, whichever claim asked for it.
"""

import hashlib
import inspect
import json
import multiprocessing
import shlex
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

import methods
from baselines import ablations
from baselines.sam import SAM, SAMWithMemory
from continual import Method, learn_in_turn
from data import Kind, Task, View, seed_of
from dpa import PromptAttention, prompt_share
from support import files
from support.backbones.cache import load_trunk
from support.options import Options, in_scope, parse
from support.phantoms.shapes import NAMES
from support.run import compare, runs, scoring
from trunk import Trunk

LADDER = [float(f"{digit}e{power}") for power in range(-6, 2) for digit in (1, 3)]
FURTHER = 3  # rungs by which a search goes on while its best rate lies at an end
SEARCH_SEED = 1000  # and the next ones; no verdict rests on these
CLASSIFICATION = ("dr", "amd", "multilabel")
REFERENCES = {"sam": SAM, "sam-memory": SAMWithMemory}  # arms that train.py does not have
OF_THE_TRUNK = "backbone size corner routing_height device precision quantize cache cache_gb"
Scores = dict[str, Any]


@dataclass(frozen=True)
class Trial:
    """A setting in which arms are compared. An arm is an entry of train.py's --method."""

    title: str
    flags: str  # train.py's
    seeds: tuple[int, ...] = (0,)
    search: str | None = None  # flags that differ in the search; None keeps each method's own rate
    search_seeds: int = 1
    problem: Callable[[int], list[Task]] | None = None  # drawn from the seed, in place of --tasks
    caption: int = 0  # names that every image is asked for, most of them absent

    @property
    def offline(self) -> bool:
        return "--backbone tiny" in self.flags


class Cell(NamedTuple):
    trial: Trial
    arm: str
    seed: int
    machine: tuple[tuple[str, Any], ...] = ()  # --data, --device, --cache


def prepared(cell: Cell) -> tuple[type[Method], Options, list[Task]]:
    trial = cell.trial
    given = parse(shlex.split(f"--rows ends {trial.flags}")) | dict(cell.machine)
    reference = REFERENCES.get(cell.arm)
    given |= {"method": reference} if reference else compare.entry_options(cell.arm)
    given |= {"seed": cell.seed}
    if trial.offline:
        given |= {"data": None, "cache": None}
    elif given.get("data"):
        part = Path(
            given["data"], "cls" if given["tasks"] in CLASSIFICATION else "det"
        ).expanduser()
        given["data"] = str(part) if part.is_dir() else given["data"]
    reading = {name: given[name] for name in ("tasks", "data", *in_scope("task")) if name in given}
    tasks = _tasks(trial.problem, cell.seed, tuple(reading.items()))
    method_class, options = runs.configure(given, tasks[0].kind)
    return method_class, options, tasks


@lru_cache(64)
def _tasks(problem: Callable[[int], list[Task]] | None, seed: int, reading: tuple) -> list[Task]:
    return problem(seed) if problem else runs.load_tasks(Options(**dict(reading), seed=seed), None)


@lru_cache(1)
def _trunk(kind: Kind, options: Options, top: int) -> Trunk:
    return load_trunk(kind, options, top)


def train(cell: Cell) -> tuple[Method, Trunk, Scores]:
    """One run through the lesson's loop, with no run folder."""
    method_class, options, tasks = prepared(cell)
    frozen = Options(**{name: getattr(options, name) for name in OF_THE_TRUNK.split()})
    trunk = _trunk(tasks[0].kind, frozen, method_class.top_blocks(options))
    torch.manual_seed(seed_of(options.seed))
    method = _asking_for(cell.trial.caption, method_class)(trunk.model, options)
    # A built problem's tasks look alike on purpose, so each arm is told the task: it is a bound.
    method.told_task |= cell.trial.problem is not None
    rows = list(learn_in_turn(method, tasks, trunk))
    last, kind = rows[-1], tasks[0].kind
    scores = {i: last.scores[i] | scoring.details(tasks[i], last.answers[i]) for i in last.scores}
    main = scoring.MAIN_SCORE[kind]
    matrix = [[row.scores.get(j, {}).get(main) for j in range(i + 1)] for i, row in enumerate(rows)]
    found = scoring.summary(kind, matrix, list(scores.values()))
    found |= {"score": found["FAP" if kind == "detection" else "F1"], "lr": options.lr}
    found |= {"tasks": {tasks[i].name: score.get("F1", score[main]) for i, score in scores.items()}}
    found |= {"parameters": last.parameters, "seconds": sum(row.seconds for row in rows)}
    return method, trunk, found | {"source": tasks[0].source} | prompt_shares(method, trunk)


def _asking_for(count: int, method_class: type[Method]) -> type[Method]:
    absent = [f"{name} {i}" for i in range(count // len(NAMES) + 1) for name in NAMES]

    def names(self: Method, task: int) -> list[str]:
        return (method_class.names(self, task) + absent)[:count]

    return type(method_class.__name__, (method_class,), {"names": names}) if count else method_class


@torch.no_grad()
def prompt_shares(method: Method, trunk: Trunk) -> Scores:
    """Under PA, Eq. 11 in percent for each site, as a mean over each task's first test image."""
    shares: dict[str, list[float]] = {}
    for i, task in enumerate(method.tasks):
        if isinstance(method, methods.IDPA) and task.test:
            spies = [
                attention.register_forward_pre_hook(_spy(shares, place.split("_")[0]))
                for place, attention in method.experts[i].attention.items()
                if type(attention) is PromptAttention
            ]
            method(trunk([View(task.test[0], method.options.size)]), i)
            for spy in spies:
                spy.remove()
    return {f"share_{site}": 100 * statistics.mean(found) for site, found in shares.items()}


def _spy(shares: dict[str, list[float]], site: str) -> Callable[[Any, tuple], None]:
    return lambda _, args: shares.setdefault(site, []).append(float(prompt_share(*args[:4]).mean()))


class Ledger:
    """The folder of finished runs."""

    def __init__(self, folder: Path, machine: dict[str, Any]) -> None:
        self.folder, self.machine = folder, tuple(machine.items())

    def run(
        self, trial: Trial, arms: Sequence[str], seeds: Sequence[int]
    ) -> dict[str, list[Scores]]:
        """Each arm's scores, seed by seed."""
        cells = [Cell(trial, arm, seed, self.machine) for seed in seeds for arm in arms]
        paths = [self.path(cell) for cell in cells]
        missing = {path: cell for cell, path in zip(cells, paths) if not path.exists()}
        for (path, cell), scores in zip(missing.items(), _each(list(missing.values()))):
            files.write(path, json.dumps(scores).encode())
            print(f"  {cell.arm}, seed {cell.seed}: {scores['score']:.2f}", file=sys.stderr)
        found = [json.loads(path.read_bytes()) for path in paths]
        return {arm: found[i :: len(arms)] for i, arm in enumerate(arms)}

    def path(self, cell: Cell) -> Path:
        method_class, options, tasks = prepared(cell)
        unread = {*in_scope("command"), "method"} - {"precision"}
        settings = {name: value for name, value in asdict(options).items() if name not in unread}
        data = [(s.digest, s.labels, s.boxes.tolist()) for t in tasks for s in t.train + t.test]
        code = _code(method_class.__mro__)
        parts = code, method_class.__name__, settings, data, cell.trial.caption
        return self.folder / f"{hashlib.sha256(repr(parts).encode()).hexdigest()[:16]}.json"

    def tuned(self, trial: Trial, arms: Sequence[str]) -> list[str]:
        """The arms, each with its best of three rates, or of more if the best lies at an end."""
        if trial.search is None:
            return list(arms)
        search = replace(trial, flags=f"{trial.flags} {trial.search}")
        seeds = range(SEARCH_SEED, SEARCH_SEED + trial.search_seeds)
        own = {arm: prepared(Cell(search, arm, seeds[0], self.machine))[1].lr for arm in arms}
        tried: dict[str, dict[int, float]] = {arm: {} for arm in arms if own[arm]}
        start = {
            arm: min(range(len(LADDER)), key=lambda i: abs(LADDER[i] - own[arm])) for arm in tried
        }
        best = dict(start)
        for _ in range(1 + FURTHER):
            due = {
                f"{arm}:lr={LADDER[rung]:g}": (arm, rung)
                for arm in tried
                for rung in (best[arm] - 1, best[arm], best[arm] + 1)
            }
            for entry, found in self.run(search, list(due), seeds).items():
                arm, rung = due[entry]
                tried[arm][rung] = statistics.mean(scores["score"] for scores in found)
            # Rates that are too low to change an answer tie, so a tie goes to the higher rate.
            best = {arm: max(zip(by.values(), by))[1] for arm, by in tried.items()}
        return [f"{arm}:lr={LADDER[best[arm]]:g}" if arm in best else arm for arm in arms]


@lru_cache
def _code(classes: tuple[type, ...]) -> str:
    lesson = [Path(methods.__file__).with_name(f"{name}.py") for name in compare.LESSON]
    own = {inspect.getfile(c) for c in classes if issubclass(c, Method)}
    return compare.hash_of({*lesson, *map(Path, {*own, ablations.__file__})})


def _scores(cell: Cell) -> Scores:
    began = time.process_time()
    return train(cell)[2] | {"arm": cell.arm, "seed": cell.seed, "cpu": time.process_time() - began}


def _each(cells: list[Cell]) -> Iterator[Scores]:
    """The tiny model cannot keep two cores busy, so each core takes runs of its own."""
    workers = min(torch.get_num_threads(), len(cells))
    if workers < 2 or not cells[0].trial.offline:
        yield from map(_scores, cells)
        return
    yield _scores(cells[0])  # which pretrains the backbone if need be
    spawn = multiprocessing.get_context("spawn")
    pool = ProcessPoolExecutor(workers, spawn, torch.set_num_threads, (1,))
    try:
        yield from pool.map(_scores, cells[1:])
    finally:
        pool.shutdown(cancel_futures=True)
