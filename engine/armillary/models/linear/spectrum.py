"""The leading eigenvectors of a covariance: exact in one pass, or by Lanczos for wide tables."""

import logging
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.sparse import issparse

from armillary.estimators.base import MIN_SAMPLE_ROWS
from armillary.estimators.checks import check_memory
from armillary.estimators.count_data import Totals
from armillary.estimators.inputs import Input
from armillary.estimators.learner import Iteration
from armillary.estimators.training_data import MAX_SAMPLE_VALUES, TrainingData, prepare_data
from armillary.estimators.validation import MAX_CHECKED_VALUES, MIN_CHECKED_ROWS
from armillary.features import FeatureOptions
from armillary.features.schema import UNNAMED
from armillary.kernels.compiler import compiled
from armillary.models.linear.em import MIN_LONE_VARIANCE
from armillary.models.linear.subspaces import Subspaces, signed
from armillary.options.spelling import spell
from armillary.parallel.block import Block, weights_of
from armillary.parallel.blocks import Blocks
from armillary.parallel.threads import one_blas_thread
from armillary.stats.additive import Additive
from armillary.stats.moments import Floats, frozen

MAX_EXACT_FEATURES = 2000
SPARE_VECTORS = 10
GLANCED_ROWS = 256
MIN_PASSES_SPARED = 10  # try Lanczos first if the exact covariance costs this many of its passes
MAX_REREAD_BYTES = 10**9
MAX_PASSES, ROUGH_PASSES = 20, 5
SETTLED, AS_IF_EXACT = 1e-3, 1e-6  # the relative gain of each variance in the last pass
TILE_VALUES, MIN_TILE_ROWS = 2**21, 2048
MAX_GRAM_FEATURES, MAX_AXES = 32, 8
GRAM_TILE_ROWS = 144  # not a power of two, whose strides would collide in the cache

_summing = partial(compiled, fastmath={"reassoc", "contract"})

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Spectrum:
    """A covariance with a few leading axes, and equal variance in all other directions."""

    mean: Floats  # (feature,)
    axes: Floats  # (component, feature), orthonormal
    variances: Floats  # along the axes, and then along any further ones that are known
    total: float  # of the variances of all features
    n_features: int  # not counting those that a filter dropped

    @classmethod
    def of(cls, one: Subspaces) -> Self:
        axes, lengths, _ = np.linalg.svd(one.loadings[0], full_matrices=False)
        noise = float(one.variances[0])
        total = float(lengths @ lengths) + noise * len(axes)
        return cls(one.means[0], signed(axes.T), lengths**2 + noise, total, len(axes))

    @classmethod
    def exact(cls, mean: Floats, covariance: Floats, n_components: int, n_features: int) -> Self:
        variances, vectors = np.linalg.eigh(covariance)
        axes, variances = signed(vectors.T[::-1][:n_components]), variances[::-1].clip(0)
        return cls(mean, axes, variances[:n_features], float(variances.sum()), n_features)

    @cached_property
    def noise(self) -> float:
        """The variance off the axes. If they span everything, any value below the last will do."""
        leading, n_left = self.variances[: len(self.axes)], self.n_features - len(self.axes)
        noise = (self.total - leading.sum()) / n_left if n_left else leading[-1] / 2
        return max(float(noise), MIN_LONE_VARIANCE)

    @cached_property
    def signals(self) -> Floats:
        """The variance along each axis, minus the noise."""
        return (self.variances[: len(self.axes)] - self.noise).clip(0)

    @cached_property
    def subspaces(self) -> Subspaces:
        loadings = self.axes.T * np.sqrt(self.signals)
        return Subspaces(np.ones(1), self.mean[None], loadings[None], np.array([self.noise]))

    def log_density(self, squared_scores: Floats, squared_residual: Any) -> Any:
        """Return the log density of complete rows, from their squared scores and residual."""
        along, n_left = self.signals + self.noise, self.n_features - len(self.axes)
        spread = np.log(2 * np.pi * along).sum() + n_left * np.log(2 * np.pi * self.noise)
        return -0.5 * (spread + squared_scores @ (1 / along) + squared_residual / self.noise)

    @property
    def log_likelihood(self) -> float:
        """The mean log density of complete rows that have this spectrum."""
        leading = self.variances[: len(self.axes)]
        return float(self.log_density(leading, max(self.total - leading.sum(), 0)))


class Decomposed(NamedTuple):
    spectrum: Spectrum
    history: list[Iteration]  # a step for each pass
    covariance: Floats | None = None  # if it was formed


def scan_lightly(
    table: Input, options: FeatureOptions, scale: str, seed: int
) -> TrainingData | None:
    """Scan an array in memory that seems to have no missing values. Return None for other data.

    Complete rows need a sample only for the checks, and a full one would cost more than the fit.
    """
    whole = table.schema.variables.get(UNNAMED)
    if whole is None or type(whole.data) is not np.ndarray or "errors" in table.beside:
        return None
    if np.isnan(whole.data[:: table.n_rows // GLANCED_ROWS + 1]).any():
        return None
    width = whole.data.shape[1]
    usual = min(MIN_SAMPLE_ROWS, MAX_SAMPLE_VALUES // width)
    few = min(max(MAX_CHECKED_VALUES // width, 10 * MIN_CHECKED_ROWS), usual)
    data = prepare_data(
        table, options, scale=scale, sample_rows=few, seed=seed, tempers_errors=True
    )
    if is_complete(data) or len(data.sample) >= min(usual, data.n_usable):
        return data
    return replace(data, sample=data.draw(usual, seed))


def is_complete(data: TrainingData) -> bool:
    return data.sample.errors is None and bool((data.counts[0] == data.n_usable).all())


def decompose(
    data: TrainingData,
    n_components: int,
    n_features: int,
    max_iter: int | None,
    tol: float,
    seed: int,
) -> Decomposed:
    """Return the spectrum of rows that have no missing values, by the cheaper method."""
    n_columns, width = len(data.features), n_components + SPARE_VECTORS
    can_be_exact = n_columns <= max(MAX_EXACT_FEATURES, MAX_PASSES * width)
    n_passes = min(max_iter or MAX_PASSES, n_columns // width)
    n_held = 8 * n_columns if can_be_exact else (n_passes + 16) * width
    check_memory(8 * n_columns * n_held, f"{n_components:,} components", "components")

    def lanczos(n_passes: int, least_gain: float) -> Decomposed:
        blocks = data.blocks.keep(data.n_bytes)
        return _lanczos(blocks, data.n_usable, width, seed, n_features, n_passes, least_gain)

    with one_blas_thread():
        if not can_be_exact:
            found = lanczos(n_passes, SETTLED if tol else -np.inf)
            if (gain := found.history[-1].movement) >= SETTLED:
                log.warning(
                    spell(
                        f"After {n_passes} passes a component's variance still grew by {gain:.2%}. "
                        "Raise --max-iter to continue."
                    )
                )
            return found
        n_spared = n_columns // (4 * width)
        if tol and n_spared >= MIN_PASSES_SPARED and data.n_bytes <= MAX_REREAD_BYTES:
            found = lanczos(n_spared, AS_IF_EXACT)
            if found.history[-1].movement < AS_IF_EXACT:
                return found
        inputs = data.scanner.arrays(data.schema).values()
        is_single = all(array.dtype == np.float32 for array in inputs)
        mean, covariance = _mean_and_covariance(
            data.blocks, np.float32 if is_single else np.float64
        )
        spectrum = Spectrum.exact(mean, covariance, n_components, n_features)
    step = Iteration("pass", data.n_usable, spectrum.log_likelihood, 0.0)
    return Decomposed(spectrum, [step], covariance)


def rough_spectrum(blocks: Blocks[Block], n_features: int, n_components: int) -> Spectrum:
    """Return the spectrum of complete rows in a few passes; approximate if they are very wide."""
    width = n_components + SPARE_VECTORS
    with one_blas_thread():
        if n_features <= MAX_PASSES * width:
            return Spectrum.exact(*_mean_and_covariance(blocks), n_components, n_features)
        return _lanczos(blocks, blocks.n_rows, width, 0, n_features, ROUGH_PASSES, SETTLED).spectrum


def _mean_and_covariance(blocks: Blocks[Block], kind: type = np.float64) -> tuple[Floats, Floats]:
    scatter = blocks.reduce(_scatter, kind, description="Fitting")
    mean = scatter.total / scatter.weight
    return mean, scatter.product / scatter.weight - np.outer(mean, mean)


def _lanczos(
    blocks: Blocks[Block],
    n_rows: int,
    width: int,
    seed: int,
    n_features: int,
    n_passes: int,
    least_gain: float,
) -> Decomposed:
    """Run block Lanczos: each pass adds the covariance times the last vectors to the search space.

    This needs far fewer passes than power iteration when the leading variances are close.
    """
    totals = blocks.reduce(Totals.of, description="Centring")
    steps: list[Iteration] = []
    fresh = np.random.default_rng(seed).standard_normal((len(totals.mean), width))
    count = width - SPARE_VECTORS
    spectrum = Spectrum(
        totals.mean, fresh.T[:count], np.zeros(count), float(totals.variances.sum()), n_features
    )
    span, projected = np.empty((n_passes * width, len(fresh))), np.zeros((n_passes * width,) * 2)
    for start in range(0, len(span), width):
        for _ in range(2):  # orthogonalise twice, since rounding matters once the span is full
            fresh = np.linalg.qr(fresh - span[:start].T @ (span[:start] @ fresh))[0]
        stop, title = start + width, f"Pass {len(steps) + 1} of at most {n_passes}"
        span[start:stop] = fresh.T
        probes = np.ascontiguousarray(fresh, np.float32)
        image = blocks.reduce(_image, probes, totals.mean @ probes, description=title)
        fresh = (image.product - np.outer(totals.mean, image.total)) / image.weight
        projected[start:stop, :stop] = (span[:stop] @ fresh).T
        variances, vectors = np.linalg.eigh(projected[:stop, :stop], "L")
        variances = variances[::-1][:count].clip(0)
        gains = (variances - spectrum.variances) / (variances + (1e-4 * variances[0] or 1))
        spectrum = replace(spectrum, variances=variances)
        steps.append(Iteration("pass", n_rows, spectrum.log_likelihood, float(gains.max())))
        if gains.max() < least_gain:
            break
    axes = signed(vectors.T[::-1][:count] @ span[:stop])
    return Decomposed(replace(spectrum, axes=axes), steps)


@dataclass(frozen=True, slots=True)
class _Scatter(Additive):
    weight: float
    total: Floats  # Σ w y, where y is the row t or its scores
    product: Floats  # Σ w t yᵀ


def _scatter(kind: type, block: Block) -> _Scatter:
    """Tiles of wide rows are multiplied in the type `kind`, and all sums are in float64."""
    n_columns = block.values.shape[1]
    roots = np.ones(len(block)) if block.weights is None else np.sqrt(block.weights)
    if n_columns <= MAX_GRAM_FEATURES and not issparse(block.values):
        sums = gram(block.values, roots)
        return _Scatter(sums[-1, -1], sums[-1, :-1], sums[:-1, :-1])
    total, product = np.zeros(n_columns), np.zeros((n_columns, n_columns))
    step = max(TILE_VALUES // n_columns, MIN_TILE_ROWS)
    for start in range(0, len(block), step):
        rows = block.values[start : start + step]
        factors: Any = roots[start : start + step].astype(kind)
        rows = rows.astype(kind, copy=False) if block.weights is None else rows * factors[:, None]
        total += factors @ rows
        square: Any = rows.T @ rows
        product += square.toarray() if issparse(square) else square
    return _Scatter(float(roots @ roots), total, product)


def _image(probes: Any, centre: Floats, block: Block) -> _Scatter:
    """Multiply the covariance by `probes`. The scores are centred, so that rows can stay sparse."""
    rows, weights = block.values, weights_of(block)
    scores = (rows @ probes - centre) * weights[:, None]
    product = rows.T @ scores.astype(rows.dtype)
    return _Scatter(weights.sum(), scores.sum(0), product.astype(np.float64, copy=False))


# For thin matrices, BLAS and the float64 copies that it needs take several times longer than these.
def gram(values: Any, roots: Floats) -> Floats:
    """Return XᵀX in float64, where X is the rows with a 1 appended, each times its root weight."""
    size = values.shape[1] + 1
    upper = np.triu(_gram(frozen(values), frozen(roots))[:size, :size])
    return upper + np.triu(upper, 1).T


def along(values: Any, centre: Floats, factor: Floats, axes: Floats) -> tuple[Floats, Floats]:
    """Return the (row, axis) scores of (values − centre) × factor, and its squared lengths."""
    return _along(*map(frozen, (values, centre, factor, axes)))


@_summing
def _gram(values: Any, roots: Any) -> Any:
    n_rows, width = values.shape
    size = (width + 3) // 3 * 3
    product, tile = np.zeros((size, size)), np.zeros((size, GRAM_TILE_ROWS))
    for start in range(0, n_rows, GRAM_TILE_ROWS):
        rows, factors = (
            values[start : start + GRAM_TILE_ROWS],
            roots[start : start + GRAM_TILE_ROWS],
        )
        for row in range(len(rows)):
            for feature in range(width):
                tile[feature, row] = rows[row, feature] * factors[row]
            tile[width, row] = factors[row]
        for i in range(0, size, 3):  # nine sums at a time stay in registers
            for j in range(i, size, 3):
                ax = ay = az = bx = by = bz = cx = cy = cz = 0.0
                for row in range(len(rows)):
                    a, b, c = tile[i, row], tile[i + 1, row], tile[i + 2, row]
                    x, y, z = tile[j, row], tile[j + 1, row], tile[j + 2, row]
                    ax, ay, az = ax + a * x, ay + a * y, az + a * z
                    bx, by, bz = bx + b * x, by + b * y, bz + b * z
                    cx, cy, cz = cx + c * x, cy + c * y, cz + c * z
                sums = ax, ay, az, bx, by, bz, cx, cy, cz
                for at in range(9):
                    product[i + at // 3, j + at % 3] += sums[at]
    return product


@_summing
def _along(values: Any, centre: Any, factor: Any, axes: Any) -> Any:
    """Work on three axes at a time, because reading the rows takes most of the time."""
    scores, lengths = np.empty((len(values), len(axes))), np.empty(len(values))
    for i in range(0, len(axes), 3):
        j, k = min(i + 1, len(axes) - 1), min(i + 2, len(axes) - 1)
        first, second, third = axes[i], axes[j], axes[k]
        for row in range(len(values)):
            x = y = z = length = 0.0
            for feature in range(len(centre)):
                offset = (values[row, feature] - centre[feature]) * factor[feature]
                x += offset * first[feature]
                y += offset * second[feature]
                z += offset * third[feature]
                length += offset * offset
            scores[row, i], scores[row, j], scores[row, k], lengths[row] = x, y, z, length
    return scores, lengths
