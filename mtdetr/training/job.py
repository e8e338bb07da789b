"""What a run is to do: its resolved settings, its data, and a digest of both."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from mtdetr.config import Config
from mtdetr.data.formats.lists import list_home
from mtdetr.database import DATASET_PREFIX
from mtdetr.devices import choose_device
from mtdetr.errors import UserError
from mtdetr.locations import is_address
from mtdetr.model.detector import Detector
from mtdetr.model.sources import read_detector
from mtdetr.settings import Settings, build_config, label_sources
from mtdetr.text import slug
from mtdetr.training.adapt import adapted_settings
from mtdetr.training.selection import TrainingData, select_data
from mtdetr.training.team import Team

NOT_THE_JOB = {"data", "val", "unlabeled", "init", "device", "devices", "compile"}


@dataclass(frozen=True)
class Job:
    config: Config
    data: TrainingData
    init: Detector | None
    digest: str

    @property
    def name(self) -> str:
        first = self.config.data[0]
        source = Path(first).resolve()
        folder = source if source.is_dir() else list_home(source)
        name = first.removeprefix(DATASET_PREFIX) if first.startswith(DATASET_PREFIX) else folder.name
        title = slug(name, "A-Za-z0-9_") or "run"
        return f"{title}-{self.config.preset}-{self.digest[:8]}"


def completed(given: Settings) -> Settings:
    """With the two settings that can't be left to a preset."""
    device = choose_device(given.get("device") and str(given["device"]))
    return {"preset": "default" if device.type == "cuda" else "small"} | given | {"data": label_sources(given)}


def resolve_job(given: Settings, team: Team) -> Job:
    """What the user gave lies over what the starting model brings, over what the data suggests, over the preset."""
    config = build_config(given)
    for name in ["supervised_batch"] + ["labelled_batch", "unlabeled_batch"] * (not config.supervised_only):
        if (size := getattr(config.schedule, name)) < team.size:
            raise UserError(f"{team.size} devices can't share a batch of {size}. Raise schedule.{name}.")
    data = select_data(config)
    init = None if config.init is None else read_detector(config.init)
    inherited = {} if init is None else init.card.model_dump(include={"model", "image"})
    size = config.image.size if "size" in given.get("image", {}) else init.card.image.size if init else None
    adapted = {} if config.preset == "paper" else adapted_settings(config, data.labelled, team.device, size)
    config = build_config(adapted, inherited, given)
    # The data's own digest stands in for its paths, which can be spelled in many ways. Defaults are left out, so
    # that a setting which a later version adds doesn't keep a stored run from resuming.
    described = config.model_dump_json(exclude=NOT_THE_JOB, exclude_defaults=True)
    digest = hashlib.sha256((described + data.fingerprint() + (init.card.fingerprint if init else "")).encode())
    return Job(config, data, init, digest.hexdigest())


def with_absolute_paths(config: Config) -> Settings:
    """So that the run's config.yaml works as a --config file from anywhere."""
    settings = config.model_dump(mode="json", exclude={"devices"})
    settings["unlabeled"] = [
        pool if is_address(pool) else str(Path(pool).expanduser().absolute()) for pool in config.unlabeled
    ]
    sources = list(map(_resolved, config.data))
    settings["data"] = sources if len(sources) > 1 else sources[0]
    return settings | {key: _resolved(settings[key]) for key in ("val", "init", "backbone_weights") if settings[key]}


def _resolved(name: str) -> str:
    path = Path(name).expanduser()
    return str(path.resolve()) if path.exists() else name
