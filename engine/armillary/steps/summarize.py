from dataclasses import dataclass

import armillary
from armillary.steps.answers import Answer, CountsInCells, numbers
from armillary.steps.step import OptionError, argument, option


@dataclass(frozen=True, kw_only=True)
class Summarize(CountsInCells, Answer):
    """Give the statistics of columns in each node or cluster.

    The output is a table, such as a .csv. With --onto, it is that projection with the values and
    labels that its cells carry, as a .zarr store or a table.
    """

    command = "summarize"

    placed: str = argument("A projection onto a SOM, GTM or PPS.", metavar="PROJECTION")
    columns: list[str] | None = option("A column, glob, expression or condition.", metavar="X")
    classes: list[str] | None = option("A column whose numbers name classes.", metavar="X")
    by: str | None = option("Summarise the classes of this column apart.", metavar="X")
    soft: bool = option("Share each row among the nodes by its responsibilities.", False)
    quantiles: str | None = numbers("By default 0.16,0.5,0.84.")
    bins: int | None = option("Add histograms of so many bins.", metavar="N", least=1)
    onto: str | None = option("Carry the columns to its rows.", metavar="PROJECTION", role="input")
    min_rows: float | None = option("The known rows that support a cell.", metavar="N", least=1)

    @property
    def only_prints(self) -> bool:
        return not (self.output or self.onto)

    @property
    def writes_rows(self) -> bool:
        return bool(self.onto)

    def check(self) -> None:
        super().check()
        for name in self.keywords(*(("by", "quantiles", "bins") if self.onto else ("min_rows",))):
            raise OptionError(name, f"has no meaning with{'out' * (not self.onto)} --onto.")

    def act(self) -> str:
        from armillary.analysis.answers.summaries import as_table

        options = self.counting | self.lists("quantiles")
        options |= self.keywords("columns", "classes", "by", "soft", "bins", "onto", "min_rows")
        if not self.onto:
            return self.show(as_table(armillary.summarize(self.placed, **options)), most=5)
        carried = armillary.carry(self.placed, **options)
        self.save(carried)
        return f"Wrote {carried.sizes['row']:,} rows with what their cells carry to {self.output}"
