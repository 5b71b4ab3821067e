"""CSV, TSV and whitespace-separated tables, parsed by Arrow one block of lines at a time."""

import codecs
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import IO, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from armillary.errors import ArmillaryError, preview
from armillary.io.options import ReadOptions
from armillary.io.readers.text_blocks import (
    MAX_LINE_BYTES,
    PARSE_BYTES,
    SCAN_BYTES,
    TRUNCATED,
    TextBlock,
    count_byte,
    read_blocks,
    refuse_long_line,
    refuse_truncated,
    tidy,
    without_counters,
    without_footer,
)
from armillary.io.readers.text_cells import (
    BLANKS,
    MISSING_CELLS,
    holds_ids,
    is_number,
    may_be_rounded,
    records,
    typed,
    unescaped,
)
from armillary.io.readers.text_layout import TextLayout, layout_of
from armillary.io.table import TEXT, Field, Piece, SourceTable
from armillary.store.files import SourceFile

BLOCK_BYTES = 2**24  # malloc reuses this much; anything larger it maps afresh
SAMPLE_LINES = (12, 100)  # at least, and at most
SAMPLE_BYTES = 2**17
_SPACES = [" " * width for width in range(1, 25)]  # VizieR pads its empty cells


def read(source: SourceFile, options: ReadOptions, may_have_summaries: bool = True) -> SourceTable:
    """Work out the layout from the first lines, and cut the file into pieces to parse later."""
    if source.head.startswith(b"PK\x03\x04"):
        raise ArmillaryError(f"{source} is a workbook or an archive. Name it *.xlsx or *.zip.")
    with _utf8(source, options.encoding) as file:
        lines, offsets = _first_lines(file, source, options.skip or 0)
    layout = layout_of(lines, options, source)
    start, line = offsets[layout.first_line], layout.first_line
    if TRUNCATED.search("\n".join(lines[:line]).encode()):
        refuse_truncated(source, "text", bool(options.format))
    is_stream = source.compression or source.is_remote or not _is_utf8(options.encoding)
    spans = [(start, None, line)] if is_stream else _spans(source, start, line)
    shared = str(source), frozenset(layout.fields), None, source, options, layout
    pieces = [_Lines(*shared, *span, span is spans[-1], may_have_summaries) for span in spans]
    return SourceTable(str(source), layout.fields, pieces, decimal=layout.decimal)


def _spans(source: SourceFile, start: int, line: int) -> list[tuple[int, int | None, int]]:
    """Cut a plain file at the ends of rows. Return each part's offset, length and first line."""
    if source.info["size"] <= BLOCK_BYTES:
        return [(start, source.info["size"] - start, line)]
    spans: list[tuple[int, int | None, int]] = []
    length = 0
    with source.open() as file:
        file.seek(start)
        # Only a pass from the top can tell whether a line's end lies within quotation marks.
        for block in read_blocks(file, line, source, min(SCAN_BYTES, BLOCK_BYTES)):
            if length >= BLOCK_BYTES:
                spans.append((start, length, line))
                start, length, line = start + length, 0, block.line
            length += len(block.data)
    return [*spans, (start, length, line)]


@dataclass(frozen=True)
class _Lines(Piece):
    """A range of a file's bytes that holds whole rows."""

    source: SourceFile
    options: ReadOptions
    layout: TextLayout
    offset: int
    length: int | None  # None: to the end of a stream
    line: int
    is_last: bool
    may_have_summaries: bool

    @property
    def likely_rows(self) -> int:
        return (self.length or self.source.info["size"] or 0) // self.layout.line_bytes + 1

    @property
    def is_text(self) -> bool:
        return True

    def batches(self, fields: Sequence[Field], start: int = 0) -> Iterator[pa.Table]:
        with _utf8(self.source, self.options.encoding) as file:
            if self.length is None:
                file.read(self.offset)
                blocks = read_blocks(file, self.line, self.source, BLOCK_BYTES)
            else:
                file.seek(self.offset)
                blocks = iter([TextBlock(self.line, file.read(self.length), self.is_last)])
            for block in blocks:
                if (has_comments := b"#" in block.data) and TRUNCATED.search(block.data):
                    refuse_truncated(self.source, "text", bool(self.options.format))
                if has_comments and self.layout.delimiter != BLANKS:
                    self._refuse_commented_rows(block)
                data = tidy(block.data, self.layout)
                if self.may_have_summaries:
                    data = self._without_summaries(data, block.is_last)
                if data:
                    yield self._parse(block, data, fields)

    def _without_summaries(self, data: bytes, is_last: bool) -> bytes:
        data, labels = without_counters(data, self.layout)
        if is_last:
            data, footer = without_footer(data, self.layout)
            labels += footer
        if labels:
            verb = "is" if len(labels) == 1 else "are"
            warnings.warn(
                f"In {self.source}, {preview(map(repr, labels))} {verb} left out as a summary of "
                "the rows or a note on them. To keep such a row, rename it.",
                stacklevel=2,
            )
        return data

    def _refuse_commented_rows(self, block: TextBlock) -> None:
        """Refuse a line like `# of stars,4`, which could be either a row or a comment."""
        layout = self.layout
        for found in re.finditer(rb"(?<![^\r\n])# [^\r\n]*", block.data):
            line = found[0].decode(errors="replace")
            row = next(records(["_" + line], layout.delimiter))
            if line == layout.header or len(row.cells) != len(layout.columns) or row.filled < 2:
                continue
            cells = layout.under_numbers(row.cells)
            fits = (cell in MISSING_CELLS or is_number(cell, layout.marks) for cell in cells)
            if all(fits) and not block.data.count(b'"', 0, found.start()) % 2:
                number = block.line + len(block.data[: found.end()].splitlines())
                raise ArmillaryError(
                    f"Line {number:,} of {self.source} could be a comment or a row: {line!r:.80}. "
                    "To keep it, put its first cell in quotation marks. Otherwise delete it."
                )

    def _parse(self, block: TextBlock, data: bytes, fields: Sequence[Field]) -> pa.Table:
        layout = self.layout
        likely = {f.name: TEXT if f.type == TEXT else layout.fields[f.name].type for f in fields}
        floats = {name for name in likely if likely[name] == pa.float64()} - set(layout.missing)
        unnamed = dict.fromkeys(set(layout.columns).difference(layout.fields), TEXT)
        types = {name: likely[name] if name in floats else TEXT for name in likely} | unnamed
        try:
            cells = self._cells(data, types)
            if doubtful := [name for name in floats if may_be_rounded(cells[name])]:
                cells = self._cells(data, types | dict.fromkeys(doubtful, TEXT))
        except pa.ArrowInvalid:
            try:
                cells = self._cells(data, dict.fromkeys(likely, TEXT) | unnamed)
            except pa.ArrowInvalid as error:
                self._explain(block, error)
        if count_byte(b'"', data, len(data)) % 2 and re.search(_open_quote(layout), data):
            self._explain(block, "a quotation mark is never closed")
        if b'"' in data and len(cells) < count_byte(b"\n", data, len(data) - 1) + 1:
            self._refuse_swallowed_rows(block)
        for name in unnamed:
            if cell := pc.max(pc.utf8_trim_whitespace(cells[name])).as_py():
                raise ArmillaryError(
                    f"Line {_line_of(cell, block):,} of {self.source} has {cell!r:.60} in a column "
                    f"without a name ({name}). Give it one in the header."
                )
        columns, notes = [], {}
        for name, column in zip(likely, cells.columns, strict=False):
            if column.type == TEXT:
                reading = layout.marks, layout.missing.get(name, MISSING_CELLS)
                found = typed(column, likely[name], *reading)
                if found.values.type == pa.float64() != likely[name] and holds_ids(name, column):
                    found = typed(column, TEXT, *reading)
                column, stray = found
                if stray is not None:
                    notes[name] = (
                        f"{stray!r:.60} in line {_line_of(stray, block):,} of {self.source}"
                    )
            columns.append(unescaped(column) if column.type == TEXT else column)
        return pa.table(columns, list(likely), metadata=notes)

    def _cells(self, data: bytes, types: dict[str, pa.DataType]) -> pa.Table:
        layout = self.layout
        reading = csv.ReadOptions(
            column_names=layout.columns,
            use_threads=self.length is None,  # a stream is one task
            block_size=max(PARSE_BYTES, 4096 * len(layout.columns)),
        )
        parsing = csv.ParseOptions(delimiter=layout.delimiter, newlines_in_values=b'"' in data)
        converting = csv.ConvertOptions(
            column_types=types,
            include_columns=list(types),
            null_values=[*MISSING_CELLS, *_SPACES],
            decimal_point=layout.marks[-1],
        )
        return csv.read_csv(pa.BufferReader(data), reading, parsing, converting)

    def _refuse_swallowed_rows(self, block: TextBlock) -> None:
        """Refuse two stray quotation marks that would make one cell of the rows between them."""
        layout, lines = self.layout, block.data.splitlines()
        opens = re.compile(_open_quote(layout)).search
        for number, pair in enumerate(pairwise(lines), block.line + 1):
            if b'"' in pair[0] and opens(pair[0]) and all(_is_row(one, layout) for one in pair):
                raise ArmillaryError(
                    f"Line {number:,} of {self.source} opens a quotation that would take in the "
                    'rows below it. Remove the mark, or write the cell as """like this".'
                )

    def _explain(self, block: TextBlock, fault: object) -> NoReturn:
        """Find the line that Arrow could not parse, and raise an error that shows it."""
        lines = _decoded(block.data.splitlines(), block.line, self.source)
        width = len(self.layout.columns)
        last = max((number for number, line in enumerate(lines) if '"' in line), default=None)
        if last is not None and lines[last].count('"') % 2:
            raise ArmillaryError(
                f"Line {block.line + last + 1:,} of {self.source} opens a quotation that is "
                "never closed. The file may be cut short."
            )
        for number, cells in records(lines, self.layout.delimiter):
            if len(cells) != width and any(cells):
                is_cut = number == len(lines) - 1 and len(cells) < width
                raise ArmillaryError(
                    f"Line {block.line + number + 1:,} of {self.source} has {len(cells):,} "
                    f"cell{'s' * (len(cells) != 1)}, where the table has {width:,} columns: "
                    f"{lines[number]!r:.80}. "
                    + ("The file may be cut short." if is_cut else "Fix it, or give --delimiter.")
                )
        raise ArmillaryError(f"Cannot read {self.source} from line {block.line + 1:,} on: {fault}.")


def _is_row(line: bytes, layout: TextLayout) -> bool:
    """Return whether a line would be a whole row if quotation marks were ordinary characters."""
    cells = line.decode(errors="replace").split(layout.delimiter.strip(BLANKS) or None)
    if len(cells) != len(layout.columns):
        return False
    numbers = [is_number(cell.strip(), layout.marks) for cell in layout.under_numbers(cells)]
    return 2 * sum(numbers) > len(numbers) if numbers else layout.delimiter == "\t"


def _is_utf8(encoding: str) -> bool:
    return codecs.lookup(encoding).name.startswith("utf-8")


@contextmanager
def _utf8(source: SourceFile, encoding: str) -> Iterator[IO[bytes]]:
    with source.open() as file:
        if _is_utf8(encoding):
            yield file
        else:
            yield pa.transcoding_input_stream(pa.PythonFile(file, "r"), encoding, "utf-8")


def _first_lines(file: IO[bytes], source: SourceFile, skip: int) -> tuple[list[str], list[int]]:
    """Read enough lines to detect the layout. Return them, and the offset of each."""
    data, size = b"", SAMPLE_BYTES
    while True:
        more = file.read(size)
        data += more
        lines = data.splitlines(keepends=True)[: None if len(more) < size else -1]
        rows = [n for n, line in enumerate(lines) if n >= skip and line.strip()[:1] not in b"#"]
        if len(more) < size or len(rows) >= SAMPLE_LINES[0] or len(data) >= MAX_LINE_BYTES:
            break
        size *= 2
    if not data.removeprefix(codecs.BOM_UTF8).strip():
        raise ArmillaryError(f"{source} is empty.")
    if not lines:
        refuse_long_line(source, 0)
    lines = lines[: rows[SAMPLE_LINES[1]]] if len(rows) > SAMPLE_LINES[1] else lines
    texts = _decoded([line.rstrip(b"\r\n") for line in lines], 0, source)
    if re.match(r"(?i)\s*(<!doctype|<html|<\?xml|\{\s*(\"|$)|\[\s*(\{|$))", texts[0]):
        raise ArmillaryError(f"{source} is a web page, XML or JSON, not a table: {texts[0]!r:.60}.")
    return texts, np.cumsum([0, *map(len, lines)]).tolist()


def _decoded(lines: list[bytes], first: int, source: SourceFile) -> list[str]:
    texts = []
    for number, line in enumerate(lines, first + 1):
        try:
            texts.append(line.decode("utf-8-sig"))
        except UnicodeDecodeError:
            texts.append("\0")
        if "\0" in texts[-1]:
            raise ArmillaryError(
                f"Line {number:,} of {source} is not UTF-8 text. If it is a text table, name its "
                "encoding, as in --encoding cp1252 or --encoding utf-16; if not, its --format."
            )
    return texts


def _open_quote(layout: TextLayout) -> bytes:
    """Return a pattern for a cell that opens with a quotation mark which is never closed."""
    return rb'(?:\A|[\n%b])"(?:[^"]++|"")*+\Z' % re.escape(layout.delimiter.encode())


def _line_of(cell: str, block: TextBlock) -> int:
    alone = rb'(?<![^\s,;|"])%b(?![^\s,;|"])' % re.escape(cell.encode())
    found = re.compile(alone).search(block.data, max(block.data.find(cell.encode()), 0))
    return block.line + len((block.data[: found.start() if found else 0] + b".").splitlines())
