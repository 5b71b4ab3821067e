"""Categorical columns: the labels and counts of their classes, and an integer code for each row."""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from armillary.errors import ArmillaryError

MAX_CLASSES = 5000
MISSING = "(missing)"


class Categories(NamedTuple):
    """The classes of a column in their natural order, with the missing value last."""

    labels: tuple[str, ...]
    counts: tuple[int, ...]


def count_values(column: str, values: NDArray[Any]) -> Counter[Any]:
    """How often each value of a block occurs. None stands for a missing one."""
    codes, found = factorized(values)
    check_few(column, len(found))
    counts: Counter[Any] = Counter()
    for value, count in zip(found, np.bincount(codes, minlength=len(found)).tolist(), strict=True):
        counts[value] += count
    return +counts


def check_few(column: str, n_values: int) -> None:
    if n_values > MAX_CLASSES + 1:
        raise ArmillaryError(
            f"{column!r} has more than {MAX_CLASSES:,} different values, too many for classes. "
            "Choose another column, or give it to `summarize` with --per."
        )


def from_counts(column: str, counts: Counter[Any]) -> Categories:
    """The classes of a column, from the sum of `count_values` over its blocks."""
    check_few(column, len(counts))
    values = [*sorted(set(counts) - {None}), *({None} & set(counts))]
    return Categories(tuple(map(_label, values)), tuple(counts[value] for value in values))


def encode(labels: tuple[str, ...], values: NDArray[Any]) -> NDArray[np.uint16]:
    """Each row's position in `labels`."""
    codes, found = factorized(values)
    position = {label: index for index, label in enumerate(labels)}
    return np.array([position.get(_label(value), 0) for value in found], np.uint16)[codes]


def factorized(values: NDArray[Any]) -> tuple[NDArray[np.intp], list[Any]]:
    """Each row's index into a list of the distinct values. None comes first, for missing ones."""
    codes, found = pd.factorize(values.astype(object) if values.dtype.kind == "T" else values)
    codes += 1
    return codes, [None, *(None if value == "" else value for value in found.tolist())]


def _label(value: Any) -> str:
    if value is None:
        return MISSING
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)
