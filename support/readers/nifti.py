"""A NIfTI volume as slices, seen as a radiologist sees them however the file is stored.

nibabel turns the axes. A slice keeps the number that it has in the file, counted from 0. Grey
levels run from the volume's lowest value to its highest, unless the task has a window.
"""

from pathlib import Path

import numpy as np
from PIL import Image

from data import InputError
from support.readers.images import (
    Scan,
    check_size,
    medical,
    parse_window,
    reading,
    stretch,
    value_range,
)

SUFFIXES: tuple[str, ...] = (".nii", ".nii.gz")
# Where the axes [slice, down, right] point: Superior, Inferior, Posterior, the patient's Left.
PLANES = {"axial": "SPL", "coronal": "PIL", "sagittal": "LIP"}


class Volume(Scan):
    def __init__(self, path: Path, plane: str) -> None:
        self.path, self._plane = path, plane
        nibabel = medical("nibabel", path)
        turning = nibabel.orientations
        with reading(path, "NIfTI"), nibabel.imageglobals.LoggingOutputSuppressor():
            image = nibabel.load(path)
            self._shape, stored = (*image.shape, 1, 1)[:3], image.dataobj
            if stored.dtype.kind not in "uif":
                raise InputError(f"{path}: colour and complex volumes are not read")
            self.channels = int(np.prod(image.shape[3:]))
            self._layout = self._shape, stored.dtype, stored.offset
            self._slope, self._intercept = float(stored.slope), float(stored.inter)
            own = turning.io_orientation(image.affine)
            if np.isnan(own).any():
                raise InputError(f"{path}: its header gives no direction to an axis")
            # [3, 2]: for each of the file's axes, which of ours it becomes, and -1 if it is flipped
            self.turn = turning.ornt_transform(own, turning.axcodes2ornt(PLANES[plane]))
            self.affine = image.affine @ turning.inv_ornt_aff(self.turn, self._shape)  # of ours
        self._axes = np.argsort(self.turn[:, 0])  # the file's axis behind each of ours
        count, height, width = (int(self._shape[axis]) for axis in self._axes)
        check_size(path, width, height, count)
        self.size, self.slices = (width, height), range(count)

    @property
    def group(self) -> str:  # type: ignore[override]
        return self.digest

    def takes(self, window: str) -> bool:
        return True

    def voxels(self, number: int | None, box: list[float]) -> list[float]:
        assert number is not None
        x0, y0, x1, y1 = box
        place = self.place(number)
        ours = [(place, place + 1), (y0, y1), (x0, x1)]
        spans = [
            sorted(edge if way > 0 else length - edge for edge in ours[int(axis)])
            for (axis, way), length in zip(self.turn, self._shape)
        ]
        return [float(span[end]) for end in (0, 1) for span in spans]

    def place(self, number: int) -> int:
        """Where the file's slice lies along our first axis."""
        return number if self.turn[self._axes[0], 1] > 0 else len(self.slices) - 1 - number

    def values(self, place: int) -> np.ndarray:
        """[height, width], in the file's units."""
        return self._rescaled(self.contents()[0][place])

    def _rescaled(self, stored: np.ndarray) -> np.ndarray:
        plain = (self._slope, self._intercept) == (1, 0)
        return stored if plain else stored.astype(np.float64) * self._slope + self._intercept

    def _recipe(self, number: int | None, window: str | None) -> tuple:
        return number, self._plane, parse_window(window)

    def _read(self) -> tuple[np.ndarray, tuple[float, float]]:
        nibabel = medical("nibabel", self.path)
        with reading(self.path, "NIfTI"):
            # In the stored type: rescaling all of it would take up to eight times the memory.
            stored = np.asarray(nibabel.arrayproxy.ArrayProxy(self.path, self._layout, mmap=False))
            limits = value_range(stored.T, self._rescaled)
            return nibabel.orientations.apply_orientation(stored, self.turn), limits

    def _render(self, number: int | None, window: str | None) -> Image.Image:
        assert number is not None
        return stretch(self.values(self.place(number)), *parse_window(window) or self.contents()[1])
