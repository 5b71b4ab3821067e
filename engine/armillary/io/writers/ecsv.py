"""ECSV: comma-separated values below a header of types, units and descriptions."""

from io import StringIO
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
from astropy.table import Column, Table

from armillary.io.writers import OutputTable, note
from armillary.io.writers.fixed_width import as_text
from armillary.io.writers.text import lines_of, write_lines


def write(table: OutputTable, path: Path) -> int:
    header = StringIO()
    no_rows = Table(list(map(_column, table.schema)), meta={"provenance": table.provenance})
    no_rows.write(header, format="ascii.ecsv", delimiter=",")
    return write_lines(table, path, header.getvalue().encode(), _encode)


def _column(field: pa.Field) -> Column:
    return Column(
        name=field.name,
        dtype="U1" if _is_text(field.type) else field.type.to_pandas_dtype(),
        unit=note(field, "unit") or None,
        description=note(field, "description") or None,
        meta={"ucd": ucd} if (ucd := note(field, "ucd")) else None,
    )


def _is_text(type_: pa.DataType) -> bool:
    return pa.types.is_string(type_) or pa.types.is_temporal(type_)


def _encode(batch: pa.RecordBatch) -> pa.Buffer:
    return lines_of(list(map(_cells, batch.columns)), ",")


def _cells(column: pa.Array) -> pa.Array:
    if pa.types.is_boolean(column.type):
        return pc.if_else(column, "True", "False")
    return as_text(column) if _is_text(column.type) else column
