"""Opens whatever `--model` names, on the runtime and device that suit it."""

from mtdetr.devices import choose_device
from mtdetr.model.sources import ModelSource, named_or_newest, read_detector
from mtdetr.runtimes.model import Model
from mtdetr.runtimes.torch_runtime import TorchRuntime


def load(source: ModelSource | None = None, *, runtime: str | None = None, device: str | None = None) -> Model:
    path = named_or_newest(source)
    return Model(TorchRuntime(read_detector(path), choose_device(device)), str(path))
