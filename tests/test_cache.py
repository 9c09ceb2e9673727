"""Cached features equal fresh ones, wherever they are kept, and stay under the cap."""

import errno
import io
import tempfile
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from data import Batch, Sample, View
from support.backbones import cache
from support.backbones.cache import Trunk
from support.backbones.memory import spare_memory
from support.backbones.weights import load_backbone
from support.options import Options

VIEW_MB = (1 + 4 + 1) * 128 * 4 / 2**20  # class token, four patches and the query


@pytest.fixture(scope="module")
def model():
    return load_backbone("detection", Options(backbone="random", size=32, device="cpu"), 2)


@pytest.fixture(autouse=True)
def _any_disk_has_room(monkeypatch):
    monkeypatch.setattr(cache, "SPARE_DISK", 0)


def two_passes(trunk, size=1):
    """How many images were decoded. Both passes must give what the trunk gives alone."""
    pixels = np.random.default_rng(0).integers(0, 256, (6, 32, 32, 3), np.uint8)
    loads = []

    def view(i):
        def load():
            loads.append(i)
            return Image.fromarray(pixels[i])

        return View(Sample(str(i), str(i), load, (32, 32), ()), 32)

    features, query = trunk.model.trunk(torch.from_numpy(pixels).permute(0, 3, 1, 2))
    for order in ([0, 1, 2, 3, 4, 5], [5, 0, 3, 3, 1, 4, 2]):
        batches = list(trunk.batches([view(i) for i in order], size))
        assert torch.allclose(torch.cat([b.features for b in batches]), features[order], atol=1e-4)
        assert torch.allclose(torch.cat([b.query for b in batches]), query[order], atol=1e-4)
    return len(loads)


@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize("views", [0, 2, 6])
def test_past_the_cap_features_come_from_disk(views, size, model):
    trunk = Trunk(model, (views + 0.5) * VIEW_MB)
    assert two_passes(trunk, size) == 6
    held = sum(rows.untyped_storage().nbytes() for rows in trunk._memory.values())
    assert held == views * VIEW_MB * 2**20 and len(trunk._on_disk) == 6 - views


class FullDisk(io.BytesIO):
    def write(self, data):
        if self.tell():
            raise OSError(errno.ENOSPC, "No space left on device")
        return super().write(data[:100])


def test_with_a_full_disk_they_are_recomputed(model, monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **_: FullDisk())
    assert two_passes(Trunk(model, 2.5 * VIEW_MB)) == 6 + 5


def test_the_last_of_the_disk_is_left_for_the_run(model, monkeypatch):
    monkeypatch.setattr(cache, "SPARE_DISK", 2**70)
    trunk = Trunk(model, 0)
    assert two_passes(trunk) == 6 + 7 and trunk._file is None


def test_out_of_memory_halves_the_batch_for_good_until_one_image_is_too_much(model):
    trunk, tried, room = Trunk(model), [], 3

    def compute(pixels):
        tried.append(len(pixels))
        if len(pixels) > room:
            raise torch.OutOfMemoryError
        return trunk.compute(pixels)

    trunk.source, trunk.batch_size = compute, 64
    assert two_passes(trunk, None) == 6 and tried == [6, 3, 3] and trunk.batch_size == 3
    trunk._memory, room = {}, 0
    with pytest.raises(torch.OutOfMemoryError):
        two_passes(trunk, None)
    assert tried[3:] == [3, 1]


def test_a_prediction_that_runs_out_of_memory_is_made_in_parts():
    def predict(batch, task, trunk):
        if len(batch.views) > 2:
            raise torch.OutOfMemoryError
        return [(view, int(x), task) for view, x in zip(batch.views, batch.features)]

    method = SimpleNamespace(model=SimpleNamespace(device=torch.device("cuda")), predict=predict)
    spare_memory(method)
    found = method.predict(Batch("abcdefg", torch.arange(7), torch.arange(7)), 5, None)
    assert found == [(view, i, 5) for i, view in enumerate("abcdefg")]
