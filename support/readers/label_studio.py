"""Label Studio's JSON, JSON-MIN and CSV: a task per image, with its regions in percent.

The three differ only in where a task keeps its image and its regions. A rectangle turns about its
top left corner, and an ellipse about its centre.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

from data import InputError
from support.readers import sheets
from support.readers.documents import documents, expecting, stated_size
from support.readers.listing import TABLES, Box, Entry, Listing, Reading, glance, number
from support.readers.shapes import ellipse, extent, turned
from support.readers.tags import drawn_or_tagged

_REGIONS = r'original_width"+\s*:'


def read(listing: Listing) -> Reading | None:
    exports = dict(_exports(listing))
    found, skipped = [], list[str]()
    for path in listing.by_people(list(exports)):
        for i, task in enumerate(exports[path], 1):
            with expecting("Label Studio", where := f"{path}, task {i}"):
                image = _image(task.get("data", task), path, listing, where)
                regions = _regions(task, image, listing, skipped)
                if regions is not None:
                    found.append(_entry(image, regions, path, where, listing, skipped))
    listing.warn("regions that are not read", skipped)
    return drawn_or_tagged("label studio", found, listing)


def _exports(listing: Listing) -> Iterator[tuple[Path, list]]:
    """The JSON files, or if there are none, the tables with regions in their cells."""
    hints, some = listing.hints, False
    if not (hints.format == "table" or hints.image_column or hints.label_column):
        for path, tasks in documents(listing, ".json", marks=_REGIONS).items():
            tasks = tasks if isinstance(tasks, list) else [tasks]
            if any(isinstance(task, dict) and _is_task(task) for task in tasks):
                some = True
                yield path, tasks
    for path in [] if some else listing.with_suffix(*TABLES):
        if re.search(_REGIONS, glance(path)):
            yield path, _rows(sheets.parse(path, listing))


def _rows(sheet: sheets.Sheet) -> list[dict]:
    columns = range(len(sheet.columns))
    drawn = [i for i in columns if any(re.search(_REGIONS, cell) for cell in sheet.values(i))]
    tasks = []
    for line, row in sheet.rows.items():
        with expecting("Label Studio", f"{sheet.path}, line {line}"):
            cells = [
                json.loads(cell) if cell and i in drawn else cell for i, cell in enumerate(row)
            ]
        tasks.append(dict(zip(sheet.columns, cells)))
    return tasks


def _is_task(task: dict) -> bool:
    full = isinstance(task.get("data"), dict) and isinstance(task.get("annotations"), list)
    return full or {"annotation_id", "annotator"} <= task.keys() or bool(_flat_regions(task))


def _flat_regions(task: dict) -> list[dict]:
    items = [item for value in task.values() if isinstance(value, list) for item in value]
    return [item for item in items if isinstance(item, dict) and "original_width" in item]


def _image(data: dict, path: Path, listing: Listing, where: str) -> Path | str:
    """Its address may be a URL, and an upload has eight hexadecimal digits put before its name."""
    texts = [value for value in (data.get("image"), *data.values()) if isinstance(value, str)]
    for text in texts:
        name = re.sub(r"^.*\?d=|\?.*", "", text)
        if sheets.is_file_name(name):
            plain = re.sub(r"(^|/)[0-9a-f]{8}-(?=[^/]*$)", r"\1", unquote(name))
            names = name, unquote(name), plain
            found = (listing.find(each, path, listing.split(path)) for each in names)
            return next(filter(None, found), plain)
    raise InputError(f"{where}: no field of it names an image file")


def _regions(task: dict, image: Path | str, listing: Listing, skipped: list[str]) -> list | None:
    """None if nobody has labelled the image."""
    if "data" not in task:
        choice = task.get("choice") or {}
        choices = [choice if isinstance(choice, dict) else {"choices": [choice]}]
        regions = _flat_regions(task) + list(filter(None, choices))
        return regions if regions or task.get("annotation_id", True) else None
    done = [each for each in task.get("annotations") or [] if not each.get("was_cancelled")]
    done = [each for each in done if each.get("ground_truth")] or done
    skipped += [f"all but the last annotation of {listing.name(image)}"] * (len(done) > 1)
    if not done:
        return None
    merged: dict[object, dict] = {}  # a shape and its label may be two results with one id
    for i, result in enumerate(done[-1]["result"]):
        merged.setdefault(result.get("id", i), {}).update(result | result.get("value", {}))
    return list(merged.values())


def _entry(
    image: Path | str, regions: list, path: Path, where: str, listing: Listing, skipped: list[str]
) -> tuple[Entry, list[str]]:
    entry, tags = Entry(image, path, listing.split(path)), list[str]()
    for region in regions:
        if "rle" in region:
            raise InputError(f"{where}: brush strokes are not read; export them as PNG masks")
        if not {"x", "points"} & region.keys():
            tags += map(str, region.get("choices", []))
            continue
        stated = stated_size(region.get("original_width"), region.get("original_height"), where)
        size = listing.scan(image).size if isinstance(image, Path) else stated or (100, 100)
        if stated and abs(stated[0] * size[1] / (stated[1] * size[0]) - 1) > 0.02:
            entry.size = stated  # percents outlast a change of size, but not one of shape
        if region.get("image_rotation"):
            raise InputError(f"{where}: the image was turned while labelling; turn it back there")
        labels = [name for key, names in region.items() if key.endswith("labels") for name in names]
        if box := _box(region, size[0] / 100, size[1] / 100, where):
            for label in labels or region.get("choices") or [listing.default_class()]:
                entry.add(str(label), box)
        else:
            skipped.append(f"a point in {listing.name(image)}")
    return entry, tags


def _box(region: dict, across: float, down: float, where: str) -> Box | None:
    def pixels(x: object, y: object) -> tuple[float, float]:
        return number(x, where) * across, number(y, where) * down

    if "points" in region:
        return extent([value for point in region["points"] for value in pixels(*point)])
    (x, y), degrees = pixels(region["x"], region["y"]), number(region.get("rotation") or 0, where)
    if "radiusX" in region:
        return ellipse(x, y, *pixels(region["radiusX"], region["radiusY"]), degrees)
    if "height" in region:
        width, height = pixels(region["width"], region["height"])
        return turned((x, y, x + width, y + height), degrees, (x, y))
    return None
