"""`--corner on`: a small image is shown as the top left corner of a pretrained-size one.

OWL-ViT learned on 24 × 24 patches. The usual way to run it on fewer is to resample its position
embeddings, but then patches that touch no longer have the positions of neighbours, and the boxes
fall apart. Cropping the embeddings keeps every patch's surroundings as they were in pretraining,
whose images were also padded at the right and the bottom. The boxes are then read in the large
image's frame, and scaled up to the small one's.
"""

import math
from functools import partial

import torch
from torch import Tensor

from glip_mini import Detector, box_prior


def in_corner(model: Detector) -> None:
    """Switch a frozen detector over, in place. A larger image is resampled as before."""
    position = model.vit.position
    full = math.isqrt(position.shape[1] - 1)
    for grid in range(1, full):
        cropped = torch.cat([position[:, :1], _corner(position[:, 1:], grid)], 1)
        model.vit.resampled[grid] = cropped  # type: ignore[index, operator]
    model.locate = partial(_locate, full)  # type: ignore[method-assign]


def _corner(rows: Tensor, grid: int) -> Tensor:
    """[..., full², D] -> [..., grid², D]."""
    square = rows.unflatten(-2, (math.isqrt(rows.shape[-2]), -1))
    return square[..., :grid, :grid, :].flatten(-3, -2)


def _locate(full: int, offsets: Tensor) -> Tensor:
    grid = math.isqrt(offsets.shape[1])
    frame = max(full, grid)
    return (offsets + _corner(box_prior(frame, offsets.device), grid)).sigmoid() * (frame / grid)
