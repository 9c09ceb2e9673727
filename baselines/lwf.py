"""`lwf`, learning without forgetting (Li and Hoiem, 2017): on the new images, keep giving the old
classes the scores that the model gave them before.

    L = L_task + α KL(softmax(z_old / T) ‖ softmax(z / T))        over the earlier tasks' classes

As in the original, z_old is recorded once, before the task's first step, so no second model is
kept. A class that the new task shares is distilled too. Where scores are sigmoids (detection,
multi-label) the KL is binary: a mean over classes, and like the detection loss a sum over patches.
Boxes are not distilled, and new classes get no warm-up.
"""

from collections.abc import Hashable

import torch
import torch.nn.functional as F
from torch import Tensor

from baselines.tuning import Sequential
from continual import Groups
from data import Batch, View
from options import Options
from transformer import Backbone
from trunk import Trunk

ALPHA, T = 0.5, 2.0


def distillation(z: Tensor, z_old: Tensor, sigmoid: bool) -> Tensor:
    """Logits [B, C] or [B, L, C] -> the KL per image."""
    count = len(z) * (z.shape[-1] if sigmoid else 1)
    if sigmoid:  # σ(z) is the softmax of (z, 0)
        z, z_old = F.pad(z[..., None], (0, 1)), F.pad(z_old[..., None], (0, 1))
    new, old = (z / T).log_softmax(-1), (z_old / T).log_softmax(-1)
    return (old.exp() * (old - new)).sum() / count


class LwF(Sequential):
    lr = {"detection": 1e-5, "classification": 3e-5}

    def __init__(self, model: Backbone, options: Options) -> None:
        super().__init__(model, options)
        self.recorded: dict[Hashable, Tensor] = {}  # z_old of each view

    @torch.no_grad()
    def begin(self, views: list[View], trunk: Trunk) -> Groups:
        old = len({name for task in self.tasks[:-1] for name in task.names})  # they come first
        for batch in trunk.batches(views if old else []):
            logits = self(batch, -1).logits[..., :old]
            self.recorded.update(zip([view.key for view in batch.views], logits))
        return super().begin(views, trunk)

    def loss(self, batch: Batch, trunk: Trunk) -> Tensor:
        output, task = self(batch, -1), self.tasks[-1]
        loss = self.model.loss(output, batch.targets(self.names(-1)))
        if not self.recorded:
            return loss
        z_old = torch.stack([self.recorded[view.key] for view in batch.views])
        sigmoid = task.kind == "detection" or task.multilabel
        return loss + ALPHA * distillation(output.logits[..., : z_old.shape[-1]], z_old, sigmoid)

    def end(self, views: list[View], trunk: Trunk) -> None:
        self.recorded = {}
