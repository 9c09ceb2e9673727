"""The files that the chosen form does not account for. Do any look like annotations?

If they do, the folder probably means something other than what was read. For most forms that is
a warning. Class folders fit any tree of images, so for them it is a refusal.
"""

import random
import re
from pathlib import Path

from support.readers.listing import TABLES, Listing, Reading, fold, glance, words
from support.readers.pairing import is_named_mask, numbers, shortened
from support.readers.regions import looks_like_mask
from support.readers.scans import stem

WORKBOOKS = (".xlsx", ".xls", ".ods")
_TEXTS = (".json", ".jsonl", ".ndjson", ".geojson", ".xml", ".txt", ".yaml", ".yml", *TABLES)
_ARRAYS = (".mat", ".npy", ".npz", ".h5", ".hdf5", ".pkl", ".parquet", ".roi", ".zip")
_ABOUT = {"readme", "license", "licence", "manifest", "checksums", "checksum", "sums", "sum"}
_ABOUT |= {"meta", "metadata", "filelist"}
_LABEL_WORDS = re.compile(r"label|annot|truth|\bgt\b|box|mask|roi|contour", re.IGNORECASE)
_SHAPES = "(bbox|bndbox|points|polygons?|coordinates|vertex)"
_GEOMETRY = re.compile(rf'"{_SHAPES}"\s*:\s*[\[{{]|<{_SHAPES}\b|["<]x_?min\b', re.IGNORECASE)
_FINDINGS = re.compile(
    r"label|class|categor|diagnos|finding|grade|box|object|region|shape|\"x\"", re.I
)
_BREAKS = r"""[\\/"'<>,;|\t\n]"""
_NAME_COLUMNS = {"image", "img", "file", "filename", "photo", "scan", "id", "name"}
_GLANCES = 24  # images decoded in search of masks


def annotations(reading: Reading, listing: Listing) -> list[Path]:
    """The likeliest first."""
    found = [p for p in listing.others if p not in reading.files and _is_annotation(p, listing)]
    return sorted(found, key=lambda path: bool(_ABOUT & set(words(path.stem))))


def _is_annotation(path: Path, listing: Listing) -> bool:
    suffix = path.suffix.lower()
    if suffix not in _TEXTS + _ARRAYS + WORKBOOKS:
        return False
    if _ABOUT & set(words(path.stem)) and suffix not in TABLES:
        return False
    beside = any(map(listing.has, [path.stem, *filter(_is_telling, shortened(path.stem))]))
    if suffix not in _TEXTS:
        return beside or suffix in WORKBOOKS or bool(_LABEL_WORDS.search(listing.name(path)))
    text = glance(path)
    if beside and suffix in (".json", ".xml"):  # scanners leave their settings beside each image
        beside = bool(_FINDINGS.search(text) or text.lstrip().startswith("["))
    return beside or bool(_GEOMETRY.search(text)) or names_images(path, listing)


def splits(reading: Reading, listing: Listing) -> list[Path]:
    def names_splits(path: Path) -> bool:
        keyed = path.suffix in (".yaml", ".yml") and re.search(r"\n(val\w*|test):", glance(path))
        return bool(keyed or {"split", "splits", "fold", "folds"} & set(words(path.stem)))

    return [path for path in listing.others if path not in reading.files and names_splits(path)]


def names_images(path: Path, listing: Listing) -> bool:
    """Whether it names two images; one will do in a table. A log's small numbers name none."""
    text, table = glance(path), path.suffix.lower() in TABLES
    names = {*re.findall(r"[\w.-]+", text), *map(str.strip, re.split(_BREAKS, text))}
    if not (table and _NAME_COLUMNS & set(words(text[:1000]))):
        names = set(filter(_is_telling, names))
    names = {name for name in names if not listing.inside(name)}  # those may be classes
    return sum(map(listing.has, names)) >= (2 if len(listing.images) > 1 and not table else 1)


def _is_telling(name: str) -> bool:
    return not name.isdigit() or len(name) > 3


def masks(listing: Listing) -> list[Path]:
    """Some images that are flat shapes on black, and named as a mask or after a picture."""
    by_key: dict[object, list[Path]] = {}
    for image in listing.images:
        for key in fold(stem(image)), numbers(stem(image)):
            by_key.setdefault(key, []).append(image)

    def originals(image: Path) -> list[Path]:
        name = fold(stem(image))
        keys = filter(None, (name, *shortened(name), numbers(name)))
        return [other for key in keys for other in by_key.get(key, [])[:2] if other != image][:3]

    def is_mask(image: Path) -> bool:
        if not looks_like_mask(image, listing):
            return False
        drawn = [looks_like_mask(other, listing, or_blank=True) for other in originals(image)]
        return image in named or not all(drawn)

    named = {image for image in listing.images if is_named_mask(image, listing, loosely=True)}
    named = named if len(named) < len(listing.images) else set()  # label_0/ and label_1/
    suspects = [image for image in listing.images if image in named or originals(image)]
    return sorted(filter(is_mask, random.Random(0).sample(suspects, min(len(suspects), _GLANCES))))
