"""The pass that sums columns in each cell, and the statistics that follow from its sums."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Any, NamedTuple

import numpy as np

from armillary.analysis.cell_sums import (
    ClassWeights,
    Counts,
    Listed,
    Moments,
    Ranks,
    bins_of,
    crossed,
)
from armillary.analysis.projection import Floats, Integers, block_in, ratio, weights_in
from armillary.errors import ArmillaryError
from armillary.features.reader import ColumnBlock
from armillary.kernels.dispatch import posterior
from armillary.kernels.mixture import Mixture
from armillary.stats import categories
from armillary.stats.additive import SumDict

Variables = dict[str, tuple[Any, ...]]  # as xarray takes them; the first dimension may be `cell`

ALL = None  # the key of the counts of all rows, beside the columns' names
USUAL_CLASSES = 32
SOFT_VALUES, MIN_SHARE = 2**23, 1e-6


class Shares(NamedTuple):
    """Some rows of a block, each giving a share of its weight to a cell. A row may come again."""

    rows: Any
    cells: Integers
    weights: Floats
    shares: Floats
    given: Floats  # weight times share
    size: int

    def moments(self, values: Floats) -> Moments:
        return Moments.of(self.cells, self.weights, values, self.size, self.shares)


@dataclass(frozen=True)
class Classes:
    name: str

    def n_sums(self, size: int, n_listed: int) -> int:
        return size * USUAL_CLASSES

    def sums(self, at: Shares, values: Any) -> dict[str, Any]:
        codes, found = categories.factorized(values[at.rows])
        gaps = np.array([np.nan if value is None else 0 for value in found])[codes]
        weights = ClassWeights.of(self.name, at.cells, at.given, codes, found, at.size)
        return {"moments": at.moments(gaps), "classes": weights}

    def results(self, sums: dict[str, Any]) -> Variables:
        found, across = _known(self.name, sums["moments"].counts), f"{self.name}_class"
        labels, weights = sums["classes"].table()
        return found | {
            f"{self.name}_fraction": (("cell", across), ratio(weights, weights.sum(1)[:, None])),
            across: ((across,), np.array(labels, object)),
        }


@dataclass(frozen=True)
class Numbers:
    name: str
    levels: Floats
    ranks: Floats  # empty if the quantiles are to be exact
    edges: Floats  # empty without a histogram

    def n_sums(self, size: int, n_listed: int) -> int:
        return size * (5 + 2 * len(self.ranks) + len(self.edges)) + n_listed * bool(
            len(self.levels)
        )

    def sums(self, at: Shares, values: Any) -> dict[str, Any]:
        values = np.array(values[at.rows], np.float64)
        found: dict[str, Any] = {"moments": at.moments(values)}
        if len(self.ranks):
            found["ranks"] = Ranks.of(at.cells, at.given, values, self.ranks, at.size)
        elif len(self.levels):
            found["ranks"] = Listed(((at.cells, at.given, values),))
        if len(self.edges):
            shape = at.size, len(self.edges) - 1
            found["histogram"] = crossed(at.cells, bins_of(self.edges, values), at.given, shape)
        return found

    def results(self, sums: dict[str, Any]) -> Variables:
        name, moments = self.name, sums["moments"]
        found, weight = _known(name, moments.counts), moments.counts.weight
        found[f"{name}_mean"] = ("cell",), np.where(weight > 0, moments.mean, np.nan)
        found[f"{name}_std"] = ("cell",), np.sqrt(ratio(moments.scatter, weight))
        if len(self.levels):
            quantiles = sums["ranks"].quantiles(self.levels, weight)
            found[f"{name}_quantile"] = ("cell", "quantile"), quantiles
            found["quantile"] = ("quantile",), self.levels
        if len(self.edges):
            found[f"{name}_histogram"] = ("cell", f"{name}_bin"), sums["histogram"]
            found[f"{name}_bin"] = (f"{name}_bin",), self.edges[:-1], {"edges": [*self.edges]}
        return found


@dataclass(frozen=True)
class Adder:
    cells: Integers  # (node,)
    groups: tuple[str, ...]
    size: int
    by: list[str]  # the column of the groups, if any
    plans: dict[str, Classes | Numbers]
    mixture: Mixture | None  # for sharing rows by responsibility

    def sums(self, part: ColumnBlock) -> SumDict:
        weights, first_cells = weights_in(part), self.cells.astype(np.intp) * len(self.groups)
        groups = [categories.encode(self.groups, part.values[name]) for name in self.by]

        def of_shares(rows: Any, nodes: Integers, shares: Floats) -> SumDict:
            cells = sum((codes[rows] for codes in groups), first_cells.take(nodes))
            at = Shares(rows, cells, weights[rows], shares, weights[rows] * shares, self.size)
            found: dict[Any, Any] = {ALL: Counts.of(cells, at.weights, self.size, shares)}
            for name, plan in self.plans.items():
                found[name] = SumDict(plan.sums(at, part.values[name]))
            return SumDict(found)

        return reduce(add, (of_shares(*shares) for shares in shared(self.mixture, part, weights)))


def shared(
    mixture: Mixture | None, part: ColumnBlock, weights: Floats
) -> Iterator[tuple[Any, Integers, Floats]]:
    """Rows, nodes, and the share that each of those rows gives to that node."""
    rows = np.flatnonzero(weights)
    if mixture is None or not len(rows):
        chosen = slice(None) if len(rows) == len(weights) else rows
        yield chosen, part.columns["node"][chosen], np.ones(len(rows))
        return
    block, identity = block_in(part), np.eye(len(mixture.nodes))
    for some in np.array_split(rows, len(rows) * len(identity) // SOFT_VALUES + 1):
        shares = posterior(block[some], mixture, identity).mean
        row, node = np.nonzero(shares > MIN_SHARE)
        kept = shares[row, node].astype(np.float64)
        yield some[row], node, kept / np.bincount(row, kept)[row]


def weight_variables(prefix: str, counts: Counts) -> Variables:
    return {
        f"{prefix}weight": (("cell",), counts.weight),
        f"{prefix}effective_rows": (("cell",), counts.effective),
    }


def _known(name: str, counts: Counts) -> Variables:
    if not counts.weight.any():
        raise ArmillaryError(
            f"{name!r} has no value in any row that counts. Choose another column."
        )
    return weight_variables(f"{name}_", counts)
