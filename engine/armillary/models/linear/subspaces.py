"""A mixture of probabilistic principal subspaces, and what it makes of rows with gaps and errors.

In one subspace, t = W z + μ + ε, with z ~ N(0, I) and ε ~ N(0, v + s²) for a value with error s.
With θ = (W, μ) and the relative precision p = v / (v + s²), which is 0 at a gap, all that a row
needs is two products: Σ p θθᵀ and Σ p t θ. Rows lie along the last axis of every array here, so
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

TILE_VALUES = 2**17  # per subspace: within the cache, yet long enough to leave the GIL to others
MIN_TILE_ROWS = 64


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
        """The same model, with orthogonal loadings that fall in length."""
        axes, lengths, _ = np.linalg.svd(self.loadings, full_matrices=False)
        return replace(self, loadings=signed(axes.mT).mT * lengths[:, None])

    def draw(self, n_rows: int, rng: np.random.Generator) -> tuple[Floats, Any]:
        """(row, feature) values, and the subspace that each came from."""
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
    """A row that holds nothing has the log density 0, and lies at the means."""

    log_densities: Floats  # (row, subspace), each normalised on its own
    places: Floats  # (row, subspace, component): the posterior mean of z
    responsibilities: Floats  # (row, subspace)
    log_density: Floats  # (row,)
    filled: Any  # (row, feature) if asked for: the posterior mean of the values free of errors


def infer(block: Block, subspaces: Subspaces, *, fill: bool = False) -> Inference:
    parts = [_inferred(tile, subspaces, fill) for tile in _tiles(block, subspaces)]
    return Inference(*map(np.concatenate, zip(*parts, strict=True)))


def sum_rows(subspaces: Subspaces, block: Block) -> SubspaceSums:
    return reduce(add, (_summed(tile, subspaces) for tile in _tiles(block, subspaces)))


def signed(axes: Floats) -> Floats:
    """(..., feature) vectors whose first largest entry is positive, whatever the rounding."""
    largest = np.abs(axes).round(6).argmax(-1, keepdims=True)
    return np.where(np.take_along_axis(axes, largest, -1) < 0, -axes, axes)


class _Tile:
    """Some rows as (feature, row) arrays, with zeros in their gaps."""

    def __init__(self, block: Block) -> None:
        self.weights = weights_of(block)
        values = np.ascontiguousarray(block.values.T)
        present = values == values
        # Unlike `where`, these do not branch, and they too pass over NaN.
        self.values = np.add(np.fmax(values, 0), np.fmin(values, 0), dtype=np.float64)
        self.squared_errors = None
        if block.errors is not None:
            self.squared_errors = np.where(present, np.square(block.errors.T, dtype=np.float64), 0)
        elif (present == present[:, :1]).all():
            present = present[:, :1]  # one matrix then serves all rows
        self.present = present.astype(np.float64)
        self.n_observed = self.present.sum(0)
        self.squares = np.einsum("dn,dn->n", self.values, self.values)


class _Posterior:
    """Of z in one subspace: its mean is `places`, and its covariance v M⁻¹."""

    def __init__(self, tile: _Tile, subspaces: Subspaces, number: int) -> None:
        theta, variance = subspaces.coefficients[number], subspaces.variances[number]
        size, self.tile, self.variance = len(theta) - 1, tile, variance
        self.precisions, self.weighted, squares = tile.present, tile.values, tile.squares
        spread = tile.n_observed * np.log(2 * np.pi * variance) - size * np.log(variance)
        if tile.squared_errors is not None:
            widening = 1 + tile.squared_errors / variance
            self.precisions = tile.present / widening
            self.weighted = self.precisions * tile.values
            squares = np.einsum("dn,dn->n", self.weighted, tile.values)
            spread = spread + np.log(widening).sum(0)

        if self.precisions.shape[1] == 1:
            gram = ((theta * self.precisions.T) @ theta.T)[:, :, None]
        else:
            gram = (subspaces.products[number] @ self.precisions).reshape(size + 1, size + 1, -1)
        sums = theta @ self.weighted
        self.places = sums[:-1] - gram[:-1, -1]
        self.inverse = gram[:-1, :-1] + variance * np.eye(size)[:, :, None]
        log_determinant, explained = _solve(self.inverse, self.places)
        residual = squares - 2 * sums[-1] + gram[-1, -1] - explained
        self.log_density = -0.5 * (spread + log_determinant + residual / variance)

    def sums(self, weights: Floats) -> tuple[Any, ...]:
        """This subspace's line of each array in `SubspaceSums`."""
        tile, precisions = self.tile, self.precisions
        first = np.vstack([self.places, np.ones(len(weights))])
        weighted = first * weights
        if precisions.shape[1] == 1:
            second = (weighted @ first.T)[:, :, None]
            second[:-1, :-1] += self.inverse * (self.variance * weights.sum())
        else:
            second = weighted[:, None] * first
            second[:-1, :-1] += self.inverse * (self.variance * weights)

        def regression(precisions: Floats, values: Floats) -> tuple[Floats, Floats]:
            weight = precisions @ second.reshape(len(first) ** 2, -1).T
            return weight.reshape(-1, len(first), len(first)), values @ weighted.T

        coarse = fine = regression(precisions, self.weighted)
        squares = tile.squares
        if tile.squared_errors is not None:
            fine = regression(precisions**2, precisions * self.weighted)
            squares = (self.weighted**2 - precisions**2 * tile.squared_errors).sum(0)
        return second.sum(2), *coarse, *fine, squares @ weights


def _solve(matrices: Floats, vectors: Floats) -> tuple[Floats, Floats]:
    """Replace positive definite (i, j, row) M by M⁻¹ and (i, row) b by M⁻¹b; give log|M|, bᵀM⁻¹b.

    M is nearly singular for a row with few values and little noise. A product with its inverse
    would then lose the digits that the residual needs, so b goes through the elimination too.
    """
    logs, explained = np.zeros(matrices.shape[2]), np.zeros(vectors.shape[1])
    for index in range(len(matrices)):  # Gauss–Jordan, which needs no pivoting for these
        pivot, column = matrices[index, index].copy(), matrices[:, index].copy()
        logs += np.log(pivot)
        explained += vectors[index] ** 2 / pivot
        matrices[:, index], matrices[index, index], column[index] = 0, 1, 0
        matrices[index] /= pivot
        matrices -= column[:, None] * matrices[index]
        vectors[index] /= pivot
        vectors -= column * vectors[index]
    return logs, explained


def _tiles(block: Block, subspaces: Subspaces) -> Iterator[_Tile]:
    _, n_features, size = subspaces.loadings.shape
    step = max(TILE_VALUES // max(n_features, (size + 1) ** 2), MIN_TILE_ROWS)
    return (_Tile(block[start : start + step]) for start in range(0, max(len(block), 1), step))


def _posteriors(tile: _Tile, subspaces: Subspaces) -> tuple[list[_Posterior], Floats, Floats]:
    """With the (subspace, row) responsibilities and the rows' log densities."""
    each = [_Posterior(tile, subspaces, number) for number in range(len(subspaces.shares))]
    joint = np.array([one.log_density for one in each]) + np.log(subspaces.shares)[:, None]
    best = joint.max(0)
    odds = np.exp(np.maximum(joint - best, -200))  # subnormal numbers are slow
    total = odds.sum(0)
    return each, odds / total, best + np.log(total)


def _summed(tile: _Tile, subspaces: Subspaces) -> SubspaceSums:
    each, responsibilities, log_density = _posteriors(tile, subspaces)
    weights = tile.weights * (tile.n_observed > 0)
    lines = (one.sums(weights * share) for one, share in zip(each, responsibilities, strict=True))
    terms: list[Any] = [np.array(parts) for parts in zip(*lines, strict=True)]
    terms += [float(np.count_nonzero(weights)), float(weights @ log_density)]
    return SubspaceSums(*terms)


def _inferred(tile: _Tile, subspaces: Subspaces, fill: bool) -> Inference:
    each, responsibilities, log_density = _posteriors(tile, subspaces)
    filled = np.zeros((len(tile.values) * fill, len(log_density)))
    for number, one in enumerate(each if fill else ()):
        fit = subspaces.loadings[number] @ one.places + subspaces.means[number][:, None]
        filled += responsibilities[number] * (one.weighted + (1 - one.precisions) * fit)
    return Inference(
        np.array([one.log_density for one in each]).T,
        np.array([one.places for one in each]).transpose(2, 0, 1),
        responsibilities.T,
        log_density,
        filled.T,
    )
