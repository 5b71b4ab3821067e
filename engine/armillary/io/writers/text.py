"""CSV and TSV, plain or compressed."""

from functools import partial
from pathlib import Path

import pyarrow as pa
from pyarrow import csv

from armillary.io.readers.text_cells import escaped
from armillary.io.writers import OutputTable


def write(table: OutputTable, path: Path) -> int:
    name = path.name.lower()
    delimiter = "\t" if name.removesuffix(".gz").endswith(".tsv") else ","
    encode = partial(_encode, delimiter, name.endswith(".gz"))
    n_rows = 0
    with path.open("wb") as file:
        file.write(encode(pa.RecordBatch.from_pylist([], table.schema), header=True)[1])
        for count, text in table.mapped(encode, "Exporting"):
            file.write(text)
            n_rows += count
    return n_rows


def _encode(
    delimiter: str, gzipped: bool, batch: pa.RecordBatch, header: bool = False
) -> tuple[int, pa.Buffer]:
    """A batch's row count and its text. Gzipped pieces, laid end to end, are one gzip file."""
    columns = [escaped(c) if pa.types.is_string(c.type) else c for c in batch.columns]
    names = escaped(pa.array(batch.schema.names)).to_pylist()
    if len(columns) == 1 and columns[0].null_count:
        # A lone empty cell would be a blank line, which readers skip. Text is written in quotes.
        columns = [columns[0].cast(pa.string()).fill_null("")]
    options = csv.WriteOptions(include_header=header, delimiter=delimiter)
    text = pa.BufferOutputStream()
    csv.write_csv(pa.record_batch(columns, names), text, options)
    plain = text.getvalue()
    return batch.num_rows, pa.Codec("gzip", 1).compress(plain) if gzipped else plain
