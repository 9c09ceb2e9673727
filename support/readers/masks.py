"""Segmentation masks and label volumes: a box for each region, on each image or slice.

A region's class is the name of its value, in --names, dataset.json or labelmap.txt. If values have
no names it is the mask's folder, as in masks/CLASS/a.png, and failing that the data set's.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import repeat
from pathlib import Path

import numpy as np

from data import InputError
from support.readers import legends, pairing
from support.readers.legends import Legend
from support.readers.listing import Box, Entry, Listing, Reading, fold, split_in, words
from support.readers.regions import Mask, read_masks, regions, spell
from support.readers.scans import stem
from support.readers.shapes import extent

_OBJECTS = {"object", "objects", "instance", "instances", "inst", "segmentationobject"}


def read(listing: Listing) -> Reading | None:
    pairs, names = pairing.pairs(listing), listing.hints.names
    if not pairs:
        return None
    given, (stated, files) = legends.given(names), legends.stated(listing)
    legend, by_folder = given or stated, _folder_classes(pairs, listing)
    # Values with no name are one class, unless other values have names.
    rest = listing.default_class() if not legend or (given and "" in names) else None
    only = None if given or len(set(stated.values())) != 1 else min(stated.values())
    entries, unnamed, inverted = list[Entry](), set[int](), []
    for image, paths in pairs.items():
        split = listing.split(image.parent)
        own = [Entry(image, paths[0], split, slice=n) for n in listing.scan(image).slices]
        for path, instances in _with_instances(paths, image, listing):
            objects = read_masks(instances, image, listing) if instances else repeat(None)
            for entry, mask, ids in zip(own, read_masks(path, image, listing), objects):
                if (0,) not in legend and mask.values[[0, 0, -1, -1], [0, -1, 0, -1]].all():
                    inverted.append(path)
                found = list(_boxes(mask, ids, legend, path))
                if stated and not given and _holds_objects(path, image, listing):  # no classes
                    found = [(v, only or listing.default_class(), box) for v, _, box in found]
                elif only and all(value == 255 for value, _, _ in found):  # saved white on black
                    found = [(value, only, box) for value, _, box in found]
                unnamed |= {value for value, name, _ in found if not name}
                for _, name, box in found:
                    if label := name or (rest and by_folder.get(path, rest)):
                        entry.add(label, box)
        entries += map(_without_repeats, own) if len(paths) > 1 else own

    if rest and not by_folder:
        kinds = _kinds(pairs, listing)
        listing.warn("kinds of mask read as one class (masks/CLASS/ parts them)", kinds)
    values = [spell(value) for value in sorted(unnamed)]
    if rest and len(values) > 1:
        listing.warn(
            f"mask values read as one class (--names '{values[0]}=NAME' parts them)", values
        )
    elif not rest and values:
        source = "--names" if given else listing.name(min(files))
        if not any(entry.labels for entry in entries):
            raise InputError(
                f"{listing.root}: {source} fits no mask value ({', '.join(values[:9])})"
            )
        listing.warn(f"mask values that {source} does not name, left out", values)
    what = "masks whose corners are not background (--names 0=NAME boxes black)"
    listing.warn(what, list(dict.fromkeys(inverted)))
    return Reading("masks", "detection", entries, files)


def _boxes(
    mask: Mask, objects: Mask | None, legend: Legend, path: Path
) -> Iterator[tuple[int, str | None, Box]]:
    """Each region's value, the name that the legend has for it, and its box."""
    joined = [values for values in legend if len(values) > 1]
    for values in joined:
        for _, box in regions(mask._replace(values=np.isin(mask.values, values)), False, path):
            yield values[0], legend[values], box
    found = _objects(objects, mask.values, path) if objects else None
    for value, box in found or regions(mask, (0,) in legend, path):
        colour = mask.colours.get(value, value)
        name = legend.get((colour,)) if colour > 255 else None
        name = name or legend.get((value,))
        if name or not any(value in values for values in joined):
            yield value, name, box


def _objects(ids: Mask, classes: np.ndarray, path: Path) -> list[tuple[int, Box]]:
    """One box for each id, however many pieces it has, with the class value that covers most."""
    pieces: dict[tuple[int, int], list[float]] = defaultdict(list)
    for i, (value, box) in enumerate(regions(ids, False, path)):
        pieces[value, i * (value == 255)] += box  # white is no id, so its pieces stay apart
    found: list[tuple[int, Box]] = []
    for (value, _), points in pieces.items():
        x0, y0, x1, y1 = map(int, extent(points))
        under = classes[y0:y1, x0:x1][ids.values[y0:y1, x0:x1] == value]
        values, counts = np.unique(under[under != 0], return_counts=True)
        found += [(int(values[counts.argmax()]), (x0, y0, x1, y1))] if counts.size else []
    return found


def _with_instances(
    paths: list[Path], image: Path, listing: Listing
) -> list[tuple[Path, Path | None]]:
    """A mask of classes and one of objects, as in VOC, describe the same things."""
    objects = [path for path in paths if _holds_objects(path, image, listing)]
    if len(paths) == 2 and len(objects) == 1:
        return [(path, objects[0]) for path in paths if path not in objects]
    return [(path, None) for path in paths]


def _holds_objects(mask: Path, image: Path, listing: Listing) -> bool:
    return bool(_OBJECTS & _own_words(mask, image, listing))


def _own_words(mask: Path, image: Path, listing: Listing) -> frozenset[str]:
    """What a mask's path says that its image's does not."""
    ours, theirs = (words(f"{listing.name(p.parent)} {stem(p)}") for p in (mask, image))
    return frozenset(ours) - frozenset(theirs)


def _kinds(pairs: dict[Path, list[Path]], listing: Listing) -> list[str]:
    """The words that tell one image's masks apart, if they recur: a_cup.png and a_disc.png."""
    several = {i: m for i, m in pairs.items() if len(_with_instances(m, i, listing)) > 1}
    kinds = {_own_words(mask, i, listing) for i, masks in several.items() for mask in masks}
    recur = 1 < len(kinds) <= max(map(len, pairs.values())) and len(several) > 1
    return sorted(" ".join(sorted(kind)) for kind in kinds) if recur else []


def _without_repeats(entry: Entry) -> Entry:
    """Two copies of a mask, say in grey and in colour, are not two objects."""
    once = dict.fromkeys(zip(entry.labels, entry.boxes))
    entry.labels, entry.boxes = [label for label, _ in once], [box for _, box in once]
    return entry


def _folder_classes(pairs: dict[Path, list[Path]], listing: Listing) -> dict[Path, str]:
    """Mask -> CLASS in masks/CLASS/a.png or CLASS/a_mask.png, unless those folders are patients."""
    found, images, generic = {}, defaultdict(set), True
    for image, masks in pairs.items():
        described = _with_instances(masks, image, listing)
        for mask in (mask for mask, instances in described if not instances):
            depth, folders = pairing.mask_folder(mask, listing), listing.parts(mask.parent)
            if depth is None:
                own = [name for name in folders[-1:] if not set(words(name)) & pairing.IMAGE_WORDS]
            else:
                own = [name for name in folders[depth + 1 :] if name not in listing.parts(image)]
            for name in [n for n in own if not split_in(n) and fold(n) != fold(stem(image))][:1]:
                found[mask] = name
                images[name].add(image)
                generic &= mask.parent == image.parent and fold(stem(image)) not in fold(mask.name)
    counts = Counter({name: len(own) for name, own in images.items()})
    apart = counts.total() == len(set().union(*images.values()))  # no image is in two of them
    generic &= counts.total() == len(counts)  # as in ANY/image.png with ANY/mask.png
    if "" in listing.hints.names or generic or (apart and pairing.are_cases(counts)):
        return {}
    listing.warn("classes named by the masks' folders (--names NAME makes them one)", list(counts))
    return found
