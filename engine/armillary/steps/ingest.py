from dataclasses import dataclass

from armillary.steps.groups import ReadsTables, condition, own_options, rules
from armillary.steps.step import Writer, argument, option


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
        from armillary.catalogue.features.schema import Schema
        from armillary.catalogue.ingest import ingest

        options = self.keywords(*own_options(Ingest), "overwrite")
        catalogue = ingest(output=self.output, **options, **self.reading)
        rows, columns = catalogue.sizes["row"], len(Schema.of(catalogue).addresses)
        return f"{self.output} has {rows:,} rows and {columns:,} columns"
