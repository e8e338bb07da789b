"""A detector as one safetensors file, with its card in the metadata."""

import hashlib
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mtdetr.errors import UserError
from mtdetr.files import replacing
from mtdetr.model.card import ModelCard
from mtdetr.model.detector import Detector


def portable(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}


def fingerprinted(card: ModelCard, weights: dict[str, Tensor]) -> ModelCard:
    # Without defaults, so that a setting which a later version adds leaves the fingerprint as it is.
    digest = hashlib.sha256(card.model_dump_json(exclude={"thresholds", "fingerprint"}, exclude_defaults=True).encode())
    for name, tensor in sorted(portable(weights).items()):
        digest.update(name.encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return card.model_copy(update={"fingerprint": digest.hexdigest()})


def stamp(detector: Detector) -> None:
    """Brings the card's fingerprint up to date with the weights."""
    detector.card = fingerprinted(detector.card, detector.state_dict())


def write_tensors(tensors: dict[str, Tensor], metadata: dict[str, str], path: Path) -> None:
    # Not `save_file`, whose files only their owner can read, and whose full disk is not an OSError.
    with replacing(path) as partial:
        partial.write_bytes(save(portable(tensors), metadata))


def save_detector(detector: Detector, path: Path, changes: dict[str, Tensor] | None = None) -> None:
    """`changes` stand in for the weights of those names."""
    weights = portable(detector.state_dict() | (changes or {}))
    write_tensors(weights, fingerprinted(detector.card, weights).to_metadata(), path)


def read_card(path: Path) -> ModelCard:
    try:
        with safe_open(path, "pt") as file:
            return ModelCard.from_metadata(file.metadata() or {}, path)
    except SafetensorError as error:
        raise UserError(
            f"{path} is not a whole safetensors file ({error}). Name a run folder or its teacher."
        ) from None


class _Undrawn(TorchFunctionMode):
    """Gives zeros for random weights, whose drawing is most of the time that building a network takes."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", "") in ("uniform_", "normal_", "kaiming_uniform_", "erfinv_"):
            return (args[0] if args else kwargs["tensor"]).detach().zero_()
        return function(*args, **kwargs or {})


def assemble(card: ModelCard, weights: dict[str, Tensor], source: str | Path) -> Detector:
    # The random start is overwritten at once, and must not move the caller's random numbers.
    with torch.random.fork_rng(devices=[]), _Undrawn():
        detector = Detector(card)
    try:
        detector.load_state_dict(weights)
    except RuntimeError as error:
        raise UserError(
            f"The weights in {source} don't fit its settings: {str(error).splitlines()[1].strip()[:200]}"
        ) from None
    return detector.eval()


def load_detector(path: Path) -> Detector:
    return assemble(read_card(path), load_file(path), path)
