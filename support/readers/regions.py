"""A mask's pixels to boxes: one for each 8-connected region of one value.

A lossless mask is read value by value, so touching instances stay apart. JPEG noise and smoothed
edges are not values, so such masks are first cut at half brightness. Single pixels are ignored,
but not single voxels: they are where an object begins.
"""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageColor

from data import InputError
from support.readers.images import Picture, decode
from support.readers.listing import Box, Listing
from support.readers.nifti import Volume

_MAX_RUNS = 1_000_000  # stretches of one value along a row: a photograph has more, a mask far fewer
_COLOUR = 1 << 32  # a colour's value is this plus 0xRRGGBB, to keep it apart from grey levels
_JPEG = (".jpg", ".jpeg", ".jfif")
_VOID, _VOID_COLOUR = 255, (224, 224, 192)  # VOC's outline around each object


class Mask(NamedTuple):
    values: np.ndarray  # [height, width]: grey levels, palette indices or colours; 0 is background
    colours: dict[int, int] = {}  # of the palette indices
    smallest: int = 2  # pixels in a region


def read_masks(path: Path, image: Path, listing: Listing) -> Iterator[Mask]:
    """A mask for each of the image's slices, in their order."""
    own, theirs = listing.scan(path), listing.scan(image)
    if (own.size, len(own.slices)) != (theirs.size, len(theirs.slices)):
        ours, its = (
            " x ".join(map(str, [*s.size, len(s.slices)][: 2 + s.stacked])) for s in (own, theirs)
        )
        upright = " once upright" if theirs.turned or theirs.stacked else ""
        raise InputError(f"{path}: the mask is {ours} pixels, but {image.name} is {its}{upright}")
    if isinstance(own, Volume) != isinstance(theirs, Volume):
        raise InputError(
            f"{path}: it and {image.name} must both be NIfTI, to be laid on each other"
        )
    if isinstance(own, Volume) and isinstance(theirs, Volume):
        _check_alignment(own, theirs, listing)
        for number in range(len(theirs.slices)):
            yield Mask(_whole(own.values(theirs.place(number)), path), smallest=1)
    elif isinstance(own, Picture):
        yield _from_picture(decode(path), path, str(_VOID) in listing.hints.names)
    else:
        yield from (_from_picture(own.sample(n).load(), path, False) for n in own.slices)


def looks_like_mask(path: Path, listing: Listing, or_blank: bool = False) -> bool:
    """Flat shapes on a background of zero."""
    try:
        scan = listing.scan(path)
        if isinstance(scan, Volume):
            values = scan.contents()[0][::2, ::2]
        else:
            image = (
                decode(path) if isinstance(scan, Picture) else scan.sample(scan.slices[0]).load()
            )
            deep = image.mode in ("P", "F") or image.mode.startswith("I")
            values = np.asarray(image) if deep else np.asarray(image.convert("RGB")).max(2)
    except InputError:
        return False
    if path.suffix.lower() in _JPEG:
        values = np.where(values < 32, 0, np.where(values > 223, 255, values))
    inside = values[..., 1:] != 0
    flat = (inside & (values[..., 1:] == values[..., :-1])).sum()
    return bool(inside.mean() < 0.9 and flat > 0.5 * inside.sum()) if inside.any() else or_blank


def _check_alignment(mask: Volume, image: Volume, listing: Listing) -> None:
    if mask.channels > 1:
        raise InputError(f"{mask.path}: a label volume must have 3 axes, with a value per class")
    corners = np.array([[0, 0, 0, 1], [len(image.slices), *image.size[::-1], 1]]).T
    apart = np.abs(np.linalg.pinv(image.affine) @ mask.affine @ corners - corners).max()  # voxels
    if apart > 0.5 and not np.array_equal(mask.turn, image.turn):
        raise InputError(
            f"{mask.path}: its header turns and places it otherwise than {image.path.name}; "
            "save it with the image's affine"
        )
    if apart > 0.5:
        listing.warnings.append("label volumes lie elsewhere by their headers; read voxel by voxel")


def _whole(values: np.ndarray, path: Path) -> np.ndarray:
    if values.dtype.kind == "f":
        if not np.allclose(values, values.round(), atol=1e-3, rtol=0):  # a file's slope is inexact
            raise InputError(f"{path}: a mask must hold whole numbers; threshold it first")
        values = values.round()
    return values.astype(np.int64)


def _from_picture(image: Image.Image, path: Path, void_is_named: bool) -> Mask:
    if image.mode == "F" or image.mode.startswith("I"):
        return Mask(_whole(np.asarray(image), path))
    rgba = np.asarray(image.convert("RGBA"))
    rgb = rgba[..., :3] * (rgba[..., 3:] > 0)  # [height, width, 3]
    if not rgb.any() and 0 == rgba[..., 3].min() < rgba[..., 3].max():  # drawn in alpha alone
        rgb = rgba[..., 3:].repeat(3, axis=2)
    level = np.maximum(np.maximum(rgb[..., 0], rgb[..., 1]), rgb[..., 2])
    if path.suffix.lower() in _JPEG:
        middle = (level > 48) & (level < 208)
        inside = middle[2:, 2:] & middle[2:, :-2] & middle[:-2, 2:] & middle[:-2, :-2]
        if 0 < level.max() <= 127 or inside.sum() > 0.1 * (level > 48).sum():
            raise InputError(f"{path}: JPEG blurs a mask's grey levels; save the masks as PNG")
    elif image.mode == "P":
        if mask := _from_palette(np.asarray(image), rgb, level, void_is_named):
            return mask
    elif not _has_soft_edges(level):
        values = _pack(rgb)
        return Mask(np.where(values == _pack(np.array(_VOID_COLOUR)), 0, values))
    return Mask(_pack((rgb > 127) * np.uint8(255)))


def _from_palette(
    indices: np.ndarray, rgb: np.ndarray, level: np.ndarray, void_is_named: bool
) -> Mask | None:
    """The indices are the values, unless the palette only stores shades. None if it is smoothed."""
    used, first = np.unique(indices, return_index=True)
    colours = dict(zip(used.tolist(), _pack(rgb.reshape(-1, 3)[first]).tolist()))
    grey = max(colours.values()) < _COLOUR
    if _has_soft_edges(level) and (grey or len(colours) > 6):
        return None
    corners = [0, 0, -1, -1], [0, -1, 0, -1]
    if colours.get(0) and indices[corners].all() and not level[corners].any():  # black is not first
        return Mask(_pack(rgb))
    void = colours.get(_VOID) == _pack(np.array(_VOID_COLOUR))
    void |= not grey and bool(colours.keys() - {0, _VOID})
    void &= not void_is_named
    return Mask(np.where(void & (indices == _VOID), 0, indices).astype(np.int64), colours)


def _has_soft_edges(level: np.ndarray) -> bool:
    """Levels between black and white that line edges, and fill no areas of their own."""
    between = (level > 0) & (level < 250)
    flat = (level[1:, 1:] == level[:-1, 1:]) & (level[1:, 1:] == level[1:, :-1])
    return bool(level.max() >= 250 and (flat & between[1:, 1:]).sum() < 0.2 * between.sum())


def _pack(rgb: np.ndarray) -> np.ndarray:
    red, green, blue = (rgb[..., channel].astype(np.int64) for channel in range(3))
    return np.where((red == green) & (green == blue), red, _COLOUR | red << 16 | green << 8 | blue)


def regions(mask: Mask, with_zero: bool, path: Path) -> list[tuple[int, Box]]:
    """Cut each row into runs of one value, and join the runs that touch in the next row."""
    values = mask.values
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
    return [(int(value[run]), box) for run, box in boxes.items() if areas[run] >= mask.smallest]


def value_of(key: str) -> int | None:
    """The mask value that a --names code such as 2, red or #ff0000 stands for."""
    if key.isascii() and key.isdigit():
        return int(key)
    try:
        red, green, blue = ImageColor.getrgb("lime" if key.lower() == "green" else key)[:3]
    except ValueError:
        return None
    return red if red == green == blue else _COLOUR | red << 16 | green << 8 | blue


def spell(value: int) -> str:
    return f"#{value - _COLOUR:06x}" if value >= _COLOUR else str(value)
