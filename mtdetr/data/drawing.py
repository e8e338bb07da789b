"""Boxes on pictures, for people to look at."""

import colorsys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from PIL import Image, ImageColor, ImageDraw, ImageFont

from mtdetr.data.images import read_image

if TYPE_CHECKING:  # it imports torch, which `check` does without
    from mtdetr.model.result import Result

TILE_SIDE = 480
GAP = 6
DARK = 115
GOLDEN_RATIO = 0.618034


def class_colour(label: int) -> str:
    """Neighbouring labels get hues far apart."""
    channels = colorsys.hsv_to_rgb((0.55 + label * GOLDEN_RATIO) % 1, 0.8, 1)
    return "#" + bytes(round(255 * channel) for channel in channels).hex()


def draw_boxes(image: Image.Image, boxes: Any, labels: Sequence[int], captions: Sequence[str]) -> Image.Image:
    """A copy of `image`, fitted to a tile, with `boxes` (corners, in its own pixels). The first box lies on top."""
    scale = TILE_SIDE / max(image.size)
    tile = image.resize((max(1, round(image.width * scale)), max(1, round(image.height * scale))))
    canvas, font = ImageDraw.Draw(tile), ImageFont.load_default(12)
    for box, label, caption in reversed(list(zip(boxes, labels, captions, strict=True))):
        x0, y0, x1, y1 = (float(value) * scale for value in box)
        canvas.rectangle((x0, y0, x1, y1), outline=class_colour(label), width=2)
        length = canvas.textlength(caption := " ".join(caption.split()), font) + 4
        left, top = max(0, min(x0, tile.width - length)), max(0, y0 - 14)
        if caption:
            canvas.rectangle((left, top, left + length, top + 14), fill=class_colour(label))
            is_dark = ImageColor.getcolor(class_colour(label), "L") in range(DARK)
            canvas.text((left + 2, top), caption, fill="white" if is_dark else "black", font=font)
    return tile


def draw_result(result: "Result") -> Image.Image:
    assert result.path is not None
    found = result.detections()
    captions = [f"{name} {score:.2f}" for name, score in zip(found.names, found.scores, strict=True)]
    return draw_boxes(read_image(result.path), found.boxes, found.labels.tolist(), captions)


def contact_sheet(tiles: Sequence[Image.Image], columns: int) -> Image.Image:
    width, height = (max(sides) + GAP for sides in zip(*(tile.size for tile in tiles), strict=True))
    sheet = Image.new("RGB", (columns * width - GAP, -(-len(tiles) // columns) * height - GAP), "white")
    for index, tile in enumerate(tiles):
        sheet.paste(tile, (index % columns * width, index // columns * height))
    return sheet
