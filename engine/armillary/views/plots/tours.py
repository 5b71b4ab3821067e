"""Tours: sequences of projections of the features, or of orders of their axes."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import cycle, islice, permutations, repeat
from typing import Any, Literal, Unpack, get_args

import holoviews as hv
import numpy as np
from numpy.typing import NDArray
from scipy.linalg import expm

from armillary.errors import ArmillaryError
from armillary.estimators.checks import check_choice
from armillary.features.options import Names, listed
from armillary.views.data.atlas import MAX_FEATURES, Atlas
from armillary.views.data.selection import Selection
from armillary.views.data.spaces import Shadow, Window
from armillary.views.plots.base import ViewOptions, documented, features_note, plot, scene_of
from armillary.views.plots.curves import (
    CURVE_ROWS,
    Andrews,
    Curves,
    Frame,
    Panels,
    Parallel,
    curves_of,
    principal_frame,
    reach_of,
    sample_note,
    sample_of,
    shadow_of,
)
from armillary.views.plots.menu import MenuEntry, NameList, Toggle, TourKind
from armillary.views.render import aggregate, palettes
from armillary.views.render.aggregate import Aggregate, ColorColumn
from armillary.views.render.picture import Line, Picture, Text
from armillary.views.render.scene import Scene
from armillary.views.render.view import CLICK_PIXELS, Clicked, PointView, Row, View

TOUR_ROWS = 50_000
MAX_TOUR_LABELS = 8
MAX_FRAMES = 500
STEP = 0.05  # radians from one frame to the next

Axes = NDArray[np.float64]  # (feature, axis), with orthonormal columns


@documented
def tour(
    placed: Any,
    kind: TourKind = "grand",
    display: Literal["scatter", "parallel", "andrews"] = "scatter",
    *,
    features: Names = None,
    dimensions: int = 4,
    frames: int = 20,
    per_class: bool = False,
    **options: Unpack[ViewOptions],
) -> hv.HoloMap:
    """Draw the first steps of a tour of the features.

    Parameters
    ----------
    kind : {"grand", "wegman", "all"}, default "grand"
        The grand tour of smoothly changing projections (Asimov 1985), the fewest orders of the
        axes that make every two of them neighbours (Wegman 1990), or all orders of the axes.
    display : {"scatter", "parallel", "andrews"}, default "scatter"
        How each step is drawn. Only the grand tour can be a scatter plot.
    dimensions : int, default 4
        The number of axes in a grand tour that is drawn as curves.

    Examples
    --------
    {som}
    >>> len(views.tour(placed, frames=2))
    2
    """
    check_choice("kind", kind, get_args(TourKind))
    check_choice("display", display, ["scatter"] * (kind == "grand") + ["parallel", "andrews"])
    if dimensions < 1:
        raise ArmillaryError(f"A tour needs at least one dimension, not {dimensions}.")
    view: View = TourFrame(tuple(listed(features)))
    if display != "scatter":
        view = curves_of(Parallel if display == "parallel" else Andrews, features, per_class)
    return plot_tour(view, placed, options, frames, kind, dimensions)


def menu(atlas: Atlas) -> Iterator[MenuEntry]:
    mesh: dict[str, Any] = {} if atlas.model is None else {"mesh": Toggle()}
    yield MenuEntry("Grand tour", TourFrame, features=NameList(), **mesh, tour=("grand", 2))


def plot_tour(
    view: View, placed: Any, options: ViewOptions, frames: int, kind: TourKind, dimensions: int = 2
) -> hv.HoloMap:
    if not 1 <= frames <= MAX_FRAMES:
        raise ArmillaryError(f"Choose 1 to {MAX_FRAMES} frames. The explorer plays without end.")
    scene = replace(scene_of(placed, options), detail=1)
    steps = islice(touring(view, scene, kind, dimensions), frames)
    size = (480, 480) if isinstance(view, TourFrame) else (760, 380)
    plots = {at: plot(step, scene, options, size) for at, step in enumerate(steps)}
    return hv.HoloMap(plots, kdims="step")


@dataclass(frozen=True)
class TourFrame(PointView):
    """A sample of rows projected on one plane of the grand tour, optionally with the map's mesh."""

    features: tuple[str, ...] = ()
    frame: Frame | None = None  # None: the plane of most variance
    mesh: bool = False

    def shown(self, scene: Scene) -> NDArray[np.intp]:
        return scene.atlas.feature_numbers(self.features, MAX_FEATURES)

    def home(self, scene: Scene, width: int, height: int) -> Window:
        reach = reach_of(self._background(scene))
        return Window.around((-reach, reach), (-reach, reach), width, height)

    def space(self, scene: Scene, window: Window) -> Shadow:
        return shadow_of(scene, self.shown(scene), self._axes(scene))

    def draw(self, scene: Scene, window: Window) -> Picture:
        axes, shown = self._axes(scene), self.shown(scene)

        def aggregator(color: ColorColumn | None, selection: Selection) -> Aggregate:
            sample = sample_of(scene, selection, color, TOUR_ROWS)
            x, y = (np.nan_to_num(sample.values[:, shown]) @ axes).T
            drawn = color and color._replace(values=sample.codes)
            return aggregate.of_points(x, y, window.finer(scene.detail), drawn)

        picture, _ = scene.shaded(aggregator, window, self, as_dots=True)
        if self.mesh:
            ends = (scene.atlas.prototypes[:, shown] @ axes)[scene.atlas.mesh.edges]
            picture = picture.adding(Line.strokes(ends, palettes.INK, 0.6, 0.3))
        rows = sample_note(scene, scene.selection, TOUR_ROWS)
        picture = picture.noting(rows, features_note(scene, len(shown), self.features))
        return picture.adding(*self._compass(scene, window, axes))

    def click(self, scene: Scene, window: Window, x: float, y: float) -> Clicked:
        sample = sample_of(scene, scene.selection, scene.coloring.color_column, TOUR_ROWS)
        places = np.nan_to_num(sample.values[:, self.shown(scene)]) @ self._axes(scene)
        distances = np.hypot(*((places - (x, y)) / window.pixel).T)
        near = len(distances) and distances.min() <= CLICK_PIXELS
        return Row(int(sample.rows[distances.argmin()])) if near else None

    def _background(self, scene: Scene) -> NDArray[Any]:
        return sample_of(scene, Selection(), None, CURVE_ROWS).values[:, self.shown(scene)]

    def _axes(self, scene: Scene) -> NDArray[np.float64]:
        if len(self.shown(scene)) < 2:
            raise ArmillaryError("A tour needs two features or more.")
        return np.array(self.frame or principal_frame(self._background(scene), 2))

    def _compass(self, scene: Scene, window: Window, axes: NDArray[Any]) -> list[Line | Text]:
        """Spokes in a corner that show the direction of each feature."""
        pixel, lengths = np.array(window.pixel), np.hypot(*axes.T)
        origin = np.array([window.x[0], window.y[0]]) + (100, 66) * pixel
        tips = axes * 50 / lengths.max()
        spokes = np.stack([0 * tips, tips], axis=1) * pixel + origin
        parts: list[Line | Text] = [Line.strokes(spokes, palettes.MUTED, 0.8)]
        taken: list[NDArray[Any]] = []
        for at in np.argsort(-lengths):
            place = tips[at] * (1 + 7 / max(np.hypot(*tips[at]), 1))
            clear = not any((abs(place - other) < (50, 12)).all() for other in taken)
            if clear and len(taken) < MAX_TOUR_LABELS and lengths[at] > lengths.max() / 2:
                name = scene.atlas.vectors.names[self.shown(scene)[at]]
                x, y = origin + place * pixel
                parts.append(Text(x, y, name, "left" if place[0] > 0 else "right"))
                taken.append(place)
        return parts


def touring(view: View, scene: Scene, tour: TourKind, dimensions: int = 4) -> Iterator[View]:
    """Generate the steps of a tour endlessly. A grand tour of curves has `dimensions` axes."""
    if isinstance(view, Panels):
        return map(Panels, touring(view.curves, scene, tour, dimensions))  # type: ignore[arg-type]
    assert isinstance(view, Curves | TourFrame)
    still = replace(view, frame=None)
    if isinstance(still, Curves):
        still = replace(still, order=None)
    shown = still.shown(scene)
    if tour == "grand" or isinstance(still, TourFrame):
        n_axes = 2 if isinstance(still, TourFrame) else min(dimensions, len(shown))
        values = sample_of(scene, Selection(), None, CURVE_ROWS).values[:, shown]
        frames = grand_tour(principal_frame(values, n_axes))
        return (replace(still, frame=tuple(map(tuple, frame.tolist()))) for frame in frames)
    if tour == "wegman":
        return (replace(still, order=order) for order in cycle(wegman_orders(len(shown))))
    rounds = map(all_orders, repeat(len(shown)))
    return (replace(still, order=order) for orders in rounds for order in orders)


def all_orders(n_features: int) -> Iterator[tuple[int, ...]]:
    """Generate every order of the features lazily."""
    return permutations(range(n_features))


def wegman_orders(n_features: int) -> list[tuple[int, ...]]:
    """The fewest orders in which every two features are neighbours once (Wegman 1990)."""
    steps = np.arange(n_features)
    zigzag = np.cumsum(np.where(steps % 2, steps, -steps))
    return [tuple(((zigzag + j) % n_features).tolist()) for j in range((n_features + 1) // 2)]


def grand_tour(start: Axes, seed: int = 0) -> Iterator[Axes]:
    """Generate frames endlessly, along geodesics from `start` to random targets (Asimov 1985)."""
    rng = np.random.default_rng(seed)
    frame = start
    while True:
        yield frame
        leg = _rotation(frame, rng) if len(frame) == frame.shape[1] else _geodesic(frame, rng)
        yield from leg[:-1]
        frame = leg[-1]


def _geodesic(frame: Axes, rng: np.random.Generator) -> list[Axes]:
    target = np.linalg.qr(rng.normal(size=frame.shape)).Q
    left, cosines, right = np.linalg.svd(frame.T @ target)
    here = frame @ left
    away = target @ right.T - here * cosines
    sines = np.linalg.norm(away, axis=0)
    angles = np.arctan2(sines, cosines)
    away = np.divide(away, sines, out=np.zeros_like(away), where=sines > 1e-8)
    return [
        (here * np.cos(share * angles) + away * np.sin(share * angles)) @ left.T
        for share in _shares(float(np.linalg.norm(angles)))
    ]


def _rotation(frame: Axes, rng: np.random.Generator) -> list[Axes]:
    """A frame of all the features cannot change its span, so it turns within it."""
    noise = rng.normal(size=frame.shape)
    generator = noise - noise.T
    angle = float(np.linalg.norm(generator)) / np.sqrt(2)
    return [frame @ expm(share * generator) for share in _shares(angle)]


def _shares(angle: float) -> NDArray[np.float64]:
    """Even fractions of the way to the next target, ending with 1."""
    count = max(round(angle / STEP), 1)
    return np.arange(1, count + 1) / count
