"""The passes of a training step as CUDA graphs: Python takes longer to queue a small model than a GPU to run it."""

import gc
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only

from mtdetr.runtimes.cuda_graphs import Recorder, Returned

CALLS_BEFORE_RECORDING = 3
MAX_RECORDINGS = 48


class Replays:
    """While it is not `active`, functions run as they are."""

    def __init__(self, device: torch.device, active: bool) -> None:
        self._device, self.active = device, active
        self.forget()

    def forget(self) -> None:
        """Frees the recordings and their memory."""
        self._recorder = Recorder(self._device)
        self._calls: Counter[Hashable] = Counter()
        self.recorded: dict[Hashable, Callable[..., Any]] = {}

    def abandon(self) -> None:
        self.active = False
        self.forget()

    @property
    def in_use(self) -> bool:
        """Whether a recording has been made or begun."""
        return max(self._calls.values(), default=0) >= CALLS_BEFORE_RECORDING

    def run(self, function: Callable[..., Returned], *arguments: Any) -> Returned:
        """Whatever `function` reads or writes besides its arguments must stay at its address."""
        if not self.active:
            return function(*arguments)
        leaves, nesting = tree_flatten(arguments)
        forms = ((leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf for leaf in leaves)
        kind = function.__qualname__, nesting, *forms  # A bound method would keep its owner, and these graphs, alive.
        if replay := self.recorded.get(kind):
            return tree_map_only(Tensor, Tensor.clone, replay(*arguments))  # the next replay overwrites them
        self._calls[kind] += 1
        if self._calls[kind] < CALLS_BEFORE_RECORDING or len(self.recorded) >= MAX_RECORDINGS:
            return function(*arguments)
        gc.collect()  # A graph that was collected in the middle of the recording would spoil it.
        returned, self.recorded[kind] = self._recorder.record(function, *arguments)
        return returned
