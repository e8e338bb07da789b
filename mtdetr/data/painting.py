"""From pictures and their tiles to a batch of pixels: by PIL on a CPU, and in one kernel on a GPU."""

from collections.abc import Sequence
from functools import cache, cached_property
from importlib import resources
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from mtdetr.config import Augmentation
from mtdetr.data.geometry import FILL, Tile, compose, random_tiles, rendering
from mtdetr.data.images import Size
from mtdetr.devices import sent
from mtdetr.errors import UserError
from mtdetr.ops import cuda
from mtdetr.ops.cuda_kernels import Launch
from mtdetr.ops.self_check import SelfCheckError

THREADS = 256
LEVELS_OFF, SHARE_OFF = 2, 0.002
"""The kernel rounds once less than PIL, and a pixel on the very edge of a picture may fall on its other side."""


class View(NamedTuple):
    size: Size
    tiles: Sequence[Tile]
    shown: Sequence[int]
    """The picture in each tile."""


class Place(NamedTuple):
    """Of one picture among many, in pixels."""

    first: int
    stride: int
    width: int
    height: int


def padded_size(sizes: Sequence[Size]) -> Size:
    return max(width for width, _ in sizes), max(height for _, height in sizes)


class Painting:
    """Views of `pictures`, which may be the views of another painting.

    A loader's thread can make one for a GPU: it only packs what the kernel needs, until `pixels` is asked for.
    """

    def __init__(
        self, pictures: "Sequence[Image.Image] | Painting", views: Sequence[View], device: torch.device
    ) -> None:
        self._device, self.sizes = device, [view.size for view in views]
        if paints_by_kernel(device):
            if isinstance(pictures, Painting):
                self._source: Painting | Tensor = pictures
                places = pictures._places()
            else:
                self._source, places = _packed(pictures, device)
            self._tables = _tables(views, places)
        else:
            shown = pictures._composed if isinstance(pictures, Painting) else pictures
            self._composed: list[Image.Image] = _composed(shown, views)

    @cached_property
    def pixels(self) -> Tensor:
        """uint8 [B, 3, H, W] on the device, padded right and below."""
        if not paints_by_kernel(self._device):
            return _stacked(self._composed)
        source = self._source
        pictures = source.pixels.permute(0, 2, 3, 1) if isinstance(source, Painting) else sent(source, self._device)
        return _by_kernel(_launch_on(pictures.device), pictures, self._tables, padded_size(self.sizes))

    def _places(self) -> list[Place]:
        width, height = padded_size(self.sizes)
        return [Place(row * height * width, width, *size) for row, size in enumerate(self.sizes)]


def paints_by_kernel(device: torch.device) -> bool:
    return device.type == "cuda"


def _composed(pictures: Sequence[Image.Image], views: Sequence[View]) -> list[Image.Image]:
    return [compose([pictures[index] for index in view.shown], view.tiles, view.size) for view in views]


def _stacked(pictures: Sequence[Image.Image]) -> Tensor:
    width, height = padded_size([picture.size for picture in pictures])
    pixels = torch.zeros(len(pictures), 3, height, width, dtype=torch.uint8)
    for slot, picture in zip(pixels, pictures, strict=True):
        slot[:, : picture.height, : picture.width] = torch.from_numpy(np.array(picture)).permute(2, 0, 1)
    return pixels


def _countable(pixels: int) -> int:
    if pixels >= 2**31:
        raise UserError("One GPU's share of a batch has over 2 billion pixels. Lower the batch size or image.size.")
    return pixels


def _packed(pictures: Sequence[Image.Image], device: torch.device) -> tuple[Tensor, list[Place]]:
    """uint8 [pixels, 3], one picture after another, ready to be sent."""
    starts = np.cumsum([0] + [picture.width * picture.height for picture in pictures]).tolist()
    packed = torch.empty(_countable(starts[-1]), 3, dtype=torch.uint8, pin_memory=device.type == "cuda")
    np.concatenate([np.asarray(picture).reshape(-1, 3) for picture in pictures], out=packed.numpy())
    return packed, [
        Place(start, picture.width, *picture.size) for start, picture in zip(starts, pictures, strict=False)
    ]


def _tables(views: Sequence[View], places: Sequence[Place]) -> tuple[Tensor, Tensor]:
    """`Tile` and `Inverse` of painting.cu, for each view and tile."""
    shape = len(views), max(len(view.tiles) for view in views)
    tiles, inverses = np.zeros((*shape, 10), np.int32), np.zeros((*shape, 6), np.float32)
    for row, view in enumerate(views):
        for column, (tile, index) in enumerate(zip(view.tiles, view.shown, strict=True)):
            resized, inverses[row, column], window = rendering(tile, view.size)
            tiles[row, column] = *places[index], *resized, *window
    return torch.from_numpy(tiles), torch.from_numpy(inverses)


def _by_kernel(launch: Launch, pictures: Tensor, tables: tuple[Tensor, Tensor], size: Size) -> Tensor:
    (width, height), (count, tiles_per_view, _) = size, tables[0].shape
    pixels = _countable(count * height * width)
    views = pictures.new_zeros(count, height, width, 3)
    tensors = pictures, *(sent(table, pictures.device) for table in tables), views
    launch("paint", -(-pixels // THREADS), THREADS, [*tensors, pixels, height, width, tiles_per_view, *FILL])
    return views.permute(0, 3, 1, 2)


def source() -> str:
    return (resources.files("mtdetr.data") / "painting.cu").read_text(encoding="utf-8")


@cache
def _launch_on(device: torch.device) -> Launch:
    """Raises `SelfCheckError` unless the kernel paints a warp and a mosaic as PIL does."""
    launch, random = cuda.load(source(), device), np.random.default_rng(0)
    pictures = [
        Image.fromarray(random.integers(256, size=(*shape, 3), dtype=np.uint8)) for shape in ((90, 70), (20, 30))
    ]
    settings = Augmentation(zoom=(0.7, 0.9), rotate=30, shear=30, warp_probability=1), Augmentation(mosaic=1)
    warp, mosaic = (random_tiles(each, 0.5, lambda _: (48, 40), random) for each in settings)
    views = [View((48, 40), warp, [0]), View((48, 40), mosaic, [1, 0, 1, 0])]
    packed, places = _packed(pictures, device)
    ours = _by_kernel(launch, packed.to(device), _tables(views, places), (48, 40))
    if not look_alike(ours.cpu(), _stacked(_composed(pictures, views))):
        raise SelfCheckError(f"the kernel that paints training views failed its self-check on {device}")
    return launch


def look_alike(ours: Tensor, theirs: Tensor) -> bool:
    return bool(((ours.int() - theirs.int()).abs() > LEVELS_OFF).float().mean() <= SHARE_OFF)
