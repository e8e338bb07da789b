"""The detector that training starts from."""

import torch
from timm.layers import resample_abs_pos_embed
from torch import Tensor

from mtdetr.config import Config
from mtdetr.console import say
from mtdetr.data.labels import LabelSet
from mtdetr.errors import UserError
from mtdetr.model.backbone import backbone_facts
from mtdetr.model.card import UNFITTED_THRESHOLD, ModelCard
from mtdetr.model.detector import Detector


def starting_detector(config: Config, labels: LabelSet, init: Detector | None) -> Detector:
    pixels = backbone_facts(config.model.backbone) if init is None else init.card
    card = ModelCard(
        classes=labels.classes,
        category_ids=labels.category_ids,
        thresholds=(UNFITTED_THRESHOLD,) * len(labels.classes),
        model=config.model,
        image=config.image,
        mean=pixels.mean,
        std=pixels.std,
    )
    torch.manual_seed(config.seed)
    detector = Detector(card, config.backbone_weights if init is None else "random")
    if init is not None:
        detector.load_state_dict(_inherit(detector, init))
    return detector


def _inherit(detector: Detector, init: Detector) -> dict[str, Tensor]:
    """`init`'s weights under a new class head, in which classes of the same name keep what they have learned."""
    theirs = {name.casefold(): row for row, name in enumerate(init.card.classes)}
    rows = {row: theirs[name.casefold()] for row, name in enumerate(detector.card.classes) if name.casefold() in theirs}
    say(f"The starting model already knows {len(rows)} of the {len(detector.card.classes)} classes.")
    weights, given = detector.state_dict(), init.state_dict()
    for name, fresh in weights.items():
        old = given.get(name)
        per_class = name.startswith("heads.") or detector.card.model.token_queries
        if old is not None and ".classifier." in name and per_class and old.shape[1:] == fresh.shape[1:]:
            fresh[list(rows)] = old[list(rows.values())]
        elif old is not None and old.shape == fresh.shape:
            weights[name] = old
        elif old is not None and name.endswith(".pos_embed") and old.shape[2:] == fresh.shape[2:]:
            network = detector.backbone.network
            prefix = 0 if network.no_embed_class else network.num_prefix_tokens
            weights[name] = resample_abs_pos_embed(old, network.patch_embed.grid_size, num_prefix_tokens=prefix)
        else:
            raise UserError(f"The --init model has no weights that fit {name}. Leave its model settings as they are.")
    return weights
