"""The loop that runs a learner on a sample, on minibatches, and on a pool or all rows."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from operator import call
from typing import Any, NamedTuple

import numpy as np

from armillary import progress
from armillary.estimators.checkpoint import Checkpoint, LoopState
from armillary.estimators.learner import SETTLING_SHARE, Iteration, Learner
from armillary.estimators.training_data import TrainingData
from armillary.parallel.block import Block, weights_of
from armillary.parallel.blocks import Blocks, MemoryBlocks
from armillary.parallel.gpu import in_long_blocks, on_device
from armillary.parallel.threads import one_blas_thread

log = logging.getLogger(__name__)

MAX_DRAWN_VALUES = 2**26  # many minibatches are cut from one sample, which costs a pass to draw
FORGETTING = 0.6  # the exponent of stepwise EM's step size


@dataclass(frozen=True)
class InMemoryData:
    """Scaled rows in memory, with the part of `TrainingData` that the loop uses."""

    sample: Block
    n_bytes = 0  # they are in memory already
    pool = None

    @property
    def blocks(self) -> Blocks[Block]:
        return MemoryBlocks.split(self.sample)

    @property
    def n_usable(self) -> int:
        return len(self.sample)

    @property
    def total_weight(self) -> float:
        return float(weights_of(self.sample).sum())

    def draw(self, n: int, seed: int) -> Block:
        return self.sample[np.random.default_rng(seed).permutation(self.n_usable)[:n]]


@dataclass(frozen=True)
class Schedule:
    algorithm: str
    max_iter: int
    tol: float
    n_passes: int
    minibatch_rows: int
    seed: int
    device_bytes: int | None = None  # the memory that the GPUs can spare; None to work on CPUs
    rough_share: float = 0.0  # the share of early steps that use only part of a large sample

    def elapsed(self, step: int) -> float:
        """Return how far the schedule has run, from 0 to 1. It is 1 for the last steps."""
        moving = self.max_iter - 1 - int(SETTLING_SHARE * self.max_iter)
        return min(step / moving, 1.0) if moving else 1.0


class _Level(NamedTuple):
    """Rows to iterate on, until the fit converges or the stage has taken `until` steps."""

    blocks: Blocks[Block]
    n_rows: int
    factor: float
    until: int

    def sum(self, statistics: Callable[[Block], Any], title: str | None) -> Any:
        total = self.blocks.reduce(call, statistics, description=title)
        return total if self.factor == 1 else total * self.factor


class Loop:
    """One fit. Each step depends only on the state and its number, so a fit can resume anywhere."""

    def __init__(
        self,
        learner: Learner[Any],
        data: TrainingData | InMemoryData,
        plan: Schedule,
        checkpoint: Checkpoint | None,
    ) -> None:
        self._learner, self._data, self._plan, self._checkpoint = learner, data, plan, checkpoint
        self._sample_is_all = len(data.sample) == data.n_usable

    def run(self, score: Callable[[Any], Callable[[Block], Any]]) -> tuple[LoopState, Any]:
        """Fit, and then sum `score(parameters)` over all rows with the final parameters.

        If the data has a pool, its sums stand in for those of all rows.
        """
        plan, data = self._plan, self._data
        with one_blas_thread():
            self._state = self._first_state()
            whole = self._whole()
            if plan.algorithm == "online":
                self._step_through_minibatches()
            elif plan.algorithm == "batch":
                self._converge("pass", [whole._replace(until=plan.max_iter)])
            else:
                self._converge("sample", self._levels_of_sample())
            if plan.algorithm == "online" or (plan.algorithm == "auto" and not self._sample_is_all):
                for number in range(len(self._steps("pass")), whole.until):
                    title = "Last step" if data.pool else f"Pass {number + 1} of {whole.until}"
                    with self._logged(title):
                        self._advance("pass", whole.n_rows, self._sum(whole, title), 1.0)
            return self._state, whole.sum(score(self._state.parameters), "Scoring")

    def _first_state(self) -> LoopState:
        start = self._learner.start(self._data.sample, np.random.default_rng(self._plan.seed))
        if self._checkpoint is None:
            return LoopState(start)
        example = self._learner.statistics(start)(self._data.sample[:1])
        return self._checkpoint.restore(start, example)

    def _whole(self) -> _Level:
        """Return the rows for the last steps and the scores."""
        plan, data = self._plan, self._data
        if data.pool is None or self._sample_is_all:
            return _Level(self._all_blocks(), data.n_usable, 1.0, plan.n_passes)
        blocks, n_rows = data.pool.blocks, data.pool.blocks.n_rows
        if self._works_on_device:
            blocks = in_long_blocks(blocks, data.sample.values.shape[1])
        factor = 1.0 if n_rows == data.n_usable else data.total_weight / data.pool.weight
        return _Level(blocks, n_rows, factor, 1)

    def _all_blocks(self) -> Blocks[Block]:
        plan, data = self._plan, self._data
        if self._sample_is_all and plan.algorithm != "batch":
            return self._split(data.sample)
        blocks, budget = data.blocks, plan.device_bytes
        if isinstance(blocks, MemoryBlocks) and not self._works_on_device:
            budget = None
        if budget is not None:
            blocks = in_long_blocks(blocks, data.sample.values.shape[1])
        n_reads = 1 + (plan.max_iter if plan.algorithm == "batch" else plan.n_passes)
        return blocks.keep(data.n_bytes, budget) if n_reads > 2 else blocks

    @property
    def _works_on_device(self) -> bool:
        """Whether rows in memory go to a GPU. The machine that drives a cluster may have none."""
        return self._plan.device_bytes is not None and not progress.current_client()

    def _split(self, rows: Block) -> Blocks[Block]:
        if self._works_on_device:
            return MemoryBlocks([on_device(rows)], (len(rows),))
        return MemoryBlocks.split(rows)

    def _level(self, rows: Block, until: int = 0) -> _Level:
        """Its factor gives these rows the weight of all rows against a prior."""
        weight = len(rows) if rows.weights is None else rows.weights.sum()
        return _Level(self._split(rows), len(rows), self._data.total_weight / weight, until)

    def _levels_of_sample(self) -> list[_Level]:
        plan, sample = self._plan, self._data.sample
        levels = [self._level(sample, plan.max_iter)]
        if len(sample) >= 2 * plan.minibatch_rows and plan.rough_share:
            part, until = sample[: plan.minibatch_rows], int(plan.rough_share * plan.max_iter)
            levels.insert(0, self._level(part, until))
        return levels

    def _converge(self, stage: str, levels: list[_Level]) -> None:
        plan, steps = self._plan, self._steps(stage)
        long = stage == "pass" and not self._sample_is_all
        with progress.bar("Fitting", plan.max_iter, "steps", len(steps)) as bar:
            for level in levels:
                while len(steps) < level.until and not self._has_converged(steps, level.n_rows):
                    title = f"Pass {len(steps) + 1} of at most {plan.max_iter}" if long else None
                    with self._logged(title):
                        statistics, elapsed = self._sum(level, title), plan.elapsed(len(steps))
                        steps.append(self._advance(stage, level.n_rows, statistics, elapsed))
                    bar.update()
            bar.total = bar.n  # show an early convergence as complete

    def _has_converged(self, steps: list[Iteration], n_rows: int) -> bool:
        if steps and steps[-1].rows > n_rows:  # resumed at a later level
            return True
        own, tol = [step for step in steps if step.rows == n_rows], self._plan.tol
        return bool(own and tol) and self._learner.converged(
            own, self._plan.elapsed(len(steps) - 1), tol
        )

    def _step_through_minibatches(self) -> None:
        """Run stepwise EM: use only the latest minibatch at first, and a running mean later."""
        plan, state = self._plan, self._state
        first = len(self._steps("minibatch"))
        settling = next(step for step in range(plan.max_iter) if plan.elapsed(step) == 1)
        with progress.bar("Fitting", plan.max_iter, "minibatches", first) as bar:
            for step, rows in self._minibatches(first):
                fresh = self._sum(self._level(rows), None)
                if step > settling and len(rows) < self._data.n_usable:
                    size = (step - settling + 1) ** -FORGETTING
                    fresh = state.average * (1 - size) + fresh * size
                state.average = fresh
                self._advance("minibatch", len(rows), fresh, plan.elapsed(step))
                bar.update()
        state.average = None

    def _minibatches(self, first: int) -> Iterator[tuple[int, Block]]:
        plan = self._plan
        data = InMemoryData(self._data.sample) if self._sample_is_all else self._data
        n_drawn = min(data.n_usable, max(MAX_DRAWN_VALUES // data.sample.values.shape[1], 2))
        size = min(plan.minibatch_rows, n_drawn)
        per_draw = min(n_drawn // size, plan.max_iter)
        for step in range(first, plan.max_iter):
            number, index = divmod(step, per_draw)
            if index == 0 or step == first:
                seed = int(np.random.SeedSequence([plan.seed, number]).generate_state(1)[0])
                drawn = data.draw(per_draw * size, seed)
            yield step, drawn[index * size : (index + 1) * size]

    def _sum(self, level: _Level, title: str | None) -> Any:
        return level.sum(self._learner.statistics(self._state.parameters), title)

    def _advance(self, stage: str, n_rows: int, statistics: Any, elapsed: float) -> Iteration:
        state, before = self._state, self._state.parameters
        state.parameters = self._learner.update(before, statistics, elapsed)
        step = Iteration(stage, n_rows, *self._learner.assess(before, statistics, state.parameters))
        state.history.append(step)
        if self._checkpoint:
            self._checkpoint.save(state)
        return step

    def _steps(self, stage: str) -> list[Iteration]:
        return [step for step in self._state.history if step.stage == stage]

    @contextmanager
    def _logged(self, title: str | None) -> Iterator[None]:
        began = time.monotonic()
        yield
        if title:
            _, rows, objective, movement = self._state.history[-1]
            figures = f"objective {objective:.6g}, movement {movement:.2g}"
            log.info(
                "%s: %s rows in %.1f s, %s", title, f"{rows:,}", time.monotonic() - began, figures
            )
