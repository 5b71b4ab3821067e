"""One row in full: its measurements, and the prototype of its node."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from armillary.analysis.atlas import Atlas
from armillary.analysis.places.spaces import NODE
from armillary.analysis.rows.table import Table
from armillary.catalogue.block import Block
from armillary.errors import ArmillaryError


class Inspection(NamedTuple):
    node: int | None
    scaled: Block  # of one row
    prototype: NDArray[np.float64]  # scaled; NaN if the row has no node

    @property
    def limits(self) -> NDArray[Any]:
        flags = self.scaled.limits
        return np.zeros(len(self.prototype), np.int8) if flags is None else flags[0]

    @property
    def errors(self) -> NDArray[Any]:
        errors = self.scaled.errors
        return np.zeros(len(self.prototype)) if errors is None else errors[0]

    def in_units(self, atlas: Atlas) -> tuple[NDArray[Any], NDArray[Any]]:
        """Values and errors as the catalogue has them. Errors follow the slope of a transform."""
        step, vectors = 1e-4, atlas.vectors
        around = self.scaled.values[0] + step * np.outer([0, -1, 1], self.errors)
        values, below, above = vectors.features.untransform(vectors.scaling.restore(around))
        return values, abs(above - below) / (2 * step)


def check_row(table: Table, row: int) -> None:
    if not (isinstance(row, int | np.integer) and 0 <= row < table.n_rows):
        raise ArmillaryError(f"There is no row {row}. Rows count from 0 to {table.n_rows - 1:,}.")


def inspect(atlas: Atlas, table: Table, row: int) -> Inspection:
    check_row(table, row)

    def look() -> Inspection:
        measured = atlas.vectors.of_row(row)
        node = -1 if atlas.model is None else int(table.numbers(NODE)[row])
        prototype = (
            atlas.prototypes[node] if node >= 0 else np.full(measured.values.shape[1], np.nan)
        )
        scaled = atlas.vectors.scaling.apply(measured, np.float64)
        return Inspection(node if node >= 0 else None, scaled, prototype)

    return table.fact(("inspection", row), look)
