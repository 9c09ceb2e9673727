"""From a method's answers to the scores in results.json. The formulas are in metrics.py."""

from collections.abc import Callable
from typing import Any

import numpy as np

import metrics
from data import Answer, Prediction, Sample, Task

MAIN_SCORE = {"detection": "AP", "classification": "ACC"}  # what the matrix holds


def shown(prediction: Prediction, threshold: float | None = None) -> Prediction:
    """The boxes worth showing: those above a threshold, or by default, near the image's best."""
    if threshold is None:
        threshold = max(0.15, 0.6 * float(prediction.scores.max()))
    keep = prediction.scores >= threshold
    boxes = None if prediction.boxes is None else prediction.boxes[keep]
    return prediction._replace(
        labels=prediction.labels[keep], scores=prediction.scores[keep], boxes=boxes
    )


def decided(prediction: Prediction, multilabel: bool) -> Prediction:
    """A classifier's verdict: its best class, or every class more likely than not."""
    if multilabel:
        return shown(prediction, 0.5)
    return prediction._replace(labels=prediction.labels[:1], scores=prediction.scores[:1])


def pixel_boxes(prediction: Prediction, sample: Sample) -> np.ndarray:
    assert prediction.boxes is not None
    return prediction.boxes.double().numpy() * (sample.size * 2)


def score(task: Task, answers: list[Answer]) -> dict[str, Any]:
    return metrics.score(task, answers) | details(task, answers)


def details(
    task: Task, answers: list[Answer], shown: Callable[[Prediction], Prediction] = shown
) -> dict[str, Any]:
    """What results.json holds of a task besides the papers' scores."""
    predictions = [answer.prediction for answer in answers]
    if task.kind == "detection":
        alarms = [len(shown(p).labels) for s, p in zip(task.test, predictions) if not s.labels]
        return {"false_positives_per_empty_image": float(np.mean(alarms)) if alarms else None}
    lists = {
        "truth": [list(sample.labels) for sample in task.test],
        "predicted": [metrics.verdict(task, p) for p in predictions],
    }
    truth, predicted = (metrics.label_rows(rows, len(task.classes)) for rows in lists.values())
    recall = {"recall": dict(zip(task.classes, metrics.class_recall(truth, predicted)))}
    depths = _depths(task.test, predictions) if predictions[0].trace is not None else {}
    return recall | depths | lists


def correct(task: Task, samples: list[Sample], answers: list[Answer]) -> list[bool]:
    verdicts = (metrics.verdict(task, answer.prediction) for answer in answers)
    return [set(s.labels) == set(verdict) for s, verdict in zip(samples, verdicts)]


def _depths(samples: list[Sample], predictions: list[Prediction]) -> dict[str, Any]:
    """ToRe's Table 9 and, where lesions are marked, as on phantoms, the depth spent on them."""
    depth = np.stack([p.trace.active.sum(0).numpy() for p in predictions])  # [images, L]
    grid = round(depth.shape[1] ** 0.5)
    lesion = np.zeros((len(samples), grid, grid), bool)
    for marked, sample in zip(lesion, samples):
        for x0, y0, x1, y1 in (grid * sample.boxes / (sample.size * 2)).clip(0, grid).astype(int):
            marked[y0 : y1 + 1, x0 : x1 + 1] = True
    on_lesion = lesion.reshape(depth.shape)
    everywhere, selected = metrics.mean_depth(depth)
    return {
        "depth": everywhere,
        "depth_selected": selected,
        "recurring": 100 * float((depth > 0).mean()),
        "depth_on_lesions": float(depth[on_lesion].mean()) if lesion.any() else None,
        "depth_off_lesions": float(depth[~on_lesion].mean()) if lesion.any() else None,
    }


def summary(kind: str, matrix: metrics.Matrix, scores: list[dict[str, Any]]) -> dict[str, Any]:
    """The headline figures, over the tasks that could be scored."""

    def mean(name: str) -> float | None:
        values = [task[name] for task in scores if task.get(name) is not None]
        return float(np.mean(values)) if values else None

    if kind == "classification":
        names = ["ACC", "F1", "BAcc", "MCC", "depth", "depth_selected", "recurring"]
        names += ["depth_on_lesions", "depth_off_lesions"]
        return {name: mean(name) for name in names} | {"Forgetting": metrics.forgetting(matrix)}
    return {
        "FAP": metrics.final_average(matrix),
        "CAP": metrics.cumulative_average(matrix),
        "FFP": metrics.final_forgetting(matrix),
        "FAP50": mean("AP50"),
        "FAP75": mean("AP75"),
    }
