"""How ill a row fits the population that suits it best, given what was measured and how well."""

from dataclasses import astuple, dataclass, replace
from statistics import NormalDist
from typing import Any, NamedTuple, Self

import numpy as np

from armillary.analysis.answers.placed import Floats
from armillary.analysis.answers.residuals import residuals
from armillary.catalogue.block import Block, is_measured
from armillary.estimators.moments import Moments
from armillary.models.linear.subspace_em import SubspaceLearner
from armillary.models.linear.subspaces import Subspaces

MOST_POPULATIONS, MOST_COMPONENTS = 8, 6
ROWS_PER_COMPONENT = 50  # of a population
TAUGHT_VALUES, FEWEST_TAUGHT_ROWS = 2**18, 3000  # wide rows tell more each, so fewer will do
STARTS, ROUNDS, STEPS = 2, 3, 8
LEAST_GAIN = 1e-3  # of a step, in log-likelihood for each value
TRIMMED_SHARE = 0.01
ROWS_PER_GRADE, MOST_GRADES = 500, 12
TAIL = 2.0  # standard deviations; the grades agree at the median and here


class Misfit(NamedTuple):
    strangeness: Floats  # (row,) in standard deviations of a normal; NaN if nothing was measured
    information: Floats  # (row,) the count of measured values, less for each that is noisy
    pulls: Floats  # (row, feature): from the value that the row's others predict, in its spread


@dataclass(frozen=True)
class Judge:
    """A mixture of subspaces, and the misfits that are usual for each grade of information."""

    subspaces: Subspaces
    limit_errors: Floats  # (feature,)
    information: Floats
    medians: Floats
    spreads: Floats

    @classmethod
    def of(cls, sample: Block, seed: int) -> Self:
        """No model is exact, and precise rows show that more. So rows are judged by their peers."""
        errors = np.zeros_like(sample.values) if sample.errors is None else sample.errors
        limit_errors = np.quantile(errors, 1 - TRIMMED_SHARE, axis=0)
        sample = _blurred(sample, limit_errors)
        n_taught = max(TAUGHT_VALUES // sample.values.shape[1], FEWEST_TAUGHT_ROWS)
        subspaces = _populations(sample[:n_taught], seed)
        scores, information, _ = _misfit(sample, subspaces)
        order = np.argsort(information, kind="stable")
        grades = np.array_split(order, np.clip(len(order) // ROWS_PER_GRADE, 1, MOST_GRADES))
        levels = [0.5, NormalDist().cdf(TAIL)]
        medians, tails = np.array([np.quantile(scores[rows], levels) for rows in grades]).T
        knots, knot = np.unique([np.median(information[r]) for r in grades], return_inverse=True)
        spreads = np.maximum((tails - medians) / TAIL, 0.1)
        merged = (np.bincount(knot, line) / np.bincount(knot) for line in (medians, spreads))
        return cls(subspaces, limit_errors, knots, *merged)

    def misfit(self, block: Block) -> Misfit:
        found = _misfit(_blurred(block, self.limit_errors), self.subspaces)
        median, spread = (
            np.interp(found.information, self.information, line)
            for line in (self.medians, self.spreads)
        )
        return found._replace(strangeness=(found.strangeness - median) / spread)


def _blurred(block: Block, limit_errors: Floats) -> Block:
    """Noise decides what is detected, so a limit is as uncertain as the faintest measurements."""
    if block.limits is None:
        return block
    errors = 0 if block.errors is None else block.errors
    return replace(block, errors=np.maximum(errors, np.abs(block.limits) * limit_errors))


def _populations(sample: Block, seed: int) -> Subspaces:
    """Fitted without the strangest rows and the rarest populations, lest it come to expect them."""
    width = sample.values.shape[1]
    n_components = min(max(width // 2, 1), MOST_COMPONENTS)
    # Taught rows fit better than others, by √(2 width) / rows of a σ. This keeps it under a half.
    rows_each = max(ROWS_PER_COMPONENT, 3 * width**0.5) * (n_components + 1)
    count = np.clip(len(sample) // rows_each, 1, MOST_POPULATIONS)
    learner = SubspaceLearner(int(count), n_components, STARTS)
    rows = Block(np.where(is_measured(sample), sample.values, np.nan), sample.errors)
    # A component that once points at a far clump makes it look usual, so that it is never trimmed.
    offsets = rows.values - Moments.of(rows.values).mean
    central = _untrimmed(np.nanmean(offsets**2, axis=1))
    subspaces = learner.start(rows[central], np.random.default_rng(seed))
    for _ in range(ROUNDS):
        subspaces = _without_rare(subspaces)
        usual = _untrimmed(_misfit(sample, subspaces).strangeness)
        subspaces = learner.run(subspaces, rows[usual], STEPS, LEAST_GAIN * width)[0]
    return _without_rare(subspaces)


def _untrimmed(scores: Floats) -> Any:
    return scores <= np.quantile(scores, 1 - TRIMMED_SHARE, method="higher")


def _without_rare(subspaces: Subspaces) -> Subspaces:
    return Subspaces(*(part[subspaces.shares > TRIMMED_SHARE] for part in astuple(subspaces)))


def _misfit(block: Block, subspaces: Subspaces) -> Misfit:
    """χ² has as many degrees of freedom as the row has values, and their errors in its variance."""
    squares, pulls = residuals(block, subspaces)
    present = is_measured(block)
    usual = float(np.average(subspaces.variances, weights=subspaces.shares))
    sharpness = present if block.errors is None else present / (1 + block.errors**2 / usual)
    count = present.sum(1)
    freedom = np.where(count > 0, count, np.nan)
    # Wilson and Hilferty's cube root is close to normal, and never underflows as a tail would.
    spread = 2 / (9 * freedom)
    scores = (np.cbrt(squares / freedom) - 1 + spread) / np.sqrt(spread)
    return Misfit(scores, sharpness.sum(1), pulls)
