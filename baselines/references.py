"""Controls: what is left when a part of iDPA or ToRe is taken away."""

from dataclasses import replace

from torch import Tensor, nn

from continual import Method, Pool
from data import Task, View
from glip_mini import Detector
from methods import IDPA, PromptExpert, RecursiveExpert
from options import Options
from transformer import Attention, Hooks
from trunk import Trunk


class ZeroShot(Method):
    """The frozen detector, given the class names and nothing else."""

    lr = {"detection": 0.0}
    isolated = True
    defaults = {"vocabulary": "seen"}


class Naive(IDPA):
    """Plain prompts under the original prompt attention: iDPA without IPG and DPA."""

    defaults = {"ipg": False, "dpa": False}


class GatesOnly(Hooks):
    def __init__(self, model: Detector, options: Options) -> None:
        super().__init__()
        self.opens_fusion = "f" in options.sites
        self.attention = PromptExpert(model, replace(options, dpa=False)).attention

    def attend(
        self,
        site: str,
        layer: int,
        attn: Attention,
        x: Tensor,
        context: Tensor,
        mask: Tensor | None = None,
    ) -> Tensor:
        place, plain = f"{site}_{layer}", attn(x, context, mask)
        return self.attention[place].g * plain if place in self.attention else plain


class Gates(Pool):
    """iDPA with no prompts: only the gates g on X-Attn are trained."""

    lr = {"detection": 0.1}
    model: Detector

    def new_expert(self, task: Task) -> nn.Module:
        return GatesOnly(self.model, self.options)


class Linear(Pool):
    """A class-balanced linear probe per domain, its penalty chosen by cross-validation."""

    lr = {"classification": 0.0}


class LoRAOnly(Pool):
    """ToRe without the recursion."""

    lr = {"classification": 3e-3}

    def new_expert(self, task: Task) -> nn.Module:
        return RecursiveExpert(self.model, self.options, None)

    def end(self, views: list[View], trunk: Trunk) -> None:
        super().end(views, trunk)
        if self.options.refit:
            self.heads[-1].start(trunk.batches(views), self.experts[-1])
