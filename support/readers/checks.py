"""What a reader found, checked against the image files in the same way for every form."""

import re
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

from data import Dataset, InputError, Sample
from support.readers.listing import Entry, Listing, Reading, fold, some

MAX_CLASSES = 2_000
_NO_FINDING = re.compile(r"no[\W_]?(findings?|objects?|lesions?)", re.IGNORECASE)
_NORMAL = re.compile("normal|negative|healthy|none|background", re.IGNORECASE)

Notes = dict[str, list[str]]  # what happened -> to which images


def to_dataset(reading: Reading, listing: Listing) -> Dataset:
    detection, window = reading.kind == "detection", listing.hints.window
    notes: Notes = defaultdict(list)
    groups = {
        split: [each for entry in entries for each in _slices(entry, listing, notes)]
        for split, entries in _by_split(reading, listing).items()
    }
    if detection:
        _refuse_fractions([entry for entries in groups.values() for entry in entries])
        groups = {s: [_fit_boxes(e, listing, notes) for e in found] for s, found in groups.items()}
    for what, cases in notes.items():
        listing.warn(what, cases)
    for split in [split for split, entries in groups.items() if not any(e.labels for e in entries)]:
        listing.warnings.append(f"the {split} split has no labels and is left out")
        del groups[split]
    if not groups:
        raise InputError(f"{listing.root}: no image has a {'usable box' if detection else 'label'}")
    kept = [entry for entries in groups.values() for entry in entries]
    classes, index = number_classes(kept, listing)
    _warn_of_scans(list(dict.fromkeys(Path(entry.image) for entry in kept)), listing)

    def sample(entry: Entry) -> Sample:
        labels = [index[label] for label in entry.labels]
        return replace(
            listing.scan(Path(entry.image)).sample(entry.slice, window),
            name=_name(entry, listing),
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
    return Dataset(reading.kind, reading.format, classes, splits, multilabel, warnings)


def _name(entry: Entry, listing: Listing) -> str:
    return listing.name(entry.image) + ("" if entry.slice is None else f"#{entry.slice:03}")


def _slices(entry: Entry, listing: Listing, notes: Notes) -> list[Entry]:
    """What is said of a whole volume is said of each slice. That cannot be so for a box."""
    scan, name = listing.scan(Path(entry.image)), listing.name(entry.image)
    if entry.slice in scan.slices:
        return [entry]
    count = len(scan.slices)
    if entry.slice is not None:
        raise InputError(f"{entry.source}: {name} has slices 0 to {count - 1}, not {entry.slice}")
    if entry.boxes and count > 1:
        raise InputError(
            f"{entry.source}: {name} has {count} slices or frames; say which one each box is on, "
            "in a table with a `slice` column"
        )
    if entry.labels and count > 1:
        notes["files whose label is given to every slice or frame"].append(name)
    return [replace(entry, slice=number) for number in scan.slices]


def _warn_of_scans(paths: list[Path], listing: Listing) -> None:
    deep = [path for path in paths if listing.scan(path).channels > 1]
    listing.warn("volumes with a fourth axis, of which only the first is read", deep)
    if window := listing.hints.window:
        unmoved = [path for path in paths if not listing.scan(path).takes(window)]
        listing.warn(
            f"images that are not CT, so --window {window} leaves them as they are", unmoved
        )


def _refuse_fractions(entries: list[Entry]) -> None:
    """A file whose boxes all lie in the first two pixels. Rounding takes a fraction past 1."""
    values: dict[Path, list[float]] = defaultdict(list)
    for entry in entries:
        values[entry.source] += [v for b in entry.boxes if b[0] < b[2] and b[1] < b[3] for v in b]
    for source, found in values.items():
        if any(value % 1 for value in found) and max(found) <= 2:
            raise InputError(f"{source}: the boxes are fractions; give them in pixels")


def _by_split(reading: Reading, listing: Listing) -> dict[str, list[Entry]]:
    """Entries by split, each image once in it and each with its file."""
    found: dict[str | None, dict[tuple, Entry]] = defaultdict(dict)
    firsts: dict[tuple, Entry] = {}
    for entry in reading.entries:
        split, key = entry.split, (entry.image, entry.slice)
        if split is None and isinstance(entry.image, Path) and entry.source != entry.image:
            split = listing.split(entry.image.parent)
        found[split].setdefault(key, entry)
        absent_in = split if isinstance(entry.image, str) else None  # a name may recur by split
        first = firsts.setdefault((key, absent_in), entry)
        if (first.labels, first.boxes) != (entry.labels, entry.boxes):
            raise InputError(
                f"{entry.source}: {_name(entry, listing)} is labelled a second time, "
                f"differently (first in {first.source})"
            )
    for loose in ("trainval", None):
        placed = {key for split in ("train", "val", "test") for key in found[split]}
        rest = {key: entry for key, entry in found[loose].items() if key not in placed}
        if placed and loose is None:
            images = list(dict.fromkeys(image for image, _ in rest))
            listing.warn("images in no split, used for training", images)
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
    used = {entry.image for entry in reading.entries}
    unused = [image for image in listing.images if image not in used]
    listing.warn("images with no annotation, left out", unused)
    return groups


def _not_found(entries: list[Entry], listing: Listing) -> InputError:
    names = some([repr(entry.image) for entry in entries])
    return InputError(f"{entries[0].source}: images not found in {listing.root}: {names}")


def _fit_boxes(entry: Entry, listing: Listing, notes: Notes) -> Entry:
    """The entry with its boxes clipped to the image, less the empty ones and the placeholders."""
    scan = listing.scan(Path(entry.image))
    name, (width, height), turned = _name(entry, listing), scan.size, scan.turned
    if entry.size and entry.size != scan.size:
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
    nothing = np.array([bool(_NO_FINDING.fullmatch(x.strip())) for x in entry.labels], dtype=bool)
    nothing |= (given == (0, 0, 1, 1)).all(1)
    keep = (sides > 0).all(1) & ~nothing
    mostly_outside = keep & (2 * sides < given[:, 2:] - given[:, :2]).any(1)
    empty, tiny = ~keep & ~nothing, keep & (sides < 1).all(1)
    whole = keep & (sides >= (width - 1, height - 1)).all(1)
    normal = [x for x, covers in zip(entry.labels, whole) if covers and _NORMAL.fullmatch(x)]
    notes["whole images boxed as normal, which is learned as a class"] += [name] * len(normal)
    notes["placeholders for no finding, not read as boxes"] += [name] * int(nothing.sum())
    notes["degenerate boxes (no area inside the image) dropped"] += [name] * int(empty.sum())
    notes["boxes smaller than a pixel (are they fractions?)"] += [name] * int(tiny.sum())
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
    joined += [key for key in order if " " in key and set(key.split()) <= spellings.keys()]
    listing.warn("labels with a comma or a space, read as one (write ; between several)", joined)
    index = {label: i for i, key in enumerate(order) for label in spellings[key]}
    # A folder's name need not be UTF-8, and neither the tokenizer nor a plot takes the rest.
    texts = [spellings[key][0].strip().encode(errors="backslashreplace") for key in order]
    return [text.decode() for text in texts], index
