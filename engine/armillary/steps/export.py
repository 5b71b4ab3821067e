from dataclasses import dataclass

from armillary.steps.groups import condition, own_options, rules
from armillary.steps.step import Writer, about, argument, option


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
        from armillary.catalogue.export import writer_of

        super().check()
        with about("output"):
            writer_of(self.output, self.into)

    def act(self) -> str:
        from armillary.catalogue.export import export

        rows = export(output=self.output, **self.keywords(*own_options(Export), "overwrite"))
        return f"Wrote {rows:,} rows to {self.output}"
