"""Patches vote on each box, in place of non-maximum suppression."""

import torch
from torch import Tensor
from torchvision.ops import batched_nms, box_area, box_iou

from data import Prediction
from glip_mini import NMS_IOU

VOTERS = 6  # a box needs this many patches behind it for a full score


def vote(scores: Tensor, boxes: Tensor, names: list[str]) -> Prediction:
    """Scores [guesses, C] and boxes [guesses, 4] -> one box for each group of agreeing guesses.

    Training gives every object several patches. NMS keeps the best and drops the rest; here the
    rest refine its box and add to its score.
    """
    best, rows = scores.T.topk(min(len(scores), 300))
    labels = torch.arange(len(names)).repeat_interleave(best.shape[1])
    best, boxes = best.flatten(), boxes[rows.flatten()]
    leaders = batched_nms(boxes, best, labels, NMS_IOU)[: 150 * len(names)]
    iou = box_iou(boxes[leaders], boxes).nan_to_num() * (labels[leaders, None] == labels)
    iou[:, leaders] = torch.eye(len(leaders))  # each votes for itself, however its IoUs round
    iou = iou * (iou > NMS_IOU) * ((iou > NMS_IOU).cumsum(0) == 1)  # one vote, for the best leader
    weight = (iou > 0.6) * (best.square() + 1e-12)  # [leaders, guesses]
    boxes, labels = weight @ boxes / weight.sum(1, keepdim=True), labels[leaders]
    score = (iou * best).topk(min(VOTERS, len(best))).values.sum(1) / VOTERS

    # A box inside or around a better one is probably a part of it, or it and its surroundings.
    low, high = torch.maximum(boxes[:, None], boxes), torch.minimum(boxes[:, None], boxes)
    shared = (high[..., 2:] - low[..., :2]).clamp(min=0).prod(-1)
    nested = shared / torch.minimum(box_area(boxes)[:, None], box_area(boxes)).clamp(min=1e-9)
    better = (score[:, None] > score) & (labels[:, None] == labels)
    score, order = (score * (1 - 0.7 * (nested * better).amax(0) ** 2)).sort(descending=True)
    return Prediction(names, labels[order], score, boxes[order])
