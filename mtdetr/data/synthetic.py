"""A small data set of shapes on mottled ground, for the demo and the tests."""

import colorsys
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from mtdetr.data.coco import write_coco
from mtdetr.data.labels import Example, LabelSet
from mtdetr.files import replacing

CLASSES = ("circle", "square", "triangle")
WIDTH, HEIGHT = 320, 240
SMOOTHING = 2


def _picture(path: Path, random: np.random.Generator) -> tuple[Image.Image, Example]:
    ground = (random.integers(25, 85, 3) + random.integers(-20, 20, (6, 8, 3))).astype(np.uint8)
    image = Image.fromarray(ground).resize((WIDTH * SMOOTHING, HEIGHT * SMOOTHING), Image.Resampling.BICUBIC)
    canvas = ImageDraw.Draw(image)
    boxes: list[tuple[int, ...]] = []
    labels = []
    for _ in range(random.integers(3, 8)):
        side = int(random.integers(36, 90))
        x, y = int(random.integers(WIDTH - side)), int(random.integers(HEIGHT - side))
        if any(x < x1 and x0 < x + side and y < y1 and y0 < y + side for x0, y0, x1, y1 in boxes):
            continue
        boxes.append((x, y, x + side, y + side))
        labels.append(int(random.integers(len(CLASSES))))
        left, top, right, bottom = (SMOOTHING * value for value in boxes[-1])
        colour = tuple(
            round(255 * part) for part in colorsys.hsv_to_rgb(random.random(), random.uniform(0.2, 0.8), 0.95)
        )
        if CLASSES[labels[-1]] == "triangle":
            canvas.polygon([(left, bottom), (right, bottom), (random.uniform(left, right), top)], colour)
        else:
            (canvas.ellipse if CLASSES[labels[-1]] == "circle" else canvas.rectangle)(
                (left, top, right, bottom), colour
            )
    example = Example(path, WIDTH, HEIGHT, np.array(boxes, np.float32), np.array(labels), np.zeros(len(labels), bool))
    return image.reduce(SMOOTHING), example


def write_shapes(folder: Path, labelled: int, validation: int, unlabelled: int) -> None:
    """Writes data/train.json, data/val.json, data/images and unlabeled. The same call gives the same files."""
    random = np.random.default_rng(0)
    for split, count in (("train", labelled), ("val", validation), ("unlabeled", unlabelled)):
        images = folder / ("unlabeled" if split == "unlabeled" else "data/images")
        images.mkdir(parents=True, exist_ok=True)
        examples = []
        for number in range(count):
            image, example = _picture(Path(f"{split}-{number:03}.jpg"), random)
            # An image that is written again would count as changed in a pool.
            if not (images / example.path).exists():
                with replacing(images / example.path) as partial:
                    image.save(partial, "JPEG", quality=92)
            examples.append(example)
        if split != "unlabeled":
            write_coco(LabelSet(CLASSES, (1, 2, 3), examples), folder / "data" / f"{split}.json")
