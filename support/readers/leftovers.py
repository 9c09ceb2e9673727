"""The files that the chosen form does not account for. Do any look like annotations?

If they do, the folder probably means something other than what was read. For most forms that is
a warning. Class folders fit any tree of images, so for them it is a refusal.
"""

import random
import re
from pathlib import Path

from support.readers.listing import TABLES, Listing, Reading, fold, glance, words
from support.readers.pairing import is_named_mask, shortened
from support.readers.regions import looks_like_mask
from support.readers.scans import stem

WORKBOOKS = (".xlsx", ".xls", ".ods")
_TEXTS = (".json", ".jsonl", ".ndjson", ".geojson", ".xml", ".txt", ".yaml", ".yml", *TABLES)
_ARRAYS = (".mat", ".npy", ".npz", ".h5", ".hdf5", ".pkl", ".parquet", ".roi", ".zip")
_ABOUT = {"readme", "license", "licence", "manifest", "checksums", "checksum", "sums", "sum"}
_ABOUT |= {"meta", "metadata", "filelist"}
_LABEL_WORDS = re.compile(r"label|annot|truth|\bgt\b|box|mask|roi|contour", re.IGNORECASE)
_GEOMETRY = re.compile(r"""["<](bbox|bndbox|points|polygons?|x_?min|coordinates|vertex)\b""", re.I)
_FINDINGS = re.compile(
    r"label|class|categor|diagnos|finding|grade|box|object|region|shape|\"x\"", re.I
)
_GLANCES = 24  # images decoded in search of masks


def annotations(reading: Reading, listing: Listing) -> list[Path]:
    return [p for p in listing.others if p not in reading.files and _is_annotation(p, listing)]


def _is_annotation(path: Path, listing: Listing) -> bool:
    suffix = path.suffix.lower()
    if suffix not in _TEXTS + _ARRAYS + WORKBOOKS:
        return False
    if _ABOUT & set(words(path.stem)) and suffix not in TABLES:
        return False
    beside = any(map(listing.has, [path.stem, *shortened(path.stem)]))  # a.json or a_boxes.json
    if suffix not in _TEXTS:
        return beside or suffix in WORKBOOKS or bool(_LABEL_WORDS.search(listing.name(path)))
    text = glance(path)
    if beside and suffix in (".json", ".xml"):  # scanners leave their settings beside each image
        beside = bool(_FINDINGS.search(text) or text.lstrip().startswith("["))
    return beside or bool(_GEOMETRY.search(text)) or names_images(path, listing)


def names_images(path: Path, listing: Listing) -> bool:
    """Whether the text names two of the images. In all but tables, a bare number names none."""
    text = glance(path)
    names = {
        *re.findall(r"[\w.-]+", text),
        *map(str.strip, re.split(r"""[\\/"'<>,;|\t\n]""", text)),
    }
    if path.suffix.lower() not in TABLES:
        names = {name for name in names if not name.isdigit() or len(name) > 3}
    elif not re.search(r"(?i)(image|img|file|photo|scan|id|name)", text[:1000]):
        names = {name for name in names if not name.isdigit()}
    return sum(map(listing.has, names)) >= max(1, min(2, len(listing.images)))


def masks(listing: Listing) -> list[Path]:
    """Some images that are flat shapes on black, and named as a mask or after a picture."""
    by_stem: dict[str, list[Path]] = {}
    for image in listing.images:
        by_stem.setdefault(fold(stem(image)), []).append(image)

    def originals(image: Path) -> list[Path]:
        name = fold(stem(image))
        found = [other for each in (name, *shortened(name)) for other in by_stem.get(each, [])[:2]]
        return [other for other in found if other != image]

    suspects = [
        i for i in listing.images if is_named_mask(i, listing, loosely=True) or originals(i)
    ]
    return [
        image
        for image in sorted(random.Random(0).sample(suspects, min(len(suspects), _GLANCES)))
        if looks_like_mask(image, listing)
        and not (originals(image) and all(looks_like_mask(o, listing) for o in originals(image)))
    ]
