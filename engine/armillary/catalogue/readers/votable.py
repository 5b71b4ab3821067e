"""VOTables, which astropy reads whole."""

from typing import IO
from xml.parsers.expat import ParserCreate

from astropy.io import votable

from armillary.catalogue.readers.objects import from_astropy
from armillary.catalogue.readers.source import ReadOptions, Source, choose_table
from armillary.catalogue.table import Table
from armillary.errors import ArmillaryError


def read(source: Source, options: ReadOptions) -> Table:
    with source.open() as file:
        _refuse_links(file, source)
    with source.open() as file:
        document = votable.parse(file.read, verify="ignore")
    for resource in document.resources:
        for info in resource.infos:
            if info.name == "QUERY_STATUS" and info.value == "ERROR":
                raise ArmillaryError(f"{source} reports a failed query: {info.content!r:.300}.")
    tables = list(document.iter_tables())
    names = {number: table.name or "" for number, table in enumerate(tables)}
    chosen = tables[choose_table(names, options.table, source)]
    return from_astropy(chosen.to_table(use_names_over_ids=True), str(source))


def _refuse_links(file: IO[bytes], source: Source) -> None:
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
