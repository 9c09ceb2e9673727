"""The run folder. docs/format.md describes it.

One file, pool.safetensors, holds all that was learned and, in its header, the run's record. It is
replaced in one step after each task, so it is always whole. Everything else is made from it.
"""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import Tensor

from continual import Method
from data import Task
from support.options import in_scope
from support.samples import InputError

FORMAT_VERSION = 1
POOL, RESULTS, LOCK = "pool.safetensors", "results.json", ".lock"
FIGURES = ["matrix.png", "curve.png", "routing.png", "f1.png", "examples.png", "depth.png"]
_TASK_FIELDS = ["name", "kind", "source", "classes", "names", "multilabel", "origin"]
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


def _partial(path: Path) -> Path:
    return path.with_name(f".partial-{path.name}")


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Where to write such that, whatever happens, `path` holds its old content or all the new."""
    if path.exists() and not path.is_file():
        raise InputError(f"{path}: not a plain file, so it cannot be written")
    path.parent.mkdir(parents=True, exist_ok=True)
    target = path.resolve()  # a link stays a link
    partial = _partial(target)
    try:
        yield partial
        with open(partial, "ab") as file:
            os.fsync(file.fileno())
        os.replace(partial, target)
    except OSError as error:
        raise InputError(f"{path}: not written, and left as it was ({error})") from error
    finally:
        partial.unlink(missing_ok=True)


def clear_figures(folder: Path) -> None:
    """They would show a task that has been removed, or an overwritten run."""
    for name in FIGURES:
        (folder / name).unlink(missing_ok=True)
        _partial(folder / name).unlink(missing_ok=True)


def write(path: Path, data: bytes) -> None:
    with staged(path) as partial:
        partial.write_bytes(data)


def learned(method: Method) -> dict[str, Tensor]:
    """A method's own tensors: all but the frozen backbone's."""
    frozen = {id(tensor) for tensor in method.model.state_dict(keep_vars=True).values()}
    return {k: v for k, v in method.state_dict(keep_vars=True).items() if id(v) not in frozen}


def describe(task: Task) -> Record:
    return {name: getattr(task, name) for name in _TASK_FIELDS}


def save_pool(folder: Path, method: Method, record: Record) -> None:
    tensors = {name: v.detach().cpu().contiguous() for name, v in learned(method).items()}
    header = {"format_version": str(FORMAT_VERSION), "record": json.dumps(record)}
    write(folder / POOL, save(tensors, header))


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
        return json.loads(header["record"])
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path}: truncated or damaged ({error})") from error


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
    return fixed | ({"weights": weights} if weights and Path(weights).is_dir() else {})


def load_pool(folder: Path, method: Method, record: Record) -> None:
    """Grow a new method to the stored tasks, and fill it."""
    if method.model.identity != record["backbone"]:
        tiny = method.options.backbone == "tiny"
        mend = "set NANOMEDCL_CACHE to their folder" if tiny else "give those with --weights"
        raise InputError(
            f"{folder}: it was trained on other backbone weights ({record['backbone'][:12]}, "
            f"not {method.model.identity[:12]}); {mend}"
        )
    for task in record["tasks"]:
        method.grow(Task(**task))
    own, stored = learned(method), load_file(folder / POOL)
    if own.keys() != stored.keys():
        raise InputError(f"{folder / POOL}: damaged at {min(own.keys() ^ stored.keys())}")
    for name, tensor in own.items():
        tensor.data = stored[name].clone()  # not copy_: keys and buffers vary in size
    method.to(method.model.device).eval()
