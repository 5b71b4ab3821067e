"""The mixture of probabilistic PCA (Tipping & Bishop 1999), with missing values and errors.

In one subspace, t = W z + μ + ε, with z ~ N(0, I) and ε ~ N(0, v + s²) for a value with error s.
With θ = (W, μ) and the relative precision p = v / (v + s²), which is 0 for a missing value, a row
needs only two products: Σ p θθᵀ and Σ p t θ. Rows lie along the last axis of every array here, so
that each step on their small matrices is one long vector operation.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from operator import add
from typing import Any, NamedTuple

import numpy as np

from armillary.parallel.block import Block, weights_of
from armillary.stats.additive import Additive
from armillary.stats.moments import Floats

TILE_VALUES = 2**18  # fits the cache, but long enough to release the GIL usefully
MIN_TILE_ROWS = 256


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
    width = (1 + copies) * n_features + count * (size + 1) ** 2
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
        values = rows.values.T
        present: Any = np.ones((len(values), 1))
        if rows.errors is not None or np.isnan(values.max(initial=0)):
            values = np.ascontiguousarray(values)
            present = values == values
            # This replaces NaN by 0 without branching, which is faster than `where`.
            values = np.fmax(values, 0) + np.fmin(values, 0)
            is_shared = (present == present[:, :1]).all()
            present = (present[:, :1] if is_shared else present).astype(np.float64)
        values = np.asarray(values, np.float64)
        self.squares = np.einsum("dn,dn->n", values, values)
        self.precisions, self.weighted, self.n_observed = present, values, present.sum(0)
        spread = self.n_observed * np.log(2 * np.pi * variances) - size * np.log(variances)
        if rows.errors is not None:
            self.noise = present * np.square(rows.errors.T, dtype=np.float64, order="C")
            widening = 1 + self.noise / variances[:, None]
            self.precisions = present / widening
            self.weighted = self.precisions * values
            self.squares = np.einsum("kdn,dn->kn", self.weighted, values)
            spread = spread + np.log(widening).sum(1)

        if self.precisions.shape[-1] == 1:
            gram = ((theta * self.precisions.mT) @ theta.mT)[..., None]
        else:
            gram = _times(subspaces.products, self.precisions)
            gram = gram.reshape(count, size + 1, size + 1, len(rows))
        self.first = _times(theta, self.weighted)  # it becomes z, with a 1 appended
        self.places = self.first[:, :-1]
        self.places -= gram[:, :-1, -1]
        self.inverse = gram[:, :-1, :-1] + (variances[:, None] * np.eye(size))[..., None]
        log_determinant, fit = solve(self.inverse, self.places)
        fit += 2 * self.first[:, -1]
        fit -= self.squares
        fit *= 0.5 / variances
        fit -= 0.5 * (spread + log_determinant + gram[:, -1, -1] / variances)
        self.log_densities, self.first[:, -1] = fit, 1

        odds = fit + np.log(subspaces.shares)[:, None]
        odds -= (best := odds.max(0))
        np.exp(odds.clip(-200, out=odds), out=odds)  # subnormal numbers are slow
        odds *= 1 / (total := odds.sum(0))
        self.responsibilities, self.log_density = odds, best + np.log(total)

    def sums(self) -> SubspaceSums:
        row_weights = weights_of(self.rows) * (self.n_observed > 0)
        weights, precisions = self.responsibilities * row_weights, self.precisions
        first, variances = self.first, self.subspaces.variances[:, None, None, None]
        weighted = first * weights[:, None]
        if precisions.shape[-1] == 1:
            second = np.vecdot(weighted[:, :, None], first[:, None])[..., None]
        else:
            second = weighted[:, :, None] * first[:, None]
        second[:, :-1, :-1] += self.inverse * (variances * second[:, -1:, -1:])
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


def solve(matrices: Floats, vectors: Floats) -> tuple[Floats, Floats]:
    """Replace each positive definite M by M⁻¹ and b by M⁻¹b, and return log|M| and bᵀM⁻¹b.

    M is (subspace, i, j, row) and b is (subspace, i, row). M is nearly singular for a row with few
    values and little noise. A product with its inverse would then lose the digits that the residual
    needs, so b goes through the elimination too.
    """
    logs, explained = np.zeros_like(matrices[:, 0, 0]), np.zeros_like(vectors[:, 0])
    for at in range(vectors.shape[1]):  # Gauss–Jordan, which needs no pivoting for these
        column = matrices[:, :, at].copy()
        factor = 1 / column[:, at]
        solved = vectors[:, at] * factor
        logs -= np.log(factor)
        explained += vectors[:, at] * solved
        matrices[:, :, at], matrices[:, at, at], column[:, at] = 0, 1, 0
        matrices[:, at] *= factor[:, None]
        matrices -= column[:, :, None] * matrices[:, None, at]
        vectors -= column * solved[:, None]
        vectors[:, at] = solved
    return logs, explained
