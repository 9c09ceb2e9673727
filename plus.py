"""idpa+: iDPA with six additions that are ours, not the paper's. Each has a switch.

    --example-queries   a class vector is moved towards the patches that hold the labelled objects
    --collage           training views get pasted copies of the objects, and other colours
    --lora              the expert also has a LoRA in the top blocks
    --tiles             a task whose boxes are small is also trained and searched in close-ups
    --voting            patches vote on each box, in the image and in its mirror image
    --outlines          a second frozen ViT, with finer patches, corrects each box and its score

Experts stay isolated, and the router is unchanged.
"""

import random
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import batched_nms, box_area, box_iou

from continual import Groups
from data import Batch, Prediction, Task, View, area, augment, seed_of, training_views
from glip_mini import NMS_IOU, Detector, suppress
from methods import IDPA, PromptExpert
from recursion import with_lora
from support import outlines
from support.cache import Trunk
from support.collage import Donor, close_up, collage
from support.options import Options
from transformer import Block, Hooks

LORA_LR = 2e-3
EXTRA_VIEWS = 2  # for each of iDPA's own
SMALL = 1.5  # patches: a task is tiled, up to 3 × 3, until its typical box is this wide
OVERLAP = 0.25  # of neighbouring tiles
VOTERS = 6  # a box needs this many patches behind it for a full score


def tile_span(per_side: int) -> float:
    return 1 / (per_side - OVERLAP * (per_side - 1))


def tiles(view: View, per_side: int) -> list[View]:
    span = tile_span(per_side)
    starts = [(1 - OVERLAP) * span * i for i in range(per_side)]
    return [replace(view, window=(x, y, x + span, y + span)) for y in starts for x in starts]


def guesses(view: View, logits: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
    """A view's scores [L, C] and boxes [L, 4] in the whole image's terms."""
    boxes, window = boxes.clamp(0, 1), boxes.new_tensor(view.window)
    if view.flip:
        boxes = torch.stack([1 - boxes[:, 2], boxes[:, 1], 1 - boxes[:, 0], boxes[:, 3]], 1)
    inner_edge = (window > 0.001) & (window < 0.999)
    cut_off = (((boxes < 0.02) | (boxes > 0.98)) & inner_edge).any(1)  # the next tile sees it whole
    boxes = boxes * (window[2:] - window[:2]).repeat(2) + window[:2].repeat(2)
    return logits.sigmoid() * ~cut_off[:, None], boxes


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
    iou[torch.arange(len(leaders)), leaders] = 1  # even a box without area agrees with itself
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


class Watching(Hooks):
    """Changes nothing, and remembers the last block's output."""

    def block(self, layer: int, block: Block, x: Tensor) -> Tensor:
        self.f_v = super().block(layer, block, x)
        return self.f_v


class PlusExpert(PromptExpert):
    def __init__(self, model: Detector, options: Options, task: Task) -> None:
        super().__init__(model, options)
        self.blocks = nn.ModuleList(with_lora(b, options.rank) for b in model.top if options.lora)
        self.register_buffer("examples", torch.zeros(len(task.names), model.class_width))
        self.register_buffer("tiles", torch.tensor(1))  # per side
        if options.outlines:
            self.register_buffer("outline", torch.zeros(0, 0))  # a ridge regression's weights

    def block(self, layer: int, block: Block, x: Tensor) -> Tensor:
        return super().block(layer, self.blocks[layer] if self.blocks else block, x)  # type: ignore[arg-type]


class IDPAPlus(IDPA):
    defaults = {"epochs": 2}

    def __init__(self, model: Detector, options: Options) -> None:
        super().__init__(model, options)
        self.fine = outlines.Patches(options) if options.outlines else None

    def new_expert(self, task: Task) -> nn.Module:
        return PlusExpert(self.model, self.options, task)

    def views(self, task: Task, stream: Sequence[Task], trunk: Trunk) -> list[View]:
        options, views = self.options, training_views(task, self.options)
        whole = views[: len(task.train)]
        donors = [Donor(view, name, box) for view in whole for name, box in zip(*view.objects())]
        typical = np.median(area(np.array([donor.box for donor in donors]))) ** 0.5
        patches = typical * options.size / self.model.vit.patch
        fitting = (n for n in (1, 2) if patches / tile_span(n) >= SMALL)
        per_side = next(fitting, 3) if options.tiles else 1
        self.experts[-1].tiles.fill_(per_side)
        for i in range(EXTRA_VIEWS * min(len(views), options.max_views)):
            rng = random.Random(seed_of(options.seed, "plus", i))
            view = augment(whole[i % len(whole)], rng, options.zoom)
            if per_side > 1:
                view = close_up(rng.choice(donors), tile_span(per_side), rng)
            views.append(collage(view, donors, rng) if options.collage else view)
        return views

    def begin(self, views: list[View], trunk: Trunk) -> Groups:
        expert, some = self.experts[-1], views[:: 1 + EXTRA_VIEWS]
        if self.options.example_queries:
            expert.examples = self.example_queries(some, trunk)
        _, *ccpki = super().begin(some, trunk)
        prompts = {"params": [*expert.prompts.parameters(), *expert.attention.parameters()]}
        return [prompts, *ccpki, {"params": expert.blocks.parameters(), "lr": LORA_LR}]

    @torch.no_grad()
    def example_queries(self, views: list[View], trunk: Trunk) -> Tensor:
        """Per class, how the patch that best fits each box differs from its image: [C, E]."""
        model, names, frozen = self.model, self.tasks[-1].names, Watching()
        total = torch.zeros_like(self.experts[-1].examples)
        for batch in trunk.batches(views):
            output = model(batch.features, self.head(-1)(names), frozen)
            embeddings = F.normalize(model.to_class(model.patches(frozen.f_v)), dim=-1)  # [B, L, E]
            for e, boxes, target in zip(embeddings, output.boxes, batch.targets(names)):
                fitting = box_iou(target.boxes, boxes).argmax(1)
                total.index_add_(0, target.labels, e[fitting] - e.mean(0))
        return F.normalize(total, dim=-1)

    def end(self, views: list[View], trunk: Trunk) -> None:
        if self.fine:
            task = self.tasks[-1]
            weights = outlines.fit(self.fine, training_views(task, self.options), task.names)
            self.experts[-1].outline = weights.to(self.model.device)
        super().end(views, trunk)

    def classes(self, task: int) -> Tensor:
        own = dict(zip(self.tasks[task].names, self.experts[task].examples))
        f_t = super().classes(task)
        return torch.stack([f + own.get(name, 0) for name, f in zip(self.names(task), f_t)])

    def predict(self, batch: Batch, task: int, trunk: Trunk) -> list[Prediction]:
        per_side, predictions = int(self.experts[task].tiles), []
        for view in batch.views:
            looks = [view, replace(view, flip=True)] if self.options.voting else [view]
            looks += tiles(view, per_side) if per_side > 1 else []
            found: list[tuple[Tensor, Tensor]] = []
            for part in trunk.batches(looks):
                found += map(guesses, part.views, *(x.cpu() for x in self(part, task)))
            scores, boxes = map(torch.cat, zip(*found))
            merge = vote if self.options.voting else suppress
            predictions.append(self.outlined(merge(scores, boxes, self.names(task)), view, task))
        return predictions

    def outlined(self, found: Prediction, view: View, task: int) -> Prediction:
        if not self.fine:
            return found
        maps = outlines.class_maps(self.fine(view), self.experts[task].outline.cpu())
        own = dict(zip(self.tasks[task].names, maps))  # another task's class stands out nowhere
        return outlines.outlined(found, torch.stack([own.get(n, 0 * maps[0]) for n in found.names]))
