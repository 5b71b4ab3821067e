"""One HTML page about a projection. It holds its own pictures, so it works offline."""

from base64 import b64encode
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from armillary import __version__
from armillary.analysis.atlas import Atlas
from armillary.analysis.places.spaces import MAP_AXES
from armillary.catalogue.features.options import Names, Rules
from armillary.catalogue.links import linked_paths
from armillary.catalogue.output import PathLike, replacing
from armillary.errors import ArmillaryError, preview
from armillary.models.clustering.tree import tree_of
from armillary.views import cluster_report, components, markup, plain
from armillary.views.saving import rendered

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
            jobs += [partial(_attempt, *one) for one in cluster_report.figures(atlas, reference)]
            jobs += [lambda: list(cluster_report.listings(atlas, sets, ids, reference))]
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
