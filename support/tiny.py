"""The tiny backbone: the same classes at a small size, with nothing to download."""

import torch

from classifier import Classifier
from glip_mini import Detector, TextEncoder
from support.samples import InputError, Kind
from transformer import Backbone, Shape, ViT

VISION = Shape(width=128, depth=6, heads=4, hidden=512)
TEXT = Shape(width=128, depth=2, heads=4, hidden=512)
PATCH, SIZE, FUSION_LAYERS, LENGTH = 16, 128, 3, 64


def tokenize(name: str) -> list[int]:
    """A name's bytes, and an end token."""
    ids = list(name.lower().encode())
    if len(ids) >= LENGTH:
        raise InputError(
            f"the class name {name!r} takes {len(ids)} bytes, and the tiny text encoder's limit "
            f"is {LENGTH - 1}: give it a shorter one with --names"
        )
    return [*ids, 256]


def random_detector(top: int) -> Detector:
    """Seeded, and the caller's random numbers are left as they were."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        vit = ViT(VISION, PATCH, SIZE // PATCH, norm_first=True)
        return Detector(vit, TextEncoder(TEXT, 257, LENGTH, tokenize), top, FUSION_LAYERS)


def load(kind: Kind, top: int, pretrained: bool, device: torch.device) -> Backbone:
    detector = random_detector(top)
    detector.identity = "random-1"
    if pretrained:
        raise NotImplementedError
    if kind == "detection":
        return detector
    classifier = Classifier(detector.vit, top)
    classifier.identity = detector.identity
    return classifier
