"""What a report says about the clusters of a projection."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import pandas as pd

from armillary.analysis.atlas import Atlas
from armillary.analysis.clusters.agreement import agreement, overview
from armillary.analysis.clusters.enrichment import DISCOVERY_RATE, enrich
from armillary.views import clustering

TERMS_PER_CLUSTER = 6


class Listing(NamedTuple):
    title: str
    caption: str
    names: list[str]
    cells: list[list[str]]

    @classmethod
    def of(cls, title: str, caption: str, table: pd.DataFrame) -> "Listing":
        cells = table.astype(object).map(_cell).to_numpy().tolist()
        return cls(title, caption, [str(name) for name in table.columns], cells)


def figures(atlas: Atlas, reference: str | None) -> Iterator[tuple[str, str, Callable[[], Any]]]:
    yield "Clusters", "Pale nodes hold no rows.", partial(clustering.cluster_map, atlas)
    yield (
        "Prototypes",
        "Each cluster's mean and standard deviation. A flat one is noise.",
        partial(clustering.cluster_prototypes, atlas),
    )
    yield "Dendrogram", "The last merges, and the cut.", partial(clustering.dendrogram, atlas)
    yield "Plateaus", "A long step is stable structure.", partial(clustering.plateaus, atlas)
    if "periodicity" in atlas.columns:
        yield (
            "Noise against signal",
            "What differs between one period and the next, and what repeats.",
            partial(clustering.noise_against_signal, atlas, reference),
        )


def listings(atlas: Atlas, sets: Any, ids: str | None, reference: str | None) -> Iterator[Listing]:
    match = agreement(atlas, reference) if reference else None
    sizes = overview(atlas, match).rename(columns={"best_match": "best match"})
    yield Listing.of("The clusters", "With their shares of the rows.", sizes)
    if match:
        yield Listing.of(
            f"Clusters against {reference}",
            f"The adjusted Rand index is {match.adjusted_rand:.3f}, and the normalised mutual "
            f"information {match.mutual_information:.3f}.",
            match.table.reset_index(allow_duplicates=True),
        )
    if sets or reference:
        tests = enrich(atlas, sets, ids=ids, reference=reference)
        found = tests[tests["q"] <= DISCOVERY_RATE]
        shown = found.groupby("cluster").head(TERMS_PER_CLUSTER).sort_values(["cluster", "p"])
        yield Listing.of(
            "Enrichment",
            f"{len(found):,} of {len(tests):,} one-sided Fisher tests are discoveries, at a false "
            f"discovery rate of {DISCOVERY_RATE}. Each cluster's strongest {TERMS_PER_CLUSTER}:",
            shown.rename(columns=lambda name: name.replace("_", " ")),
        )


def _cell(value: Any) -> str:
    return "" if pd.isna(value) else f"{value:.3g}" if isinstance(value, float) else str(value)
