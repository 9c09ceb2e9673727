"""The lab's five exercises, which docs/lab.md explains. Replace each `raise` with your answer."""

import torch  # noqa: F401
from torch import Tensor, nn

from continual import Pool
from data import Task
from transformer import Hooks


# Exercise 1
def fap_and_ffp(AP: list[list[float]]) -> tuple[float, float]:
    """AP[i][j] is the score on task j after learning task i, for j <= i."""
    raise NotImplementedError


# Exercise 2
def generate(p: Tensor, I: Tensor, tau: Tensor, alpha: Tensor) -> Tensor:
    """Eq. 8 with W_k = W_v = 1. p [l, D], I [M, D], tau [l, 1], alpha [1, D] -> [l, D]."""
    raise NotImplementedError


# Exercise 3
def prompt_share(x: Tensor, f: Tensor, p: Tensor) -> Tensor:
    """Eq. 11. Queries x [C, D], tokens f [L, D], prompt p [l, D] -> [C, 1]."""
    raise NotImplementedError


def decoupled(x: Tensor, f: Tensor, p: Tensor, lam: Tensor) -> Tensor:
    """Eq. 13, with lam [D] -> [C, D]."""
    raise NotImplementedError


# Exercise 4
def recur(h: Tensor, e: Tensor, s: Tensor, block: nn.Module, gate: nn.Module) -> Tensor:
    """R1 and R2. h [B, L, D], e [K, D], s [D] -> [B, L, D].

    block(x) is [B, L, D]. gate(x, k) is [B, L], and above 0 where a token should take step k.
    """
    raise NotImplementedError


# Exercise 5
class FiLMExpert(Hooks):
    """A scale and a shift for each channel of the image tokens."""

    def __init__(self, width: int) -> None:
        super().__init__()
        raise NotImplementedError

    def enter(self, f_v: Tensor, f_t: Tensor) -> tuple[Tensor, Tensor]:
        raise NotImplementedError


class FiLM(Pool):
    lr = {"detection": 0.03, "classification": 0.003}

    def new_expert(self, task: Task) -> nn.Module:
        raise NotImplementedError
