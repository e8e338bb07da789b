import numpy as np
import pytest
import torch

from mtdetr.data.labels import Example, LabelSet
from mtdetr.settings import build_config
from mtdetr.training.adapt import adapted_settings


def adapted(side=200, boxes=3, images=25, pixels=1000, **settings):
    corners = np.tile(np.float32([0, 0, side, side]), (boxes, 1))
    example = Example(None, pixels, pixels, corners, np.zeros(boxes, int), np.zeros(boxes, bool))
    config = build_config({"preset": "small"}, settings)
    return adapted_settings(config, LabelSet(("a",), (1,), [example] * images), torch.device("cpu"))


@pytest.mark.parametrize(
    ("case", "size"),
    [
        ({"side": 200}, 224),
        ({"side": 60}, 336),
        ({"side": 10}, 448),
        ({"side": 10, "time": "30m"}, 336),
        ({"side": 10, "time": "5m"}, 224),
        ({"side": 2, "pixels": 200}, 224),
        ({"side": 2, "pixels": 300}, 224),
    ],
)
def test_small_objects_get_more_pixels_if_the_images_and_the_time_have_them(case, size):
    assert adapted(**case)["image.size"] == size


@pytest.mark.parametrize(
    ("case", "zoom"),
    [({"side": 200}, (1, 1)), ({"side": 10, "time": "5m"}, (1.2, 2)), ({"side": 2, "pixels": 200}, (1, 1))],
)
def test_the_teacher_sees_close_ups_of_objects_that_the_size_leaves_too_small(case, zoom):
    assert adapted(**case)["views.weak_zoom"] == zoom


def test_batches_are_used_again_only_where_the_features_keep():
    assert adapted()["schedule.uses"] == 4
    assert "schedule.uses" not in adapted(**{"optimizer.backbone_rate": 0.1})


def test_crowded_images_get_more_queries():
    assert [adapted(boxes=boxes)["model.queries"] for boxes in (3, 130, 5000)] == [100, 300, 900]


def test_more_labels_get_more_steps_unless_a_budget_is_given():
    assert [adapted(images=images)["steps"] for images in (25, 900)] == [2000, 12000]
    assert "steps" not in adapted(time="5m")
