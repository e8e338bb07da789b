"""The paper's training step as someone would write it on `transformers` and scipy."""

from copy import deepcopy
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
import transformers
from peer import HAS_DEFORMOPS, use_deformops
from scipy.optimize import linear_sum_assignment
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor
from torchvision.ops import box_convert, generalized_box_iou, generalized_box_iou_loss
from torchvision.transforms.v2.functional import normalize

from mtdetr.data.batches import Images
from mtdetr.data.targets import Placement, Targets
from mtdetr.devices import autocast
from mtdetr.training.learner import Step

WEIGHTS = {"loss_ce": 2, "loss_bbox": 5, "loss_giou": 2}
UNLABELLED_WEIGHT, CLIP = 4, 0.1


class Batch(NamedTuple):
    """One of our steps, normalised and already on the device."""

    labelled: Tensor
    labels: list[dict[str, Tensor]]
    unlabelled: tuple[Tensor, Tensor, Placement] | None

    @classmethod
    def of(cls, step: Step, device: torch.device) -> "Batch":
        def ready(images: Images) -> Tensor:
            return normalize(images.shown(device) / 255, IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD)

        labels = [
            {"class_labels": probs[present].argmax(-1), "boxes": boxes[present]}
            for boxes, probs, present in zip(*step.labelled.targets.to(device), strict=True)
        ]
        pair = step.unlabelled
        return cls(ready(step.labelled.images), labels, pair and (ready(pair.weak), ready(pair.strong), pair[2]))


def corners(boxes: Tensor) -> Tensor:
    return box_convert(boxes, "cxcywh", "xyxy")


@torch.no_grad()
def matching_cost(logits: Tensor, boxes: Tensor, probs: Tensor, wanted: Tensor) -> Tensor:
    scores = logits.sigmoid()
    focal = 0.25 * (1 - scores) ** 2 * -F.logsigmoid(logits) - 0.75 * scores**2 * -F.logsigmoid(-logits)
    giou = generalized_box_iou(corners(boxes), corners(wanted))
    return 2 * focal @ probs[:, :-1].T + 5 * torch.cdist(boxes, wanted, p=1) - 2 * giou


def soft_label_loss(logits: Tensor, boxes: Tensor, probs: Tensor, wanted: Tensor) -> Tensor:
    """Of one image in one decoder layer."""
    pairs = linear_sum_assignment(matching_cost(logits, boxes, probs, wanted).cpu())
    queries, targets = (torch.as_tensor(side, device=logits.device) for side in pairs)
    taught = F.pad(torch.zeros_like(logits), (0, 1), value=1)
    taught[queries] = probs[targets]
    objects = probs[targets].argmax(-1) < logits.shape[-1]
    found, wanted = boxes[queries[objects]], wanted[targets[objects]]
    box_loss = 5 * (found - wanted).abs().sum() + 2 * generalized_box_iou_loss(corners(found), corners(wanted), "sum")
    return 2 * F.cross_entropy(F.pad(logits, (0, 1)), taught, reduction="sum") + box_loss


class Peer:
    def __init__(self, folder: Path, device: torch.device, dtype: torch.dtype, with_teacher: bool) -> None:
        self.device, self.dtype = device, dtype
        model = transformers.DeformableDetrForObjectDetection.from_pretrained(folder, auxiliary_loss=True, class_cost=2)
        # With box refinement each layer has its own class head, but `transformers` ties them.
        model.class_embed = torch.nn.ModuleList(map(deepcopy, model.class_embed))
        for name, weight in model.named_parameters():  # what the paper trains
            weight.requires_grad_("backbone" not in name or any(f"layer{stage}" in name for stage in (2, 3, 4)))
        with_kernel = HAS_DEFORMOPS and device.type == "cuda"
        self.name = f"transformers{' + deformops' * with_kernel} + scipy"
        self.student = model.to(device)
        self.teacher = deepcopy(self.student).requires_grad_(False).eval() if with_teacher else None
        for network in filter(None, (self.student, self.teacher)) if with_kernel else ():
            use_deformops(network)
        self.weights = [weight for weight in self.student.parameters() if weight.requires_grad]
        self.optimizer = torch.optim.AdamW(self.weights, lr=0, fused=True)

    def step(self, batch: Batch) -> dict[str, Tensor]:
        self.optimizer.zero_grad()
        with autocast(self.device, self.dtype):
            terms = self.student(batch.labelled, labels=batch.labels).loss_dict
        loss = sum(weight * term for kind, weight in WEIGHTS.items() for name, term in terms.items() if kind in name)
        loss.backward()
        figures = {"supervised_loss": loss.detach()}
        if batch.unlabelled is not None:
            (loss := UNLABELLED_WEIGHT * self._unlabelled_loss(*batch.unlabelled)).backward()
            figures["unlabeled_loss"] = loss.detach()
        figures["gradient_norm"] = torch.nn.utils.clip_grad_norm_(self.weights, CLIP)
        self.optimizer.step()
        if self.teacher is not None:
            with torch.no_grad():
                torch._foreach_lerp_(list(self.teacher.parameters()), list(self.student.parameters()), 4e-4)
        return figures

    def _unlabelled_loss(self, weak: Tensor, strong: Tensor, placement: Placement) -> Tensor:
        with torch.no_grad(), autocast(self.device, self.dtype):
            seen = self.teacher(weak)
        probs = F.pad(seen.logits.float(), (0, 1)).softmax(-1)
        targets = Targets(seen.pred_boxes.float(), probs, probs[..., 0] >= 0).placed(placement)
        images = [(probs[present], boxes[present]) for boxes, probs, present in zip(*targets, strict=True)]
        total = sum(
            soft_label_loss(logits, boxes, *image)
            for layer in self._layers(strong)
            for logits, boxes, image in zip(*layer, images, strict=True)
        )
        return total / targets.present.sum()

    def _layers(self, pixels: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Each decoder layer's logits and boxes, which `transformers` hands only to its loss function."""
        own = self.student.loss_function
        self.student.loss_function = lambda *given: (None, None, given[-2:])
        with autocast(self.device, self.dtype):
            logits, boxes = self.student(pixels, labels=[]).auxiliary_outputs
        self.student.loss_function = own
        return list(zip(logits.float(), boxes.float(), strict=True))
