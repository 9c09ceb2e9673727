"""What each method costs: iDPA's Table 15 and ToRe's Table 10.

Each learns two phantom tasks for a few steps at the default size, since cost does not depend on
what an image shows. An image's FLOPs and time include the frozen trunk and routing.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from continual import Method, answer, learn
from data import Batch, Sample
from support.backbones.weights import load_backbone
from support.bench.stopwatch import hardware, race, step_bytes
from support.claims.trials import Cell, Trial, prepared
from support.run.report import markdown
from trunk import Trunk

BRIEF = "--shot 1 --min-views 4 --max-views 4 --epochs 1"
TABLES = {
    "costs/idpa": (
        f"--tasks polyp,optic_disc {BRIEF}",
        "sequential zira l2p dualprompt s-prompts coda diki norga naive idpa",
    ),
    "costs/tore": (f"--tasks amd {BRIEF}", "sequential l2p dualprompt s-prompts lora tore"),
}
ROUNDS = 5


def _one_image(method: Method, sample: Sample) -> None:
    list(answer(method, [sample], Trunk(method.model)))


def _linear(x: Sequence[int], *_: Any, out_shape: Sequence[int], **__: Any) -> int:
    return 2 * x[-1] * math.prod(out_shape)


def flops(method: Method, sample: Sample) -> int:
    """The counter knows no fused attention on a CPU, so attention runs as plain products."""
    packed = getattr(torch.ops.mkldnn, "_linear_pointwise", None)  # nor a packed layer
    counter = FlopCounterMode(display=False, custom_mapping={packed: _linear} if packed else {})
    with sdpa_kernel(SDPBackend.MATH), counter:
        _one_image(method, sample)
    return counter.get_total_flops()


def measure(flags: str, arm: str, device: str) -> tuple[list[float], torch.device]:
    """Trained parameters, FLOPs of an image, bytes of a training step, and images a second."""
    method_class, options, tasks = prepared(Cell(Trial("", flags), arm, 0, (("device", device),)))
    model = load_backbone(tasks[0].kind, options, method_class.top_blocks(options))
    method, trunk, memory = method_class(model, options), Trunk(model), []
    loss = method.loss

    def weighed(batch: Batch, trunk: Trunk) -> torch.Tensor:
        memory.append(step_bytes(lambda: loss(batch, trunk), method, model.device))
        method.zero_grad()
        return loss(batch, trunk)

    method.loss = weighed  # type: ignore[method-assign]
    parameters = [learn(method, task, trunk) for task in tasks][-1]
    sample = tasks[-1].test[0]
    (seconds,) = race({arm: lambda: _one_image(method, sample)}, model.device, ROUNDS).values()
    return [parameters, flops(method, sample), memory[-1], 1 / seconds], model.device


def table(name: str, device: str) -> str:
    flags, arms = TABLES[name]
    rows = [["Method", "Trained parameters", "GFLOPs an image", "MB a step", "Images a second"]]
    for arm in arms.split():
        (parameters, operations, memory, speed), used = measure(flags, arm, device)
        figures = f"{operations / 1e9:.1f}", f"{memory / 2**20:.0f}", f"{speed:.1f}"
        rows.append([arm, f"{parameters:,}", *figures])
    return f"### {name}\n\n`{flags}`, on {hardware(used)}\n\n{markdown(rows)}"
