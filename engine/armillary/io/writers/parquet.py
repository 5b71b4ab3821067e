"""Parquet, with units and descriptions where TOPCAT looks for them."""

from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from armillary.io.writers import OutputTable, votable
from armillary.io.writers.fixed_width import plain_slot


def write(table: OutputTable, path: Path) -> int:
    notes = {b"provenance": table.provenance.encode()}
    schema = table.schema.with_metadata(notes | _for_topcat(table.schema) | _for_pandas(table))
    text = [field.name for field in schema if pa.types.is_string(field.type)]
    n_rows = 0
    # Measurements seldom repeat, and trying a dictionary on them doubles the time.
    with pq.ParquetWriter(path, schema, use_dictionary=text) as writer:
        for batch in table.batches("Exporting"):
            writer.write_batch(batch)
            n_rows += batch.num_rows
    return n_rows


def _for_topcat(schema: pa.Schema) -> dict[bytes, bytes]:
    """The IVOA's VOParquet convention: the columns described by a VOTable without rows."""
    document = votable.head(map(plain_slot, schema), fixed_width=False) + votable.CLOSING
    return {
        b"IVOA.VOTable-Parquet.version": b"1.0",
        b"IVOA.VOTable-Parquet.content": document.encode(),
    }


def _for_pandas(table: OutputTable) -> dict[bytes, bytes]:
    """Name the nullable types. Otherwise pandas reads ids with nulls as floats, and rounds them."""
    nullable = {
        name: pd.array(column.values._meta.ravel())
        for column in table.columns
        if column.null is not None and column.values.dtype.kind in "biu"
        if column.values.ndim == 1 or column.parts
        for name in column.names
    }
    frame = pd.DataFrame(nullable)
    return pa.Schema.from_pandas(frame, preserve_index=False).metadata if nullable else {}
