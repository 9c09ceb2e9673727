"""The figures of `python ipg.py`, `python dpa.py` and `python recursion.py`.

Each runs the real module on a toy problem, with random weights around it, and draws what it
computed. They show a mechanism, and measure nothing.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib import colormaps
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor, nn

from data import Sample
from dpa import DecoupledPromptAttention, PromptAttention
from ipg import CCPKI, choose_instances, instance_features
from recursion import Gate, Recursion, Trace, rate_loss
from support.phantoms import phantom
from transformer import Attention, Block, Shape

_SHAPE = Shape(width=32, depth=1, heads=2, hidden=64)


def _tokens(images: list[Image.Image], grid: int) -> Tensor:
    """A stand-in for a backbone, [B, L, D]: each patch's colours under a random projection."""
    pixels = torch.tensor(np.array(images)).permute(0, 3, 1, 2).float()
    pools = F.adaptive_avg_pool2d, F.adaptive_max_pool2d
    colours = torch.cat([pool(sign * pixels, grid) for pool in pools for sign in (1, -1)], 1)
    colours = colours.flatten(2).mT
    colours = (colours - colours.mean((0, 1))) / colours.std((0, 1))
    return nn.Linear(colours.shape[-1], _SHAPE.width)(colours).detach().tanh()


def _save(figure: Figure, name: str, title: str, note: str) -> None:
    figure.suptitle(title, weight="bold")
    figure.supxlabel(note, size=9, color="firebrick")
    figure.savefig(name, dpi=120)
    print(f"Saved {name}")


def ipg_attention() -> tuple[Tensor, Tensor, Tensor, list[Image.Image], list[str]]:
    """Attention [l, n] before and after training; the instances' labels, pictures and classes."""
    torch.manual_seed(0)
    cells, D = phantom("blood_cells"), _SHAPE.width
    samples, C = cells.splits["train"][:10], len(cells.classes)
    images = [sample.load() for sample in samples]
    boxes = [torch.tensor(s.boxes / (s.size * 2), dtype=torch.float32) for s in samples]
    labels = torch.tensor([label for sample in samples for label in sample.labels])
    crops = [image.crop(tuple(box)) for image, s in zip(images, samples) for box in s.boxes]
    chosen = choose_instances(labels, M=6)  # Eq. 7
    I = instance_features(_tokens(images, 32), boxes, gamma=1.3)[chosen]  # Eq. 6
    I, labels = F.layer_norm(I - I.mean(0), (D,)), labels[chosen]

    ccpki, p = CCPKI(C, D), nn.Parameter(0.3 * torch.randn(C, D))
    before = ccpki.attention(p, I).detach()
    optimizer = torch.optim.Adam([p, *ccpki.parameters()], 0.02)
    for _ in range(100):
        optimizer.zero_grad()
        F.cross_entropy(I @ ccpki(p, I).T / D, labels).backward()  # Eq. 8
        optimizer.step()
    after = ccpki.attention(p, I).detach()
    return before, after, labels, [crops[i] for i in chosen], cells.classes


def ipg_figure() -> None:
    before, after, labels, crops, classes = ipg_attention()
    figure = Figure(figsize=(10, 5.4), layout="constrained")
    top, *panels = figure.subplots(3, sharex=True, height_ratios=[1, 3, 3])
    strip = np.hstack([np.asarray(crop.resize((48, 48))) for crop in crops])
    top.imshow(strip, extent=(-0.5, len(crops) - 0.5, 0, 1), aspect="auto")
    top.set(yticks=[], xticks=[])
    for c, name in enumerate(classes):
        top.text(float(torch.where(labels == c)[0].float().mean()), 1.1, name, ha="center")
    for axes, weights, when in zip(panels, (before, after), ("before", "after")):
        shading = axes.imshow(
            weights.numpy(), cmap="Blues", vmin=0, vmax=float(after.max()), aspect="auto"
        )
        axes.set_yticks(range(len(weights)), [f"prompt {i + 1}" for i in range(len(weights))])
        axes.set_title(f"{when} training", size=10)
    figure.colorbar(shading, ax=panels, label="attention (each row sums to 1)")
    note = "Phantom cells, random features. A toy loss asks each generated prompt for one class."
    _save(figure, "ipg.png", "IPG: which instances each prompt attends to (Eq. 8)", note)


@torch.no_grad()
def attention_weights(module: PromptAttention, lengths: list[int]) -> Tensor:
    """The weight that goes to 10 prompts and to the tokens, for each number of tokens: [.., 2].

    It is read off the module's output. Channel 0 is 1 on prompts and channel 1 is 1 on tokens;
    the values carry both through unchanged, and the keys ignore them.
    """
    torch.manual_seed(0)
    D, attn = _SHAPE.width, Attention(_SHAPE)
    attn.k.weight[:, :2] = 0
    attn.add_module("norm", nn.Identity())
    attn.v.weight.copy_(torch.eye(D))
    attn.out.weight.copy_(torch.eye(D))
    attn.v.bias.zero_()
    x, p, f = torch.randn(1, 64, D), torch.randn(10, D), torch.randn(1, max(lengths), D)
    p[:, :2], f[..., :2] = torch.eye(2)
    return torch.stack([module(attn, x, f[:, :L], p)[0, :, :2].mean(0) for L in lengths])


def dpa_figure() -> None:
    lengths = [round(L) for L in np.geomspace(10, 10_000, 13)]
    decoupled = DecoupledPromptAttention(_SHAPE.width)
    nn.init.constant_(decoupled.lam, 0.5)
    modules = {"PA (Eq. 10)": PromptAttention(_SHAPE.width), "DPA, λ = 0.5 (Eq. 13)": decoupled}
    figure = Figure(figsize=(9, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    for name, module in modules.items():
        on_prompt, on_tokens = attention_weights(module, lengths).numpy().T
        left.loglog(lengths, 100 * on_prompt / (on_prompt + on_tokens), "o-", label=name)
        right.semilogx(lengths, on_tokens, "o-")
    left.set(xlabel="tokens beside the 10 prompts", ylabel="the prompts' share of attention (%)")
    left.yaxis.set_major_formatter("{x:g}")
    left.legend()
    right.set(xlabel="tokens beside the 10 prompts", ylabel="weight left to the pretrained term")
    right.set_ylim(0, 1.05)
    note = "Random tokens and weights. λ starts at 0 and is learned; here it is set by hand."
    _save(figure, "dpa.png", "Under PA many tokens drown a prompt; under DPA they cannot", note)


def _on_lesion(sample: Sample, grid: int) -> Tensor:
    """1 for each patch that a lesion's box touches, [L]."""
    marked = torch.zeros(grid, grid)
    for x0, y0, x1, y1 in (grid * sample.boxes / (sample.size * 2)).astype(int):
        marked[y0 : y1 + 1, x0 : x1 + 1] = 1
    return marked.flatten()


def recursion_trace() -> tuple[Image.Image, Trace, Tensor]:
    """A fundus phantom, its noiseless trace [K, L], and which of its patches hold a lesion [L]."""
    torch.manual_seed(0)
    sample = next(s for s in phantom("dr/idrid").splits["train"] if s.labels == (3,))
    image, grid, D, K = sample.load(), 16, _SHAPE.width, 3
    h, lesion = _tokens([image], grid), _on_lesion(sample, grid)
    block, recursion = Block(_SHAPE).requires_grad_(False), Recursion(D, K, Gate(D, K))
    recursion.eval()  # no noise, so that the shares it is trained to are the ones drawn
    optimizer = torch.optim.Adam(recursion.parameters(), 0.03)
    for _ in range(100):
        optimizer.zero_grad()
        trace = recursion(block, h)[1]
        missed = -trace.gate[..., lesion == 1].clamp(min=1e-6).log().mean()
        (missed + 100 * rate_loss(trace, 0.5)).backward()
        optimizer.step()
    with torch.no_grad():
        trace = recursion(block, h)[1]
    return image, Trace(trace.active[0], trace.gate[0]), lesion


def recursion_figure() -> None:
    image, trace, _ = recursion_trace()
    (K, L), grid = trace.active.shape, math.isqrt(trace.active.shape[1])
    figure = Figure(figsize=(12, 3.3), layout="constrained")
    *panels, last = figure.subplots(1, K + 2)
    for k, (axes, m) in enumerate(zip(panels, [torch.ones(L), *trace.active])):
        kept = np.kron(m.view(grid, grid).numpy(), np.ones((image.width // grid,) * 2))[..., None]
        axes.imshow(np.where(kept, np.asarray(image), 200 + np.asarray(image) // 8))
        axes.set_title(f"step {k}: {int(m.sum())} active" if k else f"all {L} tokens", size=10)
        axes.set(xticks=[], yticks=[])
    depth = trace.active.sum(0).view(grid, grid).numpy()
    shading = last.imshow(depth, cmap=colormaps["Blues"].resampled(K + 1), vmin=-0.5, vmax=K + 0.5)
    last.set(xticks=[], yticks=[])
    last.set_title("steps taken", size=10)
    figure.colorbar(shading, ax=last, ticks=range(K + 1), shrink=0.7)
    note = (
        "Phantom fundus, random features. This toy gate is told where the lesions are; "
        "ToRe's has only the image's label to learn from."
    )
    _save(figure, "recursion.png", "Tokens leave the loop, and never return (R1)", note)
