"""One HTML page about a projection. It holds its own pictures, so it works offline."""

from base64 import b64encode
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from armillary import __version__
from armillary.analysis.clusters import agreement, overview
from armillary.analysis.enrichment import DISCOVERY_RATE, enrich
from armillary.errors import ArmillaryError, preview
from armillary.features.options import Names, Rules
from armillary.models.nec.tree import tree_of
from armillary.store.atomic import PathLike, replacing
from armillary.store.links import linked_paths
from armillary.views.data.atlas import Atlas
from armillary.views.data.spaces import MAP_AXES
from armillary.views.plots import clustering, components, plain
from armillary.views.render import markup
from armillary.views.render.files import rendered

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


DPI = 150


class Figure(NamedTuple):
    title: str
    caption: str
    view: Any = None  # None if the caption says why it could not be drawn

    @property
    def png(self) -> str:
        """In base 64."""
        return b64encode(rendered(self.view, dpi=DPI)).decode()


def report(
    placed: Any,
    output: PathLike,
    *,
    color: str | None = None,
    embedding: Any = None,
    features: Names = None,
    missing: Rules = None,
    sets: Any = None,
    ids: str | None = None,
    reference: str | None = None,
    overwrite: bool = False,
) -> None:
    """Write the map, its layers, its features and the course of its fit.

    Clusters come first, with `sets`, `ids` and `reference` as in `enrich`. The other keywords are
    those of `explore`.
    """
    if Path(output).suffix.lower() not in (".html", ".htm"):
        raise ArmillaryError(f"A report is a web page, so {output} should end in .html.")
    atlas = Atlas.of(placed, embedding=embedding, features=features, missing=missing, hold=False)
    inputs = linked_paths(placed, atlas.table.dataset, embedding, sets)
    with replacing(output, overwrite, inputs) as draft:
        jobs: list[Callable[[], Any]] = [partial(_map, atlas, color)]
        if sets or reference or tree_of(atlas.table.dataset):
            jobs += [partial(_attempt, *one) for one in figures(atlas, reference)]
            jobs += [lambda: list(listings(atlas, sets, ids, reference))]
        jobs += [partial(_attempt, *figure) for figure in _figures(atlas, color)]
        facts, *parts = atlas.table.each([lambda: dict(_facts(atlas)), *jobs])
        values = {"name": atlas.title, "facts": facts, "version": __version__}
        draft.write_text(markup.page("report.html", parts=[*chain(*parts)], **values), "utf-8")


def _facts(atlas: Atlas) -> Iterator[tuple[str, str]]:
    n_rows, n_placed = atlas.table.n_rows, atlas.table.summary(MAP_AXES[0]).n_values
    yield "Map", atlas.description
    yield "Rows", f"{n_rows:,}" + f", of which {n_rows - n_placed:,} unplaced" * (n_placed < n_rows)
    if (model := atlas.model) is None:
        return
    yield f"Features ({len(model.features_)})", preview(model.features_.names, 40)
    if model.features_.where:
        yield "Fitted where", model.features_.where
    for name, score in model.to_dataset().attrs["scores"].items():
        if score is not None:
            yield name.replace("_", " ").capitalize(), f"{score:.4g}"


def _figures(atlas: Atlas, color: str | None) -> Iterator[tuple[str, str, Callable[[], Any]]]:
    if color is not None:
        yield "Density", "Where the rows lie.", partial(plain.map, atlas)
    if atlas.model is not None:
        yield (
            "U-matrix",
            "How far each node lies from its neighbours. Ridges are the borders of clusters.",
            partial(plain.map, atlas, layer="U-matrix"),
        )
        yield (
            "Magnification",
            "How much of the data's space a patch of the map covers. It is high across gaps.",
            partial(plain.map, atlas, layer="magnification"),
        )
        yield (
            "Component planes",
            "Each feature over the map. Redundant features lie together.",
            partial(plain.component_planes, atlas),
        )
    if components.linear_part(atlas):
        yield "Scree", "Each component's share of the variance.", partial(plain.scree, atlas)
        yield "Loadings", "The features of the first component.", partial(plain.loadings, atlas)
    yield "Features", "Each line is a row.", partial(plain.parallel_coordinates, atlas, color=color)
    yield "Pairs", "The first four features.", partial(plain.scatter_matrix, atlas, color=color)
    if atlas.model is not None:
        yield "The fit", "Its objective at each step.", partial(plain.history, atlas)


def _map(atlas: Atlas, color: str | None) -> list[Figure]:
    """Without its map there is no report, so a fault here stops it."""
    return [
        Figure("The map", f"Every row, by {color or 'density'}.", plain.map(atlas, color=color))
    ]


def _attempt(title: str, caption: str, draw: Callable[[], Any]) -> list[Figure]:
    try:
        return [Figure(title, caption, draw())]
    except ArmillaryError as error:
        return [Figure(title, f"Not drawn. {error}")]
