"""`series_features` describes the shape of each time course by a few robust principal components.

Each experiment has a probabilistic PCA with log cosh(e / c) in place of squared residuals: the
objective of the robust nonlinear PCA of Tagliaferri et al. (1999), solved by reweighting. A weight
p is the same as an error of √(v (1/p − 1)), so the subspace's own steps do all the work.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from scipy.stats import median_abs_deviation

from armillary.analysis.series.design import (
    as_record,
    experiments_of,
    scan_experiments,
    spans_of,
    with_columns,
)
from armillary.checks import takes
from armillary.errors import ArmillaryError
from armillary.estimators.inputs import accept
from armillary.estimators.new_data import read
from armillary.features.options import Names, Rules
from armillary.io import opener
from armillary.models.geometry import Floats
from armillary.models.linear.em import SubspaceLearner, fit_subspaces
from armillary.models.linear.subspaces import Subspaces, infer, sum_rows
from armillary.options.analysis import SeriesFeatureOptions
from armillary.parallel.block import Block
from armillary.parallel.threads import one_blas_thread

BEND = 1.5  # c, in robust standard deviations of the plain fit's residuals
# The robust fit assumes this fraction of the plain fit's noise. With all of it, the prior on the
# scores would shrink weak components to nothing, as their rows' residuals grow and lose weight.
NOISE_SHARE = 0.5
FITTING_ROUNDS, SCORING_ROUNDS = 20, 10
MIN_VALUES = 3


class Axes(NamedTuple):
    subspace: Subspaces
    bend: float  # infinite for plain least squares

    def scores(self, rows: Floats) -> Floats:
        """(row, component) scores along the principal axes; NaN for a row without values."""
        held = ~np.isnan(rows).all(1)
        block = Block(rows[held])
        for _ in range(SCORING_ROUNDS * (self.bend < np.inf)):
            block = self.reweighted(block)
        lengths = np.linalg.norm(self.subspace.loadings[0], axis=0)
        scores = np.full((len(rows), len(lengths)), np.nan)
        scores[held] = infer(block, self.subspace).places[:, 0] * lengths
        return scores

    def residuals(self, block: Block) -> Floats:
        places = infer(block, self.subspace).places[:, 0]
        return block.values - self.subspace.means[0] - places @ self.subspace.loadings[0].T

    def reweighted(self, block: Block) -> Block:
        sizes = np.fmax(np.abs(self.residuals(block)) / self.bend, 1e-4)
        errors = np.sqrt(self.subspace.variances[0] * (sizes / np.tanh(sizes) - 1))
        return replace(block, errors=errors)


@takes(SeriesFeatureOptions)
def series_features(
    catalogue: Any,
    *,
    series: Names = None,
    sheet: Any = None,
    n_components: int = SeriesFeatureOptions.n_components,
    robust: bool = True,
    where: str | None = None,
    missing: Rules = None,
    random_state: int = SeriesFeatureOptions.random_state,
) -> xr.Dataset:
    """Describe the shape of each time course by a few features, whatever its level and amplitude.

    Parameters
    ----------
    catalogue : catalogue, table or path
        A row for each time course, and a column for each sample.
    robust : bool, default True
        Give less weight to outlying values. False uses plain least squares.

    Returns
    -------
    xarray.Dataset
        The catalogue with the matrix `shape`, whose rows have unit length. It becomes the
        catalogue's default features.

    References
    ----------
    Tagliaferri et al. (1999), A&AS 137, 391.

    Examples
    --------
    >>> import numpy as np, pandas as pd
    >>> import armillary as arm
    >>> genes = np.random.default_rng(0).normal(size=(50, 6))
    >>> table = pd.DataFrame(genes, columns=[f"heat_{10 * step}" for step in range(6)])
    >>> arm.series_features(table, series="heat_*", n_components=2)["shape"].shape
    (50, 2)
    """
    dataset = opener.open(catalogue)
    experiments = experiments_of(dataset, series, sheet)
    data = scan_experiments(dataset, experiments, missing, where, random_state)
    sample, rng = data.scaling.restore(data.sample.values), np.random.default_rng(random_state)
    unit, parts, labels = float(data.scaling.scale[0]), [], []
    for (name, columns, _), span in zip(experiments, spans_of(experiments), strict=True):
        count = min(n_components, 2 * (len(columns) - 1) // 3)
        rows = _centred(sample[:, span] / unit)
        if len(rows := rows[~np.isnan(rows).all(1)]) <= len(columns):
            raise ArmillaryError(
                f"Only {len(rows)} rows have a series in {name}, which needs more than its "
                f"{len(columns)} samples."
            )
        with one_blas_thread():
            parts.append((span, robust_axes(rows, count, rng, robust=robust)))
        labels += [f"{name}_pc{number + 1}" for number in range(count)]
    like = {"shape": np.empty((0, len(labels)), np.float32)}
    shapes = read(accept(dataset), data.features).per_row(_shapes, parts, unit, like=like)["shape"]
    column = xr.DataArray(
        shapes, {"shape_axis": labels}, ("row", "shape_axis"), attrs=as_record(experiments)
    )
    return with_columns(dataset, {"shape": column}).assign_attrs(features={"features": ["shape"]})


def robust_axes(rows: Floats, count: int, rng: np.random.Generator, *, robust: bool = True) -> Axes:
    block, learner = Block(rows), SubspaceLearner(1, count)
    axes = Axes(fit_subspaces(block, 1, count, rng), np.inf)
    if not robust:
        return axes
    spread = median_abs_deviation(axes.residuals(block), None, scale="normal", nan_policy="omit")
    bend = BEND * max(float(spread), 1e-9)
    axes = Axes(replace(axes.subspace, variances=NOISE_SHARE * axes.subspace.variances), bend)
    for _ in range(FITTING_ROUNDS):
        block = axes.reweighted(block)
        moved = learner.update(axes.subspace, sum_rows(axes.subspace, block), 1)
        axes = Axes(replace(moved, variances=axes.subspace.variances), bend)
    return Axes(axes.subspace.orthogonal(), bend)


def _centred(rows: Floats) -> Floats:
    """Subtract each row's own mean. A row with too few values becomes NaN."""
    counts = (~np.isnan(rows)).sum(1, keepdims=True)
    return rows - np.nansum(rows, 1, keepdims=True) / np.where(counts < MIN_VALUES, np.nan, counts)


def _shapes(parts: list[tuple[slice, Axes]], unit: float, block: Block) -> dict[str, Any]:
    values = block.values / unit
    if block.weights is not None:
        values = np.where(block.weights[:, None] > 0, values, np.nan)
    scores = np.hstack([axes.scores(_centred(values[:, span])) for span, axes in parts])
    # A row that lacks an experiment gets the length that complete rows have without it.
    usual = np.concatenate([(axes.subspace.loadings[0] ** 2).sum(0) for _, axes in parts])
    held = ~np.isnan(scores) @ usual / usual.sum()
    with np.errstate(invalid="ignore", divide="ignore"):
        factor = np.sqrt(held / np.nansum(scores**2, 1))
        return {"shape": (scores * factor[:, None]).astype(np.float32)}
