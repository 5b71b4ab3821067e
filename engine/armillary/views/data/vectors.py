"""Rows as vectors of features: for curves, tours and a row's profile."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import dask
import dask.array as da
import numpy as np
import xarray as xr
from numpy.typing import NDArray

from armillary.errors import ArmillaryError
from armillary.estimators.inputs import accept
from armillary.estimators.new_data import read
from armillary.estimators.scaling import Scaling
from armillary.features import Features
from armillary.features.projected import PREFIX, Adaptation
from armillary.io.projections import model_of
from armillary.parallel.block import Block
from armillary.parallel.blocks import Blocks, Part
from armillary.views.data.table import Table, one_in

MIN_DRAWN = 500


class Sample(NamedTuple):
    rows: NDArray[np.int64]
    values: NDArray[np.float32]  # (row, feature), scaled; a limit stands at its bound
    codes: NDArray[np.uint16]


class Vectors:
    """Features as the model sees them, held in half precision.

    Of a long table, only one row in `stride` is held. A selection that has too few of those is
    read from the catalogue.
    `reading` is what `project` was told about the catalogue.
    """

    def __init__(
        self, table: Table, features: Features, scaling: Scaling, reading: Mapping[str, Any]
    ) -> None:
        self.table, self.features, self.scaling = table, features, scaling
        self.names, self._reading = features.names, {key: v for key, v in reading.items() if v}
        self.stride = table.stride(8 + 2 * len(features))

    def columns(self, names: Sequence[str]) -> list[da.Array]:
        """Some features of all rows, unscaled. Those asked for together are read together."""
        if strangers := [name for name in names if name not in self.names]:
            raise ArmillaryError(f"The map has no feature {strangers[0]!r}.")

        def read_together() -> list[da.Array]:
            items = tuple(item for item in self.features.items if item.name in names)
            by_name = not (self.features.array_width or self._reading)
            some = replace(self.features, items=items) if by_name else self.features
            pick = partial(_pick, {name: some.names.index(name) for name in names})
            found = self._blocks(some).per_row(pick, like=dict.fromkeys(names, np.empty(0)))
            return [found[name] for name in names]

        return self.table.fact(("features", *names), read_together)

    def blocks(self) -> Blocks[Block]:
        """All rows, unscaled."""
        return self.table.fact(
            "feature blocks", partial(self._read, self.table.given, self.features)
        )

    def of_row(self, row: int) -> Block:
        """One row, unscaled, with its errors and limits."""
        return self._at(np.array([row]))[0]

    def sample(self, mask: da.Array | None, codes: da.Array | None, size: int) -> Sample:
        """Up to `size` of the rows in `mask`, at random, with their colour codes."""
        held = self.table.pinned("vectors", self._thinned)
        sample = _joined(self.table.reduce(_draw, [*held, mask, codes], size), size)
        if self.stride == 1 or mask is None or len(sample.rows) >= min(size, MIN_DRAWN):
            return sample
        rows, _, found = _joined(self.table.reduce(_draw_unread, [mask, codes], size), size)
        order = np.argsort(rows)
        values = [self.scaling.apply(block).values for block in self._at(rows[order])]
        return Sample(rows[order], np.concatenate([sample.values[:0], *values]), found[order])

    def _at(self, rows: NDArray[np.int64]) -> list[Block]:
        """Sorted rows, in a Block for each stored one that holds any. No other is read."""
        blocks = self._blocks(self.features, partial(_picked, partial(_among, rows)))
        lazy = blocks.per_row(_unnamed, like={"": np.empty(0, object)})[""].to_delayed()
        return list(dask.compute(*lazy[np.unique(self.table.places_of(rows)[0])]))

    def _thinned(self) -> list[da.Array]:
        """Of one row in `stride`, the positions in the catalogue and the scaled values."""
        stored, stride = self.table.stored, self.stride
        sizes = tuple(-(-size // stride) for size in stored)
        positions = da.arange(self.table.n_rows, chunks=(stored,)).map_blocks(
            partial(_thin, stride), chunks=(sizes,), meta=np.empty(0, np.int64)
        )
        pick = partial(_picked, partial(one_in, stride)) if stride > 1 else None
        blocks = self._blocks(self.features, pick)
        like = {"": np.empty((0, len(self.names)), np.float16)}
        values = replace(blocks, sizes=sizes).per_row(_halved, self.scaling, like=like)[""]
        ends, wanted = (np.cumsum([0, *chunks]) for chunks in (stored, self.table.chunks))
        joined = tuple(np.diff(np.cumsum([0, *sizes])[np.searchsorted(ends, wanted)]).tolist())
        return [array.rechunk({0: joined}, method="tasks") for array in (positions, values)]

    def _blocks(self, features: Features, pick: Any = None) -> Blocks[Block]:
        """One for each stored block."""
        return self._read(self.table.dataset, features, pick)

    def _read(self, dataset: xr.Dataset, features: Features, pick: Any = None) -> Blocks[Block]:
        # A result, such as `distance`, may have taken the name of a feature's column.
        taken = [name for name in features.sources if PREFIX + name in dataset]
        if taken and (model := model_of(dataset)) is not None and "reduction" not in model.attrs:
            dataset = dataset.assign({name: dataset[PREFIX + name] for name in taken})
        return read(
            accept(dataset),
            features,
            force=True,
            pick=pick,
            is_screened=True,
            **Adaptation.of(self._reading)._asdict(),
        )


def _pick(positions: Mapping[str, int], block: Block) -> dict[str, Any]:
    return {name: block.values[:, at].astype(np.float64) for name, at in positions.items()}


def _unnamed(block: Block) -> dict[str, Block]:
    return {"": block}


def _halved(scaling: Scaling, block: Block) -> dict[str, Any]:
    return {"": np.clip(scaling.apply(block).values, -6e4, 6e4).astype(np.float16)}


def _thin(stride: int, positions: NDArray[Any]) -> NDArray[Any]:
    return positions[one_in(stride, int(positions[0]) if len(positions) else 0, len(positions))]


def _picked(choose: Callable[[int, int], NDArray[np.int64]], part: Part) -> Part:
    first_row, columns = part
    rows = choose(first_row, next(iter(columns.values())).shape[0])
    return Part(first_row, {name: values[rows] for name, values in columns.items()})


def _among(rows: NDArray[np.int64], first_row: int, n_rows: int) -> NDArray[np.int64]:
    return rows[(rows >= first_row) & (rows < first_row + n_rows)] - first_row


def _joined(parts: list[tuple[int, Sample]], size: int) -> Sample:
    """From each part in proportion to the rows that it could have given."""
    ends = np.cumsum([0, *(count for count, _ in parts)])
    quotas = np.diff(ends * min(size, ends[-1]) // max(ends[-1], 1))
    kept = [[a[:quota] for a in drawn] for quota, (_, drawn) in zip(quotas, parts, strict=True)]
    return Sample(*map(np.concatenate, zip(*kept, strict=True)))


def _draw_unread(size: int, first_row: int, mask: Any, codes: Any) -> list[tuple[int, Sample]]:
    rows = first_row + np.flatnonzero(mask)
    return _draw(size, first_row, rows, np.empty((len(rows), 0)), None, codes)


def _draw(
    size: int, first_row: int, rows: Any, values: Any, mask: Any, codes: Any
) -> list[tuple[int, Sample]]:
    """How many rows could be drawn, and some of them in random order."""
    chosen = np.arange(len(rows)) if mask is None else np.flatnonzero(mask[rows - first_row])
    drawn = np.random.default_rng(first_row).choice(chosen, min(size, len(chosen)), replace=False)
    found = np.zeros(len(drawn), np.uint16) if codes is None else codes[rows[drawn] - first_row]
    return [(len(chosen), Sample(rows[drawn], values[drawn].astype(np.float32), found))]
