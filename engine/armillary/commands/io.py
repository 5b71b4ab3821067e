"""The commands that read and write tables: `ingest`, `info`, `simulate` and `export`."""

from collections.abc import Mapping

import armillary
from armillary.commands.base import Command, Writer, about, argument, json_option
from armillary.commands.text import as_json, as_text
from armillary.options.data import ExportOptions, IngestOptions, SimulateOptions, TableOptions


class Ingest(Writer, shares=[IngestOptions]):
    """Read table or matrix files into one catalogue store."""

    command = "ingest"

    sources: list[str] = argument("The files, folders, globs or URLs to read.", metavar="FILE...")

    @property
    def extends_output(self) -> bool:
        return bool(self.append)

    @property
    def accumulates(self) -> bool:
        return bool(self.append)

    def act(self) -> str:
        from armillary.features.schema import Schema

        options = self.keywords(IngestOptions) | self.writing
        catalogue = armillary.ingest(self.sources, self.output, **options)
        rows, columns = catalogue.sizes["row"], len(Schema.of(catalogue).addresses)
        lines = [f"{self.output} has {rows:,} rows and {columns:,} columns"]
        if self.join and (counts := catalogue.attrs["ingested"].get("matches")):
            lines.append(_matches_text(counts, self.join))
        return "\n".join(lines)


def _matches_text(counts: Mapping[str, int], joined: str) -> str:
    text = "Of the rows read, {matched:,} matched and {unmatched:,} are unmatched.".format(**counts)
    if "joined_rows" in counts:
        text += (
            f" The matches are {counts['joined_rows_matched']:,} of the {counts['joined_rows']:,} "
            f"rows of {joined}.\n{counts['ambiguous']:,} matched rows are ambiguous"
        )
        advice = ": see the columns ambiguous_match and best_match."
        text += advice if counts["ambiguous"] else "."
    return text


class Info(Command, shares=[TableOptions]):
    """Describe a store or a table, column by column.

    For each column it prints the type, the unit, the number of missing values, the range, and any
    values such as -99 that look like codes for missing data.
    """

    command = "info"

    source: str = argument("A catalogue, model, projection or table file.", metavar="STORE")
    json: bool = json_option()

    def act(self) -> str:
        from armillary.io.info import overview

        return (as_json if self.json else as_text)(overview(self.open(self.source)))


class Simulate(Writer, shares=[SimulateOptions]):
    """Simulate a seven-band survey of galaxies, stars and quasars.

    The catalogue holds each object's true class, redshift and magnitudes too.
    """

    command = "simulate"

    def act(self) -> str:
        armillary.simulate(self.output, **self.keywords(SimulateOptions) | self.writing)
        return f"Simulated {self.rows:,} rows in {self.output}"


class Export(Writer, shares=[ExportOptions]):
    """Write the results and the catalogue's columns as a table.

    The output's suffix gives the format: .parquet, .fits, .vot, .hdf5, .ecsv, .csv, .tsv or .h5ad.
    A name that ends in .qp.hdf5 gives the rows' distributions as a file that qp reads.
    """

    command = "export"

    source: str = argument("The projection, catalogue or model to export.", metavar="STORE")

    def check(self) -> None:
        from armillary.io.export import writer_of

        super().check()
        with about("output"):
            writer_of(self.output, self.into)

    def act(self) -> str:
        options = self.keywords(ExportOptions) | self.writing
        n_rows = armillary.export(self.source, self.output, **options)
        return f"Wrote {n_rows:,} rows to {self.output}"
