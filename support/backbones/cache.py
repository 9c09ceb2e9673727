"""The lesson's trunk, for tasks of any size.

Features stay in memory up to a cap. The rest go to a temporary file that has no name, which the
system removes when the process ends, however it ends. If that disk is nearly full they are
recomputed, so that the cache never takes the room that the run needs to save itself.
"""

import shutil
import tempfile
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from itertools import chain, pairwise
from typing import IO

import torch
import torch.nn.functional as F
from torch import Tensor

import trunk
from data import Batch, Kind, View
from support.backbones.memory import in_halves
from support.backbones.shelf import SPARE_DISK, shelved
from support.backbones.weights import CACHE_MB, ModelOptions, load_backbone
from transformer import Backbone


class Spilling:
    """A dictionary of fp32 tensors, of which only the first `megabytes` stay on their device."""

    def __init__(self, megabytes: float, device: torch.device) -> None:
        self.room, self.device = int(megabytes * 2**20), device
        self.held: dict[Hashable, Tensor] = {}
        self.on_disk: dict[Hashable, tuple[int, torch.Size]] = {}
        self.file: IO[bytes] | None = None

    def __contains__(self, key: Hashable) -> bool:
        return key in self.held or key in self.on_disk

    def __getitem__(self, key: Hashable) -> Tensor:
        if key in self.held:
            return self.held[key]
        assert self.file is not None
        offset, shape = self.on_disk[key]
        self.file.seek(offset)
        data = bytearray(self.file.read(4 * shape.numel()))
        return torch.frombuffer(data, dtype=torch.float32).view(shape).to(self.device)

    def update(self, fresh: dict[Hashable, Tensor]) -> None:
        for key, rows in fresh.items():
            if rows.nbytes <= self.room:
                self.held[key], self.room = rows.clone(), self.room - rows.nbytes
            else:
                with suppress(OSError):
                    self._spill(key, rows)

    def _spill(self, key: Hashable, rows: Tensor) -> None:
        if shutil.disk_usage(tempfile.gettempdir()).free < SPARE_DISK:
            return
        if self.file is None:
            self.file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            weakref.finalize(self, self.file.close)
        offset = self.file.seek(0, 2)
        if self.file.write(rows.cpu().numpy().tobytes()) == rows.nbytes:
            self.on_disk[key] = offset, rows.shape


class Trunk(trunk.Trunk):
    def __init__(
        self, model: Backbone, megabytes: float = CACHE_MB, options: ModelOptions | None = None
    ) -> None:
        """`options` may name a --cache."""
        super().__init__(model)
        self.memory = Spilling(megabytes, model.device)
        layers = model.cut, model.key_depth, *["corner"] * model.corner
        compute = trunk.Trunk(model).compute  # not self's: a cycle would delay freeing the features
        self._shelved = shelved(compute, model, layers, options or ModelOptions())

    def batches(self, views: Sequence[View], size: int | None = None) -> Iterator[Batch]:
        for view in views:
            if view.sample.slices and view.key not in self.memory:
                self.memory.update({view.key: self._volume(view)})
        return super().batches(views, size)

    def _volume(self, view: View) -> Tensor:
        """A volume's rows, as if it were one picture: its query is the mean of its slices'.

        Each token comes from the slice in which it departs most from the volume's median there.
        So a lesion in a few slices keeps its own tokens, which a mean would dilute.
        """
        slices = [replace(view, sample=sample).pixels() for sample in view.sample.slices]
        parts = (slices[i : i + self.batch_size] for i in range(0, len(slices), self.batch_size))
        rows = torch.stack([each for some in parts for each in self.in_parts(self.compute, some)])
        tokens, queries = rows[:, :-1].cpu(), rows[:, -1].cpu()  # [slices, 1 + L, D], [slices, D]
        oddest = (tokens - tokens.median(0).values).norm(dim=-1).argmax(0)  # [1 + L]
        pooled = tokens[oddest, torch.arange(len(oddest))]
        return torch.cat([pooled, F.normalize(queries.sum(0, True))]).to(self.model.device)

    def decode(self, chunks: Iterable[list[View]]) -> Iterator[trunk.Decoded]:
        """Other threads decode the next chunk while this one is computed."""
        with ThreadPoolExecutor(min(self.batch_size, 16)) as threads:

            def start(chunk: list[View]) -> tuple[list[View], dict]:
                new = {view.key: view for view in chunk if view.key not in self.memory}
                return chunk, {key: threads.submit(view.pixels) for key, view in new.items()}

            for (chunk, jobs), _ in pairwise(map(start, chain(chunks, [[]]))):
                yield chunk, {k: job.result() for k, job in jobs.items() if k not in self.memory}

    def compute(self, images: Iterable[Tensor]) -> Tensor:
        return self._shelved(torch.stack(list(images)))

    def in_parts(self, job: Callable[[list], Iterable], items: list) -> Iterable:
        def part(some: list) -> Iterable:
            if len(some) < len(items):  # later batches start at the size that fitted
                self.batch_size = min(self.batch_size, len(some))
            return job(some)

        return in_halves(part, items)


def load_trunk(kind: Kind, options: ModelOptions, top: int) -> Trunk:
    return Trunk(load_backbone(kind, options, top), options.cache_mb, options)
