"""From `--tasks` to tasks: the benchmarks, their orders, and where each task's data lies."""

import hashlib
import os
import random
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from data import Dataset, InputError, Sample, Task, long_tail, seed_of
from support.options import Options, in_scope
from support.phantoms import phantom
from support.readers.folders import check_images, parse_names, read_folder
from support.readers.splits import set_aside, train_and_test
from support.readers.spool import spooled
from support.run import typical

PAPER_NAMES = {  # in the order of the paper's tables
    "foot_ulcer": "DFUC",
    "polyp": "Kvasir",
    "optic_disc": "OpticN",
    "blood_cells": "BCCD",
    "nuclei": "CPM-17",
    "mammogram": "BreastC",
    "chest_xray": "TBX11K",
    "kidney_ct": "KidneyT",
    "lung_nodule": "Luna16",
    "hippocampus": "ADNI",
    "brain_tumor": "Meneng",
    "breast_ultrasound": "BreastT",
    "thyroid_nodule": "TN3k",
}
_POLYP_NAMES = {"polyp_colondb": "Sun", "polyp_bkai": "BKAI", "polyp_clinicdb": "ClinicDB"}
_OUR_NAME = {
    spelling.lower(): ours
    for ours, theirs in (PAPER_NAMES | _POLYP_NAMES).items()
    for spelling in (ours, theirs)
}
_DOMAINS = {
    "dr": ["eyepacs", "idrid", "odir"],
    "amd": ["odir_camera_a", "odir_camera_b"],
    "multilabel": ["odir_camera_a", "odir_camera_b"],
}
BENCHMARKS = {
    "odinm13": list(PAPER_NAMES),
    "polyp4": ["polyp_colondb", "polyp", "polyp_bkai", "polyp_clinicdb"],
} | _DOMAINS
_TABLE_9 = {  # seed -> positions in the list above
    5: [2, 3, 11, 10, 12, 1, 6, 7, 0, 8, 5, 4, 9],
    10: [4, 5, 8, 1, 2, 10, 12, 3, 11, 7, 6, 0, 9],
}


class Place(NamedTuple):
    name: str
    folder: Path | None  # None for a phantom
    phantom: str = ""


def in_order(benchmark: str, names: list[str], seed: int) -> list[str]:
    if benchmark == "odinm13" and seed in _TABLE_9:
        return [names[i] for i in _TABLE_9[seed]]
    return random.Random(seed).sample(names, len(names)) if seed else names


def locate(options: Options) -> list[Place]:
    """Where each task should lie. A folder may be missing: a run may know that task already."""
    data = Path(options.data).expanduser() if options.data else None
    if data and not data.is_dir():
        raise InputError(f"{data}: no such folder (--data)")
    benchmark = options.tasks.lower()
    if benchmark in BENCHMARKS:
        names = BENCHMARKS[benchmark]
        if data and benchmark in _DOMAINS:  # the domains are whichever folders lie there
            data = _child(data, benchmark)
            names = sorted(p.name for p in data.glob("[!._]*") if p.is_dir()) or names
        prefix = f"{benchmark}/" if benchmark in _DOMAINS else ""
        return [
            Place(name, _child(data, name)) if data else Place(name, None, prefix + name)
            for name in in_order(benchmark, names, options.seed)
        ]
    items = [options.tasks] if os.path.isdir(options.tasks) else options.tasks.split(",")
    # A shell expands only the first ~ of a list.
    places = [_place(os.path.expanduser(item.strip()), data) for item in items if item.strip()]
    for i, place in enumerate(places):
        if place.name in [earlier.name for earlier in places[:i]]:
            raise InputError(f"--tasks has two tasks named {place.name!r}; rename one folder")
    return places


def _place(item: str, data: Path | None) -> Place:
    path, ours = Path(item), _OUR_NAME.get(item.lower())
    if data and (_child(data, item).exists() or not path.exists()):
        path = _child(data, item)
        return Place(ours or _name(path), path)
    if not path.is_dir():
        if ours:
            return Place(ours, None, ours)
        for benchmark, domains in _DOMAINS.items():
            if item in domains:
                return Place(item, None, f"{benchmark}/{item}")
    return Place(_name(path), path)


def _name(path: Path) -> str:
    """A folder's name, or a table's without its extension."""
    path = Path(os.path.abspath(path))
    return path.stem if path.suffix.lower() in (".csv", ".tsv") else path.name


def _child(data: Path, name: str) -> Path:
    """The folder that goes by this name or the paper's, in any case."""
    if (data / name).is_dir() or not data.is_dir():
        return data / name
    same = (p for p in sorted(data.iterdir()) if _canonical(p.name) == _canonical(name))
    return next(same, data / name)


def _canonical(name: str) -> str:
    return _OUR_NAME.get(name.lower(), name.lower())


def _read(place: Place, options: Options) -> Dataset:
    if place.folder is None:
        return phantom(place.phantom)
    if not place.folder.exists():
        known = options.tasks.lower() in BENCHMARKS
        choices = "" if known else f", nor a benchmark ({', '.join(BENCHMARKS)})"
        raise InputError(f"{place.folder}: no such folder{choices}")
    return read_folder(
        place.folder,
        names=parse_names(list(options.names)),
        image_column=options.image_column,
        label_column=options.label_column,
        format=options.format,
        plane=options.plane,
        window=options.window,
    )


def load_task(place: Place, options: Options) -> tuple[Task, list[str]]:
    """A task with its shots drawn and every image checked, and the warnings about it."""
    dataset, seed = _read(place, options), options.seed
    unused = options.eval_split == "unused"
    split = None if unused else options.eval_split
    train, test = train_and_test(dataset, seed=seed, eval_split=split, group_by=options.group_by)
    if unused:
        train, test = set_aside(train, options.group_by)
    if options.imbalance:
        if dataset.kind != "classification":
            raise InputError(f"{place.name}: --imbalance is for classification tasks")
        train = long_tail(train, options.imbalance, seed_of(seed, place.name))
    train = typical.shots(train, dataset.kind, options)
    test = _some(test, options.max_test or len(test))
    if not any(not all(sample.crowd or [False]) and sample.labels for sample in train):
        raise InputError(f"{place.folder}: no training image has a label")
    if place.folder:
        train, test = spooled(train), spooled(test)
        check_images(train + test)

    words = parse_names(list(options.names))
    if "" in words and len(dataset.classes) == 1:
        words[dataset.classes[0]] = words[""]
    names = [words.get(label, label) for label in dataset.classes]
    if len(set(names)) < len(names):
        raise InputError(f"{place.name}: --names gives two of its classes the same words")
    origin = {
        "folder": str(place.folder.resolve()) if place.folder else None,
        "phantom": place.phantom,
        "format": dataset.format,
        "options": {name: getattr(options, name) for name in in_scope("task")},
        "train": _hash(names, _fingerprints(train, dataset.classes)),
        "test": _fingerprints(test, dataset.classes),
    }
    source = "real" if place.folder else "phantom"
    about = (place.name, dataset.kind, source, dataset.classes, names, dataset.multilabel)
    return Task(*about, origin, train, test, options.mirror), dataset.warnings


def find_test_images(task: Task) -> list[Sample]:
    """A stored task's test images, if all are still where they were, with the same labels."""
    origin = task.origin
    place = Place(task.name, origin["folder"] and Path(origin["folder"]), origin["phantom"])
    try:
        dataset = _read(place, Options(**origin["options"]))
    except (InputError, OSError):
        return []
    samples = [sample for split in dataset.splits.values() for sample in split]
    present = dict(zip(_fingerprints(samples, dataset.classes), samples))
    if not present.keys() >= set(origin["test"]):
        return []
    return [  # with the training images gone, the classes may be numbered differently
        replace(s, labels=tuple(task.classes.index(dataset.classes[c]) for c in s.labels))
        for s in map(present.__getitem__, origin["test"])
    ]


def _some(samples: list[Sample], count: int) -> list[Sample]:
    return sorted(sorted(samples, key=lambda s: seed_of(s.name))[:count], key=lambda s: s.name)


def _hash(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def _fingerprints(samples: Sequence[Sample], classes: list[str]) -> list[str]:
    return [_hash(s.digest, [classes[c] for c in s.labels], s.boxes.tolist()) for s in samples]
