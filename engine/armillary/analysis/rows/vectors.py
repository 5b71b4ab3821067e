"""Rows as vectors of features: for curves, tours and the search for like rows."""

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
from armillary.fitting.blocks import Blocks, Part


class Sample(NamedTuple):
    rows: NDArray[np.int64]
    values: NDArray[np.float32]  # (row, feature), scaled; a limit stands at its bound
    codes: NDArray[np.uint16]


class Vectors:
    """Features as the model sees them, held in half precision.

    Of a long table, only one row in `stride` is held.
    `reading` is what `project` was told about the catalogue.
    """

    def __init__(
        self, table: Table, features: Features, scaling: Scaling, reading: Mapping[str, Any]
    ) -> None:
        self.table, self.features, self.scaling = table, features, scaling
        self.names, self._reading = features.names, {key: v for key, v in reading.items() if v}
        self.stride = table.stride(8 + 2 * len(features))

    def column(self, name: str) -> da.Array:
        """One feature of all rows, unscaled."""
        return self.table.fact(("feature", name), partial(self._column, name))

    def _column(self, name: str) -> da.Array:
        items = tuple(item for item in self.features.items if item.name == name)
        if not items:
            raise ArmillaryError(f"The map has no feature {name!r}.")
        by_name = not (self.features.array_width or self._reading)
        alone = replace(self.features, items=items) if by_name else self.features
        pick = partial(_pick, alone.names.index(name))
        return self._blocks(self.table.dataset, alone).per_row(pick, like={"": np.empty(0)})[""]

    def blocks(self) -> Blocks[Block]:
        """All rows, unscaled."""
        return self._blocks(self.table.dataset, self.features)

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
        return self.table.pinned("vectors", lambda: [*map(self._joined, self.lazy(self.stride))])

    def lazy(self, stride: int = 1) -> list[da.Array]:
        """Of one row in `stride`, the positions in the catalogue and the values."""
        like = {"": np.empty((0, len(self.names)), np.float16)}
        positions = self._thinned(da.arange(self.table.n_rows, chunks=(self.table.stored,)), stride)
        pick = partial(_thin_part, stride) if stride > 1 else None
        blocks = replace(
            self._blocks(self.table.dataset, self.features, pick), sizes=positions.chunks[0]
        )
        return [positions, blocks.per_row(partial(_halved, self.scaling), like=like)[""]]

    def _blocks(self, dataset: xr.Dataset, features: Features, pick: Any = None) -> Blocks[Block]:
        rules = dict(self._reading)
        names = {key: rules.pop(key, None) for key in ("columns", "absent")}
        overrides = FeatureOptions(**rules) if rules else None
        if (model := model_of(self.table.dataset)) is not None and "reduction" not in model.attrs:
            # A result, such as `distance`, may have taken the name of a feature's column.
            taken = [name for name in features.sources if PREFIX + name in dataset]
            dataset = dataset.assign({name: dataset[PREFIX + name] for name in taken})
        return read(accept(dataset), features, force=True, overrides=overrides, pick=pick, **names)

    def thinned(self, array: da.Array) -> da.Array:
        """A column's values in the rows that are held."""
        if self.stride == 1:
            return self.table.aligned(array)
        return self._joined(self._thinned(array.rechunk((self.table.stored,)), self.stride))

    def _thinned(self, column: da.Array, stride: int) -> da.Array:
        stored = self.table.stored
        return da.map_blocks(
            partial(_thin, stride),
            da.from_array(np.cumsum([0, *stored[:-1]]), chunks=1),
            column,
            chunks=(tuple(-(-size // stride) for size in stored),),
            meta=column._meta,
        )

    def _joined(self, thinned: da.Array) -> da.Array:
        """From a chunk for each stored block, to one for each of the table's."""
        ends, wanted = (np.cumsum([0, *sizes]) for sizes in (self.table.stored, self.table.chunks))
        cuts = np.cumsum([0, *thinned.chunks[0]])[np.searchsorted(ends, wanted)]
        return thinned.rechunk({0: tuple(np.diff(cuts).tolist())}, method="tasks")


def _pick(index: int, block: Block) -> dict[str, Any]:
    return {"": block.values[:, index].astype(np.float64)}


def _listed(block: Block) -> list[Block]:
    return [block] if len(block) else []


def _halved(scaling: Scaling, block: Block) -> dict[str, Any]:
    return {"": np.clip(scaling.apply(block).values, -6e4, 6e4).astype(np.float16)}


def _thin(stride: int, start: NDArray[Any], values: NDArray[Any]) -> NDArray[Any]:
    return values[one_in(stride, int(start[0]), len(values))]


def _thin_part(stride: int, part: Part) -> Part:
    first_row, columns = part
    rows = one_in(stride, first_row, next(iter(columns.values())).shape[0])
    return Part(first_row, {name: values[rows] for name, values in columns.items()})


def _draw(
    size: int, first_row: int, rows: Any, values: Any, mask: Any, codes: Any
) -> list[tuple[int, Sample]]:
    """How many rows could be drawn, and some of them in random order."""
    chosen = np.arange(len(rows)) if mask is None else np.flatnonzero(mask[rows - first_row])
    drawn = np.random.default_rng(first_row).choice(chosen, min(size, len(chosen)), replace=False)
    found = np.zeros(len(drawn), np.uint16) if codes is None else codes[rows[drawn] - first_row]
    return [(len(chosen), Sample(rows[drawn], values[drawn].astype(np.float32), found))]
