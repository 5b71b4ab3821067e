"""`summarize`, `compare`, `crosstab`, `outliers`, `alike` and `drift`."""

import json
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

import armillary
from armillary.commands.base import Command, OptionError, Writer, about, argument, option
from armillary.commands.options import condition, rules
from armillary.commands.text import as_json, as_records, as_text
from armillary.errors import DriftError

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
        from armillary.io.export import writer_of

        super().check()
        if self.output and not (self.writes_rows and self._to_store):
            with about("output"):
                writer_of(self.output, None)

    def save(self, result: Any) -> None:
        from armillary.io.projections import write_projection

        if self.writes_rows and self._to_store:
            write_projection(result, self.output, overwrite=self.overwrite)
        else:
            armillary.export(result, self.output, overwrite=self.overwrite)

    def show(self, table: Any, most: int = LISTED_LINES, **facts: Any) -> str:
        """All lines, or the first few of those that are saved."""
        if self.output:
            self.save(table)
        shown = table.head(most) if self.output else table
        # Ids and row numbers are for pasting, so they get no commas.
        shown = shown.astype(dict.fromkeys(shown.select_dtypes("integer"), str))
        return as_text(
            facts | {"lines": len(table), "saved_in": self.output, "table": as_records(shown)}
        )

    def lists(self, *names: str) -> dict[str, Any]:
        return {name: _numbers(name, text) for name, text in self.keywords(*names).items()}

    @property
    def _to_store(self) -> bool:
        return self.output.rstrip("/").endswith(".zarr")


@dataclass(frozen=True, kw_only=True)
class CountsInCells(Command):
    per: Literal["node", "cluster"] | None = option("The cells. By default, nodes.")
    clusters: int | None = option("Or cut the map into so many clusters.", metavar="N", least=1)
    weights: str | None = option("The rows' weights.", metavar="COLUMN")
    where: str | None = condition("Count only such rows.")
    missing: list[str] | None = rules("A value that means unknown, or not detected.")

    @property
    def counting(self) -> dict[str, Any]:
        return self.keywords("per", "weights", "where", "missing", n_clusters="clusters")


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
        from armillary.analysis.summarize import as_table

        options = self.counting | self.lists("quantiles")
        options |= self.keywords("columns", "classes", "by", "soft", "bins", "onto", "min_rows")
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


@dataclass(frozen=True, kw_only=True)
class Drift(Writer):
    """Measure how new rows differ from reference rows on the same map.

    Past a threshold, the exit status is 3. After `project --new-rows`, the last batch is judged.
    With --output, so is every batch that has not yet passed: the JSON report keeps track.
    """

    command = "drift"

    reference: str = argument("The projection to compare with.")
    placed: str = argument("The projection to judge.")
    max_occupancy_shift: float | None = option(
        "Fail if more than this share of the rows has moved between nodes.", metavar="X", least=0
    )
    max_score_shift: float | None = option(
        "Fail if the mean score has moved by more standard deviations.", metavar="X", least=0
    )
    accept: bool = option("Let the batches so far pass, drifted or not.", False, role="manner")

    @property
    def only_prints(self) -> bool:
        return not self.output

    def act(self) -> str:
        from armillary.analysis.drift import drift
        from armillary.store.atomic import replacing

        reference, placed = armillary.open(self.reference), armillary.open(self.placed)
        ends = dict(placed.attrs.get("batches") or [(None, placed.sizes.get("row"))])
        batches = dict(zip(ends, pairwise([0, *ends.values()]), strict=True))
        passed = self._last_passed()
        for batch in self._to_judge(list(batches), passed):
            report = drift(reference, placed, rows=slice(*batches[batch]))
            if excesses := self._excesses(report):
                break
            passed = batch
        if self.output:
            with replacing(self.output, self.overwrite) as draft:
                draft.write_text(as_json(report | {"last_passed": passed}), encoding="utf-8")
        if excesses:
            first, end = batches[batch]
            advice = " To keep these rows and go on, use --accept once." if self.output else ""
            raise DriftError(
                f"Rows {first:,} to {end - 1:,} of {self.placed} have drifted: {excesses}."
                f"{advice}\n{as_text(report)}"
            )
        return as_text(report)

    def _to_judge(self, batches: list[str], passed: str | None) -> list[str]:
        waiting = batches[batches.index(passed) + 1 :] if passed in batches else batches
        return waiting if waiting and self.output and not self.accept else batches[-1:]

    def _last_passed(self) -> str | None:
        """The batch up to which all have passed, by the report that is about to be replaced."""
        try:
            return json.loads(Path(self.output).expanduser().read_bytes())["last_passed"]
        except (OSError, ValueError, KeyError, TypeError):
            return None

    def _excesses(self, report: dict[str, Any]) -> str:
        limits = {"occupancy": self.max_occupancy_shift, "score": self.max_score_shift}
        return "; ".join(
            f"the {name} shift is {shift:.3g}, past the threshold of {limit:g}"
            for name, limit in ({} if self.accept else limits).items()
            if limit is not None and abs(shift := report[f"{name}_shift"]) > limit
        )
