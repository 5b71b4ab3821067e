"""The model behind `outliers`: how badly a row fits the best subspace of a mixture.

With the precisions p = 1 / (v + s²), which are 0 for missing values and limits, a row's position
z solves (I + Wᵀ p W) z = Wᵀ p (t − μ). L is the Cholesky factor of that matrix, packed by lines.
"""

from dataclasses import astuple, dataclass, replace
from statistics import NormalDist
from typing import Any, NamedTuple, Self

import numpy as np

from armillary.kernels.compiler import compiled
from armillary.models.linear.em import SubspaceLearner
from armillary.models.linear.subspaces import Subspaces
from armillary.parallel.block import Block, is_measured
from armillary.stats.moments import Floats, Moments

MAX_POPULATIONS, MAX_COMPONENTS = 8, 6
ROWS_PER_COMPONENT = 50  # of a population
FIT_VALUES, MIN_FIT_ROWS = 2**18, 3000  # wide rows are more informative, so fewer are needed
STARTS, ROUNDS, STEPS = 2, 3, 8
MIN_GAIN = 1e-3  # of a step, in log-likelihood for each value
TRIMMED_SHARE = 0.01
ROWS_PER_GRADE, MAX_GRADES = 500, 12
TAIL = 2.0  # standard deviations; the grades agree at the median and here
TILE_VALUES, MIN_TILE_ROWS, MAX_TILE_ROWS = 2**13, 32, 128
FACTORS_PER_LOG = 8  # so many variances multiply without overflow


class Misfit(NamedTuple):
    strangeness: Floats  # (row,) in standard deviations of a normal; NaN if nothing was measured
    information: Floats  # (row,) the count of measured values, less for each that is noisy
    pulls: Floats  # (row, feature): from the value that the row's others predict, in its spread


@dataclass(frozen=True)
class OutlierModel:
    """A mixture of subspaces, and the misfits that are usual for each grade of information."""

    subspaces: Subspaces
    limit_errors: Floats  # (feature,)
    information: Floats
    medians: Floats
    spreads: Floats

    @classmethod
    def of(cls, sample: Block, seed: int) -> Self:
        """Precise rows reveal more of the model's errors, so each grade has its own scale."""
        errors = np.zeros_like(sample.values) if sample.errors is None else sample.errors
        limit_errors = np.quantile(errors, 1 - TRIMMED_SHARE, axis=0)
        sample = _blurred(sample, limit_errors)
        n_fitted = max(FIT_VALUES // sample.values.shape[1], MIN_FIT_ROWS)
        subspaces = _populations(sample[:n_fitted], seed)
        scores, information, _ = _misfit(sample, subspaces)
        order = np.argsort(information, kind="stable")
        grades = np.array_split(order, np.clip(len(order) // ROWS_PER_GRADE, 1, MAX_GRADES))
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
    """Fit without the strangest rows and rarest populations, so that they stay unexpected."""
    width = sample.values.shape[1]
    n_components = min(max(width // 2, 1), MAX_COMPONENTS)
    # Training rows fit better than others, by √(2 width) / rows σ. This keeps that under σ / 2.
    rows_each = max(ROWS_PER_COMPONENT, 3 * width**0.5) * (n_components + 1)
    count = np.clip(len(sample) // rows_each, 1, MAX_POPULATIONS)
    learner = SubspaceLearner(int(count), n_components, STARTS)
    rows = Block(np.where(is_measured(sample), sample.values, np.nan), sample.errors)
    # A component that once points at a far clump makes it look usual, so that it is never trimmed.
    offsets = rows.values - Moments.of(rows.values).mean
    central = _untrimmed(np.nanmean(offsets**2, axis=1))
    subspaces = learner.start(rows[central], np.random.default_rng(seed))
    for _ in range(ROUNDS):
        subspaces = _without_rare(subspaces)
        usual = _untrimmed(_misfit(sample, subspaces).strangeness)
        subspaces = learner.run(subspaces, rows[usual], STEPS, MIN_GAIN * width)[0]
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
    count = information = np.count_nonzero(present, axis=1)
    if block.errors is not None:
        information = (present / (1 + block.errors**2 / usual)).sum(1)
    freedom = np.where(count > 0, count, np.nan)
    # Wilson and Hilferty's cube root is close to normal, and never underflows as a tail would.
    spread = 2 / (9 * freedom)
    scores = (np.cbrt(squares / freedom) - 1 + spread) / np.sqrt(spread)
    return Misfit(scores, information, pulls)


def residuals(block: Block, subspaces: Subspaces) -> tuple[Floats, Floats]:
    """χ², and the (row, feature) pulls. A limit adds to them only if it is violated."""
    shape, loadings = block.values.shape, np.ascontiguousarray(subspaces.loadings.mT)
    down, across = np.tril_indices(loadings.shape[1])
    products = np.ascontiguousarray(loadings[:, down] * loadings[:, across])
    means, variances = np.array(subspaces.means, order="C"), np.array(subspaces.variances)
    noise = np.zeros(shape) if block.errors is None else np.square(block.errors, dtype=np.float64)
    sides = np.zeros(shape, np.int8) if block.limits is None else block.limits
    rows = np.array(block.values, np.float64), noise, sides
    squares, pulls = np.empty(len(block)), np.empty(shape)
    step = int(np.clip(TILE_VALUES // shape[1], MIN_TILE_ROWS, MAX_TILE_ROWS))
    model = np.log(subspaces.shares), means, loadings, products, variances
    _fit(*map(np.ascontiguousarray, rows), *model, step, squares, pulls)
    return squares, pulls


@compiled
def _fit(
    values: Any, noise: Any, sides: Any, log_shares: Any, means: Any, loadings: Any,
    products: Any, variances: Any, step: int, squares: Any, pulls: Any,
) -> None:  # fmt: skip
    """Within a tile, rows lie along the last axis, so that each step is one vector operation."""
    (count, size, width), n_rows = loadings.shape, len(values)
    tile = np.zeros((3, width, step))  # values, squared errors, and 1 if measured
    weighted = np.empty((2, width, step))
    factors, solved = np.empty((count, products.shape[1], step)), np.empty((count, size, step))
    costs, inverse, work = np.empty((count, step)), np.empty((size, size)), np.empty((3, width))
    totals = products.sum(2)
    for start in range(0, n_rows, step):
        rows, is_exact = range(start, min(start + step, n_rows)), True
        for row in rows:
            for feature in range(width):
                value = values[row, feature]
                measured = value == value and sides[row, feature] == 0
                tile[0, feature, row - start] = value if measured else 0.0
                tile[1, feature, row - start] = noise[row, feature] if measured else 0.0
                tile[2, feature, row - start] = measured
                is_exact &= measured & (noise[row, feature] == 0)
        for one in range(count):
            if is_exact:  # all values then have the same precision
                _weigh_alike(tile[0], means[one], variances[one], weighted[1], costs[one])
                for entry in range(totals.shape[1]):
                    factors[one, entry].fill(totals[one, entry] / variances[one])
            else:
                _weigh(tile, means[one], variances[one], weighted, costs[one])
                np.dot(products[one], weighted[0], factors[one])
            np.dot(loadings[one], weighted[1], solved[one])
            _factorize(factors[one], solved[one], costs[one])
        for row in rows:
            at, best = row - start, 0
            for one in range(1, count):
                if costs[one, at] - costs[best, at] < 2 * (log_shares[one] - log_shares[best]):
                    best = one
            total = _fitted(factors[best], solved[best], at, loadings[best], inverse, work)
            own = values[row], noise[row], sides[row]
            squares[row] = total + _pull(*own, means[best], variances[best], work, pulls[row])


@compiled
def _pull(
    values: Any, noise: Any, sides: Any, mean: Any, variance: float, work: Any, pulls: Any
) -> float:
    """Set one row's pulls from the `work` of `_fitted`, and give their share of χ²."""
    fit, doubts, terms = work[0], work[1], work[2]
    for feature in range(len(mean)):  # without a branch or a sum, so that it is vectorised
        offset, doubt = values[feature] - mean[feature] - fit[feature], doubts[feature]
        spread, side = variance + noise[feature], sides[feature]
        offset = offset if side * offset >= 0 else 0.0  # also if it is missing
        # A measured value draws the fit towards itself, and a limit does not.
        whole = spread + doubt if side else max(spread - doubt, spread * 1e-9)
        pulls[feature] = offset / np.sqrt(whole)
        terms[feature] = offset * offset / (whole if side else spread)
    return terms.sum()


@compiled
def _weigh_alike(values: Any, mean: Any, variance: float, weighted: Any, costs: Any) -> None:
    """As `_weigh`, for rows without missing values or errors."""
    costs[:], precision = len(mean) * np.log(variance), 1 / variance
    for feature in range(len(mean)):
        own, offsets, centre = values[feature], weighted[feature], mean[feature]
        for row in range(len(costs)):
            offsets[row] = precision * (own[row] - centre)
            costs[row] += offsets[row] * (own[row] - centre)


@compiled
def _weigh(tile: Any, mean: Any, variance: float, weighted: Any, costs: Any) -> None:
    """Set p and p (t − μ), and the cost Σ p (t − μ)² − Σ log p."""
    costs[:], product = 0, np.ones(len(costs))
    for feature in range(len(mean)):
        values, noise, measured = tile[0, feature], tile[1, feature], tile[2, feature]
        precisions, offsets, centre = weighted[0, feature], weighted[1, feature], mean[feature]
        for row in range(len(costs)):
            precisions[row] = measured[row] / (variance + noise[row])
            product[row] *= precisions[row] + (1 - measured[row])
        for row in range(len(costs)):
            offsets[row] = precisions[row] * (values[row] - centre)
            costs[row] += offsets[row] * (values[row] - centre)
        if (len(mean) - 1 - feature) % FACTORS_PER_LOG == 0:
            for row in range(len(costs)):
                costs[row] -= np.log(product[row])
                product[row] = 1


@compiled
def _factorize(factor: Any, solved: Any, costs: Any) -> None:
    """Turn Wᵀ p W into L, with its diagonal inverted; b into L⁻¹b; and the cost into −2 log p."""
    product = np.ones(len(costs))
    for i in range(len(solved)):
        line, own = i * (i + 1) // 2, solved[i]
        for j in range(i + 1):
            above, entry = j * (j + 1) // 2, factor[line + j]
            for k in range(j):
                left, right = factor[line + k], factor[above + k]
                for row in range(len(costs)):
                    entry[row] -= left[row] * right[row]
            pivot, earlier = factor[above + j], solved[j]
            if j < i:
                for row in range(len(costs)):
                    entry[row] *= pivot[row]
                    own[row] -= entry[row] * earlier[row]
            else:
                for row in range(len(costs)):
                    entry[row] = 1 / np.sqrt(1 + max(entry[row], 0.0))
                for row in range(len(costs)):
                    own[row] *= entry[row]
                    product[row] *= entry[row]
                    costs[row] -= own[row] * own[row]
    for row in range(len(costs)):
        costs[row] -= 2 * np.log(product[row])


@compiled
def _fitted(factor: Any, solved: Any, row: int, loadings: Any, inverse: Any, work: Any) -> float:
    """Give |z|², and put W z and its variance into the first two lines of `work`."""
    size, width = loadings.shape
    for feature in range(width):
        work[0, feature] = work[1, feature] = 0
    for i in range(size):
        line = i * (i + 1) // 2
        for feature in range(width):
            work[2, feature] = 0
        for j in range(i + 1):
            entry = 1.0 * (i == j)
            for k in range(j, i):
                entry -= factor[line + k, row] * inverse[k, j]
            inverse[i, j] = entry = entry * factor[line + i, row]
            for feature in range(width):
                work[2, feature] += entry * loadings[j, feature]
        along = solved[i, row]
        for feature in range(width):
            work[0, feature] += along * work[2, feature]
            work[1, feature] += work[2, feature] ** 2
    total = 0.0
    for j in range(size):
        place = 0.0
        for i in range(j, size):
            place += inverse[i, j] * solved[i, row]
        total += place * place
    return total
