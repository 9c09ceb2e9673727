"""Colour phantoms: endoscopy, skin and microscopy.

Each function plans one image. `index` is its number in the split.
"""

import math
from dataclasses import dataclass
from random import Random

import numpy as np

from support.phantoms.painting import (
    Blob,
    Canvas,
    Scene,
    inside,
    lump,
    organ,
    place,
    ramp,
    tint,
    tree,
)


@dataclass(frozen=True)
class Endoscope:
    """What sets one hospital's pictures apart."""

    mucosa: tuple[float, float, float]
    half_width: float  # of the picture within the frame
    half_height: float
    corner: float  # |u| + |v| at which the corners are cut off
    vessels: float  # their contrast
    grain: float
    inset: bool = False  # the scope's position display


def polyp(rng: Random, index: int, scope: Endoscope) -> Scene:
    """A dome on the wall of a folded tube, lit from the camera, with wet highlights on both."""
    polyps: list[Blob] = []
    for radii in ((0.08, 0.16), (0.06, 0.09))[: rng.choice((1, 1, 1, 2))]:
        place(rng, polyps, lump(rng, 0, 0, radii, rough=0.035), Blob(0.5, 0.5, 0.23, 0.23))

    def paint(c: Canvas) -> None:
        r, first = c.rng, polyps[0]
        spots = [inside(r, Blob(0.5, 0.45, 0.32, 0.32)) for _ in range(4)]
        x, y = max(spots, key=lambda p: abs(p[0] - first.x) + abs(p[1] - first.y))
        distance = 0.3 * c.radius(Blob(x, y, 0.34, 0.27, r.uniform(0, 3))) + 0.022 * c.noise(6)
        rings = np.sqrt(np.abs(distance)) * r.uniform(4, 7) + r.random()
        rings -= np.floor(rings)
        folds = ramp(rings, 0, 0.12) * (1 - rings)  # a lit crest that fades into the next shadow
        light = 0.12 + 0.88 * ramp(distance, -0.08, r.uniform(0.3, 0.5))
        light *= 0.8 + folds * (0.26 + 0.16 * c.noise(4)) + 0.03 * c.noise(14)
        mucosa = tint(r, scope.mucosa)
        c.clear(mucosa)
        starts = [(r.random(), r.random(), r.uniform(0, 6.3)) for _ in range(9)]
        vessels = [stroke for start in starts for stroke in tree(r, *start, 0.3, 0.005)]
        c.mix(scope.vessels * c.lines(vessels, 0.6), (0.6, 0.12, 0.12))
        pits = 1 + 0.035 * c.noise(80)
        for dome in polyps:
            # It stands out towards the lumen, and its base merges with the wall.
            turn = math.atan2(y - dome.y, x - dome.x)
            ahead = (c.x - dome.x) * math.cos(turn) + (c.y - dome.y) * math.sin(turn)
            relief = 0.35 + 0.65 * ramp(ahead, -dome.rx, 0.3 * dome.rx)
            light *= 1 - 0.3 * relief * c.mask(dome.scaled(1.08), 0.2)  # its shadow
            radius = c.radius(dome)
            bulge = r.uniform(0.88, 1.02) * (1 - 0.2 * radius**2) * pits
            light += relief * ramp(radius, 1.08, 0.92) * (bulge - light)
            c.fill(dome, mucosa * (1.02, r.uniform(0.88, 1.0), r.uniform(0.9, 1.0)), 0.3)
        c.pixels *= light * (1.05 - 0.7 * (c.u**2 + c.v**2))
        c.pixels[1:] *= 0.7 + 0.3 * light  # shadows are redder
        wet = [dome.scaled(0.5, -0.02, -0.02) for dome in polyps]
        wet += [Blob(r.random(), r.random(), 0.1, 0.06) for _ in range(4)]
        for patch in wet:
            for _ in range(r.randint(1, 4)):
                c.fill(lump(r, *inside(r, patch), (0.003, 0.009), 0, 1.7), (1, 0.97, 0.94), 0.6)
        c.grain(scope.grain)
        u, v = np.abs(c.u), np.abs(c.v)
        c.pixels *= (u < scope.half_width) & (v < scope.half_height) & (u + v < scope.corner)
        if scope.inset:
            c.mix(((c.u < -0.32) & (c.v > 0.32)).astype(np.float32), (0.1, 0.5, 0.42))

    return Scene(polyps, paint)


def foot_ulcer(rng: Random, index: int) -> Scene:
    """A raw wound in a rim of callus, on a sole of any skin tone that has blemishes too."""
    x, y, tilt = rng.uniform(0.42, 0.58), rng.uniform(0.48, 0.6), rng.uniform(-0.7, 0.7)
    sole = organ(rng, x, y + 0.12, rng.uniform(0.28, 0.34), 0.52, tilt, 0.03)
    ulcer = lump(rng, *inside(rng, Blob(x, y + 0.04, 0.14, 0.18)), (0.05, 0.11), 0.09, 1.35)

    def paint(c: Canvas) -> None:
        r = c.rng
        sheet = r.choice(((0.8, 0.8, 0.8), (0.45, 0.6, 0.72), (0.2, 0.2, 0.22), (0.7, 0.72, 0.66)))
        c.clear(tint(r, sheet), 0.85 + 0.08 * c.noise(3, 9) + 0.08 * np.abs(c.noise(7, 4)))
        dark = r.random() ** 2
        skin = tint(r, (0.86 - 0.4 * dark, 0.64 - 0.35 * dark, 0.53 - 0.32 * dark), 0.03)
        c.fill(sole.scaled(1.06, 0.03, 0.02), 0.05, 0.12, 0.5)
        edge = sole.outline()
        for i, size in zip((15, 21, 26, 30, 34), (0.08, 0.058, 0.052, 0.048, 0.042)):  # toes
            toe = Blob(float(edge[0, i]), float(edge[1, i]) - 0.01, size, 1.5 * size, tilt)
            c.fill(toe, skin * 0.7)
            c.fill(toe.scaled(0.75), skin * 0.92, 0.35)
        texture = 1 + 0.04 * c.noise(9) + 0.02 * c.noise(30, 100)
        c.fill(sole, skin, 0.02, shade=(1.05 - 0.36 * c.radius(sole) ** 3) * texture)
        for _ in range(4):
            blemish = skin * r.choice(((0.6, 0.55, 0.55), (1.0, 0.75, 0.75), (1.1, 1.2, 1.1)))
            c.fill(lump(r, *inside(r, sole, 0, 0.6), (0.015, 0.06), 0.1), blemish, 0.6, 0.6)
        c.fill(ulcer.scaled(1.6), skin * (0.92, 0.62, 0.65), 0.4, 0.6)
        c.fill(ulcer.scaled(1.15), (0.88, 0.76, 0.6), 0.15, r.uniform(0.3, 0.8), texture)
        c.fill(ulcer, skin * (0.6, 0.4, 0.4), 0.15, 0.8)
        flesh = 0.35 * skin + tint(r, (0.42, 0.1, 0.1), 0.1)
        c.fill(ulcer.scaled(0.88), flesh, 0.15, shade=1 + 0.12 * c.noise(70))
        slough = r.choice(((0.82, 0.7, 0.42), (0.82, 0.7, 0.42), (0.15, 0.08, 0.07)))
        c.fill(ulcer.scaled(0.75), slough, 0.2, 0.6 * ramp(c.noise(26), -0.3, 1.5))
        c.grain(0.015)

    return Scene([ulcer], paint)


def blood_cells(rng: Random, index: int) -> Scene:
    """A stained smear: red cells with pale centres, one lobed white cell, and small platelets."""
    cells: list[Blob] = []
    place(rng, cells, lump(rng, 0, 0, (0.115, 0.16), 0.03, 1.1, label=1))
    for _ in range(rng.randint(1, 2)):
        place(rng, cells, lump(rng, 0, 0, (0.028, 0.04), 0.08, label=2))
    for _ in range(rng.randint(8, 13)):
        place(rng, cells, lump(rng, 0, 0, (0.068, 0.09), 0.025, 1.12))

    def paint(c: Canvas) -> None:
        r = c.rng
        glass, red = tint(r, (0.83, 0.82, 0.8), 0.02), tint(r, (0.74, 0.57, 0.6), 0.025)
        purple, granules = tint(r, (0.42, 0.25, 0.68), 0.06), 1 + 0.08 * c.noise(80)
        c.clear(glass)
        for _ in range(5):  # specks of stain
            c.fill(lump(r, r.random(), r.random(), (0.004, 0.01), 0), purple, 0.6, 0.5)
        for cell in reversed(cells):
            if cell.label == 0:
                c.fill(cell, red * r.uniform(0.94, 1.05), 0.09, 0.92)
                c.fill(cell.scaled(r.uniform(0.35, 0.55)), glass, 0.6, r.uniform(0.3, 0.8))
            elif cell.label == 1:
                c.fill(cell, (0.7, 0.6, 0.77), 0.07, shade=0.5 + 0.5 * granules)
                for _ in range(r.randint(3, 5)):
                    size = (0.28 * cell.ry, 0.42 * cell.ry)
                    lobe = lump(r, *inside(r, cell, 0.2, 0.45), size, 0.08, 1.3)
                    c.fill(lobe, purple, 0.15, shade=granules)
            else:
                c.fill(cell, (0.64, 0.54, 0.76), 0.2)
                c.fill(cell.scaled(0.65), purple, 0.4, 0.8, granules**2)
        c.pixels *= 1.03 + 0.02 * c.noise(3) - 0.2 * (c.u**2 + c.v**2)
        c.grain(0.01)

    return Scene(cells, paint)


def nuclei(rng: Random, index: int) -> Scene:
    """Haematoxylin and eosin: dense and vesicular nuclei in fibrous stroma with clefts."""
    cells: list[Blob] = []
    for _ in range(rng.randint(8, 15)):
        place(rng, cells, lump(rng, 0, 0, (0.042, 0.072), 0.04, 1.35))

    def paint(c: Canvas) -> None:
        r = c.rng
        fibres = c.noise(*r.choice(((14, 60), (60, 14), (32, 32))))
        c.clear(tint(r, (0.86, 0.52, 0.7)), 1 + 0.05 * c.noise(8) + 0.05 * fibres)
        c.mix(0.8 * ramp(fibres + c.noise(12), 0.9, 2.2), (0.96, 0.88, 0.93))
        for _ in range(6):  # red cells and folds of cytoplasm
            colour = r.choice(((0.82, 0.25, 0.38), (0.68, 0.36, 0.6)))
            c.fill(lump(r, r.random(), r.random(), (0.015, 0.035), 0.1, 1.6), colour, 0.3, 0.7)
        purple, chromatin = tint(r, (0.38, 0.2, 0.5), 0.07), c.noise(90)
        shade, clearing = 1 + 0.13 * chromatin, ramp(chromatin, 1.2, -0.8)
        for cell in cells:
            c.fill(cell, purple * r.uniform(0.8, 1.25), 0.1, 0.92, shade)
            if r.random() < 0.55:
                c.fill(cell.scaled(0.78), (0.76, 0.6, 0.8), 0.2, r.uniform(0.5, 0.9) * clearing)
                c.fill(cell.scaled(0.2, r.uniform(-0.01, 0.01)), purple * 0.7, 0.4)
        c.grain(0.03)

    return Scene(cells, paint)
