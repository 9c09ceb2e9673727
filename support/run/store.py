"""The run folder. docs/format.md describes it.

One file, pool.safetensors, holds all that was learned and, in its header, the run's record. It is
replaced in one step after each task, so it is always whole. Everything else is made from it.
"""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, get_args

import filelock
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import Tensor

from continual import Method
from data import InputError, Kind, Task
from support.backbones.weights import as_trained
from support.files import partial_of, write
from support.options import Options, from_keywords, in_scope

FORMAT_VERSION = 3
POOL, RESULTS, LOCK = "pool.safetensors", "results.json", ".lock"
FIGURES = ["matrix.png", "curve.png", "routing.png", "f1.png", "examples.png", "depth.png"]
FIGURES += ["loss.png"]
_TASK_FIELDS = ["name", "kind", "source", "classes", "names", "multilabel", "origin", "mirror"]
# What a run did that was stored before these options existed, where that is not their default.
BEFORE: dict[str, Any] = {"quantize": False, "projection_rank": 8}
BEFORE |= {"pooling": "mean", "refit": False, "corner": False, "look_twice": False, "lean": False}
IMAGE_LISTS = ("shots", "calibrated_on")  # in an operating point: hashes, which results.json omits
Record = dict[str, Any]


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The system releases the lock when the process ends, so a killed run blocks nothing.

    A command that fails takes back the lock file and the empty folders that it made.
    """
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder}: --out must be a folder, and this is a file")
    made = [path for path in (folder / LOCK, folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / LOCK, timeout=0)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise InputError(f"{folder}: another run is writing to this folder") from None
    try:
        yield
    except BaseException:
        if os.name == "nt":
            lock.release()  # Windows cannot remove an open file
        for path in made:
            with suppress(OSError):
                (path.rmdir if path.is_dir() else path.unlink)()
        raise
    finally:
        lock.release()


def is_used(folder: Path) -> bool:
    return folder.is_dir() and any(not path.name.startswith(".") for path in folder.iterdir())


def clear_figures(folder: Path) -> None:
    """They would show a task that has been removed, or an overwritten run."""
    for name in FIGURES:
        (folder / name).unlink(missing_ok=True)
        partial_of(folder / name).unlink(missing_ok=True)


def learned(method: Method) -> dict[str, Tensor]:
    """A method's own tensors: all but the frozen backbone's."""
    frozen = {id(tensor) for tensor in method.model.state_dict(keep_vars=True).values()}
    return {k: v for k, v in method.state_dict(keep_vars=True).items() if id(v) not in frozen}


def describe(task: Task) -> Record:
    return {name: getattr(task, name) for name in _TASK_FIELDS}


def save_pool(folder: Path, method: Method, record: Record) -> None:
    tensors = {name: v.detach().cpu().contiguous() for name, v in learned(method).items()}
    header = {"format_version": str(FORMAT_VERSION), "record": json.dumps(record)}
    header["checksum"] = _checksum(header["record"], tensors)
    write(folder / POOL, save(tensors, header))


def _checksum(record: str, tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(record.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name}{tensor.dtype}{list(tensor.shape)}".encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def read_results(folder: Path) -> Record:
    """Empty if there are none to read: they can be made again from the pool."""
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads((folder / RESULTS).read_bytes()))
    return {}


def read_record(folder: Path) -> Record:
    path = folder / POOL
    try:
        _check_version(folder / RESULTS, read_results(folder).get("format_version", 1))
        if not path.is_file():
            cause = f"not a run folder; it has no {POOL}" if folder.exists() else "no such folder"
            raise InputError(f"{folder}: {cause}")
        with safe_open(path, "pt") as file:
            header = file.metadata()
        _check_version(path, header["format_version"])
        checked = header["format_version"] != "1" or "checksum" in header
        if checked and header["checksum"] != _checksum(header["record"], load_file(path)):
            raise ValueError("its checksum does not match")
        record = json.loads(header["record"])
        _check_record(record)
        return record
    except (SafetensorError, LookupError, TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{path}: truncated or damaged ({error})") from error


def _check_record(record: Any) -> None:
    """Format 1 has no checksum, so all that is used later is looked at now."""

    def require(holder: Any, **types: Any) -> None:
        for name, wanted in types.items():
            if not isinstance(holder[name], wanted):
                raise ValueError(f"the record's {name} is malformed")

    require(record, backbone=str, settings=dict, routing=dict, tasks=list)
    require(record, matrix=list, scores=list, cost=list)
    require(record["settings"], method=str, weights=str | None)
    N = len(record["tasks"])
    if not N or [len(row) for row in record["matrix"]] != list(range(1, N + 1)):
        raise ValueError("the record's matrix does not fit its tasks")
    for cell in (cell for row in record["matrix"] for cell in row):
        require({"matrix": cell}, matrix=float | int | None)
    for task, cost, found in zip(record["tasks"], record["cost"], record["scores"], strict=True):
        require(cost | {"scores": found}, parameters=int, seconds=float | int, scores=dict | None)
        require(task, name=str, source=str, classes=list, names=list, multilabel=bool)
        require(task["origin"], folder=str | None, phantom=str, options=dict, train=str, test=list)
        Task(**task), Options(**task["origin"]["options"])
        words = [word for pair in zip(task["classes"], task["names"], strict=True) for word in pair]
        known = record["kind"] == task["kind"] and task["kind"] in get_args(Kind)
        if not known or not words or not all(isinstance(word, str) for word in words):
            raise ValueError(f"the record's task {task['name']!r} is malformed")
    number = float | int
    for point in dict(record.get("operating_points", {})).values():
        require(point, threshold=number, reach=number, same_iou=number, nests=bool)
        require(point, fitted_on=str, shots=list | None)
    fixed = {name: record["settings"].get(name) for name in in_scope("run")}
    try:
        parsed = from_keywords(fixed | {"lr": fixed["lr"] or None, "seed": None})  # 0: untrained
    except InputError as error:
        raise ValueError(error) from error
    require(fixed, **{k: type(v) | int for k, v in parsed.items()})
    require(fixed, seed=int, lr=float | int)


def _check_version(path: Path, version: str | int) -> None:
    if int(version) > FORMAT_VERSION:
        raise InputError(
            f"{path}: format version {version} is newer than this release's {FORMAT_VERSION}; "
            "upgrade nanomedcl"
        )


def settings(record: Record) -> Record:
    """The options that are fixed for this run, and its --weights if they are still there."""
    stored, weights = record["settings"], record["settings"]["weights"]
    fixed = {name: stored[name] for name in in_scope("run") if name in stored}
    return BEFORE | fixed | ({"weights": weights} if weights and Path(weights).is_dir() else {})


def load_pool(folder: Path, method: Method, record: Record) -> None:
    """Grow a new method to the stored tasks, and fill it."""
    as_trained(method.model, record["backbone"])
    if method.model.identity != record["backbone"]:
        tiny = record["settings"]["backbone"] == "tiny"
        mend = "set NANOMEDCL_CACHE to their folder" if tiny else "give those with --weights"
        raise InputError(
            f"{folder}: it was trained on other backbone weights ({record['backbone'][:12]}, "
            f"not {method.model.identity[:12]}); {mend}"
        )
    for task in record["tasks"]:
        method.grow(Task(**task))
    own, stored = learned(method), load_file(folder / POOL)
    if own.keys() != stored.keys():
        raise InputError(
            f"{folder / POOL}: damaged at {min(own.keys() ^ stored.keys())}"
            + ", or the method's file has changed" * ("method_file" in record)
        )
    for name, tensor in own.items():
        found, shape = stored[name], list(tensor.shape)  # a 0 in it is filled by learning
        if name.startswith("keys.") and len(shape) == 2:
            shape[1] = method.model.width
        fits = found.dim() == len(shape) and all(n in (0, m) for n, m in zip(shape, found.shape))
        if not fits or found.dtype != tensor.dtype or not found.isfinite().all():
            cause = "not finite" if fits and found.dtype == tensor.dtype else "misshapen"
            raise InputError(f"{folder / POOL}: damaged at {name}, which is {cause}")
        tensor.data = stored[name].clone()  # not copy_: keys and buffers vary in size
    method.to(method.model.device).eval()
