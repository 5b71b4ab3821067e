"""`summarize`, `compare`, `crosstab`, `outliers` and `alike`."""

from dataclasses import dataclass
from typing import Any, Literal

import armillary
from armillary.steps.groups import condition, rules
from armillary.steps.step import OptionError, Step, Writer, about, argument, option
from armillary.steps.text import as_records, as_text

LISTED_LINES = 20


def _numbers(name: str, text: str) -> list[float]:
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise armillary.ArmillaryError(
            f"Give numbers and commas, as in 0.1,0.5, not {text!r}."
        ) from None


def numbers(help: str) -> Any:
    return option(help, metavar="X,Y,...", parse=_numbers)


@dataclass(frozen=True, kw_only=True)
class Answer(Writer):
    """It prints its findings, and can also write a table or a projection."""

    @property
    def only_prints(self) -> bool:
        return not self.output

    @property
    def writes_rows(self) -> bool:
        return False

    def check(self) -> None:
        from armillary.catalogue.export import writer_of

        super().check()
        if self.output and not (self.writes_rows and self._to_store):
            with about("output"):
                writer_of(self.output, None)

    def save(self, result: Any) -> None:
        from armillary.catalogue.projection import write_projection

        if self.writes_rows and self._to_store:
            write_projection(result, self.output, overwrite=self.overwrite)
        else:
            armillary.export(result, self.output, overwrite=self.overwrite)

    def show(self, table: Any, most: int = LISTED_LINES) -> str:
        """All lines, or the first few of those that are saved."""
        if self.output:
            self.save(table)
        shown = table.head(most) if self.output else table
        # Ids and row numbers are for pasting, so they get no commas.
        shown = shown.astype(dict.fromkeys(shown.select_dtypes("integer"), str))
        return as_text({"lines": len(table), "saved_in": self.output, "table": as_records(shown)})

    def lists(self, *names: str) -> dict[str, Any]:
        return {name: _numbers(name, text) for name, text in self.keywords(*names).items()}

    @property
    def _to_store(self) -> bool:
        return self.output.rstrip("/").endswith(".zarr")


@dataclass(frozen=True, kw_only=True)
class CountsInCells(Step):
    per: Literal["node", "cluster"] | None = option("The cells. By default, nodes.")
    clusters: int | None = option("Or cut the map into so many clusters.", metavar="N", least=1)
    weights: str | None = option("The rows' weights.", metavar="COLUMN")
    where: str | None = condition("Count only such rows.")

    @property
    def counting(self) -> dict[str, Any]:
        return self.keywords("per", "weights", "where", n_clusters="clusters")


@dataclass(frozen=True, kw_only=True)
class Summarize(CountsInCells, Answer):
    """Give the statistics of columns in each node or cluster.

    The output is a table, such as a .csv. With --onto, it is that projection with the values and
    labels that its cells carry, as a .zarr store or a table.
    """

    command = "summarize"

    placed: str = argument("A projection onto a SOM, GTM or PPS.", metavar="PROJECTION")
    columns: list[str] | None = option("A column, an expression or a condition.", metavar="X")
    classes: list[str] | None = option("A column whose numbers name classes.", metavar="X")
    by: str | None = option("Summarise the classes of this column apart.", metavar="X")
    missing: list[str] | None = rules("A value that means unknown.")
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
        options |= self.keywords(
            "columns", "classes", "by", "missing", "soft", "bins", "onto", "min_rows"
        )
        if not self.onto:
            return self.show(as_table(armillary.summarize(self.placed, **options)), most=5)
        carried = armillary.carry(self.placed, **options)
        self.save(carried)
        return f"Wrote {carried.sizes['row']:,} rows with what their cells carry to {self.output}"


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
    missing: list[str] | None = rules("A value of the reference that means unknown.")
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
            *("value", "bin_by", "min_rows", "reference_weights", "reference_where", "missing"),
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
    """Cross-tabulate the cells of two maps of the same rows."""

    command = "crosstab"

    first: str = argument("A projection.")
    second: str = argument("The same catalogue on another map.")

    def act(self) -> str:
        return self.show(armillary.crosstab(self.first, self.second, **self.counting))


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
        from armillary.fitting.loop import blas

        found = armillary.outliers(self.placed, **self.keywords("where", "missing", "seed"))
        if not self.writes_rows:
            return self.show(found.strangest(self.count, self.columns))
        with blas().limit(limits=1):
            self.save(found.scored)
        return f"Scored {found.scored.sizes['row']:,} rows in {self.output}"


@dataclass(frozen=True, kw_only=True)
class Alike(Answer):
    """List the rows most like a given one."""

    command = "alike"

    placed: str = argument("A projection.", metavar="PROJECTION")
    row: int | None = option("Its position, from 0, as `outliers` lists it.", metavar="N", least=0)
    count: int = option("How many to list.", 10, metavar="N", least=1)
    columns: list[str] | None = option("More columns to list.", metavar="X")

    def check(self) -> None:
        super().check()
        if self.row is None:
            raise OptionError("row", "is missing. Say which row to match.")

    def act(self) -> str:
        return self.show(armillary.look_alikes(self.placed, self.row, self.count, self.columns))
