"""The children of one map as one learner, and the centres that they start from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from scipy.special import logsumexp
from sklearn.cluster import KMeans

from armillary.catalogue.block import Block, weights_of
from armillary.estimators.portions import Several
from armillary.fitting.learner import Learner, Step
from armillary.kernels.dispatch import nearest
from armillary.kernels.mixture import Mixture
from armillary.models.geometry import Floats
from armillary.models.hierarchies.tree import NEGLIGIBLE, Family, Sheet, see, sums_of, values_at

LEAST_SHARE = 1e-12
LIKELIHOOD = "log-likelihood"


@dataclass(frozen=True)
class Siblings:
    """Each starts from the rows nearest to its centre; then they compete for all."""

    learners: Sequence[Learner[Any]]
    centres: Floats  # (child, feature)

    def start(self, sample: Block, rng: np.random.Generator) -> Family:
        cells = cells_of(sample, self.centres)
        shares = np.bincount(cells, weights_of(sample))
        sheets = (one.start(sample[cells == at], rng) for at, one in enumerate(self.learners))
        return Family(shares / shares.sum(), tuple(sheets))

    def statistics(self, parameters: Family) -> Callable[[Block], Several]:
        return partial(sum_each, parameters)

    def update(self, parameters: Family, statistics: Several, elapsed: float) -> Family:
        """A child that has lost all its rows stays as it was."""
        sheets, hits = list(parameters.sheets), np.zeros(len(self.learners))
        for at, learner in enumerate(self.learners):
            if (sums := statistics.parts.get(at)) is not None:
                sheets[at], hits[at] = learner.update(sheets[at], sums, 1.0), sums.hits.sum()
        return Family((hits / hits.sum()).clip(LEAST_SHARE), tuple(sheets))

    def assess(self, before: Family, statistics: Several, after: Family) -> tuple[float, float]:
        """The objective is the family's log-likelihood per row, in scaled units."""
        parts = {at: sums for at, sums in statistics.parts.items() if at != LIKELIHOOD}
        movement = sum(
            after.shares[at]
            * self.learners[at].assess(before.sheets[at], sums, after.sheets[at])[1]
            for at, sums in parts.items()
        )
        weight = sum(sums.hits.sum() for sums in parts.values())
        return float(statistics.parts[LIKELIHOOD] / weight), float(movement)

    def converged(self, steps: Sequence[Step], elapsed: float, tol: float) -> bool:
        return self.learners[0].converged(steps, elapsed, tol)


def mean_log_density(family: Family, rows: Block) -> float:
    joint = family.joint([see(sheet, rows) for sheet in family.sheets])
    return float(np.average(logsumexp(joint, axis=0), weights=rows.weights))


def cells_of(rows: Block, centres: Floats) -> Any:
    """Each row's nearest centre, over the values that it holds."""
    if len(centres) == 1:
        return np.zeros(len(rows), np.intp)
    return nearest(rows, Mixture(centres, np.ones(centres.shape[1]))).node


def likely_centres(parent: Sheet, rows: Block, count: int, seed: int) -> Floats:
    """By k-means on the rows as the parent's map renders them, which leaves no gaps."""
    rendered = values_at(parent, see(parent, rows).places)
    points, point_of = np.unique(rendered.astype(np.float32), axis=0, return_inverse=True)
    means = KMeans(min(count, len(points)), n_init=3, random_state=seed)
    means.fit(points, sample_weight=np.bincount(point_of, weights_of(rows)))
    return means.cluster_centers_.astype(np.float64)


def sum_each(family: Family, block: Block) -> Several:
    """The sums of each child over its part of the rows, and the family's log-likelihood."""
    if not len(block):
        return Several({})
    if len(family.sheets) == 1:
        sums = sums_of(family.sheets[0], block)
        return Several({0: sums, LIKELIHOOD: sums.objective})
    weights = weights_of(block)
    joint = family.joint([see(sheet, block) for sheet in family.sheets])
    total = logsumexp(joint, axis=0)
    parts: dict[Any, Any] = {LIKELIHOOD: weights @ total}
    for at, share in enumerate(np.exp(joint - total)):
        if (own := share >= NEGLIGIBLE).any():
            parts[at] = sums_of(family.sheets[at], replace(block, weights=weights * share)[own])
    return Several(parts)
