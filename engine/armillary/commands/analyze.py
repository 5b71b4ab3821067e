"""The commands that analyse a projection.

They are `summarize`, `compare`, `crosstab`, `outliers`, `alike`, `diagnose` and `drift`.
"""

import json
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

import armillary
from armillary.commands.base import Writer, about, argument, json_option
from armillary.commands.text import as_json, as_records, as_text
from armillary.errors import DriftError, OptionError, printable
from armillary.options.analysis import (
    BinningOptions,
    CarryOptions,
    CellOptions,
    CompareOptions,
    DiagnoseOptions,
    LookAlikeOptions,
    OutlierOptions,
    SummarizeOptions,
)
from armillary.options.base import RUNNING, changed, option
from armillary.options.data import TableOptions

LISTED_LINES = 20
FEWER_CELLS = "For larger cells, give --clusters N, or fit a map with fewer --nodes."


class Printer(Writer):
    """A command that prints its results, so that its output is optional."""

    @property
    def only_prints(self) -> bool:
        return not self.output


class Analysis(Printer):
    """A command whose output is a table or a projection."""

    @property
    def allows_store(self) -> bool:
        """Whether the result can be a projection, which may go to a store as well as a table."""
        return False

    def check(self) -> None:
        from armillary.io.export import writer_of

        super().check()
        if self.output and not (self.allows_store and self._to_store):
            with about("output"):
                writer_of(self.output, None)

    def save(self, result: Any) -> None:
        """Write the output, if there is one."""
        from armillary.io.projections import write_projection

        if self._to_store:
            write_projection(result, self.output, **self.writing)
        elif self.output:
            armillary.export(result, self.output, **self.writing)

    def show(self, table: Any, most: int = LISTED_LINES, **facts: Any) -> str:
        """Save a table if there is an output, and print its first lines; or else print it all."""
        self.save(table)
        shown = table.head(most) if self.output else table
        # Ids and row numbers are for pasting, so they get no commas.
        shown = shown.astype(dict.fromkeys(shown.select_dtypes("integer"), str))
        return as_text(
            facts | {"lines": len(table), "saved_in": self.output, "table": as_records(shown)}
        )

    @property
    def _to_store(self) -> bool:
        return self.output.rstrip("/").endswith(".zarr")


class Summarize(Analysis, shares=[SummarizeOptions, CarryOptions]):
    """Compute statistics of columns in each node, cluster or other cell, such as a sky pixel.

    The output is a table, such as a .csv file. With --onto, each row of that projection instead
    gets the values and labels of its cell, and the output is a .zarr store or a table.
    """

    command = "summarize"

    placed: str = argument(
        "A projection onto a SOM, GTM, PPS or embedding; or a catalogue, with --per.",
        metavar="PROJECTION",
    )

    @property
    def only_prints(self) -> bool:
        return not (self.output or self.onto)

    @property
    def allows_store(self) -> bool:
        return bool(self.onto)

    def check(self) -> None:
        super().check()
        for key in ("by", "quantiles", "bins") if self.onto else ("min_rows",):
            if key in self.given():
                raise OptionError(key, f"has no meaning with{'out' * (not self.onto)} --onto.")

    def act(self) -> str:
        from armillary.analysis.summarize import as_table

        if not self.onto:
            summary = armillary.summarize(self.placed, **self.keywords(SummarizeOptions))
            text, rows = self.show(as_table(summary), most=5), summary["rows"].values
            if {"node", "cluster"} & {*summary.dims} and (rows == 1).sum() > (rows > 1).sum():
                text += f"\n\nMost occupied cells hold a single row. {FEWER_CELLS}"
            return text
        carried = armillary.carry(self.placed, **self.keywords(CarryOptions))
        self.save(carried)
        return f"Wrote {carried.sizes['row']:,} rows with what their cells carry to {self.output}"


class Compare(Analysis, shares=[CompareOptions]):
    """Reweight a reference sample to represent a target catalogue.

    Both must be projected onto the same map. It prints how much of the target the reference
    covers, and the mean value in each tomographic bin with its error.
    """

    command = "compare"

    target: str = argument("The projection of the catalogue to calibrate.")
    reference: str = argument("The projection of the sample with known values, such as spectra.")
    write: Literal[
        "gold", "reweighted", "cells", "bins", "distribution", "replicas", "coarseness"
    ] = option(
        "What the output holds: the target with its gold sample flagged, or the reweighted "
        "reference, as a .zarr store or a table; or a table of statistics. The bootstrap "
        "replicas of the distribution can go to a .qp.hdf5 file, which qp reads.",
        "gold",
        heading=RUNNING,
    )

    @property
    def allows_store(self) -> bool:
        return self.write in ("gold", "reweighted")

    def act(self) -> str:
        found = armillary.compare(self.target, self.reference, **self.keywords(CompareOptions))
        if self.output:
            self.save(getattr(found, self.write))
        coverage = found.cells["coverage"].dropna()
        text = as_text(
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
        if found.sampled < 0.5:
            text += (
                f"\n\nMost of the target lies in cells with fewer than {found.min_rows:,} "
                f"reference rows. {FEWER_CELLS}"
            )
        return text


class Crosstab(Analysis, shares=[CellOptions]):
    """Cross-tabulate the cells of two maps of the same rows.

    The output is a table with a line for each pair of cells. A .zarr output is instead the first
    projection with each row's two cells, from which `armillary explore` draws the table.
    """

    command = "crosstab"
    allows_store = True

    first: str = argument("A projection.")
    second: str = argument("A projection of the same catalogue onto another map.")

    def act(self) -> str:
        if not self._to_store:
            return self.show(
                armillary.crosstab(self.first, self.second, **self.keywords(CellOptions))
            )
        crossed = armillary.crossed(self.first, self.second, **self.keywords(CellOptions))
        self.save(crossed)
        return f"Wrote {crossed.sizes['row']:,} rows with their two cells to {self.output}"


class ListOutliers(Analysis, shares=[OutlierOptions]):
    """List the most unusual rows, and the features responsible.

    The output is that list as a table. A .zarr output is instead the projection with a score for
    every row.
    """

    command = "outliers"
    allows_store = True

    placed: str = argument("The projection whose rows to score.", metavar="PROJECTION")
    count: int = changed(LookAlikeOptions, "count", default=LISTED_LINES, heading="Outliers")
    columns: list[str] | None = changed(LookAlikeOptions, "columns", heading="Outliers")

    def act(self) -> str:
        found = armillary.outliers(self.placed, **self.keywords(OutlierOptions))
        if not self._to_store:
            return self.show(found.strangest(self.count, self.columns))
        self.save(found.scored)
        return f"Scored {found.scored.sizes['row']:,} rows in {self.output}"


class Alike(Analysis, shares=[LookAlikeOptions]):
    """List the rows that are most similar to a given one.

    The first search of a large projection saves an index beside it, named PROJECTION.alike.
    """

    command = "alike"

    placed: str = argument("The projection to search.", metavar="PROJECTION")

    def check(self) -> None:
        super().check()
        if self.row is None:
            raise OptionError("row", "is missing. Say which row to match.")

    def act(self) -> str:
        found = armillary.look_alikes(self.placed, **self.keywords(LookAlikeOptions))
        return self.show(found, like_row=str(found.attrs["like_row"]))


class Diagnose(Printer, shares=[DiagnoseOptions, TableOptions]):
    """Measure how well 2-D layouts represent their data.

    A layout may be a projection's own, or come from UMAP, t-SNE or any other method. With
    --output, the first layout and its mesh are saved for `armillary explore` and `project`.
    """

    command = "diagnose"

    catalogue: str = argument("The data: a projection, a catalogue store or a table file.")
    embedding: list[str] | None = option(
        "A layout among the catalogue's columns: two names as in 'x;y', a glob or a matrix column.",
        metavar="COLUMNS",
        heading="Layouts",
    )
    json: bool = json_option()

    def check(self) -> None:
        from armillary.analysis.diagnostics.diagnose import Binning

        super().check()
        Binning(**self.keywords(BinningOptions))

    def act(self) -> str:
        from armillary.analysis.diagnostics.layouts import name_of
        from armillary.io.projections import write_projection

        files = self.layout or []
        names_differ = len(set(map(name_of, files))) == len(files)
        layouts: dict[str, Any] = {name_of(path) if names_differ else path: path for path in files}
        layouts |= {text: [*map(str.strip, text.split(";"))] for text in self.embedding or []}
        options = self.keywords(DiagnoseOptions) | {"layout": layouts}
        found = armillary.diagnose(self.open(self.catalogue), **options)
        if self.output:
            write_projection(found.placed, self.output, **self.writing)
        mesh = f"{len(found.mesh.bins_):,} vertices and {len(found.mesh.edges_):,} edges"
        report = {"features": found.mesh.features_.names, "mesh": mesh, "saved_in": self.output}
        report |= found.placed.attrs["diagnosis"]
        if self.json:
            return as_json(report | {"verdict": found.verdict})
        return "\n".join([as_text(report), "", *map(printable, found.verdict.splitlines())])


class Drift(Printer):
    """Measure how new rows differ from reference rows on one map.

    The exit status is 3 if a threshold is passed. After `armillary project --new-rows`, the last
    batch of rows is tested. With --output, so is every batch that has not yet passed, which the
    JSON report keeps track of.
    """

    command = "drift"

    reference: str = argument("The projection of the reference rows.")
    placed: str = argument("The projection of the rows to test.")
    max_occupancy_shift: float | None = option(
        "Fail if more than this share of the rows has moved between nodes.", least=0
    )
    max_score_shift: float | None = option(
        "Fail if the mean log-density, or on a SOM or an embedding the mean distance, has moved by "
        "more than this many standard deviations.",
        least=0,
    )
    accept: bool = option(
        "Accept all batches so far, whether or not they have drifted.", False, role="execution"
    )

    def act(self) -> str:
        from armillary.analysis.drift import drift
        from armillary.store.atomic import replacing

        reference, placed = armillary.open(self.reference), armillary.open(self.placed)
        ends = dict(placed.attrs.get("batches") or [(None, placed.sizes.get("row"))])
        batches = dict(zip(ends, pairwise([0, *ends.values()]), strict=True))
        passed = self._last_passed()
        for batch in self._to_test(list(batches), passed):
            report = drift(reference, placed, rows=slice(*batches[batch]))
            if excesses := self._excesses(report):
                break
            passed = batch
        if self.output:
            with replacing(self.output, bool(self.overwrite)) as draft:
                draft.write_text(as_json(report | {"last_passed": passed}), encoding="utf-8")
        if excesses:
            first, end = batches[batch]
            advice = " To keep these rows and go on, use --accept once." if self.output else ""
            raise DriftError(
                f"Rows {first:,} to {end - 1:,} of {self.placed} have drifted: {excesses}."
                f"{advice}\n{as_text(report)}"
            )
        return as_text(report)

    def _to_test(self, batches: list[str], passed: str | None) -> list[str]:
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
