"""Centring and scaling of features, so that a model can assume equal noise in all directions."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from array_api_compat import array_namespace, device
from numpy.typing import DTypeLike

from armillary.errors import ArmillaryError
from armillary.kernels.compiler import compiled
from armillary.parallel.block import Block
from armillary.parallel.gpu import is_on_device, turn_on_device
from armillary.stats.moments import Floats, Moments, frozen, is_by_column, ratio, run_length
from armillary.stats.quantiles import quantiles

QUARTILES_PER_SIGMA = 1.3489795  # the interquartile range of a unit Gaussian
LARGEST = 1e30  # so that no scaled value overflows float32
TILE_ROWS, TILE_COLUMNS = 128, 4
HEAVY_TAILS = 4.0  # the mean of χ⁴ above which a feature has them; a Gaussian's is 3
MIN_TRUE_SHARE = 0.25  # of a feature's variance, so that pure noise is not blown up
TAIL_START = 0.5  # in χ²
MAX_TEMPERED_ERROR = 5.0  # in spreads. A larger error marks its value as worthless
MIN_TILED_VALUES = 2**17  # fewer are transposed sooner than the kernel for tiles is compiled


@dataclass(frozen=True)
class Scaling:
    """A scaled value is (value − center) / scale."""

    center: Floats  # (feature,)
    scale: Floats
    # The scaled spread of each feature whose errors are tempered, and infinity for the others.
    tail_spreads: Floats | None = None

    @classmethod
    def choose(cls, method: str, mean: Floats, deviation: Floats, sample: Block) -> Self:
        """Choose the scaling. Only "robust" uses the sample. A constant feature gets scale 1."""
        if method == "none":
            largest = deviation.max()
            common = largest * np.sqrt(np.mean((deviation / largest) ** 2))
            return cls(mean, np.full(len(mean), common))
        if method == "robust":
            lower, median, upper = _quartiles(sample)
            mean = np.where(np.isnan(median), mean, median)
            deviation = np.where(upper > lower, (upper - lower) / QUARTILES_PER_SIGMA, deviation)
        return cls(mean, np.where(deviation > 0, deviation, 1.0))

    def apply(self, block: Block, dtype: DTypeLike = np.float32) -> Block:
        """Return a scaled, row-major copy. The arithmetic is in float64, and is rounded once."""
        factor, errors, limits = 1 / self.scale, block.errors, block.limits
        return Block(
            _scaled(block.values, self.center, factor, dtype),
            None if errors is None else _scaled(errors, 0 * factor, factor, dtype),
            np.ascontiguousarray(limits) if isinstance(limits, np.ndarray) else limits,
            block.weights,
        )

    def for_errors(self, method: str, sample: Block) -> Self:
        """Adapt the scaling to a sample with errors, so that a model neglects no feature.

        Features with heavy tails get tempered errors. Standardising then goes by the spread of the
        true values, because a model that subtracts the errors would find noisy features narrower.
        """
        rows: Any = self.apply(sample, np.float64)

        def mean(values: Floats) -> Floats:
            return Moments.of(values, rows.weights).mean

        def true_share(errors: Any) -> Floats:
            noise = errors**2 / variances
            weights = 1 / (1 + noise) ** 2 + 0 * squares  # NaN where the value is missing
            share = ratio(mean(weights * (squares - noise)), mean(weights), 1)
            return share.clip(MIN_TRUE_SHARE, 1)

        variances = mean(rows.values**2).clip(1 / LARGEST)
        squares = rows.values**2 / variances
        misfits = squares / (true_share(rows.errors) + rows.errors**2 / variances)
        spreads = np.where(mean(misfits**2) > HEAVY_TAILS, variances**0.5, np.inf)
        errors = replace(self, tail_spreads=spreads).tempered(rows).errors
        factors = np.ones(len(spreads)) if method == "none" else true_share(errors) ** 0.5
        return type(self)(self.center, self.scale * factors, spreads / factors)

    def tempered(self, block: Block) -> Block:
        """Reduce the errors of scaled values that lie too far out to be noise.

        A Gaussian model would blame the error for such a value, and pull it to the centre. Where
        extreme values have the largest errors, as faint bands do, it would lose the whole tail.
        """
        if block.errors is None or self.tail_spreads is None:
            return block
        spreads = self.tail_spreads.astype(block.errors.dtype)
        with np.errstate(over="ignore", invalid="ignore"):
            excess = block.values**2 / (TAIL_START * (spreads**2 + block.errors**2))
            excess *= block.errors < MAX_TEMPERED_ERROR * spreads
        return replace(block, errors=block.errors / np.fmax(excess, 1))

    def restore(self, values: Any) -> Any:
        """Return scaled (..., feature) values in their own units, as float64."""
        return values * self.scale + self.center


def _quartiles(sample: Block) -> Floats:
    if sample.weights is None:
        return quantiles(sample.values, 0.25, 0.5, 0.75)
    found = np.full((3, sample.values.shape[1]), np.nan)
    for index, column in enumerate(sample.values.T):
        if (held := column == column).any():
            found[:, index] = np.quantile(
                column[held], (0.25, 0.5, 0.75), weights=sample.weights[held], method="inverted_cdf"
            )
    return found


def _scaled(values: Any, center: Floats, factor: Floats, dtype: DTypeLike) -> Any:
    if is_on_device(values):
        xp = array_namespace(values)
        with turn_on_device(values):
            center, factor = (xp.asarray(part, device=device(values)) for part in (center, factor))
            scaled = (xp.astype(values, xp.float64) - center) * factor
            scaled = xp.minimum(xp.maximum(scaled, -LARGEST), LARGEST)  # `clip` waits for a GPU
            return xp.astype(scaled, getattr(xp, np.dtype(dtype).name))
    if values.dtype not in (np.float32, np.float64):
        values = values.astype(np.float64)
    if values.shape[1] != len(center):
        raise ArmillaryError(f"Cannot scale {values.shape[1]} features with {len(center)} scales.")
    out = np.empty(values.shape, dtype)
    if is_by_column(values) and len(center) >= TILE_COLUMNS and values.size >= MIN_TILED_VALUES:
        _scale_columns(frozen(values.T), frozen(center), frozen(factor), out)
    else:
        repeated = np.tile((center, factor), run_length(len(center)) // len(center))
        _scale_runs(frozen(values).reshape(-1), repeated[0], repeated[1], out.reshape(-1))
    return out


@compiled
def _scale_runs(values: Any, center: Any, factor: Any, out: Any) -> None:
    for start in range(0, len(values), len(center)):
        run, target = values[start : start + len(center)], out[start : start + len(center)]
        for lane in range(len(run)):
            scaled = (run[lane] - center[lane]) * factor[lane]
            scaled = LARGEST if scaled > LARGEST else scaled
            target[lane] = -LARGEST if scaled < -LARGEST else scaled


@compiled
def _scale_columns(columns: Any, center: Any, factor: Any, out: Any) -> None:
    """Scale a few contiguous columns at a time, then interleave them into the output rows."""
    lines = np.empty((TILE_COLUMNS, TILE_ROWS), out.dtype)
    for start in range(0, len(out), TILE_ROWS):
        tile = out[start : start + TILE_ROWS]
        for step in range(0, len(columns), TILE_COLUMNS):
            first = min(step, len(columns) - TILE_COLUMNS)
            for number in range(TILE_COLUMNS):
                run, line = columns[first + number, start : start + TILE_ROWS], lines[number]
                shift, stretch = center[first + number], factor[first + number]
                for row in range(len(tile)):
                    scaled = (run[row] - shift) * stretch
                    scaled = LARGEST if scaled > LARGEST else scaled
                    line[row] = -LARGEST if scaled < -LARGEST else scaled
            for row in range(len(tile)):
                for number in range(TILE_COLUMNS):
                    tile[row, np.uint64(first) + np.uint64(number)] = lines[number, row]
