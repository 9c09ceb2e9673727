"""`--cache DIR`: frozen features that outlive the process.

An entry is named by a hash of all that decides it: the model, and the pixels themselves. So no
entry is ever stale, and no name tells of a patient. An entry appears whole, by a rename, and starts
with a checksum. One that is missing, damaged or cannot be written is simply computed again, which
is why processes share a folder without a lock.
"""

import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from data import InputError
from support.backbones.weights import ModelOptions
from transformer import Backbone

VERSION = 1  # goes up when the same model would compute other features
SPARE_DISK = 2**30  # bytes that are left free
SHARES = 32  # a process counts the folder anew whenever it has written 1 / SHARES of the cap
WRITERS = 4  # and leaves room for this many such shares
_OURS = re.compile(r"[0-9a-f]{64}\.features(\.\w+\.partial)?")  # nothing else is ever removed
Compute = Callable[[Tensor], Tensor]  # bytes [B, side, side, 3] -> features [B, ...]


class Shelf:
    def __init__(self, folder: Path, gigabytes: float) -> None:
        self.folder, self.cap, self.allowance = folder, int(gigabytes * 2**30), 0
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise InputError(f"--cache {folder}: cannot write there ({error.strerror})") from error

    def through(self, compute: Compute, recipe: str, pixels: Tensor) -> Tensor:
        """`compute(pixels)`, run only on the images that no run has seen under this `recipe`."""
        hashes = (hashlib.sha256(f"{recipe} {image.shape}".encode()) for image in pixels)
        paths = []
        for digest, image in zip(hashes, pixels):
            digest.update(image.contiguous().numpy().data)
            paths.append(self.folder / f"{digest.hexdigest()}.features")
        found = {i: rows for i, path in enumerate(paths) if (rows := self._get(path)) is not None}
        if missing := [i for i in range(len(paths)) if i not in found]:
            for i, rows in zip(missing, compute(pixels[missing]).cpu()):
                self._put(paths[i], rows)
                found[i] = rows
        return torch.stack([found[i] for i in range(len(paths))])

    def _get(self, path: Path) -> Tensor | None:
        with suppress(OSError):
            entry = path.read_bytes()
            if entry[:32] == _checksum(path, data := entry[32:]):
                os.utime(path)  # the longest unused goes first
                return safetensors.torch.load(data)["rows"]
        return None

    def _put(self, path: Path, rows: Tensor) -> None:
        data = safetensors.torch.save({"rows": rows.contiguous()})
        size = 32 + len(data)
        with suppress(OSError):
            if size > self.cap or shutil.disk_usage(self.folder).free < SPARE_DISK:
                return
            if size > self.allowance:
                self.allowance = max(size, self.cap // SHARES)
                self._trim(self.cap - max(size, WRITERS * self.cap // SHARES))
            self.allowance -= size
            handle, partial = tempfile.mkstemp(".partial", f"{path.name}.", self.folder)
            try:
                with open(handle, "wb") as file:
                    file.writelines([_checksum(path, data), data])
                os.replace(partial, path)
            finally:
                Path(partial).unlink(missing_ok=True)

    def _trim(self, limit: int) -> None:
        """Keep the most recently used entries that fit. What a kill left behind ages out too."""
        entries = []
        for entry in os.scandir(self.folder):
            if _OURS.fullmatch(entry.name):
                with suppress(FileNotFoundError):  # another process is trimming
                    entries.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
        for _, size, path in sorted(entries, reverse=True):
            if (limit := limit - size) < 0:
                Path(path).unlink(missing_ok=True)


def _checksum(path: Path, data: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + data).digest()


def shelved(compute: Compute, model: Backbone, layers: object, options: ModelOptions) -> Compute:
    """`compute`, which reads these `layers` of the model, through `--cache` if that is given."""
    if not options.cache:  # laid out as an entry is, or later layers would round differently
        return lambda pixels: compute(pixels).contiguous()
    shelf = Shelf(Path(options.cache), options.cache_gb)
    form = VERSION, model.vit.shape, model.mean, model.std, layers
    recipe = f"{form} {model.precision} {model.device.type} "
    # The identity is read late, since a stored run may yet change it (weights.as_trained).
    return lambda pixels: shelf.through(compute, recipe + model.identity, pixels).to(model.device)
