"""`coda`, CODA-Prompt (Smith et al., 2023): an image's prefix is a weighted sum of components.

    α_m = cos(q(x) ⊙ A_m, K_m)
    P = Σ_m α_m P_m                  in each block, over the components of all tasks so far

Nothing is selected, so the task loss itself trains the keys. A task adds components, orthogonal at
first to the earlier ones, which stay in use but are frozen. New components act on old images too.

The original divides 100 components among a known number of tasks; here each task adds 8. They
start with entries of size 1, not with length 1, to suit the rates. As in the authors' current
code, there is no orthogonality penalty.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from baselines.prefix import Prefix
from continual import Groups, Method
from data import Task, View
from options import Options
from transformer import Backbone, Hooks
from trunk import Trunk

COMPONENTS = 8


def orthogonal_tail(rows: Tensor) -> Tensor:
    """Gram-Schmidt: the last COMPONENTS of [blocks, m, width], each made orthogonal to the rows
    before it, or to as many as the width allows."""
    width = rows.shape[-1]
    return math.sqrt(width) * torch.linalg.qr(rows[:, -width:].mT).Q.mT[:, -COMPONENTS:]


class CODA(Method):
    defaults = {"prompt_length": 4}  # the original's 8 counts keys and values

    def __init__(self, model: Backbone, options: Options) -> None:
        super().__init__(model, options)
        self.P, self.K, self.A = nn.ParameterList(), nn.ParameterList(), nn.ParameterList()

    def grow(self, task: Task) -> None:
        super().grow(task)
        D, l = self.model.width, self.options.prompt_length
        for part, width in ((self.P, 2 * l * D), (self.K, D), (self.A, D)):
            part.append(torch.randn(len(self.model.top), COMPONENTS, width))

    @torch.no_grad()
    def begin(self, views: list[View], trunk: Trunk) -> Groups:
        for part in (self.P, self.K, self.A):
            part.requires_grad_(False)
            part[-1].copy_(orthogonal_tail(torch.cat(list(part), 1))).requires_grad_()
        return [{"params": [self.P[-1], self.K[-1], self.A[-1]]}]

    def hooks(self, task: int, query: Tensor) -> Hooks:
        P, K, A = (torch.cat(list(part), 1) for part in (self.P, self.K, self.A))  # [blocks, m, ·]
        alpha = F.cosine_similarity(query[:, None] * A[:, None], K[:, None], -1)  # [blocks, B, m]
        prefix = (alpha @ P).unflatten(-1, (2, -1, self.model.width))  # [blocks, B, 2, l, D]
        return Prefix(prefix.transpose(1, 2))
