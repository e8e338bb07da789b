import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw
from scipy import ndimage
from torchvision.ops import masks_to_boxes
from torchvision.transforms.v2 import functional as transforms

from mtdetr.boxes import to_centres, to_corners
from mtdetr.config import Augmentation
from mtdetr.data.batches import Draw, labelled_batch, unlabelled_batch
from mtdetr.data.colour import distort
from mtdetr.data.copies import Lookalikes, read_thumbnail, thumbnail
from mtdetr.data.geometry import random_tiles
from mtdetr.data.images import read_image
from mtdetr.data.labels import Example, LabelSet
from mtdetr.data.library import Library
from mtdetr.data.targets import Targets
from mtdetr.errors import UserError
from mtdetr.settings import build_config

CORNERS = (110, 50, 170, 90)
WARPS = {"zoom": (0.7, 1.1), "translate": 0.05, "rotate": 30, "shear": 20, "warp_probability": 1, "mosaic": 0}
PLAIN = {"jitter": 0, "greyscale": 0, "blur": 0, "cutout": False}


@pytest.fixture(scope="module")
def marked(tmp_path_factory):
    """A white rectangle, off centre, on a wide black image."""
    path = tmp_path_factory.mktemp("marked") / "image.png"
    image = Image.new("RGB", (300, 160))
    ImageDraw.Draw(image).rectangle((*CORNERS[:2], CORNERS[2] - 1, CORNERS[3] - 1), "white")
    image.save(path)
    return path


def configured(preset):
    image = {"size": 224, "max_size": 448 if preset == "paper" else None}
    return build_config({"preset": preset, "image": image, "views": {"labelled": WARPS, "strong": WARPS}})


def white_boxes(images):
    """Normalised corners [B, 1, 4] of the white patch, found in the pixels."""
    corners = masks_to_boxes(images.pixels[:, 2] > 180) + torch.tensor([0, 0, 1, 1])
    return (corners / torch.tensor(images.sizes).repeat(1, 2))[:, None]


@pytest.mark.parametrize("preset", ["paper", "small"])
@given(seed=st.integers(0, 1000))
def test_boxes_follow_the_pixels_into_every_view(marked, preset, seed):
    config, draw = configured(preset), Draw(0, 2, range(2), (seed,))
    library = Library([marked], config.image, [0])
    example = Example(marked, 300, 160, np.array([CORNERS] * 2, np.float32), np.array([0, 0]), np.array([False, True]))
    batch = labelled_batch(LabelSet(("a",), (7,), [example]), library, draw, config)
    torch.testing.assert_close(to_corners(batch.targets.boxes), white_boxes(batch.images), atol=0.02, rtol=0)

    pair = unlabelled_batch(library, draw, config)
    seen = Targets(to_centres(white_boxes(pair.weak)), torch.ones(2, 1, 2), torch.ones(2, 1, dtype=torch.bool))
    moved = seen.placed(pair.weak_to_strong)
    assert moved.present.all()
    torch.testing.assert_close(to_corners(moved.boxes), white_boxes(pair.strong), atol=0.025, rtol=0)


@given(seed=st.integers(0, 1000))
def test_each_box_of_a_mosaic_lies_on_its_own_picture(tmp_path_factory, seed):
    folder, colours = tmp_path_factory.mktemp("colours"), [(255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 255)]
    examples = []
    for label, colour in enumerate(colours):
        image = Image.new("RGB", (300, 160))
        image.paste(colour, CORNERS)
        image.save(path := folder / f"{label}.png")
        examples.append(Example(path, 300, 160, np.float32([CORNERS]), np.array([label]), np.array([False])))
    config = build_config({"preset": "small", "views.labelled.mosaic": 1})
    library = Library([example.path for example in examples], config.image, [seed])
    images, targets = labelled_batch(
        LabelSet(tuple("rgbw"), (1, 2, 3, 4), examples), library, Draw(0, 4, range(1, 3), (seed,)), config
    )
    assert targets.present.sum() >= 6
    for pixels, boxes, probs, present in zip(images.pixels, *targets, strict=True):
        for corners, label in zip(to_corners(boxes[present]) * 224, probs[present].argmax(-1), strict=True):
            painted = ((pixels.permute(1, 2, 0) - torch.tensor(colours[label])).abs().amax(-1) < 100).numpy()
            [(rows, columns)] = ndimage.find_objects(painted.astype(int))
            assert corners.tolist() == pytest.approx([columns.start, rows.start, columns.stop, rows.stop], abs=1.5)


def test_a_mosaic_keeps_the_shape_of_each_picture_where_the_model_does():
    sizes = [(320, 160), (160, 320), (224, 224), (320, 160)]
    tiles = random_tiles(Augmentation(mosaic=1), 0, sizes.__getitem__, np.random.default_rng(0))
    shown = [np.diag(tile.matrix)[:2] * sizes[0] for tile in tiles]
    assert [width / height for width, height in shown] == pytest.approx([2, 0.5, 1, 2])
    assert len(random_tiles(Augmentation(mosaic=1), 0, lambda _: (1, 800), np.random.default_rng(0))) == 1


def test_the_mask_covers_each_image_and_no_padding(marked):
    config = configured("paper")
    images = unlabelled_batch(Library([marked], config.image, [0]), Draw(0, 6, range(6), (0,)), config).weak
    mask = images.mask(torch.device("cpu"))
    assert [(int(row[0].sum()), int(row[:, 0].sum())) for row in mask] == images.sizes


def test_each_colour_change_does_what_torchvision_does(shapes):
    images = transforms.to_image(read_image(shapes / "unlabeled" / "unlabeled-000.jpg"))[None]

    def changed(seed=0, **settings):
        return distort(images, [(320, 240)], Augmentation(**PLAIN | settings), [np.random.default_rng(seed)])

    torch.testing.assert_close(changed(), images.float(), atol=0.01, rtol=0)
    torch.testing.assert_close(changed(greyscale=1), transforms.rgb_to_grayscale(images.float(), 3), atol=0.1, rtol=0)
    blurs = [transforms.gaussian_blur(images.float(), 13, sigma) for sigma in np.arange(0.1, 2, 0.02).tolist()]
    assert min((changed(blur=1) - blur)[..., 6:-6, 6:-6].abs().max() for blur in blurs) < 2
    for settings in ({"blur": 1}, {"jitter": 1}, {"cutout": True}):
        assert max((changed(seed, **settings) - images).abs().max() for seed in range(3)) > 5


def test_an_epoch_shows_each_image_once_without_broken_ones_or_copies_of_validation_images(shapes, tmp_path):
    good = sorted((shapes / "unlabeled").iterdir())
    validation = read_image(shapes / "data" / "images" / "val-000.jpg")
    validation.resize((200, 150)).save(tmp_path / "copy.jpg", quality=70)
    (tmp_path / "cut.jpg").write_bytes(good[0].read_bytes()[:2000])
    bad, image, banned = (
        [tmp_path / "copy.jpg", tmp_path / "cut.jpg"],
        configured("small").image,
        Lookalikes([thumbnail(validation)]),
    )
    library = Library(good + bad, image, [0], banned)
    assert {library.draw(number)[0] for number in range(14)} == set(range(12))
    with pytest.raises(UserError, match="No usable image"):
        Library(bad, image, [0], banned).draw(0)


def test_a_large_photo_that_was_decoded_small_still_matches_its_copies(shapes, tmp_path):
    photo = read_image(shapes / "data" / "images" / "val-000.jpg").resize((2816, 2112))
    photo.save(tmp_path / "photo.jpg")
    banned = Lookalikes([read_thumbnail(tmp_path / "photo.jpg")])
    assert photo in banned
    assert photo.resize((400, 300)) in banned
    assert read_image(shapes / "data" / "images" / "val-001.jpg") not in banned
