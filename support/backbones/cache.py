"""The trunk's features, computed once per view.

They stay in memory up to a cap. The rest go to a temporary file that has no name, which the
system removes when the process ends, however it ends. If that disk is nearly full they are
recomputed, so that the cache never takes the room that the run needs to save itself.
"""

import shutil
import tempfile
import time
import weakref
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import IO

import torch
from torch import Tensor

import trunk
from data import Batch, Kind, View
from support.backbones.shelf import SPARE_DISK, Compute, shelved
from support.backbones.weights import load_backbone
from support.options import Options
from transformer import Backbone


class Trunk(trunk.Trunk):
    def __init__(self, model: Backbone, megabytes: float = 1024) -> None:
        super().__init__(model)
        self.room = int(megabytes * 2**20)
        self._on_disk: dict[Hashable, tuple[int, torch.Size]] = {}
        self._file: IO[bytes] | None = None
        self.source: Compute | None = None  # stands in for `compute` under --cache

    def batches(self, views: Sequence[View], size: int | None = None) -> Iterator[Batch]:
        """The views in order. Other threads decode the next batch while this one is computed."""
        size = size or self.batch_size
        with ThreadPoolExecutor(min(size, 16)) as threads:

            def decode(chunk: Sequence[View]) -> dict:
                missing = {view.key: view for view in chunk if not self._has(view.key)}
                return {key: threads.submit(view.pixels) for key, view in missing.items()}

            coming = decode(views[:size])
            for start in range(0, len(views), size):
                began = time.perf_counter()
                decoding, coming = coming, decode(views[start + size : start + 2 * size])
                fresh = self._compute({key: job.result() for key, job in decoding.items()})
                self.seconds += time.perf_counter() - began
                chunk = views[start : start + size]
                rows = torch.stack(
                    [fresh[v.key] if v.key in fresh else self._get(v.key) for v in chunk]
                )
                yield Batch(chunk, rows[:, :-1], rows[:, -1])

    def _compute(self, pixels: dict[Hashable, Tensor]) -> dict[Hashable, Tensor]:
        if not pixels:
            return {}
        images = torch.stack(list(pixels.values()))
        if self.model.device.type == "cuda":
            images = images.pin_memory()
        fresh = dict(zip(pixels, (self.source or self.compute)(images)))
        for key, rows in fresh.items():
            if not self._has(key):
                self._put(key, rows)
        return fresh

    def _has(self, key: Hashable) -> bool:
        return key in self._memory or key in self._on_disk

    def _put(self, key: Hashable, rows: Tensor) -> None:
        if rows.nbytes <= self.room:
            self._memory[key], self.room = rows.clone(), self.room - rows.nbytes
            return
        with suppress(OSError):
            if shutil.disk_usage(tempfile.gettempdir()).free < SPARE_DISK:
                return
            if self._file is None:
                self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            offset = self._file.seek(0, 2)
            if self._file.write(rows.cpu().numpy().tobytes()) == rows.nbytes:
                self._on_disk[key] = offset, rows.shape

    def _get(self, key: Hashable) -> Tensor:
        if key in self._memory:
            return self._memory[key]
        assert self._file is not None
        offset, shape = self._on_disk[key]
        self._file.seek(offset)
        data = bytearray(self._file.read(4 * shape.numel()))
        return torch.frombuffer(data, dtype=torch.float32).view(shape).to(self.model.device)


def load_trunk(kind: Kind, options: Options, top: int) -> Trunk:
    model = load_backbone(kind, options, top)
    loaded, layers = Trunk(model, options.cache_mb), (model.cut, model.key_depth)
    loaded.source = shelved(trunk.Trunk(model).compute, model, layers, options)
    return loaded
