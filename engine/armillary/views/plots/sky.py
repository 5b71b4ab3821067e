"""The rows at their positions on the sky: one field, or the whole sky, with equal areas."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Unpack

import holoviews as hv
import numpy as np
from numpy.typing import NDArray

from armillary.errors import ArmillaryError
from armillary.features.angles import check_position, separation
from armillary.features.sky import Position, find_position
from armillary.views.data.atlas import Atlas
from armillary.views.data.spaces import Bounds, Sky, Window, angles_of, unit_vectors
from armillary.views.data.table import Table
from armillary.views.plots.base import ViewOptions, documented, plot, scene_of, size_for
from armillary.views.plots.menu import MenuEntry, NameList, Toggle
from armillary.views.render import palettes
from armillary.views.render.picture import Line, Picture, Text, Ticks, number
from armillary.views.render.scene import Scene
from armillary.views.render.view import PointView

SKY = "Sky"
SAMPLE_ROWS, STRAY_SHARE = 20_000, 0.001
MAX_FIELD_RADIUS, MIN_FIELD_RADIUS, NEARBY = 60, 1 / 3600, 10  # degrees
STEPS = np.append(np.outer(10.0 ** np.arange(-7, 0), [1, 2, 5]), [1, 2, 5, 10, 15, 30, 60])
LINE_PIXELS = (62, 36)  # at least, between meridians and between parallels
LABEL_PIXELS = (44, 14)
LABEL_DECLINATION = -15  # labels on the equator would hide the many surveys that follow it
PROBES, LINE_POINTS = 49, 241

Extent = tuple[Bounds, Bounds]


@documented
def sky(
    placed: Any,
    *,
    center: Bounds | None = None,
    whole_sky: bool = False,
    **options: Unpack[ViewOptions],
) -> hv.Overlay:
    """Draw the rows at their positions on the sky, with north up and east to the left.

    Rows within 60° of their middle are drawn as one field, in Lambert's azimuthal projection, and
    others on the whole sky, in Hammer's. Both keep areas. If the positions are not found, name
    them with `Atlas(placed, sky="RA,DEC")`.

    Parameters
    ----------
    center : (float, float), optional
        Draw the field around this right ascension and declination, in degrees.
    whole_sky : bool, default False
        Draw the whole sky, however small the field is.

    Examples
    --------
    {som}
    >>> plot = views.sky(placed, where="isnull(flux_K)")
    """
    scene, view = scene_of(placed, options), SkyView.of(center or (), whole_sky)
    width, height = np.ptp(view.footprint(scene)[1], axis=1)
    return plot(view, scene, options, size_for(520, np.clip(width / height, 0.7, 2.5)))


def menu(atlas: Atlas) -> Iterator[MenuEntry]:
    if atlas.position:
        yield MenuEntry(SKY, SkyView.of, center=NameList("centre: RA, Dec"), whole_sky=Toggle())


@dataclass(frozen=True)
class SkyView(PointView):
    center: Bounds | None = None
    whole_sky: bool = False
    has_axes = True

    @classmethod
    def of(cls, center: Sequence[Any], whole_sky: bool) -> "SkyView":
        """The view for a centre that is given as numbers, or as typed."""
        if not (words := " ".join(map(str, center)).replace(",", " ").split()):
            return cls(None, whole_sky)
        try:
            ra, dec = map(float, words)
        except ValueError:
            ra = dec = np.nan
        if not (np.isfinite(ra) and abs(dec) <= 90):
            raise ArmillaryError("Give the centre as RA and Dec in degrees, such as 53.1, -27.8.")
        return cls((ra % 360, dec), whole_sky)

    def footprint(self, scene: Scene) -> tuple[Sky, Extent]:
        position = scene.atlas.position or find_position(scene.table.schema)  # this says why not
        return scene.table.fact((self, position), partial(self._choose, scene.table, position))

    def home(self, scene: Scene, width: int, height: int) -> Window:
        return Window.around(*self.footprint(scene)[1], width, height)

    def space(self, scene: Scene, window: Window) -> Sky:
        return self.footprint(scene)[0]

    def draw(self, scene: Scene, window: Window) -> Picture:
        space = self.space(scene, window)
        return with_graticule(replace(scene.rows(space, window), axes=("RA", "Dec")), space)

    def readings(self, scene: Scene, window: Window, x: float, y: float) -> dict[str, str]:
        ra, dec = self.space(scene, window).unproject(np.array(x), np.array(y))
        return {} if np.isnan(ra) else {"RA, Dec at the pointer": f"{ra:.5f}, {dec:+.5f}"}

    def _choose(self, table: Table, position: Position) -> tuple[Sky, Extent]:
        columns, (ra, dec) = (position.ra, position.dec), _sample(table, position)
        centre = self.center or angles_of(unit_vectors(ra, dec).sum(axis=0)).tolist()
        distances = separation(ra, dec, *centre)
        radius = NEARBY if self.center else np.quantile(distances, 1 - STRAY_SHARE, method="higher")
        if self.whole_sky or radius > MAX_FIELD_RADIUS:
            # The edge of the map goes through RA 0°, unless fewer rows lie around 180°.
            middle = 180.0 * (np.sum(abs(ra % 360 - 180) < 5) >= np.sum(abs(ra % 360 - 180) > 175))
            across, up = Sky.reach
            meridian = self.center[0] if self.center else float(middle)
            return Sky(columns, (meridian, 0), True), ((-across, across), (-up, up))
        if not self.center and 90 - abs(centre[1]) < radius / 4:
            centre = 0.0, float(np.copysign(90, centre[1]))
        space, near = Sky(columns, (centre[0], centre[1])), distances <= 1.2 * radius
        if not near.any():
            return space, ((-radius, radius), (-radius, radius))
        x, y = (
            (float(along.min()) - MIN_FIELD_RADIUS, float(along.max()) + MIN_FIELD_RADIUS)
            for along in space.project(ra[near], dec[near])
        )
        return space, (x, y)


def _sample(table: Table, position: Position) -> list[NDArray[np.float64]]:
    """Some rows' positions. The summaries of all columns sample the same rows, so none is read."""
    summaries = [table.summary(name) for name in position]
    ra, dec = (np.array([summary.low, summary.high]) for summary in summaries)
    check_position(ra, dec, ",".join(position))
    samples: list[Any] = [summary.candidates for summary in summaries]
    keys = [np.concatenate(sample.keys) for sample in samples]
    shared, *places = np.intersect1d(keys[0], keys[1], assume_unique=True, return_indices=True)
    if not len(shared):
        raise ArmillaryError(f"Too few rows have both {position.ra} and {position.dec}.")
    pairs = zip(samples, places, strict=True)
    return [np.concatenate(one.parts)[at[:SAMPLE_ROWS]].astype(np.float64) for one, at in pairs]


def with_graticule(picture: Picture, space: Sky) -> Picture:
    """Add meridians and parallels, labelled where they meet their axis, or else on themselves."""
    window = picture.window
    corner, size = np.array([window.x[0], window.y[0]]), np.array([window.width, window.height])
    ticks: tuple[Ticks, Ticks] = {}, {}
    lines, texts = list[Any](), list[Text]()
    for axis, label, angles in _grid(space, window):
        lines.append(points := np.column_stack(space.project(*angles.T)).astype(np.float64))
        pixels = (points - corner) / window.pixel
        along, off = pixels[:, axis], pixels[:, 1 - axis]
        at = np.flatnonzero(off[:-1] * off[1:] < 0)
        crossings = along[at] + np.diff(along)[at] * off[at] / -np.diff(off)[at]
        crossings = crossings[(crossings > 0) & (crossings < size[axis])]
        inside = np.flatnonzero((abs(pixels - size / 2) < (size - LABEL_PIXELS) / 2).all(axis=1))
        for place in corner[axis] + crossings * window.pixel[axis] if label else ():
            room = LABEL_PIXELS[axis] * window.pixel[axis]
            if all(abs(place - other) > room for other in ticks[axis]):
                ticks[axis][float(place)] = label
        if label and not len(crossings) and len(inside) > LINE_POINTS / 4:
            # A parallel is labelled at its left, and a meridian nearest to `LABEL_DECLINATION`.
            away = pixels[inside, 0] if axis else abs(angles[inside, 1] - LABEL_DECLINATION)
            x, y = points[inside[away.argmin()]]
            apart = np.multiply(LABEL_PIXELS, window.pixel) * 0.8
            if all((abs(np.subtract((x, y), text[:2])) > apart).any() for text in texts):
                texts.append(Text(x, y, label, boxed=True))
    strokes = Line.strokes(np.reshape(lines, (-1, LINE_POINTS, 2)), palettes.MUTED, 0.7, 0.45)
    return replace(picture, ticks=ticks).adding(strokes, *texts)


def _grid(space: Sky, window: Window) -> Iterator[tuple[int, str, NDArray[np.float64]]]:
    """The meridians (axis 0) and parallels in view, each with its label and its angles."""
    probes = space.unproject(*replace(window, width=PROBES, height=PROBES).centres()).reshape(-1, 2)
    if not len(probes := probes[np.isfinite(probes[:, 0])]):
        return
    middle = space.centre[0] if space.is_whole else probes[len(probes) // 2, 0]
    probes[:, 0] = middle + (probes[:, 0] - middle + 180) % 360 - 180
    limits = np.array([(middle - 180, middle + 180), (-90, 90)])
    margins = np.outer(np.ptp(probes, axis=0), [-0.12, 0.12])
    ends = np.column_stack([probes.min(axis=0), probes.max(axis=0)]) + margins
    ends = ends.clip(limits[:, :1], limits[:, 1:])
    for axis, (low, high) in enumerate(ends):
        wanted = np.ptp(probes[:, axis]) * LINE_PIXELS[axis] / (window.width, window.height)[axis]
        step = STEPS[min(np.searchsorted(STEPS, wanted), len(STEPS) - 1 - axis)]
        values = step * np.arange(np.ceil(low / step), np.floor(high / step) + 1)
        rim = limits[0] if space.is_whole and not axis else []
        for value in np.union1d(values, rim):
            angles = np.full((LINE_POINTS, 2), value)
            angles[:, 1 - axis] = np.linspace(ends[1 - axis, 0], ends[1 - axis, 1], LINE_POINTS)
            text = number(value if axis else value % 360, 10.1 * step)
            is_edge = value in rim or (axis and abs(value) == 90)
            yield axis, "" if is_edge else f"{'+' * bool(axis and value > 0)}{text}°", angles
