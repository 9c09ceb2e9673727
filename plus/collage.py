"""Richer training views for idpa+: close-ups, pasted copies of the labelled objects, and colour.

From one labelled box a detector learns that box's size, place and tint. Copies at other sizes and
places, in other light, take those shortcuts away.
"""

import random
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter

from data import View

PASTES = 2  # per view, if there is room
MARGIN = 1.5  # a copy takes this much of its surroundings along, which fade into the view
RESIZE, STRETCH, TINT = 1.8, 1.25, 1.3  # the largest random factors


class Donor(NamedTuple):
    """A labelled object, in the unaugmented view of its image."""

    view: View
    name: str
    box: np.ndarray


class Paste(NamedTuple):
    source: View  # the object with its margin
    where: tuple[float, ...]  # (x0, y0, x1, y1) in 0..1 of the view, margin included
    name: str


@dataclass(frozen=True)
class Collage(View):
    pastes: tuple[Paste, ...] = ()
    colour: tuple[float, ...] = (1, 1, 1)  # factors on brightness, contrast and saturation

    @property
    def key(self) -> Hashable:
        return super().key, tuple((p.source.key, p.where) for p in self.pastes), self.colour

    def image(self) -> Image.Image:
        image, fade = super().image(), Image.new("L", (64, 64))
        ImageDraw.Draw(fade).rounded_rectangle((6, 6, 57, 57), 20, 255)
        fade = fade.filter(ImageFilter.GaussianBlur(3))
        for paste in self.pastes:
            x0, y0, x1, y1 = (round(corner * self.side) for corner in paste.where)
            size = max(x1 - x0, 1), max(y1 - y0, 1)
            image.paste(paste.source.image().resize(size), (x0, y0), fade.resize(size))
        changes = ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color
        for change, by in zip(changes, self.colour):
            image = change(image).enhance(by)
        return image

    def objects(self) -> tuple[list[str], np.ndarray]:
        names, boxes = super().objects()
        pasted = [_scaled(np.array(paste.where), 1 / MARGIN) for paste in self.pastes]
        return names + [paste.name for paste in self.pastes], np.vstack([boxes, *pasted])


def _scaled(box: np.ndarray, by: float) -> np.ndarray:
    centre, half = (box[:2] + box[2:]) / 2, by * (box[2:] - box[:2]) / 2
    return np.concatenate([centre - half, centre + half])


def factor(largest: float, rng: random.Random) -> float:
    return largest ** rng.uniform(-1, 1)


def close_up(donor: Donor, span: float, rng: random.Random) -> View:
    """A window of about `span` of the image, with the object somewhere in it."""
    scale, aspect = span * factor(1.4, rng), factor(1.12, rng)
    size = np.array([scale * aspect, scale / aspect]).clip(0, 1)
    centre = (donor.box[:2] + donor.box[2:]) / 2
    corner = (centre - size * [rng.uniform(0.1, 0.9) for _ in "xy"]).clip(0, 1 - size)
    x0, y0, x1, y1 = np.concatenate([corner, corner + size]).tolist()
    return replace(donor.view, window=(x0, y0, x1, y1), flip=donor.view.coin_flip(rng))


def collage(view: View, donors: list[Donor], rng: random.Random) -> Collage:
    """The view in another colour, with copies of the donors where they cover no object."""
    origin, span = np.array(view.window[:2]), np.array(view.window[2:]) - view.window[:2]
    low, high = ((0.08 - origin) / span).clip(0, 1), ((0.92 - origin) / span).clip(0, 1)
    if view.flip:  # low..high is the image without its rim, in the view's coordinates
        low[0], high[0] = 1 - high[0], 1 - low[0]
    taken = list(view.objects()[1])
    pastes: list[Paste] = []
    for _ in range(4 * PASTES):
        donor = rng.choice(donors)
        window = _scaled(donor.box, MARGIN)
        size = (window[2:] - window[:2]) / span * factor(RESIZE, rng)
        size *= [factor(STRETCH, rng) for _ in "xy"]
        if len(pastes) == PASTES or (size > high - low).any():
            continue
        corner = low + (high - low - size) * [rng.random(), rng.random()]
        where = np.concatenate([corner, corner + size])
        if any((np.minimum(where[2:], b[2:]) > np.maximum(where[:2], b[:2])).all() for b in taken):
            continue
        source = replace(
            donor.view, window=tuple(window.tolist()), flip=donor.view.coin_flip(rng), side=192
        )
        if len(source.objects()[0]) == 1:  # or the margin would bring an unlabelled neighbour
            taken.append(where)
            pastes.append(Paste(source, tuple(where.tolist()), donor.name))
    colour = tuple(factor(TINT, rng) for _ in range(3))
    return Collage(view.sample, view.side, view.task, view.window, view.flip, tuple(pastes), colour)
