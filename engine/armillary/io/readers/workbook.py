"""Excel and OpenDocument sheets. They are read as text, with the same rules for headers."""

import csv
import io
from dataclasses import dataclass, replace
from typing import IO, Any

import fastexcel

from armillary.io.options import ReadOptions, choose_table
from armillary.io.readers import text
from armillary.io.readers.text_cells import is_number
from armillary.io.table import SourceTable
from armillary.store.files import SourceFile


def read(source: SourceFile, options: ReadOptions) -> SourceTable:
    with source.open() as file:
        book = fastexcel.read_excel(file.read())
    whole: dict[str, Any] = {"header_row": None, "skip_rows": 0}
    sheets = [book.load_sheet(name, dtypes="string", **whole) for name in book.sheet_names]
    filled = {number: sheet.name for number, sheet in enumerate(sheets, 1) if sheet.height}
    chosen = choose_table(filled, options.table, source) - 1
    shown = sheets[chosen].to_arrow()
    numbers = book.load_sheet(chosen, dtypes="float", **whole).to_arrow()
    columns = (
        [_cell(*pair, options) for pair in zip(a.to_pylist(), b.to_pylist(), strict=True)]
        for a, b in zip(shown.columns, numbers.columns, strict=True)
    )
    csv.writer(lines := io.StringIO(), delimiter="\t").writerows(zip(*columns, strict=True))
    sheet = _Sheet(source.url, content=lines.getvalue().encode())
    table = text.read(sheet, replace(options, delimiter="\t", encoding="utf-8"))
    # The points are ours: a sheet's numbers have no decimal mark to compare with other files'.
    return table if table.decimal == "," else replace(table, decimal=None)


def _cell(shown: str | None, number: float | None, options: ReadOptions) -> str:
    """Return a cell as text. fastexcel's own text of a number has at most nine decimals."""
    if shown is None:
        return ""
    if number is None or not is_number(shown):
        return shown.removesuffix(" 00:00:00")
    if float(shown) != number or (abs(number) >= 2**64 and shown == f"{number:.0f}"):
        shown = repr(number)
    return shown.replace(".", options.decimal or ".")


@dataclass(frozen=True)
class _Sheet(SourceFile):
    """A sheet's cells as text in memory, under the workbook's name."""

    content: bytes = b""
    compression = None

    @property
    def info(self) -> dict[str, Any]:
        return {"type": "file", "size": len(self.content)}

    def open_raw(self) -> IO[bytes]:
        return io.BytesIO(self.content)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"content": self.content}
