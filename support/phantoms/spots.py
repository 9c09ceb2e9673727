"""Three problems, each built to have the difficulty that one idea answers.

All show spots on a mottled ground, in the style that the tiny backbone was pretrained on. A seed
draws a whole new problem: its colours as well as its images.
"""

import colorsys
import math
from collections.abc import Sequence
from functools import partial
from random import Random

import numpy as np
from PIL import Image, ImageDraw

from data import Sample, Task, seed_of

Spot = tuple[float, float, float, float]  # x, y and radius in pixels, and hue in 0..1
SIDE = 128


def lookalikes(seed: int, count: int = 120, scored: int = 12) -> list[Task]:
    """For IPG, objects lost in their background: a long stream of one-shot tasks.

    Two of an image's eight spots are lesions. Only their hue says so, and it is new in every task,
    so the name is of no use and the labelled instances are. The last tasks alone have test images.
    """
    return [
        _find_the_hue(f"lookalikes-{seed}-{i}", 1, 8 * (i >= count - scored), SIDE, 6)
        for i in range(count)
    ]


def crowds(seed: int, count: int = 6, side: int = 2 * SIDE) -> list[Task]:
    """For DPA, prompts drowned: the same question on larger images, with four times the tokens."""
    return [_find_the_hue(f"crowds-{seed}-{i}", 4, 8, side, 6) for i in range(count)]


def _find_the_hue(name: str, shots: int, tests: int, side: int, others: int) -> Task:
    rng = Random(name)
    hue, samples = rng.random(), []
    for i in range(shots + tests):
        hues = [hue, hue, *(hue + rng.uniform(0.15, 0.85) for _ in range(others))]
        spots = _scatter(rng, side, hues, (9, 14))
        samples.append(_sample(f"{name}/{i}", side, spots, 2, (0, 0)))
    about = {"train": samples[:shots], "test": samples[shots:]}
    return Task(name, "detection", "phantom", ["lesion"], ["lesion"], **about)  # type: ignore


def specks(seed: int, images: int = 200, tests: int = 120, side: int = 224) -> list[Task]:
    """For the recursion, rare small lesions: one speck among 20 to 40 harmless ones, or none.

    Half of the images are healthy. The lesion covers about one of 196 patches, and its hue is its
    class.
    """
    rng, samples = Random(f"specks-{seed}"), []
    start = rng.random()
    for i in range(images + tests):
        label = (0, 1, 0, 2)[i % 4]
        lesion = [start + (0.65, 0.85)[label - 1]] if label else []
        hues = lesion + [start + rng.uniform(0, 0.5) for _ in range(rng.randint(20, 40))]
        spots = _scatter(rng, side, hues, (5, 7))
        samples.append(_sample(f"specks-{seed}/{i}", side, spots, len(lesion), (label,)))
    names = ["healthy", "lesion A", "lesion B"]
    train, test = samples[:images], samples[images:]
    return [Task("specks", "classification", "phantom", names, names, train=train, test=test)]


def _scatter(rng: Random, side: int, hues: Sequence[float], radii: tuple[int, int]) -> list[Spot]:
    """A spot of each hue, none touching another."""
    spots: list[Spot] = []
    while len(spots) < len(hues):
        r = rng.uniform(*radii)
        x, y = rng.uniform(r, side - r), rng.uniform(r, side - r)
        if all(math.hypot(x - u, y - v) > r + s + 1 for u, v, s, _ in spots):
            spots.append((x, y, r, hues[len(spots)] % 1))
    return spots


def _sample(name: str, side: int, spots: list[Spot], boxed: int, labels: tuple[int, ...]) -> Sample:
    boxes = np.array([(x - r, y - r, x + r, y + r) for x, y, r, _ in spots[:boxed]]).reshape(-1, 4)
    digest = f"{seed_of(name, side, spots):x}"
    return Sample(name, digest, partial(_paint, name, side, spots), (side, side), labels, boxes)


def _paint(name: str, side: int, spots: list[Spot]) -> Image.Image:
    noise = np.random.default_rng(seed_of(name))
    image = Image.new("RGB", (side, side), tuple(noise.integers(50, 90, 3).tolist()))
    pen = ImageDraw.Draw(image)
    for x, y, r, hue in spots:
        colour = tuple(int(255 * c) for c in colorsys.hsv_to_rgb(hue, 0.7, 0.85))
        pen.ellipse((x - r, y - r, x + r, y + r), colour)
    clouds = Image.fromarray(noise.standard_normal((8, 8), np.float32)).resize((side, side))
    pixels = np.asarray(image) + 10 * np.asarray(clouds)[..., None]
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
