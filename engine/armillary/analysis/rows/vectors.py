"""Rows as vectors of features: for curves, tours and the search for like rows."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
import xarray as xr
from numpy.typing import NDArray

from armillary.analysis.rows.table import Table, one_in
from armillary.catalogue.block import Block
from armillary.catalogue.features import FeatureOptions, Features
from armillary.catalogue.projection import PREFIX, model_of
from armillary.errors import ArmillaryError
from armillary.estimators.inputs import accept
from armillary.estimators.reading import read
from armillary.estimators.scaling import Scaling
from armillary.fitting.blocks import Blocks

WHOLE_SHARE, SAMPLE_SHARE = 0.25, 0.04  # of the memory; a long table needs the rest for its map


class Sample(NamedTuple):
    rows: NDArray[np.int64]
    values: NDArray[np.float32]  # (row, feature), scaled; a limit stands at its bound
    codes: NDArray[np.uint16]


class Vectors:
    """Features as the model sees them, held in half precision.

    If they would take over a quarter of the table's memory, only one row in `stride` is held.
    `reading` is what `project` was told about the catalogue.
    """

    def __init__(
        self, table: Table, features: Features, scaling: Scaling, reading: Mapping[str, Any]
    ) -> None:
        self.table, self.features, self.scaling = table, features, scaling
        self.names, self._reading = features.names, {key: v for key, v in reading.items() if v}
        n_bytes = table.n_rows * (8 + 2 * len(features))
        share = n_bytes / table.memory.budget
        self.stride = 1 if share <= WHOLE_SHARE else math.ceil(share / SAMPLE_SHARE)

    def column(self, name: str) -> da.Array:
        """One feature of all rows, unscaled."""
        items = tuple(item for item in self.features.items if item.name == name)
        if not items:
            raise ArmillaryError(f"The map has no feature {name!r}.")
        by_name = not (self.features.array_width or self._reading)
        alone = replace(self.features, items=items) if by_name else self.features
        pick = partial(_pick, alone.names.index(name))
        return self._blocks(self.table.dataset, alone).per_row(pick, like={"": np.empty(0)})[""]

    def of_row(self, row: int) -> Block:
        """One row, unscaled, with its errors and limits."""
        blocks = self._blocks(self.table.dataset.isel(row=slice(row, row + 1)), self.features)
        return blocks.reduce(_listed)[0]

    def sample(self, mask: da.Array | None, codes: da.Array | None, size: int) -> Sample:
        """About `size` of the rows in `mask`, at random, with their colour codes."""
        parts = self.table.reduce(_draw, [*self.held, mask, codes], size)
        share = min(size / max(sum(count for count, _ in parts), 1), 1)
        kept = [[array[: round(share * count)] for array in drawn] for count, drawn in parts]
        return Sample(*map(np.concatenate, zip(*kept, strict=True)))

    @property
    def held(self) -> list[da.Array]:
        """Of `lazy`, the rows that are kept in memory."""
        return self.table.memory.pinned("vectors", lambda: [*map(self.thinned, self.lazy())])

    def lazy(self) -> list[da.Array]:
        """All rows' positions in the catalogue, and their values."""
        like = {"": np.empty((0, len(self.names)), np.float16)}
        blocks = self._blocks(self.table.dataset, self.features)
        values = blocks.per_row(partial(_halved, self.scaling), like=like)[""]
        return [da.arange(self.table.n_rows, chunks=(self.table.stored,)), values]

    def _blocks(self, dataset: xr.Dataset, features: Features) -> Blocks[Block]:
        rules = dict(self._reading)
        names = {key: rules.pop(key, None) for key in ("columns", "absent")}
        overrides = FeatureOptions(**rules) if rules else None
        if (model := model_of(self.table.dataset)) is not None and "reduction" not in model.attrs:
            # A result, such as `distance`, may have taken the name of a feature's column.
            taken = [name for name in features.sources if PREFIX + name in dataset]
            dataset = dataset.assign({name: dataset[PREFIX + name] for name in taken})
        return read(accept(dataset), features, force=True, overrides=overrides, **names)

    def thinned(self, array: da.Array) -> da.Array:
        """One row in `stride` of each stored block, with a chunk for each of the table's."""
        stored = np.array(self.table.stored)
        ends, held = np.cumsum([0, *stored]), -(-stored // self.stride)
        axes = tuple(range(array.ndim))
        thinned = da.blockwise(
            partial(_thin, self.stride),
            axes,
            *(da.from_array(ends[:-1], chunks=1), (0,)),
            *(da.asarray(array).rechunk({0: self.table.stored}), axes),
            align_arrays=False,
            adjust_chunks={0: tuple(held.tolist())},
            meta=np.empty((0,) * array.ndim, array.dtype),
        )
        cuts = np.cumsum([0, *held])[np.searchsorted(ends, np.cumsum([0, *self.table.chunks]))]
        return thinned.rechunk({0: tuple(np.diff(cuts).tolist())}, method="tasks")


def _pick(index: int, block: Block) -> dict[str, Any]:
    return {"": block.values[:, index].astype(np.float64)}


def _listed(block: Block) -> list[Block]:
    return [block] if len(block) else []


def _halved(scaling: Scaling, block: Block) -> dict[str, Any]:
    return {"": np.clip(scaling.apply(block).values, -6e4, 6e4).astype(np.float16)}


def _thin(stride: int, start: NDArray[Any], values: NDArray[Any]) -> NDArray[Any]:
    return values[one_in(stride, int(start[0]), len(values))]


def _draw(
    size: int, first_row: int, rows: Any, values: Any, mask: Any, codes: Any
) -> list[tuple[int, Sample]]:
    """How many rows could be drawn, and some of them in random order."""
    chosen = np.arange(len(rows)) if mask is None else np.flatnonzero(mask[rows - first_row])
    drawn = np.random.default_rng(first_row).choice(chosen, min(size, len(chosen)), replace=False)
    found = np.zeros(len(drawn), np.uint16) if codes is None else codes[rows[drawn] - first_row]
    return [(len(chosen), Sample(rows[drawn], values[drawn].astype(np.float32), found))]
