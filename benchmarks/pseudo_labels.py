"""Draws what the second stage teaches: the teacher's view, its boxes in the student's view, and the matched queries.

python benchmarks/pseudo_labels.py RUN --out pseudo-labels.jpg

The run's teacher plays both parts, as at the start of the stage. In the last two columns, equal numbers and colours
mark a match. A mosaic also shows the pictures of the next three rows.
"""

import argparse
from pathlib import Path

import torch
from torchvision.transforms.v2.functional import to_pil_image

from mtdetr.boxes import to_corners
from mtdetr.data.batches import Draw, unlabelled_batch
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
    parser.add_argument("--images", type=int, default=6)
    parser.add_argument("--out", default="pseudo-labels.jpg")
    options = parser.parse_args()
    config = build_config(read_settings(RunFolder(options.run).config), {"supervised_only": False})
    detector = read_detector(options.run)
    library = Library(select_data(config).unlabelled, config.image, [0])

    batch = unlabelled_batch(library, Draw(0, options.images, range(options.images), (0,)), config)
    weak, strong = batch.weak.pixels, batch.strong.shown(torch.device("cpu"))
    seen = pseudo_labels(detector(weak).answer, config.teacher)
    targets, answered = seen.placed(batch.weak_to_strong), detector(strong).answer
    targets = targets._replace(present=targets.objects())
    queries = match(as_layer(answered), targets, config.loss)[0]

    tiles = []
    for view, (source, *_) in enumerate(batch.weak_to_strong.sources):
        rows = targets.present[view]
        for pixels, boxes in (
            (weak[source], seen.boxes[source, seen.objects()[source]]),
            (strong[view], targets.boxes[view, rows]),
            (strong[view], answered.boxes[view, queries[view, rows]]),
        ):
            picture = to_pil_image(pixels.byte())
            corners, numbers = to_corners(boxes) * torch.tensor(picture.size * 2), range(len(boxes))
            tiles.append(draw_boxes(picture, corners, numbers, list(map(str, numbers))))
    contact_sheet(tiles, columns=3).save(options.out)


if __name__ == "__main__":
    main()
