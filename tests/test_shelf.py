"""--cache gives a later run the same features, and only to the same model and pixels."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from data import InputError, Sample, View
from plus.outlines import Patches
from support.backbones import cache, shelf
from support.backbones.shelf import Shelf
from support.options import Options
from transformer import ViT

PIXELS = torch.from_numpy(np.random.default_rng(0).integers(0, 256, (40, 32, 32, 3), np.uint8))
ENTRY = 32 * 32 * 3 * 4 + 200  # bytes, a little more than `halve` makes of one image


def halve(pixels):
    return pixels / 2


def view(i, side=32):
    """All have one digest, so that only their pixels can tell them apart."""
    return View(Sample("a", "a", lambda: Image.fromarray(PIXELS[i].numpy()), (32, 32), ()), side)


@pytest.fixture(autouse=True)
def _any_disk_has_room(monkeypatch):
    monkeypatch.setattr(shelf, "SPARE_DISK", 0)


@pytest.fixture
def passes(monkeypatch):
    """One item for each image that enters a ViT."""
    seen, tokens = [], ViT.tokens
    monkeypatch.setattr(ViT, "tokens", lambda vit, *x: seen.extend(x[0]) or tokens(vit, *x))
    return seen


@pytest.fixture
def options(tmp_path):
    return Options(backbone="random", size=32, device="cpu", cache=str(tmp_path / "new/cache"))


def test_a_later_run_computes_nothing_and_gets_the_same(options, passes):
    plain = cache.load_trunk("detection", replace(options, cache=None), 2)([view(0)])
    fine = next(Patches(replace(options, cache=None))([view(0)], 1))
    for _ in range(2):
        batch = cache.load_trunk("detection", options, 2)([view(0)])
        assert torch.equal(batch.features, plain.features) and torch.equal(batch.query, plain.query)
        assert torch.equal(next(Patches(options)([view(0)], 1)), fine) and len(passes) == 4


def test_features_lie_alike_in_memory_with_a_cache_and_without(options):
    """In bf16, the layers after them round by the layout."""
    model = cache.load_backbone("detection", options, 2)
    for each in options, options, replace(options, cache=None):
        channels_last = shelf.shelved(lambda pixels: halve(pixels).movedim(3, 1), model, (), each)
        assert channels_last(PIXELS[:2]).stride() == (3 * 32 * 32, 32 * 32, 32, 1)


def test_a_path_given_in_python_may_start_with_a_tilde(options, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path / "home"))
    cache.load_trunk("detection", replace(options, cache="~/x"), 2)([view(0)])
    assert [entry.parent for entry in tmp_path.rglob("*.features")] == [tmp_path / "home/x"]
    assert Path(Options(weights="~/w").weights) == tmp_path / "home/w"


def test_whatever_changes_the_features_changes_the_key(options, passes, monkeypatch):
    cache.load_trunk("detection", options, 2)([view(0)])
    cache.load_trunk("detection", options, 2)([view(1)])
    cache.load_trunk("detection", options, 2)([view(0, 64)])
    cache.load_trunk("detection", options, 1)([view(0)])
    cache.load_trunk("detection", replace(options, routing_height=1), 2)([view(0)])
    cache.load_trunk("detection", replace(options, corner=True), 2)([view(0)])
    assert len(passes) == 6
    for name, value in ("identity", "other"), ("precision", "int8"), ("mean", (0, 0, 0)):
        model = cache.load_backbone("detection", options, 2)
        setattr(model, name, value)
        with monkeypatch.context() as patch:
            patch.setattr(cache, "load_backbone", lambda *_, model=model: model)
            cache.load_trunk("detection", options, 2)([view(0)])
    assert len(passes) == 9


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-9], lambda b: b[:-1] + b"\1"])
def test_a_damaged_entry_is_computed_again_and_mended(damage, tmp_path):
    Shelf(tmp_path, 1).through(halve, "", PIXELS[:3])
    path = min(tmp_path.iterdir())
    whole = path.read_bytes()
    path.write_bytes(damage(whole))
    assert torch.equal(Shelf(tmp_path, 1).through(halve, "", PIXELS[:5]), PIXELS[:5] / 2)
    assert path.read_bytes() == whole


def test_the_cap_removes_the_longest_unused_and_nothing_of_the_user(tmp_path):
    (notes := tmp_path / "notes.features").write_text("mine")
    (killed := tmp_path / f"{'0' * 64}.features.x1.partial").write_bytes(bytes(ENTRY))
    kept = Shelf(tmp_path, 5 * ENTRY / 2**30)
    for i in range(12):
        for path in tmp_path.iterdir():  # time passes
            os.utime(path, (0, path.stat().st_mtime - 10))
        kept.through(halve, "", PIXELS[[0, i]])
        assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 5 * ENTRY
    assert notes.exists() and not killed.exists()
    assert torch.equal(kept.through(None, "", PIXELS[[0, 11]]), PIXELS[[0, 11]] / 2)


def test_writers_that_evict_each_other_all_get_the_right_features(tmp_path):
    def run(_):
        own = Shelf(tmp_path, 6 * ENTRY / 2**30)
        return torch.cat([own.through(halve, "", image[None]) for image in PIXELS])

    with ThreadPoolExecutor(3) as threads:
        assert all(torch.equal(found, PIXELS / 2) for found in threads.map(run, range(3)))


def test_a_full_disk_costs_only_time_and_a_bad_folder_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(shelf, "SPARE_DISK", 2**70)
    assert torch.equal(Shelf(tmp_path, 1).through(halve, "", PIXELS), PIXELS / 2)
    assert not list(tmp_path.iterdir())
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match=r"--cache .*file: cannot write"):
        Shelf(tmp_path / "file", 1)
