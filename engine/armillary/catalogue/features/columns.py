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
from armillary.catalogue.features.algebra import Lookup, plain_values
from armillary.catalogue.features.conditions import holds
from armillary.catalogue.features.definition import Feature, Features, Source
from armillary.catalogue.features.expression import Node, is_condition, names_of
from armillary.catalogue.features.options import FeatureOptions, Rules
from armillary.catalogue.features.reading import Lookups, arrays_of
from armillary.catalogue.features.resolving import new_sources, recorded_options
from armillary.catalogue.features.rules import apply_rules, rules_of
from armillary.catalogue.features.schema import Schema
from armillary.catalogue.features.screening import judge_columns, scan_columns, screened
from armillary.catalogue.features.sentinels import Extremes
from armillary.errors import ArmillaryError


def evaluate(dataset: xr.Dataset, expression: str, *, missing: Rules = None) -> xr.DataArray:
    """A column or an expression on `row`; lazy if the dataset is.

    Nulls, `missing` codes, limits and undefined results are NaN. A condition gives booleans. A
    column of text, or of whole numbers that can have no gaps, keeps its type.
    """
    schema = Schema.of(dataset)
    tree = schema.tree(expression)
    sources = _sources(tree, dataset, schema, missing)
    values = _per_row(*_on_blocks(partial(_value, tree), tree, schema, sources))
    (unit,) = Features((Feature(expression, tree),), sources).units
    return xr.DataArray(values, dims="row", name=expression, attrs={"units": unit} if unit else {})


def select(dataset: xr.Dataset, where: str, *, missing: Rules = None) -> xr.DataArray:
    """Whether each row meets a condition; lazy if the dataset is."""
    schema = Schema.of(dataset)
    tree = schema.condition(where)
    sources = _sources(tree, dataset, schema, missing)
    chosen = _per_row(*_on_blocks(partial(holds, tree), tree, schema, sources))
    return xr.DataArray(chosen, dims="row", name=where)


def check_sentinels(dataset: xr.Dataset, expression: str, *, missing: Rules = None) -> None:
    """Stop if a column of the expression holds a sentinel that `missing` does not declare.

    Under a condition, only the rows that it selects count: `mag < 90` is a way to avoid 99.
    """
    schema = Schema.of(dataset)
    tree = schema.tree(expression)
    sources = _sources(tree, dataset, schema, missing)
    if names := screened([sources[name] for name in names_of(tree)], schema):
        work, arrays = _on_blocks(partial(_scan, tree, names), tree, schema, sources)
        judge_columns(_total(work, arrays), names, tree, schema.name)


def find_sentinels(values: Any) -> dict[float, int]:
    """The suspected sentinels in a numeric column or matrix, each with its count."""
    found: dict[float, int] = {}
    for suspect in _total(_extremes, [values]).suspects():
        found[suspect.value] = found.get(suspect.value, 0) + suspect.rows
    return found


def _sources(tree: Node, dataset: xr.Dataset, schema: Schema, missing: Rules) -> dict[str, Source]:
    if not names_of(tree):
        raise ArmillaryError(f"The expression names no column of {schema.name}.")
    recorded = recorded_options(dataset.attrs.get("features"), schema, facts_only=True)
    rules = rules_of(recorded, FeatureOptions(missing=missing))
    return apply_rules(new_sources(names_of(tree), schema), rules, schema, set())


def _value(tree: Node, lookup: Lookup) -> NDArray[Any]:
    return holds(tree, lookup) if is_condition(tree) else plain_values(tree, lookup)


def _scan(tree: Node, names: list[str], lookup: Lookup) -> Extremes:
    return scan_columns(names, lookup, holds(tree, lookup) if is_condition(tree) else None)


def _extremes(values: NDArray[Any]) -> Extremes:
    values = values[:, None] if values.ndim == 1 else values
    return Extremes.of(values if values.dtype.kind == "f" else values.astype(np.float64))


def _on_blocks(
    function: Callable[[Lookup], Any], tree: Node, schema: Schema, sources: dict[str, Source]
) -> tuple[Callable[..., Any], list[Any]]:
    """The arrays that a tree needs, and `function` as one of their blocks."""
    lookups = Lookups(names_of(tree), schema, sources)
    arrays = arrays_of(lookups.variables, schema)
    return partial(_on_block, function, lookups, tuple(arrays)), list(arrays.values())


def _on_block(
    function: Callable[[Lookup], Any], lookups: Lookups, keys: tuple[str, ...], *chunks: Any
) -> Any:
    return function(lookups.on(dict(zip(keys, chunks, strict=True))))


def _per_row(work: Callable[..., NDArray[Any]], arrays: list[Any]) -> Any:
    if not any(isinstance(array, da.Array) for array in arrays):
        return work(*arrays)
    like = work(*(np.empty((0, *array.shape[1:]), array.dtype) for array in arrays))
    return _blockwise(work, arrays, meta=like)


def _total(work: Callable[..., Extremes], arrays: list[Any]) -> Extremes:
    if not any(isinstance(array, da.Array) for array in arrays):
        return work(*arrays)
    results = _blockwise(work, arrays, meta=np.empty(0, object))
    return reduce(add, progress.compute(results.to_delayed(), results.chunks[0], "Checking"))


def _blockwise(work: Callable[..., Any], arrays: list[Any], meta: NDArray[Any]) -> da.Array:
    indexed: list[Any] = []
    for number, array in enumerate(arrays):
        indexed += [da.asarray(array), ("row", str(number))[: array.ndim]]
    return da.blockwise(work, ("row",), *indexed, concatenate=True, meta=meta)
