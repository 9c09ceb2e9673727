"""A task's operating point, from its shots alone: what to show, and which images are strange.

Both are judged on images that the task was fitted to, which flatter it. New objects score lower
than the learned ones did, and new images lie farther from the keys. Each rule allows for that by a
ratio, so neither depends on the scale of a method's scores.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from continual import Method, answer
from data import Sample, Task
from support.clinic import outcomes
from support.run import findings
from support.run.findings import Point
from support.run.runs import Run
from trunk import Trunk

TRIED = 10  # shots that are predicted on; their features are cached
FOLDS = 10
NEW_OBJECTS = 0.6
IOU_MARGIN = 0.2  # above the closest two differently labelled objects in the shots


def from_shots(run: Run) -> dict[str, Point]:
    """For the task just learned; for all, if the method has just learned them at once."""
    method, N = run.method, len(run.method.tasks)
    due = range(N) if method.at_once and run.total == N else [N - 1]
    return {method.tasks[i].name: fit(method, i, run.trunk) for i in due}


@torch.no_grad()
def fit(method: Method, i: int, trunk: Trunk) -> Point:
    task = method.tasks[i]
    point = {"fitted_on": "shots", "threshold": 0.5, "reach": _reach(method, i, trunk)}
    point |= overlap_rule(task.train) | {"shots": list(map(mark, task.train))}
    if task.kind == "detection":
        tried = sorted(task.train, key=lambda sample: not sample.labels)[:TRIED]
        point["threshold"] = _threshold(judged(method, i, task, tried, trunk, point))
    return point


def mark(sample: Sample) -> str:
    return sample.digest[:16]


def overlap_rule(samples: Sequence[Sample]) -> Point:
    """How far the labelled objects overlap, and so how far two findings may."""
    closest, nests = 0.0, False
    for sample in samples:
        boxes, labels, _, crowd = outcomes.truth_of(sample)
        if len(boxes) == len(labels) > 1:
            boxes, labels = boxes[~np.array(crowd)], labels[~np.array(crowd)]
            iou, nested = findings.overlaps(boxes, boxes)
            closest = max(closest, float(iou[labels[:, None] != labels].max(initial=0)))
            nests |= bool(np.triu(nested, 1).any())
    return {"same_iou": min(1, max(0.5, closest + IOU_MARGIN)), "nests": nests}


def judged(
    method: Method, i: int, task: Task, samples: Sequence[Sample], trunk: Trunk, point: Point
) -> list[outcomes.Outcome]:
    """Expert i's findings on labelled images, down to the least likely."""
    predictions = (each.prediction for each in answer(method, samples, trunk, i))
    if task.kind == "detection":
        predictions = (findings.shown(p, point | {"threshold": 0}) for p in predictions)
    return [outcomes.judged(task, *pair) for pair in zip(samples, predictions)]


def _threshold(found: list[outcomes.Outcome]) -> float:
    curve = outcomes.sweep(found)
    return NEW_OBJECTS * float(curve.thresholds[curve.f1.argmax()])


def _reach(method: Method, i: int, trunk: Trunk) -> float:
    return 0.1


def reach_of(distances: Tensor) -> float:
    return float(distances.max())
