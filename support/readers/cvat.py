"""CVAT for images: one annotations.xml, with an <image> for each file and its shapes in pixels."""

import re
from pathlib import Path
from xml.etree.ElementTree import Element

from data import InputError
from support.readers.documents import documents, expecting, stated_size
from support.readers.listing import Box, Entry, Listing, Reading, number, split_in
from support.readers.shapes import ellipse, extent, turned
from support.readers.tags import drawn_or_tagged


def read(listing: Listing) -> Reading | None:
    roots = documents(listing, ".xml", marks=r"<annotations>\s*<(version|meta|image)\b")
    found, skipped = [], list[str]()
    paths = listing.by_people([path for path, root in roots.items() if root.tag == "annotations"])
    for path in paths:
        if roots[path].find("track") is not None:
            raise InputError(f"{path}: CVAT's tracks are not read; export as 'CVAT for images'")
        for i, image in enumerate(roots[path].findall("image"), 1):
            with expecting("CVAT", where := f"{path}, image {i}"):
                found.append(_image(image, path, where, listing, skipped))
    listing.warn("shapes that are not read", skipped)
    return drawn_or_tagged("cvat", found, listing)


def _image(
    image: Element, path: Path, where: str, listing: Listing, skipped: list[str]
) -> tuple[Entry, list[str]]:
    name, split = image.attrib["name"], split_in(image.get("subset", "")) or listing.split(path)
    size = stated_size(image.get("width"), image.get("height"), where)
    entry, tags = Entry(listing.find(name, path, split) or name, path, split, size=size), []
    for shape in image:
        if shape.tag == "tag":
            tags.append(shape.attrib["label"])
        elif box := _box(shape, f"{where}, <{shape.tag}>"):
            entry.add(shape.attrib["label"], box)
        else:
            skipped.append(f"{shape.tag} in {name}")
    return entry, tags


def _box(shape: Element, where: str) -> Box | None:
    def numbers(names: str) -> list[float]:
        return [number(shape.attrib[name], f"{where}, {name}") for name in names.split()]

    degrees = number(shape.get("rotation", 0), f"{where}, rotation")
    if shape.tag == "box":
        return turned(extent(numbers("xtl ytl xbr ybr")), degrees)
    if shape.tag in ("polygon", "polyline"):
        return extent([number(value, where) for value in re.split("[,;]", shape.attrib["points"])])
    if shape.tag == "ellipse":
        x, y, rx, ry = numbers("cx cy rx ry")
        return ellipse(x, y, rx, ry, degrees)
    if shape.tag == "mask":
        x, y, width, height = numbers("left top width height")
        return x, y, x + width, y + height
    return None
