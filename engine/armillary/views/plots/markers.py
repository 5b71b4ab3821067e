"""The dot plot of clusters against the features that set them apart."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple, Unpack

import holoviews as hv
import numpy as np

from armillary.analysis.clusters import tree_in
from armillary.analysis.markers import marker_statistics
from armillary.errors import ArmillaryError, preview
from armillary.features.options import listed
from armillary.features.schema import glob_matcher
from armillary.stats.moments import Floats, ratio
from armillary.views.data.atlas import Atlas
from armillary.views.data.spaces import Window
from armillary.views.plots.base import ViewOptions, documented, feature_labels, plot
from armillary.views.plots.clusters import MAX_PROTOTYPES, scene_at, selected_cluster
from armillary.views.plots.menu import MenuEntry, NameList
from armillary.views.render import palettes
from armillary.views.render.picture import Line, Marks, Picture, Scale, Text
from armillary.views.render.scene import Scene
from armillary.views.render.view import Clicked, Margins, View

PER_CLUSTER = 3
MAX_LABEL = 24  # characters
FOOTING, LETTER, FEATURE_WIDTH, MAX_DOT = 72, 6.6, 14, 22  # pixels


@documented
def markers(
    placed: Any,
    features: str | Sequence[str] | None = None,
    n_clusters: int | None = None,
    **options: Unpack[ViewOptions],
) -> hv.Overlay:
    """Draw a dot plot of clusters against their markers.

    A dot's area is the share of the cluster's values that are above 0. Its colour is their mean,
    from the lowest of any cluster (0) to the highest (1).

    Parameters
    ----------
    features : str or list of str, optional
        Names or globs of the features to show. By default, the three best of each cluster in
        `armillary.markers`.

    Examples
    --------
    {som}
    >>> plot = views.markers(placed, n_clusters=4)
    """
    scene = scene_at(placed, n_clusters, options)
    height = 22 * min(tree_in(scene.atlas).count(n_clusters), MAX_PROTOTYPES) + FOOTING + 30
    return plot(DotPlot(tuple(listed(features))), scene, options, (860, height))


def menu(atlas: Atlas) -> Iterator[MenuEntry]:
    if atlas.model is not None:
        yield MenuEntry("Markers", DotPlot, cuts_tree=True, features=NameList("the best"))


class _Dots(NamedTuple):
    clusters: list[str]
    features: list[str]
    shares: Floats  # (cluster, feature)
    means: Floats
    levels: Floats  # from 0 to 1 for each feature


@dataclass(frozen=True)
class DotPlot(View):
    """A line of dots for each cluster. A click selects a cluster."""

    features: tuple[str, ...] = ()
    zooms = False

    def home(self, scene: Scene, width: int, height: int) -> Window:
        dots = self._dots(scene, width)
        margin = round(LETTER * max(map(len, dots.clusters))) + 12
        x, y = (-0.5, len(dots.features) - 0.5), (0.5 - len(dots.clusters), 0.5)
        return Margins(margin, FOOTING, 6, 6).around(x, y, width, height)

    def draw(self, scene: Scene, window: Window) -> Picture:
        clusters, features, shares, _, levels = self._dots(scene, window.width)
        across, up = window.pixel
        palette, diameter = palettes.COUNTS, min(0.9 / across, 0.9 / up, MAX_DOT)
        colors = np.array(palette)[np.rint(levels * (len(palette) - 1)).astype(int)]
        note = "a dot's area is the share of values above 0; the largest is 100%"
        if tree_in(scene.atlas).count(scene.n_clusters) > len(clusters):
            note += f"; only the first {len(clusters)} clusters"
        rules = [[(-0.5, -at), (len(features) - 0.5, -at)] for at in range(len(clusters))]
        return Picture(window, keys=(Scale("relative mean", 0, 1, palette),), note=note).adding(
            Line.strokes(rules, palettes.GRID),
            *(
                Marks(np.array([(x, -y)], float), str(colors[y, x]), diameter * share**0.5)
                for (y, x), share in np.ndenumerate(shares)
                if share > 0
            ),
            *(Text(-0.5 - 6 * across, -at, label, "right") for at, label in enumerate(clusters)),
            *feature_labels(features, 0.5 - len(clusters), window),
        )

    def click(self, scene: Scene, window: Window, x: float, y: float) -> Clicked:
        is_on = 0 <= round(-y) < len(self._dots(scene, window.width).clusters)
        return selected_cluster(scene, round(-y)) if is_on else None

    def readings(self, scene: Scene, window: Window, x: float, y: float) -> dict[str, float]:
        dots, line, at = self._dots(scene, window.width), round(-y), round(x)
        if not (0 <= line < len(dots.clusters) and 0 <= at < len(dots.features)):
            return {}
        mean = f"mean of {dots.features[at]}"
        return {mean: dots.means[line, at], "share above 0": dots.shares[line, at]}

    def _dots(self, scene: Scene, width: int) -> _Dots:
        found, names = marker_statistics(scene.atlas.projection, scene.n_clusters)
        named = [[*filter(glob_matcher(pattern), names)] for pattern in self.features]
        if unknown := [one for one, fits in zip(self.features, named, strict=True) if not fits]:
            raise ArmillaryError(
                f"The model has no feature {preview(unknown)}. It has {preview(names)}."
            )
        scores = found["score"][:MAX_PROTOTYPES]
        each = np.clip((width - 100) // (FEATURE_WIDTH * len(scores)), 1, PER_CLUSTER)
        best = np.argsort(-scores, axis=1, kind="stable")[:, :each].ravel()
        shown = list(dict.fromkeys([*map(names.index, chain(*named))] or best.tolist()))
        means, shares = (found[key][: len(scores), shown] for key in ("mean", "share"))
        above = np.nan_to_num(means - np.fmin.reduce(means))
        given = tree_in(scene.atlas).cluster_names(scene.n_clusters)[: len(scores)]
        return _Dots(
            [f"{name[:MAX_LABEL]} {at}".strip() for at, name in enumerate(given)],
            [names[at] for at in shown],
            shares,
            means,
            ratio(above, above.max(0), 0),
        )
