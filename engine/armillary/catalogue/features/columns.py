"""One column, expression or condition of a catalogue: for filters, colours and summaries."""

from collections.abc import Callable
from functools import partial, reduce
from operator import add
from typing import Any

import dask
import dask.array as da
import numpy as np
import xarray as xr
from numpy.typing import NDArray

from armillary.catalogue.features.algebra import calculate, either
from armillary.catalogue.features.conditions import holds
from armillary.catalogue.features.definition import Feature, Features, Source
from armillary.catalogue.features.expression import Column, Node, is_condition, names_of
from armillary.catalogue.features.options import FeatureOptions, Rules
from armillary.catalogue.features.reading import Arrays, Lookups, arrays_of
from armillary.catalogue.features.resolving import new_sources, recorded_options
from armillary.catalogue.features.rules import apply_rules, rules_of
from armillary.catalogue.features.schema import Schema
from armillary.catalogue.features.sentinels import Extremes, refuse
from armillary.errors import ArmillaryError


def evaluate(dataset: xr.Dataset, expression: str, *, missing: Rules = None) -> xr.DataArray:
    """A column or an expression on `row`; lazy if the dataset is.

    Nulls, `missing` codes, limits and undefined results are NaN. A condition gives booleans. A
    column of text, or of whole numbers that can have no gaps, keeps its type.
    """
    schema = Schema.of(dataset)
    tree = schema.tree(expression)
    sources = _sources(tree, dataset, schema, missing)
    values = _map_rows(partial(_value, tree), tree, schema, sources)
    (unit,) = Features((Feature(expression, tree),), sources).units
    return xr.DataArray(values, dims="row", name=expression, attrs={"units": unit} if unit else {})


def select(dataset: xr.Dataset, where: str, *, missing: Rules = None) -> xr.DataArray:
    """Whether each row meets a condition; lazy if the dataset is."""
    schema = Schema.of(dataset)
    tree = schema.condition(where)
    chosen = _map_rows(partial(holds, tree), tree, schema, _sources(tree, dataset, schema, missing))
    return xr.DataArray(chosen, dims="row", name=where)


def check_sentinels(dataset: xr.Dataset, expression: str, *, missing: Rules = None) -> None:
    """Stop if a column of the expression holds a sentinel that `missing` does not declare.

    Under a condition, only the rows that it selects count: `mag < 90` is a way to avoid 99.
    """
    schema = Schema.of(dataset)
    tree = schema.tree(expression)
    sources = _sources(tree, dataset, schema, missing)
    names = [name for name in names_of(tree) if schema.is_numeric(name)]
    names = [name for name in names if not sources[name].trusted]
    if names:
        values = _map_rows(partial(_stacked, tree, names), tree, schema, sources)
        refuse(extremes_of(values).suspects(), names, schema.name)


def find_sentinels(values: Any) -> dict[float, int]:
    """The suspected sentinels in a numeric column or matrix, each with its count."""
    found: dict[float, int] = {}
    for suspect in extremes_of(values).suspects():
        found[suspect.value] = found.get(suspect.value, 0) + suspect.rows
    return found


def extremes_of(values: Any) -> Extremes:
    values = values[:, None] if values.ndim == 1 else values
    values = values if values.dtype.kind == "f" else values.astype(np.float64)
    if not isinstance(values, da.Array):
        return Extremes.of(values)
    blocks = values.rechunk({1: -1}).to_delayed().ravel()
    return reduce(add, dask.compute(*map(dask.delayed(Extremes.of), blocks)))


def _sources(tree: Node, dataset: xr.Dataset, schema: Schema, missing: Rules) -> dict[str, Source]:
    if not names_of(tree):
        raise ArmillaryError(f"The expression names no column of {schema.name}.")
    recorded = recorded_options(dataset.attrs.get("features"), schema, facts_only=True)
    rules = rules_of(recorded, FeatureOptions(missing=missing))
    return apply_rules(new_sources(names_of(tree), schema), rules, schema, set())


def _value(tree: Node, lookup: Any) -> NDArray[Any]:
    if is_condition(tree):
        return holds(tree, lookup)
    values, _, limits, unknown = calculate(tree, lookup)
    undefined = None if isinstance(tree, Column) else np.isinf(values)
    blank = either(unknown, undefined, None if limits is None else limits != 0)
    return (
        values
        if blank is None or values.dtype.kind not in "fiub"
        else np.where(blank, np.nan, values)
    )


def _stacked(tree: Node, names: list[str], lookup: Any) -> NDArray[np.float64]:
    values = np.array([_value(Column(name), lookup) for name in names], np.float64)
    return (np.where(holds(tree, lookup), values, np.nan) if is_condition(tree) else values).T


def _map_rows(
    function: Callable[..., NDArray[Any]], tree: Node, schema: Schema, sources: dict[str, Source]
) -> Any:
    lookups = Lookups(names_of(tree), schema, sources)
    arrays = arrays_of(lookups.variables, schema)
    work = partial(_on_block, function, lookups, tuple(arrays))
    if not any(isinstance(array, da.Array) for array in arrays.values()):
        return work(*arrays.values())
    like = work(*(np.empty((0, *array.shape[1:]), array.dtype) for array in arrays.values()))
    indexed: list[Any] = []
    for number, array in enumerate(arrays.values()):
        indexed += [da.asarray(array), ("row", str(number))[: array.ndim]]
    axes = ("row", "column")[: like.ndim]
    new_axes = dict(zip(axes[1:], like.shape[1:], strict=True))
    return da.blockwise(work, axes, *indexed, new_axes=new_axes, concatenate=True, meta=like)


def _on_block(
    function: Callable[..., NDArray[Any]], lookups: Lookups, keys: tuple[str, ...], *chunks: Any
) -> NDArray[Any]:
    arrays: Arrays = dict(zip(keys, chunks, strict=True))
    return function(lookups.on(arrays))
