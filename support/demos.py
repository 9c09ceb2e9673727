"""The figures of `python ipg.py`, `python dpa.py` and `python recursion.py`.

Each trains the arms of its idea's demonstration on one seed, and draws what they learned, on an
image that was no shot. `python -m support.claims NAME` gives the same over 18 seeds.
"""

import math
from pathlib import Path

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from torch import Tensor, nn

from continual import Method, answer
from data import Sample, View
from dpa import DecoupledPromptAttention, PromptAttention, prompt_share
from support import claims, files
from support.backbones.cache import load_trunk
from support.command import one_line_errors
from support.options import arms
from transformer import Attention, Shape
from trunk import Trunk

SEED = 1
RATES = {"ipg": (0.03, 1, 3), "dpa": (0.3, 0.3), "recursion": (0.1, 0.01, 0.01)}  # as searched
NOTE = "Phantoms built for this idea; the tiny backbone; one seed. Boxes mark the true lesions. "
NOTE += "Every arm is told the task, so its score is a bound."
Arm = tuple[Method, Trunk, float]  # with its FAP or macro-F1


def trained(name: str) -> list[Arm]:
    """The idea, and then its controls."""
    claim, found = claims.CLAIMS[name], []
    given = claims.settings(claim.trial, {"seed": str(SEED)})
    for entry, rate in zip(claim.arms, RATES[name], strict=True):
        (own,) = arms(given | {"method": f"{entry}:lr={rate}"}).values()
        tasks = claims.tasks_of(claim.trial, own)
        method, trunk, record = claims.trained(given | own, tasks, load_trunk, told=True)
        found.append((method, trunk, claims.mean([record])))
    return found


def show(axes: Axes, sample: Sample, title: str, shading: Tensor | None = None) -> None:
    """The image with its true boxes. A shading [L] in 0..1 dims the patches where it is low."""
    pixels = np.asarray(sample.load(), float)
    if shading is not None:
        grid = math.isqrt(len(shading))
        cell = np.ones((len(pixels) // grid,) * 2)
        pixels *= 0.15 + 0.85 * np.kron(shading.view(grid, grid).numpy(), cell)[..., None]
    axes.imshow(pixels.astype(np.uint8))
    for x0, y0, x1, y1 in sample.boxes:
        axes.add_patch(Rectangle((x0, y0), x1 - x0, y1 - y0, fill=False, color="white"))
    axes.set_title(title, size=10)
    axes.set(xticks=[], yticks=[])


@torch.no_grad()
def show_scores(axes: Axes, arm: Arm, name: str) -> None:
    """The last task's first test image, bright where the detector scores a lesion."""
    method, trunk, score = arm
    sample = method.tasks[-1].test[0]
    logits = method(trunk([View(sample, method.options.size)]), -1).logits[0, :, 0]  # [L]
    p = logits.sigmoid().cpu()
    show(axes, sample, f"{name}\nAP {score:.0f} over all tasks scored", p / p.max())


def ipg_figure(figure: Figure, found: list[Arm]) -> None:
    figure.suptitle("IPG: after a long stream, one image makes a prompt in one step", weight="bold")
    first, *panels = figure.subplots(1, 4)
    show(first, found[0][0].tasks[-1].train[0], "The last task's one labelled image")
    for axes, arm, name in zip(panels, found, ["IPG", "Plain prompts", "IPG, fed noise"]):
        show_scores(axes, arm, name)


@torch.no_grad()
def attention_weights(module: PromptAttention, lengths: list[int]) -> Tensor:
    """The weight that goes to 10 prompts and to the tokens, for each number of tokens: [.., 2].

    It is read off the module's output. Channel 0 is 1 on prompts and channel 1 is 1 on tokens;
    the values carry both through unchanged, and the keys ignore them.
    """
    torch.manual_seed(0)
    D = 32
    attn = Attention(Shape(D, depth=1, heads=2, hidden=D))
    attn.k.weight[:, :2] = 0
    attn.add_module("norm", nn.Identity())
    attn.v.weight.copy_(torch.eye(D))
    attn.out.weight.copy_(torch.eye(D))
    attn.v.bias.zero_()
    x, p, f = torch.randn(1, 64, D), torch.randn(10, D), torch.randn(1, max(lengths), D)
    p[:, :2], f[..., :2] = torch.eye(2)
    return torch.stack([module(attn, x, f[:, :L], p)[0, :, :2].mean(0) for L in lengths])


@torch.no_grad()
def share(arm: Arm) -> float:
    """Eq. 11 in percent: the mean over the last expert's attentions, on its first test image."""
    (method, trunk, _), shares = arm, []
    for attention in method.get_submodule(f"experts.{len(method.tasks) - 1}.attention").children():
        attention.register_forward_pre_hook(lambda _, x: shares.append(prompt_share(*x[:4])))
    method(trunk([View(method.tasks[-1].test[0], method.options.size)]), -1)
    return 100 * float(torch.stack(shares).mean())


def dpa_figure(figure: Figure, found: list[Arm]) -> None:
    figure.suptitle("DPA: many tokens drown a prompt under PA, and cannot under DPA", weight="bold")
    lengths = [round(L) for L in np.geomspace(10, 10_000, 13)]
    decoupled = DecoupledPromptAttention(32)
    nn.init.constant_(decoupled.lam, 0.5)
    curve, first, second = figure.subplots(1, 3)
    for name, module in [
        ("DPA, λ = 0.5 (Eq. 13)", decoupled),
        ("PA (Eq. 10)", PromptAttention(32)),
    ]:
        on_prompt, on_tokens = attention_weights(module, lengths).numpy().T
        curve.loglog(lengths, 100 * on_prompt / (on_prompt + on_tokens), "o-", label=name)
    curve.set(xlabel="tokens beside 10 prompts", ylabel="the prompts' share of attention (%)")
    curve.set_title("Before training, on random tokens", size=10)
    curve.yaxis.set_major_formatter("{x:g}")
    curve.legend()
    show_scores(first, found[0], "Trained with DPA")
    show_scores(second, found[1], f"With PA, whose prompts get {share(found[1]):.0f}%")


def recursion_figure(figure: Figure, found: list[Arm]) -> None:
    figure.suptitle(
        "The gate keeps the unusual patch to the end, for the head to read", weight="bold"
    )
    (method, trunk, score), plain, random = found
    sample = method.tasks[0].test[0]
    (said,) = answer(method, [sample], trunk)
    assert said.prediction.trace is not None
    active, gate = said.prediction.trace  # [K, L] each
    first, *steps, last = figure.subplots(1, len(active) + 2)
    rivals = f"LoRA alone {plain[2]:.0f}, a random gate {random[2]:.0f}"
    show(first, sample, f"Macro-F1 {score:.0f}\n{rivals}")
    for k, (axes, m) in enumerate(zip(steps, active), 1):
        show(axes, sample, f"Step {k}: {int(m.sum())} of {len(m)} tokens (R1)", m)
    odds = gate[0].logit(1e-4).softmax(-1)
    show(last, sample, "What the head reads (R3)", odds / odds.max())


def main(name: str) -> None:
    with one_line_errors():
        files.check_replaceable(path := Path(f"{name}.png"))
        figure = Figure(figsize=(13, 4.2), layout="constrained")
        draw = {"ipg": ipg_figure, "dpa": dpa_figure, "recursion": recursion_figure}[name]
        draw(figure, trained(name))
        figure.supxlabel(NOTE, size=9, color="firebrick")
        with files.staged(path) as partial:
            figure.savefig(partial, dpi=120, metadata={"Software": "nanomedcl"})
        print(f"Saved {path}")
