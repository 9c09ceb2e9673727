"""Solutions to the lab's exercises."""

import math

import torch
from torch import Tensor, nn

from continual import Pool
from data import Task
from transformer import Hooks


# Exercise 1
def fap_and_ffp(AP: list[list[float]]) -> tuple[float, float]:
    N, last = len(AP), AP[-1]
    lost = [AP[j][j] - last[j] for j in range(N - 1)]  # the last task has had no time to fade
    return sum(last) / N, sum(lost) / (N - 1)


# Exercise 2
def weights(x: Tensor, context: Tensor) -> Tensor:
    return (x @ context.T / math.sqrt(x.shape[-1])).softmax(-1)


def generate(p: Tensor, I: Tensor, tau: Tensor, alpha: Tensor) -> Tensor:
    p_dot = weights(p, I) @ I  # [l, D]
    return p + alpha * torch.tanh(tau * p_dot)


# Exercise 3
def prompt_share(x: Tensor, f: Tensor, p: Tensor) -> Tensor:
    return weights(x, torch.cat([p, f]))[:, : len(p)].sum(-1, keepdim=True)


def decoupled(x: Tensor, f: Tensor, p: Tensor, lam: Tensor) -> Tensor:
    return weights(x, f) @ f + lam * (weights(x, p) @ p)


# Exercise 4
def recur(h: Tensor, e: Tensor, s: Tensor, block: nn.Module, gate: nn.Module) -> Tensor:
    m = torch.ones(h.shape[:2])  # [B, L]
    for k, e_k in enumerate(e):
        m = m * (gate(h + e_k, k) > 0)  # R1
        h = h + m[..., None] * s * (block(h + e_k) - h)  # R2
    return h


# Exercise 5
class FiLMExpert(Hooks):
    """A scale and a shift for each channel of the image tokens."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.ones(width))
        self.shift = nn.Parameter(torch.zeros(width))

    def enter(self, f_v: Tensor, f_t: Tensor) -> tuple[Tensor, Tensor]:
        return self.scale * f_v + self.shift, f_t


class FiLM(Pool):
    lr = {"detection": 0.03, "classification": 0.003}

    def new_expert(self, task: Task) -> nn.Module:
        return FiLMExpert(self.model.width)
