"""What every reader starts from and ends with: a Listing of files, and a Reading of them.

Annotations name images loosely: by a path on another computer, with backslashes, in another case,
without the extension. A Listing matches the longest end of such a name to a file in the folder,
and refuses to choose between two that fit equally well.
"""

import os
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from data import InputError, Kind
from support.readers.dicom import is_dicom
from support.readers.images import Scan
from support.readers.scans import open_scan, stem

TABLES = (".csv", ".tsv")
Box = tuple[float, float, float, float]  # (x0, y0, x1, y1) in pixels
K = TypeVar("K")
V = TypeVar("V")

_SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_SPLITS |= {"val": "val", "valid": "val", "validation": "val"}
_SPLITS |= {"trainval": "trainval"}  # trains, unless something else puts the image in train or val
_THINGS = "data|dataset|sets?|images?|imgs?|labels?|masks?|annotations?|split|list|files|ids"
_JOINED = re.compile(f"({_THINGS})?({'|'.join(_SPLITS)})({_THINGS})?")  # traindata, but not testis
_DECATHLON = {"imagestr": "train", "labelstr": "train", "imagests": "test", "labelsts": "test"}
_MODELS_WORDS = {"pred", "preds", "predict", "predicted", "prediction", "predictions", "inference"}
_MODELS_WORDS |= {"submission", "overlay", "overlays"}


@dataclass(frozen=True)
class Hints:
    """What the user has said about the folder."""

    names: dict[str, str] = field(default_factory=dict)  # for classes that the data leaves unnamed
    image_column: str | None = None
    label_column: str | None = None
    format: str | None = None
    plane: str = "axial"
    window: str | None = None

    def means_table(self) -> bool:
        return bool(self.image_column or self.label_column or self.format == "table")


@dataclass
class Entry:
    """One image as its annotation describes it, before anything is checked against the file."""

    image: Path | str  # the name as written, if no such file was found
    source: Path  # the annotation
    split: str | None
    labels: list[str] = field(default_factory=list)  # one per box, or those of the image
    boxes: list[Box] = field(default_factory=list)
    crowd: list[bool] = field(default_factory=list)  # may be left empty
    size: tuple[float, float] | None = None  # (width, height), if the annotation states it
    slice: int | None = None  # of a volume, or a frame
    tags: list[str] = field(default_factory=list)  # of the whole image, from a labelling tool
    typed: bool = False  # its label is free text, which may hold several or be left empty
    patient: str = ""  # if the annotation states it
    round: int = 0  # of the corrected export that it is in; 0 for the task's own labels

    def add(self, label: str, box: Box) -> None:
        self.labels.append(label)
        self.boxes.append(box)


@dataclass
class Reading:
    """What one form makes of a folder. The images that it names may be absent."""

    format: str
    kind: Kind
    entries: list[Entry]
    files: set[Path] = field(default_factory=set)  # all that it accounts for
    notes: list[str] = field(default_factory=list)  # how it read them, for data.py to print
    lists: dict[Path, str] = field(default_factory=dict)  # files that it says hold a split

    def __post_init__(self) -> None:
        self.files = self.files | {e.source for e in self.entries if e.source != e.image}

    def classes(self) -> set[str]:
        return {label for entry in self.entries for label in entry.labels}


@dataclass
class Listing:
    """Some of the files under a folder. Its parts share its warnings, and what it has opened."""

    root: Path
    hints: Hints
    images: list[Path]
    others: list[Path]
    warnings: list[tuple[str, str]] = field(default_factory=list)  # what was done, and to what
    parsed: dict[Path, Any] = field(default_factory=dict)
    faults: dict[Path, InputError] = field(default_factory=dict)  # why a file could not be parsed
    scans: dict[Path, Scan] = field(default_factory=dict)

    @cached_property
    def files(self) -> dict[Path, bool]:
        """Whether each is an image."""
        return dict.fromkeys(self.others, False) | dict.fromkeys(self.images, True)

    def part(self, files: Iterable[Path]) -> "Listing":
        found = grouped((self.files[path], path) for path in sorted(files))
        return replace(self, images=found.get(True, []), others=found.get(False, []))

    def without(self, files: Iterable[Path]) -> "Listing":
        return self.part(self.files.keys() - files)

    @cached_property
    def _by_ending(self) -> dict[tuple[str, ...], list[Path]]:
        return grouped(
            ((*folders[start:], spelling), path)
            for path in self.images
            for folders in [tuple(map(fold, self.parts(path.parent)))]
            for spelling in {fold(path.name), fold(stem(path)), case_name(path)}
            for start in range(len(folders) + 1)
        )

    @cached_property
    def _folders(self) -> dict[str, list[Path]]:
        return grouped((x, i) for i in self.images for x in set(map(fold, self.parts(i.parent))))

    @cached_property
    def _dicom_folders(self) -> dict[tuple[str, ...], list[Path]]:
        parts = {self.parts(image.parent) for image in self.images if is_dicom(image)}
        return grouped(
            (tuple(map(fold, folder[start:])), self.root.joinpath(*folder))
            for folder in sorted({each[: end + 1] for each in parts for end in range(len(each))})
            for start in range(len(folder))
        )

    @cached_property
    def _image_splits(self) -> set[str | None]:
        return {self.split(folder) for folder in {image.parent for image in self.images}}

    def warn(self, what: str, cases: Iterable[Path | str] = ("",)) -> None:
        self.warnings += [(what, self.name(case)) for case in cases]

    def said(self) -> list[str]:
        """One line for all the cases of a kind, with their count and the first few."""
        kinds = grouped(self.warnings).items()
        return [f"{what}: {some(cases)}" if any(cases) else what for what, cases in kinds]

    def scan(self, path: Path) -> Scan:
        if path not in self.scans:
            self.scans[path] = open_scan(path.absolute(), self.hints.plane)
        return self.scans[path]

    def parts(self, path: Path) -> tuple[str, ...]:
        return path.parts[len(self.root.parts) :]

    def name(self, path: Path | str) -> str:
        return path if isinstance(path, str) else "/".join(self.parts(path))

    def with_suffix(self, *suffixes: str) -> list[Path]:
        return [path for path in self.others if path.suffix.lower() in suffixes]

    def split(self, path: Path) -> str | None:
        """The split that the last telling part of the path names.

        The Decathlon has all its labelled scans in imagesTr, so test/imagesTr is not for training.
        """
        parts = sorted(self.parts(path), key=lambda part: _DECATHLON.get(part.lower()) != "train")
        return next(filter(None, map(split_in, reversed(parts))), None)

    def default_class(self) -> str:
        """The class of boxes that have none: a bare --names, or else the folder's name."""
        return self.hints.names.get("", Path(os.path.abspath(self.root)).name)

    def is_output(self, path: Path) -> bool:
        """Whether it is named as a model's. A file named after its image says nothing by that."""
        own = "" if self.has(path.name) or self.has(path.stem) else path.stem
        return bool(_MODELS_WORDS & set(words(f"{self.name(path.parent)} {own}")))

    def by_people(self, paths: list[Path]) -> list[Path]:
        """The paths less those named as a model's output, unless that leaves none."""
        return [path for path in paths if not self.is_output(path)] or paths

    def has(self, name: str) -> bool:
        """Whether some image has this file name, with or without its folders and extension."""
        return (fold(re.split(r"[\\/]", name)[-1]),) in self._by_ending

    def knows(self, name: str) -> bool:
        return self.has(name) or bool(self.inside(name))

    def inside(self, folder: str) -> list[Path]:
        """The images under any folder of this name."""
        return self._folders.get(fold(folder.strip("/")), [])

    def series(self, written: str) -> list[Path]:
        """The folders with DICOM below them that it may mean, less another computer's part."""
        parts = tuple(filter(None, re.split(r"[\\/]", fold(written))))
        while parts and parts not in self._dicom_folders and parts[0] not in self._folders:
            parts = parts[1:]
        return self._dicom_folders.get(parts, [])

    def entry(self, written: str, source: Path, split: str | None = None) -> Entry:
        """For an image that `source` names. With no split of its own, it has the source's."""
        split = split or self.split(source)
        return Entry(self.find(written, source, split) or written, source, split)

    def entry_of(self, source: Path, stated: str) -> Entry:
        """For a file about one image. Renaming leaves the `stated` name stale, so it comes last."""
        split = self.split(source.parent)
        own = stated if stem(Path(stated.replace("\\", "/"))) == source.stem else source.stem
        found = (self.find(name, source, split) for name in (own, source.stem, stated))
        return Entry(next(filter(None, found), stated or own), source, split)

    def find(
        self, written: str, source: Path, split: str | None, strict: bool = True
    ) -> Path | None:
        """The image that `source`, an annotation of `split`, means by `written`.

        A name that fits two images is an error or, if not `strict`, names none.
        """
        parts = [part for part in re.split(r"[\\/]", written) if part not in ("", ".", "..")]
        ending = tuple(map(fold, parts))
        beside = (*map(fold, self.parts(source.parent)), *ending)
        if len(beside) > 1 and beside in self._by_ending:  # quick when every patient has a 1.png
            ending = beside
        while ending and ending not in self._by_ending:
            if len(ending) == 2 and ending[0] in self._folders:
                return None  # patient1/a.png is missing, and patient2/a.png is not it
            ending = ending[1:]
        found = self._by_ending.get(ending, [])
        # train/1.png is not the 1.png of test/labels.json, though it may be that of val.csv.
        own_folder = split in self._image_splits or split == self.split(source.parent)
        if len(ending) == 1 and split and own_folder:
            found = [path for path in found if self.split(path.parent) in (split, None)]
        if len(found) < 2:
            return found[0] if found else None

        def fit(path: Path) -> tuple[bool, bool, int, bool]:
            return (
                path == source.parent.joinpath(*parts),
                self.split(path.parent) == split,
                len(os.path.commonprefix([path.parent.parts, source.parent.parts])),
                parts[-1] in (path.name, stem(path)),
            )

        best, second = sorted(found, key=fit, reverse=True)[:2]
        if strict and fit(best) == fit(second):
            raise InputError(f"{source}: {written!r} could be {best} or {second}")
        return best if fit(best) > fit(second) else None


def grouped(pairs: Iterable[tuple[K, V]]) -> dict[K, list[V]]:
    found: dict[K, list[V]] = {}
    for key, value in pairs:
        found.setdefault(key, []).append(value)
    return found


def some(cases: Sequence[str]) -> str:
    return f"{len(cases)} ({', '.join(cases[:3])}{', ...' if len(cases) > 3 else ''})"


def fold(text: str) -> str:
    """Letter case aside, and macOS's way of spelling accents in file names."""
    return unicodedata.normalize("NFKC", text).casefold()


def natural(text: str) -> tuple[str, str]:
    """To sort by, so that 2 comes before 10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), text), text


def case_name(path: Path) -> str:
    """The stem, without the _0000 by which nnU-Net marks a case's first channel."""
    name = fold(stem(path))
    return name.removesuffix("_0000") if fold(path.parent.name).startswith("images") else name


def words(text: str) -> list[str]:
    """'instances_train2017' -> instances, train; 'TestSet' and 'testset' -> test, set."""
    found = re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", text).lower())
    parts = (match.groups() if (match := _JOINED.fullmatch(word)) else [word] for word in found)
    return [word for part in parts for word in part if word]


def split_named(text: str) -> str | None:
    """'train', 'val', 'test' or 'trainval', if the whole text is a name for one."""
    return _SPLITS.get(text.lower())


def split_in(text: str) -> str | None:
    """The same for a longer name such as 'train2017', 'valdata' or 'a. Training Set'."""
    if text.lower() in _DECATHLON:
        return _DECATHLON[text.lower()]
    found = {_SPLITS[word] for word in words(text) if word in _SPLITS}
    if found == {"train", "val"}:
        return "trainval"
    return found.pop() if len(found) == 1 else None
