"""idpa+'s additions, each against a worked example or the pixels themselves."""

import random

import numpy as np
import pytest
import torch
from PIL import Image

from continual import answer, learn
from data import Sample, Task, View
from plus import IDPAPlus, guesses, tiles, vote
from plus.collage import Donor, close_up, collage
from support.backbones.cache import Trunk
from support.backbones.weights import load_backbone
from support.options import completed
from support.run import store


def square_task(side):
    """One dark 200 px image with a white square."""
    image = Image.new("RGB", (200, 200), (20, 20, 20))
    box = (60, 90, 60 + side, 90 + side)
    image.paste((255, 255, 255), box)
    sample = Sample("a", f"square {side}", lambda: image, (200, 200), (0,), np.array([box], float))
    return Task("squares", "detection", "phantom", ["square"], ["square"], train=[sample])


def trained(task, **given):
    given = {"backbone": "random", "method": "idpa+", "min_views": 4, "epochs": 0.5} | given
    options = completed(given, "detection", IDPAPlus)
    trunk = Trunk(load_backbone("detection", options, options.layers))
    method = IDPAPlus(trunk.model, options)
    learn(method, task, trunk)
    return method, trunk


def test_agreeing_guesses_become_their_weighted_mean_and_outrank_a_lone_one():
    boxes = torch.tensor([[0.1, 0.1, 0.5, 0.5], [0.1, 0.1, 0.6, 0.5], [0.7, 0.7, 0.9, 0.9]])
    found = vote(torch.tensor([[0.8], [0.4], [0.9]]), boxes, ["a"])
    x1 = (0.8**2 * 0.5 + 0.4**2 * 0.6) / (0.8**2 + 0.4**2)
    assert found.boxes.numpy() == pytest.approx(np.array([[0.1, 0.1, x1, 0.5], boxes[2].tolist()]))
    assert found.scores.tolist() == pytest.approx([(0.8 + 0.8 * 0.4) / 6, 0.9 / 6])  # IoU 0.8


def test_a_box_inside_a_better_one_of_its_class_is_marked_down():
    boxes = torch.tensor([[0.0, 0.0, 0.8, 0.8], [0.1, 0.1, 0.2, 0.2]])
    found = vote(torch.tensor([[0.8, 0.0], [0.6, 0.5]]), boxes, ["a", "b"])
    assert found.labels[:3].tolist() == [0, 1, 0]
    assert found.scores[:3].tolist() == pytest.approx([0.8 / 6, 0.5 / 6, 0.3 * 0.6 / 6])


def test_boxes_without_area_give_finite_results():
    found = vote(torch.full((3, 1), 0.5), torch.ones(3, 4), ["a"])
    assert found.boxes.isfinite().all() and found.scores.isfinite().all()


def test_a_box_seen_in_a_tile_or_a_mirror_returns_to_its_place_unless_cut_off():
    task = square_task(12)
    whole = View(task.train[0], 128, task)
    truth, returned = whole.objects()[1], 0
    for view in [View(task.train[0], 128, task, flip=True), *tiles(whole, 3)]:
        boxes = torch.tensor(view.objects()[1], dtype=torch.float32)
        scores, back = guesses(view, torch.zeros(len(boxes), 1), boxes)
        if scores.any():
            assert back.numpy() == pytest.approx(truth, abs=1e-6)
            returned += 1
    assert returned == 2  # the mirror, and the one tile that holds it clear of its inner edges


@pytest.mark.parametrize("seed", range(8))
def test_the_boxes_of_a_collage_cover_exactly_its_white_squares(seed):
    task, rng = square_task(16), random.Random(seed)
    whole = View(task.train[0], 256, task)
    donor = Donor(whole, "square", whole.objects()[1][0])
    view = collage(close_up(donor, 0.6, rng), [donor], rng)
    names, boxes = view.objects()
    white, boxed = np.array(view.image())[..., 0] > 110, np.zeros((256, 256), bool)
    for x0, y0, x1, y1 in (256 * boxes).round().astype(int):
        boxed[y0:y1, x0:x1] = True
    assert len(names) == 3
    assert (white & boxed).sum() / (white | boxed).sum() > 0.85


@pytest.mark.parametrize(("side", "per_side"), [(60, 1), (26, 2), (6, 3)])
def test_smaller_boxes_get_more_tiles(side, per_side):
    method, _ = trained(square_task(side), epochs=0)
    assert method.experts[0].tiles == per_side


@pytest.mark.parametrize(
    "switch", ["example_queries", "collage", "lora", "tiles", "voting", "outlines"]
)
def test_each_switch_changes_the_answer(switch):
    task = square_task(26)
    on, off = (trained(task, **{switch: value}) for value in (True, False))
    a, b = (next(answer(method, task.train, trunk)).prediction for method, trunk in (on, off))
    assert not torch.equal(a.boxes[0], b.boxes[0])
    assert any(".blocks." in name for name in store.learned(off[0])) == (switch != "lora")
