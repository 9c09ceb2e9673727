"""A folder of labelled images, in whichever form it has, to a Dataset.

1. Each form's reader is asked in turn. It answers None, or a Reading: an Entry for each image,
   and the files that it accounts for. --format asks only one.
2. Lists of images give the entries their splits.
3. Files that are left over and look like annotations are reported.
4. The entries are checked against the image files.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

from data import Dataset, InputError, Sample
from support.readers import (
    class_folders,
    coco,
    cvat,
    label_studio,
    labelme,
    leftovers,
    masks,
    split_lists,
    tables,
    voc,
    yolo,
)
from support.readers.checks import to_dataset
from support.readers.images import parse_window
from support.readers.listing import TABLES, Hints, Listing, Reading, some
from support.readers.nifti import PLANES

FORMS: dict[str, Callable[[Listing], Reading | None]] = {
    "coco": coco.read,
    "voc": voc.read,
    "yolo": yolo.read,
    "masks": masks.read,
    "cvat": cvat.read,
    "labelme": labelme.read,
    "label studio": label_studio.read,
    "table": tables.read,
    "class folders": class_folders.read,
}
_KINDS_OF_TABLE = ("box table", "label table")
FORMATS = [name.replace(" ", "-") for name in (*FORMS, *_KINDS_OF_TABLE)]  # of --format


def read_folder(
    folder: Path,
    *,
    names: dict[str, str] | None = None,
    image_column: str | None = None,
    label_column: str | None = None,
    format: str | None = None,
    plane: str = "axial",
    window: str | None = None,
) -> Dataset:
    """`folder` may also be one table. `names` names only the classes that the data does not."""
    hints = Hints(names or {}, image_column, label_column, format, plane, window)
    return to_dataset(*read_annotations(folder, hints))


def read_annotations(folder: Path, hints: Hints) -> tuple[Reading, Listing]:
    listing = _listing(folder, _checked(hints))
    for form in _forms(listing):
        listing.warnings.clear()
        if reading := FORMS[form](listing):
            break
    else:
        raise _nothing_read(folder, listing)
    split_lists.apply(reading, listing)
    if folder.is_dir():
        _report_leftovers(reading, listing)
    return reading, listing


def _checked(hints: Hints) -> Hints:
    parse_window(hints.window)
    if hints.plane not in PLANES:
        raise InputError(f"--plane {hints.plane}: expected {', '.join(PLANES)}")
    if not hints.format:
        return hints
    form = re.sub("[-_]", " ", hints.format.lower())
    form = {"folders": "class folders"}.get(form, form)
    if form not in (*FORMS, *_KINDS_OF_TABLE):
        raise InputError(f"--format {hints.format}: expected one of {', '.join(FORMATS)}")
    return replace(hints, format=form)


def _listing(folder: Path, hints: Hints) -> Listing:
    if not folder.exists():
        raise InputError(f"{folder}: no such folder")
    if folder.is_dir():
        return Listing(folder, hints)
    if folder.suffix.lower() not in TABLES:
        raise InputError(f"{folder}: expected a folder, or a table saved as CSV")
    listing = Listing(folder.parent, replace(hints, format=hints.format or "table"))
    listing.others = [folder, *listing.with_suffix(".txt")]
    return listing


def _forms(listing: Listing) -> list[str]:
    hints = listing.hints
    if hints.format == "table":
        return ["label studio", "table"]  # its CSV is one too
    if hints.format:
        return ["table" if hints.format in _KINDS_OF_TABLE else hints.format]
    if (hints.image_column or hints.label_column) and listing.with_suffix(*TABLES):
        return ["label studio", "table", "class folders"]
    return list(FORMS)


def _report_leftovers(reading: Reading, listing: Listing) -> None:
    unused = leftovers.annotations(reading, listing)
    faults = {p: e for p, e in listing.parsed.items() if isinstance(e, InputError)}
    if reading.format == "class folders" and not listing.hints.format:
        advice = "if the folders' names are the classes, give --format class-folders"
        for path in unused:
            raise InputError(f"{faults.get(path) or _unread(path, unused, listing)}; {advice}")
        for path in leftovers.masks(listing):
            raise InputError(f"{_unpaired(path)}; {advice}")
    listing.warn(f"read as {reading.format} (--format chooses); files not used", unused)
    rest = [path for path in faults if path not in reading.files and path not in unused]
    listing.warnings += [f"not used: {faults[path]}" for path in rest[:3]]
    if len({entry.split for entry in reading.entries}) == 1:
        listing.warn("files that may name splits, not used", leftovers.splits(reading, listing))


def _nothing_read(folder: Path, listing: Listing) -> InputError:
    """The likeliest cause."""
    form = listing.hints.format
    unused = leftovers.annotations(Reading("", "detection", []), listing)
    faults = {p: e for p, e in listing.parsed.items() if isinstance(e, InputError)}
    for path in [p for p in unused if p in faults] + [p for p in faults if not unused or form]:
        return faults[path]
    if not listing.images:
        return InputError(f"{folder}: no images in this folder")
    listing.scan(listing.images[0])  # if a package is missing, that is the thing to mend first
    if form:
        return InputError(f"{folder}: --format {form.replace(' ', '-')} finds no such labels here")
    for path in unused:
        return InputError(_unread(path, unused, listing))
    for path in leftovers.masks(listing):
        return InputError(_unpaired(path))
    return InputError(
        f"{folder}: found images but no labels; the forms read are {', '.join(FORMS)}"
    )


def _unread(path: Path, unused: list[Path], listing: Listing) -> str:
    if path.suffix.lower() in leftovers.WORKBOOKS:
        return f'{path}: workbooks are not read; save the sheet as "CSV UTF-8"'
    more = f", as do {some([listing.name(p) for p in unused[1:]])}" if unused[1:] else ""
    return f"{path}: looks like annotations{more}, but in no form that is read ({', '.join(FORMS)})"


def _unpaired(path: Path) -> str:
    return f"{path}: looks like a mask; name it IMAGE_mask or masks/IMAGE, after its image"


def check_images(samples: Iterable[Sample]) -> None:
    """Decode every image, so that a damaged one is found before training starts."""
    for sample in sorted(samples, key=lambda sample: sample.name):  # a volume's slices together
        sample.load()


def parse_names(items: list[str]) -> dict[str, str]:
    """['RBC=red blood cell', 'polyp'] -> {'RBC': 'red blood cell', '': 'polyp'}"""
    names: dict[str, str] = {}
    for item in items:
        code, equals, text = (part.strip() for part in item.rpartition("="))
        if not text or (equals and not code):
            raise InputError(f'--names {item!r}: expected CODE="some words", or one name')
        if names.setdefault(code, text) != text:
            raise InputError(f"--names gives {code or 'the class'} two names; write CODE=NAME once")
    return names
