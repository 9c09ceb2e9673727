"""A folder of labelled images, in whichever layout it has, to a Dataset.

There are two steps. `read_annotations` tries the formats in a fixed order and lists what the first
that fits says. `to_dataset` checks that against the image files, the same way for every format.
"""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np

from data import Dataset, InputError, Kind, Sample
from support.readers.annotations import apply_split_lists, read_coco, read_voc, read_yolo
from support.readers.images import open_image, read_header
from support.readers.listing import MAX_CLASSES, Entry, Listing, fold, some, split_in, split_named
from support.readers.masks import read_masks
from support.readers.tables import Table, read_tables, table_entries

_TABLES = (".csv", ".tsv")
_WORKBOOKS = (".xlsx", ".xls", ".ods")
_NOT_CLASSES = {"images", "image", "imgs", "img", "jpegimages"}


@dataclass
class Annotations:
    """What a folder's annotations say. The images they name may be absent."""

    listing: Listing
    kind: Kind
    format: str
    entries: list[Entry]
    tables: list[Table] = field(default_factory=list)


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
    return to_dataset(read_annotations(folder, names or {}, image_column, label_column))


def check_images(samples: Iterable[Sample]) -> None:
    """Decode every image, so that a damaged one is found before training starts."""
    for sample in samples:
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


def read_annotations(
    folder: Path, names: dict[str, str], image_column: str | None, label_column: str | None
) -> Annotations:
    if not folder.exists():
        raise InputError(f"{folder}: no such folder")
    if folder.is_dir():
        listing = Listing(folder)
        paths = listing.with_suffix(*_TABLES)
    elif folder.suffix.lower() in _TABLES:
        listing, paths = Listing(folder.parent), [folder]
    else:
        raise InputError(f"{folder}: expected a folder, or a table saved as CSV")

    if folder.is_dir() and not (paths and (image_column or label_column)):
        readers: dict[str, Callable[[Listing], list[Entry]]] = {
            "coco": read_coco,
            "voc": read_voc,
            "yolo": partial(read_yolo, names=names),
            "masks": partial(read_masks, names=names),
        }
        for format, read in readers.items():
            if entries := read(listing):
                listing.warn(f"read as {format}; tables not used (give one's path for that)", paths)
                return Annotations(listing, "detection", format, entries)

    tables, unrelated = read_tables(paths, listing, image_column, label_column)
    entries = [] if tables or folder.is_file() else _class_folders(listing)
    if unrelated and not (tables or entries):
        raise unrelated[0]
    listing.warnings += [f"not used: {error}" for error in unrelated]
    if tables:
        return _from_tables(listing, tables, names)
    if entries:
        unread = listing.with_suffix(".json", ".xml", ".mat", *_WORKBOOKS)
        listing.warn("folder names are read as the classes; files not used", unread)
        return Annotations(listing, "classification", "class folders", entries)
    for path in listing.with_suffix(*_WORKBOOKS):
        raise InputError(f"{path}: workbooks are not read; save the sheet as CSV UTF-8")
    if not listing.images:
        raise InputError(f"{folder}: no images in this folder")
    read_header(listing.images[0])  # if it is DICOM or NIfTI, that is the thing to mend first
    raise InputError(
        f"{folder}: found images but no labels; expected COCO JSON, VOC XML, YOLO text files, "
        "a CSV table, a masks folder, or a folder for each class"
    )


def _from_tables(listing: Listing, tables: list[Table], names: dict[str, str]) -> Annotations:
    first = tables[0]
    entries = [entry for table in tables for entry in table_entries(table, listing, names)]
    if first.box:
        return Annotations(listing, "detection", "box table", entries, tables)
    if len(first.labels) == 1:  # with flags, a row of zeros is an image with no finding
        if any(len(entry.labels) > 1 for entry in entries):
            empty = [entry.image for entry in entries if not entry.labels]
            listing.warn("images with an empty label, taken to have no finding", empty)
        else:
            listing.warn("rows with no label, left out", [e.image for e in entries if not e.labels])
            entries = [entry for entry in entries if entry.labels]
    if not any(entry.labels for entry in entries):
        raise InputError(f"{first.path}: no row has a label")
    return Annotations(listing, "classification", "label table", entries, tables)


def _class_folders(listing: Listing) -> list[Entry]:
    """[split/]class/.../image, or class/split/image. Folders that all images share are skipped."""
    paths = {image: listing.parts(image.parent) for image in listing.images}
    # A class may be called "test positive", so loose split names count only if every image has one.
    loose = all(any(map(split_in, folders)) for folders in paths.values() if folders)
    split_of = split_in if loose else split_named
    rows, class_first = [], []
    for image, folders in paths.items():
        folders = tuple(name for name in folders if name.lower() not in _NOT_CLASSES)
        exact = [i for i, name in enumerate(folders) if split_named(name)]
        at = (exact or [i for i, name in enumerate(folders) if split_of(name)] or [-1])[0]
        split = split_of(folders[at]) if at >= 0 else None
        if folders[at + 1 :]:
            rows.append((image, split, folders[at + 1 :]))
        elif at > 0:
            class_first.append((image, split, folders[:at]))
    rows = rows or class_first
    if not rows:
        return []
    depth = 0
    while len({row[2][depth] for row in rows}) == 1 and all(len(r[2]) > depth + 1 for r in rows):
        depth += 1
    entries = [Entry(image, image, split, [folders[depth]]) for image, split, folders in rows]
    if len({entry.labels[0] for entry in entries}) == 1:
        if len(rows) < len(listing.images):
            return []  # images/ beside one other folder is not a set of classes
        listing.warnings.append(f"the only class is the folder {entries[0].labels[0]!r}")
    return apply_split_lists(listing, entries)


def to_dataset(annotations: Annotations) -> Dataset:
    listing, detection = annotations.listing, annotations.kind == "detection"
    groups = _by_split(annotations)
    notes: dict[str, list[str]] = defaultdict(list)  # what happened -> to which images
    sizes = {}
    for entries in groups.values():
        for i, entry in enumerate(entries):
            sizes[entry.image], turned = read_header(Path(entry.image))
            if detection:
                entries[i] = _fit_boxes(entry, sizes[entry.image], turned, listing, notes)
    for what, cases in notes.items():
        listing.warn(what, cases)
    for split in [split for split, entries in groups.items() if not any(e.labels for e in entries)]:
        listing.warnings.append(f"the {split} split has no labels and is left out")
        del groups[split]
    if not groups:
        raise InputError(f"{listing.root}: no image has a {'usable box' if detection else 'label'}")

    kept = [entry for entries in groups.values() for entry in entries]
    if detection and max(max(box) for entry in kept for box in entry.boxes) <= 1:
        raise InputError(f"{kept[0].source}: the boxes are fractions; give them in pixels")
    classes, index = number_classes(kept, listing)

    def sample(entry: Entry) -> Sample:
        path, labels = Path(entry.image), [index[label] for label in entry.labels]
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        return Sample(
            name=listing.name(path),
            digest=digest,
            load=partial(open_image, path.absolute()),
            size=sizes[path],
            labels=tuple(labels if detection else sorted(set(labels))),
            boxes=np.array(entry.boxes, dtype=np.float64).reshape(-1, 4),
            crowd=tuple(entry.crowd) if any(entry.crowd) else (),
        )

    splits = {
        split: sorted(map(sample, entries), key=lambda sample: sample.name)
        for split, entries in groups.items()
    }
    multilabel = not detection and any(len(s.labels) != 1 for x in splits.values() for s in x)
    warnings = list(dict.fromkeys(listing.warnings))
    return Dataset(annotations.kind, annotations.format, classes, splits, multilabel, warnings)


def _by_split(annotations: Annotations) -> dict[str, list[Entry]]:
    """Entries by split, each image once in it and each with its file."""
    listing = annotations.listing
    found: dict[str | None, dict[Path | str, Entry]] = defaultdict(dict)
    firsts: dict[tuple, Entry] = {}
    for entry in annotations.entries:
        split = entry.split
        if split is None and isinstance(entry.image, Path) and entry.source != entry.image:
            split = listing.split(entry.image.parent)
        found[split].setdefault(entry.image, entry)
        absent_in = split if isinstance(entry.image, str) else None  # a name may recur by split
        first = firsts.setdefault((entry.image, absent_in), entry)
        if (first.labels, first.boxes) != (entry.labels, entry.boxes):
            raise InputError(
                f"{entry.source}: {listing.name(entry.image)} is labelled a second time, "
                f"differently (first in {first.source})"
            )
    for loose in ("trainval", None):
        placed = {image for split in ("train", "val", "test") for image in found[split]}
        rest = {image: entry for image, entry in found[loose].items() if image not in placed}
        if placed and loose is None:
            listing.warn("images in no split, used for training", list(rest))
        found["train"] |= rest

    groups, absent = {}, []
    for split in filter(found.get, ("train", "val", "test")):
        missing = [entry for entry in found[split].values() if isinstance(entry.image, str)]
        if len(missing) == len(found[split]):
            listing.warnings.append(f"the {split} split's images are absent, so it is left out")
            absent += missing
        elif missing:
            raise _not_found(missing, listing)
        else:
            groups[split] = list(found[split].values())
    if not groups:
        raise _not_found(absent, listing)
    used = {entry.image for entry in annotations.entries}
    unused = [image for image in listing.images if image not in used]
    listing.warn("images with no annotation, left out", unused)
    return groups


def _not_found(entries: list[Entry], listing: Listing) -> InputError:
    names = some([repr(entry.image) for entry in entries])
    return InputError(f"{entries[0].source}: images not found in {listing.root}: {names}")


def _fit_boxes(
    entry: Entry, size: tuple[int, int], turned: bool, listing: Listing, notes: dict[str, list[str]]
) -> Entry:
    """The entry with its boxes clipped to the image, and the empty ones dropped."""
    name, (width, height) = listing.name(entry.image), size
    if entry.size and entry.size != size:
        hint = " after its EXIF rotation; export the images upright" if turned else ""
        raise InputError(
            f"{entry.image}: {entry.source.name} says {entry.size[0]:g} x {entry.size[1]:g} "
            f"pixels, but the image is {width} x {height}{hint}"
        )
    if turned and entry.boxes and not (entry.size and width != height):
        notes["images with an EXIF rotation, whose boxes are taken as drawn upright"].append(name)
    given = np.array(entry.boxes, dtype=np.float64).reshape(-1, 4)  # [n, 4]
    boxes = given.clip(0, [width, height, width, height])
    sides = boxes[:, 2:] - boxes[:, :2]  # [n, 2]
    keep = (sides > 0).all(1)
    mostly_outside = keep & (2 * sides < given[:, 2:] - given[:, :2]).any(1)
    notes["degenerate boxes (no area inside the image) dropped"] += [name] * int((~keep).sum())
    notes["boxes mostly outside their image, clipped"] += [name] * int(mostly_outside.sum())
    return replace(
        entry,
        labels=[label for label, kept in zip(entry.labels, keep) if kept],
        boxes=boxes[keep].tolist(),
        crowd=[crowd for crowd, kept in zip(entry.crowd, keep) if kept],
    )


def number_classes(entries: list[Entry], listing: Listing) -> tuple[list[str], dict[str, int]]:
    """The classes in use, in natural order (2 before 10), and the index of each spelling."""
    for entry in entries:
        if not all(label.strip() for label in entry.labels):
            raise InputError(f"{entry.source}: a box of {listing.name(entry.image)} has no class")
    spellings = defaultdict(list)  # RBC and rbc, or 1 and 1.0, are one class; the commonest first
    for label, _ in Counter(label for entry in entries for label in entry.labels).most_common():
        spellings[
            re.sub(r"^(\d+)[.,]0+$", r"\1", fold(" ".join(label.strip("\0").split())))
        ].append(label)
    if len(spellings) > MAX_CLASSES:
        raise InputError(
            f"{entries[0].source}: {len(spellings):,} classes, and the limit is {MAX_CLASSES:,}"
        )
    order = sorted(spellings, key=lambda key: (re.sub(r"\d+", lambda m: m[0].zfill(20), key), key))
    merged = [" = ".join(map(repr, same)) for same in spellings.values() if len(same) > 1]
    listing.warn("classes spelled in several ways, read as one", merged)
    joined = [key for key in order if any(p.strip() in spellings for p in key.split(",")[1:])]
    listing.warn("labels with a comma, read as one class (write ; between several)", joined)
    index = {label: i for i, key in enumerate(order) for label in spellings[key]}
    return [spellings[key][0].strip() for key in order], index
