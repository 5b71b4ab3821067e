"""The base class of the estimators that are fitted by repeated passes over the rows."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, ClassVar
from zlib import crc32

import numpy as np

from armillary.estimators.base import Estimator, Job, Trained
from armillary.estimators.checkpoint import Checkpoint
from armillary.estimators.inputs import Input
from armillary.estimators.learner import Learner
from armillary.estimators.loop import InMemoryData, Loop, Schedule
from armillary.estimators.training_data import TrainingData
from armillary.options.models import IterativeOptions
from armillary.parallel.block import Block
from armillary.parallel.gpu import on_host, require_gpu

MIN_MINIBATCH_ROWS, MINIBATCH_ROWS_PER_NODE = 20_000, 20


@dataclass(kw_only=True, eq=False, repr=False)
class IterativeEstimator(Estimator):
    """An estimator that supplies a `Learner`, which the shared loop runs."""

    algorithm: str = IterativeOptions.algorithm
    max_iter: int | None = IterativeOptions.max_iter
    tol: float = IterativeOptions.tol
    n_passes: int | None = IterativeOptions.n_passes

    _default_max_iter: ClassVar[int]
    _rough_share: ClassVar[float] = 0.0  # see `Schedule`

    @abstractmethod
    def _learner(self, data: TrainingData, previous: Any) -> Learner[Any]: ...

    def _train(self, job: Job) -> Trained:
        return self._loop(self._learner(job.data, job.previous), job)

    def _loop(
        self, learner: Learner[Any], job: Job, scorer: Callable[[Any], Any] | None = None
    ) -> Trained:
        """Fit, then sum `scorer(parameters)` (default: the learner's statistics) over all rows."""
        table, data, seed, previous, checkpoint, _ = job
        saves = None
        if checkpoint is not None:
            begun = None if previous is None else previous.nodes_
            saves = Checkpoint(
                Path(checkpoint), self._settings(), seed, begun, *_identity(table, data)
            )
        plan = self._plan(data.n_usable, seed)
        if self._takes_gpu(table):
            plan = replace(plan, device_bytes=require_gpu())
        state, scores = Loop(learner, data, plan, saves).run(scorer or learner.statistics)
        return Trained(state.parameters, state.history, scores)

    def _fit_in_memory(
        self, rows: Block, learner: Learner[Any], seed: int, max_iter: int | None = None
    ) -> Any:
        """Return the parameters that a learner reaches on these scaled rows alone."""
        plan = self._plan(len(rows), seed)
        plan = replace(plan, max_iter=max_iter or plan.max_iter)
        return Loop(learner, InMemoryData(rows), plan, None).run(lambda _: len)[0].parameters

    def _draws_pool(self) -> bool:
        return self.n_passes is None and self.algorithm == "auto"

    def _default_steps(self, n_rows: int) -> int:
        return self._default_max_iter

    def _plan(self, n_rows: int, seed: int) -> Schedule:
        minibatch = max(MIN_MINIBATCH_ROWS, MINIBATCH_ROWS_PER_NODE * self._n_nodes(n_rows))
        return Schedule(
            self.algorithm,
            self.max_iter or self._default_steps(n_rows),
            self.tol,
            IterativeOptions.n_passes if self.n_passes is None else self.n_passes,
            minibatch,
            seed,
            rough_share=self._rough_share,
        )


def _identity(table: Input, data: TrainingData) -> list[Any]:
    """Identify the data for a checkpoint: lazy columns by their file, others by a checksum."""
    is_known = table.is_catalogue and data.features.origin
    contents = None if is_known else data.blocks.reduce(_checksums, description="Checking")
    return [
        data.features.to_dict(),
        data.blocks.sizes,
        data.scaling.center,
        data.scaling.scale,
        contents,
    ]


def _checksums(block: Block) -> list[int]:
    block = on_host(block)
    parts = (getattr(block, field.name) for field in fields(block))
    return [0 if part is None else crc32(np.ascontiguousarray(part).data) for part in parts]
