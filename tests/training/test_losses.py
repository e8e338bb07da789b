"""The losses against the same sums written out in plain Python, with matching by brute force."""

import math
from itertools import permutations

import pytest
import torch

from mtdetr.config import LossConfig
from mtdetr.data.targets import Targets
from mtdetr.model.detector import Output
from mtdetr.model.queries import Predictions
from mtdetr.training.hints import draw_hints
from mtdetr.training.losses import Pairs, as_layer, hint_loss, sigmoid_class_loss, soft_label_loss, supervised_loss
from mtdetr.training.matching import match

PAPER = LossConfig()
LAYERS, QUERIES, CLASSES = 2, 5, 3


def random_boxes(*shape):
    return torch.cat([0.2 + 0.6 * torch.rand(*shape, 2), 0.05 + 0.3 * torch.rand(*shape, 2)], -1)


def random_predictions(images, classes=CLASSES):
    return Predictions(2 * torch.randn(LAYERS, images, QUERIES, classes), random_boxes(LAYERS, images, QUERIES))


def hard_targets(counts):
    present = torch.arange(max(counts)) < torch.tensor(counts)[:, None]
    probs = torch.eye(CLASSES + 1)[torch.randint(CLASSES, present.shape)] * present[..., None]
    return Targets(random_boxes(*present.shape) * present[..., None], probs, present)


def overlaps(a, b):
    (ax0, ay0, ax1, ay1), (bx0, by0, bx1, by1) = ((x - w / 2, y - h / 2, x + w / 2, y + h / 2) for x, y, w, h in (a, b))
    shared = max(0, min(ax1, bx1) - max(ax0, bx0)) * max(0, min(ay1, by1) - max(ay0, by0))
    union = a[2] * a[3] + b[2] * b[3] - shared
    hull = (max(ax1, bx1) - min(ax0, bx0)) * (max(ay1, by1) - min(ay0, by0))
    return shared / union, shared / union - (hull - union) / hull


def box_term(a, b):
    return 5 * sum(abs(x - y) for x, y in zip(a, b, strict=True)) + 2 * (1 - overlaps(a, b)[1])


def focal(logit, positive):
    p = 1 / (1 + math.exp(-logit))
    return -0.25 * (1 - p) ** 2 * math.log(p) if positive else -0.75 * p**2 * math.log(1 - p)


def best_queries(logits, boxes, wanted):
    def cost(query, box, probs):
        classes = sum(p * (focal(x, True) - focal(x, False)) for p, x in zip(probs, logits[query], strict=False))
        return 2 * classes + box_term(boxes[query], box)

    orders = permutations(range(len(boxes)), len(wanted))
    return min(orders, key=lambda order: sum(cost(q, *target) for q, target in zip(order, wanted, strict=True)))


def problems(predictions, targets):
    """For each layer and image: logits, boxes, and the target of each matched query."""
    for layer_logits, layer_boxes in zip(predictions.logits.tolist(), predictions.boxes.tolist(), strict=True):
        for logits, boxes, (true_boxes, probs, present) in zip(
            layer_logits, layer_boxes, zip(*targets, strict=True), strict=True
        ):
            wanted = list(zip(true_boxes[present].tolist(), probs[present].tolist(), strict=True))
            yield logits, boxes, dict(zip(best_queries(logits, boxes, wanted), wanted, strict=True))


def plain_supervised(predictions, targets, class_term=lambda logit, iou: focal(logit, iou is not None)):
    total = 0
    for logits, boxes, matched in problems(predictions, targets):
        for query, row in enumerate(logits):
            box, probs = matched.get(query, (None, [0] * len(row)))
            ious = [overlaps(boxes[query], box)[0] if p else None for p in probs]
            total += 2 * sum(class_term(logit, iou) for logit, iou in zip(row, ious, strict=False))
            total += box_term(boxes[query], box) if box else 0
    return total


@pytest.mark.parametrize("counts", [(3, 1, 0), (0, 0), (5,)])
def test_supervised_loss(counts):
    torch.manual_seed(0)
    predictions, targets = random_predictions(len(counts)), hard_targets(counts)
    loss = supervised_loss(Output(predictions, None), targets, PAPER)
    assert loss.item() == pytest.approx(plain_supervised(predictions, targets), rel=1e-5)


def test_proposals_with_one_logit_take_every_class_as_an_object():
    torch.manual_seed(1)
    layers, targets, proposals = random_predictions(2), hard_targets((2, 3)), random_predictions(2, classes=1)
    objects = targets._replace(probs=torch.tensor([1.0, 0]).expand(2, 3, 2))
    first = Predictions(proposals.logits[:1], proposals.boxes[:1])
    loss = supervised_loss(Output(layers, Predictions(first.logits[0], first.boxes[0])), targets, PAPER)
    assert loss.item() == pytest.approx(plain_supervised(layers, targets) + plain_supervised(first, objects), rel=1e-5)


def test_iou_aware_loss():
    def class_term(logit, iou):
        p = 1 / (1 + math.exp(-logit))
        if iou is None:
            return -(p**2) * math.log(1 - p)
        target = max(0.01, p**0.25 * iou**0.75)
        return -target * math.log(p) - (1 - target) * math.log(1 - p)

    torch.manual_seed(2)
    predictions, targets = random_predictions(2), hard_targets((4, 2))
    loss = supervised_loss(Output(predictions, None), targets, LossConfig(iou_aware=True))
    assert loss.item() == pytest.approx(plain_supervised(predictions, targets, class_term), rel=1e-5)


def test_soft_loss_teaches_every_class_distribution_and_only_the_boxes_of_objects():
    torch.manual_seed(3)
    predictions = random_predictions(2)
    probs = (2 * torch.randn(2, QUERIES, CLASSES + 1) + torch.tensor([0, 0, 0, 1.5])).softmax(-1)
    present = torch.tensor([[True] * 5, [True, False, True, True, False]])
    targets = Targets(random_boxes(2, QUERIES), probs, present)
    assert 0 < (probs.argmax(-1) == CLASSES)[present].sum() < present.sum()
    expected = 0
    for logits, boxes, matched in problems(predictions, targets):
        for query, row in enumerate(logits):
            box, teacher = matched.get(query, (None, [0, 0, 0, 1]))
            scale = math.log(1 + sum(map(math.exp, row)))
            expected -= 2 * sum(p * (logit - scale) for p, logit in zip(teacher, [*row, 0], strict=True))
            expected += box_term(boxes[query], box) if max(teacher) > teacher[-1] else 0
    assert soft_label_loss(predictions, targets, PAPER).item() == pytest.approx(expected, rel=1e-5)


def test_matching_survives_nan_and_boxes_of_negative_size():
    torch.manual_seed(4)
    predictions, targets = random_predictions(1), hard_targets((3,))
    predictions.logits[:, :, 0] = math.nan
    predictions.boxes[:, :, 1] = math.inf
    predictions.boxes[:, :, 2, 2:] = -0.1
    assert [sorted(layer[0]) for layer in match(predictions, targets, PAPER).tolist()] == [[2, 3, 4]] * LAYERS


def test_with_more_targets_than_queries_each_query_gets_one():
    torch.manual_seed(5)
    queries = match(random_predictions(1), hard_targets((8,)), PAPER)
    assert sorted(queries[0, 0].tolist()) == [-1, -1, -1, 0, 1, 2, 3, 4]


def test_with_a_rivalry_layer_each_box_teaches_several_queries_before_it_and_one_after():
    torch.manual_seed(6)
    layers, after, targets = random_predictions(2), random_predictions(2), hard_targets((2, 1))
    twice = Targets(*(tensor.repeat_interleave(2, 1) for tensor in targets))
    output = Output(layers, contested=Predictions(after.logits[0], after.boxes[0]))
    expected = plain_supervised(layers, twice) / 2 + plain_supervised(as_layer(output.contested), targets)
    assert supervised_loss(output, targets, LossConfig(matches=2)).item() == pytest.approx(expected, rel=1e-5)


def test_hints_start_near_their_own_boxes_and_an_empty_image_gives_no_loss():
    torch.manual_seed(7)
    targets = hard_targets((3, 0))
    hints = draw_hints(targets, torch.rand(2, QUERIES, 5))
    assert hints.targets.present.tolist() == [[True] * QUERIES, [False] * QUERIES]
    pairs = zip(hints.boxes[0].tolist(), hints.targets.boxes[0].tolist(), strict=True)
    assert all(0.15 < overlaps(start, goal)[0] < 1 and goal in targets.boxes[0].tolist() for start, goal in pairs)
    predictions = random_predictions(2)
    alone = (
        plain_supervised(
            Predictions(*(tensor[:, :1, [query]] for tensor in predictions)),
            Targets(*(tensor[:1, [query]] for tensor in hints.targets)),
        )
        for query in range(QUERIES)
    )
    assert hint_loss(predictions, hints.targets, PAPER).item() == pytest.approx(sum(alone), rel=1e-5)


def test_doubt_fades_the_class_loss_towards_even_odds_and_leaves_labels_as_they_are():
    logits, probs = torch.randn(1, 1, 4, 1), torch.tensor([0, 0.5, 0.75, 1]).view(1, 1, 4, 1)
    pairs = Pairs(probs, torch.full((1, 1, 4), 0.7), torch.zeros(()))
    plain, doubting = (sigmoid_class_loss(logits, pairs, LossConfig(iou_aware=True, doubt=doubt)) for doubt in (0, 2))
    assert (doubting / plain).flatten().tolist() == pytest.approx([1, 0, 0.25, 1])
