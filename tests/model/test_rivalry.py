import torch

from mtdetr.model.queries import Predictions
from mtdetr.model.rivalry import Rivalry
from tests.tiny import tiny_detector

HERE, THERE = [0.3, 0.3, 0.2, 0.2], [0.7, 0.7, 0.2, 0.2]


def test_only_the_weaker_of_two_queries_on_one_object_is_lowered():
    logits = torch.tensor([[[2.0, -6], [1.5, -6], [-6, 1], [1, -6]]])
    boxes = torch.tensor([[HERE, [0.31, 0.3, 0.2, 0.2], HERE, THERE]])
    after = Rivalry()(Predictions(logits, boxes))
    best, duplicate, other_class, other_place = (logits - after.logits)[0, :, 0].tolist()
    assert duplicate > 4
    assert max(best, other_class, other_place) < 0.1
    assert after.boxes is boxes


def test_hints_learn_from_the_image_and_tell_the_real_queries_nothing():
    detector, images = tiny_detector(), torch.rand(2, 3, 96, 96) * 255
    plain, hinted = detector(images), detector(images, None, torch.tensor([[HERE, THERE]] * 2))
    torch.testing.assert_close(hinted.answer, plain.answer, atol=1e-4, rtol=0)
    assert hinted.hinted.boxes.shape == (2, 2, 2, 4)
    assert not torch.allclose(hinted.hinted.logits[:, 0], hinted.hinted.logits[:, 1], atol=1e-3)
