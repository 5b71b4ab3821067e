"""Views of the cluster tree. All of them show the number of clusters that the scene has."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, Unpack, get_args

import holoviews as hv
import numpy as np
import pandas as pd
from numpy.typing import NDArray

from armillary.analysis.clusters import Agreement, agreement, prototypes, tree_in
from armillary.analysis.series.design import recorded_in, spans_of
from armillary.errors import ArmillaryError
from armillary.estimators.checks import check_choice
from armillary.models.nec.tree import ClusterTree
from armillary.views.data.atlas import Atlas
from armillary.views.data.selection import Cluster, Selection
from armillary.views.data.spaces import Window
from armillary.views.plots.base import (
    ViewOptions,
    documented,
    feature_labels,
    features_note,
    plot,
    scene_of,
    size_for,
)
from armillary.views.plots.maps import MapView
from armillary.views.plots.menu import MenuEntry, Select
from armillary.views.render import color_mapping, palettes
from armillary.views.render.picture import Entry, Line, Marks, Picture, Text, number, vertical_bars
from armillary.views.render.scene import Scene
from armillary.views.render.view import Cell, Clicked, Margins, Montage, View, grid

MAX_NUMBERED, MAX_PROTOTYPES = 60, 36
MIN_LEAVES, MAX_LEAVES = 24, 200
MAX_CLASSES = 30
MARKED_PLATEAUS = 3
THRESHOLD_AXIS = "log₁₀ threshold"
HELD, EMPTY = 170, 70  # the opacity of a node with rows, and of one without
HEADING, MARGIN = 20, 34  # pixels above a prototype, and to its left
FOOTING = 64  # pixels for the classes' names
NAMED_AREA = 30_000  # pixels that a prototype needs to have room for the names

Bars = Literal["deviation", "error"]


@documented
def cluster_map(
    placed: Any, n_clusters: int | None = None, **options: Unpack[ViewOptions]
) -> hv.Overlay:
    """Draw each node in the colour of its cluster. Nodes that hold no rows are paler.

    Examples
    --------
    {som}
    >>> plot = views.cluster_map(placed, 4)
    """
    scene = scene_at(placed, n_clusters, options)
    return plot(ClusterMap(), scene, options, size_for(560, scene.atlas.aspect))


@documented
def dendrogram(
    placed: Any, n_clusters: int | None = None, **options: Unpack[ViewOptions]
) -> hv.Overlay:
    """Draw the last merges of the cluster tree, and the level at which it is cut.

    Examples
    --------
    {som}
    >>> plot = views.dendrogram(placed, 4)
    """
    return plot(Dendrogram(), scene_at(placed, n_clusters, options), options, (760, 340))


@documented
def plateaus(
    placed: Any, n_clusters: int | None = None, **options: Unpack[ViewOptions]
) -> hv.Overlay:
    """Draw the number of clusters against the threshold. Long plateaus are stable clusterings.

    Examples
    --------
    {som}
    >>> plot = views.plateaus(placed, 4)
    """
    return plot(Plateaus(), scene_at(placed, n_clusters, options), options, (560, 320))


@documented
def cluster_prototypes(
    placed: Any,
    n_clusters: int | None = None,
    bars: Bars = "deviation",
    **options: Unpack[ViewOptions],
) -> hv.Overlay:
    """Draw the mean of each feature in each cluster.

    Parameters
    ----------
    bars : {"deviation", "error"}, default "deviation"
        Whether the bars show the standard deviation or the standard error of the mean.

    Examples
    --------
    {som}
    >>> plot = views.cluster_prototypes(placed, 4)
    """
    check_choice("bars", bars, get_args(Bars))
    return plot(Prototypes(bars), scene_at(placed, n_clusters, options), options, (980, 720))


@documented
def contingency(
    placed: Any, n_clusters: int | None = None, **options: Unpack[ViewOptions]
) -> hv.Overlay:
    """Draw the number of rows of each cluster in each class of the `color` column.

    Examples
    --------
    {som}
    >>> plot = views.contingency(placed, 4, color="class")
    """
    return plot(Contingency(), scene_at(placed, n_clusters, options), options, (560, 420))


def menu(atlas: Atlas) -> Iterator[MenuEntry]:
    if atlas.model is not None:
        bars = Select({f"standard {name}": name for name in get_args(Bars)})
        yield MenuEntry("Clusters", ClusterMap, cuts_tree=True)
        yield MenuEntry("Dendrogram", Dendrogram, cuts_tree=True)
        yield MenuEntry("Plateaus", Plateaus, cuts_tree=True)
        yield MenuEntry("Cluster prototypes", Prototypes, cuts_tree=True, bars=bars)
        yield MenuEntry("Clusters against classes", Contingency, cuts_tree=True)


def scene_at(placed: Any, n_clusters: int | None, options: ViewOptions) -> Scene:
    return replace(scene_of(placed, options), n_clusters=n_clusters)


@dataclass(frozen=True)
class ClusterMap(MapView):
    """Each node in its cluster's colour. A click selects a cluster."""

    def draw(self, scene: Scene, window: Window) -> Picture:
        tree, count = _cut_of(scene)
        labels, space = tree.cut(count), self.space(scene, window)
        opacity = np.where(tree.weight > 0, HELD, EMPTY)
        colors = np.column_stack([palettes.as_bytes(palettes.for_classes(count))[labels], opacity])
        image = self.painted(scene, window, colors)
        picture = self.faded(scene, Picture(window, image, note=_note(tree, count)))
        if not tree.weight.all():
            picture = picture.explaining(Entry("paler: no rows", palettes.EMPTY))
        points = scene.atlas.mesh.points
        middles = [
            _middle(points, tree.weight * (labels == at)) for at in range(min(count, MAX_NUMBERED))
        ]
        places = np.column_stack(space.project(*points[middles].T))
        shown = np.flatnonzero(np.isfinite(places).all(1))
        return picture.adding(
            *self.outline(scene, space, graticule=False),
            Marks(places[shown], "#ffffff", 17),
            *(Text(places[at, 0], places[at, 1], str(at)) for at in shown),
        )

    def click(self, scene: Scene, window: Window, x: float, y: float) -> Clicked:
        node, (tree, count) = self.node_at(scene, window, x, y), _cut_of(scene)
        return node and selected_cluster(scene, int(tree.cut(count)[node.node]))


@dataclass(frozen=True)
class Dendrogram(View):
    """The last merges of the tree. Each leaf is as wide as its share of the rows."""

    has_axes = True

    def home(self, scene: Scene, width: int, height: int) -> Window:
        levels = _levels(*_cut_of(scene))
        margin = _margin(levels)
        return Window((-0.01, 1.01), (levels[-1] - 2 * margin, levels[0] + margin), width, height)

    def draw(self, scene: Scene, window: Window) -> Picture:
        tree, count = _cut_of(scene)
        levels, colors = _levels(tree, count), palettes.for_classes(count)
        edges, owners = self._leaves(tree, count)
        floor = levels[-1] - _margin(levels)
        tops = np.column_stack([edges.mean(1), np.full(len(edges), floor)])
        parts: list[Line | Text] = []
        for leaf in range(len(edges) - 1, 0, -1):
            parent, level = tree.lineage[1][leaf], levels[leaf - 1]
            (left, _), (right, _) = ends = tops[[parent, leaf]]
            corners = np.array([ends[0], (left, level), (right, level), ends[1]])
            parts.append(Line(corners, palettes.INK if leaf < count else colors[owners[leaf]], 1.4))
            tops[parent] = (left + right) / 2, level
        for at in range(min(count, len(edges))):
            span = np.array([edges[owners == at].min(), edges[owners == at].max()])
            parts.append(Line(np.column_stack([span, [floor, floor]]), colors[at], 6))
            if np.ptp(span) > 14 * window.pixel[0]:
                parts.append(Text(span.mean(), floor - 12 * window.pixel[1], str(at)))
        cut = _level_of(levels, count)
        picture = Picture(
            window, axes=("share of the rows", THRESHOLD_AXIS), note=_note(tree, count)
        )
        return picture.adding(Line(np.array([(0, cut), (1, cut)]), palettes.ACCENT), *parts)

    def click(self, scene: Scene, window: Window, x: float, y: float) -> Clicked:
        edges, owners = self._leaves(*_cut_of(scene))
        hit = owners[(edges[:, 0] <= x) & (x < edges[:, 1])]
        return selected_cluster(scene, int(hit[0])) if len(hit) else None

    @staticmethod
    def _leaves(tree: ClusterTree, count: int) -> tuple[NDArray[Any], NDArray[Any]]:
        """The left and right edges of each leaf, and the cluster that it belongs to."""
        n_leaves, parents = len(_levels(tree, count)) + 1, tree.lineage[1]
        order, owners = [0], np.arange(n_leaves)
        for leaf in range(1, n_leaves):
            order.insert(order.index(parents[leaf]) + 1, leaf)
            owners[leaf] = leaf if leaf < count else owners[parents[leaf]]
        shares = tree.shares(n_leaves)
        rights = np.cumsum(shares[order])[np.argsort(order)]
        return np.column_stack([rights - shares, rights]), owners


@dataclass(frozen=True)
class Plateaus(View):
    """The number of clusters against the threshold, with the longest plateaus marked."""

    has_axes = True

    def home(self, scene: Scene, width: int, height: int) -> Window:
        levels = _levels(*_cut_of(scene))
        margin = _margin(levels)
        return Window(
            (levels[-1] - margin, levels[0] + margin), (0, len(levels) + 2), width, height
        )

    def draw(self, scene: Scene, window: Window) -> Picture:
        tree, count = _cut_of(scene)
        levels, blue = _levels(tree, count), palettes.BLUE
        ends = np.array([window.x[1], *levels]).repeat(2)[1:-1]
        steps = np.column_stack([ends, np.arange(1, len(levels) + 1).repeat(2)]).reshape(-1, 2, 2)
        plateaus = tree.plateaus["clusters"]
        longest = plateaus[plateaus <= len(levels)].head(MARKED_PLATEAUS).to_numpy()
        above = 9 * window.pixel[1]
        picture = Picture(window, axes=(THRESHOLD_AXIS, "clusters"), note=_note(tree, count))
        return picture.adding(
            Line(steps.reshape(-1, 2), palettes.MUTED, 1.2),
            Line.strokes(steps[longest - 1], blue, 4),
            *(Text(steps[k - 1, :, 0].mean(), k + above, str(k), color=blue) for k in longest),
            Marks(np.array([(_level_of(levels, count), count)]), palettes.ACCENT, 8),
        )


@dataclass(frozen=True, eq=False)
class Prototype(View):
    """One cluster's mean of each feature, with error bars."""

    cluster: int
    means: NDArray[Any]
    bars: NDArray[Any]
    bounds: tuple[float, float]
    names: list[str]
    footing: int  # pixels for the names

    def home(self, scene: Scene, width: int, height: int) -> Window:
        margins = Margins(MARGIN, self.footing, 6, HEADING)
        return margins.around((-0.7, len(self.means) - 0.3), self.bounds, width, height)

    def draw(self, scene: Scene, window: Window) -> Picture:
        (low, high), (across, up) = self.bounds, window.pixel
        tree, count = _cut_of(scene)
        color, right = palettes.for_classes(count)[self.cluster], len(self.means) - 0.5
        experiments = recorded_in(scene.atlas.table.dataset)
        spans = spans_of(experiments) or [slice(0, len(self.means))]
        places = np.arange(len(self.means), dtype=float)
        for (_, _, times), span in zip(experiments, spans, strict=False):
            places[span] = np.interp(times, times[:: len(times) - 1], (span.start, span.stop - 1))
        points = np.column_stack([places, self.means])
        names = [one.name for one in experiments]
        size = np.bincount(tree.cut(count), scene.by_node(Selection())[:, 0])[self.cluster]
        ticks = [tick for tick in (0.8 * low, 0, 0.8 * high) if low <= tick <= high]
        return Picture(window).adding(
            Line.strokes([[(-0.5, tick), (right, tick)] for tick in ticks], palettes.GRID),
            *(Line(np.array([(s.start - 0.5, low), (s.start - 0.5, high)])) for s in spans[1:]),
            Line.strokes(vertical_bars(points, self.bars), color, 1.2, 0.45),
            *(Line(points[span], color, 1.8) for span in spans),
            Text(-0.5, high + 8 * up, f"{self.cluster}: {size:,.0f} rows", "left"),
            *(
                Text(-0.5 - 3 * across, t, number(t, high - low), "right", palettes.MUTED)
                for t in ticks
            ),
            *(
                Text(places[span].mean(), low - 8 * up, name, color=palettes.MUTED)
                for name, span in zip(names, spans, strict=False)
                if len(name) * 6 * across < span.stop - span.start
            ),
            *(feature_labels(self.names, low, window) if self.names else ()),
        )

    def click(self, scene: Scene, window: Window, x: float, y: float) -> Clicked:
        return selected_cluster(scene, self.cluster)


@dataclass(frozen=True)
class Prototypes(Montage):
    """A panel for each cluster. Features are standardised, unless they are time courses."""

    bars: Bars = "deviation"

    def cells(self, scene: Scene, window: Window) -> list[Cell]:
        _, count = _cut_of(scene)
        table, whole = (prototypes(scene.atlas, n_clusters=k) for k in (count, 1))
        means, bars = (table[name].to_numpy().reshape(count, -1) for name in ("mean", self.bars))
        names = []
        if not recorded_in(scene.atlas.table.dataset):
            features = scene.atlas.vectors.features
            labels = dict(zip(features.names, features.labels, strict=True))
            names = [labels.get(name, name) for name in whole.loc[0].index]
            unit = whole["deviation"].replace(0, 1).to_numpy()
            means, bars = (means - whole["mean"].to_numpy()) / unit, bars / unit
        names *= window.width * window.height > NAMED_AREA * min(count, MAX_PROTOTYPES)
        footing = min(20 + 4 * max(map(len, names), default=0), 80)

        def view(at: int) -> View:
            reach = np.nan_to_num(
                [means[at] - np.nan_to_num(bars[at]), means[at] + np.nan_to_num(bars[at])]
            )
            bounds = float(min(reach.min(), 0)), float(max(reach.max(), 0)) + 1e-9
            return Prototype(at, means[at], bars[at], bounds, names, footing)

        return grid([*map(view, range(min(count, MAX_PROTOTYPES)))], window, 2.6, HEADING + footing)

    def draw(self, scene: Scene, window: Window) -> Picture:
        _, count = _cut_of(scene)
        note = f"mean ± standard {self.bars}"
        note += f"; the first {MAX_PROTOTYPES} of {count:,} clusters" * (count > MAX_PROTOTYPES)
        picture = super().draw(scene, window).noting(note)
        if recorded_in(scene.atlas.table.dataset):
            return picture
        n_features = len(prototypes(scene.atlas, n_clusters=1))
        return picture.noting("features are standardised", features_note(scene, n_features))


@dataclass(frozen=True)
class Contingency(View):
    """Clusters against the classes of the colour column, shaded by their share of the cluster."""

    zooms = False

    def home(self, scene: Scene, width: int, height: int) -> Window:
        n_lines, n_classes = self._shown(self._agreement(scene)).shape
        x, y = (-0.5, n_classes - 0.5), (0.5 - n_lines, 0.5)
        return Margins(MARGIN, FOOTING, 6, 6).around(x, y, width, height)

    def draw(self, scene: Scene, window: Window) -> Picture:
        match, (across, up) = self._agreement(scene), window.pixel
        table = self._shown(match)
        shares = table.div(match.table.sum(axis=1).clip(1), axis=0).iloc[: len(table)].to_numpy()
        x, y = window.finer(scene.detail).centres()
        line, column = np.broadcast_arrays(np.rint(-y).astype(int), np.rint(x).astype(int))
        inside = (line >= 0) & (line < len(table)) & (column >= 0) & (column < table.shape[1])
        image = np.zeros((*line.shape, 4), np.uint8)
        image[..., :3] = palettes.as_bytes([palettes.BLUE])
        image[inside, 3] = HELD * shares[line[inside], column[inside]]
        fits = 1 / up > 11 and 1 / across > 7 * len(f"{table.max(axis=None):,}")
        note = f"adjusted Rand index {match.adjusted_rand:.3f} against {scene.color}"
        note += "; only the first clusters and largest classes" * (table.shape != match.table.shape)
        return Picture(window, image, note=note).adding(
            *(Text(-0.5 - 6 * across, -at, str(at), "right") for at in table.index),
            *(Text(c, -r, f"{n:,}") for (r, c), n in np.ndenumerate(table) if n and fits),
            *feature_labels([*map(str, table.columns)], 0.5 - len(table), window),
        )

    def click(self, scene: Scene, window: Window, x: float, y: float) -> Clicked:
        is_on = 0 <= round(-y) < len(self._shown(self._agreement(scene)))
        return selected_cluster(scene, round(-y)) if is_on else None

    @staticmethod
    def _agreement(scene: Scene) -> Agreement:
        if scene.color is None or not isinstance(scene.coloring, color_mapping.ByClass):
            raise ArmillaryError("Colour by a column of classes, to compare the clusters with it.")
        return agreement(scene.atlas, scene.color, scene.n_clusters)

    @staticmethod
    def _shown(match: Agreement) -> pd.DataFrame:
        largest = match.table.sum().nlargest(MAX_CLASSES).index
        return match.table.loc[:, match.table.columns.isin(largest)].head(MAX_PROTOTYPES)


def _cut_of(scene: Scene) -> tuple[ClusterTree, int]:
    tree = tree_in(scene.atlas)
    return tree, tree.count(scene.n_clusters)


def selected_cluster(scene: Scene, cluster: int) -> Cluster:
    tree, count = _cut_of(scene)
    is_member = tree.cut(count) == cluster
    heaviest = int(np.argmax(tree.weight * is_member))
    return Cluster(heaviest, cluster=cluster, nodes=tuple(np.flatnonzero(is_member).tolist()))


def _levels(tree: ClusterTree, count: int) -> NDArray[np.float64]:
    """log₁₀ of the heights of the last merges, highest first: enough to show this cut."""
    heights = tree.thresholds[: min(max(3 * count, MIN_LEAVES), MAX_LEAVES)]
    if not (heights := heights[heights > 0]).size:
        raise ArmillaryError("All rows lie on one spot, so there is no tree to draw.")
    return np.log10(heights)


def _margin(levels: NDArray[np.float64]) -> float:
    return max(np.ptp(levels), 1) / 12


def _level_of(levels: NDArray[np.float64], count: int) -> float:
    """The level in the middle of the plateau that has this number of clusters."""
    bounds = np.array([levels[0] + _margin(levels), *levels, levels[-1] - _margin(levels)])
    return float(bounds[min(count - 1, len(levels)) :][:2].mean())


def _middle(points: NDArray[Any], weights: NDArray[Any]) -> int:
    """The occupied node that lies nearest to the weighted centre of the points."""
    offsets = points - np.average(points, axis=0, weights=weights)
    return int(np.where(weights > 0, np.vecdot(offsets, offsets), np.inf).argmin())


def _note(tree: ClusterTree, count: int) -> str:
    """The number of clusters, and the shortest threshold near the cut's line that gives them."""
    clusters, low = f"{count:,} cluster{'s' * (count > 1)}", tree.thresholds[count - 1]
    high = tree.thresholds[count - 2] if count > 1 else 2 * low
    middle = np.sqrt(low * high) if low > 0 else high / 2
    for digits in range(2, 18):
        if middle >= 0 and tree.count(threshold=float(text := f"{middle:.{digits}g}")) == count:
            return f"{clusters}, at a threshold of {text}"
    return f"{clusters}; no threshold gives this cut, as merges tie"
