"""`ingest`, `info`, `simulate` and `export`."""

from dataclasses import dataclass

from armillary.commands.base import Writer, about, argument, option
from armillary.commands.options import ReadsTables, condition, own_options, rules
from armillary.commands.text import as_json, as_text


@dataclass(frozen=True, kw_only=True)
class Ingest(ReadsTables, Writer):
    """Read table or matrix files into one catalogue store."""

    command = "ingest"

    sources: list[str] = argument("Files, folders, globs or URLs.", metavar="FILE...")
    columns: list[str] | None = option("Keep only these names or globs.", metavar="COLUMNS")
    exclude: list[str] | None = option("Drop these names or globs.", metavar="COLUMNS")
    where: str | None = condition("Keep only such rows: 'mag_i < 25'.")
    sample: float | None = option("Keep a random share (below 1) or count of rows.", metavar="N")
    seed: int = option("Of the sample.", 0, metavar="N", least=0)
    missing: list[str] | None = rules("Store this value as a null.")
    join: str | None = option("A second table to add columns from.", metavar="FILE", role="input")
    join_on: str | None = option("The id to join by.", metavar="ID|OURS=THEIRS")
    append: bool = option("Add the files that the output does not hold yet.", False)

    @property
    def extends_output(self) -> bool:
        return self.append

    @property
    def accumulates(self) -> bool:
        return self.append

    def act(self) -> str:
        from armillary.features.schema import Schema
        from armillary.io.ingest import ingest

        options = self.keywords(*own_options(Ingest), "overwrite")
        catalogue = ingest(output=self.output, **options, **self.reading)
        rows, columns = catalogue.sizes["row"], len(Schema.of(catalogue).addresses)
        return f"{self.output} has {rows:,} rows and {columns:,} columns"


@dataclass(frozen=True, kw_only=True)
class Info(ReadsTables):
    """Describe a store or a table, column by column.

    Each has its type, unit, gaps, range and suspected sentinels.
    """

    command = "info"

    source: str = argument("A catalogue, model, projection or table file.", metavar="STORE")
    json: bool = option("Print JSON.", False)

    def act(self) -> str:
        from armillary.io.info import overview

        return (as_json if self.json else as_text)(overview(self.open(self.source)))


@dataclass(frozen=True, kw_only=True)
class Simulate(Writer):
    """Simulate a deep seven-band survey, with its truth."""

    command = "simulate"

    rows: int = option("How many objects.", 1_000_000, metavar="N", least=1)
    seed: int = option("With the rows, it fixes every value.", 0, metavar="N", least=0)

    def act(self) -> str:
        from armillary.datasets import simulate

        simulate(self.output, **self.keywords("rows", "seed", "overwrite"))
        return f"Simulated {self.rows:,} rows in {self.output}"


@dataclass(frozen=True, kw_only=True)
class Export(Writer):
    """Write the results and the catalogue's columns as a table.

    The output's suffix gives the format: .parquet, .fits, .vot, .csv, .tsv or .h5ad.
    """

    command = "export"

    source: str = argument("A projection, catalogue or model.", metavar="STORE")
    columns: list[str] | None = option("Only these of the catalogue's.", metavar="COLUMNS")
    exclude: list[str] | None = option("Leave these out.", metavar="COLUMNS")
    where: str | None = condition("Only such rows: 'node == 12'.")
    missing: list[str] | None = rules("A value that --where must not take as a measurement.")
    nodes: bool = option("Write the map's nodes instead of its rows.", False)
    into: str | None = option(
        "Add the results to a copy of this AnnData file.", metavar="FILE.h5ad", role="input"
    )
    prefix: str | None = option("Of the coordinates' names.", metavar="TEXT")

    def check(self) -> None:
        from armillary.io.export import writer_of

        super().check()
        with about("output"):
            writer_of(self.output, self.into)

    def act(self) -> str:
        from armillary.io.export import export

        rows = export(output=self.output, **self.keywords(*own_options(Export), "overwrite"))
        return f"Wrote {rows:,} rows to {self.output}"
