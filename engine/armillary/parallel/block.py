"""`Block`: the arrays of values, errors, limits and weights that models and kernels work on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
from dask.sizeof import sizeof
from numpy.typing import NDArray


@dataclass(frozen=True, slots=True)
class Block:
    """Consecutive rows of features. A field is None if all its entries have the default.

    A value is observed, missing (NaN) or a limit. It is never infinite.
    """

    values: NDArray[Any]  # (row, feature), float; for a non-detection, its limit
    errors: NDArray[Any] | None = None  # (row, feature), finite standard deviations; default 0
    # (row, feature): +1 if the truth lies above the value, -1 if below, 0 (default) if measured
    limits: NDArray[np.int8] | None = None
    weights: NDArray[np.float64] | None = None  # (row,), default 1; 0 keeps a row out of a fit

    def __len__(self) -> int:
        return self.values.shape[0]

    def __getitem__(self, rows: slice | NDArray[Any]) -> Self:
        return self.converted(lambda part: part[rows, ...])

    def __sizeof__(self) -> int:
        """The bytes of host memory, by which Dask decides what to spill and what to move."""
        parts = (getattr(self, field.name) for field in fields(self))
        return sum(sizeof(part) for part in parts if not hasattr(part, "__cuda_array_interface__"))

    def converted(self, convert: Callable[[Any], Any]) -> Self:
        """The block with `convert` applied to each array that it has."""
        parts = (getattr(self, field.name) for field in fields(self))
        changed: list[Any] = [part if part is None else convert(part) for part in parts]
        return type(self)(*changed)

    def dense(self) -> Self:
        """The block with any sparse values as a dense array."""
        return self.converted(lambda part: part.toarray() if hasattr(part, "toarray") else part)

    @classmethod
    def concatenate(cls, blocks: Sequence[Self]) -> Self:
        def join(name: str, default: int) -> Any:
            parts = [getattr(block, name) for block in blocks]
            like = next((part for part in parts if part is not None), None)
            if like is None:
                return None
            return np.concatenate(
                [
                    np.full_like(like, default, shape=(len(block), *like.shape[1:]))
                    if part is None
                    else part
                    for block, part in zip(blocks, parts, strict=True)
                ]
            )

        return cls(*(join(field.name, int(field.name == "weights")) for field in fields(cls)))


def weights_of(block: Block) -> NDArray[np.float64]:
    return np.ones(len(block)) if block.weights is None else block.weights


def is_measured(block: Block) -> Any:
    """True for each value that is neither missing nor a limit."""
    present = ~np.isnan(block.values)
    return present if block.limits is None else present & (block.limits == 0)
