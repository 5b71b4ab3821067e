"""Parquet files, read one row group at a time."""

import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from armillary.io.options import ReadOptions
from armillary.io.readers.objects import fields_of
from armillary.io.table import (
    TEXT,
    Field,
    Piece,
    SourceTable,
    batch_rows,
    by_name,
    decimal_type,
    described,
    is_long_decimal,
    without_records,
)
from armillary.store.columns import BLOCK_ROWS
from armillary.store.files import SourceFile

BUFFER_BYTES = 2**20
SAMPLE_ROWS = 1000


def read(source: SourceFile, options: ReadOptions) -> SourceTable:
    version = source.version
    footer = _footer(source, version)
    with _opened(source) as raw:
        file = pq.ParquetFile(raw, metadata=footer.metadata)
        schema = file.schema_arrow
        has_records = any(map(pa.types.is_struct, schema.types))
        flat = without_records(schema.empty_table()).schema if has_records else schema

        def first_rows(name: str) -> Any:
            batch = next(_batches(file, [name], SAMPLE_ROWS), None)
            return pa.nulls(0, flat.field(name).type) if batch is None else batch[name]

        fields = by_name(fields_of(flat, first_rows, source), source)
        for name in (column.name for column in flat if is_long_decimal(column.type)):
            is_text = options.is_text(name)
            exact = TEXT if is_text else decimal_type(*_extremes(file, name, footer.leaves[name]))
            fields[name] = fields[name]._replace(type=exact)
    if pa.types.is_integer(getattr(fields.get("__index_level_0__"), "type", pa.null())):
        del fields["__index_level_0__"]  # the row numbers of a filtered DataFrame
    index = _named_range(schema, footer.metadata.num_rows)
    notes = _notes(schema.metadata or {})
    groups = [footer.metadata.row_group(i) for i in range(footer.metadata.num_row_groups)]
    for name, field in fields.items():
        nullable = field.has_mask and _may_be_null(groups, footer.leaves.get(name))
        fields[name] = field._replace(
            nullable=nullable, attrs={**notes.get(name, {}), **field.attrs}
        )
    fields = {name: Field(name, pa.int64(), nullable=False) for name in index} | fields
    names = frozenset(fields)
    spans = pairwise(accumulate((group.num_rows for group in groups), initial=0))
    pieces = []
    for number, (start, stop) in enumerate(spans):
        if stop > start:
            part = {name: ids[start:stop] for name, ids in index.items()}
            pieces.append(
                _RowGroup(str(source), names, stop - start, source, version, number, part)
            )
    return SourceTable(str(source), fields, pieces)


@dataclass(frozen=True)
class _RowGroup(Piece):
    source: SourceFile
    version: tuple[Any, ...]
    number: int
    index: dict[str, range]

    @property
    def seeks(self) -> bool:
        return False

    def batches(self, fields: Sequence[Field], start: int = 0) -> Iterator[pa.Table]:
        metadata = _footer(self.source, self.version).metadata
        names = [field.name for field in fields]
        stored = [name for name in names if name not in self.index]
        done = 0
        with _opened(self.source) as raw:
            file = pq.ParquetFile(
                raw, metadata=metadata, buffer_size=BUFFER_BYTES, pre_buffer=False
            )
            for batch in _batches(file, stored, batch_rows(fields), [self.number]):
                for number, column in enumerate(batch.schema):
                    if is_long_decimal(column.type):
                        exact = batch[number].cast(fields[names.index(column.name)].stored)
                        batch = batch.set_column(number, column.name, exact)
                for name, ids in self.index.items():
                    if name in names:
                        numbers = ids.start + ids.step * np.arange(done, done + len(batch))
                        batch = batch.add_column(names.index(name), name, pa.array(numbers))
                if start < done + len(batch):
                    yield batch.slice(max(start - done, 0))
                done += len(batch)

    def bounds(self, name: str) -> tuple[Any, Any] | None:
        metadata, leaves = _footer(self.source, self.version)
        if name not in leaves:
            return None
        known = metadata.row_group(self.number).column(leaves[name]).statistics
        return (known.min, known.max) if known and known.has_min_max else None


def _batches(
    file: pq.ParquetFile, names: list[str], size: int, groups: list[int] | None = None
) -> Iterator[pa.Table]:
    """These columns, which may be fields of records, in this order."""
    for batch in file.iter_batches(size, groups, names, use_threads=False):
        table = without_records(pa.Table.from_batches([batch]))
        yield table if table.column_names == names else table.select(names)


def _extremes(file: pq.ParquetFile, name: str, leaf: int) -> tuple[Any, Any]:
    """A column's least and greatest value, from the file's statistics if it has any."""
    ends = []
    for number in range(file.num_row_groups):
        known = file.metadata.row_group(number).column(leaf).statistics
        if known and known.has_min_max:
            ends += [known.min, known.max]
        else:
            for batch in _batches(file, [name], BLOCK_ROWS, [number]):
                ends += [end for end in pc.min_max(batch[name]).as_py().values() if end is not None]
    return min(ends, default=None), max(ends, default=None)


class _Footer(NamedTuple):
    metadata: pq.FileMetaData
    leaves: dict[str, int]  # the position of each column that is no list


def _footer(source: SourceFile, version: tuple[Any, ...]) -> _Footer:
    source.check_version(version)
    return _parsed_footer(source, source.absolute, version)


@lru_cache(maxsize=16)
def _parsed_footer(source: SourceFile, *identity: object) -> _Footer:
    with _opened(source) as raw:
        metadata = pq.read_metadata(raw)
    paths = (metadata.schema.column(i).path for i in range(metadata.num_columns))
    return _Footer(metadata, {path: number for number, path in enumerate(paths)})


def _opened(source: SourceFile) -> Any:
    is_plain = not (source.is_remote or source.compression)
    return pa.OSFile(source.absolute) if is_plain else source.open()


def _named_range(schema: pa.Schema, n_rows: int) -> dict[str, range]:
    """Recover an index of evenly spaced ids, of which pandas stores only the ends."""
    for index in (schema.pandas_metadata or {}).get("index_columns", ()):
        if isinstance(index, dict) and index["name"] not in (None, *schema.names):
            ids = range(index["start"], index["stop"], index["step"])
            if len(ids) == n_rows:  # or else rows were dropped since, and the note is stale
                return {str(index["name"]): ids}
    return {}


def _may_be_null(groups: Sequence[Any], leaf: int | None) -> bool:
    if leaf is None:
        return True
    known = (group.column(leaf).statistics for group in groups)
    return any(not (one and one.has_null_count) or one.null_count for one in known)


def _notes(metadata: dict[bytes, bytes]) -> dict[str, dict[str, str]]:
    """Units, descriptions and UCDs, as TOPCAT (VOParquet) or astropy store them."""
    if document := metadata.get(b"IVOA.VOTable-Parquet.content"):
        return _votable_notes(document)
    if header := metadata.get(b"table_meta_yaml"):
        from astropy.table.meta import get_header_from_yaml

        columns = get_header_from_yaml(header.decode().splitlines())["datatype"]
        return {
            c["name"]: described(c.get("unit"), c.get("description"), c.get("meta", {}).get("ucd"))
            for c in columns
        }
    return {}


@lru_cache(maxsize=4)  # the files of one catalogue repeat it
def _votable_notes(document: bytes) -> dict[str, dict[str, str]]:
    from astropy.io import votable

    table = votable.parse(io.BytesIO(document), verify="ignore").get_first_table()
    return {
        field.name: described(field.unit, field.description, field.ucd) for field in table.fields
    }
