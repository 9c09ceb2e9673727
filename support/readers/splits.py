"""Which images train, and which are scored.

Scoring uses the test split, else val. With neither, a fifth of the images are held out. They are
held out by patient where file names tell patients apart, since two images of one patient on both
sides flatter the score.
"""

import hashlib
import re
from collections import Counter, defaultdict
from pathlib import PurePosixPath

from data import Dataset, InputError, Sample
from support.readers.listing import some, split_named

_HELD_OUT = 0.2


def train_and_test(
    dataset: Dataset, *, seed: int, eval_split: str | None, group_by: str | None
) -> tuple[list[Sample], list[Sample]]:
    """Both sorted by name. What the user should know is appended to `dataset.warnings`."""
    splits = dataset.splits
    patients = _patients(dataset, group_by) if group_by else {}
    scored = split_named(eval_split) if eval_split else "test" if "test" in splits else "val"
    if eval_split and scored not in splits:
        raise InputError(f"--eval-split {eval_split}: the labelled splits are {', '.join(splits)}")
    if len(splits) == 1:
        train, test = _hold_out(next(iter(splits.values())), seed, patients)
        notes = [_describe(train, test, bool(patients))]
    else:
        trained = "train" if "train" in splits else "val"
        if scored == trained:
            raise InputError(f"--eval-split {eval_split}: that split is the one trained on")
        train, test = splits[trained], splits[scored or "test"]
        notes = [] if trained == "train" else ["there is no train split, so val is trained on"]

    digests = {sample.digest for sample in train}
    if twins := [sample.name for sample in test if sample.digest in digests]:
        notes.append(f"test images that are also training images: {some(twins)}")
    if patients and (
        both := sorted({patients[s.name] for s in train} & {patients[s.name] for s in test})
    ):
        notes.append(f"patients in both training and test: {some(both)}")
    learned = {label for sample in train for label in sample.labels}
    if unseen := [name for i, name in enumerate(dataset.classes) if i not in learned]:
        notes.append(f"classes with no training image: {some(unseen)}")
    dataset.warnings += [note for note in notes if note not in dataset.warnings]
    return list(train), list(test)


def _patients(dataset: Dataset, group_by: str) -> dict[str, str]:
    """Image name -> the pattern's first group, or its whole match, in the file name or path."""
    try:
        pattern = re.compile(group_by)
    except re.error as error:
        raise InputError(f"--group-by {group_by}: not a regular expression ({error})") from None
    patients = {}
    for name in (sample.name for samples in dataset.splits.values() for sample in samples):
        match = pattern.search(name if "/" in group_by else PurePosixPath(name).name)
        match = match or pattern.search(name)
        if not match or not (patient := match[min(1, pattern.groups)]):
            raise InputError(f"{name}: --group-by {group_by} finds no patient in this name")
        patients[name] = patient
    return patients


def _hold_out(
    samples: list[Sample], seed: int, patients: dict[str, str]
) -> tuple[list[Sample], list[Sample]]:
    groups = defaultdict(list)  # without patients, copies of one image stay together
    for sample in samples:
        groups[patients.get(sample.name, sample.digest)].append(sample)
    if patients and len(groups) == 1 < len(samples):
        raise InputError(f"--group-by finds one patient, {next(iter(groups))!r}, in all the names")
    # -1 stands for "no label", so that negatives are shared out like a class.
    classes = {key: {c for s in group for c in s.labels or (-1,)} for key, group in groups.items()}
    total = Counter(c for found in classes.values() for c in found)
    strata = defaultdict(list)  # by rarest class, in a seeded order that is the same everywhere
    for key in sorted(groups, key=lambda key: hashlib.sha256(f"{seed} {key!a}".encode()).digest()):
        strata[min(classes[key], key=lambda c: (total[c], c))].append(key)

    left, held = total.copy(), set()
    for stratum, keys in sorted(strata.items()):
        for key in keys[: max(stratum >= 0, round(_HELD_OUT * len(keys)))]:
            if all(left[c] > 1 for c in classes[key]):  # every class keeps a training image
                left.subtract(classes[key])
                held.update(groups[key])
    return [s for s in samples if s not in held], [s for s in samples if s in held]


def _describe(train: list[Sample], test: list[Sample], by_patient: bool) -> str:
    if not test:
        return "too few images to hold any out: all are trained on, and the task is not scored"
    done = f"no split to score on: held out {len(test)} of {len(train) + len(test)} images"
    if by_patient:
        return f"{done}, split by patient"
    return f"{done}, split by image; if a patient has several, give --group-by"
