"""iDPA and ToRe, put together from their parts.

Both are a `Pool`: they differ only in what an expert holds.

    iDPA   per attention: a prompt (ipg.py) and its gates (dpa.py)
    ToRe   a LoRA, a token gate and step embeddings (recursion.py), and a head
"""

from typing import Any

import torch
from torch import Tensor, nn

from continual import Groups, Pool
from data import Batch, Task, View
from dpa import SCALES, PromptAttention
from glip_mini import Detector
from ipg import CCPKI, choose_instances, instance_features, swapped
from options import Options
from recursion import GATES, Recursion, Trace, gated_mean, rate_loss, with_lora
from transformer import Attention, Backbone, Block, Hooks
from trunk import Trunk

SITES = {"v": ["v"], "t": ["t"], "f": ["t2v", "v2t"]}  # --sites -> the attentions it means
PROJECTION_LR = 3e-3  # for CCPKI's W_k and W_v, whose entries are far smaller than a prompt's
GATE_LR = 0.02  # the gate is new, while LoRA only nudges what is pretrained
GATE_VIEWS = 32  # enough to tell a new gate what is usual
RATE_WEIGHT = 10  # a share that is 0.1 off then costs 0.1, enough to be felt beside the task's loss


def places(model: Detector, options: Options) -> dict[str, tuple[int, float | None]]:
    """Each prompted attention, as "site_layer" -> its width and the start of its gate g."""
    found: dict[str, tuple[int, float | None]] = {}
    for site in (site for letter in options.sites for site in SITES[letter]):
        blocks = model.text.blocks if site == "t" else model.top
        for layer in range(min(options.layers, len(blocks))):
            gate = float(model.has_fusion(layer)) if site in SITES["f"] else None
            found[f"{site}_{layer}"] = model.class_width if site == "t" else model.width, gate
    return found


class PromptExpert(nn.Module):
    """One task's prompts, and the gates through which they enter."""

    def __init__(self, model: Detector, options: Options) -> None:
        super().__init__()
        self.prompts, self.attention = nn.ParameterDict(), nn.ModuleDict()
        attention = SCALES[options.scale] if options.dpa else PromptAttention
        for place, (width, gate) in places(model, options).items():
            self.prompts[place] = torch.randn(options.prompt_length, width)  # p [l, D]
            self.attention[place] = attention(width, gate)


class Prompted(Hooks):
    """Hands these prompts to the frozen model's attentions, through an expert's gates."""

    def __init__(self, expert: PromptExpert, prompts: dict[str, Tensor]) -> None:
        super().__init__()
        self.expert, self.prompts = expert, prompts
        self.opens_fusion, self.opens_text = "t2v_0" in prompts, "t_0" in prompts

    def attend(
        self,
        site: str,
        layer: int,
        attn: Attention,
        x: Tensor,
        context: Tensor,
        mask: Tensor | None = None,
    ) -> Tensor:
        place = f"{site}_{layer}"
        if place not in self.prompts:
            return attn(x, context, mask)
        return self.expert.attention[place](attn, x, context, self.prompts[place], mask)  # Eq. 13


def attention_inputs(method: "IDPA", batch: Batch) -> dict[str, Tensor]:
    """The tokens that enter each of the newest expert's attentions, on the image's side."""
    inputs = {}

    def watch(place: str, attention: nn.Module) -> Any:
        def record(_: nn.Module, arguments: tuple) -> None:
            attn, x, context = arguments[:3]
            inputs[place] = attn.norm(x if place.startswith("t2v") else context)

        return attention.register_forward_pre_hook(record)

    watchers = [watch(*each) for each in method.experts[-1].attention.items()]
    method(batch, -1)
    for watcher in watchers:
        watcher.remove()
    return inputs


class IDPA(Pool):
    """Instance-level prompts, decoupled attention, one expert per task."""

    lr = {"detection": 0.1}
    model: Detector

    def __init__(self, model: Detector, options: Options) -> None:
        super().__init__(model, options)
        self.ccpki = self.new_ccpki()  # one for all tasks: that is the hand-over
        self.instances: dict[str, Tensor] = {}  # I [M, D] per place, from `begin` until `end`

    def new_ccpki(self) -> Any:
        wanted = places(self.model, self.options) if self.options.ipg else {}
        l, rank = self.options.prompt_length, self.options.projection_rank
        return nn.ModuleDict({place: CCPKI(l, D, rank) for place, (D, _) in wanted.items()})

    def new_expert(self, task: Task) -> nn.Module:
        return PromptExpert(self.model, self.options)

    def begin(self, views: list[View], trunk: Trunk) -> Groups:
        if len(self.tasks) == 1 or not self.options.transfer:
            self.ccpki = self.new_ccpki().to(self.model.device)
        if self.options.ipg:
            self.instances = swapped(self.collect(views, trunk), self.options.context)
        projections = [p for name, p in self.ccpki.named_parameters() if ".W_" in name]
        scales = [p for name, p in self.ccpki.named_parameters() if ".W_" not in name]
        ours: Groups = [{"params": scales}, {"params": projections, "lr": PROJECTION_LR}]
        return super().begin(views, trunk) + ours

    @torch.no_grad()
    def collect(self, views: list[View], trunk: Trunk) -> dict[str, Tensor]:
        """Eq. 6-7: the instances, pooled from each prompted attention's own input."""
        whole_images = self.options.context == "images"  # Fig. 5a: each box grows to the edges
        gamma, labels = 1e9 if whole_images else self.options.gamma, []
        pooled: dict[str, list[Tensor]] = {place: [] for place in self.experts[-1].prompts}
        for batch in trunk.batches(views):
            inputs, targets = attention_inputs(self, batch), batch.targets(self.names(-1))
            labels += [target.labels for target in targets]
            boxes = [target.boxes for target in targets]
            for place, tokens in inputs.items():
                if not place.startswith("t_"):
                    pooled[place].append(instance_features(tokens[:, 1:], boxes, gamma))
        chosen = choose_instances(torch.cat(labels), self.options.instances)
        return {  # text has no regions, so there the names' own tokens stand in
            place: torch.cat(found)[chosen] if found else inputs[place].flatten(0, 1)
            for place, found in pooled.items()
        }

    def prompts(self, task: int) -> dict[str, Tensor]:
        """Eq. 8's p̈ at every place while a task is learned, and the stored prompts after."""
        stored, learning = dict(self.experts[task].prompts), self.instances.items()
        return stored | {place: self.ccpki[place](stored[place], I) for place, I in learning}

    def hooks(self, task: int, query: Tensor) -> Hooks:
        return Prompted(self.experts[task], self.prompts(task))

    def end(self, views: list[View], trunk: Trunk) -> None:
        for place, prompt in self.prompts(-1).items():
            self.experts[-1].prompts[place].data = prompt.detach()  # only p̈ enters the pool
        self.instances = {}
        super().end(views, trunk)


class RecursiveExpert(Hooks):
    """One domain's LoRA in the top blocks, and the recursion that follows one of them."""

    def __init__(self, model: Backbone, options: Options, recursion: Recursion | None) -> None:
        super().__init__()
        top = model.top
        self.recursion, self.recurs_at = recursion, len(top) - options.insert
        self.blocks = nn.ModuleDict(
            {
                str(layer): with_lora(block, options.rank)
                for layer, block in enumerate(top)
                if layer >= len(top) - options.layers or layer == self.recurs_at
            }
        )
        self.gated = options.pooling == "gate"

    def top(self, blocks: list[Block], x: Tensor) -> tuple[Tensor, Trace | None]:
        trace = None
        for layer, frozen in enumerate(blocks):
            block = getattr(self.blocks, str(layer), frozen)
            x = block(x)
            if self.recursion is not None and layer == self.recurs_at:
                patches, trace = self.recursion(block, x[:, 1:])  # R1 and R2
                x = torch.cat([x[:, :1], patches], 1)
        return x, trace

    def pool(self, patches: Tensor, trace: Trace | None) -> Tensor:
        return gated_mean(patches, trace) if self.gated and trace else patches.mean(1)  # R3


class ToRe(Pool):
    """Token-adaptive recursion, with a gate, LoRA and head per domain."""

    lr = {"classification": 3e-3}

    @classmethod
    def top_blocks(cls, options: Options) -> int:
        return max(options.layers, options.insert)

    def new_expert(self, task: Task) -> nn.Module:
        D, options = self.model.width, self.options
        gate = GATES[options.gate](D, options.max_depth, options.rate)
        recursion = Recursion(D, options.max_depth, gate, options.iteration_embedding)
        return RecursiveExpert(self.model, options, recursion)

    def begin(self, views: list[View], trunk: Trunk) -> Groups:
        expert = self.experts[-1]
        if expert.gated and self.options.gate == "learned":
            below = nn.Sequential(*self.model.top[: expert.recurs_at + 1])
            with self.model.autocast():
                h = below(trunk(views[:GATE_VIEWS]).features)
            expert.recursion.gate.start(h[:, 1:])
        named = dict(expert.named_parameters())
        scores = [named.pop(name) for name in list(named) if ".gate.score." in name]
        rate = GATE_LR if expert.gated else self.options.lr
        return [{"params": named.values()}, {"params": scores, "lr": rate}]

    def loss(self, batch: Batch, trunk: Trunk) -> Tensor:
        output = self(batch, -1)
        loss = self.model.loss(output, batch.targets(self.names(-1)))
        return loss + RATE_WEIGHT * rate_loss(output.trace, self.options.rate)

    def end(self, views: list[View], trunk: Trunk) -> None:
        super().end(views, trunk)
        if self.options.refit:  # the head was fitted to features that have since moved
            self.heads[-1].start(trunk.batches(views), self.experts[-1])
