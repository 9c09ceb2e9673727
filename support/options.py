"""Every option, explained once. The command line and `--help` are made from this dataclass."""

import argparse
import math
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import Any, NoReturn

from support.samples import InputError, Kind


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


COUNT, POSITIVE, SHARE = _number(int, 1), _number(float, 1e-9), _number(float, 0, 1)
UNSET: Any = None  # filled in by `completed`, from DEFAULTS or the method


# fmt: off
@dataclass(frozen=True)
class Options:
    # What to learn, and where to keep it
    tasks: str = _option("", "a benchmark (odinm13, polyp4, dr, amd, multilabel), or a,b,c: "
                         "folders, or task names under --data", "command")
    data: str | None = _option(None, "the folder that holds the tasks; without it, benchmarks "
                               "run on drawn phantoms", "command")
    method: str = _option(UNSET, "one method, or a,b,c to compare them; a:lr=0.01 sets an "
                          "option for one entry (default: idpa, or tore for classification)")
    seed: int = _option(0, "fixes the task order, shots and views; 0,5,10 runs each")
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
    device: str = _option("auto", "auto is CUDA if present, else the CPU", "command",
                          choices=["auto", "cpu", "cuda"])
    precision: str = _option("auto", "auto is bf16 where the hardware has it", "command",
                             choices=["auto", "fp32", "bf16"])
    cache_mb: int = _option(1024, "memory for cached features; more go to a temporary file",
                            "command", type=_number(int, 0))
    weights: str | None = _option(None, "a folder of OWL-ViT or DINOv2 weights, in place of the "
                                  "download", "command")

    # The model
    backbone: str = _option("pretrained", "tiny is pretrained on the spot and downloads nothing; "
                            "random is tiny untrained", choices=["pretrained", "tiny", "random"])
    size: int = _option(UNSET, "image side in pixels (iDPA: 1024)", type=_number(int, 32, 2048))
    layers: int = _option(UNSET, "top blocks that take prompts or LoRA (iDPA: 6)", type=COUNT)
    tune_blocks: int = _option(UNSET, "top blocks that weight-tuning methods train (papers: all "
                               "12)", type=COUNT)
    vocabulary: str = _option(UNSET, "score the routed task's names, or all names so far (iDPA: "
                              "seen; default: routed if each task has its own expert)",
                              choices=["routed", "seen"])
    keys: int = _option(4, "routing keys per task (papers: 1)", type=COUNT)
    directions: int = _option(32, "directions of a task's own variety that the router forgives "
                              "(papers: 0)", type=_number(int, 0))

    # Training, alike for all methods
    recipe: str = _option("ours", "paper sets iDPA's Appendix B: epochs, rates, M, six layers",
                          choices=["ours", "paper"])
    lr: float = _option(UNSET, "learning rate (default: the method's; iDPA: 0.01)", type=POSITIVE)
    epochs: float = _option(UNSET, "passes over the views; the rate falls tenfold after 60% "
                            "(iDPA: 5)", type=_number(float, 0))
    batch: int = _option(UNSET, "views per step (iDPA: 1, or 4 on full data)", type=COUNT)
    views_per_image: int = _option(UNSET, "augmented views of each image", type=COUNT)
    min_views: int = _option(UNSET, "at least this many views a task", type=COUNT)
    max_views: int = _option(UNSET, "at most this many, or one per image", type=COUNT)
    zoom: float = _option(UNSET, "views span 1/zoom to zoom of the image", type=_number(float, 1))
    rows: str = _option("all", "ends fills only the matrix's diagonal and last row, which is "
                        "enough for FAP and FFP", choices=["all", "ends"])

    # iDPA and its ablations
    ipg: bool = _on_off(True, "generate the prompts from instances (Table 4)")
    dpa: bool = _on_off(True, "decouple the prompt attention (Table 4)")
    transfer: bool = _on_off(True, "hand CCPKI's weights to the next task (Table 4)")
    sites: str = _option("f", "where prompts go: any of v, t and f (Table 5)", type=_sites)
    gamma: float = _option(1.3, "enlarges each side of a box (Table 7)", type=POSITIVE)
    instances: int = _option(1000, "M, instances per class (iDPA: k at k shots)", type=COUNT)
    prompt_length: int = _option(10, "l, prompts per attention (Fig. 5)", type=COUNT)
    context: str = _option("instances", "what IPG reads (Fig. 5)",
                           choices=["instances", "other-layer", "images", "noise"])
    scale: str = _option("channel", "the form of DPA's lambda (Fig. 5)",
                         choices=["channel", "scalar", "gate", "constant"])

    # What idpa+ adds
    example_queries: bool = _on_off(True, "idpa+: move class vectors towards the labelled objects")
    collage: bool = _on_off(True, "idpa+: paste objects and vary colours in training views")
    lora: bool = _on_off(True, "idpa+: add a LoRA to the top blocks")
    tiles: bool = _on_off(True, "idpa+: look closer when a task's boxes are small")
    voting: bool = _on_off(True, "idpa+: merge boxes by vote, over the image and its mirror image")
    outlines: bool = _on_off(True, "idpa+: move edges and scores by a map from DINOv2's finer "
                             "patches")

    # ToRe and its ablations
    max_depth: int = _option(3, "K_max, recursion steps (Table 7)", type=COUNT)
    gate: str = _option("learned", "off lets every token recur (Table 6); random is the control",
                        choices=["learned", "off", "random"])
    iteration_embedding: bool = _on_off(True, "tell the block its step (Table 6)")
    rate: float = _option(0.5, "the share of tokens meant to enter the loop", type=SHARE)
    rank: int = _option(8, "LoRA's rank (Fig. 5)", type=COUNT)
    insert: int = _option(2, "the block that recurs, counted from the last (Fig. 6)", type=COUNT)


DEFAULTS: dict[str, dict[str, Any]] = {
    "detection": {"method": "idpa", "size": 512, "layers": 3, "tune_blocks": 3,
                  "epochs": 3.5, "batch": 1, "views_per_image": 4, "min_views": 12,
                  "max_views": 100, "zoom": 1.57},
    "classification": {"method": "tore", "size": 224, "layers": 2, "tune_blocks": 2,
                       "epochs": 1, "batch": 4, "views_per_image": 2, "min_views": 12,
                       "max_views": 1000, "zoom": 1.15},
}
# fmt: on


def in_scope(scope: str) -> list[str]:
    return [option.name for option in fields(Options) if option.metadata["scope"] == scope]


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def completed(given: dict[str, Any], kind: Kind, method: Any) -> Options:
    """The given options, then the recipe's, the method's, and the defaults for this kind."""
    values = DEFAULTS[kind].copy()
    values |= {"vocabulary": "routed" if method.isolated else "seen"}
    values |= {"lr": method.lr[kind]} | method.defaults
    if given.get("backbone", "pretrained") != "pretrained":
        values["size"] = 128
    if given.get("recipe") == "paper":
        shot = given.get("shot")
        values |= {"epochs": 5, "views_per_image": 1, "min_views": 1, "lr": method.paper_lr}
        values |= {"batch": 1 if shot else 4, "instances": shot or 1000, "layers": 6}
        values |= {"keys": 1, "directions": 0}
        values |= {"vocabulary": "seen", "tune_blocks": 12 if values["size"] > 128 else 6}
    options = Options(**values | given)
    if options.vocabulary == "routed" and not method.isolated:
        raise InputError(f"--vocabulary routed: {options.method} shares weights, so it needs seen")
    if options.context == "other-layer" and options.layers == 1:
        raise InputError("--context other-layer needs --layers 2 or more")
    return replace(options, names=tuple(options.names))


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(message)


def parse(argv: list[str] | None, epilog: str = "") -> dict[str, Any]:
    """Only the options that were given. `seed` and `method` are still comma-separated text."""
    parser = Parser(
        description="Learn medical imaging tasks one after another, and score them all.",
        epilog=epilog,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    for option in fields(Options):
        text, default = option.metadata["help"], option.default
        if option.name in DEFAULTS["detection"] and option.name != "method":
            first, second = (values[option.name] for values in DEFAULTS.values())
            text += f" (default: {first}; classification {second})"
        elif default:
            text += f" (default: {'on' if default is True else default})"
        parser.add_argument(
            flag(option.name), help=text.replace("%", "%%"), **option.metadata["argument"]
        )
    return vars(parser.parse_args(argv))
