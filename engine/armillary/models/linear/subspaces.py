"""The mixture of probabilistic PCA (Tipping & Bishop 1999), with missing values and errors.

In one subspace, t = W z + μ + ε, with z ~ N(0, I) and ε ~ N(0, v + s²) for a value with error s.
With θ = (W, μ) and the relative precision p = v / (v + s²), which is 0 for a missing value, a row
needs only two products: Σ p θθᵀ and Σ p t θ. Rows lie along the last axis of every array here, so
that each step on their small matrices is one long vector operation.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from operator import add
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial.distance import cdist
from sklearn.cluster import kmeans_plusplus

from armillary.estimators.learner import Iteration
from armillary.kernels.mixture import MIN_VARIANCE
from armillary.models.principal import principal
from armillary.parallel.block import Block, weights_of
from armillary.stats.additive import Additive
from armillary.stats.moments import Floats, Moments

TILE_VALUES = 2**17  # fits the cache, but long enough to release the GIL usefully
MIN_TILE_ROWS = 256
# A lone subspace cannot collapse onto a few rows, so its noise may be far smaller than a mixture's.
MIN_LONE_VARIANCE = 1e-10
N_STARTS, STEPS_PER_START = 5, 5
MIN_START_ROWS, START_ROWS_PER_SUBSPACE = 2000, 250
RESEEDING_SHARE = 0.25  # of the schedule
FALLING, MIN_SIGNAL = 0.99, 0.1  # of the last step's noise variance, and of this one's
RIDGE = 1e-12  # keeps a parameter unchanged if no row informs it


@dataclass(frozen=True)
class Subspaces:
    shares: Floats  # (subspace,)
    means: Floats  # (subspace, feature)
    loadings: Floats  # (subspace, feature, component)
    variances: Floats  # (subspace,) of the noise

    @cached_property
    def coefficients(self) -> Floats:
        """θ: (subspace, component + 1, feature)."""
        return np.concatenate([self.loadings.mT, self.means[:, None]], axis=1)

    @cached_property
    def products(self) -> Floats:
        """θθᵀ: (subspace, (component + 1)², feature)."""
        theta = self.coefficients
        return (theta[:, :, None] * theta[:, None]).reshape(len(theta), -1, theta.shape[2])

    def orthogonal(self) -> "Subspaces":
        """Return the same model with orthogonal loadings, longest first."""
        axes, lengths, _ = np.linalg.svd(self.loadings, full_matrices=False)
        return replace(self, loadings=signed(axes.mT).mT * lengths[:, None])

    def draw(self, n_rows: int, rng: np.random.Generator) -> tuple[Floats, Any]:
        """Draw (row, feature) values, and return them with the subspace of each."""
        source = rng.choice(len(self.shares), n_rows, p=self.shares)
        rows = rng.standard_normal((n_rows, self.means.shape[1]))
        rows = self.means[source] + np.sqrt(self.variances)[source, None] * rows
        for number, loadings in enumerate(self.loadings):
            own = np.flatnonzero(source == number)
            rows[own] += rng.standard_normal((len(own), loadings.shape[1])) @ loadings.T
        return rows, source


@dataclass(frozen=True, slots=True)
class SubspaceSums(Additive):
    """All that an update needs from the rows. R is a row's weight times its responsibility.

    Below, z has a 1 appended, and its products are expectations. The `fine` sums estimate the
    variance of the noise. They weigh by q = p², and leave out the errors' share of t².
    """

    latent: Floats  # (subspace, component + 1, component + 1) Σ R z zᵀ
    weight: Floats  # (subspace, feature, component + 1, component + 1) Σ R p z zᵀ
    total: Floats  # (subspace, feature, component + 1) Σ R p t z
    fine_weight: Floats  # Σ R q z zᵀ
    fine_total: Floats  # Σ R q t z
    fine_square: Floats  # (subspace,) Σ R q (t² − s²)
    n_rows: float
    objective: float  # Σ w log p(row)

    @property
    def hits(self) -> Floats:
        return self.latent[:, -1, -1]

    @property
    def log_likelihood(self) -> float:
        return float(self.objective / self.hits.sum())


class Inference(NamedTuple):
    """The posterior of some rows. A row that has no values has log density 0, and z = 0."""

    log_densities: Floats  # (row, subspace), each normalised on its own
    places: Floats  # (row, subspace, component): the posterior mean of z
    responsibilities: Floats  # (row, subspace)
    log_density: Floats  # (row,)
    filled: Any  # (row, feature) if asked for: the posterior mean of the values free of errors


def infer(block: Block, subspaces: Subspaces, *, fill: bool = False) -> Inference:
    parts = [posterior.inference(fill) for posterior in _posteriors(block, subspaces)]
    return Inference(*map(np.concatenate, zip(*parts, strict=True)))


def sum_rows(subspaces: Subspaces, block: Block) -> SubspaceSums:
    return reduce(add, (posterior.sums() for posterior in _posteriors(block, subspaces)))


def signed(axes: Floats) -> Floats:
    """Flip (..., feature) vectors so that their largest entry is positive, despite rounding."""
    largest = np.abs(axes).round(6).argmax(-1, keepdims=True)
    return np.where(np.take_along_axis(axes, largest, -1) < 0, -axes, axes)


def _posteriors(block: Block, subspaces: Subspaces) -> Iterator["_Posterior"]:
    count, n_features, size = subspaces.loadings.shape
    copies = 1 if block.errors is None else count
    width = max(copies * n_features, count * (size + 1) ** 2)
    step = max(TILE_VALUES // width, MIN_TILE_ROWS // copies, 1)
    starts = range(0, max(len(block), 1), step)
    return (_Posterior(block[start : start + step], subspaces) for start in starts)


class _Posterior:
    """The posterior of z in each subspace. Its mean is `places`, and its covariance v M⁻¹.

    `precisions` (p) and `weighted` (p t) are (feature, row) arrays, and only with errors does each
    subspace have its own. If all rows have the same precisions, one column serves them all.
    """

    def __init__(self, rows: Block, subspaces: Subspaces) -> None:
        self.rows, self.subspaces = rows, subspaces
        theta, variances = subspaces.coefficients, subspaces.variances[:, None]
        count, size = len(theta), theta.shape[1] - 1
        values = np.asarray(rows.values.T, np.float64)
        self.squares = np.einsum("dn,dn->n", values, values)
        present: Any = np.ones((len(values), 1))
        if np.isnan(self.squares).any():
            values = np.ascontiguousarray(values)
            present = values == values
            # This replaces NaN by 0 without branching, which is faster than `where`.
            values = np.fmax(values, 0) + np.fmin(values, 0)
            self.squares = np.einsum("dn,dn->n", values, values)
            present = (present[:, :1] if (present == present[:, :1]).all() else present) * 1.0
        self.precisions, self.weighted, self.n_observed = present, values, present.sum(0)
        spread = self.n_observed * np.log(2 * np.pi * variances) - size * np.log(variances)
        if rows.errors is not None:
            self.noise = present * np.square(rows.errors.T, dtype=np.float64, order="C")
            widening = 1 + self.noise / variances[:, None]
            self.precisions = present / widening
            self.weighted = self.precisions * (values := np.ascontiguousarray(values))
            self.squares = np.einsum("kdn,dn->kn", self.weighted, values)
            spread = spread + np.log(widening).sum(1)

        if self.precisions.shape[-1] == 1:
            gram = ((theta * self.precisions.mT) @ theta.mT)[..., None]
        else:
            gram = _times(subspaces.products, self.precisions)
            gram = gram.reshape(count, size + 1, size + 1, len(rows))
        sums = _times(theta, self.weighted)
        self.places = sums[:, :-1] - gram[:, :-1, -1]
        self.inverse = gram[:, :-1, :-1] + (variances[:, None] * np.eye(size))[..., None]
        log_determinant, explained = _solve(self.inverse, self.places)
        residual = self.squares - 2 * sums[:, -1] + gram[:, -1, -1] - explained
        self.log_densities = residual * (-0.5 / variances) - 0.5 * (spread + log_determinant)

        joint = self.log_densities + np.log(subspaces.shares)[:, None]
        best = joint.max(0)
        odds = np.exp(np.maximum(joint - best, -200))  # subnormal numbers are slow
        total = odds.sum(0)
        self.responsibilities, self.log_density = odds * (1 / total), best + np.log(total)

    def sums(self) -> SubspaceSums:
        row_weights = weights_of(self.rows) * (self.n_observed > 0)
        weights, precisions = self.responsibilities * row_weights, self.precisions
        first = np.concatenate([self.places, np.ones_like(weights[:, None])], axis=1)
        weighted, doubts = first * weights[:, None], self.subspaces.variances[:, None] * weights
        if precisions.shape[-1] == 1:
            second, doubts = (weighted @ first.mT)[..., None], doubts.sum(1, keepdims=True)
        else:
            second = weighted[:, :, None] * first[:, None]
        second[:, :-1, :-1] += self.inverse * doubts[:, None, None]
        count, size = first.shape[:2]

        def regression(precisions: Floats, values: Floats) -> tuple[Floats, Floats]:
            weight = _times(second.reshape(count, size**2, second.shape[-1]), precisions.mT).mT
            return weight.reshape(count, -1, size, size), _times(weighted, values.mT).mT

        coarse = fine = regression(precisions, self.weighted)
        squares = self.squares
        if self.rows.errors is not None:
            fine = regression(squared := precisions**2, precisions * self.weighted)
            squares = np.einsum("kdn,kdn->kn", self.weighted, self.weighted)
            squares -= np.einsum("kdn,dn->kn", squared, self.noise)
        totals = float(np.count_nonzero(row_weights)), float(row_weights @ self.log_density)
        return SubspaceSums(second.sum(3), *coarse, *fine, np.vecdot(squares, weights), *totals)

    def inference(self, fill: bool) -> Inference:
        filled = np.zeros((self.weighted.shape[-2] * fill, len(self.rows)))
        shape = len(self.places), *filled.shape
        for at, shares in enumerate(self.responsibilities if fill else ()):
            fit = self.subspaces.loadings[at] @ self.places[at] + self.subspaces.means[at, :, None]
            weighted, precisions = (
                np.broadcast_to(part, shape)[at] for part in (self.weighted, self.precisions)
            )
            filled += shares * (weighted + (1 - precisions) * fit)
        places, shares = self.places.transpose(2, 0, 1), self.responsibilities.T
        return Inference(self.log_densities.T, places, shares, self.log_density, filled.T)


def _times(stack: Floats, other: Floats) -> Floats:
    """Return `stack @ other`, in one long product if all subspaces share `other`."""
    if other.ndim == 3:
        return stack @ other
    count, height, width = stack.shape
    return (stack.reshape(count * height, width) @ other).reshape(count, height, other.shape[1])


def _solve(matrices: Floats, vectors: Floats) -> tuple[Floats, Floats]:
    """Replace each positive definite M by M⁻¹ and b by M⁻¹b, and return log|M| and bᵀM⁻¹b.

    M is (subspace, i, j, row) and b is (subspace, i, row). M is nearly singular for a row with few
    values and little noise. A product with its inverse would then lose the digits that the residual
    needs, so b goes through the elimination too.
    """
    logs: Any = 0
    explained: Any = 0
    for at in range(vectors.shape[1]):  # Gauss–Jordan, which needs no pivoting for these
        column = matrices[:, :, at].copy()
        factor = 1 / column[:, at]
        solved = vectors[:, at] * factor
        logs, explained = logs - np.log(factor), explained + vectors[:, at] * solved
        matrices[:, :, at], matrices[:, at, at], column[:, at] = 0, 1, 0
        matrices[:, at] *= factor[:, None]
        matrices -= column[:, :, None] * matrices[:, None, at]
        vectors -= column * solved[:, None]
        vectors[:, at] = solved
    return logs, explained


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
        mean = Moments.of(sample.values, sample.weights).mean
        filled = np.where(np.isnan(sample.values), mean, sample.values)
        # Use the sorted distinct rows, so that a weight of 2 is drawn just like a repeated row.
        points, point_of = np.unique(filled.astype(np.float32), axis=0, return_inverse=True)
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
        theta = np.linalg.solve(sums.weight + ridge * identity, targets[..., None])[..., 0]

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
        for number, held in enumerate(hits):
            rows = sample if held < least else sample[group_of == number]
            mean, axes = principal(rows, self.n_components)
            total = (Moments.of(rows.values, rows.weights).deviation ** 2).sum()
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
