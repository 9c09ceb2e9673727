"""COCO, Pascal VOC and YOLO boxes, each turned into (x0, y0, x1, y1) in pixels.

    COCO   [x, y, w, h]                     ->  (x, y, x + w, y + h)
    VOC    1-based and inclusive corners    ->  (xmin - 1, ymin - 1, xmax, ymax)
    YOLO   cx cy w h, or a polygon's points ->  their extent, times the image's size

A reader returns no entries if the folder is not in its format.
"""

import json
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import yaml

from data import InputError
from support.readers.images import read_header
from support.readers.listing import (
    MAX_NESTING,
    Box,
    Entry,
    Listing,
    fold,
    number,
    read_bytes,
    read_text,
    split_named,
)

_MAX_YAML_BYTES = 1_000_000
_CLASS_LISTS = ("classes.txt", "classes.names", "obj.names", "_darknet.labels")


def read_coco(listing: Listing) -> list[Entry]:
    entries: list[Entry] = []
    for path in listing.with_suffix(".json"):
        try:
            coco = json.loads(read_bytes(path))
        except RecursionError:
            raise _too_deep(path) from None
        except ValueError as error:
            raise InputError(f"{path}: not valid JSON ({error})") from None
        if not isinstance(coco, dict) or not isinstance(coco.get("images"), list):
            continue
        _check_nesting(coco, path)
        if not path.name.startswith(("captions_", "person_keypoints_")):  # COCO's other tasks
            entries += _coco_entries(coco, path, listing)
    return entries


def _coco_entries(coco: dict, path: Path, listing: Listing) -> Iterable[Entry]:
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

    split = listing.split(path)
    categories = by_id("categories", "name")
    entries = {}
    for image_id, image in by_id("images", "file_name").items():
        name = str(image["file_name"]).strip()
        size = _stated_size(image.get("width"), image.get("height"), f"{path}, image {name!r}")
        entries[image_id] = Entry(listing.find(name, path, split) or name, path, split, size=size)
    for i, annotation in enumerate(records("annotations", "image_id", "category_id")):
        where = f"{path}, annotations[{i}]"
        for field, known in ("image_id", entries), ("category_id", categories):
            if key(annotation[field]) not in known:
                raise InputError(f"{where}: {field} {annotation[field]!r} is not defined")
        entry = entries[key(annotation["image_id"])]
        entry.labels.append(str(categories[key(annotation["category_id"])]["name"]))
        entry.boxes.append(_coco_box(annotation, where))
        entry.crowd.append(bool(number(annotation.get("iscrowd") or 0, f"{where}, iscrowd")))
    return entries.values()


def _coco_box(annotation: dict, where: str) -> Box:
    box, polygons = annotation.get("bbox"), annotation.get("segmentation")
    if isinstance(box, list) and len(box) == 4:
        x, y, width, height = (number(value, f"{where}, bbox") for value in box)
        return x, y, x + width, y + height
    outlined = isinstance(polygons, list) and all(
        isinstance(polygon, list) and polygon and len(polygon) % 2 == 0 for polygon in polygons
    )
    if polygons and outlined and not box:
        return _extent([number(value, where) for polygon in polygons for value in polygon])
    raise InputError(f"{where}: 'bbox' must be [x, y, width, height]")


def read_voc(listing: Listing) -> list[Entry]:
    entries = []
    for path in listing.with_suffix(".xml"):
        root = _parse_xml(path)
        if root.tag != "annotation":
            continue
        # Renaming files leaves <filename> stale, so the annotation's own name comes first.
        split, stated = listing.split(path.parent), (root.findtext("filename") or "").strip()
        own = stated if Path(stated).stem == path.stem else path.stem
        found = (listing.find(name, path, split) for name in (own, path.stem, stated))
        size = _stated_size(root.findtext("size/width"), root.findtext("size/height"), str(path))
        entry = Entry(next(filter(None, found), stated or own), path, split, size=size)
        for i, item in enumerate(root.findall("object"), 1):
            x0, y0, x1, y1 = (
                number(item.findtext(f"bndbox/{tag}"), f"{path}, object {i}, <{tag}>")
                for tag in ("xmin", "ymin", "xmax", "ymax")
            )
            shift = x0 < x1 and y0 < y1  # a stray click stays empty, and is dropped later
            entry.labels.append(item.findtext("name") or "")
            entry.boxes.append((x0 - shift, y0 - shift, x1, y1))
        entries.append(entry)
    return apply_split_lists(listing, entries)


def _parse_xml(path: Path) -> ElementTree.Element:
    class Builder(ElementTree.TreeBuilder):
        def doctype(self, *_: object) -> None:  # its entities can expand without bound
            raise InputError(f"{path}: XML with a DOCTYPE is not read; remove that declaration")

    try:
        root = ElementTree.fromstring(read_bytes(path), ElementTree.XMLParser(target=Builder()))
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise InputError(f"{path}: not valid XML ({error})") from None
    _check_nesting(root, path)
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()  # without a namespace
    return root


def read_yolo(listing: Listing, names: dict[str, str]) -> list[Entry]:
    def key(path: Path) -> tuple[str, ...]:  # the same for images/a.png and labels/a.txt
        folders = map(fold, listing.parts(path.parent))
        return *(name for name in folders if name not in ("images", "labels")), fold(path.stem)

    texts = {key(path): path for path in listing.with_suffix(".txt")}
    if not any(key(image) in texts for image in listing.images):
        return []
    config_path, config = _yolo_config(listing)
    classes = _yolo_classes(listing, config_path, config)
    entries, unnamed = [], set()
    for image in listing.images:
        source = texts.get(key(image))
        entry = Entry(image, source or image, listing.split(image.parent))
        entries.append(entry)
        if source is None:
            continue
        (width, height), _ = read_header(image)
        for line, row in enumerate(read_text(source).splitlines(), 1):
            if not (fields := row.partition("#")[0].split()):
                continue
            where = f"{source}, line {line}"
            index, (x0, y0, x1, y1) = _yolo_row(fields, "kpt_shape" in config, where)
            if classes and index not in classes:
                raise InputError(f"{where}: class {index} is not among the {len(classes)} names")
            if not classes and index not in names:
                unnamed.add(index)
            entry.labels.append((classes or names).get(index, index))
            entry.boxes.append((x0 * width, y0 * height, x1 * width, y1 * height))
    if "" in names and len(unnamed) == 1:
        for entry in entries:
            entry.labels = [names[""] if label in unnamed else label for label in entry.labels]
    else:
        listing.warn("classes with no name (add data.yaml, or --names 0=polyp)", sorted(unnamed))
    no_text = [image for image in listing.images if key(image) not in texts]
    listing.warn("images with no label file, taken to have no boxes", no_text)
    paired = set(map(key, listing.images))
    stray = [path for k, path in texts.items() if k not in paired]
    listing.warn("label files with no image", [p for p in stray if "labels" in listing.parts(p)])
    return apply_split_lists(listing, entries, _yolo_splits(config_path, config, entries))


def _yolo_row(fields: list[str], keypoints: bool, where: str) -> tuple[str, Box]:
    index, *values = (number(field, where) for field in fields)
    if index < 0 or not index.is_integer():
        raise InputError(f"{where}: the class must be 0, 1, 2, ..., not {fields[0]}")
    if len(values) == 4 or (keypoints and len(values) > 4):
        x, y, width, height = values = values[:4]
        box = x - width / 2, y - height / 2, x + width / 2, y + height / 2
    elif len(values) >= 6 and len(values) % 2 == 0:
        box = _extent(values)
    else:
        raise InputError(f"{where}: expected 'class cx cy w h' or 'class x1 y1 x2 y2 x3 y3 ...'")
    if max(values) > 1.5:
        raise InputError(f"{where}: YOLO takes fractions of the image's size, not {max(values):g}")
    return str(int(index)), box


def _yolo_config(listing: Listing) -> tuple[Path, dict]:
    paths = listing.with_suffix(".yaml", ".yml")
    found = []
    for path in [path for path in paths if path.stem.lower() == "data"] or paths:
        try:  # BaseLoader keeps class names such as `no` and `010` as text
            config = yaml.load(read_text(path, _MAX_YAML_BYTES), yaml.BaseLoader)
        except RecursionError:
            raise _too_deep(path) from None
        except yaml.YAMLError as error:
            cause = " ".join(str(error).replace('in "<unicode string>",', "at").split())
            raise InputError(f"{path}: not valid YAML ({cause})") from None
        _check_nesting(config, path)
        if isinstance(config, dict):
            config = {key.lower(): value for key, value in config.items()}
            if "names" in config or "train" in config:
                found.append((path, config))
    for path, config in found[1:]:
        if config.get("names") != found[0][1].get("names"):
            raise InputError(f"{path}: names other classes than {found[0][0]}; keep one of them")
    return found[0] if found else (listing.root / "data.yaml", {})


def _yolo_classes(listing: Listing, path: Path, config: dict) -> dict[str, str]:
    classes: Any = config.get("names")
    if not classes:
        lists = [other for other in listing.others if other.name.lower() in _CLASS_LISTS]
        lines = [read_text(other).rstrip().splitlines() for other in lists]
        if any(other != lines[0] for other in lines):
            raise InputError(f"{lists[0]}: another class list in the folder differs from it")
        classes = lines[0] if lines else []
    if isinstance(classes, list):
        classes = {str(index): name for index, name in enumerate(classes)}
    if not isinstance(classes, dict) or not all(isinstance(n, str) for n in classes.values()):
        raise InputError(f"{path}: 'names' must be a list of class names, as in [polyp, ulcer]")
    return classes


def _yolo_splits(path: Path, config: dict, entries: list[Entry]) -> dict[Path, str]:
    """Give entries the splits whose folders data.yaml names, and return the lists it names."""
    lists: dict[Path, str] = {}
    for key in ("train", "val", "valid", "test"):
        value, split = config.get(key, []), split_named(key) or key
        for written in value if isinstance(value, list) else [value]:
            if not isinstance(written, str):
                raise InputError(f"{path}: {key!r} must be a path or a list of paths")
            # Exports keep the paths of the computer they were made on: try ever shorter ends.
            parts = [part for part in written.replace("\\", "/").split("/") if part.strip(".")]
            ends = (path.parent.joinpath(*parts[start:]) for start in range(len(parts)))
            target = next((end for end in ends if end.exists()), None)
            if target and target.is_file():
                lists.setdefault(target, split)
            for entry in entries:
                if entry.split is None and target in Path(entry.image).parents:
                    entry.split = split
    return lists


def apply_split_lists(
    listing: Listing, entries: list[Entry], lists: dict[Path, str] | None = None
) -> list[Entry]:
    """Put entries in the splits that train.txt, val.txt and test.txt list their images in."""
    if not entries:
        return []
    if not lists:
        sources = {entry.source for entry in entries}
        texts = [path for path in listing.with_suffix(".txt") if path not in sources]
        texts = [path for path in texts if path.parent.name == "Main"] or texts  # VOC has others
        lists = {path: split for path in texts if (split := split_named(path.stem))}
    listed: dict[Path | str, list[str | None]] = {}
    for path, split in lists.items():
        unknown = []
        for name in filter(None, map(str.strip, read_text(path).splitlines())):
            if image := listing.find(name, path, split):
                listed.setdefault(image, []).append(split)
            else:
                unknown.append(name)
        listing.warn(f"lines of {listing.name(path)} that name no image", unknown)
    return [
        replace(entry, split=split)
        for entry in entries
        for split in dict.fromkeys(listed.get(entry.image) or [entry.split])
    ]


def _extent(points: list[float]) -> Box:
    return min(points[::2]), min(points[1::2]), max(points[::2]), max(points[1::2])


def _stated_size(width: object, height: object, where: str) -> tuple[float, float] | None:
    size = number(width or 0, f"{where}, width"), number(height or 0, f"{where}, height")
    return size if all(size) else None  # tools write 0 for "not known"


def _check_nesting(document: object, path: Path) -> None:
    level: Iterable[Any] = [document]
    for _ in range(MAX_NESTING + 1):
        nested = {id(x): x for x in level if isinstance(x, dict | list | ElementTree.Element)}
        if not nested:
            return
        level = (y for x in nested.values() for y in (x.values() if isinstance(x, dict) else x))
    raise _too_deep(path)


def _too_deep(path: Path) -> InputError:
    return InputError(f"{path}: nested more than {MAX_NESTING} levels deep")
