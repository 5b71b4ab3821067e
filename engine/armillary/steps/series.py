"""`series filter` and `series features`."""

from dataclasses import dataclass
from typing import Any

import armillary
from armillary.steps.groups import ReadsTables, condition, rules
from armillary.steps.step import OptionError, Writer, about, argument, option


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
        from armillary.catalogue.store import write_store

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
