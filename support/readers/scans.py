"""Any input file as the images in it: a picture, DICOM with one frame or several, or NIfTI.

scan = open_scan(path, plane)             # reads the header alone
for number in scan.slices:                # [None] unless the file holds several images
    sample = scan.sample(number, window)  # decoded by sample.load()
    scan.voxels(number, box)              # where a box on it lies in the file
"""

from collections.abc import Iterator
from pathlib import Path

from data import InputError
from support.readers import dicom, nifti
from support.readers.images import PICTURES, Picture, Scan, walk

_OTHER_VOLUMES = (".mha", ".mhd", ".nrrd", ".mnc", ".mgz")
SUFFIXES: tuple[str, ...] = PICTURES + dicom.SUFFIXES + nifti.SUFFIXES + _OTHER_VOLUMES


def open_scan(path: Path, plane: str = "axial") -> Scan:
    name = path.name.lower()
    if name.endswith(nifti.SUFFIXES):
        return nifti.Volume(path, plane)
    if name.endswith(_OTHER_VOLUMES):
        raise InputError(f"{path}: volumes are read as NIfTI; convert it to .nii.gz")
    if name.endswith(dicom.SUFFIXES) or dicom.has_signature(path):
        return dicom.Dicom(path)
    return Picture(path)


def is_image(path: Path) -> bool:
    name = path.name.lower()
    nameless = not path.suffix[1:].isalpha()  # scanners write IM0001 or 1.2.840.5
    if name.endswith(dicom.SUFFIXES) or (nameless and dicom.has_signature(path)):
        return dicom.holds_image(path)
    return name.endswith(SUFFIXES)


def stem(path: Path) -> str:
    """An image's name without its suffix, which may be .nii.gz, or none as in 1.2.840.5."""
    name = path.name
    return next((name[: -len(end)] for end in SUFFIXES if name.lower().endswith(end)), name)


def find_images(path: Path) -> Iterator[Path]:
    """A file itself, or the images under a folder, in sorted order."""
    if path.is_dir():
        yield from filter(is_image, walk(path))
    elif path.exists():
        yield path
    else:
        raise InputError(f"{path}: no such file or folder")
