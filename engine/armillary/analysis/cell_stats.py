"""The pass that sums columns in each cell of a map, for `summarize`, `carry` and `prototypes`."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import reduce
from operator import add
from typing import Any, NamedTuple, Self

import numpy as np
from toolz import partition_all

from armillary.analysis.projection import Projection, block_in, weights_in
from armillary.errors import ArmillaryError
from armillary.features.algebra import exact_values
from armillary.features.options import listed
from armillary.features.reader import ColumnBlock, ColumnBlocks
from armillary.kernels.mixture import Mixture
from armillary.kernels.responsibilities import responsibilities
from armillary.models.gtm import GTM
from armillary.parallel.lazy import even_chunks
from armillary.stats import categories
from armillary.stats.additive import SumDict
from armillary.stats.histogram import bins_of, cross_count
from armillary.stats.moments import Floats, Integers, Moments, ratio
from armillary.stats.quantiles import BinnedQuantiles, ExactQuantiles
from armillary.store.columns import BLOCK_ROWS

Variables = dict[str, tuple[Any, ...]]  # as xarray takes them; the first dimension may be `cell`

ALL_ROWS = None  # the key of the counts of all rows, beside the columns' names
EMPTY = np.empty(0)
MAX_SUMS = 2**24  # for one column: cells × groups × bins or classes
PASS_SUMS = 2**23  # for the columns of one pass; more columns take more passes
USUAL_CLASSES = 32
SOFT_VALUES = 2**23  # rows × nodes that are shared out at a time


class Cells(NamedTuple):
    """How rows are assigned to cells: by their node, and within that by the class of a column."""

    of_nodes: Integers
    by: str | None = None
    groups: tuple[str, ...] = ("",)  # the classes of `by`
    mixture: Mixture | None = None  # for sharing rows among nodes by their responsibilities
    per: str | None = None  # an expression whose values take the place of nodes,
    nodes: Mapping[Any, int] | None = None  # and the number of each, once they are known

    @property
    def size(self) -> int:
        return (int(self.of_nodes.max()) + 1) * len(self.groups)

    def read(
        self, source: Projection, names: Iterable[str], where: str | None, weights: str | None
    ) -> ColumnBlocks:
        read = source.reader.read if self.per else source.read
        blocks = read([*names, *listed(self.by), *listed(self.per)], where, weights)
        if not blocks.is_lazy:  # each block fills tables of its own, so short ones would be slow
            blocks.sizes = even_chunks(source.n_rows, BLOCK_ROWS)
        return replace(blocks, query=blocks.query.using(exact_values))

    def located(self, block: ColumnBlock) -> ColumnBlock:
        """The block with each row's `node`. Until the values are known, any of them gives 0."""
        if not self.per:
            return block
        codes, found = categories.factorized(block.values[self.per])
        if self.nodes is None:
            nodes = [-(value is None) for value in found]
        else:
            nodes = [self.nodes.get(value, -1) for value in found]
        return block._replace(columns=block.columns | {"node": np.array(nodes)[codes]})


class Members(NamedTuple):
    """Rows of a block with their cells. A row that several cells share appears once for each."""

    rows: Any
    cells: Integers
    n_cells: int
    row_weights: Floats
    shares: Floats
    weights: Floats  # the row's weight times its share

    def moments(self, values: Floats) -> Moments:
        return Moments.by_group(self.cells, self.n_cells, values, self.row_weights, self.shares)


class Numbers(NamedTuple):
    """The plan for a numeric column: which sums to take, and which statistics they give."""

    name: str
    levels: Floats = EMPTY
    quantile_edges: Floats = EMPTY  # empty if the quantiles are to be exact
    edges: Floats = EMPTY  # of the histogram, if there is one

    def n_sums(self, n_cells: int, n_rows: int) -> int:
        n_kept = n_rows if len(self.levels) and not len(self.quantile_edges) else 0
        return n_cells * (7 + 2 * len(self.quantile_edges) + len(self.edges)) + n_kept

    def sums(self, members: Members, values: Any) -> SumDict:
        cells, n_cells, weights = members.cells, members.n_cells, members.weights
        values = np.array(values[members.rows], np.float64)
        found = SumDict(moments=members.moments(values))
        if len(edges := self.quantile_edges):
            found["quantiles"] = BinnedQuantiles.of(cells, n_cells, values, weights, edges)
        elif len(self.levels):
            found["quantiles"] = ExactQuantiles.of(cells, values, weights)
        if len(self.edges):
            shape = n_cells, len(self.edges) - 1
            found["histogram"] = cross_count(cells, bins_of(self.edges, values), shape, weights)
        return found

    def results(self, sums: SumDict) -> Variables:
        name, moments = self.name, sums["moments"]
        found, has_values = _column_weights(name, moments), moments.weight > 0
        found[f"{name}_mean"] = ("cell",), np.where(has_values, moments.mean, np.nan)
        found[f"{name}_std"] = ("cell",), np.where(has_values, moments.deviation, np.nan)
        if len(self.levels):
            quantiles = sums["quantiles"].quantiles(self.levels, moments.weight)
            found[f"{name}_quantile"] = ("cell", "quantile"), quantiles
            found["quantile"] = ("quantile",), self.levels
        if len(self.edges):
            found[f"{name}_histogram"] = ("cell", f"{name}_bin"), sums["histogram"]
            found[f"{name}_bin"] = (f"{name}_bin",), self.edges[:-1], {"edges": [*self.edges]}
        return found


class CategoryPlan(NamedTuple):
    """The plan for a categorical column."""

    name: str

    def n_sums(self, n_cells: int, n_rows: int) -> int:
        return n_cells * USUAL_CLASSES

    def sums(self, members: Members, values: Any) -> SumDict:
        codes, found = categories.factorized(values[members.rows])
        categories.check_few(self.name, len(found))
        check_sums(members.n_cells, len(found) - 1)
        table = cross_count(members.cells, codes, (members.n_cells, len(found)), members.weights)
        pairs = zip(found, table.T, strict=True)
        weights = SumDict({value: w for value, w in pairs if value is not None and w.any()})
        known = np.array([np.nan if value is None else 0 for value in found])[codes]
        return SumDict(moments=members.moments(known), classes=ClassWeights(self.name, weights))

    def results(self, sums: SumDict) -> Variables:
        found, across = _column_weights(self.name, sums["moments"]), f"{self.name}_class"
        by_class = sums["classes"].weights
        labels = categories.from_counts(self.name, Counter(list(by_class))).labels
        weights = np.column_stack([by_class[value] for value in sorted(by_class)])
        return found | {
            f"{self.name}_fraction": (("cell", across), ratio(weights, weights.sum(1)[:, None])),
            across: ((across,), np.array(labels, object)),
        }


@dataclass(frozen=True)
class ClassWeights:
    """Each class's weight in each cell. Adding stops as soon as there are too many classes."""

    name: str
    weights: SumDict

    def __add__(self, other: Self) -> Self:
        both = self.weights + other.weights
        categories.check_few(self.name, len(both))
        check_sums(len(next(iter(both.values()), ())), len(both))
        return type(self)(self.name, both)


Plans = Mapping[str, Numbers | CategoryPlan]


def sum_columns(
    source: Projection,
    cells: Cells,
    plans: Plans,
    where: str | None = None,
    weights: str | None = None,
    *,
    is_checked: bool = False,
) -> Iterator[tuple[Any, Any]]:
    """Yield the name and sums of each column, and the counts of `ALL_ROWS`.

    A pass takes as many columns as keep the sums of a block small.
    """
    most = max((plan.n_sums(cells.size, source.n_rows) for plan in plans.values()), default=1)
    features = source.scaled_features() if cells.mixture else {}
    for batch in [*map(dict, partition_all(max(PASS_SUMS // most, 1), plans.items()))] or [{}]:
        blocks = cells.read(source, batch, where, weights).beside(features)
        blocks.is_checked = is_checked
        found = blocks.reduce(_sum_block, cells, batch, description="Summarising")
        require_rows(source, found[ALL_ROWS].weight.any())
        yield from found.items()


def _sum_block(cells: Cells, plans: Plans, block: ColumnBlock) -> SumDict:
    block = cells.located(block)
    weights, first_cells = weights_in(block), cells.of_nodes.astype(np.intp) * len(cells.groups)
    groups = [categories.encode(cells.groups, block.values[name]) for name in listed(cells.by)]

    def sums(rows: Any, nodes: Integers, shares: Floats) -> SumDict:
        own = sum((codes[rows] for codes in groups), first_cells.take(nodes))
        members = Members(rows, own, cells.size, weights[rows], shares, weights[rows] * shares)
        columns = {name: plan.sums(members, block.values[name]) for name, plan in plans.items()}
        return SumDict([(ALL_ROWS, members.moments(shares)), *columns.items()])

    return reduce(add, (sums(*some) for some in shares_of(cells.mixture, block, weights)))


def shares_of(
    mixture: Mixture | None, block: ColumnBlock, weights: Floats
) -> Iterator[tuple[Any, Integers, Floats]]:
    """Yield rows, nodes, and the share of each of those rows that belongs to that node."""
    rows = np.flatnonzero(weights)
    if mixture is None or not len(rows):
        chosen = slice(None) if len(rows) == len(weights) else rows
        yield chosen, block.columns["node"][chosen], np.ones(len(rows))
        return
    features = block_in(block)
    for some in np.array_split(rows, len(rows) * len(mixture.nodes) // SOFT_VALUES + 1):
        shares = responsibilities(features[some], mixture).tocoo()
        row, kept = shares.row, shares.data.astype(np.float64)
        yield some[row], shares.col, kept / np.bincount(row, kept)[row]


def mixture_of(source: Projection) -> Mixture:
    if not isinstance(source.model, GTM):
        raise ArmillaryError(
            "Sharing rows by responsibility needs a GTM or PPS. "
            f"Summarise {source.name} without --soft."
        )
    return source.model.parameters_.mixture


def require_rows(source: Projection, any_counts: bool) -> None:
    if not any_counts:
        raise ArmillaryError(
            f"No row of {source.name} is placed, meets the condition and has a weight above 0."
        )


def check_sums(n_cells: int, width: int) -> None:
    if n_cells * width > MAX_SUMS:
        raise ArmillaryError(
            f"{n_cells:,} cells and groups, with their bins or classes, need over {MAX_SUMS:,} "
            "sums. Choose fewer groups, or larger cells."
        )


def weight_variables(prefix: str, moments: Moments) -> Variables:
    return {
        f"{prefix}weight": (("cell",), moments.weight),
        f"{prefix}effective_rows": (("cell",), moments.effective_count),
    }


def _column_weights(name: str, moments: Moments) -> Variables:
    if not moments.weight.any():
        raise ArmillaryError(
            f"{name!r} has no value in any row that counts. Choose another column."
        )
    return weight_variables(f"{name}_", moments)
