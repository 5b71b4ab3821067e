"""VOTables, which astropy reads whole."""

import warnings
from typing import IO, Any
from xml.parsers.expat import ParserCreate

from astropy.io import votable

from armillary.errors import ArmillaryError
from armillary.io.readers.objects import from_astropy
from armillary.io.readers.source import ReadOptions, SourceFile, choose_table
from armillary.io.table import SourceTable


def read(source: SourceFile, options: ReadOptions) -> SourceTable:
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
