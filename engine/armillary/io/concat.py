"""Several tables as one. Columns are matched by name, and must have compatible types."""

import re
import warnings
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, Self

import dask
import numpy as np
import pyarrow as pa
import xarray as xr

from armillary.errors import ArmillaryError, preview
from armillary.io.options import ReadOptions
from armillary.io.table import (
    TEXT,
    Field,
    Piece,
    SourceTable,
    WrappedPiece,
    batch_rows,
    from_numpy,
    plain_type,
    to_numpy,
    wider,
)
from armillary.store.columns import FILE, source_name, visible
from armillary.store.files import SourceFile, file_names
from armillary.store.sparse import stacked

MAX_DATASET_PIECES = 64
NULL = "__HIVE_DEFAULT_PARTITION__"
INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")

# What says which store a Dataset is, and so must not pass to one that is made from it.
IDENTITY = ("id", "grew_from", "ingested", "catalogue", "lost_catalogue", "results")


def as_table(read: SourceTable | xr.Dataset) -> SourceTable:
    """Convert what a reader returned to a table that has no column named `row`."""
    table = from_dataset(read) if isinstance(read, xr.Dataset) else read
    if not table.fields:
        raise ArmillaryError(f"{table.name} has no columns that a catalogue can hold.")
    if "row" not in table.fields:
        return table
    name = row_name(table.fields)
    fields = [f._replace(name=name) if f.name == "row" else f for f in table.fields.values()]
    pieces = [
        _RenamedPiece.of(piece, name)
        if isinstance(piece, Piece)
        else dask.delayed(_RenamedPiece.of)(piece, name)
        for piece in table.pieces
    ]
    return replace(table, fields={field.name: field for field in fields}, pieces=pieces)


def row_name(taken: Container[Any]) -> str:
    """Return a free name for a column named `row`, which is the name of the row dimension."""
    name = "row_"
    while name in taken:
        name += "_"
    return name


def from_dataset(dataset: xr.Dataset) -> SourceTable:
    """Describe a Dataset as a table whose pieces compute their rows when they are read."""
    name = source_name(dataset)
    if "row" not in dataset.dims:
        raise ArmillaryError(
            f"{name} has no dimension 'row'. Rename one of {preview(dataset.dims)} to that."
        )
    ids = dataset.variables.get("row")
    if ids is not None and not np.array_equal(ids, np.arange(len(ids))):
        dataset = dataset.assign_coords({row_name(dataset.variables): ids.to_base_variable()})
    dataset = dataset.transpose("row", ...).drop_vars("row", errors="ignore")
    fields, sparse = {}, {}
    for key in visible(dataset):
        variable = dataset.variables[key]
        is_text = not isinstance(variable.dtype, np.dtype) or variable.dtype.kind in "OSUT"
        given = TEXT if is_text else pa.from_numpy_dtype(variable.dtype.newbyteorder("="))
        attrs = {k: value for k, value in variable.attrs.items() if k not in ("mask", "empty")}
        dims = tuple(map(str, variable.dims[1:]))
        nullable = "mask" in variable.attrs
        fields[key] = Field(key, plain_type(given), variable.shape[1:], nullable, attrs, dims)
        if attrs.get("sparse"):
            sparse[key] = variable
    n_rows, size = dataset.sizes["row"], batch_rows(fields.values())
    size *= -(-n_rows // (size * MAX_DATASET_PIECES)) or 1
    spans = [dataset.isel(row=slice(start, start + size)) for start in range(0, n_rows, size)]
    pieces = [_DatasetPiece(name, frozenset(fields), span.sizes["row"], span) for span in spans]
    labels = frozenset(map(str, dataset.coords)).intersection(fields)
    frame = dataset.drop_dims("row")
    frame.attrs = {key: value for key, value in frame.attrs.items() if key not in IDENTITY}
    return SourceTable(name, fields, pieces, frame, labels, sparse)


@dataclass(frozen=True, eq=False)
class _DatasetPiece(Piece):
    dataset: xr.Dataset

    def batches(self, fields: Sequence[Field], start: int = 0) -> Iterator[pa.Table]:
        variables = self.dataset.variables
        columns = [variables[field.name] for field in fields]
        masks = [variables.get(column.attrs.get("mask")) for column in columns]
        size = batch_rows(fields)
        for first in range(start, self.dataset.sizes["row"], size):
            lazy = [v if v is None else v[first : first + size].data for v in (*columns, *masks)]
            read = dask.compute(*lazy, scheduler=dask.get)  # this is already within a task
            arrays = map(from_numpy, map(np.asarray, read[: len(fields)]), read[len(fields) :])
            yield pa.table(list(arrays), [field.name for field in fields])


@dataclass(frozen=True)
class _RenamedPiece(WrappedPiece):
    name: str

    @classmethod
    def of(cls, piece: Piece, name: str) -> Self:
        return cls(piece.origin, piece.names - {"row"} | {name}, piece.rows, piece, name)

    def batches(self, fields: Sequence[Field], start: int = 0) -> Iterator[pa.Table]:
        own = [f._replace(name="row") if f.name == self.name else f for f in fields]
        for batch in self.inner.batches(own, start):
            renamed = batch.rename_columns([field.name for field in fields])
            yield renamed.replace_schema_metadata(batch.schema.metadata)


def in_order_of(
    first: SourceTable | xr.Dataset, read: SourceTable | xr.Dataset
) -> SourceTable | xr.Dataset:
    """Reorder a matrix's columns to follow those that it shares with the first matrix."""
    if not (isinstance(first, xr.Dataset) and isinstance(read, xr.Dataset)):
        return read
    for dim in (first.indexes.keys() & read.indexes.keys() & set(read.dims)) - {"row"}:
        if not (ours := first.indexes[dim]).is_unique:
            continue
        ranks = ours.get_indexer(read.indexes[dim])
        if (np.diff(ranks[ranks >= 0]) < 0).any():
            order = np.argsort(np.where(ranks < 0, len(ours), ranks), kind="stable")
            read = read.isel({dim: order})
    return read


def all_columns(tables: Sequence[SourceTable]) -> SourceTable:
    """Return a table without rows that has every column of any table, to choose columns from."""
    fields: dict[str, Field] = {}
    for table in tables:
        fields |= {name: field for name, field in table.fields.items() if name not in fields}
    return replace(tables[0], name=_name(tables), fields=fields, pieces=[])


def concat(
    tables: Sequence[SourceTable], names: Sequence[str], allow_absent: bool = False
) -> SourceTable:
    """Stack these columns of all tables. With `allow_absent`, a table may lack some of them."""
    first = tables[0]
    if len(tables) == 1:
        return first.only(names)
    for table in tables:
        absent = [name for name in names if name not in table.fields and name != FILE]
        if absent and not (allow_absent and len(absent) < len(names) and not first.sparse):
            holder = next(other.name for other in tables if absent[0] in other.fields)
            raise ArmillaryError(
                f"{table.name} lacks {preview(absent)}, which {holder} has. Leave out what is "
                "not shared with --exclude, or keep it with missing values by naming --columns "
                "('*' for all)."
            )
    fields = {name: _agreed(name, tables) for name in names}
    sparse = {}
    for name in fields.keys() & first.sparse.keys():
        if dense := [table.name for table in tables if name not in table.sparse]:
            raise ArmillaryError(f"{name} is sparse in {first.name}, but not in {dense[0]}.")
        sparse[name] = stacked([table.sparse[name] for table in tables])
    pieces = [piece for table in tables for piece in table.pieces]
    frame = _shared_frame(tables, {dim for field in fields.values() for dim in field.dims})
    return SourceTable(_name(tables), fields, pieces, frame, first.labels, sparse)


def refuse_as_text(name: str, held: pa.DataType, origin: str, other: str) -> None:
    raise ArmillaryError(
        f"Column {name!r} is {held} in {origin}, but not in {other}. Leave it out with --exclude, "
        f"or name a stray word with --missing. If it holds ids, ingest all with --text {name!r}, "
        "which applies to text tables, partitions and Parquet's decimals."
    )


def _agreed(name: str, tables: Sequence[SourceTable]) -> Field:
    """Return a field that suits this column in every table, or refuse the mismatch."""
    having = [(table, table.fields[name]) for table in tables if name in table.fields]
    home, first = having[0]
    common = reduce(wider, {field.type: None for _, field in having})
    attrs = dict(first.attrs)
    for table, field in having:
        if field.shape != first.shape:
            raise ArmillaryError(
                f"Column {name!r} has shape {first.shape} in {home.name}, but {field.shape} in "
                f"{table.name}. Leave it out with --exclude."
            )
        attrs = {**field.attrs, **attrs}
        if field.attrs.get("units", attrs.get("units")) != attrs.get("units"):
            raise ArmillaryError(
                f"Column {name!r} is in {attrs['units']} elsewhere, but in {field.attrs['units']} "
                f"in {table.name}. Convert one, or leave it out with --exclude."
            )
        is_lost = common == TEXT and field.type not in (TEXT, pa.null())
        if is_lost and not all(getattr(piece, "is_text", False) is True for piece in table.pieces):
            other = next(t.name for t, f in having if wider(f.type, field.type) == TEXT)
            refuse_as_text(name, field.type, table.name, other)
    nullable = len(having) < len(tables) or any(f.nullable for _, f in having)
    return first._replace(type=common, nullable=nullable, attrs=attrs)


def _shared_frame(tables: Sequence[SourceTable], dims: set[str]) -> xr.Dataset:
    """Check that the matrices have the same labels, and keep the annotations that agree."""
    frame = tables[0].frame
    for table in tables[1:]:
        for dim in dims & set(frame.indexes):
            if not frame.indexes[dim].equals(table.frame.indexes.get(dim)):
                raise ArmillaryError(
                    f"The matrices of {tables[0].name} and {table.name} do not have the same "
                    "columns. Choose those that they share with --columns, or try --transpose."
                )
        theirs = table.frame.variables
        frame = frame.drop_vars(
            [n for n, v in frame.variables.items() if not v.equals(theirs.get(n))]
        )
    lost = [
        name
        for name, variable in tables[0].frame.variables.items()
        if name not in frame.variables and dims.intersection(variable.dims)
    ]
    if lost:
        warnings.warn(
            f"{_name(tables)}: left out {preview(lost)}. These annotations of the matrix's "
            "columns are not the same in every table.",
            stacklevel=2,
        )
    return frame


def _name(tables: Sequence[SourceTable]) -> str:
    return tables[0].name + (f" and {len(tables) - 1:,} more" if len(tables) > 1 else "")


def partition_types(files: Iterable[SourceFile], options: ReadOptions) -> dict[str, pa.DataType]:
    """Choose one type for each partition column: integers if every value is one, or else text."""
    types: dict[str, pa.DataType] = {}
    for name, value in {pair for file in files for pair in file.constants}:
        if value == NULL:
            types.setdefault(name, pa.null())
        elif types.get(name) != TEXT:
            is_number = INTEGER.fullmatch(value) and not options.is_text(name)
            types[name] = pa.int64() if is_number else TEXT
    return types


def with_partition_columns(
    table: SourceTable | xr.Dataset, file: SourceFile, types: Mapping[str, pa.DataType]
) -> SourceTable | xr.Dataset:
    """Add a constant column for each partition of the file, unless it has one of that name."""
    values = {
        name: pa.scalar(None if value == NULL else value).cast(types[name])
        for name, value in file.constants
    }
    return _with_constants(table, values)


def with_file_column(
    tables: Sequence[Any], sources: Sequence[Any], earlier: Sequence[str] = ()
) -> tuple[list[Any], list[str]]:
    """Add `FILE` to each file's table, unless it has such a column. Also return the names given.

    The names differ from those of the `earlier` paths too.
    """
    if len(tables) < len(sources):  # the files are the columns of one matrix
        return list(tables), []
    paths = {
        number: source.public
        for number, (table, source) in enumerate(zip(tables, sources, strict=True))
        if isinstance(source, SourceFile) and FILE not in _names_in(table)
    }
    names = dict(zip(paths, file_names([*paths.values(), *earlier]), strict=False))
    named = [
        _with_constants(table, {FILE: pa.scalar(names[number])}) if number in names else table
        for number, table in enumerate(tables)
    ]
    return named, list(names.values())


def _names_in(table: SourceTable | xr.Dataset) -> Container[Any]:
    return table.variables if isinstance(table, xr.Dataset) else table.fields


def _with_constants(
    table: SourceTable | xr.Dataset, values: Mapping[str, pa.Scalar]
) -> SourceTable | xr.Dataset:
    values = {name: value for name, value in values.items() if name not in _names_in(table)}
    added = {name: Field(name, v.type, (), not v.is_valid) for name, v in values.items()}
    if isinstance(table, xr.Dataset):
        for name, field in added.items():
            one = to_numpy(pa.chunked_array([pa.repeat(values[name].cast(field.stored), 1)]), field)
            arrays = (
                part if part is None else np.broadcast_to(part, table.sizes["row"]) for part in one
            )
            table = table.assign(field.variables(*arrays))
        return table
    fields = table.fields | added
    pieces = [_ConstantsPiece(p.origin, frozenset(fields), p.rows, p, values) for p in table.pieces]
    return replace(table, fields=fields, pieces=pieces)


@dataclass(frozen=True)
class _ConstantsPiece(WrappedPiece):
    values: Mapping[str, pa.Scalar]

    def batches(self, fields: Sequence[Field], start: int = 0) -> Iterator[pa.Table]:
        own = [field for field in fields if field.name not in self.values]
        for batch in self.inner.batches(own or [Field(min(self.inner.names), pa.null())], start):
            for name, value in self.values.items():
                batch = batch.append_column(name, pa.repeat(value, len(batch)))
            yield batch.select([field.name for field in fields])

    def bounds(self, name: str) -> tuple[Any, Any] | None:
        return (self.values[name].as_py(),) * 2 if name in self.values else self.inner.bounds(name)
