"""A text table of numbers, such as genes × samples, as one labelled matrix."""

import csv
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import dropwhile
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import xarray as xr
from numpy.typing import NDArray

from armillary.errors import ArmillaryError, preview
from armillary.io.options import ReadOptions
from armillary.io.readers import text
from armillary.io.readers.arrays import matrix_catalogue, spill_dense
from armillary.io.readers.text_cells import likely_type, typed
from armillary.io.table import TEXT, Field, SourceTable, elements, read_batches, strays_in
from armillary.store.files import SourceFile

UNNAMED = "col1"  # what the text reader calls a first column without a heading
ID_HEADING = re.compile(
    r"(?i)row.?names|id.ref|y?orf|symbol|(ensembl.)?(gene|probe|probe.?set|transcript)s?"
    r"(.?(id|name|symbol)s?)?"
)
# What counting tools put between the ids and the counts.
NOTE_HEADING = re.compile(
    r"(?i)name|description|entrez.*|(gene.?)?(bio)?type|chr(om(osome)?)?|start|end|strand|length"
)
SAMPLE_CELLS = 200


def read(source: SourceFile, options: ReadOptions) -> xr.Dataset:
    """Read a text table as a matrix, whatever its headings."""
    return matrix_of(text.read(source, options), options)


def is_matrix(table: SourceTable) -> bool:
    """Return whether a table starts with gene names or similar ids, followed only by numbers."""
    first, values = next(iter(table.fields.values())), _after_notes(table)
    is_named = ID_HEADING.fullmatch(first.name) or (first.name == UNNAMED and first.type == TEXT)
    has_header = "col2" not in table.fields
    return bool(is_named) and has_header and len(values) > 1 and all(map(_is_numeric, values))


def matrix_of(
    table: SourceTable,
    options: ReadOptions,
    notes: Sequence[str] | None = None,
    column_notes: Mapping[str, Sequence[str]] = {},
) -> xr.Dataset:
    """Convert a table to a matrix. The fields `notes` annotate its rows, and the first holds ids.

    By default, those are the first field, text fields and fields with customary headings.
    `column_notes` annotate the matrix's columns.
    """
    if notes is None:
        numeric = {field.name for field in value_fields(table)}
        notes = [name for name in table.fields if name not in numeric]
    labels = [name for name in table.fields if name not in notes]
    if not labels:
        raise ArmillaryError(
            f"{table.name} has no columns of numbers, only {preview(notes, 3):.80}."
        )
    held: list[pa.Table] = []
    values = spill_dense(_pieces(table, notes, labels, held), options.transpose)
    cells = pa.concat_tables(held)
    rows = annotations({"id" if name == UNNAMED else name: cells[name] for name in notes}, options)
    columns = sample_annotations(labels, column_notes, options.decimal)
    matrix = matrix_catalogue(values, *((columns, rows) if options.transpose else (rows, columns)))
    matrix.encoding["decimal"] = table.decimal
    return matrix


def sample_annotations(
    names: list[str], notes: Mapping[str, Sequence[str]], decimal: str | None = None
) -> pd.DataFrame:
    others = {"sample_note" if key == "sample" else key: note for key, note in notes.items()}
    return annotations({"sample": names, **others}, ReadOptions(decimal=decimal, text=["sample"]))


def annotations(columns: Mapping[str, Any], options: ReadOptions) -> pd.DataFrame:
    """Convert columns of text to the types that they show. The first, of ids, is never float."""
    arrays = {}
    for position, (name, given) in enumerate(columns.items()):
        cells = pa.chunked_array([given], TEXT) if isinstance(given, list) else given
        cells, decimal = cells.fill_null(""), options.decimal or "."
        likely = likely_type([cell.strip() for cell in cells[:SAMPLE_CELLS].to_pylist()], decimal)
        values = typed(cells, likely, decimal).values
        is_inexact_id = position == 0 and (
            values.null_count or not pa.types.is_integer(values.type)
        )
        if options.is_text(name) or is_inexact_id or values.null_count == len(values):
            values = typed(cells, TEXT, decimal).values
        arrays[name] = pd.arrays.ArrowExtensionArray(values)
    return pd.DataFrame(arrays)


def lines_of(source: SourceFile, options: ReadOptions) -> Iterator[str]:
    """A text file's lines, however they end, without their ends."""
    with source.open_text(options.encoding) as lines:
        yield from (line.removesuffix("\n") for line in lines)


def cells_of(line: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter="\t"))]


def heading_cells(
    line: tuple[int, str], n_notes: int, n_values: int, source: SourceFile
) -> list[str]:
    """Return a heading line's cells above the values. Empty cells may be missing at its end."""
    cells = cells_of(line[1])[n_notes:]
    if any(cells[n_values:]):
        raise ArmillaryError(
            f"Line {line[0] + 1:,} of {source} annotates {len(cells):,} columns, "
            f"but there are {n_values:,}."
        )
    return (cells + [""] * n_values)[:n_values]


def heading_rows(
    lines: Iterable[tuple[int, str]], n_notes: int, n_values: int, source: SourceFile
) -> dict[str, list[str]]:
    """Annotations of the columns, each under the name with which its line starts."""
    return {cells_of(line[1])[0]: heading_cells(line, n_notes, n_values, source) for line in lines}


@contextmanager
def embedded_table(
    lines: Iterable[tuple[int, str]], origin: object, options: ReadOptions
) -> Iterator[SourceTable]:
    """Read a table from some numbered lines of a file, of which the first is its header.

    The lines are copied to a temporary file at the same line numbers, so that messages are right.
    """
    with TemporaryDirectory(prefix="armillary-") as folder:
        path, n_written, header = Path(folder) / "table.tsv", 0, None
        with path.open("w", encoding="utf-8") as copy:
            for number, line in lines:
                copy.write("\n" * (number - n_written) + line + "\n")
                n_written, header = number + 1, number if header is None else header
        plain = replace(options, skip=header, delimiter="\t", encoding="utf-8", names=None)
        yield text.read(_Copy(str(path), original=str(origin)), plain, may_have_summaries=False)


@dataclass(frozen=True)
class _Copy(SourceFile):
    original: str = ""
    compression = None

    def __str__(self) -> str:
        return self.original


def value_fields(table: SourceTable) -> list[Field]:
    """The numeric fields that are neither the ids nor their customary annotations."""
    return [field for field in _after_notes(table) if _is_numeric(field)]


def _after_notes(table: SourceTable) -> list[Field]:
    def is_note(field: Field) -> object:
        return ID_HEADING.fullmatch(field.name) or NOTE_HEADING.fullmatch(field.name)

    return list(dropwhile(is_note, list(table.fields.values())[1:]))


def _is_numeric(field: Field) -> bool:
    return field.dtype.kind in "iuf" and not field.shape


def _pieces(
    table: SourceTable, notes: Sequence[str], labels: Sequence[str], held: list[pa.Table]
) -> Iterator[NDArray[np.float64]]:
    """The numbers of each batch. Its annotations, as text, are added to `held`."""
    words = [Field(name, TEXT) for name in notes]
    numbers = [Field(name, pa.float64()) for name in labels]
    for piece in table.pieces:
        for batch in read_batches(piece, [*words, *numbers]):
            held.append(pa.table({f.name: elements(batch, f, piece.origin) for f in words}))
            values = np.empty((len(numbers), len(batch)))
            for field, column in zip(numbers, values, strict=True):
                _check_numbers(batch, field.name, piece.origin)
                column[:] = elements(batch, field, piece.origin).to_numpy()
            yield values.T.copy()
    if not sum(map(len, held)):
        raise ArmillaryError(f"{table.name} has a header, but no rows.")


def _check_numbers(batch: pa.Table, name: str, origin: str) -> None:
    if batch[name].type == TEXT:
        stray = strays_in(batch).get(name, f"text in {origin}")
        raise ArmillaryError(
            f"Column {name!r} of the matrix should hold numbers, but has {stray}. "
            "Fix it, or name the word with --missing."
        )
