"""A labelled folder that a run has not been told of: whose it is, in that task's terms."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from continual import Method
from data import Dataset, InputError, Sample, Task
from support.clinic import reading
from support.clinic.reading import stored
from support.command import warn
from support.readers.folders import check_images, parse_names, read_folder
from trunk import Trunk

_UNNAMED = "unnamed class"  # of data that names none, such as a folder of masks


def read(
    folder: Path, method: Method, trunk: Trunk, told: int | None, given: dict[str, Any]
) -> tuple[int, Task, dict[str, list[Sample]]]:
    """The task's number, the task with any classes that only the folder has, and the splits.

    Unless `told`, it is the task of the folder's name, or else the one that knows most of the
    folder's classes. Among equals the router decides. `given` holds flags that say how to read.
    """
    tasks = dict(enumerate(method.tasks))
    asked = [told] if told is not None else [i for i in tasks if tasks[i].name == folder.stem]
    read_as: dict[str, Dataset | InputError] = {}
    found = {i: _read(folder, tasks[i], given, read_as) for i in asked or tasks}
    datasets = {i: each for i, each in found.items() if isinstance(each, Dataset)}
    if not datasets:
        raise next(each for each in found.values() if isinstance(each, InputError))
    known = {i: sum(c >= 0 for c in _places(tasks[i], each)) for i, each in datasets.items()}
    if not any(known.values()):
        theirs, kind = next(iter(datasets.values())), method.tasks[0].kind
        ours = dict.fromkeys(label for i in datasets for label in tasks[i].classes)
        raise InputError(
            f"{folder}: it is {theirs.kind} data of {', '.join(theirs.classes)}, and "
            f"{tasks[asked[0]].name if asked else 'the run'} knows the {kind} of {', '.join(ours)}"
        )

    def likeness(i: int) -> float:
        some = reading.spread([s for samples in datasets[i].splits.values() for s in samples])
        return float(method.keys[i](reading.queries(method, some, trunk)).mean())

    best = [i for i in known if known[i] == max(known.values())]
    i = max(best, key=likeness) if len(best) > 1 else best[0]
    for warning in datasets[i].warnings:
        warn(f"{folder}: {warning}")
    check_images(sample for samples in datasets[i].splits.values() for sample in samples)
    return i, *_in_terms_of(tasks[i], datasets[i])


def _read(
    folder: Path, task: Task, given: dict[str, Any], read_as: dict[str, Dataset | InputError]
) -> Dataset | InputError:
    """In the task's window and plane; in its form and columns only if it cannot be read without."""
    names = parse_names(list(given.get("names") or stored(task, "names", ())))
    plain = {name: given.get(name) for name in ("format", "image_column", "label_column")}
    plain |= {"plane": stored(task, "plane", "axial"), "window": stored(task, "window")}
    plain["names"] = names if given.get("names") else names | {"": _UNNAMED}
    hinted = {name: value or stored(task, name) for name, value in plain.items()}
    columns = hinted["label_column"] or hinted["image_column"]  # a guess could take another
    for options in (hinted, plain) if columns else (plain, hinted):
        if repr(options) not in read_as:
            try:
                read_as[repr(options)] = read_folder(folder, **options)
            except InputError as error:
                read_as[repr(options)] = error
        if isinstance(dataset := read_as[repr(options)], Dataset):
            return dataset
    return read_as[repr(plain)]


def _places(task: Task, dataset: Dataset) -> list[int]:
    """Each of the folder's classes among the task's, by either spelling; -1 if it is new."""
    places = {_UNNAMED: 0} if len(task.classes) == 1 else {}
    for words in (task.names, task.classes):
        places |= {word.casefold(): i for i, word in enumerate(words)}
    fits = dataset.kind == task.kind
    return [places.get(label.casefold(), -1) if fits else -1 for label in dataset.classes]


def _in_terms_of(task: Task, dataset: Dataset) -> tuple[Task, dict[str, list[Sample]]]:
    places = _places(task, dataset)
    new = [label for label, place in zip(dataset.classes, places) if place < 0]
    if new:
        warn(f"{task.name} has not learned {', '.join(new)}, so those count as missed")
    places = [
        place if place >= 0 else len(task.classes) + new.index(label)
        for label, place in zip(dataset.classes, places)
    ]
    splits = {
        split: [replace(s, labels=tuple(places[c] for c in s.labels)) for s in samples]
        for split, samples in dataset.splits.items()
    }
    multilabel = task.multilabel or dataset.multilabel
    wider = replace(task, classes=task.classes + new, names=task.names + new, multilabel=multilabel)
    return wider, splits
