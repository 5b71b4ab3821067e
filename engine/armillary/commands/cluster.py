"""`cluster`, `enrich` and the two `series` commands."""

from dataclasses import dataclass
from typing import Any, Literal

import armillary
from armillary.commands.base import OptionError, Writer, about, argument, option
from armillary.commands.options import NamesGenes, ReadsTables, condition, rules
from armillary.commands.text import as_json, as_records, as_text

LISTED_PLATEAUS, LISTED_DISCOVERIES = 5, 20

Method = Literal[
    "negentropy", "ward", "average", "complete", "single", "weighted", "centroid", "median"
]


@dataclass(frozen=True, kw_only=True)
class Cluster(Writer):
    """Merge a map's nodes into clusters.

    The output is the projection with a column `cluster`, and the tree. Given such a projection,
    the tree is cut anew without reading the features.
    """

    command = "cluster"

    placed: str = argument("A projection onto a SOM, GTM or PPS.", metavar="PROJECTION")
    clusters: int | None = option("How many. By default, the data decide.", metavar="N", least=1)
    threshold: float | None = option("Or keep the merges up to this cost.", metavar="X", least=0)
    method: Method | None = option("By default negentropy; the rest are SciPy's linkages.")
    connected: bool | None = option("Keep each cluster in one piece on the map.")
    tree: str | None = option(
        "Use the tree of this clustered projection of the same map.", metavar="STORE", role="input"
    )
    reference: str | None = option("Compare with these labels.", metavar="COLUMN")
    json: bool = option("Print JSON.", False, role="manner")

    @property
    def only_prints(self) -> bool:
        return not self.output

    def check(self) -> None:
        super().check()
        if self.clusters is not None and self.threshold is not None:
            raise OptionError("threshold", "cannot go with --clusters. Give one of them.")

    def act(self) -> str:
        from armillary.io.projections import write_projection

        settings = self.keywords("threshold", "method", "connected", "tree", n_clusters="clusters")
        clustered = armillary.cluster(self.placed, **settings)
        summary = self._summary(clustered)
        if self.output:
            write_projection(clustered, self.output, overwrite=self.overwrite)
        return (as_json if self.json else as_text)(summary)

    def _summary(self, clustered: Any) -> dict[str, Any]:
        from armillary.analysis.clusters import overview, tree_in
        from armillary.analysis.projection import Projection

        projection = Projection(clustered)
        tree, match = (
            tree_in(projection),
            self.reference and armillary.agreement(projection, self.reference),
        )
        summary = {"method": tree.method, "clusters": tree.n_clusters, "saved_in": self.output}
        summary["plateaus"] = as_records(tree.plateaus.head(LISTED_PLATEAUS))
        summary["sizes"] = as_records(overview(projection, match or None))
        if match:
            summary["adjusted_rand_index"] = match.adjusted_rand
            summary["mutual_information"] = match.mutual_information
            lines = match.table.rename(columns={"cluster": "(cluster)"})
            summary["contingency"] = as_records(lines.reset_index())
        return summary


@dataclass(frozen=True, kw_only=True)
class Enrich(NamesGenes, Writer):
    """Test each cluster for gene sets or labels that are commoner in it than by chance.

    With --output, every test is written to a table, such as a .csv.
    """

    command = "enrich"

    placed: str = argument("A clustered projection.", metavar="PROJECTION")

    @property
    def only_prints(self) -> bool:
        return not self.output

    def check(self) -> None:
        from armillary.io.export import writer_of

        super().check()
        if not (self.sets or self.reference):
            raise OptionError("sets", "is missing. Give gene sets, or a --reference column.")
        if self.output:
            with about("output"):
                writer_of(self.output, None)

    def act(self) -> str:
        from armillary.analysis.enrichment import DISCOVERY_RATE

        tests = armillary.enrich(self.placed, **self.keywords("sets", "ids", "reference"))
        if self.output:
            armillary.export(tests, self.output, overwrite=self.overwrite)
        found = tests[tests["q"] <= DISCOVERY_RATE]
        summary = {"tests": len(tests), f"with q ≤ {DISCOVERY_RATE}": len(found)}
        strongest = as_records(found.head(LISTED_DISCOVERIES))
        return as_text(summary | {"saved_in": self.output, "strongest": strongest})


@dataclass(frozen=True, kw_only=True)
class ReadsSeries(ReadsTables, Writer):
    catalogue: str = argument("A catalogue store or a table file, with a column for each sample.")
    series: list[str] | None = option(
        "One experiment's columns, with * for the time: 'heat_*'.", metavar="[NAME=]PATTERN"
    )
    sheet: str | None = option(
        "Or a table with the columns sample, experiment and time.", metavar="FILE", role="input"
    )
    missing: list[str] | None = rules("A value that means not observed.")

    def write(self, catalogue: Any) -> None:
        from armillary.store.stores import write_store

        write_store(catalogue, self.output, kind="catalogue", overwrite=self.overwrite)


@dataclass(frozen=True, kw_only=True)
class FilterSeries(ReadsSeries):
    """Measure each row's periodic signal and its noise, and flag the best as `periodic`."""

    command = "series filter"

    period: list[str] | None = option(
        "The periods to search, in one experiment or all: 'heat=50:80'.", metavar="[NAME=]LOW:HIGH"
    )
    keep: float = option("The share of the rows to flag.", 0.5, metavar="X", least=0)

    def check(self) -> None:
        from armillary.analysis.series.periodicity import parse_periods

        super().check()
        if not self.period:
            raise OptionError("period", "is missing. Give the range to search, as in 50:80.")
        with about("period"):
            parse_periods(self.period)

    def act(self) -> str:
        settings = self.keywords("series", "sheet", "missing", "period", "keep")
        scored = armillary.periodicity(self.open(self.catalogue), **settings)
        self.write(scored)
        n_kept = int(scored["periodic"].sum())
        return f"Flagged {n_kept:,} of {scored.sizes['row']:,} rows as periodic in {self.output}"


@dataclass(frozen=True, kw_only=True)
class SeriesFeatures(ReadsSeries):
    """Describe the shape of each row's time courses by robust principal components.

    They become the output's default features. Fit a map to them with --scale none.
    """

    command = "series features"

    components: int = option("For each experiment.", 8, metavar="N", least=1)
    plain: bool = option("Use least squares, in place of the robust loss.", False)
    where: str | None = condition("Only such rows get features: 'periodic'.")
    seed: int = option("It fixes the sample.", 0, metavar="N", least=0)

    def act(self) -> str:
        settings = self.keywords(
            "series", "sheet", "missing", "where", n_components="components", random_state="seed"
        )
        shaped = armillary.series_features(
            self.open(self.catalogue), robust=not self.plain, **settings
        )
        self.write(shaped)
        return f"Wrote {shaped['shape'].shape[1]:,} features of shape to {self.output}"
