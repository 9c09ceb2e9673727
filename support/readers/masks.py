"""Boxes from segmentation masks: one for each 8-connected region of one value.

A lossless mask is read value by value, so touching instances stay apart. JPEG noise and smoothed
edges are not values, so such masks are first cut at half brightness. Single pixels are ignored.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from itertools import product
from pathlib import Path

import numpy as np
from PIL import ImageColor

from data import InputError
from support.readers.annotations import apply_split_lists
from support.readers.images import decode, read_header
from support.readers.listing import Box, Entry, Listing, fold, split_in, words

_MAX_RUNS = 1_000_000  # stretches of one value along a row: a photograph has more, a mask far fewer
_MASK_WORDS = {"mask", "masks", "gt", "groundtruth", "truth", "seg", "segmentation"}
_MASK_WORDS |= {"segmentations", "labels", "annotations"}
_IMAGE_WORDS = {"image", "images", "img", "imgs", "original", "originals"}
_MASK_ENDING = re.compile(r"[-_ .](mask|gt|seg|segmentation)([-_ ]\d+)?$")
_COLOUR = 1 << 32  # a colour's value is this plus 0xRRGGBB, to keep it apart from grey levels


def read_masks(listing: Listing, names: dict[str, str]) -> list[Entry]:
    pairs = _pairs(listing)
    by_value = {value: name for key, name in names.items() if (value := _value(key)) is not None}
    entries, seen, inverted = [], set[int](), []
    for image, masks in pairs.items():
        entry = Entry(image, masks[0], listing.split(image.parent))
        size, turned = read_header(image)
        for mask in masks:
            values = _read_values(mask)  # [height, width]
            if values.shape[::-1] != size:
                raise InputError(
                    f"{mask}: the mask is {values.shape[1]} x {values.shape[0]} pixels, but "
                    f"{image.name} is {size[0]} x {size[1]}{' once upright' if turned else ''}"
                )
            if 0 not in by_value and values[[0, 0, -1, -1], [0, -1, 0, -1]].all():
                inverted.append(mask)
            for value, box in _regions(values, 0 in by_value, mask):
                seen.add(value)
                if value in by_value or not by_value or "" in names:
                    entry.labels.append(by_value.get(value) or _class(mask, image, listing, names))
                    entry.boxes.append(box)
        entries.append(entry)
    rest = [_spell(value) for value in sorted(seen - set(by_value))]
    if by_value and "" not in names:
        if entries and rest and not seen & set(by_value):
            raise InputError(f"{listing.root}: --names fits no mask value ({', '.join(rest[:9])})")
        listing.warn("mask values that --names does not name, left out", rest)
    elif len(rest) > 1:
        listing.warn(f"mask values read as one class (--names '{rest[0]}=NAME' parts them)", rest)
    listing.warn("masks whose corners are not background (--names 0=NAME boxes black)", inverted)
    return apply_split_lists(listing, entries)


def _pairs(listing: Listing) -> dict[Path, list[Path]]:
    """Image -> its masks, which are then no longer among the listing's images."""
    masks = [
        path
        for path in listing.images
        if _mask_folder(path, listing) is not None or _MASK_ENDING.search(fold(path.stem))
    ]
    images = sorted(set(listing.images) - set(masks))
    stems = {mask: _MASK_ENDING.sub("", fold(mask.stem)) for mask in masks}
    found = _namesakes(stems, images, listing, str)
    if not any(found.values()):  # colonoscopy_0002 and mask_0002
        found = _namesakes(stems, images, listing, _numbers)
    pairs = defaultdict(list)
    for mask, candidates in found.items():
        folders = set(listing.parts(mask.parent))  # masks/p1/a.png goes with images/p1/a.png
        fits = [len(folders.intersection(listing.parts(path))) for path in candidates]
        most = max(fits, default=0)
        best = [path for path, fit in zip(candidates, fits) if fit == most]
        if len(best) > 1:
            raise InputError(f"{mask}: could be the mask of {best[0]} or of {best[1]}")
        if best:
            pairs[best[0]].append(mask)
    if pairs:
        listing.warn("masks with no image", [mask for mask in masks if not found[mask]])
        listing.keep_images(images)
    return pairs


def _namesakes(
    stems: dict[Path, str], images: list[Path], listing: Listing, key: Callable[[str], Hashable]
) -> dict[Path, list[Path]]:
    """For each mask, the images of its split with its key, under the nearest folder with any."""
    index = defaultdict(list)
    for image in images:
        if name := key(fold(image.stem)):
            for split, folder in product({None, listing.split(image.parent)}, image.parents):
                index[name, split, folder].append(image)
    found = {}
    for mask, stem in stems.items():
        name, split = key(stem), listing.split(mask.parent)
        found[mask] = next(filter(None, (index.get((name, split, f)) for f in mask.parents)), [])
    return found


def _mask_folder(path: Path, listing: Listing) -> int | None:
    """How deep in the path a folder of masks is. 'images_and_masks' is not one."""
    for depth, name in reversed(list(enumerate(listing.parts(path.parent)))):
        found = set(words(name))
        if found & _MASK_WORDS and not found & {"and", "with"}:
            return depth
        if found & _IMAGE_WORDS:
            break
    return None


def _numbers(stem: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", stem)))


def _class(mask: Path, image: Path, listing: Listing, names: dict[str, str]) -> str:
    """masks/CLASS/a.png or CLASS/a_mask.png, else the data set's one class."""
    depth, folders = _mask_folder(mask, listing), listing.parts(mask.parent)
    if depth is None:
        own = [name for name in folders[-1:] if not set(words(name)) & _IMAGE_WORDS]
    else:
        own = [name for name in folders[depth + 1 :] if name not in listing.parts(image)]
    own = [name for name in own if not split_in(name)]
    return own[0] if own and "" not in names else listing.default_class(names)


def _value(key: str) -> int | None:
    """The mask value that a --names code such as 2, red or #ff0000 stands for."""
    if key.isascii() and key.isdigit():
        return int(key)
    try:
        red, green, blue = ImageColor.getrgb("lime" if key.lower() == "green" else key)[:3]
    except ValueError:
        return None
    return red if red == green == blue else _COLOUR | red << 16 | green << 8 | blue


def _spell(value: int) -> str:
    return f"#{value - _COLOUR:06x}" if value >= _COLOUR else str(value)


def _read_values(path: Path) -> np.ndarray:
    """[height, width] integers: grey levels, palette indices or colours. 0 is the background."""
    image = decode(path)
    if image.mode == "F":
        pixels = np.asarray(image)
        if not np.array_equal(pixels, pixels.round()):
            raise InputError(f"{path}: a mask must hold whole numbers; threshold it first")
    if image.mode in ("P", "F") or image.mode.startswith("I"):
        return np.asarray(image).astype(np.int64)
    rgba = np.asarray(image.convert("RGBA"))
    rgb = rgba[..., :3] * (rgba[..., 3:] > 0)  # [height, width, 3]
    if not rgb.any() and 0 == rgba[..., 3].min() < rgba[..., 3].max():  # drawn in alpha alone
        rgb = rgba[..., 3:].repeat(3, axis=2)
    level = np.maximum(np.maximum(rgb[..., 0], rgb[..., 1]), rgb[..., 2])
    if path.suffix.lower() in (".jpg", ".jpeg", ".jfif"):
        middle = (level > 48) & (level < 208)
        inside = middle[2:, 2:] & middle[2:, :-2] & middle[:-2, 2:] & middle[:-2, :-2]
        if 0 < level.max() <= 127 or inside.sum() > 0.1 * (level > 48).sum():
            raise InputError(f"{path}: JPEG blurs a mask's grey levels; save the masks as PNG")
    elif not _has_soft_edges(level):
        return _pack(rgb)
    return _pack((rgb > 127) * np.uint8(255))


def _has_soft_edges(level: np.ndarray) -> bool:
    """Levels between black and white that line edges, and fill no areas of their own."""
    between = (level > 0) & (level < 250)
    flat = (level[1:, 1:] == level[:-1, 1:]) & (level[1:, 1:] == level[1:, :-1])
    return bool(level.max() >= 250 and (flat & between[1:, 1:]).sum() < 0.2 * between.sum())


def _pack(rgb: np.ndarray) -> np.ndarray:
    red, green, blue = (rgb[..., channel].astype(np.int64) for channel in range(3))
    return np.where((red == green) & (green == blue), red, _COLOUR | red << 16 | green << 8 | blue)


def _regions(values: np.ndarray, with_zero: bool, path: Path) -> list[tuple[int, Box]]:
    """Cut each row into runs of one value, and join the runs that touch in the next row."""
    height, width = values.shape
    begins = np.ones((height, width), dtype=bool)
    begins[:, 1:] = values[:, 1:] != values[:, :-1]
    starts = np.flatnonzero(begins)
    if len(starts) > _MAX_RUNS:
        raise InputError(f"{path}: too fine-grained to be a mask")
    ends, value = np.append(starts[1:], values.size), values.ravel()[starts]
    starts, ends, value = (array[(value != 0) | with_zero] for array in (starts, ends, value))
    y = starts // width
    x0, x1 = starts - y * width, ends - y * width
    # The runs of the row above that reach into columns x0 - 1 to x1 are first[i]:last[i].
    first = np.searchsorted(ends, (y - 1) * width + np.maximum(x0 - 1, 0), side="right")
    last = np.searchsorted(starts, (y - 1) * width + np.minimum(x1 + 1, width))

    parent = list(range(len(starts)))

    def root(run: int) -> int:
        while parent[run] != run:
            parent[run] = parent[parent[run]]
            run = parent[run]
        return run

    for run in range(len(starts)):
        for above in range(first[run], last[run]):
            if value[above] == value[run]:
                parent[root(run)] = root(above)
    boxes: dict[int, Box] = {}
    areas: Counter[int] = Counter()
    for run, (left, right, top) in enumerate(zip(x0.tolist(), x1.tolist(), y.tolist())):
        region = root(run)
        box = boxes.get(region, (left, top, right, top))
        boxes[region] = min(box[0], left), box[1], max(box[2], right), top + 1
        areas[region] += right - left
    return [(int(value[region]), box) for region, box in boxes.items() if areas[region] > 1]
