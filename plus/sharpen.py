"""Edges from a model that was trained on edges: the best boxes become SAM's prompts.

Each mask's extent is a new box, and its rim is the finding's outline. But SAM does not know how
this task's boxes were drawn, so the shots decide. Their labelled boxes are jittered, as a
detector's would be, and given to SAM. What comes back sets two numbers:

    margin   how much wider than the masks the labels are, as a share of the side
    trust    how far a box should move towards its mask; at 0, SAM is not run again

A mask has 4 px cells, which is too coarse for a small object. So in a tiled task SAM sees a mosaic
of enlarged crops, one around each box. That costs the same as the whole image.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from contourpy import contour_generator
from torch import Tensor
from torchvision.ops import box_iou

from data import Prediction, View
from plus import sam
from support.backbones.hub import HUB, download
from support.backbones.shelf import shelved
from support.backbones.weights import ModelOptions
from transformer import Backbone

SIDE = 512  # pixels; SAM's own 1024 cost five times as much, and gain little
ACROSS = 4  # crops to a mosaic's side
LEAST, MOST = 5, ACROSS**2  # prompts an image; in between, those with half its best score
CONTEXT = 3  # a crop is this many times as wide as its box
JITTER = 0.1  # the deviation of a detector's edges, as a share of the box's side
SHOTS = 8  # are enough for two numbers
SAME = 0.3  # a mask with less IoU with its prompt shows something else
POINTS = 48  # of an outline, at most
OUTWARDS = torch.tensor([-1.0, -1.0, 1.0, 1.0])


class Masks(NamedTuple):
    """SAM's answers to one image's prompts, in 0..1 of the image."""

    extents: Tensor  # [n, 4]; an empty mask's has no area
    outlines: list[Tensor]  # each [points, 2]
    quality: Tensor  # [n], its own estimate of each mask's IoU


class Picture(NamedTuple):
    """What SAM is shown. Each box's window of the image lies at a place in the picture."""

    pixels: Tensor
    windows: Tensor  # [n, 4]
    places: Tensor  # [n, 4]


def sides(boxes: Tensor) -> Tensor:
    return (boxes[:, 2:] - boxes[:, :2]).repeat(1, 2)  # (w, h, w, h)


def whole(view: View, boxes: Tensor) -> Picture:
    everything = torch.tensor([0.0, 0.0, 1.0, 1.0]).expand_as(boxes)
    return Picture(View(view.sample, SIDE).pixels(), everything, everything)


def mosaic(view: View, boxes: Tensor) -> Picture:
    sample = replace(view.sample, load=functools.cache(view.sample.load))  # decoded once
    size, step = torch.tensor(sample.size * 2), SIDE // ACROSS
    half = CONTEXT / 2 * (sides(boxes) * size).amax(1, keepdim=True).clamp(min=4) / size
    windows = (boxes + boxes.roll(2, 1)) / 2 + OUTWARDS * half  # squares about the boxes' centres
    pixels, places = torch.zeros(SIDE, SIDE, 3, dtype=torch.uint8), []
    for i, window in enumerate(windows.tolist()):
        x, y = step * (i % ACROSS), step * (i // ACROSS)
        pixels[y : y + step, x : x + step] = View(sample, step, window=tuple(window)).pixels()
        places.append([x, y, x + step, y + step])
    return Picture(pixels, windows, torch.tensor(places) / SIDE)


def rim(logits: Tensor) -> Tensor:
    """[cells, cells] -> where the mask's largest part crosses 0: [points, 2] in 0..1."""
    closed = np.pad(logits.numpy(), 1, constant_values=-1e4)  # also at the picture's border
    lines = contour_generator(z=closed).lines(0) or [np.zeros((1, 2))]
    largest = max(lines, key=lambda line: np.ptp(line, axis=0).prod())
    return ((torch.tensor(largest) - 0.5) / len(logits)).clamp(0, 1).float()


def in_image(picture: Picture, logits: Tensor, quality: Tensor) -> Masks:
    rims, cells = [], (picture.places * logits.shape[-1]).round().long().tolist()
    for mask, (x0, y0, x1, y1), (low, high) in zip(logits, cells, picture.windows.view(-1, 2, 2)):
        rims.append((low + (high - low) * rim(mask[y0:y1, x0:x1])).clamp(0, 1))
    extents = torch.stack([torch.cat([line.amin(0), line.amax(0)]) for line in rims])
    return Masks(extents, [line[:: -(-len(line) // POINTS)].clone() for line in rims], quality)


class Segmenter:
    """SAM, on the detector's device. It is no nn.Module, so that no pool stores it."""

    def __init__(self, detector: Backbone, options: ModelOptions) -> None:
        remedy = "copy its folder into the hub's cache with cp -rL, or use --sharpen off"
        weights, self.detector = download("sam", remedy) / "model.safetensors", detector
        self.model = sam.load(weights, sam.Shape()).to(detector.device)
        self._features = shelved(self._encode, detector, HUB["sam"], options)

    def __call__(
        self, views: Sequence[View], boxes: Sequence[Tensor], small: bool, at_once: int
    ) -> Iterator[Masks]:
        """The masks for each view's boxes [1 to MOST, 4]."""
        step = min(at_once, 8)
        for start in range(0, len(views), step):
            some = boxes[start : start + step]
            pictures = list(map(mosaic if small else whole, views[start:], some))
            features = self._features(torch.stack([picture.pixels for picture in pictures]))
            said = map(self._decode, features, pictures, some)
            logits, quality = (torch.cat(x).cpu().split(list(map(len, some))) for x in zip(*said))
            yield from map(in_image, pictures, logits, quality)

    def _encode(self, pixels: Tensor) -> Tensor:
        with self.detector.autocast():
            return self.model.encode(pixels.to(self.detector.device)).float()

    def _decode(self, features: Tensor, picture: Picture, boxes: Tensor) -> tuple[Tensor, Tensor]:
        _, windows, places = picture
        within = (boxes - windows[:, :2].repeat(1, 2)) / sides(windows)
        prompts = places[:, :2].repeat(1, 2) + within * sides(places)
        with self.detector.autocast():
            return self.model.decode(features, prompts.to(features.device))


def tightened(boxes: Tensor, margin: float) -> Tensor:
    """Without their margin: SAM was trained on boxes that touch their object."""
    return (boxes - margin / (1 + 2 * margin) * OUTWARDS * sides(boxes)).clamp(0, 1)


def moved(boxes: Tensor, extents: Tensor, trust: float, margin: float) -> tuple[Tensor, Tensor]:
    """The boxes on their way to their masks, and which masks show what their box shows [n]."""
    goals = (extents + margin * OUTWARDS * sides(extents)).clamp(0, 1)
    same = box_iou(goals, boxes).diag() > SAME
    return torch.where(same[:, None], boxes.lerp(goals, trust), boxes), same


def judge(segmenter: Segmenter, shots: Sequence[View], small: bool, at_once: int) -> Tensor:
    """(trust, margin), from how the labelled boxes come back."""
    views, labelled, prompts = [view for view in shots if view.objects()[0]][:SHOTS], [], []
    for view in views:
        boxes = torch.tensor(view.objects()[1], dtype=torch.float32)
        labelled.append(boxes := boxes[torch.randperm(len(boxes))[torch.arange(MOST) % len(boxes)]])
        prompts.append((boxes + JITTER * sides(boxes) * torch.randn(MOST, 4)).clamp(0, 1))
    truth, given, margin = torch.cat(labelled), torch.cat(prompts), 0.0
    for _ in range(2):  # a loose prompt swells its mask, so the second round's are tightened
        tight = [tightened(boxes, margin) for boxes in prompts]
        extents = torch.cat([masks.extents for masks in segmenter(views, tight, small, at_once)])
        _, same = moved(given, extents, 0, margin)
        if not same.any():
            return torch.zeros(2)
        margin = float((OUTWARDS * (truth - extents) / sides(extents))[same].mean(1).median())

    def fit(trust: float) -> float:
        return float(box_iou(moved(given, extents, trust, margin)[0], truth).diag().nansum())

    return torch.tensor([max((0, 0.25, 0.5, 0.75, 1), key=fit), margin])


def prompts_from(found: Prediction, margin: float) -> Tensor:
    assert found.boxes is not None
    best = int((found.scores >= found.scores[0] / 2).sum().clamp(LEAST, MOST))
    return tightened(found.boxes[:best], margin)


def apart(boxes: Tensor, scores: Tensor, labels: Tensor) -> Tensor:
    """1 − each box's largest IoU with a better one of its class [n]: suppression by degrees."""
    order, overlap = scores.argsort(descending=True, stable=True), torch.zeros_like(scores)
    for label in labels.unique():
        own = order[labels[order] == label]
        overlap[own] = box_iou(boxes[own], boxes[own]).nan_to_num().triu(1).amax(0)
    return 1 - overlap


def sharpened(found: Prediction, masks: Masks, trust: float, margin: float) -> Prediction:
    """A prompted box's score is multiplied by its mask's quality, and the others' by the lowest.

    Boxes that moved to one object now overlap, and the worse ones lose score for it.
    """
    assert found.boxes is not None
    n, rest = len(masks.extents), len(found.boxes) - len(masks.extents)
    best, same = moved(found.boxes[:n], masks.extents, trust, margin)
    boxes = torch.cat([best, found.boxes[n:]])
    scores = found.scores * torch.cat([masks.quality, masks.quality.min().expand(rest)])
    outlines = [line if shown else None for line, shown in zip(masks.outlines, same)]
    found = found._replace(scores=scores * apart(boxes, scores, found.labels), boxes=boxes)
    found = found._replace(outlines=outlines + [None] * rest)
    return found.rows(found.scores.argsort(descending=True, stable=True).tolist())
