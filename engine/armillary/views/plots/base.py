"""What all topics share: the keywords of every view, and turning a view into a HoloViews object."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypedDict, TypeVar

import holoviews as hv
import numpy as np
from numpy.typing import NDArray

from armillary.checks import entries_in, with_parameters
from armillary.errors import ArmillaryError, preview
from armillary.views.data.atlas import Atlas
from armillary.views.data.selection import Selection, Where
from armillary.views.data.spaces import Bounds, Window
from armillary.views.render import palettes
from armillary.views.render.files import check_size
from armillary.views.render.picture import Entry, Legend, Line, Marks, Picture, Text
from armillary.views.render.scene import Scene
from armillary.views.render.view import View

Function = TypeVar("Function", bound=Callable[..., Any])

_PARAMETERS = """\
placed : Dataset, path or Atlas
    A projection. An `Atlas` keeps the columns that it has read for the next view.
comparison : Comparison or path
    The result of `compare`, or the gold projection that it stored.
n_clusters : int, optional
    Where to cut the cluster tree. By default, the cut that `cluster` stored or would choose.
features : str or list of str, optional
    Names or glob patterns of the features to draw. By default, all are drawn, or those that
    vary most if there are too many.
per_class : bool, default False
    Give each of the largest classes of the `color` column a panel of its own.
bins : int, optional
    The number of hexagons across the layout. By default, a diagnosis shows its own mesh, and
    otherwise the number follows from the number of rows.
frames : int, default 20
    How many steps to draw, at most 500.
xlim, ylim : (float, float), optional
    The range of each axis, as (least, greatest)."""
_OPTIONS = """\
color : str, optional
    The column or expression to colour rows by. By default, colour shows their density.
categorical : bool, optional
    Whether the values of `color` are classes. By default text, conditions and a small
    range of whole numbers are.
colors : dict, optional
    Colours for some of the classes, by label.
where : str or Selection, optional
    A condition, or an explorer's `selection`. The other rows are drawn in grey.
width, height : int, optional
    The size in pixels, without axes and legends. Each view has its own default.
title : str, optional
    Makes a figure for a paper: this title, which may be empty, replaces the status line,
    and a flat map gets axes."""
_RETURNS = {
    hv.Overlay: "A plot, which a notebook displays and `save` writes to a file.",
    hv.HoloMap: "A plot for each step, which a notebook shows with a slider.",
}
_SKY = """\
>>> import armillary as arm
>>> from armillary import views
>>> sky = arm.simulate(rows=500)"""
_SOM = f"{_SKY}\n>>> placed = arm.SOM(grid=(4, 5), max_iter=3).fit(sky).project(sky)"


class ViewOptions(TypedDict, total=False):
    """The keywords that every view of rows takes."""

    color: str | None
    categorical: bool | None
    colors: Mapping[Any, str]
    where: str | Selection | None
    width: int
    height: int
    title: str


def documented(function: Function) -> Function:
    """Add the parameters and the result that views share to a docstring, by the signature.

    An example may start with `{sky}`, for a simulated catalogue, or `{som}`, for its projection.
    """
    signature = inspect.signature(function)
    given, result = signature.parameters, signature.return_annotation
    shared = entries_in(_PARAMETERS) | {"options": _OPTIONS}
    if "width" in given:
        shared["width"] = (
            f"width, height : int, default {given['width'].default} and {given['height'].default}"
            "\n    The size in pixels, without axes and legends."
        )
    text = with_parameters(function, {name: shared[name] for name in given if name in shared})
    if result in _RETURNS:
        returns = f"Returns\n-------\nholoviews.{result.__name__}\n    {_RETURNS[result]}\n\n"
        text = re.sub(r"(?=(References|Examples)\n-)", returns, text, count=1)
    function.__doc__ = text.replace("{sky}", _SKY).replace("{som}", _SOM)
    return function


def scene_of(placed: Any, options: ViewOptions) -> Scene:
    """The scene that a view's keywords describe, at twice the resolution of a screen."""
    if unknown := set(options) - ViewOptions.__optional_keys__:
        raise TypeError(f"A view takes no keyword {preview(sorted(unknown))}.")
    atlas = Atlas.of(placed)
    where = options.get("where") or Selection()
    return Scene(
        atlas,
        atlas.table,
        options.get("color"),
        options.get("categorical"),
        tuple((str(label), color) for label, color in (options.get("colors") or {}).items()),
        Selection().then("new", Where(where)) if isinstance(where, str) else where,
        detail=2,
    )


def plot(
    view: View,
    placed: Any,
    options: ViewOptions,
    size: tuple[int, int],
    xlim: Bounds | None = None,
    ylim: Bounds | None = None,
) -> hv.Overlay:
    """Draw a view of a projection or of a `Scene`. `size` is the default (width, height)."""
    scene = placed if isinstance(placed, Scene) else scene_of(placed, options)
    width, height = options.get("width", size[0]), options.get("height", size[1])
    check_size(width, height)
    window = view.home(scene, width, height)
    window = replace(window, x=tuple(xlim or window.x), y=tuple(ylim or window.y))  # type: ignore[arg-type]
    if window.x[0] >= window.x[1] or window.y[0] >= window.y[1]:
        raise ArmillaryError("Give xlim and ylim as (least, greatest).")
    if "title" in options:
        return as_holoviews(view.for_paper(scene, window, options["title"]))
    return as_holoviews(view.draw(scene, window))


def as_holoviews(picture: Picture) -> hv.Overlay:
    # HoloViews' backends take a second to load, which a report need not wait for.
    from armillary.views.render.elements import finished

    return finished(picture)


def size_for(side: int, aspect: float) -> tuple[int, int]:
    """The width and height that have this ratio, and the area of a square with this side."""
    return round(side * aspect**0.5), round(side / aspect**0.5)


@dataclass(frozen=True, eq=False)
class Chart(View):
    """A line chart of named curves, whose y axis starts from 0. It needs no scene."""

    curves: dict[str, NDArray[np.float64]]  # (point, 2)
    axes: tuple[str, str]
    title: str
    note: str
    has_axes = True

    def home(self, scene: Scene | None, width: int, height: int) -> Window:
        x, y = np.concatenate([*self.curves.values()]).T
        margin, top = np.ptp(x) / 20 or 0.5, float(np.nanmax(y)) or 1
        return Window((x.min() - margin, x.max() + margin), (-top / 40, 1.05 * top), width, height)

    def draw(self, scene: Scene | None, window: Window) -> Picture:
        entries = tuple(map(Entry, self.curves, palettes.for_classes(len(self.curves))))
        keys = (Legend(self.title, entries),) if self.title else ()
        picture = Picture(window, axes=self.axes, keys=keys, note=self.note)
        for (_, color, *_), points in zip(entries, self.curves.values(), strict=True):
            picture = picture.adding(Line(points, color, 1.6), Marks(points, color, 5))
        return picture


def plot_chart(chart: Chart, width: int, height: int) -> hv.Overlay:
    return as_holoviews(chart.draw(None, chart.home(None, width, height)))


def feature_labels(names: list[str], floor: float, window: Window) -> list[Text]:
    """Labels below x = 0, 1, 2…, which are slanted and then thinned out if they do not fit."""
    room, (_, up) = 1 / window.pixel[0], window.pixel
    letter = 7.4 if any(map(str.isupper, names)) else 6.6  # pixels
    every = int(np.ceil(13 / room))
    angle = 45 if room * every > 19 else 70
    # The numbers of letters that fit between neighbours, and above the window's foot.
    level = int((room - 4) / letter)
    slanted = round(((floor - window.y[0]) / up - 6) / np.sin(np.radians(angle)) / letter)
    if level >= min(slanted, max(map(len, names))):
        return [Text(at, floor - 12 * up, shortened(name, level)) for at, name in enumerate(names)]
    return [
        Text(at, floor - 6 * up, shortened(name, slanted), "right", angle=angle)
        for at, name in list(enumerate(names))[::every]
    ]


def shortened(name: str, letters: int) -> str:
    """Leave out the middle of a long name, since similar names tend to differ at their ends."""
    head = (letters := max(letters, 5)) // 2
    return name if len(name) <= letters else f"{name[:head]}…{name[head + 1 - letters :]}"


def features_note(scene: Scene, n_shown: int, named: Sequence[str] = ()) -> str:
    """A caption that says which features are shown, unless all are."""
    total = len(scene.atlas.vectors.names)
    some = f"{n_shown} of {total:,} features"
    return "" if n_shown >= total else some if named else f"the {some} that vary most"
