"""Blocks of features beside their places on several layouts."""

import logging
from functools import partial
from typing import NamedTuple

import numpy as np

from armillary.analysis.diagnosis.layouts import Layout, flat
from armillary.catalogue.block import Block
from armillary.catalogue.features.extracting import Extractor, attach, on_host
from armillary.errors import ArmillaryError
from armillary.estimators.census import usable_rows
from armillary.estimators.inputs import Table
from armillary.estimators.scaling import Scaling
from armillary.estimators.survey import Survey
from armillary.fitting.blocks import Blocks, Part
from armillary.models.geometry import Floats

MOST_FEATURES = 1000

log = logging.getLogger(__name__)


class Rows(NamedTuple):
    """The rows of a block that count, scaled, with their (row, axis) places on each layout."""

    first_row: int
    block: Block
    places: list[Floats]


def placed_blocks(table: Table, data: Survey, layouts: list[Layout]) -> Blocks[Rows]:
    if len(data.features) > MOST_FEATURES:
        raise ArmillaryError(
            f"A diagnosis takes at most {MOST_FEATURES:,} features, not {len(data.features):,}. "
            "Judge the layout against the principal components that it was made from."
        )
    features, schema = attach(data.features, table.schema, table.beside)
    extractor = Extractor(features, schema)
    keys = [[f"<layout {at}.{i}>" for i in range(len(one.axes))] for at, one in enumerate(layouts)]
    arrays = extractor.arrays(schema)
    for names, layout in zip(keys, layouts, strict=True):
        arrays |= zip(names, layout.axes, strict=True)
    return Blocks.of(arrays).map(partial(_rows, extractor, data.scaling, keys))


def _rows(extractor: Extractor, scaling: Scaling, keys: list[list[str]], part: Part) -> Rows:
    """Layouts are compared on the rows that all of them place."""
    columns = on_host(part.columns)
    block = extractor.features(columns)
    places = [np.stack([columns[key] for key in axes], 1, dtype=np.float64) for axes in keys]
    kept = usable_rows(block)
    kept = kept[np.isfinite(sum(points.sum(axis=1) for points in places)[kept])]  # type: ignore[index]
    block = block if len(kept) == len(block) else block[kept]
    return Rows(part.first_row, scaling.apply(block, np.float64), [p[kept] for p in places])


def extents_of(
    blocks: Blocks[Rows], layouts: list[Layout], data: Survey
) -> tuple[list[Floats], int]:
    """Each layout's lower and upper corner, and the number of rows."""
    found = blocks.reduce(_corners, description="Measuring")
    n_rows = sum(count for count, _ in found)
    if n_rows < 3:
        raise ArmillaryError(f"Only {n_rows} rows have values and a place on every layout.")
    if n_rows < data.n_usable:
        log.warning(f"{data.n_usable - n_rows:,} rows lack a place on a layout, and are left out.")
    corners = np.concatenate([ends for _, ends in found], axis=1)
    extents = [np.array([ends.min(axis=0), ends.max(axis=0)]) for ends in corners]
    for layout, (low, high) in zip(layouts, extents, strict=True):
        if low[0] == high[0]:
            raise ArmillaryError(f"The first axis of {layout.name} is {low[0]:g} in every row.")
    return extents, n_rows


def _corners(rows: Rows) -> list[tuple[int, Floats]]:
    if not len(rows.block):
        return []
    ends = [(points.min(axis=0), points.max(axis=0)) for points in map(flat, rows.places)]
    return [(len(rows.block), np.array(ends))]
