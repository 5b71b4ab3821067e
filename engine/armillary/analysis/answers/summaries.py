"""Statistics of any column in each node or cluster of a map."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Any, Literal

import numpy as np
import pandas as pd
import xarray as xr

from armillary.analysis import classes
from armillary.analysis.answers.placed import Floats, Integers, Placed, block_in, ratio, weights_in
from armillary.analysis.answers.sums import Counts, Look, Moments, Ranks, bins_of, crossed, edges_of
from armillary.catalogue.features.options import Names, Rules, listed
from armillary.errors import ArmillaryError
from armillary.estimators.portions import Several
from armillary.fitting.blocks import Blocks, Part
from armillary.kernels.dispatch import posterior
from armillary.kernels.mixture import Mixture
from armillary.models.gtm import GTM

GROUPS, ALL = "<groups>", "<all>"
MOST_SUMS = 2**24  # of cells × groups × bins or classes
RANK_SUMS, FEWEST_RANKS, MOST_RANKS = 2**20, 128, 1024
MOST_SOFT_NODES, SOFT_VALUES, LEAST_SHARE = 4096, 2**23, 1e-6


def summarize(
    placed: Any,
    columns: Names = None,
    *,
    classes: Names = None,
    per: Literal["node", "cluster"] = "node",
    n_clusters: int | None = None,
    by: str | None = None,
    weights: str | None = None,
    where: str | None = None,
    missing: Rules = None,
    soft: bool = False,
    quantiles: Sequence[float] = (0.16, 0.5, 0.84),
    bins: int | Sequence[float] | None = None,
) -> xr.Dataset:
    """Statistics of columns or expressions in each cell, in two passes over those columns.

    Parameters
    ----------
    columns, classes
        Numbers get a mean, a spread, `quantiles` and, with `bins` (a count, or edges), a histogram.
        Text, conditions, and numbers named under `classes` get the fraction in each class.
    per, n_clusters
        The cells: nodes, the projection's clusters, or a cut into so many clusters.
    by
        A column whose classes are summarised apart, along the dimension `group`.
    soft
        Share each row among the nodes of a GTM or PPS by its responsibilities.

    Returns
    -------
    `rows`, `weight` and `effective_rows`; and for a column `z`: `z_weight`, `z_effective_rows`, and
    `z_mean`, `z_std`, `z_quantile`, `z_histogram` or else `z_fraction`. NaN where there is nothing.
    """
    source, levels = Placed(placed, missing), np.array(quantiles, np.float64, ndmin=1)
    if not ((levels >= 0) & (levels <= 1)).all():
        raise ArmillaryError(f"The quantiles are {quantiles}. Each must be from 0 to 1.")
    cells, rows = source.cells(per, n_clusters), source.rows(weights, where)
    given = {name: source.column(name) for name in (*listed(columns), *listed(classes))}
    labelled = {n for n, v in given.items() if v.dtype.kind not in "fiu" or n in listed(classes)}
    if by:
        given[GROUPS] = source.column(by)
    arrays = rows | {_key(name): values for name, values in given.items()}
    mixture = _mixture(source) if soft else None

    blocks = Blocks.of(arrays)
    kinds = {name: name in labelled or name == GROUPS for name in given}
    looks = blocks.reduce(_look, kinds, blocks.n_rows, by, description="Looking").parts
    if not looks.pop(ALL):
        raise ArmillaryError(
            f"No row of {source.name} is placed, meets the condition and has a weight above 0."
        )
    groups = _labels(by, looks.pop(GROUPS), gaps=True) if by else ("",)
    size = (int(cells.max()) + 1) * len(groups)
    plans = [
        _planned(name, look, name in labelled, size, levels, bins) for name, look in looks.items()
    ]
    if size * max([1, *(plan.width for plan in plans)]) > MOST_SUMS:
        raise ArmillaryError(
            f"{size:,} cells and groups, with their bins or classes, need over {MOST_SUMS:,} sums. "
            "Choose fewer groups, or summarise by cluster."
        )
    blocks = Blocks.of(arrays | source.measurements()) if soft else blocks
    adder = _Adder(cells, groups, size, plans, mixture)
    sums = blocks.reduce(_Adder.sums, adder, description="Summarising").parts

    flat = xr.Dataset({"rows": ("cell", sums[ALL].rows), **_weights("", sums[ALL])})
    for plan in plans:
        flat = flat.merge(plan.results(sums[plan.name].parts, levels))
    dimension = "node" if per == "node" and n_clusters is None else "cluster"
    shaped = flat.coarsen(cell=len(groups)).construct(cell=(dimension, "group"))
    shaped = shaped.assign_coords({dimension: np.arange(size // len(groups))})
    return shaped.assign_coords(group=np.array(groups, object)) if by else shaped.isel(group=0)


def as_table(summary: xr.Dataset) -> pd.DataFrame:
    """A line for each cell and group, and a column for each quantile, bin and class."""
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


@dataclass(frozen=True)
class _Classes:
    name: str
    labels: tuple[str, ...]

    @property
    def width(self) -> int:
        return len(self.labels)

    def read(self, values: Any) -> Any:
        codes = classes.encode((classes.MISSING, *self.labels), values)
        return np.where(codes > 0, codes - 1.0, np.nan)

    def sums(self, cells: Integers, weights: Floats, values: Floats, size: int) -> dict[str, Any]:
        return {"classes": crossed(cells, values.astype(np.intp), weights, (size, self.width))}

    def results(self, sums: dict[str, Any], levels: Floats) -> xr.Dataset:
        across, fractions = f"{self.name}_class", ratio(sums["classes"].T, sums["counts"].weight).T
        found = _weights(f"{self.name}_", sums["counts"])
        found[f"{self.name}_fraction"] = ("cell", across), fractions
        return xr.Dataset(found, {across: np.array(self.labels, object)})


@dataclass(frozen=True)
class _Numbers:
    name: str
    ranks: Floats  # empty if there are no quantiles to find
    edges: Floats  # empty without a histogram

    @property
    def width(self) -> int:
        return max(len(self.ranks), len(self.edges))

    def read(self, values: Any) -> Any:
        return values.astype(np.float64)

    def sums(self, cells: Integers, weights: Floats, values: Floats, size: int) -> dict[str, Any]:
        found: dict[str, Any] = {"moments": Moments.of(cells, weights, values, size)}
        if len(self.ranks):
            ranks, shape = np.searchsorted(self.ranks[1:], values, "right"), (size, len(self.ranks))
            terms = weights, weights * values
            found["ranks"] = Ranks(*(crossed(cells, ranks, term, shape) for term in terms))
        if len(self.edges):
            bins = bins_of(self.edges, values)
            found["histogram"] = crossed(cells, bins, weights, (size, len(self.edges) - 1))
        return found

    def results(self, sums: dict[str, Any], levels: Floats) -> xr.Dataset:
        name, moments = self.name, sums["moments"]
        found = xr.Dataset(_weights(f"{name}_", sums["counts"]))
        found[f"{name}_mean"] = "cell", np.where(moments.weight > 0, moments.mean, np.nan)
        found[f"{name}_std"] = "cell", np.sqrt(ratio(moments.scatter, moments.weight))
        if len(self.ranks):
            found[f"{name}_quantile"] = ("cell", "quantile"), sums["ranks"].quantiles(levels)
            found.coords["quantile"] = levels
        if len(self.edges):
            found[f"{name}_histogram"] = ("cell", f"{name}_bin"), sums["histogram"]
            found.coords[f"{name}_bin"] = f"{name}_bin", self.edges[:-1], {"edges": [*self.edges]}
        return found


@dataclass(frozen=True)
class _Adder:
    cells: Integers  # (node,)
    groups: tuple[str, ...]
    size: int
    plans: list[_Classes | _Numbers]
    mixture: Mixture | None

    def sums(self, part: Part) -> Several:
        weights, grouped = weights_in(part), part.columns.get(_key(GROUPS))
        groups: Integers = np.zeros(len(weights), np.intp)
        groups = groups if grouped is None else classes.encode(self.groups, grouped)
        values = [plan.read(part.columns[_key(plan.name)]) for plan in self.plans]

        def of_shares(rows: Integers, nodes: Integers, shares: Floats) -> Several:
            cells = self.cells[nodes] * len(self.groups) + groups[rows]
            found: dict[str, Any] = {ALL: Counts.of(cells, weights[rows], shares, self.size)}
            for plan, column in zip(self.plans, values, strict=True):
                known = np.flatnonzero(np.isfinite(column[rows]))
                cell, weight, share = cells[known], weights[rows[known]], shares[known]
                sums = plan.sums(cell, weight * share, column[rows[known]], self.size)
                counts = Counts.of(cell, weight, share, self.size)
                found[plan.name] = Several(sums | {"counts": counts})
            return Several(found)

        shared = self._shared(part, np.flatnonzero(weights))
        return reduce(add, (of_shares(*shares) for shares in shared))

    def _shared(self, part: Part, rows: Integers) -> Iterator[tuple[Integers, Integers, Floats]]:
        """Rows, nodes, and the share that each of those rows gives to that node."""
        if self.mixture is None or not len(rows):
            yield rows, part.columns["node"][rows], np.ones(len(rows))
            return
        block, identity = block_in(part), np.eye(len(self.cells))
        for some in np.array_split(rows, len(rows) * len(identity) // SOFT_VALUES + 1):
            shares = posterior(block[some], self.mixture, identity).mean
            row, node = np.nonzero(shares > LEAST_SHARE)
            kept = shares[row, node].astype(np.float64)
            yield some[row], node, kept / np.bincount(row, kept)[row]


def _key(name: str) -> str:
    """Apart from the names of a pass's own columns."""
    return f"column {name}"


def _mixture(source: Placed) -> Mixture:
    if not isinstance(source.model, GTM) or source.n_nodes > MOST_SOFT_NODES:
        raise ArmillaryError(
            f"Sharing rows by responsibility needs a GTM or PPS of up to {MOST_SOFT_NODES:,} "
            f"nodes. Summarise {source.name} without --soft."
        )
    return source.model.parameters_.mixture


def _look(kinds: dict[str, bool], n_rows: int, by: str | None, part: Part) -> Several:
    counted = weights_in(part) > 0
    found: dict[str, Any] = {ALL: int(counted.sum())}
    for name, is_classes in kinds.items():
        values = part.columns[_key(name)]
        if is_classes:
            found[name] = Look.at_classes(str(by) if name == GROUPS else name, values[counted])
        else:
            found[name] = Look.at_numbers(np.where(counted, values, np.nan), part.first_row, n_rows)
    return Several(found)


def _labels(name: str, look: Look, gaps: bool) -> tuple[str, ...]:
    labels = classes.census(name, look.counts).labels
    return tuple(label for label in labels if gaps or label != classes.MISSING)


def _planned(
    name: str, look: Look, is_classes: bool, size: int, levels: Floats, bins: Any
) -> _Classes | _Numbers:
    if is_classes and (labels := _labels(name, look, gaps=False)):
        return _Classes(name, labels)
    if is_classes or not len(look.sample):
        raise ArmillaryError(
            f"{name!r} has no value in any row that counts. Choose another column."
        )
    n_ranks, nothing = int(np.clip(RANK_SUMS // size, FEWEST_RANKS, MOST_RANKS)), np.empty(0)
    return _Numbers(
        name,
        look.ranks(n_ranks) if len(levels) else nothing,
        nothing if bins is None else edges_of(bins, look.sample[0], look.sample[-1]),
    )


def _weights(prefix: str, counts: Counts) -> dict[str, Any]:
    return {
        f"{prefix}weight": ("cell", counts.weight),
        f"{prefix}effective_rows": ("cell", counts.effective),
    }
