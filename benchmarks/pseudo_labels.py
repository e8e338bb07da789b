"""Draws what the second stage teaches: the teacher's view, its boxes in the student's view, and the matched queries.

python benchmarks/pseudo_labels.py RUN --out pseudo-labels.jpg

The run's teacher plays both parts, as at the start of the stage. Equal numbers and colours mark a match.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from torchvision.transforms.v2.functional import to_pil_image

from mtdetr.boxes import to_corners
from mtdetr.data.batches import unlabelled_batch
from mtdetr.data.drawing import contact_sheet, draw_boxes
from mtdetr.data.library import Library
from mtdetr.model.sources import read_detector
from mtdetr.runs import RunFolder
from mtdetr.settings import build_config, read_settings
from mtdetr.training.losses import as_layer
from mtdetr.training.matching import match
from mtdetr.training.selection import select_data
from mtdetr.training.teacher import pseudo_labels


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("--images", type=int, default=4)
    parser.add_argument("--out", default="pseudo-labels.jpg")
    options = parser.parse_args()
    config = build_config(read_settings(RunFolder(options.run).config), {"supervised_only": False})
    detector, random = read_detector(options.run), np.random.default_rng(0)
    library = Library(select_data(config).unlabelled, config.image, [0])

    tiles = []
    for number in range(options.images):
        batch = unlabelled_batch(library, range(number, number + 1), config, random)
        strong = batch.strong.distorted(config.views.strong, random, torch.device("cpu"))
        seen, answered = detector(batch.weak.pixels).answer, detector(strong.pixels).answer
        targets = pseudo_labels(seen, batch.weak_to_strong, config.teacher)
        queries = match(as_layer(answered), targets, config.loss)[0, 0]
        rows = targets.objects()[0].nonzero()[:, 0]
        views = [(batch.weak, seen.boxes[0, rows]), (strong, targets.boxes[0, rows])]
        for images, boxes in [*views, (strong, answered.boxes[0, queries[rows]])]:
            picture = to_pil_image(images.pixels[0].byte())
            corners = to_corners(boxes) * torch.tensor(picture.size * 2)
            tiles.append(draw_boxes(picture, corners, range(len(rows)), [str(n) for n in range(len(rows))]))
    contact_sheet(tiles, columns=3).save(options.out)


if __name__ == "__main__":
    main()
