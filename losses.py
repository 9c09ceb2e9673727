"""The two training losses, which every method shares.

The detector makes one guess per patch, so the loss must first decide which patches answer for
which true box. DETR and OWL-ViT match one to one. With one labelled image that leaves a single
patch to learn from, so each box here takes several, and a patch's class target is the IoU that
its box reaches: the score learns to rank boxes by their fit.

Boxes are (x0, y0, x1, y1) in 0..1.
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import box_iou, generalized_box_iou

from data import Target

PATCHES_PER_BOX = 4
NESTING = 4  # this many boxes may lie inside one another, besides the outermost
L1_WEIGHT, GIOU_WEIGHT = 5.0, 2.0  # DETR's


def box_cost(truth: Tensor, boxes: Tensor) -> Tensor:
    """[n, 4] and [L, 4] -> [n, L]. It is the matching cost and the box loss alike."""
    corner = truth[:, None] - boxes  # [n, L, 4]
    centre, size = (corner[..., :2] + corner[..., 2:]) / 2, corner[..., 2:] - corner[..., :2]
    l1 = (centre.abs() + size.abs()).sum(-1)
    return L1_WEIGHT * l1 + GIOU_WEIGHT * (1 - generalized_box_iou(truth, boxes))


def claim(cost: Tensor, count: int) -> Tensor:
    """Each box claims its cheapest patches; a patch claimed twice goes to the cheaper claim."""
    cheapest = cost.topk(min(count, cost.shape[1]), largest=False).indices
    claimed = torch.zeros_like(cost, dtype=torch.bool).scatter(1, cheapest, True) & cost.isfinite()
    winner = cost.masked_fill(~claimed, torch.inf).argmin(0)  # [L]
    return claimed & (winner == torch.arange(len(cost), device=cost.device)[:, None])


def match(cost: Tensor) -> Tensor:
    """cost [n, L] -> matched [n, L], bool.

    A box nested in another may lose every claim. It then takes a patch that is no box's best.
    """
    matched = claim(cost, PATCHES_PER_BOX)
    for _ in range(min(len(cost) - 1, NESTING)):
        best = claim(cost.masked_fill(~matched, torch.inf), 1).any(0)  # [L]
        taken = claim(cost.masked_fill(best | matched.any(1, keepdim=True), torch.inf), 1)
        matched = (matched & ~taken.any(0)) | taken
    return matched


def detection_loss(logits: Tensor, boxes: Tensor, target: Target) -> Tensor:
    """One image: logits [L, C], boxes [L, 4]. With no true box, every patch is background."""
    quality = torch.zeros_like(logits)  # [L, C]
    box_loss = 0 * boxes.sum()
    if len(target.labels):
        cost = box_cost(target.boxes, boxes)  # [n, L]
        with torch.no_grad():
            matched = match(cost - logits.sigmoid().T[target.labels])
            quality.index_add_(1, target.labels, (box_iou(target.boxes, boxes) * matched).T)
        box_loss = (cost * matched).sum()
    focal = (logits.sigmoid() - quality).square()  # easy patches, nearly all, count for little
    class_loss = focal * F.binary_cross_entropy_with_logits(logits, quality, reduction="none")
    return (class_loss.sum() + box_loss) / (PATCHES_PER_BOX * max(len(target.labels), 1))


def classification_loss(logits: Tensor, truth: Tensor, prior: Tensor, multilabel: bool) -> Tensor:
    """Class-balanced loss: logits and 0/1 truth [B, C], each class's share of the images [C].

    Every class weighs the same in total, however rare. One that the task lacks weighs nothing.
    """
    present = prior > 0
    positive = truth / prior.clamp(min=1e-6)
    if multilabel:  # C yes-or-no questions, each balanced on its own
        weight = present * (positive + (1 - truth) / (1 - prior).clamp(min=1e-6)) / 2
        loss = F.binary_cross_entropy_with_logits(logits, truth, weight, reduction="none")
    else:
        loss = -positive * logits.log_softmax(-1)
    return loss.sum(-1).mean() / present.sum().clamp(min=1)
