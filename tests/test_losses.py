"""Matching and the two losses against loops and worked examples."""

import math

import pytest
import torch
from by_hand import close

from data import Target
from losses import PATCHES_PER_BOX, box_cost, classification_loss, detection_loss, match


def random_boxes(n):
    corner = 0.5 * torch.rand(n, 2)
    return torch.cat([corner, corner + 0.1 + 0.4 * torch.rand(n, 2)], 1)


def iou_and_cost(a, b):
    def area(x0, y0, x1, y1):
        return max(x1 - x0, 0) * max(y1 - y0, 0)

    def centre_and_size(x0, y0, x1, y1):
        return (x0 + x1) / 2, (y0 + y1) / 2, x1 - x0, y1 - y0

    both = area(*map(max, a[:2], b[:2]), *map(min, a[2:], b[2:]))
    hull = area(*map(min, a[:2], b[:2]), *map(max, a[2:], b[2:]))
    union = area(*a) + area(*b) - both
    l1 = sum(abs(p - q) for p, q in zip(centre_and_size(*a), centre_and_size(*b)))
    return both / union, 5 * l1 + 2 * (1 - both / union + (hull - union) / hull)


def owners(cost):
    """Patch -> the box that it answers for."""
    owner = {}
    for box, row in enumerate(cost):
        for patch in sorted(range(len(row)), key=row.__getitem__)[:PATCHES_PER_BOX]:
            if patch not in owner or row[patch] < cost[owner[patch]][patch]:
                owner[patch] = box
    while left := [box for box in range(len(cost)) if box not in owner.values()]:
        own = [[p for p in owner if owner[p] == box] for box in range(len(cost))]
        best = {min(mine, key=row.__getitem__) for mine, row in zip(own, cost) if mine}
        if not (spare := set(range(len(cost[0]))) - best):
            break
        wishes = {box: min(spare, key=cost[box].__getitem__) for box in left}
        for box in sorted(left, key=lambda box: -cost[box][wishes[box]]):  # the cheapest last
            owner[wishes[box]] = box
    return owner


def cross_entropy(p, target):
    return -target * math.log(p) - (1 - target) * math.log(1 - p)


def test_box_cost_equals_a_loop():
    truth, boxes = random_boxes(3), random_boxes(9)
    expected = [[iou_and_cost(a, b)[1] for b in boxes.tolist()] for a in truth.tolist()]
    close(box_cost(truth, boxes), torch.tensor(expected))


@pytest.mark.parametrize("n, L", [(1, 9), (3, 9), (12, 9), (2, 2)])
def test_matching_equals_a_loop(n, L):
    cost = torch.randn(n, L)
    assert {patch: box for box, patch in match(cost).nonzero().tolist()} == owners(cost.tolist())


def test_each_of_five_nested_boxes_gets_a_patch():
    margins = 0.2 + 0.01 * torch.arange(5.0)[:, None]
    truth = torch.cat([margins, margins, 1 - margins, 1 - margins], 1)
    guesses = truth[0] + 0.001 * torch.arange(9.0)[:, None]  # all fit the outermost best
    matched = match(box_cost(truth, guesses))
    assert matched.any(1).all() and matched.sum(0).max() == 1


@pytest.mark.parametrize("labels", [[], [1], [2, 0, 2]])
def test_detection_loss_equals_a_loop(labels):
    logits, boxes, truth = 2 * torch.randn(25, 3), random_boxes(25), random_boxes(len(labels))
    p = logits.sigmoid().tolist()
    pairs = [[iou_and_cost(a, b) for b in boxes.tolist()] for a in truth.tolist()]
    owner = owners(
        [[cost - p[i][c] for i, (_, cost) in enumerate(r)] for r, c in zip(pairs, labels)]
    )
    total = sum(pairs[box][patch][1] for patch, box in owner.items())
    for i in range(25):
        for c in range(3):
            quality = pairs[owner[i]][i][0] if i in owner and labels[owner[i]] == c else 0
            total += (p[i][c] - quality) ** 2 * cross_entropy(p[i][c], quality)
    found = detection_loss(logits, boxes, Target(torch.tensor(labels).long(), truth, torch.ones(3)))
    assert found.item() == pytest.approx(total / PATCHES_PER_BOX / max(len(labels), 1), rel=1e-4)


def test_only_matched_boxes_get_a_gradient_and_none_through_the_iou():
    boxes, truth = random_boxes(9).requires_grad_(), random_boxes(1)
    loss = detection_loss(torch.zeros(9, 1), boxes, Target(torch.tensor([0]), truth, torch.ones(1)))
    cheapest = box_cost(truth, boxes)[0].sort().values[:PATCHES_PER_BOX].mean()
    close(torch.autograd.grad(loss, boxes), torch.autograd.grad(cheapest, boxes))


def test_every_class_weighs_the_same_however_rare():
    labels, logits = torch.tensor([0, 0, 0, 0, 0, 1, 1, 3]), torch.randn(8, 4)  # class 2 is absent
    truth = torch.eye(4)[labels]
    each = [-logits.softmax(1)[labels == c, c].log().mean() for c in (0, 1, 3)]
    close(classification_loss(logits, truth, truth.mean(0), False), sum(each) / 3)


def test_multi_label_loss_balances_yes_and_no_for_each_class():
    truth = torch.tensor([[1.0, 1, 0], [0, 1, 0], [0, 1, 0], [0, 0, 0], [0, 0, 0]])
    logits = torch.randn(5, 3)
    p, yes = logits.sigmoid(), truth.bool()
    each = [-p[yes[:, c], c].log().mean() - (1 - p[~yes[:, c], c]).log().mean() for c in (0, 1)]
    close(classification_loss(logits, truth, truth.mean(0), True), sum(each) / 2 / 2)
