"""Look twice: the few best boxes are cut out, enlarged, and outlined again.

Most of what idpa+ loses, it loses on edges, and in the whole image a small finding covers only a
patch or two. In a crop every box covers the same 4 or 5 patches, whatever its size. A second ridge
regression learns on such crops: around the labelled objects, and around the detector's best
mistakes on its own training views.
"""

import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torchvision.ops import box_iou, nms

from data import View
from glip_mini import NMS_IOU
from plus.collage import TINT, Collage, Donor, factor
from plus.outlines import Outlined, refine
from plus.tiling import guesses

LOOKS = 4  # crops of each image
GRID = 9  # patches to a crop's side
CONTEXT = 2.0  # a crop is this many times as wide as its box
LEAST = 0.015  # of the image: a thinner box is cropped as if it were this wide
WRONG = 0.2  # a box is a mistake if its IoU with every object is below this


@dataclass(frozen=True)
class Crop(Collage):
    def objects(self) -> tuple[list[str], np.ndarray]:
        """Unclipped, since the part of a neighbour that shows is no background."""
        names, boxes = View(self.sample, self.side, self.task).objects()
        x0, y0, x1, y1 = self.window
        boxes = (boxes - (x0, y0, x0, y0)) / ((x1 - x0, y1 - y0) * 2)
        if self.flip:
            boxes[:, [0, 2]] = 1 - boxes[:, [2, 0]]
        return names, boxes


def crop(view: View, box: np.ndarray, side: int, rng: random.Random | None = None) -> Crop:
    """Around a box in 0..1 of the image. With `rng` it is as far off as a detector's may be."""
    centre, size = (box[:2] + box[2:]) / 2, (box[2:] - box[:2]).clip(LEAST)
    size = CONTEXT * np.sqrt(size * np.sqrt(size.prod()))  # halfway to a square
    if rng:
        size *= factor(1.4, rng) * np.array([factor(1.15, rng) for _ in "xy"])
        centre += size * [rng.uniform(-0.15, 0.15) for _ in "xy"]
    window = tuple(np.concatenate([centre - size / 2, centre + size / 2]).tolist())
    made = Crop(view.sample, side, view.task, window)
    if rng:
        colour = tuple(factor(TINT, rng) for _ in range(3))
        made = replace(made, flip=view.coin_flip(rng), colour=colour)
    return made


def mistakes(seen: Iterable[tuple[View, Tensor, Tensor]]) -> Iterator[tuple[View, np.ndarray]]:
    """From each training view's logits and boxes, the best box that lies on no object."""
    for view, logits, boxes in seen:
        truth = torch.tensor(view.objects()[1], dtype=torch.float32)
        wrong = (box_iou(boxes.clamp(0, 1), truth).nan_to_num() < WRONG).all(1)
        scores, boxes = guesses(view, logits, boxes)
        if (scores := scores.amax(1) * wrong).any():
            yield view, boxes[scores.argmax()].double().numpy()


def training_crops(
    donors: list[Donor], wrong: list[tuple[View, np.ndarray]], count: int, side: int, seed: int
) -> list[View]:
    """`count` around the objects, in turn, and one around each mistake."""
    rng = random.Random(seed)
    order = rng.sample(donors, len(donors))
    right = [(donor.view, donor.box) for donor in (order[i % len(order)] for i in range(count))]
    return [crop(view, box, side, rng) for view, box in right + wrong]


def worth_a_look(found: Outlined) -> Tensor:
    """The best few boxes that are not the same place again, under any class: [at most LOOKS]."""
    return nms(found.boxes, found.scores, NMS_IOU)[:LOOKS]


def looked_at(found: Outlined, rows: Tensor, crops: Sequence[View], maps: Tensor) -> Outlined:
    """The crops around these rows, and their maps [crops, C, GRID, GRID] -> the corrected boxes.

    A crop serves every box that coincides with its own. It sets their edges, and has half the say
    in how far they stand out.
    """
    boxes, contrast = found.boxes.clone(), found.contrast.clone()
    served = box_iou(found.boxes[rows], found.boxes) > NMS_IOU  # [crops, n]
    for own, view, its_maps in zip(served & (served.cumsum(0) == 1), crops, maps):
        window = torch.tensor(view.window)
        origin, span = window[:2].repeat(2), (window[2:] - window[:2]).repeat(2)
        moved, close = refine(its_maps, found.labels[own], (boxes[own] - origin) / span)
        boxes[own] = (moved * span + origin).clamp(0, 1)
        contrast[own] = (contrast[own].clamp(min=0) + close.clamp(min=0)) / 2
    return found._replace(boxes=boxes, contrast=contrast)
