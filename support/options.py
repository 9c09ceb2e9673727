"""The command line: every flag, explained once. options.py has those that the lesson reads."""

import argparse
import math
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import Any

import options as lesson
from baselines.ablations import CONTEXTS, GATES, SCALES
from baselines.single import Single
from baselines.tuning import Sequential
from data import InputError, Kind
from support.command import Parser


def _number(kind: type, low: float, high: float = math.inf) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            if low <= (value := kind(text)) <= high and math.isfinite(value):
                return value
        except ValueError:
            pass
        wanted = "a whole number" if kind is int else "a number"
        upper = f" to {high:g}" if high < math.inf else " up"
        raise argparse.ArgumentTypeError(f"{text!r} is not {wanted} from {low:g}{upper}")

    return parse


def _shot(text: str) -> int | None:
    if text.lower() != "full" and not (text.isdecimal() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"{text!r} is neither a whole number from 1 up nor 'full'")
    return int(text) if text.isdecimal() else None


def _switch(text: str) -> bool:
    if text not in ("on", "off"):
        raise argparse.ArgumentTypeError(f"{text!r} is neither 'on' nor 'off'")
    return text == "on"


def _sites(text: str) -> str:
    if not text or set(text) - set("vtf"):
        raise argparse.ArgumentTypeError(f"{text!r} is not made of the letters v, t and f")
    return "".join(site for site in "vtf" if site in text)


def _option(default: Any, help: str, scope: str = "run", **argument: Any) -> Any:
    """A "run" option is fixed for a run folder, a "task" option for the tasks that one command
    adds, and a "command" option not at all."""
    return field(default=default, metadata={"help": help, "scope": scope, "argument": argument})


def _flag(help: str) -> Any:
    return _option(False, help, "command", action="store_true")


def _on_off(default: bool, help: str) -> Any:
    return _option(default, help, type=_switch, metavar="on|off")


COUNT, POSITIVE, SHARE = _number(int, 1, 100_000), _number(float, 1e-9), _number(float, 0, 1)
DEVICES, PRECISIONS = ["auto", "cpu", "cuda", "mps"], ["auto", "fp32", "bf16", "int8"]
_LESSON = lesson.Options()


# fmt: off
@dataclass(frozen=True)
class _Flags:
    # What to learn, and where to keep it
    tasks: str = _option("", "a benchmark (odinm13, polyp4, dr, amd, multilabel), or a,b,c: "
                         "folders, or task names under --data", "command")
    data: str | None = _option(None, "the folder that holds the tasks; without it, benchmarks "
                               "run on drawn phantoms", "command")
    method: str = _option("idpa", "a name, or your own FILE.py; a,b,c compares them, and "
                          "a:lr=0.01 sets an option for one entry")
    seed: int = _option(_LESSON.seed, "fixes the task order, shots and views; 0,5,10 runs each")
    out: str | None = _option(None, "the run folder (default: a new one under runs/)", "command")
    resume: bool = _flag("finish the run in --out, or add tasks to it")
    overwrite: bool = _flag("start anew in a used --out")
    replace: str | None = _option(None, "with --resume: relearn this task", "command")
    remove: str | None = _option(None, "with --resume: drop this task", "command")
    examples: bool = _flag("on real data too, save figures that show test images")

    # How to read the tasks
    shot: int | None = _option(None, "boxes (or images) per class, or full (default)", "task",
                               type=_shot, metavar="K|full")
    names: tuple[str, ...] = _option((), 'words for the text encoder: RBC="red blood cell"',
                                     "task", action="extend", nargs="+", metavar="CLASS=WORDS")
    image_column: str | None = _option(None, "a label table's column of file names", "task")
    label_column: str | None = _option(None, "a label table's column of labels", "task")
    eval_split: str | None = _option(None, "the split to score (default: test, else val); unused "
                                     "scores training images that were held back, to choose "
                                     "settings on", "task", type=str.lower,
                                     choices=["test", "val", "valid", "validation", "unused"])
    group_by: str | None = _option(None, "a regular expression that finds the patient in a file "
                                   "name, for data without a test split", "task")
    imbalance: float | None = _option(None, "thin each domain to a long tail with this ratio of "
                                      "commonest to rarest class", "task", type=_number(float, 1))
    max_test: int | None = _option(None, "score at most this many images a task", "task",
                                   type=COUNT)

    # The machine
    device: str = _option("auto",
        "auto is CUDA if present, else the CPU; mps is untested", "command", choices=DEVICES)
    precision: str = _option("auto",
        "auto is bf16 where the hardware has it; int8 is for x86", "command", choices=PRECISIONS)
    cache_mb: int = _option(1024, "memory for cached features; more go to a temporary file",
                            "command", type=_number(int, 0))
    weights: str | None = _option(None, "a folder of OWL-ViT or DINOv2 weights, in place of the "
                                  "download", "command")

    # The model
    backbone: str = _option("pretrained", "tiny is pretrained on the spot and downloads nothing; "
                            "random is tiny untrained", choices=["pretrained", "tiny", "random"])
    size: int = _option(_LESSON.size,
        "image side in pixels (iDPA: 1024)", type=_number(int, 32, 2048))
    layers: int = _option(_LESSON.layers,
        "top blocks that take prompts or LoRA (iDPA: 6)", type=COUNT)
    tune_blocks: int = _option(_LESSON.tune_blocks,
        "top blocks that weight-tuning methods train (papers: all 12)", type=COUNT)
    vocabulary: str = _option(_LESSON.vocabulary,
        "score the routed task's names, or all names so far (iDPA: seen; default: routed if "
        "each task has its own expert)", choices=["routed", "seen"])
    keys: int = _option(_LESSON.keys, "routing keys per task (papers: 1)", type=COUNT)
    directions: int = _option(_LESSON.directions,
        "directions of a task's own variety that the router discounts (papers: 0)",
        type=_number(int, 0))

    # Training, alike for all methods
    recipe: str = _option("ours", "paper sets the papers' router and, for detection, "
                          "iDPA's Appendix B",
                          choices=["ours", "paper"])
    lr: float = _option(_LESSON.lr,
        "learning rate (default: the method's; iDPA: 0.01)", type=POSITIVE)
    epochs: float = _option(_LESSON.epochs,
        "passes over the views; the rate falls tenfold after 60% (iDPA: 5)",
        type=_number(float, 0, 10000))
    batch: int = _option(_LESSON.batch, "views per step (iDPA: 1, or 4 on full data)", type=COUNT)
    views_per_image: int = _option(_LESSON.views_per_image,
        "augmented views of each image", type=COUNT)
    min_views: int = _option(_LESSON.min_views, "at least this many views a task", type=COUNT)
    max_views: int = _option(_LESSON.max_views, "at most this many, or one per image", type=COUNT)
    zoom: float = _option(_LESSON.zoom, "views span 1/zoom to zoom of the image",
                          type=_number(float, 1, 10))
    rows: str = _option(_LESSON.rows,
        "ends fills only the matrix's diagonal and last row, which is enough for FAP and FFP",
        choices=["all", "ends"])

    # iDPA and its ablations
    ipg: bool = _on_off(_LESSON.ipg, "generate the prompts from instances (Table 4)")
    dpa: bool = _on_off(_LESSON.dpa, "decouple the prompt attention (Table 4)")
    transfer: bool = _on_off(_LESSON.transfer, "hand CCPKI's weights to the next task (Table 4)")
    sites: str = _option(_LESSON.sites,
        "where prompts go: any of v, t and f (Table 5)", type=_sites)
    gamma: float = _option(_LESSON.gamma, "enlarges each side of a box (Table 7)", type=POSITIVE)
    instances: int = _option(_LESSON.instances,
        "M, instances per class (iDPA: k at k shots)", type=COUNT)
    prompt_length: int = _option(_LESSON.prompt_length, "l, prompts per attention (Fig. 5)",
                                 type=_number(int, 1, 1024))
    context: str = _option(_LESSON.context, "what IPG reads (Fig. 5)",
                           choices=list(CONTEXTS))
    scale: str = _option(_LESSON.scale, "the form of DPA's lambda (Fig. 5)",
                         choices=list(SCALES))

    # What idpa+ adds
    example_queries: bool = _on_off(True, "idpa+: move class vectors towards the labelled objects")
    collage: bool = _on_off(True, "idpa+: paste objects and vary colours in training views")
    lora: bool = _on_off(True, "idpa+: add a LoRA to the top blocks")
    tiles: bool = _on_off(True, "idpa+: look closer when a task's boxes are small")
    voting: bool = _on_off(True, "idpa+: merge overlapping boxes by vote")
    outlines: bool = _on_off(True, "idpa+: move edges and scores by a map from DINOv2's finer "
                             "patches")

    # ToRe and its ablations
    max_depth: int = _option(_LESSON.max_depth, "K_max, recursion steps (Table 7)",
                             type=_number(int, 1, 100))
    gate: str = _option(_LESSON.gate, "off lets every token recur (Table 6); random is the "
                        "control; blank is learned from a random start",
                        choices=list(GATES))
    iteration_embedding: bool = _on_off(_LESSON.iteration_embedding,
        "tell the block its step (Table 6)")
    rate: float = _option(_LESSON.rate, "the share of tokens meant to enter the loop", type=SHARE)
    rank: int = _option(_LESSON.rank, "LoRA's rank (Fig. 5)", type=_number(int, 1, 1024))
    insert: int = _option(_LESSON.insert,
        "the block that recurs, counted from the last (Fig. 6)", type=COUNT)

    # Flags are positional arguments too, so new ones go at the end
    mirror: bool = _option(True, "off, where left and right are different classes", "task",
                           type=_switch, metavar="on|off")
    pick: str = _option("random", "the order in which shots are taken: the papers' random one, "
                        "or the most typical images first", "task", choices=["random", "typical"])
    negatives: int = _option(0, "images with no finding to add to the shots", "task",
                             type=_number(int, 0))
    format: str | None = _option(None, "the form of the annotations, in place of the one "
                                 "recognised; `data.py --help` lists them", "task", type=str.lower)
    plane: str = _option("axial", "how a volume is cut into slices", "task",
                         choices=["axial", "coronal", "sagittal"])
    window: str | None = _option(None, "for CT: lung, abdomen, bone, brain or LEVEL,WIDTH", "task")
    calibrate: str | None = _option(None, "with --resume: refit a task's threshold on this "
                                    "labelled folder", "command", metavar="FOLDER")
    sensitivity: float | None = _option(None, "with --calibrate: the share of findings to catch "
                                        "(default: the best F1)", "command", type=SHARE)
    cache: str | None = _option(None, "keep frozen features here between runs; they derive from "
                                "your images, so guard it as you do those", "command",
                                metavar="DIR")
    cache_gb: float = _option(20, "the most that --cache may hold", "command", type=POSITIVE)
    routing_height: float | None = _option(None, "the share of the blocks below the layer that "
                                           "routing reads (default: 0.5; classification 0.75; "
                                           "papers: 1)", type=SHARE)
    quantize: bool = _on_off(False, "let --precision auto take int8 on a CPU without bf16 "
                             "(default: on for idpa+)")
    projection_rank: int = _option(_LESSON.projection_rank,
        "the rank of what CCPKI's W_k and W_v learn; 0 is full", type=_number(int, 0, 1024))
    pooling: str = _option(_LESSON.pooling, "how the head weights the patches",
                           choices=["gate", "mean"])
    refit: bool = _on_off(_LESSON.refit, "fit the head again when the expert is trained")
    corner: bool = _on_off(False, "give a small image the pretrained positions of a large one's "
                           "corner, in place of resampled ones")
    look_twice: bool = _on_off(False, "idpa+: outline more coarsely, then the best boxes again, "
                               "enlarged; it needs --outlines on")
    lean: bool = _on_off(True, "idpa+: skip unpromising tiles, and with very few shots also the "
                         "mirror image and fine outlines")


class Options(_Flags, lesson.Options):
    """Every flag's value. It serves wherever the lesson's Options do."""


# A kind's defaults, over the fields' own.
DEFAULTS: dict[str, dict[str, Any]] = {
    "detection": {"method": "idpa", "size": _LESSON.size, "layers": _LESSON.layers},
    "classification": {"method": "tore", "size": 224, "layers": 2, "tune_blocks": 2,
                       "epochs": 1, "batch": 4, "views_per_image": 2, "min_views": 12,
                       "max_views": 1000, "zoom": 1.15},
}
GROUPS = {  # of --help
    "to begin with": "tasks data shot method out resume seed backbone",
    "changing a run": "overwrite replace remove calibrate sensitivity",
    "reading your data": "format names image_column label_column plane window mirror group_by",
    "choosing images": "pick negatives eval_split imbalance max_test examples",
    "the machine": "device precision quantize weights cache cache_gb cache_mb",
    "the model": "size layers tune_blocks vocabulary keys directions routing_height",
    "training": "recipe lr epochs batch views_per_image min_views max_views zoom rows",
    "iDPA": "ipg dpa transfer sites gamma instances prompt_length context scale "
            "projection_rank",
    "idpa+": "corner example_queries collage lora tiles voting outlines lean look_twice",
    "ToRe": "max_depth gate iteration_embedding rate rank insert pooling refit",
}
# fmt: on


def in_scope(scope: str) -> list[str]:
    return [option.name for option in fields(Options) if option.metadata["scope"] == scope]


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def completed(given: dict[str, Any], kind: Kind, method: Any) -> Options:
    """The given options, then the recipe's, the method's, and the defaults for this kind."""
    values: dict[str, Any] = DEFAULTS[kind] | {
        "vocabulary": "routed" if method.isolated else "seen"
    }
    values |= {"lr": method.lr[kind]} | method.defaults
    pretrained = given.get("backbone", "pretrained") == "pretrained"
    if not pretrained:
        values["size"] = 128
    tunes = kind == "detection" and issubclass(method, Sequential | Single)
    if tunes and given.get("backbone") == "tiny":  # its weights know less, and must move further
        values["lr"] = round(10 * values["lr"], 9)
    if given.get("recipe") == "paper":  # both papers route by one key, on the last layer
        values |= {"keys": 1, "directions": 0, "routing_height": 1.0}
        values |= {"tune_blocks": 12 if pretrained else 6}
    if given.get("recipe") == "paper" and kind == "detection":  # ToRe's schedule is not known
        shot = given.get("shot")
        values |= {"epochs": 5, "views_per_image": 1, "min_views": 1, "lr": method.paper_lr}
        values |= {"batch": 1 if shot else 4, "instances": shot or 1000, "layers": 6}
        values |= {"vocabulary": "seen"}
    options = Options(**values | given)
    if options.vocabulary == "routed" and not method.isolated:
        raise InputError(f"--vocabulary routed: {options.method} shares weights, so it needs seen")
    if options.context == "other-layer" and options.layers == 1:
        raise InputError("--context other-layer needs --layers 2 or more")
    return replace(options, names=tuple(options.names))


def parse(argv: list[str] | None, epilog: str = "") -> dict[str, Any]:
    """Only the options that were given. `seed` and `method` are still comma-separated text."""
    parser = Parser(
        description="Learn medical imaging tasks one after another, and score them all.",
        usage="%(prog)s --tasks TASKS [options]",
        epilog=epilog,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    known = {option.name: option for option in fields(Options)}
    for title, names in GROUPS.items():
        group = parser.add_argument_group(title)
        for option in map(known.__getitem__, names.split()):
            text, default = option.metadata["help"], option.default
            if default and "(default" not in text:
                other = DEFAULTS["classification"].get(option.name)
                text += f" (default: {'on' if default is True else default}"
                text += f"; classification {other})" if other else ")"
            group.add_argument(
                flag(option.name), help=text.replace("%", "%%"), **option.metadata["argument"]
            )
    return vars(parser.parse_args(argv))


def from_keywords(keywords: dict[str, Any]) -> dict[str, Any]:
    """Options given in Python, checked as their flags would be. None means the default."""
    known, argv = {option.name: option for option in fields(Options)}, []
    for name, value in keywords.items():
        if name not in known:
            raise InputError(f"no option is named {name!r}; `python train.py --help` lists them")
        if value is None or isinstance(value, type):
            continue
        if known[name].metadata["argument"].get("action") == "store_true":
            argv += [flag(name)] * bool(value)
        elif name == "names":
            pairs = map("=".join, value.items()) if isinstance(value, dict) else value
            argv += [f"--names={pair}" for pair in ([value] if isinstance(value, str) else pairs)]
        elif isinstance(value, bool):
            argv.append(f"{flag(name)}={'on' if value else 'off'}")
        else:
            parts = value if isinstance(value, list | tuple) else [value]
            argv.append(f"{flag(name)}={','.join(map(str, parts))}")
    return parse(argv) | {k: v for k, v in keywords.items() if isinstance(v, type)}
