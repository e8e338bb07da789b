"""What every process but the leader does. `--devices` starts this module as a program."""

import os
import sys
from contextlib import closing, suppress
from typing import Any, NamedTuple

import torch

from mtdetr.config import Config
from mtdetr.errors import UserError
from mtdetr.interrupts import stop_requests
from mtdetr.training.feed import feed
from mtdetr.training.record import StageName
from mtdetr.training.selection import TrainingData
from mtdetr.training.state import State
from mtdetr.training.team import BrokenTeamError, Team, join


class Briefing(NamedTuple):
    """The order that starts a stage."""

    config: Config
    data: TrainingData
    state: State
    stage: StageName


class Rates(NamedTuple):
    """The order to take a step."""

    learning: float
    keep: float
    compiled: bool


def follow(team: Team) -> Any:
    """Returns the leader's first order of any other kind: the run, or the error that ended it."""
    # A signal reaches the leader too, who needs this process for the step under way.
    with stop_requests():
        order = team.announce()
        while isinstance(order, Briefing):
            learner, record = order.state.learner(order.config, team), order.state.record
            with closing(feed(learner, order.data, order.stage, record.stage, record.stage_steps)) as steps:
                while isinstance(order := team.announce(), Rates):
                    learner.step(next(steps), *order)
        return order


if __name__ == "__main__":
    # Orders are instances of the classes in the imported module, not of those in `__main__`.
    from mtdetr.training import following

    kind, meeting, *numbers = sys.argv[1:]
    size, threads, rank = map(int, numbers)
    torch.set_num_threads(threads)
    print("ready", flush=True)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # nobody reads the pipe after that
    try:
        with suppress(BrokenTeamError):
            following.follow(join(torch.device(kind), rank, rank, size, meeting))
    except UserError as error:
        sys.exit(f"Error: {error}")
