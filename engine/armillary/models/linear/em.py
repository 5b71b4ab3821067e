"""The EM algorithm that fits a mixture of subspaces, and how it starts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist
from sklearn.cluster import kmeans_plusplus

from armillary.estimators.learner import Iteration
from armillary.kernels.mixture import MIN_VARIANCE
from armillary.models.linear.subspaces import Subspaces, SubspaceSums, solve, sum_rows
from armillary.models.principal import MAX_EXACT_FEATURES, principal
from armillary.parallel.block import Block, weights_of
from armillary.stats.moments import Floats, Moments

# A lone subspace cannot collapse onto a few rows, so its noise may be far smaller than a mixture's.
MIN_LONE_VARIANCE = 1e-10
N_STARTS, STEPS_PER_START = 5, 5
MIN_START_ROWS, START_ROWS_PER_SUBSPACE = 2000, 250
SPARE_AXES, POWER_ITERATIONS = 4, 2
STRIDE = 1.5  # over-relaxation of a mixture's steps, which spares about a quarter of them
RESEEDING_SHARE = 0.25  # of the schedule
FALLING, MIN_SIGNAL = 0.99, 0.1  # of the last step's noise variance, and of this one's
RIDGE = 1e-12  # keeps a parameter unchanged if no row informs it


@dataclass(frozen=True)
class SubspaceLearner:
    """The EM algorithm for a mixture of subspaces."""

    n_subspaces: int
    n_components: int
    n_starts: int = N_STARTS

    def start(self, sample: Block, rng: np.random.Generator) -> Subspaces:
        """Try several k-means++ partitions for a few steps each, and keep the likeliest."""
        if self.n_subspaces == 1:
            return self._of_groups(sample, np.zeros(len(sample), int))
        sample = sample[: max(MIN_START_ROWS, START_ROWS_PER_SUBSPACE * self.n_subspaces)]
        sample = replace(sample, values=sample.values.astype(np.float64))
        mean = Moments.of(sample.values, sample.weights).mean
        filled = np.where(np.isnan(sample.values), mean, sample.values)
        # Use the sorted distinct rows, so that a weight of 2 is drawn just like a repeated row.
        points, point_of = distinct_rows(filled.astype(np.float32).astype(np.float64))
        weights, count = np.bincount(point_of, sample.weights), min(self.n_subspaces, len(points))
        trials = []
        for seed in rng.integers(2**31, size=self.n_starts):
            centres, _ = kmeans_plusplus(points, count, sample_weight=weights, random_state=seed)
            trial = self._of_groups(sample, cdist(points, centres).argmin(1)[point_of])
            trials.append(self.run(trial, sample, STEPS_PER_START, 0))
        return max(trials, key=lambda trial: round(trial[1], 6))[0]

    def statistics(self, parameters: Subspaces) -> Callable[[Block], SubspaceSums]:
        return partial(sum_rows, parameters)

    def update(self, parameters: Subspaces, statistics: SubspaceSums, elapsed: float) -> Subspaces:
        """Regress each feature on z, and then absorb z's own mean and spread.

        The second step (parameter expansion) spares hundreds of iterations if the noise is small.
        """
        sums, ridge = statistics, RIDGE * statistics.hits.sum()
        identity = np.eye(self.n_components + 1)
        targets = sums.total + ridge * parameters.coefficients.mT
        theta = targets.mT.copy()
        solve((sums.weight + ridge * identity).transpose(0, 2, 3, 1).copy(), theta)
        theta = theta.mT
        if self.n_subspaces > 1 and elapsed < 1:
            # EM's bound is a parabola in θ, so a stride up to 2 cannot lower the likelihood.
            theta = theta + (STRIDE - 1) * (theta - parameters.coefficients.mT)

        fit = (sums.fine_weight @ theta[..., None])[..., 0] - 2 * sums.fine_total
        before, count = parameters.variances, sums.fine_weight[..., -1, -1].sum(1)
        residual = sums.fine_square + (theta * fit).sum((1, 2))
        variances = (residual + RIDGE * ridge * before) / (count + RIDGE * ridge)
        if not np.array_equal(sums.total, sums.fine_total):  # with errors, this step may overshoot
            variances = variances.clip(before / 2, before * 2)

        moments = (sums.latent + ridge * identity) / (sums.hits + ridge)[:, None, None]
        mean = moments[:, :-1, -1:]
        root = np.linalg.cholesky(moments[:, :-1, :-1] - mean * mean.mT)
        updated = Subspaces(
            (sums.hits + ridge) / (sums.hits + ridge).sum(),
            theta[..., -1] + (theta[..., :-1] @ mean)[..., 0],
            theta[..., :-1] @ root,
            variances.clip(self._least_variance),
        )
        if (updated.variances < FALLING * before).any():
            updated = _with_floored_components(updated)
        for number in np.flatnonzero(starved(sums)).tolist() if elapsed < RESEEDING_SHARE else ():
            updated = _reseeded(updated, number)
        return updated

    def assess(
        self, before: Subspaces, statistics: SubspaceSums, after: Subspaces
    ) -> tuple[float, float]:
        """The objective is the log-likelihood per row, in scaled units."""
        shifts = ((after.coefficients - before.coefficients) ** 2).sum(1).mean(1)
        movement = (after.shares @ (shifts / after.variances)) ** 0.5
        return statistics.log_likelihood, float(movement)

    def converged(self, steps: Sequence[Iteration], elapsed: float, tol: float) -> bool:
        return len(steps) > 1 and abs(steps[-1].objective - steps[-2].objective) < tol

    def run(
        self, subspaces: Subspaces, rows: Block, max_iter: int, tol: float
    ) -> tuple[Subspaces, float]:
        """Run EM on rows in memory. Also return the objective before the last step."""
        objective = -np.inf
        for step in range(max_iter):
            sums, before = sum_rows(subspaces, rows), objective
            subspaces = self.update(subspaces, sums, step / max_iter)
            if abs((objective := sums.log_likelihood) - before) < tol:
                break
        return subspaces, objective

    @property
    def _least_variance(self) -> float:
        return MIN_LONE_VARIANCE if self.n_subspaces == 1 else MIN_VARIANCE

    def _of_groups(self, sample: Block, group_of: np.ndarray) -> Subspaces:
        """Start each subspace on its group's principal axes, or all rows' if the group is small."""
        weights = weights_of(sample)
        hits = np.bincount(group_of, weights, self.n_subspaces)
        least = _least_hits(self.n_components, hits.sum(), len(sample))
        n_features, lines = sample.values.shape[1], []
        is_rough = self.n_subspaces > 1 or n_features > MAX_EXACT_FEATURES
        for number, held in enumerate(hits):
            rows = sample if held < least else sample[group_of == number]
            moments = Moments.of(rows.values, rows.weights)
            mean, total = moments.mean, moments.variance.sum()
            axes = _leading_axes(rows, mean, self.n_components, is_rough)
            # Noise that starts too small would pin each missing value to its first guess.
            rest = max(total - (axes**2).sum(), 0.01 * total)
            lines.append((mean, axes.T, rest / max(n_features - self.n_components, 1)))
        means, loadings, variances = map(np.array, zip(*lines, strict=True))
        shares = hits.clip(least) / hits.clip(least).sum()
        return Subspaces(shares, means, loadings, variances.clip(self._least_variance))


def fit_subspaces(
    rows: Block, n_subspaces: int, n_components: int, rng: np.random.Generator, max_iter: int = 200
) -> Subspaces:
    """Fit a mixture to rows in memory."""
    learner = SubspaceLearner(n_subspaces, n_components)
    return learner.run(learner.start(rows, rng), rows, max_iter, 1e-4)[0].orthogonal()


def starved(sums: SubspaceSums) -> np.ndarray:
    """Return which subspaces have so few rows that they fit them without noise."""
    return sums.hits < _least_hits(sums.latent.shape[1] - 1, sums.hits.sum(), sums.n_rows)


def _leading_axes(rows: Block, mean: Floats, count: int, is_rough: bool) -> Floats:
    """Return principal axes. Rough ones, for EM to refine, come from a few power iterations."""
    if not is_rough or len(mean) <= 4 * (count + SPARE_AXES):
        return principal(rows, count).axes
    rows = rows[:MIN_START_ROWS]
    centred, weights = rows.values - mean, weights_of(rows)[:, None]
    centred[np.isnan(centred)] = 0
    span = np.random.default_rng(0).random((len(mean), count + SPARE_AXES)) - 0.5
    for _ in range(POWER_ITERATIONS):
        span = np.linalg.qr(centred.T @ (weights * (centred @ span)))[0]
    return principal(Block(centred @ span, weights=rows.weights), count).axes @ span.T


def _least_hits(n_components: int, total_weight: float, n_rows: float) -> float:
    return (n_components + 1.5) * min(total_weight / n_rows, 1)


def _with_floored_components(subspaces: Subspaces) -> Subspaces:
    """Lengthen any component that is far weaker than the noise.

    A component that is weaker than the early noise shrinks at every step. By the time the noise
    has fallen below it, it would be too small to grow back before the fit seemed to have converged.
    """
    axes, lengths, turns = np.linalg.svd(subspaces.loadings, full_matrices=False)
    lengths = lengths.clip(np.sqrt(MIN_SIGNAL * subspaces.variances)[:, None])
    return replace(subspaces, loadings=axes * lengths[:, None] @ turns)


def _reseeded(subspaces: Subspaces, number: int) -> Subspaces:
    """Replace a subspace by half of the heaviest one, split along its longest axis."""
    subspaces, heaviest = subspaces.orthogonal(), int(subspaces.shares.argmax())
    if heaviest == number:
        return subspaces
    source = np.arange(len(subspaces.shares))
    source[number], pair = heaviest, [number, heaviest]
    shares, means = subspaces.shares.copy(), subspaces.means[source]
    shares[pair] = shares[pair].mean()
    means[pair] += np.outer([0.5, -0.5], subspaces.loadings[heaviest, :, 0])
    loadings, variances = subspaces.loadings[source], subspaces.variances[source]
    return Subspaces(shares, means, loadings, variances)


def distinct_rows(rows: Floats) -> tuple[Floats, Any]:
    """Return the distinct rows in sorted order, and the number of each row among them."""
    firsts, numbers = np.unique(rows[:, 0], return_index=True, return_inverse=True)[1:]
    if len(firsts) == len(rows):  # the first column decides, which is far faster for wide rows
        return rows[firsts], numbers
    return np.unique(rows, axis=0, return_inverse=True)
