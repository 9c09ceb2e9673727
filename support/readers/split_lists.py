"""Splits that files of their own name, whatever form the labels have.

    train.txt, test_ids.txt, val.csv   a line per image, or per folder of images
    splits.csv                         a line per image, with train, val or test in it
    splits.json, dataset.json          {"train": [...], "val": [...]}

Where two files claim one split, as folds do, none is used, and a warning says so.
"""

import csv
import re
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from data import InputError
from support.readers.documents import documents
from support.readers.listing import (
    TABLES,
    Entry,
    Listing,
    Reading,
    fold,
    glance,
    read_text,
    split_in,
    split_named,
)

Lines = list[tuple[str, str]]  # (name as written, split)
_OVERRULED = ("voc", "yolo", "masks", "class folders")  # their splits are only folder names


def apply(reading: Reading, listing: Listing) -> None:
    """Put the entries in the splits that list their images."""
    texts = [path for path in listing.with_suffix(".txt") if path not in reading.files]
    texts = [path for path in texts if path.parent.name == "Main"] or texts  # VOC has others
    plain = reading.lists or {path: split for path in texts if (split := split_named(path.stem))}
    lists = {path: _lines(path, split, listing) for path, split in plain.items()}
    lists = lists or _other_lists(texts, reading, listing)

    folders = defaultdict(list)
    for image in listing.images if lists else ():
        for folder in set(listing.parts(image.parent)):
            folders[fold(folder)].append(image)
    listed: dict[Path | str, list[str | None]] = defaultdict(list)
    for path, lines in lists.items():
        unknown = []
        for name, split in lines:
            images = folders.get(fold(name.strip("/")), [])
            with suppress(InputError):  # a name that fits two images
                images = [image] if (image := listing.find(name, path, split)) else images
            unknown += [name] * (not images)
            for image in images:
                listed[image].append(split)
        listing.warn(f"lines of {listing.name(path)} that name no image", unknown)
    reading.files |= {path for path in lists if is_list(path, listing)}

    own = [_split(entry, listing) for entry in reading.entries]
    if len(set(own) - {None}) > 1 and not (plain and reading.format in _OVERRULED):
        if any(split not in listed.get(e.image, [split]) for e, split in zip(reading.entries, own)):
            listing.warn("lists that disagree with the data's own splits, not used", list(lists))
        return
    reading.entries = [
        replace(entry, split=split)
        for entry in reading.entries
        for split in dict.fromkeys(listed.get(entry.image) or [entry.split])
    ]


def _split(entry: Entry, listing: Listing) -> str | None:
    return entry.split or (
        listing.split(entry.image.parent) if isinstance(entry.image, Path) else None
    )


def is_list(path: Path, listing: Listing) -> bool:
    """Whether it says nothing of an image but its split."""
    rows = [] if path.suffix.lower() == ".json" else _rows(glance(path), listing)[1:]
    return all(sum(bool(c) and not split_named(c) for c in row) < 2 for row in rows)


def _other_lists(texts: list[Path], reading: Reading, listing: Listing) -> dict[Path, Lines]:
    """Files of other names and kinds. Together they must name two splits, each once."""
    lists = {}
    tables = [path for path in listing.with_suffix(*TABLES) if path not in reading.files]
    for path in texts + tables:
        if split_in(path.stem) or re.search(r"(?i)\btest(ing)?\b|\bval", glance(path)):
            with suppress(InputError):
                lists[path] = _lines(path, split_in(path.stem), listing)
    for path, document in documents(listing, ".json").items():
        lists[path] = [
            (str(item.get("image") if isinstance(item, dict) else item), split)
            for key, items in (document.items() if isinstance(document, dict) else ())
            if isinstance(items, list) and (split := split_in(key))
            for item in items
        ]
    known = {fold(part) for image in listing.images for part in listing.parts(image.parent)}
    paths = [
        p
        for p, lines in lists.items()
        if any(_known(n, listing) or fold(n) in known for n, _ in lines)
    ]
    paths = listing.by_people(paths)
    claims = Counter(split for path in paths for split in {split for _, split in lists[path]})
    if len(claims) > 1 and max(claims.values()) == 1:
        return {path: lists[path] for path in paths}
    if len({_split(entry, listing) for entry in reading.entries}) == 1 and set(claims) - {"train"}:
        listing.warn("lists of splits not used (name them train.txt and test.txt)", paths)
    return {}


def _lines(path: Path, split: str | None, listing: Listing) -> Lines:
    """The name is in the column that names most images. A split in the line outranks the file's."""
    rows = _rows(read_text(path), listing)
    if path.suffix.lower() in TABLES and rows and not any(_known(c, listing) for c in rows[0]):
        header, *rows = rows
        rows = [[cell for cell, name in zip(row, header) if name] for row in rows]  # no row numbers
    hits = Counter(
        i for i, cell in {x for row in rows for x in enumerate(row)} if _known(cell, listing)
    )
    column = max(sorted(hits), key=hits.__getitem__, default=0)
    lines = [
        (row[column], next(filter(None, map(split_named, row[:column] + row[column + 1 :])), split))
        for row in rows
        if len(row) > column
    ]
    return [(name, split) for name, split in lines if name and split]


def _rows(text: str, listing: Listing) -> list[list[str]]:
    rows = []
    for line in filter(None, map(str.strip, text.splitlines())):
        mark = next((mark for mark in "\t;," if mark in line), " ")
        cells = [cell.strip() for cell in next(csv.reader([line[:10_000]], delimiter=mark))]
        several = any(_known(cell, listing) for cell in cells[:-1])
        rows.append(
            [line]
            if listing.has(line) or (_known(line, listing) and not several and mark == " ")
            else cells
        )
    return rows


def _known(name: str, listing: Listing) -> bool:
    return listing.has(re.split(r"[\\/]", name)[-1])
