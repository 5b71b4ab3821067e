"""A table that is a matrix of distances between its own rows."""

import numpy as np

from armillary.catalogue.block import Block
from armillary.errors import ArmillaryError
from armillary.estimators.survey import Survey

MOST_ROWS = 10_000
TOLERANCE = 1e-5  # of the greatest distance
NO_ERRORS = "Isomap cannot use errors or limits of distances. Leave them out."


def check_size(n_rows: int) -> None:
    if n_rows > MOST_ROWS:
        raise ArmillaryError(
            f"A distance matrix has at most {MOST_ROWS:,} rows, not {n_rows:,}. Give the features."
        )


def distance_matrix(data: Survey, name: str) -> Block:
    """All of it, in scaled units. An unknown distance takes its mirror image, if that is known."""
    if data.n_usable != len(data.features):
        raise ArmillaryError(
            f"A distance matrix is square, but {name} has {data.n_usable:,} rows that count and "
            f"{len(data.features):,} columns. Give a column for each row, in the same order."
        )
    block = Block.concatenate(data.blocks.reduce(_listed))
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


def _listed(block: Block) -> list[Block]:
    return [block]
