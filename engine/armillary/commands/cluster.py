"""The commands for clusters and time courses: `cluster`, `markers`, `enrich` and others."""

from typing import Any

import armillary
from armillary.commands.analyze import Analysis, Printer
from armillary.commands.base import Writer, about, argument, json_option
from armillary.commands.text import as_json, as_records, as_text
from armillary.errors import OptionError
from armillary.options.analysis import (
    ClusterOptions,
    EnrichOptions,
    MarkerOptions,
    PeriodicityOptions,
    ProportionOptions,
    SeriesFeatureOptions,
)
from armillary.options.base import changed, option
from armillary.options.data import TableOptions
from armillary.options.spelling import spell

LISTED_PLATEAUS, LISTED_MARKERS, LISTED_DISCOVERIES = 5, 5, 20
ONE_GROUP = "No groups are separate. To divide the rows anyway, pass --clusters or --resolution."


class ClusterNodes(Printer, shares=[ClusterOptions]):
    """Merge the nodes of a map into clusters.

    The output is the projection with a new column, `cluster`, and the tree of merges. If the input
    has such a tree already, it is cut again without reading the features.
    """

    command = "cluster"

    placed: str = argument("A projection onto a SOM, GTM, PPS or embedding.", metavar="PROJECTION")
    reference: str | None = changed(EnrichOptions, "reference", heading="Clustering")
    stability: bool = option(
        "List how well each cluster returns on ten subsamples of the rows, from 0 to 1.",
        False,
        heading="Clustering",
    )
    json: bool = json_option()

    def check(self) -> None:
        super().check()
        self.check_rows_output()
        if self.clusters is not None and self.threshold is not None:
            raise OptionError("threshold", "cannot go with --clusters. Give one of them.")

    def act(self) -> str:
        clustered = armillary.cluster(self.placed, **self.keywords(ClusterOptions))
        summary = self._summary(clustered)
        if self.output:
            self.write_rows(clustered)
        return (as_json if self.json else as_text)(summary)

    def _summary(self, clustered: Any) -> dict[str, Any]:
        from armillary.analysis.clusters import overview, tree_in
        from armillary.analysis.projection import Projection

        projection = Projection(clustered)
        tree = tree_in(projection)
        match = armillary.agreement(projection, self.reference) if self.reference else None
        summary = {"method": tree.method, "clusters": tree.n_clusters, "saved_in": self.output}
        plateaus = tree.plateaus.head(LISTED_PLATEAUS)
        if tree.method == "modularity" and not self.json:  # it weighs no cut but its own
            plateaus = plateaus.drop(columns="supported")
        summary["plateaus"] = as_records(plateaus)
        sizes = overview(projection, match)
        if self.stability:
            sizes["stability"] = armillary.stability(projection)
        summary["sizes"] = as_records(sizes)
        if tree.method == "modularity" and tree.supported == (tree.n_clusters,) == (1,):
            summary["note"] = spell(ONE_GROUP)
        if match:
            summary["adjusted_rand_index"] = match.adjusted_rand
            summary["mutual_information"] = match.mutual_information
            lines = match.table.rename(columns={"cluster": "(cluster)"})
            summary["contingency"] = as_records(lines.reset_index())
        return summary


class ClusterAnalysis(Analysis):
    placed: str = argument("A projection that `armillary cluster` wrote.", metavar="PROJECTION")


class Markers(ClusterAnalysis, shares=[MarkerOptions]):
    """Rank the features that set each cluster apart.

    Each cluster is compared with all other rows by Welch's t-test. The best five of each are
    printed. With --output, all are written to a table, such as a .csv file. The clusters were
    chosen to differ, so the p-values are too small, and serve only to rank.
    """

    command = "markers"

    def act(self) -> str:
        table = armillary.markers(self.placed, **self.keywords(MarkerOptions))
        self.save(table)
        best = table.groupby("cluster").head(self.count or LISTED_MARKERS)
        shown = best.drop(columns=["score", "p"]).round(2).assign(q=best["q"].map("{:.1e}".format))
        facts = {"clusters": table["cluster"].nunique(), "saved_in": self.output}
        return as_text(facts | {"best": as_records(shown)})


class Proportions(ClusterAnalysis, shares=[ProportionOptions]):
    """Tabulate the share of each sample's rows that lies in each cluster.

    The output is a table, such as a .csv file, with a line for each sample and a column for each
    cluster. Clusters that have the same name are added together.
    """

    command = "proportions"

    def act(self) -> str:
        table = armillary.proportions(self.placed, **self.keywords(ProportionOptions))
        return self.show(table.rename(columns=str).reset_index())


class Enrich(ClusterAnalysis, shares=[EnrichOptions]):
    """Test each cluster for over-represented gene sets or labels.

    With --output, every test is written to a table, such as a .csv file.
    """

    command = "enrich"

    def check(self) -> None:
        super().check()
        if not (self.sets or self.reference):
            raise OptionError("sets", "is missing. Give gene sets, or a --reference column.")

    def act(self) -> str:
        from armillary.analysis.enrichment import DISCOVERY_RATE

        tests = armillary.enrich(self.placed, **self.keywords(EnrichOptions))
        self.save(tests)
        found = tests[tests["q"] <= DISCOVERY_RATE]
        summary = {"tests": len(tests), f"with q ≤ {DISCOVERY_RATE}": len(found)}
        strongest = as_records(found.head(LISTED_DISCOVERIES))
        return as_text(summary | {"saved_in": self.output, "strongest": strongest})


class Series(Writer, shares=[TableOptions]):
    """A command that adds columns to a catalogue of time courses."""

    catalogue: str = argument("A catalogue store or a table file, with a column for each sample.")

    def write(self, catalogue: Any) -> None:
        from armillary.store.stores import write_store

        write_store(catalogue, self.output, kind="catalogue", **self.writing)


class FilterSeries(Series, shares=[PeriodicityOptions]):
    """Flag the rows with the strongest periodic signal.

    The output is the catalogue with each row's signal and noise, and a column `periodic`.
    """

    command = "series filter"

    def check(self) -> None:
        from armillary.analysis.series.periodicity import parse_periods

        super().check()
        if not self.period:
            raise OptionError("period", "is missing. Give the range to search, as in 50:80.")
        with about("period"):
            parse_periods(self.period)

    def act(self) -> str:
        settings = self.keywords(PeriodicityOptions)
        scored = armillary.periodicity(self.open(self.catalogue), **settings)
        self.write(scored)
        n_kept = int(scored["periodic"].sum())
        return f"Flagged {n_kept:,} of {scored.sizes['row']:,} rows as periodic in {self.output}"


class SeriesFeatures(Series, shares=[SeriesFeatureOptions]):
    """Describe the shape of each row's time courses by robust principal components.

    They become the output's default features. Fit a map to them with `--scale none`.
    """

    command = "series features"

    plain: bool = option(
        "Use least squares instead of the robust loss.", False, heading="Shape features"
    )

    def act(self) -> str:
        settings = self.keywords(SeriesFeatureOptions)
        shaped = armillary.series_features(
            self.open(self.catalogue), robust=not self.plain, **settings
        )
        self.write(shaped)
        return f"Wrote {shaped['shape'].shape[1]:,} features of shape to {self.output}"
