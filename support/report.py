"""What a run prints and draws."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

import metrics
from continual import Method, answer
from data import Prediction, Task, View
from support import plots, scoring
from support.benchmarks import PAPER_NAMES
from support.cache import Trunk
from support.samples import Sample
from support.store import Record
from transformer import Hooks

HEADLINE = {
    "detection": ["FAP", "CAP", "FFP"],
    "classification": ["ACC", "F1", "BAcc", "MCC", "Forgetting"],
}


def number(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}"


def markdown(rows: Sequence[Sequence[str]]) -> str:
    """A table that reads well in a console too. The first row is the header."""
    cells = [[" ".join(cell.split()).replace("|", "\\|") for cell in row] for row in rows]
    widths = [max(3, *map(len, column)) for column in zip(*cells)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in cells)


def source(results: Record) -> str:
    return "phantom data" if "phantom" in results["source"].values() else "real data"


def columns(results: Record) -> list[str]:
    """The tasks in the order of the paper's tables, if they are its tasks."""
    tasks = results["tasks"]
    return list(PAPER_NAMES) if set(tasks) == set(PAPER_NAMES) else tasks


def announce(method: Method, tasks: list[Task], trunk: Trunk) -> None:
    options, model = method.options, trunk.model
    precision = "bf16" if model.vit.embed.weight.dtype == torch.bfloat16 else "fp32"
    print(
        f"{options.method} on {len(tasks)} {tasks[0].source} {tasks[0].kind} "
        f"task{'s' * (len(tasks) > 1)}, seed {options.seed}, {options.backbone} backbone, "
        f"{options.size} px, {precision} on {model.device.type}"
    )
    if tasks[0].source == "phantom":
        print("Phantoms are drawn, not real: these scores say nothing about patients.")
    if method.notice:
        print(f"{options.method}: {method.notice}")


def progress_line(record: Record, total: int) -> None:
    row, name = record["matrix"][-1], record["tasks"][-1]["name"]
    score = f"{scoring.MAIN_SCORE[record['kind']]} {number(row[-1]):>6}"
    print(f"[{len(row):>2}/{total}] {name:<18} {score}", flush=True)


def closing_table(results: Record) -> str:
    """In the form of iDPA's Table 1 or ToRe's Table 2."""
    tasks, headline = columns(results), HEADLINE[results["kind"]]
    final = dict(zip(results["tasks"], results["matrix"][-1]))
    name = results["settings"]["method"] + (" (bound)" if results["bound"] else "")
    row = [name, *(number(final[t]) for t in tasks), *(number(results[h]) for h in headline)]
    lines = [markdown([[source(results), *tasks, *headline], row]), ""]
    if gone := [task for task in results["tasks"] if task not in results["covers"]]:
        covered = ", ".join(results["covers"]) or "no task"
        lines.append(
            f"The summary covers {covered}; there are no test images for {', '.join(gone)}."
        )
    if results["routing_accuracy"] is not None:
        lines.append(
            f"Routing: {results['routing_accuracy']:.1f}% of test images found their task."
        )
    if lost := results.get("misrouted"):
        lines.append(
            f"Accuracy on the {lost['images']} misrouted: {lost['ACC_predicted_route']:.1f}, "
            f"and {lost['ACC_true_route']:.1f} if told their task."
        )
    if results.get("depth") is not None:
        lines.append(
            f"{results['recurring']:.0f}% of tokens recur. Mean depth: {results['depth']:.2f} "
            f"over all tokens, {number(results['depth_selected'])} over those."
        )
    for task, scores in results["scores"].items():
        if (count := scores.get("false_positives_per_empty_image")) is not None:
            lines.append(f"{task}: {count:.2f} false positives per test image without boxes.")
    return "\n".join(lines)


def figures(folder: Path, results: Record, method: Method, trunk: Trunk) -> None:
    tasks, matrix, name = results["tasks"], results["matrix"], results["settings"]["method"]
    score, note = scoring.MAIN_SCORE[results["kind"]], source(results)
    plots.matrix(folder / "matrix.png", matrix, tasks, score, note)
    plots.curves(folder / "curve.png", {name: curve(results)}, score, note)
    if "routing_confusion" in results:
        plots.routing(folder / "routing.png", np.array(results["routing_confusion"]), tasks, note)
    if results["kind"] == "classification":
        f1 = [results["scores"].get(task, {}).get("F1") for task in tasks]
        plots.bars(folder / "f1.png", {name: f1}, tasks, "macro-F1", note)
    for picture in ("examples.png", "depth.png"):  # they may show a task that has been removed
        (folder / picture).unlink(missing_ok=True)
    if method.options.examples or note == "phantom data":
        _examples(folder, method, trunk, note)


def curve(results: Record) -> list[float | None]:
    """Fig. 4. Where only the diagonal was scored, there is no mean to draw."""
    means = metrics.learning_curve(results["matrix"])
    return means if results["settings"]["rows"] == "all" else [None] * (len(means) - 1) + means[-1:]


def spelling(tasks: Sequence[Task], routed: int) -> dict[str, str]:
    """The model's name for a class -> the data's, preferring the routed task's."""
    return {n: c for task in [*tasks, tasks[routed]] for n, c in zip(task.names, task.classes)}


def marks(prediction: Prediction, sample: Sample, labels: dict[str, str]) -> list[plots.Mark]:
    names = [labels[prediction.names[label]] for label in prediction.labels.tolist()]
    boxes = scoring.pixel_boxes(prediction, sample).tolist()
    return list(zip(boxes, names, prediction.scores.tolist()))


def depth_maps(prediction: Prediction) -> tuple[np.ndarray, np.ndarray]:
    K, L = prediction.trace.active.shape
    active, gate = (part.view(K, round(L**0.5), -1).numpy() for part in prediction.trace)
    return active > 0.5, gate


@torch.no_grad()
def _examples(folder: Path, method: Method, trunk: Trunk, note: str) -> None:
    """Each task's first labelled test image: iDPA's Fig. 7, or ToRe's Fig. 8."""
    model, boxes, depths = trunk.model, [], []
    for i, task in enumerate(method.tasks):
        for sample in [s for s in task.test if len(s.boxes)][:1] or task.test[:1]:
            (ours,) = answer(method, [sample], trunk, i if method.told_task else None)
            if ours.prediction.trace is not None:
                depths.append((task.name, sample.load(), *depth_maps(ours.prediction)))
            if task.kind == "detection":
                batch, labels = (
                    trunk([View(sample, method.options.size)]),
                    spelling(method.tasks, i),
                )
                frozen = model(batch.features, model.new_classes()(task.names), Hooks())
                (before,) = model.decode(frozen, task.names, False)
                truth = [
                    (b.tolist(), task.classes[c], None) for b, c in zip(sample.boxes, sample.labels)
                ]
                panels: dict[str, list] = {
                    "truth": truth,  # zero-shot scores are low, so show its best few whatever they are
                    "zero-shot": marks(before, sample, labels)[: len(truth)],
                    method.options.method: marks(scoring.shown(ours.prediction), sample, labels),
                }
                boxes.append((task.name, sample.load(), panels))
    if boxes:
        plots.examples(folder / "examples.png", boxes, note)
    if depths:
        plots.depth(folder / "depth.png", depths, note)
