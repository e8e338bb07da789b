"""The peers: `transformers`' Deformable DETR, and the `deformops` kernel, which needs Python 3.12."""

from importlib.util import find_spec
from pathlib import Path

import torch
import transformers

HAS_DEFORMOPS = find_spec("deformops") is not None
TINY = {"backbone": "resnet18", "encoder_layers": 1, "decoder_layers": 2, "num_queries": 20}
COCO_IDS = 91


def save_random_model(folder: Path, tiny: bool) -> Path:
    """The paper's model with box refinement, and its image processor. Both libraries load the folder."""
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    config = transformers.DeformableDetrConfig(with_box_refine=True, num_labels=COCO_IDS, **TINY if tiny else {})
    model = transformers.DeformableDetrForObjectDetection(config)
    with torch.no_grad():
        # Offsets, attention weights and each residual branch start at zero, where a wrong result would not show.
        for name, parameter in model.named_parameters():
            if "backbone" not in name:
                parameter.add_(0.02 * torch.randn_like(parameter))
        for name, buffer in model.named_buffers():
            if name.endswith("weight"):
                buffer.uniform_(0.4, 0.8)
            elif name.endswith(("bias", "running_mean")):
                buffer.normal_(0, 0.05)
    model.save_pretrained(folder)
    size = {"shortest_edge": 96, "longest_edge": 160} if tiny else {"shortest_edge": 800, "longest_edge": 1333}
    transformers.DeformableDetrImageProcessor(size=size).save_pretrained(folder)
    return folder


def use_deformops(model: torch.nn.Module) -> torch.nn.Module:
    """In place. Check `HAS_DEFORMOPS` first."""
    from deformops.integrations.transformers import patch

    return patch(model)
