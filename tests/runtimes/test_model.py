import numpy as np
import pytest
import torch
from PIL import Image

from mtdetr.errors import ImageError, UserError
from mtdetr.runtimes.model import Model
from mtdetr.runtimes.torch_runtime import TorchRuntime
from tests.tiny import tiny_detector

CPU = torch.device("cpu")
MIXED_SIZES = [(120, 60), (60, 120), (122, 61), (80, 80), (61, 122), (124, 62)]


@pytest.fixture(scope="module")
def model():
    return Model(TorchRuntime(tiny_detector("refined"), CPU))


def picture(width, height):
    return np.random.default_rng([width, height]).integers(0, 256, (height, width, 3), np.uint8)


def assert_same(result, expected):
    assert (result.width, result.height) == (expected.width, expected.height)
    np.testing.assert_allclose(result.boxes, expected.boxes, atol=1e-2)
    np.testing.assert_allclose(result.probs, expected.probs, atol=1e-4)
    np.testing.assert_allclose(result.embedding, expected.embedding, atol=1e-4)


def test_paths_pil_images_and_arrays_give_the_same(model, tmp_path):
    array, path = picture(70, 50), tmp_path / "picture.png"
    Image.fromarray(array).save(path)
    sources = [path, str(path), Image.fromarray(array), array]
    results = model.predict(sources)
    assert [result.path for result in results] == [str(path), str(path), None, None]
    for source, result in zip(sources, results, strict=True):
        (alone,) = model.predict(source)
        assert_same(result, results[0])
        assert_same(alone, results[0])
    assert len(model.predict(np.stack([array, array]))) == 2
    assert model.predict([]) == []


@pytest.mark.parametrize("batch_size", [None, 2])
def test_results_keep_their_order_and_do_not_depend_on_batch_neighbours(model, batch_size):
    pictures = [picture(*size) for size in MIXED_SIZES]
    results = model.predict(iter(pictures), batch_size)
    assert [(result.width, result.height) for result in results] == MIXED_SIZES
    for source, result in zip(pictures, results, strict=True):
        assert_same(result, model.predict(source)[0])


def test_a_bad_image_fails_predict_but_only_its_own_place_in_a_stream(model, tmp_path):
    bad = tmp_path / "bad.jpg"
    bad.write_text("no picture")
    sources = [picture(40, 40), bad, np.zeros((40, 40, 3), np.float32), picture(40, 40)]
    with pytest.raises(ImageError, match=r"bad\.jpg"):
        model.predict(sources)
    failed = {index: isinstance(outcome, ImageError) for index, outcome in model.stream(sources)}
    assert failed == {0: False, 1: True, 2: True, 3: False}


class WhiteFinder:
    """A runtime with a known right answer: the box around the white pixels of a single image."""

    name, device = "white", CPU

    def __init__(self, card):
        self.card = card

    def __call__(self, images):
        rows, columns = torch.where(images[0, 0] > 127)
        size = torch.tensor([images.shape[3], images.shape[2]])
        low, high = torch.stack([columns.min(), rows.min()]), torch.stack([columns.max(), rows.max()]) + 1
        box = torch.cat([(low + high) / 2 / size, (high - low) / size])
        return box[None, None], torch.full((1, 1, 4), 0.25), torch.ones(1, 1)


@pytest.mark.parametrize("variant", ["vit", "plain"])
def test_boxes_are_in_the_pixels_of_a_non_square_image(variant):
    image = Image.new("RGB", (300, 100))
    image.paste("white", (180, 10, 270, 40))
    (result,) = Model(WhiteFinder(tiny_detector(variant).card)).predict(image)
    np.testing.assert_allclose(result.boxes, [[180, 10, 270, 40]], atol=2)


def test_a_batch_size_below_one_is_refused(model):
    with pytest.raises(UserError, match="batch size"):
        model.predict(picture(40, 40), batch_size=0)
