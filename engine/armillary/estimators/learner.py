"""What the loop asks of a model: a few pure functions over plain arrays."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from armillary.parallel.block import Block

Parameters = TypeVar("Parameters")  # a frozen dataclass; its arrays and floats are checkpointed

SETTLING_SHARE = 0.2  # the last steps of a schedule, in which it holds still


class Iteration(NamedTuple):
    """One line of a fit's history."""

    stage: str  # "sample", "minibatch" or "pass"
    rows: int
    objective: float  # of the parameters that the step began with
    movement: float  # of the nodes, in standard deviations of the noise


def moved(before: Any, after: Any, variance: Any) -> float:
    """A step's movement, from (node, feature) positions and the noise's variance."""
    steps = after - before
    return float(np.mean(np.einsum("kd,kd->d", steps, steps) / variance) / len(steps)) ** 0.5


class Learner(Protocol[Parameters]):
    def start(self, sample: Block, rng: np.random.Generator) -> Parameters: ...

    def statistics(self, parameters: Parameters) -> Callable[[Block], Any]:
        """All that a worker receives. The results of two blocks add; they also scale."""

    def update(self, parameters: Parameters, statistics: Any, elapsed: float) -> Parameters:
        """`elapsed` rises from 0 to 1 over the schedule, and stays 1 for the steps that settle."""

    def assess(self, before: Parameters, statistics: Any, after: Parameters) -> tuple[float, float]:
        """A step's objective and movement."""

    def converged(self, steps: Sequence[Iteration], elapsed: float, tol: float) -> bool: ...
