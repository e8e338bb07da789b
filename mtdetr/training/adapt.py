"""Settings that follow from the data, for the presets other than `paper`."""

from mtdetr.config import Config
from mtdetr.settings import Settings
from mtdetr.training.selection import TrainingData


def adapted_settings(config: Config, data: TrainingData) -> Settings:
    return {}
