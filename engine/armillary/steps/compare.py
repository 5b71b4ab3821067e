"""`compare` and `crosstab`: two catalogues on one map, and one catalogue on two."""

from dataclasses import dataclass
from typing import Literal

import armillary
from armillary.steps.answers import Answer, CountsInCells, numbers
from armillary.steps.groups import condition
from armillary.steps.step import argument, option
from armillary.steps.text import as_records, as_text


@dataclass(frozen=True, kw_only=True)
class Compare(CountsInCells, Answer):
    """Reweight a reference sample to stand for a target catalogue on the same map.

    It prints the coverage, and the mean value in each tomographic bin with its error.
    """

    command = "compare"

    target: str = argument("The projection to calibrate.")
    reference: str = argument("The projection of the known sample, such as the spectra.")
    value: str | None = option("The reference's column to calibrate.", metavar="X")
    edges: str | None = numbers("Of the tomographic bins.")
    bin_by: str | None = option(
        "A column of both. By default, whole nodes are binned.", metavar="X"
    )
    min_rows: int | None = option("Reference rows that make a cell gold: 10.", metavar="N", least=1)
    tolerance: float | None = option(
        "By how many of a cell's deviations a feature's two means may differ: 0.25.",
        metavar="X",
        least=0,
    )
    reference_weights: str | None = option("The reference's own weights.", metavar="COLUMN")
    reference_where: str | None = condition("Use only such rows of the reference.")
    bins: int | None = option("Of the value's distribution: 60.", metavar="N", least=1)
    bootstrap: int | None = option("Replicas for the errors: 200.", metavar="N", least=2)
    seed: int = option("It fixes the bootstrap.", 0, metavar="N", least=0)
    write: Literal["gold", "reweighted", "cells", "bins", "distribution", "coarseness"] = option(
        "What the output holds. The first two are projections, for a .zarr store or a table.",
        "gold",
    )

    @property
    def writes_rows(self) -> bool:
        return self.write in ("gold", "reweighted")

    def act(self) -> str:
        options = self.keywords(
            *("value", "bin_by", "min_rows", "reference_weights", "reference_where"),
            *("tolerance", "bins", "seed"),
            n_bootstrap="bootstrap",
        )
        options |= self.counting | self.lists("edges")
        found = armillary.compare(self.target, self.reference, **options)
        if self.output:
            self.save(getattr(found, self.write))
        coverage = found.cells["coverage"].dropna()
        return as_text(
            {
                "coverage": found.coverage,
                "sampled": found.sampled,
                "effective_rows": found.effective_rows,
                "occupied_cells": len(coverage),
                "cells_without_gold": int((coverage == 0).sum()),
                "saved_in": self.output,
                "bins": as_records(found.bins),
            }
        )


@dataclass(frozen=True, kw_only=True)
class Crosstab(CountsInCells, Answer):
    """Cross-tabulate the cells of two maps of the same rows.

    The output is a table of the pairs; or, as a .zarr store, the first projection with each row's
    two cells, of which `explore` draws the table.
    """

    command = "crosstab"

    first: str = argument("A projection.")
    second: str = argument("The same catalogue on another map.")

    @property
    def writes_rows(self) -> bool:
        return self._to_store

    def act(self) -> str:
        if not self.writes_rows:
            return self.show(armillary.crosstab(self.first, self.second, **self.counting))
        crossed = armillary.crossed(self.first, self.second, **self.counting)
        self.save(crossed)
        return f"Wrote {crossed.sizes['row']:,} rows with their two cells to {self.output}"
