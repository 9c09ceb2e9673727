"""Splits that files of their own name, whatever form the labels have.

    train.txt, test_ids.txt, val.csv   a line per image, or per folder of images
    splits.csv                         a line per image, with train, val or test in it
    splits.json, dataset.json          {"train": [...], "val": [...]}

Lists that put an image on two sides, as those of folds do, are not used, and a warning says so.
"""

import csv
import re
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from data import InputError
from support.readers.documents import documents
from support.readers.listing import (
    TABLES,
    Listing,
    Reading,
    glance,
    read_text,
    split_in,
    split_named,
)

_OVERRULED = ("voc", "yolo", "masks", "class folders")  # their splits are only folder names


class Line(NamedTuple):
    name: str
    split: str
    images: list[Path]  # that the name means
    rest: tuple[str, ...] = ()  # whatever else it says


def apply(reading: Reading, listing: Listing) -> None:
    """Put the entries in the splits that list their images."""
    own = [entry.split or _folders_split(entry.image, listing) for entry in reading.entries]
    has_splits = len(set(own) - {None}) > 1
    texts = [path for path in listing.with_suffix(".txt") if path not in reading.files]
    texts = [path for path in texts if path.parent.name == "Main"] or texts  # VOC has others
    plain = reading.lists or {path: split for path in texts if (split := split_named(path.stem))}
    lists = {path: _lines(path, split, listing) for path, split in plain.items()}
    lists = lists or _other_lists(texts, reading, listing)

    listed: dict[Path | str, list[str | None]] = defaultdict(list)
    for line in (line for lines in lists.values() for line in lines):
        for image in line.images:
            listed[image].append(line.split)
    sides = [set(splits) - {"trainval"} for splits in listed.values()]
    named = {line.split for lines in lists.values() for line in lines}
    if not plain and (len(named) < 2 or any(len(side) > 1 for side in sides)):
        if named - {"train"} and not has_splits:
            listing.warn("lists of splits not used (name two train.txt and test.txt)", list(lists))
        return
    reading.files |= {path for path, lines in lists.items() if _adds_nothing(lines, reading)}
    if has_splits and not (plain and reading.format in _OVERRULED):
        if any(split not in listed.get(e.image, [split]) for e, split in zip(reading.entries, own)):
            listing.warn("lists that disagree with the data's own splits, not used", list(lists))
        return
    for path, lines in lists.items():
        unknown = [line.name for line in lines if not line.images]
        listing.warn(f"lines of {listing.name(path)} that name no image", unknown)
    reading.entries = [
        replace(entry, split=split)
        for entry in reading.entries
        for split in dict.fromkeys(listed.get(entry.image) or [entry.split])
    ]


def _folders_split(image: Path | str, listing: Listing) -> str | None:
    return listing.split(image.parent) if isinstance(image, Path) else None


def _adds_nothing(lines: list[Line], reading: Reading) -> bool:
    """`ill/a.png 1` may repeat the folder's class by a code. If it does not, it is a label."""
    if reading.format != "class folders" or not any(line.rest for line in lines):
        return True
    classes = {entry.image: entry.labels[0] for entry in reading.entries}
    pairs = {(line.rest, classes.get(image)) for line in lines for image in line.images}
    return len(pairs) == len(dict(pairs)) == len({label for _, label in pairs})


def _other_lists(texts: list[Path], reading: Reading, listing: Listing) -> dict[Path, list[Line]]:
    """Files of other names and kinds, if they name images."""
    lists = {}
    for path in texts + [p for p in listing.with_suffix(*TABLES) if p not in reading.files]:
        if split_in(path.stem) or re.search(r"(?i)\btest(ing)?\b|\bval", glance(path)):
            with suppress(InputError):
                lists[path] = _lines(path, split_in(path.stem), listing)
    for path, document in documents(listing, ".json").items():
        named = [
            (str(item.get("image") if isinstance(item, dict) else item), split)
            for key, items in (document.items() if isinstance(document, dict) else ())
            if isinstance(items, list) and (split := split_in(key))
            for item in items
        ]
        lists[path] = [Line(n, split, _meant(n, path, split, listing)) for n, split in named]
    paths = [path for path, lines in lists.items() if any(line.images for line in lines)]
    return {path: lists[path] for path in listing.by_people(paths)}


def _lines(path: Path, split: str | None, listing: Listing) -> list[Line]:
    """The name is in the column that names most images. A split in the line outranks the file's."""

    def known(name: str) -> bool:
        return listing.has(re.split(r"[\\/]", name)[-1]) or bool(listing.inside(name))

    rows = []
    for text in filter(None, map(str.strip, read_text(path).splitlines())):
        mark = next((mark for mark in "\t;," if mark in text), " ")
        cells = [cell.strip() for cell in next(csv.reader([text[:10_000]], delimiter=mark))]
        if mark == " " and known(text.rpartition(" ")[0]):  # the name may hold spaces too
            cells = text.rsplit(" ", 1)
        whole = listing.has(text) or (known(text) and not any(map(known, cells[:-1])))
        rows.append([text] if whole and path.suffix.lower() not in TABLES else cells)
    if path.suffix.lower() in TABLES and rows and not any(map(known, rows[0])):
        header, *rows = rows  # a column with no name holds row numbers
        rows = [[cell for cell, name in zip(row, header) if name] for row in rows]
    distinct = {(i, cell) for row in rows for i, cell in enumerate(row) if not split_named(cell)}
    hits = Counter(i for i, cell in distinct if known(cell))
    column = max(sorted(hits), key=hits.__getitem__, default=0)
    lines = []
    for row in (row for row in rows if len(row) > column):
        name = row.pop(column)
        if name and (own := next(filter(None, map(split_named, row)), split)):
            rest = tuple(cell for cell in row if cell and not split_named(cell))
            lines.append(Line(name, own, _meant(name, path, own, listing), rest))
    return lines


def _meant(name: str, source: Path, split: str, listing: Listing) -> list[Path]:
    with suppress(InputError):  # a name that fits two images names none
        if image := listing.find(name, source, split):
            return [image]
    return listing.inside(name)
