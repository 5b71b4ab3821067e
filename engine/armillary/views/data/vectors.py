"""Rows as vectors of features, for curves, tours and the profile of one row."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple
from uuid import uuid4

import dask.array as da
import numpy as np
import xarray as xr
from dask.utils import parse_bytes
from numpy.typing import NDArray

from armillary.analysis.projection import Projection, only_rows
from armillary.errors import ArmillaryError
from armillary.estimators.inputs import accept
from armillary.estimators.new_data import read
from armillary.estimators.scaling import Scaling
from armillary.features import FeatureOptions, Features
from armillary.features.definition import Feature
from armillary.features.expression import Column, names_of
from armillary.features.projected import Adaptation
from armillary.parallel.block import Block
from armillary.parallel.blocks import Blocks, Part
from armillary.parallel.lazy import lazy_column
from armillary.stats.sampling import MAX_KEY, KeyedSample, Keys, keys_of, lowest
from armillary.views.data.cache import LOCAL_BUDGET
from armillary.views.data.table import Table

MIN_DRAWN = 500
POOL_ROWS, POOL_SHARE = 10**6, 0.1  # of the memory; a long table needs the rest for its map
SMALL_POOL_ROWS = 10_000  # for a table that holds no columns


class VectorSample(NamedTuple):
    rows: NDArray[np.int64]  # positions in the catalogue, in rising order
    values: NDArray[np.float32]  # (row, feature), scaled; a limit stands at its bound
    codes: NDArray[Any]  # of the column that colours the rows


class Vectors:
    """The features of a projection, as its model sees them.

    Samples are drawn from a pool that is kept in half precision. It holds the rows with the lowest
    sampling keys: about one in `stride`. A selection with too few of those is read from the store.
    """

    def __init__(self, table: Table, projection: Projection) -> None:
        self.table, self._projection = table, projection
        self.features, self.scaling = projection.space
        self.names = self.features.names
        self.stride = max(table.n_rows // SMALL_POOL_ROWS, 1)
        if budget := min(table.memory.budget, parse_bytes(LOCAL_BUDGET)):
            share = table.n_rows * (16 + 2 * len(self.names)) / budget
            self.stride = max(math.ceil(share / POOL_SHARE), table.n_rows // POOL_ROWS)

    def columns(self, names: Sequence[str]) -> list[da.Array]:
        """Some features of all rows, unscaled. Those asked for together are read together."""
        if unknown := [name for name in names if name not in self.names]:
            raise ArmillaryError(f"The map has no feature {unknown[0]!r}.")

        def read_together() -> list[da.Array]:
            items = tuple(item for item in self.features.items if item.name in names)
            by_name = not (self.features.array_width or any(self._input[1].values()))
            some = replace(self.features, items=items) if by_name else self.features
            pick = partial(_pick, {name: some.names.index(name) for name in names})
            found = self._blocks(some).per_row(pick, like=dict.fromkeys(names, np.empty(0)))
            return [found[name] for name in names]

        return self.table.fact(("features", *names), read_together)

    def in_units(self, scaled: NDArray[Any], precision: float = 1e-6) -> NDArray[np.float64]:
        """Scaled values (..., feature) as the catalogue has them.

        Adding the centre back leaves a zero wrong by the centre times the values' `precision`.
        """
        values = self.scaling.restore(scaled)
        is_zero = abs(values) <= precision * abs(self.scaling.center)
        return self.features.untransform(np.where(is_zero, 0, values))

    def unit(self, feature: int) -> str:
        """The unit of a feature before its transform."""
        item = self.features.items[feature]
        return replace(self.features, items=(item._replace(transform=""),)).units[0]

    def is_expression(self, feature: int) -> bool:
        """Whether a feature's name gives its values here too, as no column has been renamed."""
        (dataset, options), projection = self._input, self._projection
        renamed = Adaptation.of(options).translation(self.features, projection.schema, [])
        is_reduced = dataset.attrs.get("results") is not None
        return all(
            name in projection.schema.addresses
            and name not in renamed
            and (is_reduced or projection.catalogue_column(name) == name)
            for name in names_of(self.features.items[feature].tree)
        )

    def of_row(self, row: int) -> Block:
        """One row, unscaled, with its errors and limits."""
        return self._at(np.array([row]))

    def inputs_of(self, row: int) -> Block:
        """As `of_row`, for the columns that the features are made from."""
        items = tuple(Feature(source.name, Column(source.name)) for source in self.features.inputs)
        return self._at(np.array([row]), replace(self.features, items=items)).dense()

    def sample(self, mask: da.Array | None, codes: da.Array | None, size: int) -> VectorSample:
        """Up to `size` of the rows in `mask`, at random, with their values of `codes`."""
        rows, keys, pool = self._pool
        among = (
            np.arange(len(rows)) if mask is None else values_at(self.table, mask, rows).nonzero()[0]
        )
        if mask is None or self.stride == 1 or len(among) >= min(size, MIN_DRAWN):
            chosen = among[lowest(keys[among], size)[0]]
            rows, values = rows[chosen], pool[chosen]
        else:
            rows = np.sort(sample_rows(self.table, mask, size))
            values = self.scaling.apply(self._at(rows)).values
        found = (
            np.zeros(len(rows), np.uint16) if codes is None else values_at(self.table, codes, rows)
        )
        return VectorSample(rows, values.astype(np.float32), found)

    def _at(self, rows: NDArray[np.int64], features: Features | None = None) -> Block:
        """Rows in rising order. Only the stored blocks that hold them are read."""
        blocks = self._blocks(features or self.features, partial(only_rows, rows))
        return Block.concatenate(blocks.take(self.table.blocks_with(rows)))

    @cached_property
    def _pool(self) -> tuple[NDArray[np.int64], Keys, NDArray[np.float16]]:
        pick = partial(_pooled, self.stride)
        numbers = lazy_column(np.arange, self.table.stored, np.empty(0, np.int64), uuid4().hex)
        places = Blocks.of({"row": numbers}).reduce(_pool_places, self.stride)
        rows, keys = map(np.concatenate, zip(*places, strict=True))
        blocks = self._blocks(self.features, pick if self.stride > 1 else None)
        values = np.concatenate(blocks.reduce(_halved, self.scaling))
        self.table.memory.reserve(rows.nbytes + keys.nbytes + values.nbytes)
        return rows, keys, values

    @cached_property
    def _input(self) -> tuple[xr.Dataset, dict[str, Any]]:
        dataset, options = self._projection.space_input
        if self.table.missing:
            earlier = FeatureOptions(missing=options.get("missing")).rules("missing")
            options = options | {"missing": [*(rule.text for rule in earlier), *self.table.missing]}
        return self.table.chunked(dataset), options

    def _blocks(self, features: Features, pick: Any = None) -> Blocks[Block]:
        """A block for each stored one. `pick` chooses its rows before their features are made."""
        dataset, options = self._input
        adaptation = Adaptation.of(options)._asdict()
        return read(
            accept(dataset), features, force=True, pick=pick, is_validated=True, **adaptation
        )


def sample_rows(table: Table, mask: da.Array, size: int) -> NDArray[np.int64]:
    """The positions of up to `size` of the rows in `mask`, in random order."""
    return table.reduce(_draw, [mask], size).winners()


def sample_columns(
    table: Table, mask: da.Array | None, columns: Sequence[da.Array], size: int
) -> tuple[NDArray[Any], ...]:
    """Some of the table's arrays at up to `size` of the rows in `mask`, in random order."""
    return table.reduce(_draw_columns, [mask, *columns], size).winners()


def values_at(table: Table, column: da.Array, rows: NDArray[np.int64]) -> NDArray[Any]:
    """The values of one of the table's arrays at some rows, which must be in rising order."""
    return np.concatenate(table.reduce(_take, [column], rows))


def _take(rows: NDArray[np.int64], first_row: int, values: NDArray[Any]) -> list[NDArray[Any]]:
    start, stop = np.searchsorted(rows, [first_row, first_row + len(values)])
    return [values[rows[start:stop] - first_row]]


def _pick(positions: Mapping[str, int], block: Block) -> dict[str, Any]:
    return {name: block.values[:, at].astype(np.float64) for name, at in positions.items()}


def _pooled(stride: int, part: Part) -> Part:
    keys = keys_of(part.first_row, next(iter(part.columns.values())).shape[0], 0)
    return only_rows(part.first_row + np.flatnonzero(keys <= MAX_KEY // stride), part)


def _pool_places(stride: int, part: Part) -> list[tuple[Any, ...]]:
    keys = keys_of(part.first_row, len(part.columns["row"]), 0)
    is_pooled = keys <= MAX_KEY // stride
    return [(part.columns["row"][is_pooled], keys[is_pooled])]


def _halved(scaling: Scaling, block: Block) -> list[NDArray[np.float16]]:
    return [np.clip(scaling.apply(block).values, -6e4, 6e4).astype(np.float16)]


def _draw(size: int, first_row: int, mask: NDArray[np.bool_]) -> KeyedSample:
    selected = np.flatnonzero(mask)
    return KeyedSample.of(size, keys_of(first_row, len(mask), 0)[selected], first_row + selected)


def _draw_columns(size: int, first_row: int, mask: Any, *columns: NDArray[Any]) -> KeyedSample:
    keys = keys_of(first_row, len(columns[0]), 0)
    return KeyedSample.of(size, keys, columns, None if mask is None else np.flatnonzero(mask))
