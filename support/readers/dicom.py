"""DICOM as a viewer shows it. pydicom decodes the pixels and applies the lookup tables.

    stored values -> rescale (to Hounsfield units, for CT) -> window -> inverted if MONOCHROME1

The window is the task's, else the file's window or VOI table, else the range of the whole volume:
all frames of the file, and for CT, MR and PET all files of its series in the same folder.
Of the patient, only a hash of the ID is kept, in memory, to hold their images together.
"""

import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from data import InputError
from support.readers.images import (
    WINDOWS,
    Scan,
    check_size,
    hashed,
    medical,
    parse_window,
    reading,
    stretch,
    value_range,
)

SUFFIXES: tuple[str, ...] = (".dcm", ".dicom", ".ima")
_DISPLAY = (  # what pydicom's lookup functions read
    "PhotometricInterpretation BitsStored PixelRepresentation RescaleSlope RescaleIntercept "
    "ModalityLUTSequence WindowCenter WindowWidth VOILUTFunction VOILUTSequence"
)


def has_signature(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return file.read(132)[128:] == b"DICM"
    return False


def holds_image(path: Path) -> bool:
    """Not so a DICOMDIR, a report or a segmentation. A damaged file does, and is reported later."""
    if path.name.upper() == "DICOMDIR":
        return False
    with suppress(InputError), _opened(path, specific_tags=["Rows", "Modality"]) as header:
        kind = header.file_meta.get("MediaStorageSOPClassUID")
        if "Rows" in header:
            return header.get("Modality") not in ("SEG", "RTDOSE")
        return "Image Storage" in kind.name if kind else not header.get("Modality")
    return True


class Dicom(Scan):
    def __init__(self, path: Path) -> None:
        self.path = path
        with _opened(path) as header:
            if not (header.get("Rows") and header.get("Columns")):
                raise InputError(f"{path}: not a DICOM image; it holds no pixels")
            self.size, frames = (
                (header.Columns, header.Rows),
                int(header.get("NumberOfFrames") or 1),
            )
            check_size(path, *self.size, frames)
            self.slices = range(frames) if frames > 1 else [None]
            patient = str(header.get("PatientID") or "").strip()
            together = patient or header.get("StudyInstanceUID")
            self.group = hashed(str(together)) if together else self.digest if frames > 1 else ""
            self._grey = str(header.get("PhotometricInterpretation")).startswith("MONOCHROME")
            self._modality = header.get("Modality") or "OT"  # "other"
            tags = _display(header, 0)
            self._has_window = "VOILUTSequence" in tags or "WindowWidth" in tags
            self._in_bytes = header.get("BitsStored") == 8 and not header.get("PixelRepresentation")
            self._series = str(header.get("SeriesInstanceUID") or "")

    def takes(self, window: str) -> bool:
        return self._grey and (window.lower() not in WINDOWS or self._modality in ("CT", "OT"))

    def _recipe(self, number: int | None, window: str | None) -> tuple:
        ranged = self._grey and not (window or self._has_window or self._in_bytes)
        return number, parse_window(window), self._limits if ranged else None

    def _read(self) -> Any:
        with _opened(self.path, stop_before_pixels=False) as dataset:
            return dataset

    def _render(self, number: int | None, window: str | None) -> Image.Image:
        pixels = medical("pydicom.pixels", self.path)
        dataset, frame = self.contents(), number or 0
        stored = self._decode(dataset, frame)  # [height, width], or [height, width, 3]
        if not self._grey:
            white = 2**dataset.BitsStored - 1
            if dataset.PhotometricInterpretation == "PALETTE COLOR":
                table = pixels.apply_color_lut(np.arange(white + 1, dtype=stored.dtype), dataset)
                stored, white = table[stored, :3], 255 if table.max() < 256 else 65535
            return stretch(stored, 0, white)

        tags = _display(dataset, frame)
        rescaled = partial(pixels.apply_modality_lut, ds=tags)
        if limits := parse_window(window):
            image = stretch(stored, *limits, rescaled)
        elif self._has_window:
            shown, low, high = _own_window(tags, pixels)
            image = stretch(stored, low, high, lambda rows: shown(rescaled(rows)))
        elif self._in_bytes:
            image = stretch(stored, 0, 255)
        else:
            image = stretch(stored, *self._limits, rescaled)
        inverted = dataset.PhotometricInterpretation == "MONOCHROME1"
        return image.point(lambda level: 255 - level) if inverted else image

    def _decode(self, dataset: Any, frame: int) -> np.ndarray:
        syntax = dataset.file_meta.TransferSyntaxUID
        try:
            return medical("pydicom.pixels", self.path).pixel_array(dataset, index=frame)
        except RuntimeError as error:  # no decoder is installed, or none of them could
            if "JPEG" not in syntax.name:
                raise
            codec = "pylibjpeg pylibjpeg-" + ("openjpeg" if "2000" in syntax.name else "libjpeg")
            cause = "is missing" if "missing dependencies" in str(error) else "failed on it"
            raise InputError(
                f"{self.path}: the codec for {syntax.name} {cause}; "
                f"pip install {'pyjpegls' if 'JPEG-LS' in syntax.name else codec}"
            ) from None

    @cached_property
    def _limits(self) -> tuple[float, float]:
        """The lowest and highest value in the volume that this file is, or is a slice of."""
        if self._series and self._modality in ("CT", "MR", "PT") and self.slices == [None]:
            folder = self.path.parent.absolute()
            files = _series(folder, folder.stat().st_mtime_ns).get(self._series, ())
            if len(files) > 1 and (limits := _series_limits(files)):
                return limits
        return self.own_limits()

    def own_limits(self) -> tuple[float, float]:
        rescale, ends = medical("pydicom.pixels", self.path).apply_modality_lut, list[float]()
        with reading(self.path, "DICOM"):
            dataset = self.contents()
            for frame in range(len(self.slices)):
                rescaled = partial(rescale, ds=_display(dataset, frame))
                ends += value_range(self._decode(dataset, frame), rescaled)
        return min(ends), max(ends)


@contextmanager
def _opened(path: Path, stop_before_pixels: bool = True, **options: Any) -> Iterator[Any]:
    pydicom = medical("pydicom", path)
    with reading(path, "DICOM"):
        dataset = pydicom.dcmread(
            path, stop_before_pixels=stop_before_pixels, force=True, **options
        )
        if not dataset.file_meta.get("TransferSyntaxUID"):  # old files have no header to say it
            implicit, little = dataset.original_encoding
            name = f"{'Im' if implicit else 'Ex'}plicitVR{'Little' if little else 'Big'}Endian"
            dataset.file_meta.TransferSyntaxUID = getattr(pydicom.uid, name)
        yield dataset


def _display(dataset: Any, frame: int) -> Any:
    """A frame's rescale and the first frame's window. Enhanced files keep them in groups."""
    shared = (dataset.get("SharedFunctionalGroupsSequence") or [{}])[0]
    frames = dataset.get("PerFrameFunctionalGroupsSequence") or [{}] * (frame + 1)
    sources = [dataset]
    for name, own in ("PixelValueTransformationSequence", frame), ("FrameVOILUTSequence", 0):
        sources += (frames[own].get(name) or shared.get(name) or [])[:1]
    tags = medical("pydicom", Path()).Dataset()
    tags.file_meta, tags.BitsStored, tags.PixelRepresentation = dataset.file_meta, 16, 0
    for source in sources:
        for name in _DISPLAY.split():
            if name in source and not source[name].is_empty:
                tags.add(source[name])
    if "WindowWidth" in tags and not ("WindowCenter" in tags and np.ravel(tags.WindowWidth)[0] > 0):
        del tags.WindowWidth  # exporters write 0 for "none"
    return tags


def _own_window(tags: Any, pixels: Any) -> tuple[Any, float, float]:
    """The file's VOI table or window as a function, and what that gives for black and white."""
    if "VOILUTSequence" not in tags:
        shown = partial(pixels.apply_windowing, ds=tags)
        black, white = shown(np.array([-1e30, 1e30]))
        return shown, black, white
    item = tags.VOILUTSequence[0]
    count, first, _ = item.LUTDescriptor
    item.LUTDescriptor = [count, first, 16]  # with 8, pydicom's index into the table overflows
    table = pixels.apply_voi(np.arange(first, first + (count or 2**16)), tags)

    def looked_up(values: np.ndarray) -> np.ndarray:
        return table.take(np.rint(values).astype(np.int64) - first, mode="clip")

    return looked_up, float(table.min()), float(table.max())


@lru_cache(maxsize=8)
def _series(folder: Path, changed: int) -> dict[str, tuple[tuple[Path, int], ...]]:
    """Series -> its files in the folder. The times of change keep the caches fresh."""
    found = defaultdict(list)
    for path in (folder / name for name in sorted(os.listdir(folder))):
        if path.is_file() and (path.suffix.lower() in SUFFIXES or has_signature(path)):
            with suppress(InputError), _opened(path, specific_tags=["SeriesInstanceUID"]) as header:
                found[str(header.get("SeriesInstanceUID"))].append((path, path.stat().st_mtime_ns))
    return {series: tuple(files) for series, files in found.items()}


@lru_cache(maxsize=64)
def _series_limits(files: tuple[tuple[Path, int], ...]) -> tuple[float, float] | None:
    ends: list[float] = []
    for path, _ in files:
        with suppress(InputError):  # a damaged file is reported when its own turn comes
            ends += Dicom(path).own_limits()
    return (min(ends), max(ends)) if ends else None
