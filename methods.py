"""iDPA and ToRe, put together from their parts.

Both are a `Pool`: they differ only in what an expert holds.

    iDPA   per attention: a prompt (ipg.py) and its gates (dpa.py)
    ToRe   a LoRA, a token gate and step embeddings (recursion.py), and a head
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from continual import Groups, Pool
from data import Batch, Prediction, Task, View
from dpa import DecoupledPromptAttention, PromptAttention
from glip_mini import Detector
from ipg import CCPKI, choose_instances, instance_features
from options import Options
from recursion import Gate, Recursion, Trace, gated_mean, rate_loss, with_lora
from transformer import Attention, Backbone, Block, Hooks
from trunk import Trunk

SITES = {"v": ["v"], "t": ["t"], "f": ["t2v", "v2t"]}  # --sites -> the attentions it means
PROJECTION_LR = 3e-3  # for CCPKI's W_k and W_v, whose entries are far smaller than a prompt's
GATE_LR = 0.02  # the gate is new, while LoRA only nudges what is pretrained
GATE_VIEWS = 32  # enough to tell a new gate what is usual
RATE_WEIGHT = 10  # a share that is 0.1 off then costs 0.1, enough to be felt beside the task's loss

# What --scale, --context and --gate name. baselines/ablations.py adds the papers' other variants.
SCALES: dict[str, type[PromptAttention]] = {"channel": DecoupledPromptAttention}
CONTEXTS: dict[str, Callable] = {"instances": lambda idpa, views, trunk: idpa.collect(views, trunk)}
GATES: dict[str, Callable[[int, int, float], nn.Module]] = {"learned": Gate}


def places(model: Detector, options: Options) -> dict[str, tuple[int, float | None]]:
    """Each prompted attention, as "site_layer" -> its width and the start of its gate g."""
    found: dict[str, tuple[int, float | None]] = {}
    for site in (site for letter in options.sites for site in SITES[letter]):
        for layer in range(
            min(options.layers, len(model.text.blocks if site == "t" else model.top))
        ):
            gate = float(model.has_fusion(layer)) if site in SITES["f"] else None
            found[f"{site}_{layer}"] = model.class_width if site == "t" else model.width, gate
    return found


class PromptExpert(Hooks):
    """One task's prompts, and the gates through which they enter."""

    def __init__(self, model: Detector, options: Options) -> None:
        super().__init__()
        self.opens_fusion = "f" in options.sites
        self.prompts, self.attention = nn.ParameterDict(), nn.ModuleDict()
        attention = SCALES[options.scale] if options.dpa else PromptAttention
        for place, (width, gate) in places(model, options).items():
            self.prompts[place] = torch.randn(options.prompt_length, width)  # p [l, D]
            self.attention[place] = attention(width, gate)
        self.generated: dict[str, Tensor] = {}  # p̈, while IPG is at work
        self.seen: dict[str, Tensor] | None = None  # each attention's input, while recording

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
        if self.seen is not None:
            self.seen[place] = attn.norm(x if site == "t2v" else context)  # the image's side
        prompt = self.generated.get(place, self.prompts[place])
        return self.attention[place](attn, x, context, prompt, mask)


class IDPA(Pool):
    """Instance-level prompts, decoupled attention, one expert per task."""

    lr = {"detection": 0.1}
    model: Detector

    def __init__(self, model: Detector, options: Options) -> None:
        super().__init__(model, options)
        self.ccpki = self.new_ccpki()  # one for all tasks: that is the hand-over
        self.instances: dict[str, Tensor] = {}  # I [M, D] per place; never stored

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
            self.instances = CONTEXTS[self.options.context](self, views, trunk)
        projections = [p for name, p in self.ccpki.named_parameters() if ".W_" in name]
        scales = [p for name, p in self.ccpki.named_parameters() if ".W_" not in name]
        ours: Groups = [{"params": scales}, {"params": projections, "lr": PROJECTION_LR}]
        return super().begin(views, trunk) + ours

    @torch.no_grad()
    def collect(self, views: list[View], trunk: Trunk, gamma: float = 0) -> dict[str, Tensor]:
        """Eq. 6-7: the instances, pooled from each prompted attention's own input."""
        expert, labels, gamma = self.experts[-1], [], gamma or self.options.gamma
        pooled: dict[str, list[Tensor]] = {place: [] for place in expert.prompts}
        expert.seen = {}
        for batch in trunk.batches(views):
            self(batch, -1)
            targets = batch.targets(self.names(-1))
            labels += [target.labels for target in targets]
            boxes = [target.boxes for target in targets]
            for place, tokens in expert.seen.items():
                if not place.startswith("t_"):
                    pooled[place].append(instance_features(tokens[:, 1:], boxes, gamma))
        seen, expert.seen = expert.seen, None
        chosen = choose_instances(torch.cat(labels), self.options.instances)
        return {  # text has no regions, so there the names' own tokens stand in
            place: torch.cat(found)[chosen] if found else seen[place].flatten(0, 1)
            for place, found in pooled.items()
        }

    def generate(self) -> dict[str, Tensor]:
        """Eq. 8 at every place."""
        prompts = self.experts[-1].prompts
        return {place: self.ccpki[place](prompts[place], I) for place, I in self.instances.items()}

    def loss(self, batch: Batch, trunk: Trunk) -> Tensor:
        self.experts[-1].generated = self.generate()
        return super().loss(batch, trunk)

    def end(self, views: list[View], trunk: Trunk) -> None:
        for place, prompt in self.generate().items():
            self.experts[-1].prompts[place].data = prompt.detach()  # only p̈ enters the pool
        self.experts[-1].generated, self.instances = {}, {}
        super().end(views, trunk)

    def classes(self, task: int) -> Tensor:
        if "t" in self.options.sites:
            return self.model.encode(self.names(task), self.experts[task])
        return super().classes(task)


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
        self.trace: Trace | None = None  # of the last batch: a hook can return only tokens

    def block(self, layer: int, block: Block, x: Tensor) -> Tensor:
        adapted = self.blocks[str(layer)] if str(layer) in self.blocks else block  # noqa: SIM401
        x = adapted(x)
        if self.recursion is not None and layer == self.recurs_at:
            patches, self.trace = self.recursion(adapted, x[:, 1:])
            x = torch.cat([x[:, :1], patches], 1)
        return x

    def pool(self, patches: Tensor) -> Tensor:
        return gated_mean(patches, self.trace) if self.gated and self.trace else patches.mean(1)


class ToRe(Pool):
    """Token-adaptive recursion, with a gate, LoRA and head per domain."""

    lr = {"classification": 2e-3}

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
        if expert.gated and isinstance(expert.recursion.gate, Gate):
            below = nn.Sequential(*self.model.top[: expert.recurs_at + 1])
            with self.model.autocast():
                h = below(trunk(views[:GATE_VIEWS]).features)
            expert.recursion.gate.start(h[:, 1:])
        named = dict(expert.named_parameters())
        scores = [named.pop(name) for name in list(named) if ".gate.score." in name]
        rate = GATE_LR if expert.gated else self.options.lr
        return [{"params": named.values()}, {"params": scores, "lr": rate}]

    def loss(self, batch: Batch, trunk: Trunk) -> Tensor:
        loss = super().loss(batch, trunk)
        return loss + RATE_WEIGHT * rate_loss(self.experts[-1].trace, self.options.rate)

    def end(self, views: list[View], trunk: Trunk) -> None:
        super().end(views, trunk)
        if self.options.refit:  # the head was fitted to features that have since moved
            self.head(-1).start(trunk.batches(views), self.experts[-1])

    def predict(self, batch: Batch, task: int, trunk: Trunk) -> list[Prediction]:
        predictions = super().predict(batch, task, trunk)
        active, gate = (part.cpu() for part in self.experts[task].trace)
        return [p._replace(trace=Trace(m, g)) for p, m, g in zip(predictions, active, gate)]
