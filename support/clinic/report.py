"""predict.py --report: a run's answers on a labelled folder, as report.json and one page.

The images are routed and cut at the threshold as they would be in use. The run is only read.
"""

import argparse
import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

import metrics
from continual import progress
from data import InputError, Sample, Task
from support.backbones.cache import Trunk
from support.clinic import labelled, operating, outcomes, page, reading, scores
from support.clinic.answering import Answerer, Said
from support.clinic.arguments import READING, REPORT_FILES
from support.clinic.outcomes import Outcome
from support.clinic.reading import Item
from support.command import printable, warn
from support.files import write as write_file
from support.readers import splits
from support.readers.images import Scan
from support.readers.listing import some
from support.run import findings

Report = dict[str, Any]
NOTICE = "This is research software and not a medical device."
WORST = 6  # misses, and as many false alarms
CURVE_POINTS = 200


def write(answerer: Answerer, args: argparse.Namespace) -> str:
    """Returns what to print."""
    method, folder = answerer.method, args.images[0]
    given = {name: getattr(args, name) for name in READING}
    i, task, parts = labelled.read(folder, method, Trunk(method.model), answerer.routes[0], given)
    samples = list({s.name: s for part in parts.values() for s in part}.values())
    groups = splits.groups(samples, args.group_by)
    patients = [groups.get(sample.name) or sample.digest for sample in samples]
    said = list(progress(_said(answerer, samples), "scoring", len(samples)))

    point = answerer.points.get(task.name)
    warnings = list(_warnings(task, samples, said, point))
    if task.kind == "detection":
        limit = args.max_detections or metrics.MAX_DETECTIONS
        body = _detection(task, samples, said, answerer, patients, limit)
        warnings += _crowded(samples, said, limit)
    else:
        body = _classification(task, samples, said, answerer, patients)
    report = {"report": 1, "notice": NOTICE, "kind": task.kind, "task": task.name}
    report |= {"trained_on": task.source, "folder": str(folder), "images": len(samples)}
    report |= {"patients": len(set(patients)) if args.group_by or samples[0].group else None}
    report |= {"misrouted": sum(each.task is not method.tasks[i] for each in said)}
    report |= {"unfamiliar": sum(each.unfamiliar for each in said), "warnings": warnings} | body
    for warning in warnings:
        warn(warning)
    texts = json.dumps(report, indent=1), page.html(report, {s.name: s for s in samples})
    for name, text in zip(REPORT_FILES, texts):
        write_file(args.report / name, text.encode())
    lines = [f"{task.name}, on {len(samples)} images of {folder}, with 95% intervals"]
    lines += [f"  {name:<34} {value}" for name, value in page.headline(report)]
    return "\n".join(map(printable, [*lines, f"Saved in {args.report / REPORT_FILES[1]}"]))


def _said(answerer: Answerer, samples: list[Sample]) -> Iterator[Said]:
    route = answerer.routes[0]
    tasks = list(range(len(answerer.method.tasks))) if route is None else [route]
    items = (Item(Scan(), None, [(reading.decoded(sample), tasks)]) for sample in samples)
    for n, result in answerer.results(enumerate(items)):
        if isinstance(result, InputError):
            raise result
        yield result.said[0]._replace(sample=samples[n])  # so that the pixels are let go


def _warnings(
    task: Task, samples: list[Sample], said: list[Said], point: findings.Point | None
) -> Iterator[str]:
    if not point or point["shots"] is None:
        yield f"this run is too old to know {task.name}'s shots: make sure that none is scored here"
    uses = {"shots": "were among the shots", "calibrated_on": "were used to set the threshold"}
    for key, use in uses.items():
        known = set((point or {}).get(key) or ())
        if seen := [sample.name for sample in samples if operating.mark(sample) in known]:
            yield f"the scores are too kind, since these images {use}: {some(seen)}"
    if lost := [each.sample.name for each in said if each.task.name != task.name]:
        yield f"images that went to another task (--task prevents it): {some(lost)}"


def _crowded(samples: list[Sample], said: list[Said], limit: int) -> Iterator[str]:
    truth = map(outcomes.truth_of, samples)
    most = [np.bincount(t.labels[~np.array(t.crowd)]).max(initial=0) for t in truth]
    if over := [sample.name for sample, count in zip(samples, most) if count > limit]:
        yield (
            f"AP counts {limit} detections an image and class (--max-detections raises it), and "
            f"these have up to {max(most)} objects: {some(over)}"
        )
    elif over := [x.sample.name for x, n in zip(said, most) if n > len(x.prediction.labels)]:
        yield f"images with more objects than the method makes guesses: {some(over)}"


def _detection(
    task: Task,
    samples: list[Sample],
    said: list[Said],
    answerer: Answerer,
    patients: Sequence[str],
    limit: int,
) -> Report:
    truth = list(map(outcomes.truth_of, samples))
    guesses = [outcomes.boxes_of(task, each.sample, each.prediction) for each in said]
    kept = [answerer.kept(each).prediction for each in said]
    shown = [outcomes.judged(task, *pair) for pair in zip(samples, kept)]
    report = scores.with_intervals(scores.detection(task, truth, guesses, shown, limit), patients)

    point = answerer.points.get(task.name) if answerer.threshold is None else None
    report["operating_point"] |= {
        "threshold": point["threshold"] if point else answerer.threshold,
        "fitted_on": point["fitted_on"] if point else None,
    }
    for label, each in enumerate(report["classes"].values()):
        each["objects"] = sum(int(((t.labels == label) & ~np.array(t.crowd)).sum()) for t in truth)
        matches = (metrics.match_boxes(t, f, label, limit) for t, f in zip(truth, guesses))
        own = [Outcome(s, hit[:, 0], alarm[:, 0], hit[:0, 0], 0) for s, hit, alarm in matches]
        each["curve"] = _curve(outcomes.sweep(own)._replace(objects=each["objects"]))
    every = [each.prediction for each in said]
    if point:
        every = [findings.shown(prediction, point | {"threshold": 0}) for prediction in every]
    curve = outcomes.sweep([outcomes.judged(task, *pair) for pair in zip(samples, every)])
    misses, alarms = _worst(task, said, kept, shown)
    report |= {"max_detections": limit, "curve": _curve(curve)}
    return report | {"worst_misses": misses, "worst_false_alarms": alarms}


def _curve(curve: outcomes.Curve) -> dict[str, list[float]]:
    """Where the curve turns: at each new hit, and just before it."""
    steps = np.flatnonzero(np.diff(curve.hits, prepend=0))
    steps = steps[np.linspace(0, len(steps) - 1, min(len(steps), CURVE_POINTS)).astype(int)]
    at = np.union1d(steps, (steps - 1).clip(0))
    hits, alarms = curve.hits[at], curve.alarms[at]
    return {
        "threshold": curve.thresholds[at].tolist(),
        "sensitivity": (100 * hits / max(curve.objects, 1)).tolist(),
        "precision": (100 * hits / np.maximum(hits + alarms, 1)).tolist(),
        "false_positives_per_image": (alarms / curve.images).tolist(),
    }


def _worst(
    task: Task, said: list[Said], kept: list[Any], shown: list[Outcome]
) -> tuple[list[Report], list[Report]]:
    """Each image's worst: the miss that no guess came near, and the surest false alarm."""
    misses: list[Report] = []
    alarms: list[Report] = []
    for each, prediction, outcome in zip(said, kept, shown):
        sample, file = each.sample, {"file": each.sample.name}
        guesses = outcomes.boxes_of(task, sample, each.prediction)
        found = outcomes.boxes_of(task, sample, prediction).xyxy.round(2).tolist()
        if outcome.missed.any():
            on = findings.overlaps(sample.boxes, guesses.xyxy)[0] >= outcomes.HIT_IOU
            on &= np.array(sample.labels)[:, None] == guesses.labels
            best = (on * np.asarray(guesses.scores)).max(1, initial=0)  # per true object
            j = int(np.where(outcome.missed, best, np.inf).argmin())
            miss = {"label": task.classes[sample.labels[j]], "score": float(best[j])}
            misses.append(file | miss | {"box": sample.boxes[j].tolist(), "findings": found})
        if outcome.alarm.any():
            j = int(outcome.alarm.argmax())
            name = prediction.names[prediction.labels[j]]
            label = dict(zip(task.names, task.classes)).get(name, name)
            alarm = {"label": label, "score": float(outcome.scores[j])}
            alarms.append(file | alarm | {"box": found[j], "findings": found})
    misses.sort(key=lambda case: case["score"])
    return misses[:WORST], sorted(alarms, key=lambda case: -case["score"])[:WORST]


def _classification(
    task: Task, samples: list[Sample], said: list[Said], answerer: Answerer, patients: Sequence[str]
) -> Report:
    C = len(task.classes)
    kept = (metrics.own_labels(task, answerer.kept(each).prediction).tolist() for each in said)
    verdicts = metrics.label_rows([own if task.multilabel else own[:1] for own in kept], C)
    truth, probability = (
        metrics.label_rows([s.labels for s in samples], C),
        np.zeros((len(said), C)),
    )
    for row, each in zip(probability, said):
        own = metrics.own_labels(task, each.prediction)
        row[own[own >= 0]] = each.prediction.scores.numpy()[own >= 0]
    score = scores.classification(task, truth, verdicts, probability)
    report = scores.with_intervals(score, patients)
    for t, v, p, each in zip(truth.T, verdicts.T, probability.T, report["classes"].values()):
        each["images"] = int(t.sum())
        each["confusion"] = scores.confusion(np.c_[~t, t], np.c_[~v, v])[:, :2].tolist()
        curve = outcomes.sweep([Outcome(p, t, ~t, t[:0], int(t.sum()))])
        rates = _curve(curve._replace(images=max((~t).sum(), 1)))  # so alarms are per negative
        each["curve"] = {name: rates[name] for name in ("threshold", "sensitivity")}
        each["curve"]["specificity"] = [100 - 100 * x for x in rates["false_positives_per_image"]]
    table = scores.confusion(truth, verdicts)
    table = table if table[:, C].any() else table[:, :C]
    return report | {"confusion": None if task.multilabel else table.tolist()}
