"""What the readers and the phantoms hand over: labelled images that load on demand."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from PIL import Image

Kind = Literal["detection", "classification"]


class InputError(Exception):
    """Something the user can mend. Commands print it as one line and exit non-zero."""


@dataclass(frozen=True, eq=False)
class Sample:
    """One labelled image. Boxes are (x0, y0, x1, y1) in the upright image's pixels."""

    name: str  # path within the data set, with forward slashes; unique in it
    digest: str  # hash of the file's bytes (of a phantom's recipe): same digest, same pixels
    load: Callable[[], Image.Image]  # the upright 8-bit RGB image
    size: tuple[int, int]  # (width, height), upright
    labels: tuple[int, ...]  # indices into the classes: one per box, or those of the image
    boxes: np.ndarray = field(default_factory=lambda: np.zeros((0, 4)))  # [n, 4], float64
    crowd: tuple[bool, ...] = ()  # per box, COCO's iscrowd; empty if none is


@dataclass
class Dataset:
    """One folder, or one phantom task, as it was understood."""

    kind: Kind
    format: str  # "coco", "voc", "yolo", "phantom", ...
    classes: list[str]  # spelled as in the data
    splits: dict[str, list[Sample]]  # "train", "val", "test", sorted by name; none is empty
    multilabel: bool = False
    warnings: list[str] = field(default_factory=list)
