"""A contact sheet of labelled images, on which misplaced boxes and mixed-up classes show at a glance."""

from collections.abc import Iterator
from itertools import chain, islice, zip_longest
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from mtdetr.data.dataset import Dataset
from mtdetr.data.drawing import TILE_SIDE, contact_sheet, draw_boxes
from mtdetr.data.images import read_image
from mtdetr.data.labels import Example, Fault, LabelSet, Skipped
from mtdetr.errors import ImageError
from mtdetr.files import replacing

TILES, COLUMNS = 16, 4
SEARCHED_IMAGES = 5000
TITLE_HEIGHT, TITLE_LETTERS, CAPTION_LETTERS = 20, 64, 24


def _telling(labels: LabelSet, noted: set[Path]) -> list[Example]:
    """Those that a note names, then one for each class from the rarest on, then any. Always the same ones."""
    order = np.random.default_rng(0).permutation(len(labels.examples))[:SEARCHED_IMAGES]
    shuffled = [labels.examples[index] for index in order]
    first_with = {label: example for example in reversed(shuffled) for label in example.labels.tolist()}
    counts = labels.box_counts(crowd=True)
    by_class = [first_with[label] for label in sorted(first_with, key=counts.__getitem__)]
    named = [example for example in labels.examples if example.path in noted]
    return list({example.path: example for example in named + by_class + shuffled[:TILES]}.values())


def _tile(split: str, example: Example, labels: LabelSet) -> Image.Image:
    # The built-in font has only Latin letters. `check` prints the id beside each name.
    names = [
        name[:CAPTION_LETTERS] if name.isascii() and name.isprintable() else f"id {category_id}"
        for name, category_id in zip(labels.classes, labels.category_ids, strict=True)
    ]
    captions = [
        names[label] + " (ignored)" * crowd for label, crowd in zip(example.labels, example.crowd.tolist(), strict=True)
    ]
    picture = draw_boxes(read_image(example.path), example.boxes, example.labels.tolist(), captions)
    tile = Image.new("RGB", (TILE_SIDE, picture.height + TITLE_HEIGHT), "white")
    tile.paste(picture, (0, TITLE_HEIGHT))
    name = ascii(example.path.name)[1:-1]
    title = f"{split}{'' if captions else ', no boxes'}: {name[:TITLE_LETTERS]}"
    ImageDraw.Draw(tile).text((0, 3), title, fill="black", font=ImageFont.load_default(13))
    return tile


def _tiles(dataset: Dataset, broken: list[Skipped]) -> Iterator[Image.Image]:
    """The splits take turns."""
    noted = {note.paths[0] for note in dataset.notes if note.paths}
    queues = [[(split, example) for example in _telling(labels, noted)] for split, labels in dataset.splits.items()]
    for split, example in filter(None, chain.from_iterable(zip_longest(*queues))):
        try:
            yield _tile(split, example, dataset.splits[split])
        except ImageError as error:
            broken.append(Skipped(error.source, error.reason, Fault.BROKEN_IMAGE))


def write_sheet(dataset: Dataset, file: Path, broken: list[Skipped]) -> bool:
    """Returns whether there was anything to draw. Images that fail only when decoded are added to `broken`."""
    tiles = list(islice(_tiles(dataset, broken), TILES))
    if tiles:
        with replacing(file) as partial:
            kind = "PNG" if file.suffix.lower() == ".png" else "JPEG"
            contact_sheet(tiles, min(COLUMNS, len(tiles))).save(partial, kind, quality=90)
    return bool(tiles)
