"""Reads a `transformers` DeformableDetrForObjectDetection checkpoint, without needing `transformers`."""

import json
import re
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from mtdetr.config import ImageConfig, ModelConfig
from mtdetr.errors import UserError, first_problem
from mtdetr.model.card import UNFITTED_THRESHOLD, ModelCard
from mtdetr.model.detector import Detector
from mtdetr.model.weights import assemble, stamp
from mtdetr.runs import RUNS

WEIGHTS = "model.safetensors"
PROCESSOR = "preprocessor_config.json"

# Applied in turn. They cover the names of transformers 4 and 5.
RENAMES = (
    (r"^model\.", ""),
    (r"^backbone\.(conv_encoder\.)?model\.", "backbone.network."),
    (r"^input_proj\.", "neck.levels."),
    (r"^level_embed$", "level_embedding"),
    (r"^query_position_embeddings\.weight$", "start.table"),
    (r"^reference_points\.", "start.anchors."),
    (r"^enc_output\.", "start.project.0."),
    (r"^enc_output_norm\.", "start.project.1."),
    (r"^pos_trans\.", "start.describe.0."),
    (r"^pos_trans_norm\.", "start.describe.1."),
    (r"^(decoder\.)?class_embed\.(\d+)\.", r"heads.\2.classifier."),
    (r"^(decoder\.)?bbox_embed\.(\d+)\.layers\.", r"heads.\2.regressor."),
    (r"^encoder\.layers\.(\d+)\.self_attn", r"encoder.\1.attention"),
    (r"^decoder\.layers\.(\d+)\.encoder_attn", r"decoder.\1.attention"),
    (r"^decoder\.layers\.(\d+)\.self_attn", r"decoder.\1.self_attention"),
    (r"^(encoder|decoder)\.layers\.", r"\1."),
    (r"_layer_norm\.", "_norm."),
    (r"^((en|de)coder\.\d+)\.(mlp\.)?fc1\.", r"\1.expand."),
    (r"^((en|de)coder\.\d+)\.(mlp\.)?fc2\.", r"\1.reduce."),
    (r"\.sampling_offsets\.", ".offsets."),
    (r"\.attention_weights\.", ".weights."),
    (r"attention\.q_proj\.", "attention.query."),
    (r"attention\.k_proj\.", "attention.key."),
    (r"attention\.(v|value)_proj\.", "attention.value."),
    (r"attention\.(o|out|output)_proj\.", "attention.output."),
)


def is_hub_name(path: Path) -> bool:
    """`owner/name`, unless it looks like a mistyped local path, which must not be sent anywhere."""
    local = path.exists() or path.parent.exists() or path.parent == RUNS or path.suffix in (".safetensors", ".onnx")
    return not local and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", path.as_posix()) is not None


def _download(name: str) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=["config.json", PROCESSOR, WEIGHTS]))
    except Exception as error:  # the hub client raises its own, its HTTP library's and the system's errors
        raise UserError(
            f"{name} is not a path here, and the Hugging Face hub did not give a model of that name "
            f"({type(error).__name__}). Check the name, or download the model and name its folder."
        ) from None


def _model_config(settings: dict[str, Any]) -> ModelConfig:
    if settings.get("model_type") != "deformable_detr":
        raise ValueError(f"it is a {settings.get('model_type')} model, not a deformable_detr")
    backbone = settings.get("backbone_config") or {"backbone": settings.get("backbone") or "resnet50"}
    if backbone.get("model_type", "timm_backbone") != "timm_backbone" or settings.get("use_timm_backbone") is False:
        raise ValueError("only timm backbones are supported")
    for key, supported in (("position_embedding_type", "sine"), ("activation_function", "relu")):
        if settings.get(key, supported) != supported:
            raise ValueError(f"{key} must be {supported}")
    for part in ("attention_heads", "n_points", "ffn_dim"):
        if settings[f"encoder_{part}"] != settings[f"decoder_{part}"]:
            raise ValueError(f"encoder_{part} and decoder_{part} must be equal")
    backbone = (settings.get("backbone_kwargs") or {}) | backbone
    return ModelConfig(
        backbone=backbone["backbone"],
        features=backbone.get("out_indices") or ((2, 3, 4) if settings["num_feature_levels"] > 1 else (4,)),
        dilation=bool(settings.get("dilation")) or backbone.get("output_stride") == 16,
        width=settings["d_model"],
        feedforward=settings["decoder_ffn_dim"],
        heads=settings["decoder_attention_heads"],
        levels=settings["num_feature_levels"],
        points=settings["decoder_n_points"],
        encoder_layers=settings["encoder_layers"],
        decoder_layers=settings["decoder_layers"],
        queries=settings["two_stage_num_proposals" if settings["two_stage"] else "num_queries"],
        dropout=settings["dropout"],
        refine_boxes=settings["with_box_refine"],
        two_stage=settings["two_stage"],
    )


def _image_config(processor: dict[str, Any]) -> ImageConfig:
    size = processor.get("size", 800)
    if isinstance(size, int):
        return ImageConfig(size=size, max_size=processor.get("max_size", 1333), multiple=1)
    if size.get("shortest_edge") and size.get("longest_edge"):
        return ImageConfig(size=size["shortest_edge"], max_size=size["longest_edge"], multiple=1)
    if size.get("height") and size["height"] == size.get("width"):
        return ImageConfig(size=size["height"], max_size=None)
    if size.get("max_height") and size["max_height"] == size.get("max_width"):
        return ImageConfig(size=size["max_height"], max_size=size["max_height"], multiple=1)
    raise ValueError(f"its image size {size} is neither a square nor a shorter and a longer edge")


def _rename(name: str) -> str:
    for pattern, replacement in RENAMES:
        name = re.sub(pattern, replacement, name)
    return name


def _convert(theirs: dict[str, Tensor], config: ModelConfig) -> dict[str, Tensor]:
    renamed = {_rename(name): tensor for name, tensor in theirs.items() if not name.endswith("num_batches_tracked")}
    weights = {name: tensor for name, tensor in renamed.items() if not name.startswith("heads.")}
    # Without refinement only the last head answers. transformers 5.0 does not tie it to the others.
    layers = range(config.decoder_layers)[0 if config.refine_boxes else -1 :]
    homes = {layer: f"heads.{place}" for place, layer in enumerate(layers)}
    homes |= {config.decoder_layers: "start.head"} if config.two_stage else {}
    for part in (name.removeprefix("heads.0") for name in renamed if name.startswith("heads.0.")):
        for index, home in homes.items():
            # A head that is tied to the first is saved only once.
            tensor = renamed.get(f"heads.{index}{part}", renamed[f"heads.0{part}"])
            # Proposals are ranked by their first logit alone.
            weights[home + part] = tensor[:1] if home == "start.head" and "classifier" in part else tensor
    return weights


def import_transformers_model(source: Path) -> Detector:
    from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

    folder = source if source.is_dir() else _download(source.as_posix())
    try:
        settings = json.loads((folder / "config.json").read_bytes())
        processor = json.loads((folder / PROCESSOR).read_bytes()) if (folder / PROCESSOR).exists() else {}
        config = _model_config(settings)
        if not (folder / WEIGHTS).exists():
            raise ValueError(f"it has no {WEIGHTS}, and pickled weights are never opened")
        weights = _convert(load_file(folder / WEIGHTS), config)
        ids = range(len(weights["heads.0.classifier.bias"]))
        names = [settings.get("id2label", {}).get(str(index), f"LABEL_{index}") for index in ids]
        card = ModelCard(
            # COCO checkpoints call every unused id "N/A".
            classes=tuple(name if names.count(name) == 1 else f"{name} {index}" for index, name in enumerate(names)),
            category_ids=tuple(ids),
            thresholds=(UNFITTED_THRESHOLD,) * len(ids),
            model=config,
            image=_image_config(processor),
            mean=processor.get("image_mean", IMAGENET_DEFAULT_MEAN),
            std=processor.get("image_std", IMAGENET_DEFAULT_STD),
        )
    except (ValueError, KeyError, OSError, SafetensorError) as error:
        reason = first_problem(error) if isinstance(error, ValidationError) else error
        raise UserError(
            f"Can't use the transformers model {source}: {'it lacks ' * isinstance(error, KeyError)}{reason}."
        ) from None
    detector = assemble(card, weights, source)
    stamp(detector)
    return detector
