"""What a batch should find: labels and pseudo-labels alike."""

from typing import NamedTuple

import torch
from torch import Tensor

from mtdetr.data.geometry import move_boxes
from mtdetr.devices import sent


class Placement(NamedTuple):
    """Where pictures lie in B views of up to K tiles each. A tile that isn't there has an empty window."""

    sources: Tensor
    """[B, K]: which picture."""
    matrices: Tensor
    """[B, K, 3, 3]"""
    windows: Tensor
    """[B, K, 4]"""


class Targets(NamedTuple):
    """Padded to T for each image."""

    boxes: Tensor
    """[B, T, 4]: normalised centre and size."""
    probs: Tensor
    """[B, T, C + 1]: one-hot for a label. The last class is no-object."""
    present: Tensor
    """[B, T]: false on padding."""

    def to(self, device: torch.device) -> "Targets":
        return Targets(*(sent(tensor, device) for tensor in self))

    def take(self, index: Tensor) -> "Targets":
        """The targets at `index` [B, N] of each image."""
        images = torch.arange(len(index), device=index.device)[:, None]
        return Targets(*(tensor[images, index] for tensor in self))

    def repeated(self, times: int) -> "Targets":
        return Targets(*(torch.cat([tensor] * times, 1) for tensor in self))

    def classless(self) -> "Targets":
        """With all classes as one."""
        return self._replace(probs=torch.stack([self.probs[..., :-1].sum(-1), self.probs[..., -1]], -1))

    def objects(self) -> Tensor:
        """[B, T]: the targets whose best class is not no-object."""
        return self.present & (self.probs[..., :-1].amax(-1) > self.probs[..., -1])

    def placed(self, placement: Placement) -> "Targets":
        """From pictures into the views that show them. A box that leaves its tile is no longer present."""
        sources, matrices, windows = (sent(tensor, self.boxes.device) for tensor in placement)
        boxes, visible = move_boxes(self.boxes[sources], matrices, windows)
        return Targets(
            *(tensor.flatten(1, 2) for tensor in (boxes, self.probs[sources], self.present[sources] & visible))
        )

    def likeliest(self, count: int) -> "Targets":
        """The `count` of each image that are likeliest to be objects, with padding last."""
        return self.take(self.probs[..., -1].masked_fill(~self.present, 2).argsort(dim=1, stable=True)[:, :count])

    def trimmed(self, most: int | None = None) -> "Targets":
        """With the least padding, and no more than `most`. On a GPU this waits for it."""
        count = int(self.present.sum(1).max())
        return self.likeliest(count if most is None else min(count, most))

    def padded(self, multiple: int) -> "Targets":
        """With T a multiple of `multiple`, and not 0."""
        images, count = self.present.shape
        more = -count % multiple if count else multiple
        return Targets(*(torch.cat([tensor, tensor.new_zeros(images, more, *tensor.shape[2:])], 1) for tensor in self))
