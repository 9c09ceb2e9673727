"""Example queries: a class vector is moved towards the patches that hold its objects."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import box_iou

from data import Batch
from glip_mini import Detector
from transformer import Block, Hooks


class Watching(Hooks):
    """Changes nothing, and remembers the last block's output."""

    def block(self, layer: int, block: Block, x: Tensor) -> Tensor:
        self.f_v = super().block(layer, block, x)
        return self.f_v


@torch.no_grad()
def directions(model: Detector, batches: Iterable[Batch], names: list[str], f_t: Tensor) -> Tensor:
    """Per class, how the patch that best fits each box differs from its image: [C, E]."""
    frozen, total = Watching(), torch.zeros_like(f_t)
    for batch in batches:
        output = model(batch.features, f_t, frozen)
        embeddings = F.normalize(model.to_class(model.patches(frozen.f_v)), dim=-1)  # [B, L, E]
        for e, boxes, target in zip(embeddings, output.boxes, batch.targets(names)):
            fitting = box_iou(target.boxes, boxes).argmax(1)
            total.index_add_(0, target.labels, e[fitting] - e.mean(0))
    return F.normalize(total, dim=-1)
