"""Statistics of any column in each node or cluster of a map."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import numpy as np
import pandas as pd
import xarray as xr
from toolz import partition_all

from armillary.analysis import classes
from armillary.analysis.answers.adding import ALL, Adder, Classes, Numbers, weight_variables
from armillary.analysis.answers.columns import Columns, Reading, Screening, expanded
from armillary.analysis.answers.placed import Floats, Placed, weights_in
from armillary.analysis.answers.sums import SAMPLE_ROWS, Look, check_sums, edges_of
from armillary.catalogue.columns import BLOCK_ROWS
from armillary.catalogue.features.options import Names, Rules, listed
from armillary.errors import ArmillaryError
from armillary.estimators.portions import Several
from armillary.fitting.blocks import Blocks, MemoryBlocks, Part
from armillary.kernels.mixture import Mixture
from armillary.models.gtm import GTM

MOST_EXACT_ROWS = 2**18
RANK_SUMS, FEWEST_RANKS, MOST_RANKS = 2**20, 128, 1024
PASS_SUMS = 2**23  # more columns than fit take more passes
MOST_SOFT_NODES = 4096
NO_EDGES = np.empty(0)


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
        Names, globs or expressions.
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
    mixture = mixture_of(source) if soft else None
    as_classes = set(expanded(source.schema, classes))
    names = expanded(source.schema, [*listed(columns), *listed(classes)])
    given = source.columns([*names, *listed(by)])
    numbers = [name for name in names if given.holds_numbers(name) and name not in as_classes]
    is_exact = not soft and len(rows["node"]) <= MOST_EXACT_ROWS
    is_ranked = len(levels) > 0 and not is_exact

    sampled = numbers if is_ranked or bins is not None else []
    looks, groups = _looked_at(source, given, rows, sampled, by)
    size = (int(cells.max()) + 1) * len(groups)
    check_sums(size, 1)
    n_ranks = int(np.clip(RANK_SUMS // size, FEWEST_RANKS, MOST_RANKS)) * is_ranked
    plans: dict[str, Classes | Numbers] = {name: Classes(name) for name in names}
    plans |= {n: _planned(n, looks.get(n), levels, n_ranks, bins, size) for n in numbers}

    rows |= source.measurements() if soft else {}
    sums: dict[Any, Any] = {}
    for some in _batches(plans, size, len(rows["node"]) * is_exact):
        reading, arrays = given.reading(some)
        grouping, more = given.reading(listed(by))
        adder = Adder(cells, groups, size, grouping, reading, some, mixture)
        found = _long_blocks(rows | arrays | more).reduce(
            Adder.sums, adder, description="Summarising"
        )
        sums[ALL] = found.parts[ALL]
        for name, plan in some.items():
            sums[name] = plan.results(found.parts[name].parts)

    counts = sums.pop(ALL)
    flat = {"rows": (("cell",), counts.rows)} | weight_variables("", counts)
    for variables in sums.values():
        flat |= variables
    dimension = "node" if per == "node" and n_clusters is None else "cluster"
    lines = {dimension: np.arange(size // len(groups))}
    return _shaped(flat, lines | ({"group": np.array(groups, object)} if by else {}))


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


def _looked_at(
    source: Placed, given: Columns, rows: dict[str, Any], sampled: list[str], by: str | None
) -> tuple[dict[str, Look], tuple[str, ...]]:
    """The first pass: it refuses sentinels, samples some columns, and finds the groups."""
    screening, screened = given.screening()
    (sampling, numbers), (grouping, labels) = given.reading(sampled), given.reading(listed(by))
    blocks = Blocks.of(rows | screened | numbers | labels)
    share = min(SAMPLE_ROWS, PASS_SUMS // max(len(sampled), 1)) / max(blocks.n_rows, 1)
    found = blocks.reduce(_look, screening, sampling, grouping, share, description="Looking").parts
    screening.judge(found["sentinels"])
    if not found["rows"]:
        raise ArmillaryError(
            f"No row of {source.name} is placed, meets the condition and has a weight above 0."
        )
    return found["looks"].parts, classes.census(by, found["groups"]).labels if by else ("",)


def _look(screening: Screening, sampled: Reading, by: Reading, share: float, part: Part) -> Several:
    counted = weights_in(part) > 0
    looks = {n: Look.at(v, counted, part.first_row, share) for n, v in sampled.each(part)}
    groups = (classes.count_values(name, values[counted]) for name, values in by.each(part))
    found = {"rows": int(counted.sum()), "looks": Several(looks), "groups": sum(groups, Counter())}
    return Several(found | {"sentinels": screening.scan(part)})


def _planned(
    name: str, look: Look | None, levels: Floats, n_ranks: int, bins: Any, size: int
) -> Numbers:
    if look is None or not len(look.sample):
        return Numbers(name, levels, NO_EDGES, NO_EDGES)
    ranks = look.ranks(n_ranks) if n_ranks else NO_EDGES
    edges = NO_EDGES if bins is None else edges_of(bins, look.sample[0], look.sample[-1])
    check_sums(size, max(len(ranks), len(edges)))
    return Numbers(name, levels, ranks, edges)


def _batches(plans: dict[str, Any], size: int, n_listed: int) -> Iterator[dict[str, Any]]:
    """As many columns at a time as keep the sums of a block small. There is at least one batch."""
    most = max((plan.n_sums(size, n_listed) for plan in plans.values()), default=1)
    return (
        map(dict, partition_all(max(PASS_SUMS // most, 1), plans.items())) if plans else iter([{}])
    )


def _long_blocks(arrays: dict[str, Any]) -> Blocks[Part]:
    """Each block fills tables of its own, which the usual short blocks in memory do not repay."""
    if not isinstance(blocks := Blocks.of(arrays), MemoryBlocks):
        return blocks
    starts = range(0, blocks.n_rows, BLOCK_ROWS)
    parts = [Part(at, {n: a[at : at + BLOCK_ROWS] for n, a in arrays.items()}) for at in starts]
    return MemoryBlocks(parts, tuple(len(part.columns["node"]) for part in parts))


def _shaped(flat: dict[str, Any], lines: dict[str, Any]) -> xr.Dataset:
    """With the dimension `cell` unfolded into `lines`."""
    shape, variables = tuple(map(len, lines.values())), {}
    for name, (dims, values, *attrs) in flat.items():
        if dims[0] == "cell":
            dims, values = (*lines, *dims[1:]), values.reshape(shape + values.shape[1:])
        variables[name] = xr.Variable(dims, values, *attrs)
    return xr.Dataset(variables, lines)


def mixture_of(source: Placed) -> Mixture:
    if not isinstance(source.model, GTM) or source.n_nodes > MOST_SOFT_NODES:
        raise ArmillaryError(
            f"Sharing rows by responsibility needs a GTM or PPS of up to {MOST_SOFT_NODES:,} "
            f"nodes. Summarise {source.name} without --soft."
        )
    return source.model.parameters_.mixture
