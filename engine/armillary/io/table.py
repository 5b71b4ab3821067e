"""A table on its way in: typed fields, and pieces that can be read side by side."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xarray as xr
from numpy.typing import NDArray

from armillary.errors import ArmillaryError, preview
from armillary.store.columns import block_rows, mask_name

TEXT = pa.string()


class Field(NamedTuple):
    """A column. Arrow holds a vector's elements as a flat list of fixed size."""

    name: str
    type: pa.DataType  # of one element; null while no value has been seen
    shape: tuple[int, ...] = ()
    nullable: bool = True
    attrs: Mapping[str, Any] = {}
    dims: tuple[str, ...] = ()  # the names of its further axes, if they have any

    @property
    def stored(self) -> pa.DataType:
        return pa.float64() if pa.types.is_null(self.type) else self.type

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(object if self.type == TEXT else self.stored.to_pandas_dtype())

    @property
    def has_mask(self) -> bool:
        return self.nullable and self.dtype.kind in "biu"

    @property
    def like(self) -> NDArray[Any]:
        return np.empty((0, *self.shape), self.dtype)

    def variables(self, values: Any, nulls: Any) -> dict[str, xr.Variable]:
        """The column as a catalogue holds it, with its mask if it needs one."""
        unnamed = (f"{self.name}_axis{axis}" for axis in range(1, len(self.shape) + 1))
        dims = ("row", *(self.dims or unnamed))
        if pa.types.is_null(self.type):  # so that an append may still give it any type
            return {self.name: xr.Variable(dims, values, {**self.attrs, "empty": True})}
        if not self.has_mask:
            return {self.name: xr.Variable(dims, values, self.attrs)}
        mask = mask_name(self.name)
        column = xr.Variable(dims, values, {**self.attrs, "mask": mask})
        return {self.name: column, mask: xr.Variable(dims, nulls)}


@dataclass(frozen=True)
class Piece(ABC):
    """Consecutive rows of one source."""

    origin: str  # how messages name the source
    names: frozenset[str]
    rows: int | None  # None: it is parsed or streamed, so it is read once, from start to end

    @abstractmethod
    def batches(self, fields: Sequence[Field], start: int = 0) -> Iterator[pa.Table]:
        """These columns from row `start` on, a bounded number of rows at a time."""

    def bounds(self, name: str) -> tuple[Any, Any] | None:
        """A column's least and greatest value, if those are known without reading it."""
        return None

    @property
    def likely_rows(self) -> int:
        """For showing progress."""
        return self.rows or 1

    @property
    def is_text(self) -> bool:
        """Whether its numbers can be read again as the text that they were."""
        return False

    @property
    def seeks(self) -> bool:
        """Whether starting in the middle saves the work of reading up to there."""
        return True


@dataclass(frozen=True)
class Held(Piece):
    """Rows in memory."""

    values: pa.Table

    def batches(self, fields: Sequence[Field], start: int = 0) -> Iterator[pa.Table]:
        values, size = self.values.select([field.name for field in fields]), batch_rows(fields)
        return (values.slice(first, size) for first in range(start, len(values), size))


@dataclass(frozen=True)
class Wrapped(Piece):
    """Another piece's rows, with some change to their columns."""

    inner: Piece

    def bounds(self, name: str) -> tuple[Any, Any] | None:
        return self.inner.bounds(name)

    @property
    def likely_rows(self) -> int:
        return self.inner.likely_rows

    @property
    def is_text(self) -> bool:
        return self.inner.is_text

    @property
    def seeks(self) -> bool:
        return self.inner.seeks


@dataclass(frozen=True)
class SourceTable:
    name: str
    fields: dict[str, Field]
    pieces: list[Any]  # each a Piece, or a Delayed that gives one
    frame: xr.Dataset = field(default_factory=xr.Dataset)  # attributes, and all that is off `row`
    labels: frozenset[str] = frozenset()  # the fields that are coordinates
    sparse: Mapping[str, xr.Variable] = field(default_factory=dict)  # these fields stay lazy

    @property
    def sizes(self) -> list[int] | None:
        """The rows in each piece, if all are known."""
        sizes = [piece.rows if isinstance(piece, Piece) else None for piece in self.pieces]
        return None if None in sizes else sizes  # type: ignore[return-value]

    def only(self, names: Iterable[str]) -> "SourceTable":
        fields = {name: self.fields[name] for name in names}
        sparse = {name: matrix for name, matrix in self.sparse.items() if name in fields}
        return replace(self, fields=fields, sparse=sparse)

    def dataset(self, columns: Mapping[str, tuple[Any, Any]] | None = None) -> xr.Dataset:
        """A catalogue of these values and nulls. By default, one without rows."""
        if columns is None:
            columns = {name: (f.like, f.like.astype(bool)) for name, f in self.fields.items()}
        variables: dict[Any, xr.Variable] = {}
        for name, arrays in columns.items():
            if self.fields[name].has_mask and mask_name(name) in columns:
                raise ArmillaryError(
                    f"{self.name} has a column {mask_name(name)!r}, the name that the nulls of "
                    f"{name!r} need. Rename it, or leave it out with --exclude."
                )
            variables |= self.fields[name].variables(*arrays)
        dims = {dim for variable in variables.values() for dim in variable.dims}
        frame = self.frame.drop_dims(set(self.frame.dims) - dims)
        labels = {name: variables.pop(name) for name in columns if name in self.labels}
        dataset = xr.Dataset(variables | dict(frame.data_vars), dict(frame.coords) | labels)
        dataset.attrs = {**frame.attrs, "kind": "catalogue"}
        dataset.encoding["source"] = self.name
        return dataset


def batch_rows(fields: Iterable[Field]) -> int:
    return block_rows(field.like for field in fields)


def by_name(fields: Sequence[Field], origin: object) -> dict[str, Field]:
    named = {field.name: field for field in fields}
    if len(named) < len(fields):
        twice = [field.name for field in fields if named[field.name] is not field]
        raise ArmillaryError(f"{origin} has more than one column named {preview(twice)}.")
    return named


def described(unit: object, description: object) -> dict[str, str]:
    """A column's attributes, without those that say nothing."""
    given = {"units": unit, "description": description}
    texts = {key: " ".join(str(value).split()) for key, value in given.items() if value is not None}
    return {key: text for key, text in texts.items() if text.strip("-")}
