"""`wise-ft` (Wortsman et al., 2022): fine-tune, then go half of the way back.

    θ <- (1 - α) θ_0 + α θ        after each task, entry by entry

The original has one task. Here θ_0 is always the pretrained model, and the next task starts from
the mixture. A classifier's head has no pretrained value, so it is left as trained.
"""

import torch

from baselines.tuning import Sequential, tunable_copy
from data import View
from trunk import Trunk


class WiseFT(Sequential):
    lr = {"detection": 1e-4, "classification": 1e-4}
    alpha = 0.5

    @torch.no_grad()
    def end(self, views: list[View], trunk: Trunk) -> None:
        for name, pretrained in tunable_copy(self.model).items():
            self.theta[name].lerp_(pretrained, 1 - self.alpha)
