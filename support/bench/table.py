"""The speed table: `python -m support.bench [--random] [--device cuda]`.

Each ratio comes from one run, in which its two sides take turns. The images are drawn shapes, and
the experts have a trained expert's form but not its values, on which no time depends.
"""

import sys
from pathlib import Path

if not __package__:  # started as a file, so Python looks in support/ and not beside it
    sys.path[0] = str(Path(__file__).resolve().parents[1])

import math
from collections.abc import Iterator
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec

import torch
import torch.nn.functional as F

from continual import progress
from data import InputError
from recursion import Gate, Recursion, with_lora
from support.backbones.weights import choose_device
from support.bench.stopwatch import Job, hardware, race, step_bytes
from support.bench.workloads import NAMES, REAL, TASKS, Workloads
from support.command import Parser, one_line_errors
from support.options import COUNT
from support.run import report

TEST_IMAGES = 32  # of each task, in the whole run that is scaled up from its parts
Rows = Iterator[list[str]]  # measure, ours, against, ratio, target


def _ms(seconds: float) -> str:
    return f"{1000 * seconds:.{1 if seconds > 0.01 else 2}f} ms"


def _faster(measure: str, ours: float, theirs: float, target: float | None = None) -> list[str]:
    goal = f"≥ {target:g}×" if target else ""
    return [measure, _ms(ours), _ms(theirs), f"{theirs / ours:.2f}×", goal]


def _inference(work: Workloads, rounds: int) -> Rows:
    jobs: dict[tuple[str, str], Job] = {}
    for precision in work.precisions:
        jobs["ours", precision] = work.detect(precision, work.side)
        jobs["as called", precision], jobs["names kept", precision] = work.peer(precision)
    seconds = {k: t / work.batch for k, t in race(jobs, work.device, 2 * rounds).items()}
    pairs = [(precision, precision, 1.15) for precision in work.precisions]
    if work.fastest != "fp32":
        pairs.append((work.fastest, "fp32", 1.6))
    for ours, theirs, target in pairs:
        for way in ("as called", "names kept"):
            measure = f"An image in {ours}, against transformers in {theirs}, {way}"
            yield _faster(measure, seconds["ours", ours], seconds[way, theirs], target)


def _throughput(work: Workloads, rounds: int) -> Rows:
    p, side = work.fastest, work.side
    jobs = {f"{s} px": work.detect(p, s) for s in work.sizes.sides}
    jobs[f"{side} px, the model alone"] = work.detect(p, side, decode=False)
    seconds = {name: t / work.batch for name, t in race(jobs, work.device, rounds).items()}
    files = race({f"{side} px, from JPEG": work.examine(p, cached=False)}, work.device, rounds)
    for name, t in (seconds | {name: t / len(work.samples) for name, t in files.items()}).items():
        yield [f"An image in {p} at {name}", f"{_ms(t)}, {1 / t:,.1f} images/s", "", "", ""]


def _trunk(work: Workloads, rounds: int) -> Rows:
    for precision in work.precisions:
        model, n = work.models[precision], work.sizes.matrix * (4 if work.batch > 1 else 1)
        D, hidden, L = model.width, model.vit.shape.hidden, (work.side // model.vit.patch) ** 2
        block = (1 + L) * D * (4 * D + 2 * hidden + 2 * (1 + L))  # multiply-adds
        image = L * model.vit.embed.weight.numel() + max(model.cut, model.key_depth) * block
        matrix = torch.randn(n, n).to(model.vit.embed.weight)
        jobs: dict[int, Job] = {
            work.batch * image: partial(model.trunk, work.pixels(work.side)),
            n**3: partial(F.linear, matrix, matrix),
        }
        ours, peak = (2 * macs / t / 1e9 for macs, t in race(jobs, work.device, rounds).items())
        measure = f"The trunk in {precision}, against a {n} × {n} matrix product"
        yield [
            measure,
            f"{ours:,.0f} GFLOP/s",
            f"{peak:,.0f} GFLOP/s",
            f"{ours / peak:.0%}",
            "≥ 85%",
        ]


def whole_run(step: float, image: float, repeat: float, views: int, steps: int) -> float:
    """Seconds for all tasks, from those of a step, a new image, and an image seen before."""
    learning = views * image + steps * step  # every view passes once for keys and instances
    diagonal, below = TASKS, TASKS * (TASKS - 1) // 2  # cells of the matrix
    return TASKS * learning + TEST_IMAGES * (diagonal * image + below * repeat)


def _caching(work: Workloads, rounds: int) -> Rows:
    jobs: dict[tuple[str, str, bool], Job] = {}
    for p in work.precisions:
        for cached in (True, False):
            jobs["step", p, cached] = work.train(work.learner(p), cached)
            jobs["image", p, cached] = work.examine(p, cached)
    count = {"step": len(work.views), "image": len(work.samples)}
    t = {key: total / count[key[0]] for key, total in race(jobs, work.device, rounds).items()}
    for p in work.precisions:
        measure = f"A training step in {p}, against one without cached features"
        yield _faster(measure, t["step", p, True], t["step", p, False], 1.9)

    options = work.options()
    views, steps = options.min_views, math.ceil(options.epochs * options.min_views / options.batch)

    def run(p: str, cached: bool) -> float:
        return whole_run(
            t["step", p, cached], t["image", p, False], t["image", p, cached], views, steps
        )

    for p in work.precisions:
        ours, plain = run(work.fastest, True), run(p, False)
        measure = f"{TASKS} tasks at 1-shot in {work.fastest}, against the plain protocol in {p}"
        yield [measure, f"{ours:,.1f} s", f"{plain:,.1f} s", f"{plain / ours:.2f}×", "≥ 10×"]


def _attention(work: Workloads, rounds: int) -> Rows:
    for sites, where in (("f", "X-Attn"), ("v", "self-attention")):
        methods = [work.learner(work.fastest, sites=sites, dpa=dpa) for dpa in (True, False)]
        jobs = {method: work.train(method, cached=True) for method in methods}
        dpa, pa = (t / len(work.views) for t in race(jobs, work.device, rounds).values())
        yield _faster(f"A step of DPA in {where}, against PA", dpa, pa)
        dpa, pa = (step_bytes(work.loss(m), m, work.device) / 2**20 for m in methods)
        memory = "peak memory" if work.device.type == "cuda" else "saved activations"
        yield [f"... its {memory}", f"{dpa:.1f} MiB", f"{pa:.1f} MiB", f"{dpa / pa - 1:+.0%}", ""]


@torch.no_grad()
def _recursion(work: Workloads, rounds: int) -> Rows:
    model, L = work.classifier(), work.sizes.tokens
    block = with_lora(model.top[0], work.options().rank).to(work.device)
    recursion = Recursion(model.width, 1, Gate(model.width, 1)).to(work.device)
    h = torch.randn(work.batch, L, model.width).to(work.device)
    m = (torch.rand(work.batch, L).argsort() < L // 2).to(h)
    steps = (recursion.gathered_step, recursion.masked_step)
    jobs = {step: partial(step, block, h, recursion.e[0], m) for step in steps}
    with model.autocast():
        gathered, masked = (t / work.batch for t in race(jobs, work.device, 5 * rounds).values())
    yield _faster(
        "A step of ToRe, half the tokens active: gathered against masked", gathered, masked, 1.4
    )


def table(work: Workloads, rounds: int) -> str:
    """The measurements and what they mean, in Markdown."""
    parts = [_inference, _throughput, _trunk, _caching, _attention, _recursion]
    rows = [row for part in progress(parts, "measuring") for row in part(work, rounds)]
    packages = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers"))
    return f"""{hardware(work.device)}; {packages}.
{"Seeded random" if work.random else "Pretrained"} weights, {work.side} px, {len(NAMES)} class \
names, inference in batches of {work.batch}, medians of at least {rounds} rounds.

{report.markdown([["Measure", "Ours", "Against", "Ratio", "Target"], *rows])}

- Our image goes from resized bytes through routing among {TASKS} tasks and an iDPA expert to \
boxes after non-maximum suppression. The model alone stops before the boxes are decoded; from JPEG \
adds decoding and resizing the file.
- transformers goes from the same bytes to scores and boxes, with no suppression. As called, it \
reads the tokenised names again with each call; with names kept, it is spared that, as we are.
- The plain protocol caches nothing and recomputes every cell of the matrix. Both whole runs are \
scaled up from timed steps and images, to {TEST_IMAGES} test images a task and none re-routed.
- Rows that name no precision are in {work.fastest}. ToRe's row always has random weights."""


def main(argv: list[str] | None = None) -> None:
    with one_line_errors():
        parser = Parser(description="Measure speed and memory, and print a Markdown table.")
        add = parser.add_argument
        add("--random", action="store_true", help="random weights of the real sizes; no download")
        add("--device", default="auto", choices=["auto", "cpu", "cuda"])
        add("--rounds", type=COUNT, help="timings behind each median (default: 3, or 9 on CUDA)")
        args = parser.parse_args(argv)
        device = choose_device(args.device)
        if not find_spec("transformers"):
            raise InputError("the benchmark compares with transformers: pip install transformers")
        rounds = args.rounds or (9 if device.type == "cuda" else 3)
        print(table(Workloads(REAL, device, args.random), rounds))
