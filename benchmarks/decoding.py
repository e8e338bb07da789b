"""Large photos: CPU time from file to network input, against decoding them whole, and what that does to the pixels.

    python benchmarks/decoding.py IMAGES

The photos are mosaics of IMAGES at their own scale, so that they have real detail down to the pixel.
"""

import argparse
import io
from itertools import cycle, product
from time import process_time

from PIL import Image

from mtdetr.config import ImageConfig
from mtdetr.data.images import read_image
from mtdetr.data.listing import list_images
from mtdetr.data.resizing import prepare, read_for_network

PHOTO, TILE, PHOTOS = (6000, 4000), 320, 4
INPUTS = {
    "224": ImageConfig(size=224, max_size=None),
    "448": ImageConfig(size=448, max_size=None),
    "800": ImageConfig(),
}


def mosaic(paths):
    photo = Image.new("RGB", PHOTO)
    for corner in product(range(0, PHOTO[0], TILE), range(0, PHOTO[1], TILE)):
        photo.paste(read_image(next(paths)), corner)
    photo.save(file := io.BytesIO(), "JPEG", quality=92)
    return file.getvalue()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images")
    paths = cycle(list_images(parser.parse_args().images))
    photos = [mosaic(paths) for _ in range(PHOTOS)]
    for name, config in INPUTS.items():
        whole_seconds = reduced_seconds = difference = 0
        for photo in photos:
            started = process_time()
            whole = prepare(read_image(photo), config)
            between = process_time()
            reduced = prepare(read_for_network(photo, config)[0], config)
            whole_seconds += between - started
            reduced_seconds += process_time() - between
            difference += (whole.float() - reduced).abs().mean().item()
        print(
            f"input {name}: {whole_seconds / reduced_seconds:.1f} times as fast, "
            f"{1000 * reduced_seconds / PHOTOS:.0f} ms a photo, mean difference {difference / PHOTOS:.2f} of 255"
        )


if __name__ == "__main__":
    main()
