"""LabelMe: a JSON file per image, whose shapes are lists of points in pixels."""

import math
from pathlib import Path

from support.readers.documents import documents, expecting, stated_size
from support.readers.listing import Entry, Listing, Reading, number
from support.readers.shapes import ellipse, extent
from support.readers.tags import drawn_or_tagged


def read(listing: Listing) -> Reading | None:
    files = documents(listing, ".json", marks=r'"shapes"\s*:\s*\[')
    paths = [path for path, file in files.items() if _is_labelme(file, path, listing)]
    found, skipped = [], list[str]()
    for path in listing.by_people(paths):
        with expecting("LabelMe", path):
            flags = [name for name, is_set in (files[path].get("flags") or {}).items() if is_set]
            found.append((_entry(files[path], path, listing, skipped), flags))
    listing.warn("shapes that are not read", skipped)
    return drawn_or_tagged("labelme", found, listing)


def _is_labelme(file: object, path: Path, listing: Listing) -> bool:
    return (
        isinstance(file, dict)
        and "shapes" in file
        and ("imagePath" in file or listing.has(path.stem))
    )


def _entry(file: dict, path: Path, listing: Listing, skipped: list[str]) -> Entry:
    # Renaming files leaves imagePath stale, so the annotation's own name comes first.
    split, stated = listing.split(path.parent), str(file.get("imagePath") or path.stem)
    own = stated if Path(stated.replace("\\", "/")).stem == path.stem else path.stem
    found = (listing.find(name, path, split) for name in (own, path.stem, stated))
    size = stated_size(file.get("imageWidth"), file.get("imageHeight"), path)
    entry = Entry(next(filter(None, found), stated), path, split, size=size)
    objects: dict[tuple, list[float]] = {}  # polygons of one label and group are one object
    for i, shape in enumerate(file["shapes"]):
        kind, group = shape.get("shape_type") or "polygon", shape.get("group_id")
        points = [number(v, f"{path}, shapes[{i}]") for x, y in shape["points"] for v in (x, y)]
        if kind in ("point", "points") or shape["label"] == "__ignore__":
            skipped.append(f"{shape['label']} in {listing.name(path)}")
            continue
        if kind == "circle":  # its centre, and a point on it
            radius = math.dist(points[:2], points[2:])
            points = list(ellipse(points[0], points[1], radius, radius))
        part_of = (group,) if kind == "polygon" and group is not None else i
        objects.setdefault((str(shape["label"] or ""), part_of), []).extend(points)
    for (label, _), points in objects.items():
        entry.add(label, extent(points or [0, 0]))
    return entry
