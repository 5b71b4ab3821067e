"""`summarize` gives the statistics of any column in each node, cluster or other cell."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr

from armillary.analysis.cell_stats import (
    ALL_ROWS,
    EMPTY,
    CategoryPlan,
    Cells,
    Numbers,
    check_sums,
    mixture_of,
    require_rows,
    sum_columns,
    weight_variables,
)
from armillary.analysis.projection import Projection, weights_in
from armillary.checks import takes
from armillary.errors import ArmillaryError
from armillary.features.options import Names, Rules, listed
from armillary.features.reader import ColumnBlock
from armillary.options.analysis import SummarizeOptions
from armillary.stats import categories
from armillary.stats.additive import SumDict
from armillary.stats.histogram import edges_of
from armillary.stats.summary import ColumnSummary

MAX_EXACT_ROWS = 2**18  # longer tables get their quantiles from narrow bins
QUANTILE_SUMS, MIN_QUANTILE_BINS, MAX_QUANTILE_BINS = 2**20, 128, 1024
SAMPLE_ROWS, SAMPLE_VALUES = 50_000, 2**22  # for the edges of those bins
MAX_VALUES = 2**22  # of `per`: enough for all HEALPix pixels of order 9


@takes(SummarizeOptions)
def summarize(
    placed: Any,
    columns: Names = None,
    *,
    classes: Names = None,
    per: str = "node",
    n_clusters: int | None = None,
    by: str | None = None,
    weights: str | None = None,
    where: str | None = None,
    missing: Rules = None,
    soft: bool = False,
    quantiles: Sequence[float] = SummarizeOptions.quantiles,
    bins: int | Sequence[float] | None = None,
    **limits: Any,
) -> xr.Dataset:
    """Compute statistics of columns in each node, cluster or other cell, in one or two passes.

    Parameters
    ----------
    placed : projection or path
        Rows projected onto a SOM, GTM, PPS or embedding. A catalogue serves too, if `per` names
        a column or an expression.

    Returns
    -------
    xarray.Dataset
        Each cell's `rows`, `weight` and `effective_rows`. A column `z` gives `z_weight` and
        `z_effective_rows`, and either `z_mean`, `z_std`, `z_quantile` and `z_histogram`, or
        `z_fraction`. The statistics of a cell without values are NaN.

    Examples
    --------
    >>> import armillary as arm
    >>> data = arm.simulate(rows=500)
    >>> placed = arm.SOM(grid=(4, 4)).fit(data).project(data)
    >>> arm.summarize(placed, "redshift")["redshift_quantile"].shape
    (16, 3)
    >>> int(arm.summarize(data, per="healpix(10)")["rows"].sum())
    500
    """
    source = Projection.of(placed, missing, **limits)
    levels = np.array(quantiles, np.float64, ndmin=1)
    if not ((levels >= 0) & (levels <= 1)).all():
        raise ArmillaryError(f"The quantiles are {quantiles}. Each must be from 0 to 1.")
    cells = _cells_of(source, per, by, n_clusters, soft)
    dimension = cells.per or ("node" if per == "node" and n_clusters is None else "cluster")
    labels = np.arange(cells.size)
    as_classes = set(source.reader.expand(classes))
    names = source.reader.expand([*listed(columns), *listed(classes)])
    numbers = [name for name in names if source.reader.is_numeric(name) and name not in as_classes]
    is_binned = len(levels) > 0 and (soft or source.n_rows > MAX_EXACT_ROWS)

    # A first pass finds the groups and the edges of bins, if any are needed.
    scanned = numbers if is_binned or bins is not None else []
    summaries: dict[str, ColumnSummary] = {}
    if has_scan := bool(scanned or cells.by or cells.per):
        sample_size = min(SAMPLE_ROWS, SAMPLE_VALUES // max(len(scanned), 1)) if is_binned else 0
        blocks = cells.read(source, names, where, weights)
        scan = blocks.reduce(_scan, scanned, sample_size, cells, description="Scanning")
        require_rows(source, scan["rows"])
        summaries = {name: found for name, found in scan["columns"].items() if found.count}
        if cells.by:
            cells = cells._replace(groups=categories.from_counts(cells.by, scan["groups"]).labels)
        if cells.per:
            nodes = {value: node for node, value in enumerate(sorted(scan["values"].values))}
            cells = cells._replace(of_nodes=np.arange(len(nodes)), nodes=nodes)
            labels = _as_labels(list(nodes))
    check_sums(cells.size, 1)

    n_bins = int(np.clip(QUANTILE_SUMS // cells.size, MIN_QUANTILE_BINS, MAX_QUANTILE_BINS))
    plans: dict[str, CategoryPlan | Numbers] = {name: CategoryPlan(name) for name in names}
    plans |= {name: Numbers(name, EMPTY if is_binned else levels) for name in numbers}
    for name, summary in summaries.items():
        quantile_edges = summary.quantile_edges(n_bins) if is_binned else EMPTY
        edges = EMPTY if bins is None else edges_of(bins, summary.low, summary.high)
        check_sums(cells.size, max(len(quantile_edges), len(edges)))
        plans[name] = Numbers(name, levels, quantile_edges, edges)

    variables: dict[str, Any] = {}
    for name, sums in sum_columns(source, cells, plans, where, weights, is_checked=has_scan):
        if name is ALL_ROWS:
            variables |= {"rows": (("cell",), sums.count)} | weight_variables("", sums)
        else:
            variables |= plans[name].results(sums)
    groups = {"group": np.array(cells.groups, object)} if cells.by else {}
    dimension += "_" * (dimension in variables | groups)
    return _unfolded(variables, {dimension: labels} | groups)


def as_table(summary: xr.Dataset) -> pd.DataFrame:
    """A table with a line for each cell and group, and a column for each statistic."""
    lines = summary["rows"].dims
    columns = {}
    for name, variable in summary.data_vars.items():
        values = variable.values.reshape(summary["rows"].size, -1)
        if variable.ndim == len(lines):
            columns[str(name)] = values[:, 0]
        else:
            labels = summary[variable.dims[-1]].values
            columns |= {f"{name}_{label}": values[:, at] for at, label in enumerate(labels)}
    index = pd.MultiIndex.from_product([summary[name].values for name in lines], names=lines)
    return pd.concat([index.to_frame(index=False), pd.DataFrame(columns)], axis=1)


def _cells_of(
    source: Projection, per: str, by: str | None, n_clusters: int | None, soft: bool
) -> Cells:
    if per == "node" and not source.has_model:  # a catalogue has no cells but the classes
        if not by:
            raise ArmillaryError(
                f"{source.name} is not a projection. Run `armillary project` first, or give a "
                "column whose values are the cells, as in --per 'healpix(6)'."
            )
        per, by = by, None
    if per in ("node", "cluster"):
        return Cells(
            source.cells(per, n_clusters), by, mixture=mixture_of(source) if soft else None
        )
    if soft or n_clusters:
        raise ArmillaryError(f"--soft and --clusters need a map's nodes as cells, not {per!r}.")
    return Cells(np.arange(1), by, per=per)


@dataclass(frozen=True)
class _Distinct:
    """The values of `per`. Adding stops as soon as there are too many."""

    per: str
    values: set[Any]

    def __add__(self, other: Self) -> Self:
        if len(both := self.values | other.values) > MAX_VALUES:
            raise ArmillaryError(
                f"{self.per!r} has more than {MAX_VALUES:,} different values. Choose larger cells."
            )
        return type(self)(self.per, both)


def _as_labels(values: list[Any]) -> Any:
    """Whole numbers as integers, although a column with missing values gave them as floats."""
    whole = (int(v) if isinstance(v, float) and v.is_integer() else v for v in values)
    return pd.Index(whole).to_numpy()


def _scan(names: list[str], sample_size: int, cells: Cells, block: ColumnBlock) -> SumDict:
    counted, columns, by = weights_in(cells.located(block)) > 0, SumDict(), cells.by
    for name in names:
        values = block.values[name]
        values = values.astype(np.float64) if values.dtype == object else values
        columns[name] = ColumnSummary.of(
            values,
            counted & np.isfinite(values),
            first_row=block.first_row,
            sample_size=sample_size,
        )
    groups = categories.count_values(by, block.values[by][counted]) if by else Counter()
    found = SumDict(rows=np.count_nonzero(counted), columns=columns, groups=groups)
    if cells.per:
        values = categories.factorized(block.values[cells.per][counted])[1]
        found["values"] = _Distinct(cells.per, set(values[1:]))
    return found


def _unfolded(flat: dict[str, Any], axes: dict[str, Any]) -> xr.Dataset:
    """The variables as a Dataset, with the dimension `cell` replaced by `axes`."""
    shape, variables = tuple(map(len, axes.values())), {}
    for name, (dims, values, *attrs) in flat.items():
        if dims[0] == "cell":
            dims, values = (*axes, *dims[1:]), values.reshape(shape + values.shape[1:])
        variables[name] = (dims, values, *attrs)
    return xr.Dataset(variables, axes)
