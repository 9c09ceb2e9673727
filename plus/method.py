"""idpa+, put together: iDPA with a LoRA, and with the additions of the files beside this one."""

import random
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from continual import Groups
from data import Batch, Prediction, Task, View, area, augment, seed_of, training_views
from glip_mini import Detector, suppress
from methods import IDPA, PromptExpert
from plus import outlines
from plus.collage import Donor, close_up, collage
from plus.examples import directions
from plus.tiling import SMALL, guesses, tile_span, tiles
from plus.voting import vote
from recursion import with_lora
from support.options import Options
from transformer import Block
from trunk import Trunk

LORA_LR = 2e-3
EXTRA_VIEWS = 2  # for each of iDPA's own


def thinned(views: list[View]) -> list[View]:
    """As many views as iDPA would have, taken from every shot alike."""
    shots = dict.fromkeys(view.sample for view in views)
    return [v for shot in shots for v in [v for v in views if v.sample is shot][:: 1 + EXTRA_VIEWS]]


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
    defaults = {"epochs": 2, "projection_rank": 8}
    options: Options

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
        expert, some = self.experts[-1], thinned(views)
        if self.options.example_queries:
            expert.examples = self.example_queries(some, trunk)
        _, *ccpki = super().begin(some, trunk)
        prompts = {"params": [*expert.prompts.parameters(), *expert.attention.parameters()]}
        return [prompts, *ccpki, {"params": expert.blocks.parameters(), "lr": LORA_LR}]

    def example_queries(self, views: list[View], trunk: Trunk) -> Tensor:
        names = self.tasks[-1].names
        return directions(self.model, trunk.batches(views), names, self.head(-1)(names))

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
            mirrored = self.options.voting and self.tasks[task].mirror
            looks = [view, replace(view, flip=True)] if mirrored else [view]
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
