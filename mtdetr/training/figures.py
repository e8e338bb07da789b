"""A step's figures, which a GPU sends back while the next step is being queued."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor


class Figures(Mapping[str, float]):
    """Reading one waits for this step alone, and not for work that was queued after it."""

    def __init__(self, names: list[str], values: Tensor) -> None:
        self._places = {name: place for place, name in enumerate(names)}
        self._values = values.to("cpu", non_blocking=values.is_cuda)  # torch pins the memory that this goes to
        self._sent = torch.cuda.current_stream(values.device).record_event() if values.is_cuda else None

    @property
    def arrived(self) -> bool:
        return self._sent is None or self._sent.query()

    def __getitem__(self, name: str) -> float:
        if self._sent is not None:
            self._sent.synchronize()
        return float(self._values[self._places[name]])

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)
