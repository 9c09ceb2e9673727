"""A run folder around continual.py's loop: starting, resuming, adding, replacing and removing."""

import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from importlib import metadata
from pathlib import Path
from typing import Any

import metrics
from baselines.references import ZeroShot
from continual import Method, Pool, Row, answer, score_all
from data import Answer, InputError, Kind, Task
from support.backbones.memory import spare_memory
from support.command import printable, warn
from support.options import DEFAULTS, Options, completed, flag, in_scope
from support.readers.folders import parse_names
from support.run import benchmarks, findings, report, results, scoring, store
from support.run.catalogue import METHODS, find_method, source_file, stored_method
from support.run.findings import Point
from support.run.store import Record
from trunk import Trunk

PACKAGES = ["nanomedcl", "torch", "torchvision", "numpy", "pillow"]  # whose versions are stored


def check_flags(options: Options) -> None:
    if options.resume and options.overwrite:
        raise InputError(
            "--resume and --overwrite contradict each other; to go on with an interrupted run, "
            "give --resume alone"
        )
    if (options.replace or options.remove) and not options.resume:
        raise InputError("--replace and --remove change a stored run: add --resume")
    if options.calibrate and not options.resume:
        raise InputError("--calibrate changes a stored run: add --resume")
    if options.calibrate and not Path(options.calibrate).expanduser().exists():
        raise InputError(f"{options.calibrate}: no such folder (--calibrate)")
    if options.sensitivity is not None and not (options.calibrate and options.sensitivity):
        raise InputError("--sensitivity must be above 0, and needs --calibrate FOLDER")


def configure(given: dict[str, Any], kind: Kind) -> tuple[type[Method], Options]:
    name, method_class = find_method(given.get("method", DEFAULTS[kind]["method"]), kind)
    return method_class, completed(given | {"method": name}, kind, method_class)


@contextmanager
def opened(given: dict[str, Any]) -> Iterator["Run"]:
    """The run in given["out"], locked, with its stored settings under the given ones."""
    folder, asked = Path(given["out"]), Options(**given)
    check_flags(asked)
    with store.locked(folder):
        record, used = {}, store.is_used(folder)
        if asked.resume and (used or asked.replace or asked.remove or asked.calibrate):
            record = store.read_record(folder)
            given = with_stored_settings(given, record, folder)
        elif used and not asked.overwrite:
            raise InputError(f"{folder} is in use: add --resume to go on, or --overwrite")
        yield Run(folder, given, record)


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):  # a checkout runs without being installed
            found[package] = metadata.version(package)
    return found


def with_stored_settings(given: dict[str, Any], record: Record, folder: Path) -> dict[str, Any]:
    stored = store.settings(record)
    given = given | {"method": stored_method(folder, record, given.get("method"))}
    for name in in_scope("run"):
        if name != "method" and name in given and name in stored and given[name] != stored[name]:
            ours, theirs = (
                ("on" if value else "off") if isinstance(value, bool) else value
                for value in (given[name], stored[name])
            )
            raise InputError(f"{flag(name)} {ours} conflicts with {folder}, which has {theirs}")
    return stored | given


def load_tasks(options: Options, record: Record | None) -> list[Task]:
    """Read and check every task before any training starts."""
    stored = [Task(**task) for task in record["tasks"]] if record else []
    known = {task.name: task for task in stored if task.name != options.replace}
    places, tasks = benchmarks.locate(options), []
    for place in places:
        # The name of a deleted folder, such as polyp, may also be a phantom's.
        absent = not (place.folder and place.folder.exists())
        if absent and place.name in known and known[place.name].source == "real":
            print(f"{printable(place.name)}: already learned, and its folder is gone")
            continue
        if place.folder and Path(options.out or "").resolve().is_relative_to(
            place.folder.resolve()
        ):
            raise InputError(
                f"{options.out} lies inside {place.folder}, where its figures would be read as "
                "data: choose another --out"
            )
        task, warnings = benchmarks.load_task(place, options)
        tasks.append(task)
        for warning in warnings:
            warn(f"{task.name}: {warning}")
    if not tasks and not stored:
        if options.resume:
            raise InputError(f"{options.out} holds no run to resume; start one with --tasks")
        raise InputError(f"give --tasks: folders, or one of {', '.join(benchmarks.BENCHMARKS)}")
    first = (stored + tasks)[0]
    for task in tasks:
        for ours, theirs in ((task.kind, first.kind), (task.source, first.source)):
            if ours != theirs:
                raise InputError(
                    f"{task.name} is {ours} and {first.name} is {theirs}: one run cannot mix them"
                )
    for code, words in parse_names(list(options.names)).items():
        if 0 < len(tasks) == len(places) and not any(words in task.names for task in tasks):
            classes = ", ".join(dict.fromkeys(c for task in tasks for c in task.classes))
            raise InputError(f"--names {code or words}: no such class; the classes are {classes}")
    return tasks


def same_data(a: Task, b: Task) -> bool:
    return all(a.origin[split] == b.origin[split] for split in ("train", "test"))


class Run:
    """train.py calls its steps in the order in which they stand."""

    def __init__(self, folder: Path, given: dict[str, Any], record: Record) -> None:
        self.folder, self.given, self.record = folder, given, record
        self.memo: dict[Any, Any] = {}
        self.confused: set[str] = set()  # pairs of tasks that have been warned of

    def read_tasks(self) -> list[Task]:
        tasks = load_tasks(Options(**self.given), self.record)
        if self.given.get("resume") and not self.record:
            warn(f"{self.folder} holds no run to resume, so this starts one")
        return tasks

    def configure(self, tasks: list[Task]) -> tuple[Kind, type[Method], Options]:
        self.kind: Kind = self.record["kind"] if self.record else tasks[0].kind
        method_class, self.options = configure(self.given, self.kind)
        return self.kind, method_class, self.options

    def restore(self, method: Method, trunk: Trunk, tasks: list[Task]) -> list[Task]:
        """Give the method what it learned earlier, and return the tasks that are left."""
        self.method, self.trunk = method, trunk
        spare_memory(method)
        if self.record:
            store.load_pool(self.folder, method, self.record)
        else:
            self.record = {"kind": self.kind, "backbone": trunk.model.identity}
            self.record |= {"matrix": [], "cost": [], "removed": []}
            if type(method) not in METHODS.values():
                file = source_file(type(method))
                self.record["method_file"] = file.name if file else "FILE.py"
        self.points: dict[str, Point] = self.record.setdefault("operating_points", {})
        stored, new = len(method.tasks), self.plan(tasks)
        for task in new:  # a name that the text encoder cannot take is found now
            classes = trunk.model.new_classes()
            classes.grow(task.names)
            classes.to(trunk.model.device)(task.names)
        for task in method.tasks:
            task.test = task.test or benchmarks.find_test_images(task)
        report.announce(method, self.options, method.tasks + new)
        if not new and (len(method.tasks) < stored or self.has_unscored()):
            self.record["matrix"].pop()
            self.store_row(score_all(method, trunk, {}))
        self.stored, self.total = len(method.tasks), len(method.tasks) + len(new)
        return new

    def save(self, row: Row, points: dict[str, Point]) -> None:
        """Store the run as it stands after a newly learned task."""
        self.points |= points
        cost: Record = {"parameters": row.parameters, "seconds": row.seconds}
        cost |= {"losses": [round(loss, 5) for loss in row.losses], "versions": versions()}
        self.record["cost"].append(cost | {"zero_shot": self.zero_shot()})
        self.store_row(row)
        self.warn_of_confusion()
        report.progress_line(self.record, self.total)

    def recalibrate(self, i: int, point: Point) -> None:
        """Of the scores, only the count of false positives follows from the threshold."""
        task, scores = self.method.tasks[i], self.record["scores"][i]
        self.points[task.name] = point
        if scores and self.kind == "detection":
            empty = replace(task, test=[sample for sample in task.test if not sample.labels])
            told = i if self.method.told_task else None
            scores |= self.details(empty, list(answer(self.method, empty.test, self.trunk, told)))
        store.save_pool(self.folder, self.method, self.record)

    def details(self, task: Task, answers: list[Answer]) -> Record:
        point = self.points.get(task.name)
        return scoring.details(task, answers, lambda found: findings.shown(found, point))

    def finish(self) -> Record:
        """Draw the figures, and return what results.json holds."""
        written = results.write(self.folder, self.record, self.method)
        report.figures(self.folder, written, self.method, self.trunk)
        return written

    def zero_shot(self) -> float | None:
        """The newest task's AP under the frozen detector, given its own class names."""
        task = self.method.tasks[-1]
        if self.kind != "detection" or not task.test or self.options.rows == "ends":
            return None
        frozen = ZeroShot(self.trunk.model, self.options)
        frozen.grow(task)
        frozen.keys[0] = self.method.keys[-1]
        return metrics.score(task, list(answer(frozen, task.test, self.trunk, 0)))["AP"]

    def has_unscored(self) -> bool:
        """Whether test images have come back that the last row had to do without."""
        return any(t.test and not s for t, s in zip(self.method.tasks, self.record["scores"]))

    def plan(self, tasks: list[Task]) -> list[Task]:
        """Drop what is to be removed or replaced, and return what is left to learn.

        Whatever an interrupted command has done already is passed over, so it can be repeated.
        """
        stored = {task.name: task for task in self.method.tasks}
        remove, relearn = self.options.remove, self.options.replace
        if remove not in stored and remove in self.record.get("removed", []):
            print(f"{printable(str(remove))}: already removed")
            remove = None
        for name in filter(None, (remove, relearn)):
            if name not in stored:
                raise InputError(f"{self.folder} has no task {name!r}; it has {', '.join(stored)}")
        if relearn and relearn not in [task.name for task in tasks]:
            if len(tasks) != 1:
                raise InputError(f"--replace {relearn}: give its one new folder with --tasks")
            tasks[0].name = relearn
        new = []
        # The replacement goes first, so that no save holds neither the old task nor the new.
        for task in sorted(tasks, key=lambda task: task.name != relearn):
            old = stored.get(task.name)
            if task.name == self.options.remove:
                raise InputError(f"{task.name} is in both --tasks and --remove; use --replace")
            if old and same_data(old, task):
                print(f"{printable(task.name)}: already learned from these images")
                old.train, old.test, old.origin = task.train, task.test, task.origin
                continue
            if old and task.name != relearn:
                raise InputError(
                    f"{self.folder} already has a task {task.name!r}, from other images, shots or "
                    f"names: relearn it with --replace {task.name}, or rename the folder"
                )
            if old:
                self.warn_of_lost_settings(old, task)
                self.drop(task.name)
            new.append(task)
        if remove:
            self.drop(remove)
            self.record["removed"] = [*self.record.get("removed", []), remove]
        if not self.method.tasks and not new:
            raise InputError(f"--remove {remove}: it is the only task; delete the folder")
        return new

    def warn_of_lost_settings(self, old: Task, new: Task) -> None:
        """Exported slices are pictures, and no longer say how they were cut from their scans."""
        for name in ("window", "plane"):
            was = old.origin["options"].get(name)
            if name not in self.given and was and was != new.origin["options"].get(name):
                warn(f"{old.name} had {flag(name)} {was}; give it again to read scans as before")

    def drop(self, name: str) -> None:
        """In memory only: the stored run keeps the task until the next save."""
        if not isinstance(self.method, Pool) or not self.method.isolated:
            raise InputError(
                f"{self.options.method} has no expert per task, so {name} cannot be taken out"
            )
        i = [task.name for task in self.method.tasks].index(name)
        self.method.remove(i)
        self.points.pop(name, None)
        del self.record["cost"][i], self.record["matrix"][i]
        for row in self.record["matrix"][i:]:
            del row[i]

    def warn_of_confusion(self) -> None:
        lost = self.record["routing"].get("routing_confusion")
        for pair, sign in results.lookalikes(self.method, lost, self.stored) if lost else ():
            if pair not in self.confused:
                self.confused.add(pair)
                warn(f"{pair} and {sign}; where the task is known, give predict.py --task")

    def store_row(self, row: Row) -> None:
        method, record, N, answers = self.method, self.record, len(self.method.tasks), row.answers
        scores = {i: row.scores[i] | self.details(method.tasks[i], answers[i]) for i in answers}
        main = scoring.MAIN_SCORE[record["kind"]]
        record["matrix"].append([scores[i][main] if i in scores else None for i in range(N)])
        record["scores"] = [scores.get(i) for i in range(N)]
        record["routing"] = results.routing(method, answers, self.trunk, self.memo)
        record["tasks"] = [store.describe(task) for task in method.tasks]
        weights = self.options.weights and str(Path(self.options.weights).resolve())
        record["settings"] = asdict(self.options) | {"weights": weights}
        store.save_pool(self.folder, method, record)
        store.clear_figures(self.folder)
        results.write(self.folder, record, method)
