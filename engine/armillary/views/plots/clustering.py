"""The views of `clusters` as functions that return HoloViews objects. Keywords are as in `plain`.

Each takes a projection onto a map. `n_clusters` is by default the cut that `cluster` stored.
"""

from dataclasses import replace
from typing import Any, Unpack

import holoviews as hv

from armillary.analysis.clusters import own_column
from armillary.estimators.checks import check_choice
from armillary.stats.categories import MISSING
from armillary.views.data.atlas import Atlas
from armillary.views.data.selection import Classes, Selection
from armillary.views.plots import clusters, plain
from armillary.views.plots.plain import Look
from armillary.views.render.view import View


def cluster_map(placed: Any, n_clusters: int | None = None, **look: Unpack[Look]) -> hv.Overlay:
    """Each node in its cluster's colour, and paler if it holds no rows."""
    atlas = Atlas.of(placed)
    size = round(560 * atlas.aspect**0.5), round(560 / atlas.aspect**0.5)
    return _drawn(clusters.ClusterMap(), atlas, n_clusters, look, size)


def dendrogram(placed: Any, n_clusters: int | None = None, **look: Unpack[Look]) -> hv.Overlay:
    """The top of the tree, and the cut."""
    return _drawn(clusters.Dendrogram(), placed, n_clusters, look, (760, 340))


def plateaus(placed: Any, n_clusters: int | None = None, **look: Unpack[Look]) -> hv.Overlay:
    """The count of clusters against the threshold, with its longest plateaus."""
    return _drawn(clusters.Plateaus(), placed, n_clusters, look, (560, 320))


def cluster_prototypes(
    placed: Any,
    n_clusters: int | None = None,
    bars: clusters.Bars = "deviation",
    **look: Unpack[Look],
) -> hv.Overlay:
    """Each cluster's mean, with its standard "deviation" or "error"."""
    check_choice("bars", bars, ("deviation", "error"))
    return _drawn(clusters.Prototypes(bars), placed, n_clusters, look, (980, 720))


def contingency(placed: Any, n_clusters: int | None = None, **look: Unpack[Look]) -> hv.Overlay:
    """The rows of each cluster in each class of the `color` column."""
    return _drawn(clusters.Contingency(), placed, n_clusters, look, (560, 420))


def noise_against_signal(placed: Any, reference: str | None = None) -> hv.Overlay:
    """The two measures of `periodicity`, with the rows that have a `reference` label in colour."""
    atlas = Atlas.of(placed)
    if reference is None:
        return plain.scatter(atlas, "signal", "noise", color="periodic")
    column = own_column(atlas, reference)
    labels = tuple(label for label in atlas.table.classes(column).labels if label != MISSING)
    marked = Selection().then("new", Classes(column, labels))
    return plain.scatter(atlas, "signal", "noise", color=column, categorical=True, where=marked)


def _drawn(
    view: View, placed: Any, n_clusters: int | None, look: Look, size: tuple[int, int]
) -> hv.Overlay:
    return plain.drawn(
        view, replace(plain.scene_of(placed, look), n_clusters=n_clusters), look, size
    )
