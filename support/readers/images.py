"""Any image file to upright 8-bit RGB, or one line that says why not.

Grey, palette and CMYK are converted, transparency is laid over black, and the EXIF rotation is
applied. Deeper images are scaled by their own range, v -> 255 (v - min) / (max - min), because a
12-bit scan in a 16-bit file would otherwise be clipped to white or be nearly black.
"""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageFile, UnidentifiedImageError

from data import InputError

MAX_PIXELS = 80_000_000

_FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "WEBP", "GIF", "PPM", "JPEG2000")
_PICTURES = (".jpg", ".jpeg", ".png", ".tif", ".tiff", ".bmp", ".webp", ".gif")
_RARER_PICTURES = (".jfif", ".pgm", ".ppm", ".jp2")
_DICOM = (".dcm", ".dicom", ".ima")
_VOLUMES = (".nii", ".nii.gz", ".mha", ".mhd", ".nrrd")
_SYSTEM = {"__macosx", "@eadir", "$recycle.bin", "system volume information", "thumbs.db"}
_UPRIGHT = {  # EXIF orientation -> what undoes it; 5 to 8 swap width and height
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def open_image(path: Path) -> Image.Image:
    """The upright 8-bit RGB image."""
    image = decode(path)
    if image.mode.startswith(("I", "F")):
        image = _stretch(np.asarray(image))
    elif image.mode in ("RGB", "RGBA") and (low := _low_bytes(path)):
        image = _stretch((np.asarray(image).astype(np.uint16) << 8 | np.asarray(low))[..., :3])
    elif image.has_transparency_data:
        black = Image.new("RGBA", image.size, "black")
        image = Image.alpha_composite(black, image.convert("RGBA"))
    image = image.convert("RGB")
    image.info = {}  # a saved copy must not carry the rotation again, or a patient's name
    return image


def decode(path: Path) -> Image.Image:
    """The upright image in the file's own mode, as masks need it."""
    with _opened(path) as image:
        return _load_upright(image)


def read_header(path: Path) -> tuple[tuple[int, int], bool]:
    """The upright (width, height), and whether EXIF turns the image. Decodes no pixels."""
    with _opened(path) as image:
        orientation = _orientation(image)
        width, height = image.size
        if image.format == "TIFF":  # Pillow may have swapped its size already
            width, height = image.getexif()[256], image.getexif()[257]
        return (height, width) if orientation >= 5 else (width, height), orientation != 1


def find_images(path: Path) -> Iterator[Path]:
    """A file itself, or the images under a folder, DICOM and NIfTI included, in sorted order."""
    if path.is_dir():
        yield from filter(is_image, walk(path))
    elif path.exists():
        yield path
    else:
        raise InputError(f"{path}: no such file or folder")


def is_image(path: Path) -> bool:
    if not path.suffix[1:].isalpha() and _is_dicom(path):  # scanners write IM0001 or 1.2.840.5
        return True
    return path.name.lower().endswith(_PICTURES + _RARER_PICTURES + _DICOM + _VOLUMES)


def walk(folder: Path) -> Iterator[Path]:
    """Every file under a folder but hidden and system ones. Links are followed, loops are not."""
    pending: list[tuple[Path, tuple[Path, ...]]] = [(folder, ())]
    while pending:
        path, above = pending.pop()
        try:
            if not path.is_dir():
                if path.is_file() or not path.exists():  # a broken link is reported when opened
                    yield path
            elif (real := path.resolve()) not in above:
                above += (real,)
                for name in sorted(os.listdir(path), reverse=True):
                    if not name.startswith((".", "~$")) and name.lower() not in _SYSTEM:
                        pending.append((path / name, above))
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}") from None


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    """The undecoded image. Whatever goes wrong with it inside the block is an InputError."""
    if path.name.lower().endswith(_VOLUMES):
        raise InputError(
            f"{path}: NIfTI and other volumes are not read; save each slice as a PNG "
            "(with nibabel, SimpleITK or `med2image`)"
        )
    too_large = f"{path}: more than {MAX_PIXELS:,} pixels; scale it down or cut it into tiles"
    try:
        # A handle, not the path: Pillow's memory mapping garbles rotated grey TIFFs.
        with path.open("rb") as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of its own pixel limit, and of damaged metadata
            image = Image.open(file, formats=_FORMATS)
            if image.width * image.height > MAX_PIXELS:
                raise InputError(too_large)
            if _is_stack(image):
                raise InputError(f"{path}: holds several frames; save each as its own image")
            yield image
    except Image.DecompressionBombError:
        raise InputError(too_large) from None
    except UnidentifiedImageError:
        if path.name.lower().endswith(_DICOM) or _is_dicom(path):
            raise InputError(
                f"{path}: DICOM is not read; convert it to PNG "
                "(with pydicom, or DCMTK's `dcmj2pnm +on2 in.dcm out.png`)"
            ) from None
        raise InputError(f"{path}: not an image ({', '.join(_FORMATS)} are read)") from None
    except (OSError, ValueError, SyntaxError, EOFError, TypeError) as error:  # Pillow raises all
        cause = getattr(error, "strerror", None) or f"damaged image ({error})"
        raise InputError(f"{path}: {cause}") from None


def _is_dicom(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(132)[128:] == b"DICM"
    except OSError:
        return False


def _is_stack(image: Image.Image) -> bool:
    """Slices or video. A second page of another size is only a thumbnail."""
    if image.format == "MPO" or not getattr(image, "is_animated", False):
        return False
    size = image.size
    image.seek(1)
    same = image.size == size
    image.seek(0)
    return same


def _orientation(image: Image.Image) -> int:
    # The base method, because PNG's own decodes the whole file to look for a late tag.
    orientation = Image.Image.getexif(image).get(0x0112)
    return int(orientation) if orientation in _UPRIGHT else 1


def _load_upright(image: Image.Image) -> Image.Image:
    orientation = _orientation(image)
    image.load()
    if orientation == 1 or image.format == "TIFF":  # Pillow turns a TIFF as it loads it
        return image
    return image.transpose(_UPRIGHT[orientation])


def _low_bytes(path: Path) -> Image.Image | None:
    """Of 16-bit colour, Pillow keeps the high bytes. The other byte order gives the low ones."""
    other_order = {"16B": "16L", "16L": "16B", "16N": "16B" if np.little_endian else "16L"}
    with _opened(path) as image:
        tiles = getattr(image, "tile", [])
        if image.format not in ("PNG", "TIFF"):
            return None
        for i, tile in enumerate(tiles):
            layout, *rest = [tile[3]] if isinstance(tile[3], str) else tile[3]
            channels, _, depth = layout.partition(";")
            if channels not in ("RGB", "RGBA") or depth not in other_order:
                return None
            layout = f"{channels};{other_order[depth]}"
            arguments = (layout, *rest) if rest else layout
            tiles[i] = ImageFile._Tile(tile[0], tile[1], tile[2], arguments)
        return _load_upright(image)


def _stretch(pixels: np.ndarray) -> Image.Image:
    finite = pixels[np.isfinite(pixels)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
    scaled = (pixels.astype(np.float64) - low) * (255 / (high - low or 1))
    return Image.fromarray(np.nan_to_num(scaled, posinf=255, neginf=0).round().astype(np.uint8))
