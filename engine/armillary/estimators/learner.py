"""What the loop needs from a model: a few pure functions over plain arrays."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from armillary.parallel.block import Block

Parameters = TypeVar("Parameters")  # a frozen dataclass; its arrays and floats are checkpointed

SETTLING_SHARE = 0.2  # the share of steps, at the end, during which the schedule is constant


class Iteration(NamedTuple):
    """One row of a fit's history."""

    stage: str  # "sample", "minibatch" or "pass"
    rows: int
    objective: float  # of the parameters that the step began with
    movement: float  # of the nodes, in standard deviations of the noise


def moved(before: Any, after: Any, variance: Any) -> float:
    """Return the RMS step of (node, feature) positions, in standard deviations of the noise."""
    steps = after - before
    return float(np.mean(np.einsum("kd,kd->d", steps, steps) / variance) / len(steps)) ** 0.5


class Learner(Protocol[Parameters]):
    def start(self, sample: Block, rng: np.random.Generator) -> Parameters: ...

    def statistics(self, parameters: Parameters) -> Callable[[Block], Any]:
        """Return the function that workers apply to blocks. Its results must add and scale."""

    def update(self, parameters: Parameters, statistics: Any, elapsed: float) -> Parameters:
        """Return the next parameters.

        `elapsed` rises from 0 to 1 over the schedule, and stays 1 during the last steps.
        """

    def assess(self, before: Parameters, statistics: Any, after: Parameters) -> tuple[float, float]:
        """Return the objective and the movement of one step."""

    def converged(self, steps: Sequence[Iteration], elapsed: float, tol: float) -> bool: ...
