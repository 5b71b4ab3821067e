"""Formats that astropy reads whole: VOTable, and the text formats ECSV, IPAC, MRT and CDS."""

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
from armillary.io.readers.text_blocks import refuse_truncated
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
    """Refuse the result of a query that failed or was cut at the archive's row limit."""
    for info in document.iter_info():
        status = str(info.value).upper() if info.name == "QUERY_STATUS" else "OK"
        if status == "ERROR":
            raise ArmillaryError(f"{source} reports a failed query: {info.content!r:.300}.")
        if status == "OVERFLOW" or str(info.value).startswith("truncated result"):  # VizieR's
            refuse_truncated(source, "votable", bool(options.format))


def _refuse_links(file: IO[bytes], source: SourceFile) -> None:
    """Refuse a STREAM that names an address, since astropy would fetch it."""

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
    # Gaia's bulk files spell a missing value "null".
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
    """Read a VizieR download: bare rows whose columns the ReadMe beside them describes."""
    reader = ascii.Cds(readme=str(source.beside("ReadMe").local))
    reader.data.table_name = source.plain_name
    return _read_aligned(source, options, reader.read)


def _read_aligned(source: SourceFile, options: ReadOptions, parse: Parser) -> SourceTable:
    """Read columns of fixed width, and refuse a truncated last line, which astropy would accept."""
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
