"""Controls: what is left when a part of iDPA or ToRe is taken away."""

from torch import Tensor, nn

from continual import Method, Pool
from data import Task, View
from glip_mini import Detector
from methods import IDPA, PromptExpert, RecursiveExpert
from transformer import Attention
from trunk import Trunk


class ZeroShot(Method):
    """The frozen detector, given the class names and nothing else."""

    lr = {"detection": 0.0}
    isolated = True
    defaults = {"vocabulary": "seen"}


class Naive(IDPA):
    """Plain prompts under the original prompt attention: iDPA without IPG and DPA."""

    defaults = {"ipg": False, "dpa": False}


class GatesOnly(PromptExpert):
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
    defaults = {"dpa": False}
    model: Detector

    def new_expert(self, task: Task) -> nn.Module:
        expert = GatesOnly(self.model, self.options)
        expert.prompts.clear()
        return expert


class Linear(Pool):
    """A class-balanced linear probe per domain, its penalty chosen by cross-validation."""

    lr = {"classification": 0.0}


class LoRAOnly(Pool):
    """ToRe without the recursion."""

    lr = {"classification": 2e-3}

    def new_expert(self, task: Task) -> nn.Module:
        return RecursiveExpert(self.model, self.options, None)

    def end(self, views: list[View], trunk: Trunk) -> None:
        super().end(views, trunk)
        if self.options.refit:
            self.head(-1).start(trunk.batches(views), self.experts[-1])
