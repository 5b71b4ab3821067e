"""CSV and TSV, plain or compressed."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import pyarrow as pa
from pyarrow import csv

from armillary.io.readers.text_cells import escaped
from armillary.io.writers import OutputTable

Encoder = Callable[[pa.RecordBatch], pa.Buffer]


def write(table: OutputTable, path: Path) -> int:
    delimiter = "\t" if path.name.lower().removesuffix(".gz").endswith(".tsv") else ","
    names = escaped(pa.array(table.schema.names))
    header = lines_of([names.slice(at, 1) for at in range(len(names))], delimiter)
    return write_lines(table, path, header, partial(_encode, delimiter))


def write_lines(table: OutputTable, path: Path, header: pa.Buffer, encode: Encoder) -> int:
    """Write a header, and then the text of each batch. The workers encode and compress it."""
    gzipped, n_rows = path.name.lower().endswith(".gz"), 0
    with path.open("wb") as file:
        file.write(_compressed(header, gzipped))
        for count, text in table.mapped(partial(_piece, encode, gzipped), "Exporting"):
            file.write(text)
            n_rows += count
    return n_rows


def lines_of(columns: list[pa.Array], delimiter: str) -> pa.Buffer:
    if len(columns) == 1 and columns[0].null_count:
        # A lone empty cell would be a blank line, which readers skip. Text is written in quotes.
        columns = [columns[0].cast(pa.string()).fill_null("")]
    options = csv.WriteOptions(include_header=False, delimiter=delimiter)
    text = pa.BufferOutputStream()
    csv.write_csv(pa.record_batch(columns, [""] * len(columns)), text, options)
    return text.getvalue()


def _encode(delimiter: str, batch: pa.RecordBatch) -> pa.Buffer:
    columns = [escaped(c) if pa.types.is_string(c.type) else c for c in batch.columns]
    return lines_of(columns, delimiter)


def _piece(encode: Encoder, gzipped: bool, batch: pa.RecordBatch) -> tuple[int, pa.Buffer]:
    return batch.num_rows, _compressed(encode(batch), gzipped)


def _compressed(text: pa.Buffer, gzipped: bool) -> pa.Buffer:
    """Gzipped pieces, laid end to end, are one gzip file."""
    return pa.Codec("gzip", 1).compress(text) if gzipped else text
