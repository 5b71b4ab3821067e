"""One column, expression or condition of a catalogue: for filters, colours and summaries."""

from collections.abc import Callable
from functools import partial, reduce
from operator import add
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr
from numpy.typing import NDArray

from armillary import progress
from armillary.errors import ArmillaryError
from armillary.features.algebra import Lookup, holds, plain_values
from armillary.features.definition import Feature, Features, Source
from armillary.features.expression import Node, is_condition, names_of
from armillary.features.options import FeatureOptions, Rules
from armillary.features.resolve import apply_rules, new_sources, recorded_options, rules_of
from armillary.features.schema import Schema
from armillary.features.sources import Arrays, Lookups, arrays_of
from armillary.features.validation import ExpressionValidator
from armillary.stats.sentinels import Extremes


def evaluate(dataset: xr.Dataset, expression: str, *, missing: Rules = None) -> xr.DataArray:
    """A column or an expression on `row`; lazy if the dataset is.

    Nulls, `missing` codes, limits and undefined results are NaN. A condition gives booleans. A
    column of text, or of whole numbers that can have no gaps, keeps its type.
    """
    schema = Schema.of(dataset)
    tree = schema.tree(expression)
    sources = sources_of(tree, dataset, schema, missing)
    values = _per_row(tree, schema, sources, _value)
    (unit,) = Features((Feature(expression, tree),), sources).units
    return xr.DataArray(values, dims="row", name=expression, attrs={"units": unit} if unit else {})


def select(dataset: xr.Dataset, where: str, *, missing: Rules = None) -> xr.DataArray:
    """Whether each row meets a condition; lazy if the dataset is."""
    schema = Schema.of(dataset)
    tree = schema.condition(where)
    sources = sources_of(tree, dataset, schema, missing)
    chosen = _per_row(tree, schema, sources, holds)
    return xr.DataArray(chosen, dims="row", name=where)


def check_sentinels(
    dataset: xr.Dataset, expression: str, *, missing: Rules = None, total: Any = None
) -> None:
    """Stop if a column of the expression holds a sentinel that `missing` does not declare.

    Under a condition, only the rows that it selects count: `mag < 90` is a way to avoid 99.
    `total(work, arrays)` makes the pass, for a caller that has its own way.
    """
    schema = Schema.of(dataset)
    tree = schema.tree(expression)
    screen = ExpressionValidator(tree, schema, sources_of(tree, dataset, schema, missing))
    if screen.names:
        screen.judge((total or _total)(screen.scan, arrays_of(screen.lookups.variables, schema)))


def sources_of(
    tree: Node, dataset: xr.Dataset, schema: Schema, missing: Rules
) -> dict[str, Source]:
    if not names_of(tree):
        raise ArmillaryError(f"The expression names no column of {schema.name}.")
    recorded = recorded_options(dataset.attrs.get("features"), facts_only=True)
    rules = rules_of(recorded, FeatureOptions(missing=missing))
    return apply_rules(new_sources(names_of(tree), schema), rules, schema, set())


def _value(tree: Node, lookup: Lookup) -> NDArray[Any]:
    return holds(tree, lookup) if is_condition(tree) else plain_values(tree, lookup)


def _per_row(
    tree: Node, schema: Schema, sources: dict[str, Source], function: Callable[[Node, Lookup], Any]
) -> Any:
    lookups = Lookups(names_of(tree), schema, sources)
    arrays = arrays_of(lookups.variables, schema)
    work = partial(_with_lookup, function, tree, lookups)
    if not _is_lazy(arrays):
        return work(arrays)
    like = work({name: np.empty((0, *a.shape[1:]), a.dtype) for name, a in arrays.items()})
    return _blockwise(work, arrays, like)


def _with_lookup(
    function: Callable[[Node, Lookup], Any], tree: Node, lookups: Lookups, arrays: Arrays
) -> Any:
    return function(tree, lookups.on(arrays))


def _total(work: Callable[[Arrays], Extremes], arrays: Arrays) -> Extremes:
    if not _is_lazy(arrays):
        return work(arrays)
    results = _blockwise(work, arrays, np.empty(0, object))
    return reduce(add, progress.compute(results.to_delayed(), results.chunks[0], "Checking"))


def _is_lazy(arrays: Arrays) -> bool:
    return any(isinstance(array, da.Array) for array in arrays.values())


def _blockwise(work: Callable[[Arrays], Any], arrays: Arrays, like: NDArray[Any]) -> da.Array:
    indexed: list[Any] = []
    for number, array in enumerate(arrays.values()):
        indexed += [da.asarray(array), ("row", str(number))[: array.ndim]]
    named = partial(_on_named, work, tuple(arrays))
    return da.blockwise(named, ("row",), *indexed, concatenate=True, meta=like)


def _on_named(work: Callable[[Arrays], Any], names: tuple[str, ...], *chunks: Any) -> Any:
    return work(dict(zip(names, chunks, strict=True)))
