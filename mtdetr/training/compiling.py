"""`torch.compile` for the three long stretches of a step: the backbone, the rest of the detector, and the loss."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from mtdetr.console import say
from mtdetr.text import one_line
from mtdetr.training.record import Record
from mtdetr.training.stages import Stage

Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned")

BACKEND = "inductor"
SECONDS_THAT_REPAY = 20 * 60
"""If compiling takes five minutes and saves a quarter of each step. Both are estimates."""


def compiling_pays(stages: list[Stage], record: Record, seconds_a_step: float) -> bool:
    steps_left = sum(stage.steps for stage in stages[record.stage :]) - record.stage_steps
    return min(steps_left * seconds_a_step, stages[-1].deadline - record.seconds) >= SECONDS_THAT_REPAY


@cache
def _compiled(function: Callable[..., Any], backend: str) -> Callable[..., Any]:
    return torch.compile(function, backend=backend)


class Compiler:
    """Until it is started, and after a failure, functions run as they are."""

    def __init__(self, quiet: bool) -> None:
        self.active, self._failed, self._quiet = False, False, quiet

    def start(self) -> bool:
        """Returns whether this call has started it."""
        if self.active or self._failed:
            return False
        self.active = True
        if not self._quiet:
            say("Compiling the training step, which takes a few minutes in each stage. --set compile=off skips this.")
        return True

    def abandon(self, error: Exception) -> None:
        self.active, self._failed = False, True
        say(f"Going on without compiling, which failed: {type(error).__name__}: {one_line(error)}")

    def run(
        self, function: Callable[Arguments, Returned], *given: Arguments.args, **named: Arguments.kwargs
    ) -> Returned:
        if not self.active:
            return function(*given, **named)
        from torch._functorch import config

        # Otherwise the backward pass is traced under autocast, even for the layers that ask for fp32.
        with config.patch(backward_pass_autocast="off"):
            return _compiled(function, BACKEND)(*given, **named)

    def expect_any_size(self, tensors: Iterable[Tensor | None]) -> None:
        """For the batch, height and width. It saves compiling for the first pass's size before compiling for all."""
        for tensor in tensors if self.active else ():
            if tensor is not None:
                torch._dynamo.maybe_mark_dynamic(tensor, [0, tensor.ndim - 2, tensor.ndim - 1])
