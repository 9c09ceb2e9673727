"""The speed table: `python -m support.bench [PART...] [--random] [--device cuda]`.

Each ratio comes from one run, in which its two sides take turns. The images are drawn shapes, and
the experts have a trained expert's form but not its values, on which no time depends. `repeat`,
`--against` and `--runs` time whole commands instead (runs.py), so they run only when named.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import torch
import torch.nn.functional as F

from continual import progress
from data import InputError
from recursion import Gate, Recursion, with_lora
from support.backbones.precision import choose_device
from support.bench import runs
from support.bench.stopwatch import Job, hardware, race, step_bytes
from support.bench.workloads import NAMES, REAL, TASKS, Workloads
from support.command import Parser, one_line_errors
from support.options import COUNT, DEVICES
from support.run import report

TEST_IMAGES = 32  # of each task, in the whole run that is scaled up from its parts
Rows = Iterator[list[str]]  # measure, ours, against, ratio


def _ms(seconds: float) -> str:
    return f"{1000 * seconds:.{1 if seconds > 0.01 else 2}f} ms"


def _faster(measure: str, ours: float, theirs: float) -> list[str]:
    return [measure, _ms(ours), _ms(theirs), f"{theirs / ours:.2f}×"]


def _inference(work: Workloads, rounds: int) -> Rows:
    jobs: dict[tuple[str, str], Job] = {("ours", p): work.detect(p, work.side) for p in work.models}
    for p in work.floats:
        jobs["as called", p], jobs["names kept", p] = work.peer(p)
    seconds = {k: t / work.batch for k, t in race(jobs, work.device, 2 * rounds).items()}
    for ours in work.models:
        theirs = ours if ours in work.floats else "fp32"
        for way in ("as called", "names kept"):
            measure = f"An image in {ours}, against transformers in {theirs}, {way}"
            yield _faster(measure, seconds["ours", ours], seconds[way, theirs])
        if ours != "fp32":
            measure = f"An image in {ours}, against ours in fp32"
            yield _faster(measure, seconds["ours", ours], seconds["ours", "fp32"])


def _throughput(work: Workloads, rounds: int) -> Rows:
    p, side = work.fastest, work.side
    jobs = {f"{s} px": work.detect(p, s) for s in work.sizes.sides}
    jobs[f"{side} px, the model alone"] = work.detect(p, side, decode=False)
    seconds = {name: t / work.batch for name, t in race(jobs, work.device, rounds).items()}
    files = race({f"{side} px, from JPEG": work.examine(p, cached=False)}, work.device, rounds)
    for name, t in (seconds | {name: t / len(work.samples) for name, t in files.items()}).items():
        yield [f"An image in {p} at {name}", f"{_ms(t)}, {1 / t:,.1f} images/s", "", ""]


def _trunk(work: Workloads, rounds: int) -> Rows:
    for precision in work.floats:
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
        yield [measure, f"{ours:,.0f} GFLOP/s", f"{peak:,.0f} GFLOP/s", f"{ours / peak:.0%}"]


def whole_run(step: float, image: float, repeat: float, views: int, steps: int) -> float:
    """Seconds for all tasks, from those of a step, a new image, and an image seen before."""
    learning = views * image + steps * step  # every view passes once for keys and instances
    diagonal, below = TASKS, TASKS * (TASKS - 1) // 2  # cells of the matrix
    return TASKS * learning + TEST_IMAGES * (diagonal * image + below * repeat)


def _caching(work: Workloads, rounds: int) -> Rows:
    jobs: dict[tuple[str, str, bool], Job] = {}
    for p in work.models:
        for cached in (True, False):
            jobs["step", p, cached] = work.train(work.learner(p), cached)
            jobs["image", p, cached] = work.examine(p, cached)
    count = {"step": len(work.views), "image": len(work.samples)}
    t = {key: total / count[key[0]] for key, total in race(jobs, work.device, rounds).items()}
    for p in work.models:
        measure = f"A training step in {p}, against one without cached features"
        yield _faster(measure, t["step", p, True], t["step", p, False])

    options = work.options()
    views, steps = options.min_views, math.ceil(options.epochs * options.min_views / options.batch)

    def run(p: str, cached: bool) -> float:
        return whole_run(
            t["step", p, cached], t["image", p, False], t["image", p, cached], views, steps
        )

    for p in work.models:
        ours, plain = run(work.fastest, True), run(p, False)
        measure = f"{TASKS} tasks at 1-shot in {work.fastest}, against the plain protocol in {p}"
        yield [measure, f"{ours:,.1f} s", f"{plain:,.1f} s", f"{plain / ours:.2f}×"]


def _attention(work: Workloads, rounds: int) -> Rows:
    for sites, where in (("f", "X-Attn"), ("v", "self-attention")):
        methods = [work.learner(work.fastest, sites=sites, dpa=dpa) for dpa in (True, False)]
        jobs = {method: work.train(method, cached=True) for method in methods}
        dpa, pa = (t / len(work.views) for t in race(jobs, work.device, rounds).values())
        yield _faster(f"A step of DPA in {where}, against PA", dpa, pa)
        dpa, pa = (step_bytes(work.loss(m), m, work.device) / 2**20 for m in methods)
        memory = "peak memory" if work.device.type == "cuda" else "saved activations"
        yield [f"... its {memory}", f"{dpa:.1f} MiB", f"{pa:.1f} MiB", f"{dpa / pa - 1:+.0%}"]


class _Masked(Recursion):
    gathered_step = Recursion.masked_step


@torch.no_grad()
def _recursion(work: Workloads, rounds: int) -> Rows:
    for p in work.models:
        model, L = work.classifier(p), work.sizes.tokens
        block = with_lora(model.top[0], work.options().rank).to(work.device)
        D, K = model.width, work.options().max_depth
        gathered = Recursion(D, K, Gate(D, K)).to(work.device).eval()
        masked = _Masked(D, K, gathered.gate).to(work.device).eval()
        h = torch.randn(work.batch, L, D).to(work.device)
        m = (torch.rand(work.batch, L).argsort() < L // 2).to(h)
        step, e = f"ToRe's step in {p}, half the tokens active", gathered.e[0]
        measures = {
            step: [partial(r.gathered_step, block, h, e, m) for r in (gathered, masked)],
            f"... all its {K} steps": [partial(r, block, h) for r in (gathered, masked)],
        }
        for measure, jobs in measures.items():
            with model.autocast():
                seconds = race(dict(enumerate(jobs)), work.device, 5 * rounds).values()
            yield _faster(f"{measure}: gathered against masked", *(t / work.batch for t in seconds))


PARTS = {"inference": _inference, "throughput": _throughput, "trunk": _trunk}
PARTS |= {"caching": _caching, "attention": _attention, "recursion": _recursion}


def _markdown(rows: list[list[str]]) -> str:
    return report.markdown([["Measure", "Ours", "Against", "Ratio"], *rows])


def table(work: Workloads, rounds: int, parts: Sequence[str] = tuple(PARTS)) -> str:
    """The measurements and what they mean, in Markdown."""
    rows = [row for part in progress(parts, "measuring") for row in PARTS[part](work, rounds)]
    packages = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers"))
    return f"""{hardware(work.device)}; {packages}.
{"Seeded random" if work.random else "Pretrained"} weights, {work.side} px, {len(NAMES)} class \
names, inference in batches of {work.batch}, medians of at least {rounds} rounds.

{_markdown(rows)}

- Our image goes from resized bytes through routing among {TASKS} tasks and an iDPA expert to \
boxes after non-maximum suppression. The model alone stops before the boxes are decoded; from JPEG \
adds decoding and resizing the file.
- transformers goes from the same bytes to scores and boxes, with no suppression. As called, it \
reads the tokenised names again with each call; with names kept, it is spared that, as we are.
- The plain protocol caches nothing and recomputes every cell of the matrix. Both whole runs are \
scaled up from timed steps and images, to {TEST_IMAGES} test images a task and none re-routed.
- Rows that name no precision are in {work.fastest}. ToRe's rows always have random weights."""


def _parser() -> Parser:
    parser = Parser(description="Measure speed and memory, and print a Markdown table.")
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)} (default: these), or repeat")
    add("--random", action="store_true", help="random weights of the real sizes; no download")
    add("--device", default="auto", choices=DEVICES)
    add("--rounds", type=COUNT, help="timings behind each median (default: 3, or 9 on CUDA)")
    add("--against", type=Path, metavar="DIR", help="time idpa+ against this other checkout's")
    add("--ours", default="", metavar="FLAGS", help="with --against: flags for our side alone")
    add("--runs", type=Path, metavar="DIR", help="time each run of this comparison on --tasks")
    add("--tasks", default="polyp", help="train.py's, for whole commands (default: polyp)")
    add("--data", type=Path, metavar="DIR", help="train.py's; without it, the tasks are phantoms")
    add("--max-test", type=COUNT, help="train.py's")
    return parser


def main(argv: list[str] | None = None) -> None:
    with one_line_errors():
        args = _parser().parse_args(argv)
        if unknown := set(args.parts) - {*PARTS, "repeat"}:
            raise InputError(f"no part is named {min(unknown)!r}: {', '.join(PARTS)} or repeat")
        if args.against and not (args.against / "train.py").is_file():
            raise InputError(f"--against {args.against}: no checkout; it has no train.py")
        device = choose_device(args.device)
        whole = args.against or args.runs or "repeat" in args.parts
        if whole and args.random:
            raise InputError("--random: whole commands are timed on the pretrained weights only")
        if parts := [p for p in args.parts if p in PARTS] or ([] if whole else list(PARTS)):
            if not find_spec("transformers"):
                raise InputError(
                    "the benchmark compares with transformers: pip install transformers"
                )
            rounds = args.rounds or (9 if device.type == "cuda" else 3)
            print(table(Workloads(REAL, device, args.random), rounds, parts))
        if whole:
            flags = ["--tasks", args.tasks, "--device", args.device]
            flags += ["--data", str(args.data.resolve())] if args.data else []
            flags += ["--max-test", str(args.max_test)] if args.max_test else []
            rows = [*runs.repeated(flags)] if "repeat" in args.parts else []
            rows += runs.against(args.against, flags, args.ours.split()) if args.against else []
            tables = [_markdown(rows)] if rows else []
            tables += [report.markdown([*runs.compared(args.runs, flags)])] if args.runs else []
            print(f"{hardware(device)}; train.py {' '.join(flags)}.", *tables, sep="\n\n")
