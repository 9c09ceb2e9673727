"""From a run's record to results.json, and how its test images were routed."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import metrics
from continual import Method, answer
from data import Answer
from support.run import scoring, store
from support.run.store import Record
from trunk import Trunk


def write(folder: Path, record: Record, method: Method) -> Record:
    """Returns what the file holds. docs/format.md explains each key."""
    names = [task["name"] for task in record["tasks"]]
    scores = {name: found for name, found in zip(names, record["scores"]) if found}
    summary = scoring.summary(record["kind"], record["matrix"], list(scores.values()))
    if method.at_once or method.options.rows == "ends":
        summary |= {name: None for name in ("CAP", "Forgetting") if name in summary}
    stored_bytes = sum(tensor.nbytes for tensor in store.learned(method).values())
    results = {
        "format_version": store.FORMAT_VERSION,
        "kind": record["kind"],
        "settings": record["settings"],
        "bound": method.told_task or method.at_once,
        "tasks": names,
        "source": {task["name"]: task["source"] for task in record["tasks"]},
        "task_settings": {task["name"]: task["origin"]["options"] for task in record["tasks"]},
        "covers": [name for name, cell in zip(names, record["matrix"][-1]) if cell is not None],
        **summary,
        "routing_accuracy": None,
        **record["routing"],
        "matrix": record["matrix"],
        "trainable_parameters": max(cost["parameters"] for cost in record["cost"]),
        "stored_bytes_per_task": round(stored_bytes / len(names)),
        "training_seconds": sum(cost["seconds"] for cost in record["cost"]),
        "scores": scores,
        "operating_points": {
            name: {key: value for key, value in point.items() if key not in store.IMAGE_LISTS}
            for name, point in record["operating_points"].items()
        },
    }
    for name in ("zero_shot", "losses", "versions"):  # a task stored in format 1 has none
        results[name] = {task: cost.get(name) for task, cost in zip(names, record["cost"])}
    text = json.dumps(results, indent=1)
    store.write(folder / store.RESULTS, text.encode())
    return json.loads(text)


def routing(
    method: Method, answers: dict[int, list[Answer]], trunk: Trunk, memo: dict[Any, Any]
) -> Record:
    if not method.routes or method.told_task:
        return {}
    true = [i for i, found in answers.items() for _ in found]
    routed = [each.task for found in answers.values() for each in found]
    confusion = metrics.confusion(true, routed, len(method.tasks))
    figures: Record = {
        "routing_accuracy": metrics.routing_accuracy(confusion),
        "routing_confusion": confusion.tolist(),
    }
    if method.tasks[0].kind == "classification" and true != routed:  # ToRe's Table 8
        as_routed, if_told = [], []
        for i, found in answers.items():
            task = method.tasks[i]
            lost = [(s, each) for s, each in zip(task.test, found) if each.task != i]
            samples = [sample for sample, _ in lost]
            told = list(answer(method, samples, trunk, i, memo))
            as_routed += scoring.correct(task, samples, [each for _, each in lost])
            if_told += scoring.correct(task, samples, told)
        figures["misrouted"] = {
            "images": len(as_routed),
            "ACC_predicted_route": 100 * float(np.mean(as_routed)),
            "ACC_true_route": 100 * float(np.mean(if_told)),
        }
    return figures


def lookalikes(method: Method, lost: list[list[int]], new: int) -> Iterator[tuple[str, str]]:
    """Pairs of tasks that took each other's test images, from task `new` on, and how it shows.

    Keys speak only for a task that has no test images: they are close more often than confused.
    """
    tasks = method.tasks
    for i, j in zip(*np.tril(np.add(lost, np.transpose(lost)), -1).nonzero()):
        if i >= new:
            sign = f"{lost[i][j] + lost[j][i]} of their test images went to the other"
            yield f"{tasks[i].name} looks like {tasks[j].name}", sign
    untested = [task.name for task in tasks[:-1] if not task.test]
    if alike := [name for name in untested and method.crowded() if name in untested]:
        yield f"{tasks[-1].name} looks like {', '.join(alike)}", "may take some of those images"
