"""Views of a regressor's results: predicted against true, the PIT, and one row's distribution."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Unpack

import holoviews as hv
import numpy as np

from armillary.errors import ArmillaryError
from armillary.models.regression.regressor import COMPONENTS
from armillary.models.regression.validation import Validation
from armillary.views.data.atlas import Atlas
from armillary.views.data.spaces import Bounds, Window
from armillary.views.plots.base import ViewOptions, documented, plot
from armillary.views.plots.menu import MenuEntry
from armillary.views.plots.scatters import Histogram, Scatter, axis_range
from armillary.views.render import palettes
from armillary.views.render.picture import Entry, Line, Picture
from armillary.views.render.scene import Scene
from armillary.views.render.view import View

TRUE, PREDICTED, PIT = COLUMNS = "true_value", "predicted", "pit"
AGAINST_TRUE = "Predicted against true"
PIT_BINS, CURVE_POINTS = 20, 600


@documented
def predicted_against_true(placed: Any, **options: Unpack[ViewOptions]) -> hv.Overlay:
    """Draw the training rows' out-of-fold predictions against their true values.

    Examples
    --------
    {sky}
    >>> predicted = arm.MapRegressor(folds=2, max_iter=5).fit_project(sky, "redshift")
    >>> plot = views.predicted_against_true(predicted, color="class")
    """
    return plot(PredictedAgainstTrue(), _cross_validated(placed), options, (480, 480))


@documented
def pit(placed: Any, **options: Unpack[ViewOptions]) -> hv.Overlay:
    """Draw the histogram of the training rows' probability integral transform (PIT).

    It is flat if the distributions are calibrated, a U if they are too narrow, and a hump if they
    are too wide.

    Examples
    --------
    {sky}
    >>> predicted = arm.MapRegressor(folds=2, max_iter=5).fit_project(sky, "redshift")
    >>> plot = views.pit(predicted)
    """
    return plot(PITHistogram(), _cross_validated(placed), options, (520, 320))


def menu(atlas: Atlas) -> Iterator[MenuEntry]:
    if has_true_values(atlas):
        yield MenuEntry(AGAINST_TRUE, PredictedAgainstTrue)
        yield MenuEntry("PIT", PITHistogram)
    if validation_of(atlas):
        yield MenuEntry("A row's distribution", RowDistribution)


def has_true_values(atlas: Atlas) -> bool:
    return PIT in atlas.table.dataset.attrs.get("results", ())


def validation_of(atlas: Atlas) -> Validation | None:
    """The cross-validated figures, if a regressor made this projection."""
    is_regression = {*COMPONENTS} <= {*atlas.table.dataset.attrs.get("results", ())}
    return atlas.projection.estimator.validation_ if is_regression else None


def _cross_validated(placed: Any) -> Atlas:
    if not has_true_values(atlas := Atlas.of(placed)):
        raise ArmillaryError(
            f"{atlas.title} holds no true values. Give the output of `armillary regress` for its "
            "training catalogue."
        )
    return atlas


def _target(scene: Scene) -> str:
    return scene.atlas.projection.stored.attrs["target"]


@dataclass(frozen=True)
class PredictedAgainstTrue(Scatter):
    x: str = TRUE
    y: str = PREDICTED

    def home(self, scene: Scene, width: int, height: int) -> Window:
        return Window(axis_range(scene, TRUE), axis_range(scene, TRUE), width, height)

    def draw(self, scene: Scene, window: Window) -> Picture:
        true = np.array(window.x)
        reach = scene.atlas.projection.estimator.validation_.outlier_distance(true)
        bounds = [np.column_stack([true, true + side * reach]) for side in (-1, 1)]
        picture = super().draw(scene, window)
        picture = replace(picture, axes=(f"true {_target(scene)}", f"predicted {_target(scene)}"))
        return picture.explaining(Entry("outliers lie beyond", palettes.ACCENT)).adding(
            Line(np.column_stack([true, true]), palettes.MUTED, 0.8),
            Line.strokes(bounds, palettes.ACCENT, 1),
        )


@dataclass(frozen=True)
class PITHistogram(Histogram):
    x: str = PIT

    def draw(self, scene: Scene, window: Window) -> Picture:
        level = self._counts(scene, scene.selection).sum() / PIT_BINS
        picture = super().draw(scene, window)
        picture = replace(picture, axes=("PIT: the probability below the true value", "rows"))
        flat = Line(np.array([(0, level), (1, level)]), palettes.ACCENT, 1.2)
        return picture.explaining(Entry("if calibrated", palettes.ACCENT)).adding(flat)

    def _bins(self, scene: Scene) -> tuple[Bounds, int]:
        return (0.0, 1 + 1e-6), PIT_BINS  # the last bin must hold the rows at 1


@dataclass(frozen=True)
class RowDistribution(View):
    """The distribution of the row that was clicked."""

    has_axes = True

    def home(self, scene: Scene, width: int, height: int) -> Window:
        shown = ["lower_95", "upper_95", *[TRUE] * has_true_values(scene.atlas)]
        return Window(axis_range(scene, *shown), (-0.02, 1.05), width, height)

    def draw(self, scene: Scene, window: Window) -> Picture:
        picture = Picture(window, axes=(_target(scene), "density, relative to its peak"))
        if not scene.ringed:
            return picture.saying("Click a row in another view")
        marked = {PREDICTED: palettes.ACCENT}
        if has_true_values(scene.atlas):
            marked[TRUE] = palettes.INK
        columns = scene.atlas.table.dataset[[*COMPONENTS, *marked, "no_support"]]
        row = columns.isel(row=scene.ringed[0]).compute()
        weights, means, widths = (row[name].values[:, None] for name in COMPONENTS)
        x = np.sort(np.append(np.linspace(*window.x, CURVE_POINTS), means))
        density = (weights / widths * np.exp(-(((x - means) / widths) ** 2) / 2)).sum(0)
        curve = Line(np.column_stack([x, density / density.max()]), palettes.BLUE, 1.6)
        for name, color in marked.items():
            if np.isfinite(value := float(row[name])):
                mark = Line(np.array([(value, 0), (value, 1.05)]), color)
                picture = picture.adding(mark).explaining(Entry(name.replace("_", " "), color))
        warning = " has no support: do not trust it" if row["no_support"] else ""
        return picture.adding(curve).noting(f"row {scene.ringed[0]}{warning}")
