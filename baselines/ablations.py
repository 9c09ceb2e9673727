"""The variants that the papers' ablations try, entered in methods.py's tables at the end."""

import torch
from torch import Tensor, nn

from data import View
from dpa import DecoupledPromptAttention, PromptAttention
from methods import CONTEXTS, GATES, IDPA, SCALES
from options import Options
from recursion import STAY, Gate
from trunk import Trunk


class ConstantScale(DecoupledPromptAttention):
    def __init__(self, width: int, gate: float | None) -> None:
        super().__init__(width, gate)
        self.lam = nn.Parameter(torch.ones(1), requires_grad=False)


class ScalarScale(DecoupledPromptAttention):
    def __init__(self, width: int, gate: float | None) -> None:
        super().__init__(width, gate)
        self.lam = nn.Parameter(torch.zeros(1))


class GatedScale(DecoupledPromptAttention):
    """One λ per token, read off the token. The paper does not give its gate's form."""

    def scale(self, x: Tensor) -> Tensor:
        return torch.tanh((x * self.lam).mean(-1, keepdim=True))


def prompt_attention(options: Options, width: int, gate: float | None) -> PromptAttention:
    """iDPA's Table 4 (PA or DPA) and Fig. 5b (the form of λ)."""
    return (SCALES[options.scale] if options.dpa else PromptAttention)(width, gate)


def regions(options: Options, boxes: Tensor) -> Tensor:
    """Fig. 5a: the whole image in place of each box."""
    return boxes.new_tensor([0, 0, 1, 1]).expand_as(boxes) if options.context == "images" else boxes


def context(options: Options, instances: dict[str, Tensor]) -> dict[str, Tensor]:
    """Fig. 5a: noise, or the next layer's instances, in place of a layer's own."""
    if options.context == "noise":
        return {place: I.std() * torch.randn_like(I) for place, I in instances.items()}
    if options.context == "other-layer":
        sites = {place: place.split("_") for place in instances}
        return {
            place: instances.get(f"{site}_{int(layer) + 1}", instances[f"{site}_0"])
            for place, (site, layer) in sites.items()
        }
    return instances


class BlankGate(Gate):
    """Keeps its random start, so whatever it comes to prefer, it learned from the labels."""

    def start(self, h: Tensor) -> None:
        pass


class OpenGate(nn.Module):
    def forward(self, h: Tensor, step: int) -> Tensor:
        return h.new_full(h.shape[:2], 100.0)


class RandomGate(nn.Module):
    """Picks tokens at the learned gate's rates, without regard to what they show.

    The draw is a hash of the token's values, so an image always gets the same answer.
    """

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate

    def forward(self, h: Tensor, step: int) -> Tensor:
        draw = (1000 * h.detach()[..., step]).frac().abs()  # [B, L], as good as uniform
        return torch.where(draw < (STAY if step else self.rate), 100.0, -100.0)


def token_gate(options: Options, width: int) -> nn.Module:
    """ToRe's Table 6, and a control that it lacks."""
    return GATES[options.gate](width, options.max_depth, options.rate)


def _swapped(idpa: IDPA, views: list[View], trunk: Trunk) -> dict[str, Tensor]:
    return context(idpa.options, idpa.collect(views, trunk))


def _whole_images(idpa: IDPA, views: list[View], trunk: Trunk) -> dict[str, Tensor]:
    return idpa.collect(views, trunk, gamma=1e9)  # every box grows to its image's edges


SCALES.update({"scalar": ScalarScale, "gate": GatedScale, "constant": ConstantScale})
CONTEXTS.update({"other-layer": _swapped, "images": _whole_images, "noise": _swapped})
GATES.update({"off": lambda *_: OpenGate(), "random": lambda width, K, rate: RandomGate(rate)})
GATES["blank"] = BlankGate
