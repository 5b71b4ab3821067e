"""Views of a linear model: how much each component explains, and of which features it is made."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Unpack

import holoviews as hv
import numpy as np
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from armillary.errors import ArmillaryError
from armillary.models.linear.base import Linear
from armillary.views.data.atlas import Atlas
from armillary.views.data.spaces import Window
from armillary.views.plots.base import ViewOptions, documented, feature_labels, plot
from armillary.views.plots.menu import MenuEntry, Select
from armillary.views.render import palettes
from armillary.views.render.picture import Entry, Legend, Line, Marks, Picture, Text, number
from armillary.views.render.scene import Scene
from armillary.views.render.view import Margins, View

MAX_FURTHER_COMPONENTS = 30
MAX_FEATURES = 30
MARGINS = Margins(44, 96, 4, 0)


@documented
def scree(placed: Any, **options: Unpack[ViewOptions]) -> hv.Overlay:
    """Draw the share of the variance along each component of a PCA, PPCA or their mixture.

    Examples
    --------
    {sky}
    >>> placed = arm.PCA(features="true_mag_*").fit(sky).project(sky)
    >>> plot = views.scree(placed)
    """
    return plot(Scree(), placed, options, (520, 300))


@documented
def loadings(placed: Any, component: int = 1, **options: Unpack[ViewOptions]) -> hv.Overlay:
    """Draw the weight of each feature in one component of a PCA, PPCA or their mixture.

    Parameters
    ----------
    component : int, default 1
        The number of the component, counted from 1.

    Examples
    --------
    {sky}
    >>> placed = arm.PCA(features="true_mag_*").fit(sky).project(sky)
    >>> plot = views.loadings(placed, 2)
    """
    return plot(Loadings(component), placed, options, (760, 340))


def menu(atlas: Atlas) -> Iterator[MenuEntry]:
    if model := linear_part(atlas):
        numbers = range(1, model.components_.shape[-2] + 1)
        yield MenuEntry("Scree", Scree)
        yield MenuEntry("Loadings", Loadings, component=Select(numbers))


def linear_part(atlas: Atlas) -> Any:
    """The projection's linear model or the linear reduction under its map, if it has one."""
    model = getattr(atlas.estimator, "reduction_", atlas.estimator)
    return model if isinstance(model, Linear) else None


@dataclass(frozen=True)
class Scree(View):
    """Each component's share of the variance. Hollow marks are components that were not kept."""

    has_axes = True

    def home(self, scene: Scene, width: int, height: int) -> Window:
        shares = self._percentages(scene)
        top = float(shares.max())
        return Window((0.4, shares.shape[1] + 0.6), (-0.03 * top, 1.06 * top), width, height)

    def draw(self, scene: Scene, window: Window) -> Picture:
        shares, n_kept = self._percentages(scene), _required(scene).components_.shape[-2]
        kept = ", ".join(f"{share:.1f}%" for share in shares[:, :n_kept].sum(1))
        picture = Picture(
            window,
            axes=("component", "% of the variance"),
            keys=_legend(len(shares)),
            note=f"the model's {n_kept} hold {kept}",
        )
        for line, color in zip(shares, palettes.for_classes(len(shares)), strict=True):
            points = np.column_stack([np.arange(len(line)) + 1, line])
            picture = picture.adding(
                Line(points, color),
                Marks(points[:n_kept], color, 6),
                Marks(points[n_kept:], color, 6, hollow=True),
            )
        return picture

    def _percentages(self, scene: Scene) -> NDArray[np.float64]:
        model = _required(scene)
        shown = model.components_.shape[-2] + MAX_FURTHER_COMPONENTS
        return 100 * np.atleast_2d(model.scree())[:, :shown]


@dataclass(frozen=True)
class Loadings(View):
    """The features' weights in one component, counted from 1. Of many, the largest are shown."""

    component: int = 1
    zooms = False

    def home(self, scene: Scene, width: int, height: int) -> Window:
        weights, _ = self._weights(scene)
        low, high = min(float(weights.min()), 0), max(float(weights.max()), 0)
        ends = low - (high - low) / 20, high + (high - low) / 20
        return MARGINS.around((-0.7, weights.shape[1] - 0.3), ends, width, height)

    def draw(self, scene: Scene, window: Window) -> Picture:
        (weights, names), (across, up) = self._weights(scene), window.pixel
        floor, total = window.y[0] + MARGINS.bottom * up, len(_required(scene).features_)
        ticks = np.array(MaxNLocator(5).tick_values(floor, window.y[1]))
        ticks = ticks[(ticks >= floor) & (ticks <= window.y[1] - 6 * up)]
        note = f"component {self.component}"
        note += f", its {len(names)} largest of {total:,} features" * (len(names) < total)
        picture = Picture(window, keys=_legend(len(weights)), note=note).adding(
            Line.strokes([[(-0.6, tick), (window.x[1], tick)] for tick in ticks], palettes.GRID),
            *(Text(-0.6 - 4 * across, t, number(t), "right", palettes.MUTED) for t in ticks),
            *feature_labels(names, floor, window),
        )
        shifts = np.linspace(-0.4, 0.4, len(weights) + 2)[1:-1]
        colors = palettes.for_classes(len(weights))
        for line, shift, color in zip(weights, shifts, colors, strict=True):
            tips = np.column_stack([np.arange(len(line)) + shift, line])
            stems = np.stack([tips * (1, 0), tips], axis=1)
            picture = picture.adding(Line.strokes(stems, color, 1.5), Marks(tips, color, 6))
        return picture

    def _weights(self, scene: Scene) -> tuple[NDArray[np.float64], list[str]]:
        """The weights (subspace, feature) that are shown, and the names of those features."""
        model = _required(scene)
        if self.component not in range(1, (count := model.components_.shape[-2]) + 1):
            raise ArmillaryError(f"Choose a component from 1 to {count}, not {self.component!r}.")
        weights = np.atleast_2d(model.components_[..., self.component - 1, :])
        names = model.features_.labels
        shown = np.arange(len(names))
        if len(shown) > MAX_FEATURES:
            shown = np.argsort(-np.abs(weights).max(0), kind="stable")[:MAX_FEATURES]
            shown = shown[np.argsort(-weights[0, shown], kind="stable")]
        return weights[:, shown], [names[at] for at in shown]


def _required(scene: Scene) -> Any:
    if (model := linear_part(scene.atlas)) is None:
        raise ArmillaryError(
            f"{scene.atlas.name} has no components. This view needs a PCA, PPCA or their mixture."
        )
    return model


def _legend(n_subspaces: int) -> tuple[Legend, ...]:
    entries = map(Entry, map(str, range(n_subspaces)), palettes.for_classes(n_subspaces))
    return (Legend("subspace", tuple(entries)),) * (n_subspaces > 1)
