"""COCO JSON: [x, y, w, h] -> (x, y, x + w, y + h), or the extent of a polygon or of run lengths."""

from collections.abc import Iterable
from pathlib import Path

from data import InputError
from support.readers.documents import documents, expecting, stated_size
from support.readers.listing import Box, Entry, Listing, Reading, number, split_named
from support.readers.shapes import extent, is_turn, turned

_MARKS = r'"(images|annotations|categories)"\s*:\s*\['
_MARKS += r"|\A(.*(annotations|instances).*|train|val|valid|test)\.json\n(?!\{.*\}\s*\{)"  # no log
_OTHER_TASKS = ("captions_", "person_keypoints_")


def read(listing: Listing) -> Reading | None:
    found = {p: d for p, d in documents(listing, ".json", marks=_MARKS).items() if _is_coco(d)}
    others = {path for path in found if path.name.startswith(_OTHER_TASKS)}
    paths = listing.by_people([path for path in found if path not in others])
    if not any("annotations" in found[path] for path in paths):
        return None
    entries = [entry for path in paths for entry in _entries(found[path], path, listing)]
    return Reading("coco", "detection", entries, others) if entries else None


def _is_coco(document: object) -> bool:
    if not isinstance(document, dict) or not isinstance(document.get("images"), list):
        return False
    return "annotations" in document or "categories" in document


def _entries(coco: dict, path: Path, listing: Listing) -> Iterable[Entry]:
    def records(key: str, *fields: str) -> list[dict]:
        items = coco.get(key) or []
        if not isinstance(items, list):
            raise InputError(f"{path}: {key!r} is not a list")
        for i, item in enumerate(items):
            for name in fields:
                if not isinstance(item, dict) or not isinstance(item.get(name), str | int | float):
                    raise InputError(f"{path}: {key}[{i}] has no {name!r}")
        return items

    def key(value: object) -> str:  # 7, 7.0 and "7" are one id
        return str(int(value) if isinstance(value, float) and value.is_integer() else value)

    def by_id(name: str, field: str) -> dict[str, dict]:
        found: dict[str, dict] = {}
        for item in records(name, "id", field):
            if found.setdefault(key(item["id"]), item) != item:
                raise InputError(f"{path}: two {name} have the id {item['id']!r}")
        return found

    categories = by_id("categories", "name")
    entries = {}
    for image_id, image in by_id("images", "file_name").items():
        name = str(image["file_name"]).strip()
        split = listing.split(path) or split_named(str(image.get("split")))
        size = stated_size(image.get("width"), image.get("height"), f"{path}, image {name!r}")
        entries[image_id] = Entry(listing.find(name, path, split) or name, path, split, size=size)
    for i, annotation in enumerate(records("annotations", "image_id", "category_id")):
        where = f"{path}, annotations[{i}]"
        for field, known in ("image_id", entries), ("category_id", categories):
            if key(annotation[field]) not in known:
                raise InputError(f"{where}: {field} {annotation[field]!r} is not defined")
        entry = entries[key(annotation["image_id"])]
        label = str(categories[key(annotation["category_id"])]["name"])
        entry.add(label, _box(annotation, entry, where))
        entry.crowd.append(bool(number(annotation.get("iscrowd") or 0, f"{where}, iscrowd")))
    return entries.values()


def _box(annotation: dict, entry: Entry, where: str) -> Box:
    box, outline = annotation.get("bbox"), annotation.get("segmentation")
    if outline and (not box or box == [0, 0, 0, 0]):
        with expecting("COCO", f"{where}, segmentation"):
            if isinstance(outline, dict):
                return _run_lengths(outline, entry, where)
            if all(polygon and len(polygon) % 2 == 0 for polygon in outline):
                return extent([number(value, where) for polygon in outline for value in polygon])
    if not isinstance(box, list) or len(box) != 4:
        raise InputError(f"{where}: 'bbox' must be [x, y, width, height]")
    x, y, width, height = (number(value, f"{where}, bbox") for value in box)
    if annotation.get("bbox_mode") == 0:  # Detectron2's mark for corners
        return x, y, width, height
    for name in "rotation", "angle":
        if is_turn(annotation.get(name)):
            raise InputError(f"{where}: {name!r} has no agreed unit or pivot; export polygons")
    cvat = annotation.get("attributes")
    degrees = number(isinstance(cvat, dict) and cvat.get("rotation") or 0, f"{where}, rotation")
    return turned((x, y, x + width, y + height), degrees)


def _run_lengths(mask: dict, entry: Entry, where: str) -> Box:
    """Runs of background and of object take turns, down each column from the left."""
    height, width = map(int, mask["size"])
    counts = _unpacked(mask["counts"]) if isinstance(mask["counts"], str) else mask["counts"]
    if sum(counts) != height * width or min(counts) < 0 or height < 1:
        raise InputError(f"{where}: the run lengths do not fill a mask of {width} x {height}")
    if entry.size not in (None, (width, height)):
        raise InputError(f"{where}: the mask is {width} x {height} pixels, unlike its image")
    entry.size, points, start = (width, height), [], 0
    for i, count in enumerate(counts):
        if i % 2 and count:
            (x0, y0), (x1, y1) = divmod(start, height), divmod(start + count - 1, height)
            points += [x0, y0, x1 + 1, y1 + 1] if x0 == x1 else [x0, 0, x1 + 1, height]
        start += count
    return extent(points or [0, 0])


def _unpacked(text: str) -> list[int]:
    """Each character holds five bits of a signed number, and a sixth that says "more follow".

    From the fourth on, a number is the difference from the run before last.
    """
    counts: list[int] = []
    value = shift = 0
    for code in (ord(character) - 48 for character in text):
        value |= (code & 31) << shift
        shift += 5
        if shift > 64:
            raise ValueError("a run length is too long")
        if not code & 32:
            value -= (1 << shift) if code & 16 else 0
            counts.append(value + (counts[-2] if len(counts) > 2 else 0))
            value = shift = 0
    return counts
