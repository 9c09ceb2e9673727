"""What table.py times: each job is set up here, and comes back as a function to call."""

import copy
import io
import random
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from classifier import Classifier
from continual import answer, descend
from data import Batch, Sample, Task, View
from glip_mini import Detector, TextEncoder
from methods import IDPA
from support.backbones import weights
from support.backbones.cache import Trunk
from support.backbones.precision import choose_precision, freeze, native_bf16
from support.bench.stopwatch import Job
from support.options import DEFAULTS, Options, completed
from support.phantoms.shapes import shapes
from transformer import Backbone, Shape, ViT

TASKS, NAMES = 13, ["red blood cell", "platelet"]
_VOCABULARY, _LENGTH = 49408, 16  # CLIP's


class Sizes(NamedTuple):
    vision: Shape
    text: Shape
    classifier: Shape
    patch: int
    sides: tuple[int, ...]  # of the images; the first is the default
    tokens: int  # of the classifier
    matrix: int  # the side of a large matrix


REAL = Sizes(
    vision=Shape(768, 12, 12, 3072),
    text=Shape(512, 12, 8, 2048),
    classifier=Shape(384, 1, 6, 1536, silu=False),
    patch=32,
    sides=tuple(dict.fromkeys([DEFAULTS["detection"]["size"], 256, 384, 512, 768])),
    tokens=256,
    matrix=2048,
)


class _Uncached(Trunk):
    def _put(self, key: Hashable, rows: Tensor) -> None:
        """Keep nothing."""


def _sample(seed: int) -> Sample:
    """A JPEG file, held in memory so that no disk is timed."""
    (image, boxes, _), file = shapes(seed, 512), io.BytesIO()
    image.save(file, "JPEG", quality=90)

    def load() -> Image.Image:
        return Image.open(io.BytesIO(file.getvalue())).convert("RGB")

    labels = tuple(i % len(NAMES) for i in range(len(boxes)))
    return Sample(str(seed), str(seed), load, image.size, labels, boxes)


def _tokenize(name: str) -> list[int]:
    """For random weights: a token a word, between CLIP's start and end."""
    return [_VOCABULARY - 2, *map(len, name.split()), _VOCABULARY - 1]


class Workloads:
    def __init__(self, sizes: Sizes, device: torch.device, random: bool) -> None:
        torch.manual_seed(0)
        self.sizes, self.side, self.device, self.random = sizes, sizes.sides[0], device, random
        self.floats = (
            ["fp32", "bf16"] if native_bf16(device) else ["fp32"]
        )  # transformers has these
        self.fastest = choose_precision("auto", device, quantize=True)
        model, self._peer = self._random_models() if random else self._pretrained_models()
        self.models: dict[str, Any] = {
            p: freeze(copy.deepcopy(model), device, p)
            for p in dict.fromkeys(["fp32", self.fastest])
        }
        self.batch = Trunk(self.models["fp32"]).batch_size
        few = device.type == "cpu"
        self.samples = [_sample(seed) for seed in range(2 if few else 4 * self.batch)]
        self._task = Task("shapes", "detection", "phantom", NAMES, NAMES, train=self.samples)
        self.views = [View(s, self.side, self._task) for s in self.samples[: 2 if few else 16]]
        self._trunks = {model: Trunk(model) for model in self.models.values()}
        self._pools = {p: self._pool(p) for p in self.models}

    def _random_models(self) -> tuple[Backbone, Any]:
        from transformers import OwlViTConfig, OwlViTForObjectDetection

        def tower(shape: Shape) -> dict[str, Any]:
            keys = ("hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size")
            return dict(zip(keys, (shape.width, shape.depth, shape.heads, shape.hidden)))

        vision, text, patch = self.sizes.vision, self.sizes.text, self.sizes.patch
        side = max(self.sizes.sides)
        config = OwlViTConfig(
            vision_config=tower(vision) | {"patch_size": patch, "image_size": side},
            text_config=tower(text),
            projection_dim=text.width,
        )
        vit = ViT(vision, patch, side // patch, norm_first=True)
        encoder = TextEncoder(text, _VOCABULARY, _LENGTH, _tokenize)
        return Detector(vit, encoder, self.options().layers), OwlViTForObjectDetection(config)

    def _pretrained_models(self) -> tuple[Backbone, Any]:
        from transformers import OwlViTForObjectDetection

        options = self.options(device="cpu", precision="fp32")
        model = weights.load_backbone("detection", options, options.layers)
        return model, OwlViTForObjectDetection.from_pretrained(weights.download("detection"))

    def options(self, **changes: Any) -> Options:
        return completed({"size": self.side} | changes, "detection", IDPA)

    def classifier(self, precision: str) -> Backbone:
        vit = ViT(self.sizes.classifier, patch=1, grid=1, norm_first=False)
        return freeze(Classifier(vit, 1), self.device, precision)

    def pixels(self, side: int) -> Tensor:
        """One batch of bytes [B, 3, side, side], already on the device."""
        images = np.array([View(s, side).image() for s in self.samples[: self.batch]])
        return torch.from_numpy(images).permute(0, 3, 1, 2).contiguous().to(self.device)

    # Inference

    def _pool(self, precision: str) -> IDPA:
        """All tasks with their experts and keys. The images belong to the first."""
        model = self.models[precision]
        method = IDPA(model, self.options())
        own = self._trunks[model](self.views).query
        for task in range(TASKS):
            method.grow(self._task)
            other = torch.randn(method.options.keys, model.width).to(own)
            keys: Any = method.keys[-1]
            keys.fit(F.normalize(other) if task else own, method.options.keys)
        return method.to(self.device).requires_grad_(False).eval()

    def detect(self, precision: str, side: int, decode: bool = True) -> Job:
        """One batch, from bytes to boxes."""
        method, pixels = self._pools[precision], self.pixels(side)

        @torch.no_grad()
        def job() -> Any:
            features, query = method.model.trunk(pixels)
            task = method.route(query).tolist()[0]
            output = method(Batch([], features, query), task)
            return method.model.decode(output, NAMES, False) if decode else output

        return job

    def examine(self, precision: str, cached: bool) -> Job:
        """Every sample, as a cell of the matrix is scored: either again, or with nothing kept."""
        method = self._pools[precision]
        trunk = self._trunks[method.model] if cached else _Uncached(method.model)
        memo: dict | None = {} if cached else None
        return lambda: list(answer(method, self.samples, trunk, memo=memo))

    def peer(self, precision: str) -> tuple[Job, Job]:
        """One batch through transformers: by its forward(), and with the names encoded before."""
        ours, pixels, B = self.models[precision], self.pixels(self.side), self.batch
        dtype = ours.vit.embed.weight.dtype
        peer = copy.deepcopy(self._peer).to(self.device, dtype).requires_grad_(False).eval()
        rows = [(ours.text.tokenize(name) + [0] * _LENGTH)[:_LENGTH] for name in NAMES]
        ids = torch.tensor(rows * B, device=self.device)  # it wants the names once per image

        def normalised() -> Tensor:
            return ours.normalised(pixels).to(dtype)

        def forward() -> Any:
            return peer(ids, normalised(), (ids > 0).long(), interpolate_pos_encoding=True)

        def as_called() -> tuple[Tensor, Tensor]:
            output = forward()
            return output.logits.sigmoid().cpu(), output.pred_boxes.cpu()

        names = forward().text_embeds

        def names_kept() -> tuple[Tensor, Tensor]:
            grid = peer.image_embedder(normalised(), interpolate_pos_encoding=True)[0]
            logits = peer.class_predictor(grid.flatten(1, 2), names)[0]
            return logits.sigmoid().cpu(), peer.box_predictor(grid.flatten(1, 2), grid, True).cpu()

        return as_called, names_kept

    # Training

    def learner(self, precision: str, **changes: Any) -> IDPA:
        """iDPA just before the first step of a task."""
        model = self.models[precision]
        method = IDPA(model, self.options(epochs=1, batch=1, **changes))
        method.grow(self._task)
        method.to(self.device).begin(self.views, self._trunks[model])
        return method

    def train(self, method: IDPA, cached: bool) -> Job:
        """One step for each of `views`, in the real training loop."""
        trunk = self._trunks[method.model] if cached else _Uncached(method.model)
        trained = [p for p in method.parameters() if p.requires_grad]
        return lambda: descend(method, [{"params": trained}], self.views, trunk, random.Random(0))

    def loss(self, method: IDPA) -> Callable[[], Tensor]:
        trunk = self._trunks[method.model]
        return partial(method.loss, trunk(self.views[:1]), trunk)
