"""Sharpening, with a stand-in for SAM whose mask is whatever is red near the box."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from test_outlines import plus_options, scene
from torchvision.ops import box_iou

from continual import answer, learn
from data import InputError, Prediction, View
from plus import sam, sharpen
from plus.method import IDPAPlus, PlusOptions
from support.backbones.cache import Trunk
from support.backbones.weights import load_backbone
from support.run import store

BOX, SPECK = (40, 60, 120, 180), (150, 30, 158, 42)


class Redness:
    encoded = 0

    def to(self, device):
        return self

    def encode(self, images):
        self.encoded += len(images)
        red = (images[..., 0].float() - images[..., 1])[:, None] - 65  # 0 or about 130, less half
        return torch.nn.functional.avg_pool2d(red, 4)

    def decode(self, features, boxes):
        return features.expand(len(boxes), -1, -1), torch.full([len(boxes)], 0.8)


@pytest.fixture
def segmenter(monkeypatch, tmp_path):
    monkeypatch.setattr(sharpen, "download", lambda *_: tmp_path)
    monkeypatch.setattr(sam, "load", lambda *_: Redness())
    options = plus_options(cache=tmp_path / "cache")
    return sharpen.Segmenter(load_backbone("detection", options, 1), options)


def shot(box, label=None):
    task = scene(box)
    sample = task.train[0]
    return View(replace(sample, boxes=0 * sample.boxes + (label or box)), 64, task)


@pytest.mark.parametrize(("box", "small"), [(BOX, False), (SPECK, True)])
def test_a_mask_returns_to_its_place_in_the_image(box, small, segmenter):
    truth = torch.tensor([box]) / 200
    prompts = truth + 0.1 * sharpen.sides(truth) * torch.randn(6, 4)
    (masks,) = segmenter([shot(box)], [prompts], small, 1)
    drawn = 200 * masks.extents - torch.tensor([1, 1, 0, 0])  # scene() leaves the rim's pixels out
    assert (drawn - 200 * truth).abs().max() < 0.8
    red = (np.array(scene(box).train[0].load())[..., 0] == 220).sum()
    for x, y in (200 * line.T for line in masks.outlines):
        area = (x * y.roll(1) - y * x.roll(1)).sum().abs() / 2
        assert area == pytest.approx(red, rel=0.05)
        assert 10 < len(x) <= sharpen.POINTS


def test_an_outline_is_the_largest_part_and_closes_at_the_border():
    logits = -torch.ones(8, 8)
    assert not sharpen.rim(logits).diff(dim=0).any()
    logits[:4, 2:6] = logits[6, 7] = 1
    line = 8 * sharpen.rim(logits)
    assert [*line.amin(0), *line.amax(0)] == pytest.approx([2, 0.5, 6, 4], abs=0.01)


@pytest.mark.parametrize(("label", "margin"), [(BOX, 0), ((32, 48, 128, 192), 0.1)])
def test_the_shots_tell_how_loosely_the_boxes_are_drawn(label, margin, segmenter):
    found = sharpen.judge(segmenter, [shot(BOX, label)], False, 1)
    assert found.tolist() == pytest.approx([1, margin], abs=0.01)


def test_the_best_boxes_are_prompts_once_their_margin_is_off():
    boxes = torch.tensor([[0.1, 0.2, 0.7, 0.5]] * 40)
    for strong, n in (1, 5), (9, 9), (30, 16):
        scores = torch.tensor([0.8] * strong + [0.3] * (40 - strong))
        prompts = sharpen.prompts_from(Prediction(["a"], torch.zeros(40), scores, boxes), 0.1)
        torch.testing.assert_close(prompts, torch.tensor([[0.15, 0.225, 0.65, 0.475]] * n))


def test_masks_that_are_not_what_was_labelled_earn_little_trust(segmenter):
    apart, beside = shot(BOX, (150, 10, 190, 50)), shot(BOX, (65, 60, 145, 180))
    assert sharpen.judge(segmenter, [apart], False, 1)[0] == 0
    assert sharpen.judge(segmenter, [beside], False, 1)[0] < 0.5


def test_a_box_moves_only_to_a_mask_of_its_own_and_of_two_that_meet_one_keeps_its_score():
    boxes = torch.tensor([[1, 1, 4, 4], [2, 2, 5, 5], [7, 7, 9, 9], [0, 8, 1, 9]]) / 10
    found = Prediction(["a"], torch.zeros(4, dtype=int), torch.tensor([0.9, 0.8, 0.7, 0.6]), boxes)
    lines, extents = list(torch.rand(3, 5, 2)), torch.tensor([[0.15, 0.15, 0.45, 0.45]] * 3)
    masks = sharpen.Masks(extents, lines, torch.tensor([0.5, 1.0, 0.6]))
    found = sharpen.sharpened(found, masks, 1, 0.1)
    assert found.scores.tolist() == pytest.approx([0.8, 0.42, 0.3, 0])
    assert found.boxes[0].tolist() == pytest.approx([0.12, 0.12, 0.48, 0.48])
    assert torch.equal(found.boxes[1:3], boxes[2:])
    assert found.outlines[0] is lines[1] and found.outlines[1:3] == [None, None]


def test_a_box_gives_way_to_better_ones_of_its_class_as_far_as_they_overlap():
    boxes = [[0, 0, 4, 2], [0, 0, 4, 4], [2, 0, 6, 4], [0, 0, 4, 4], [9, 9, 9, 9], [9, 9, 9, 9]]
    scores, labels = torch.tensor([0.5, 0.9, 0.7, 0.6, 0.2, 0.1]), torch.tensor([0, 0, 0, 1, 0, 0])
    kept = sharpen.apart(torch.tensor(boxes) / 10, scores, labels)
    assert kept.tolist() == pytest.approx([1 - 8 / 16, 1, 1 - 8 / 24, 1, 1, 1])


def test_images_get_the_same_masks_together_as_alone_and_are_encoded_once(segmenter):
    views = [shot((10 + 9 * i, 60, 60 + 9 * i, 120)) for i in range(3)]
    boxes = [torch.tensor([[0.1, 0.3, 0.3, 0.6]] * n) for n in (2, 1, 3)]
    together, alone = (list(segmenter(views, boxes, False, at_once)) for at_once in (2, 1))
    for a, b, some in zip(together, alone, boxes, strict=True):
        assert torch.equal(a.extents, b.extents) and len(a.extents) == len(some)
    assert together[2].extents[0, 0] == pytest.approx(28 / 200, abs=0.01)
    assert segmenter.model.encoded == 3  # the second time, --cache has them


def test_an_expert_stores_two_numbers_and_runs_sam_only_if_it_trusts_it(segmenter, monkeypatch):
    options = plus_options(outlines=False, ipg=False)
    trunk = Trunk(load_backbone("detection", options, options.layers))
    method, task = IDPAPlus(trunk.model, options), scene(BOX)
    method.options, method.sam = replace(options, sharpen=True), segmenter
    learn(method, task, trunk)
    stored = store.learned(method)["experts.0.sharpening"]
    assert stored.tolist() == pytest.approx([1, 0], abs=0.01)

    near = torch.tensor([[0.25, 0.25, 0.65, 0.8]])
    guess = Prediction(["spot"], torch.tensor([0]), torch.ones(1), near)
    monkeypatch.setattr(method, "detect", lambda *_: [guess])
    found = next(answer(method, task.train, trunk)).prediction
    assert box_iou(found.boxes, torch.tensor([BOX]) / 200) > 0.97 and len(found.outlines[0]) > 10
    stored[0] = 0
    found = next(answer(method, task.train, trunk)).prediction
    assert torch.equal(found.boxes, near) and found.outlines is None


def test_sam_follows_the_detector_into_bf16(tmp_path):
    shape = sam.Shape(width=8, depths=(1, 1, 1, 1), decoder=32)
    save_file(sam.SAM(shape).state_dict(), tmp_path / "weights")
    model, images = sam.load(tmp_path / "weights", shape), torch.randint(256, (1, 64, 64, 3))
    exact = model.encode(images)
    with torch.autocast("cpu", torch.bfloat16):
        features = model.encode(images)
        masks, quality = model.decode(features[0], torch.tensor([[0.1, 0.2, 0.6, 0.7]]))
    assert 0 < (features - exact).norm() < 0.03 * exact.norm()
    assert masks.dtype == quality.dtype == torch.float32 and masks.isfinite().all()


def test_it_is_on_only_where_weights_are_downloaded():
    assert PlusOptions().for_method(IDPAPlus, "detection").sharpen is True
    assert plus_options().sharpen is False
    with pytest.raises(InputError, match="--sharpen on: --backbone random"):
        plus_options(sharpen=True)


@pytest.mark.pretrained
@pytest.mark.parametrize(("box", "small"), [(BOX, False), ((150, 30, 162, 46), True)])
def test_the_real_sam_mends_a_detectors_edges(box, small):
    options, truth = plus_options(), torch.tensor([box]) / 200
    segmenter = sharpen.Segmenter(load_backbone("detection", options, 1), options)
    prompt = truth + sharpen.sides(truth) * torch.tensor([-0.1, 0.1, -0.1, 0.1])
    (masks,) = segmenter([shot(box)], [prompt], small, 1)
    assert box_iou(prompt, truth) < 0.7 and box_iou(masks.extents, truth) > 0.8
