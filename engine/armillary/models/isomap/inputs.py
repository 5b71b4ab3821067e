"""The two inputs of Isomap: a matrix of distances, or rows whose missing values are filled in."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import xarray as xr

from armillary.errors import ArmillaryError
from armillary.estimators.inputs import Input
from armillary.estimators.training_data import TrainingData
from armillary.models.linear.em import fit_subspaces
from armillary.models.linear.subspaces import Subspaces, infer
from armillary.parallel.block import Block
from armillary.stats.moments import Floats
from armillary.store.sparse import csr_blocks

MAX_ROWS = 10_000
TOLERANCE = 1e-5  # of the greatest distance
NO_ERRORS = "Isomap cannot use errors or limits of distances. Leave them out."
COMPLETION_ROWS, MAX_COMPONENTS = 5000, 10
STEPS_FOR_WHOLE_ROWS = 3  # EM starts on the principal axes, which are nearly the solution

_DIMENSIONS = {
    "shares": ("subspace",),
    "means": ("subspace", "feature"),
    "loadings": ("subspace", "feature", "factor"),
    "variances": ("subspace",),
}


def check_size(n_rows: int) -> None:
    if n_rows > MAX_ROWS:
        raise ArmillaryError(
            f"A distance matrix has at most {MAX_ROWS:,} rows, not {n_rows:,}. Pass features."
        )


def with_gaps(table: Input, *, own: bool = False) -> Input:
    """Treat what a sparse matrix does not store as missing. With `own`, its diagonal is 0."""
    variables = dict(table.schema.variables)
    for name, variable in variables.items():
        held = table.dataset.variables.get(name or "X")
        if held is not None and "csr" in held.encoding:
            dense = csr_blocks(held).map_blocks(_stored, own, meta=np.empty((0, 0)))
            variables[name] = variable._replace(data=dense)
    catalogue = None if table.catalogue is None else table.catalogue.drop_encoding()
    return replace(table, schema=replace(table.schema, variables=variables), catalogue=catalogue)


def _stored(rows: Any, own: bool, block_info: Any = None) -> Any:
    entries, dense = rows.tocoo(), np.full(rows.shape, np.nan)
    if own:
        first_row = block_info[0]["array-location"][0][0]
        np.fill_diagonal(dense[:, first_row:], 0)
    dense[entries.row, entries.col] = entries.data
    return dense


def distance_matrix(data: TrainingData, name: str) -> Block:
    """Validate and return the whole scaled matrix. A missing distance is taken from its mirror."""
    if data.n_usable != len(data.features):
        raise ArmillaryError(
            f"A distance matrix is square, but {name} has {data.n_usable:,} usable rows and "
            f"{len(data.features):,} columns. Give a column for each row, in the same order."
        )
    block = Block.concatenate(list(data.blocks))
    if block.errors is not None or block.limits is not None:
        raise ArmillaryError(NO_ERRORS)
    matrix, unit = block.values, data.scaling.scale[0]
    matrix += data.scaling.center / unit
    slack = TOLERANCE * np.nanmax(abs(matrix))

    def entry(row: int, column: int) -> str:
        value = matrix[row, column] * (abs(matrix[row, column]) > slack)
        return f"row {row + 1} has {value * unit + 0:.4g} in column {column + 1}"

    if (wrong := matrix < -slack).any():
        where = entry(*divmod(int(wrong.argmax()), len(matrix)))
        raise ArmillaryError(f"Negative values in data: in {name}, {where}. Give distances.")
    if (wrong := matrix.diagonal() > slack).any():
        where = entry(*[int(wrong.argmax())] * 2)
        raise ArmillaryError(
            f"A distance matrix has 0 on its diagonal, but in {name}, {where}. If these are "
            "similarities, turn them into distances."
        )
    if (wrong := matrix - matrix.T > slack).any():
        row, column = divmod(int(wrong.argmax()), len(matrix))
        raise ArmillaryError(
            f"{name} is not symmetric: {entry(row, column)}, and {entry(column, row)}. Take its "
            "mean with its transpose, or leave one half blank."
        )
    if np.count_nonzero(matrix <= slack) - len(matrix) > matrix.size / 2:
        raise ArmillaryError(
            f"Most distances in {name} are 0, as in a sparse matrix. Write unknown ones as NaN."
        )
    matrix = np.fmin(matrix, matrix.T)
    np.fill_diagonal(matrix, 0)
    return Block(matrix, weights=block.weights)


@dataclass(frozen=True)
class Completion:
    """Fills in missing values and removes measurement errors, with a probabilistic PCA."""

    subspace: Subspaces

    @classmethod
    def of(cls, sample: Block, rng: np.random.Generator) -> Self:
        """Fit to a sample. Limits count as values, because dropping them would hide a tail."""
        rows = Block(sample.values, sample.errors, None, sample.weights)[:COMPLETION_ROWS]
        size = min(rows.values.shape[1] - 1, len(rows) // 4, MAX_COMPONENTS)
        fit = partial(fit_subspaces, rows, 1, max(size, 1), rng)
        is_whole = rows.errors is None and not np.isnan(rows.values).any()
        return cls(fit(max_iter=STEPS_FOR_WHOLE_ROWS) if is_whole else fit())

    def rows(self, block: Block) -> Floats:
        """Return each value's posterior mean, moved to the allowed side of any limit."""
        values, limits = block.values.astype(np.float64), block.limits
        known = values if limits is None else np.where(limits, np.nan, values)
        if block.errors is None and not np.isnan(known).any():
            return values
        filled = infer(Block(known, block.errors), self.subspace, fill=True).filled
        if limits is None:
            return filled
        return np.where((filled - values) * limits < 0, values, filled)

    def to_dataset(self) -> xr.Dataset:
        return xr.Dataset({key: (d, getattr(self.subspace, key)) for key, d in _DIMENSIONS.items()})

    @classmethod
    def from_dataset(cls, dataset: xr.Dataset) -> Self:
        return cls(Subspaces(**{key: dataset[key].values for key in _DIMENSIONS}))
