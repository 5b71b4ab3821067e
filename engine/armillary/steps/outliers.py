"""`outliers` and `alike`."""

from dataclasses import dataclass

import armillary
from armillary.steps.answers import LISTED_LINES, Answer
from armillary.steps.groups import condition, rules
from armillary.steps.step import OptionError, argument, option


@dataclass(frozen=True, kw_only=True)
class Outliers(Answer):
    """Rank the strangest rows, with the features to blame.

    The output is that list as a table; or, as a .zarr store, the projection with every row's score.
    """

    command = "outliers"

    placed: str = argument("A projection.", metavar="PROJECTION")
    count: int = option("How many to list.", LISTED_LINES, metavar="N", least=1)
    columns: list[str] | None = option("More columns to list.", metavar="X")
    where: str | None = condition("Learn from, and judge, only such rows.")
    missing: list[str] | None = rules("A value that --where must not take as a measurement.")
    seed: int = option("It fixes the sample.", 0, metavar="N", least=0)

    @property
    def writes_rows(self) -> bool:
        return self._to_store

    def act(self) -> str:
        found = armillary.outliers(self.placed, **self.keywords("where", "missing", "seed"))
        if not self.writes_rows:
            return self.show(found.strangest(self.count, self.columns))
        self.save(found.scored)
        return f"Scored {found.scored.sizes['row']:,} rows in {self.output}"


@dataclass(frozen=True, kw_only=True)
class Alike(Answer):
    """List the rows most like a given one.

    The first search of a large projection leaves an index beside it, PROJECTION.alike.
    """

    command = "alike"

    placed: str = argument("A projection.", metavar="PROJECTION")
    row: str | None = option(
        "Its position from 0, as `outliers` lists it; or else its id or name; or COLUMN=VALUE.",
        metavar="ROW",
    )
    count: int = option("How many to list.", 10, metavar="N", least=1)
    columns: list[str] | None = option("More columns to list.", metavar="X")

    def check(self) -> None:
        super().check()
        if self.row is None:
            raise OptionError("row", "is missing. Say which row to match.")

    def act(self) -> str:
        found = armillary.look_alikes(self.placed, self.row, self.count, self.columns)
        return self.show(found, like_row=str(found.attrs["like_row"]))
