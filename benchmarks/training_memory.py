"""Counts the GPU memory of the paper model's supervised step without a GPU, on tensors that have only a shape.

python benchmarks/training_memory.py

It counts uncompiled tensors in mixed bf16. It can't see cuDNN's workspaces, or what the allocator leaves unused.
"""

import argparse
import weakref

import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mtdetr.config import ImageConfig, LossConfig, ModelConfig, OptimizerConfig
from mtdetr.data.targets import Targets
from mtdetr.model.card import ModelCard
from mtdetr.model.detector import Detector
from mtdetr.training.losses import supervised_loss
from mtdetr.training.memory import economise
from mtdetr.training.optimizer import freeze_and_group

CLASSES, TARGETS, HEIGHT, WIDTH = 91, 48, 800, 1333
GIB = 1 << 30
COPIES_OF_WEIGHTS = 5
"""Student, teacher, gradient, and AdamW's two moments."""
LINK_BYTES = 16


class Counter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.live = self.peak = 0
        self._seen: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def __torch_dispatch__(self, operator, types, arguments=(), named=None):
        results = operator(*arguments, **named or {})
        for storage in (leaf.untyped_storage() for leaf in tree_leaves(results) if torch.is_tensor(leaf)):
            if storage not in self._seen:
                self._seen.add(storage)
                self.live += storage.nbytes()
                weakref.finalize(storage, self._free, storage.nbytes())
        workspace = 0
        if operator is torch.ops.mtdetr.deformable_attention_backward.default:
            _, value, _, logits, *_ = arguments
            workspace = 4 * value.numel() + LINK_BYTES * logits.numel()
        self.peak = max(self.peak, self.live + workspace)
        return results

    def _free(self, size: int) -> None:
        self.live -= size


def count(batch: int, economical: bool) -> tuple[float, float]:
    """GiB after the forward pass, and at the peak."""
    card = ModelCard(
        classes=tuple(map(str, range(CLASSES))),
        category_ids=tuple(range(CLASSES)),
        thresholds=(0.3,) * CLASSES,
        model=ModelConfig(refine_boxes=True),
        image=ImageConfig(),
        mean=(0.5,) * 3,
        std=(0.2,) * 3,
    )
    detector = Detector(card).train()
    freeze_and_group(detector, OptimizerConfig())
    if economical:
        economise(detector)
    for module in detector.modules():
        # As on a GPU, where autocast runs norms in fp32 and dropout keeps one byte a number.
        if isinstance(module, torch.nn.GroupNorm | torch.nn.LayerNorm):
            module.register_forward_pre_hook(lambda _, inputs: inputs[0].float())
        elif isinstance(module, torch.nn.Dropout):
            module.forward = lambda features, share=module.p: torch.native_dropout(features, share, True)[0]
    weights = COPIES_OF_WEIGHTS * sum(weight.nbytes for weight in detector.parameters())
    with FakeTensorMode(allow_non_fake_inputs=True), Counter() as counter:
        shape = batch, TARGETS
        targets = Targets(torch.empty(*shape, 4), torch.empty(*shape, CLASSES + 1), torch.ones(shape, dtype=torch.bool))
        with torch.autocast("cpu", torch.bfloat16):
            output = detector(torch.empty(batch, 3, HEIGHT, WIDTH), torch.ones(batch, HEIGHT, WIDTH, dtype=torch.bool))
        loss, saved = supervised_loss(output, targets, LossConfig()), counter.live
        torch.autograd.grad(loss, [weight for weight in detector.parameters() if weight.requires_grad])
    return (weights + saved) / GIB, (weights + counter.peak) / GIB


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--batch", type=int, default=6)
    options = parser.parse_args()
    for name, economical in (("As trained on a GPU", True), ("Keeping every activation", False)):
        saved, peak = count(options.batch, economical)
        print(f"{name}: {saved:.1f} GiB after the forward pass, {peak:.1f} GiB at the peak", flush=True)


if __name__ == "__main__":
    main()
