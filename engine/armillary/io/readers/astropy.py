"""VOTables, which astropy reads whole.

Text tables that declare their columns, which astropy reads whole: ECSV, IPAC and CDS.
"""

import warnings
from collections.abc import Callable
from functools import partial
from typing import IO, Any
from xml.parsers.expat import ParserCreate

from astropy.io import ascii, votable
from astropy.units import UnitsWarning

from armillary.errors import ArmillaryError
from armillary.io.options import ReadOptions, choose_table
from armillary.io.readers.objects import from_astropy
from armillary.io.table import SourceTable
from armillary.store.files import SourceFile

Parser = Callable[[list[str]], Any]


def read_votable(source: SourceFile, options: ReadOptions) -> SourceTable:
    with source.open() as file:
        _refuse_links(file, source)
    with source.open() as file:
        document = votable.parse(file.read, verify="ignore")
    _check_status(document, source, options)
    tables = list(document.iter_tables())
    names = {number: table.name or "" for number, table in enumerate(tables)}
    chosen = tables[choose_table(names, options.table, source)]
    return from_astropy(chosen.to_table(use_names_over_ids=True), str(source))


def _check_status(document: Any, source: SourceFile, options: ReadOptions) -> None:
    """An archive reports how its query went above the rows, or below them if it failed late."""
    for info in document.iter_info():
        status = str(info.value).upper() if info.name == "QUERY_STATUS" else "OK"
        if status == "ERROR":
            raise ArmillaryError(f"{source} reports a failed query: {info.content!r:.300}.")
        if status == "OVERFLOW":
            fault = f"{source} is incomplete: the archive cut it at a row limit (OVERFLOW)."
            if not options.format:
                raise ArmillaryError(
                    f"{fault} Repeat the query with a larger MAXREC, or as an asynchronous job. "
                    "To read the rows that are there, pass --format votable."
                )
            warnings.warn(fault, stacklevel=2)


def _refuse_links(file: IO[bytes], source: SourceFile) -> None:
    """astropy would fetch whatever address a STREAM names."""

    def check(tag: str, attributes: dict[str, str]) -> None:
        if tag.endswith("STREAM") and any(key.endswith("href") for key in attributes):
            raise ArmillaryError(
                f"{source} only links to its rows, and links are not followed. "
                "Download the table itself."
            )

    parser = ParserCreate()
    parser.StartElementHandler = check
    parser.ParseFile(file)


def read_ecsv(source: SourceFile, options: ReadOptions) -> SourceTable:
    # Gaia's bulk files spell a gap "null".
    parse = partial(ascii.read, guess=False, format="ecsv", fill_values=[("", "0"), ("null", "0")])
    lines = _lines(source, options)
    if all(line.startswith("#") for line in lines if line):
        raise ArmillaryError(f"{source} is cut short: it ends inside its header.")
    return _parse(source, lines, parse)


def read_ipac(source: SourceFile, options: ReadOptions) -> SourceTable:
    return _read_aligned(source, options, partial(ascii.read, guess=False, format="ipac"))


def read_mrt(source: SourceFile, options: ReadOptions) -> SourceTable:
    return _read_aligned(source, options, partial(ascii.read, guess=False, format="cds"))


def read_cds(source: SourceFile, options: ReadOptions) -> SourceTable:
    """A VizieR catalogue as it is downloaded: bare rows, which the ReadMe beside them describes."""
    reader = ascii.Cds(readme=str(source.beside("ReadMe").local))
    reader.data.table_name = source.plain_name
    return _read_aligned(source, options, reader.read)


def _read_aligned(source: SourceFile, options: ReadOptions, parse: Parser) -> SourceTable:
    """Columns of fixed width, in which a cut line would pass for one that ends in gaps."""
    lines = _lines(source, options)
    table = _parse(source, lines, parse)
    rows = lines[-max(sum(table.sizes or ()), 1) :]
    if lines[-1] and len(lines[-1]) < max(len(row.rstrip()) for row in rows):
        raise ArmillaryError(
            f"{source} is cut short: line {len(lines):,} stops before its last column. "
            "If that row is whole, end it with a line break."
        )
    return table


def _lines(source: SourceFile, options: ReadOptions) -> list[str]:
    """The last is empty if the file ends in a line break."""
    with source.open_text(options.encoding) as text:
        return text.read().split("\n")


def _parse(source: SourceFile, lines: list[str], parse: Parser) -> SourceTable:
    end = max((number for number, line in enumerate(lines, 1) if line), default=1)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UnitsWarning)  # units are kept as they are written
        return from_astropy(parse(lines[:end]), str(source))
