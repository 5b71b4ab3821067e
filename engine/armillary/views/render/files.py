"""Views as image files, drawn by Matplotlib, so that no browser is needed."""

import re
from dataclasses import replace
from importlib import import_module
from io import BytesIO
from pathlib import Path
from threading import Lock
from typing import Any

import holoviews as hv
import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure
from matplotlib.transforms import Bbox

from armillary.errors import ArmillaryError
from armillary.estimators.checks import check_choice
from armillary.store.atomic import PathLike, replacing
from armillary.store.files import SourceFile
from armillary.views.data.spaces import Window
from armillary.views.render.paper import PIXELS_PER_INCH, STYLE, figure_of
from armillary.views.render.picture import Picture
from armillary.views.render.scene import Scene
from armillary.views.render.view import View

FORMATS = ("png", "pdf", "svg")
_IMAGE = re.compile(rb"(?s)\x89PNG|%PDF|.*<svg|\Z")  # or an empty file
MIN_PIXELS, MAX_PIXELS = 100, 4000
MIN_PLOT_PIXELS, PADDING_PIXELS = 60, 8
PAPER_DETAIL = 3  # journals ask for 300 dots per inch

_DRAWING = Lock()  # Matplotlib's settings belong to the whole process


def save(view: Any, path: PathLike, *, dpi: int = 200, overwrite: bool = False) -> None:
    """Write a view to an image file.

    Parameters
    ----------
    view : HoloViews object
        The result of a function in `armillary.views`. Of a tour, the last step is written.
    path : path
        The file to write. It must end in .png, .pdf or .svg.
    dpi : int, default 200
        Dots per inch. A view is one inch wide for each 100 pixels of its `width`.
    overwrite : bool, default False
        Replace the file if it exists.

    Examples
    --------
    >>> import tempfile
    >>> import armillary as arm
    >>> from armillary import views
    >>> sky = arm.simulate(rows=500)
    >>> placed = arm.PCA(features="true_mag_*").fit(sky).project(sky)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     views.save(views.scree(placed), f"{folder}/scree.pdf")
    """
    suffix = Path(path).suffix.lower().removeprefix(".")
    if suffix not in FORMATS:
        raise ArmillaryError(f"{path} names no image format. End it in .png, .pdf or .svg.")
    with replacing(path, overwrite) as draft:
        # A view does not know its sources, but none of them is an image.
        if (target := Path(path).expanduser()).is_file() and not _IMAGE.match(
            SourceFile(str(target)).head
        ):
            raise ArmillaryError(
                f"{path} is not an image, so it is never replaced by one. Choose another output."
            )
        draft.write_bytes(rendered(view, suffix, dpi))


def rendered(view: Any, format: str = "png", dpi: int = 2 * PIXELS_PER_INCH) -> bytes:
    """The bytes of a picture or of a HoloViews object, as an image file."""
    view = view.last if isinstance(view, hv.HoloMap) and len(view) else view
    view = view[()] if isinstance(view, hv.DynamicMap) else view
    with _DRAWING, mpl.rc_context(STYLE):  # type: ignore[arg-type]
        return _encoded(*_figure_of(view), format, dpi)


def paper_figure(
    view: View,
    scene: Scene,
    window: Window | None,
    format: str,
    width: int = 600,
    height: int = 450,
    title: str = "",
) -> bytes:
    """An image file of a view, with axes, keys and a title, and without its status line.

    `window` is the part to show, or None for all. `width` and `height` are those of the whole
    figure, at 100 pixels to the inch, so that it need not be scaled to fit a column.
    """
    check_choice("format", format, FORMATS)
    check_size(width, height)
    detail = min(PAPER_DETAIL, -(-MAX_PIXELS // max(width, height)))
    scene, whole = replace(scene, detail=detail), np.array([width, height])
    size = whole * 4 // 5
    for _ in range(4):  # the room that labels and legends take depends on the size of the plot
        if size.min() < MIN_PLOT_PIXELS:
            raise ArmillaryError(
                f"A figure of {width} × {height} has no room beside its legend. Make it larger."
            )
        plot = view.for_paper(scene, _resized(view, scene, window, *size.tolist()), title)
        with _DRAWING, mpl.rc_context(STYLE):  # type: ignore[arg-type]
            figure, box = _figure_of(plot)
        spare = whole - np.rint(box.size * PIXELS_PER_INCH).astype(int)
        if abs(spare).max() < PADDING_PIXELS:
            break
        size += spare
    inches = np.where(spare > -2 * PADDING_PIXELS, whole / PIXELS_PER_INCH, box.size)
    box = Bbox.from_bounds(*(box.p0 + (box.size - inches) / 2), *inches)
    with _DRAWING, mpl.rc_context(STYLE):  # type: ignore[arg-type]
        return _encoded(figure, box, format, PAPER_DETAIL * PIXELS_PER_INCH)


def check_size(width: int, height: int) -> None:
    if not (min(width, height) >= MIN_PIXELS and max(width, height) <= MAX_PIXELS):
        raise ArmillaryError(
            f"A view is {MIN_PIXELS} to {MAX_PIXELS:,} pixels a side, not {width} × {height}."
        )


def _resized(view: View, scene: Scene, window: Window | None, width: int, height: int) -> Window:
    """The same part of a view at another size. A map keeps one scale on both axes."""
    if window is None or window == view.home(scene, window.width, window.height):
        return view.home(scene, width, height)
    if np.isclose(*view.home(scene, width, height).pixel, atol=0):
        return Window.around(window.x, window.y, width, height, 0)
    return replace(window, width=width, height=height)


def _figure_of(view: Any) -> tuple[Figure, Bbox]:
    """A Matplotlib figure, and the box in inches that holds all of it."""
    if isinstance(view, Picture):
        figure = figure_of(view)
    else:
        import_module("holoviews.plotting.mpl")
        options = view.opts.get("plot", backend="matplotlib").kwargs
        figure = Figure(options.get("fig_inches", (8, 6)))
        axes = figure.add_axes((0, 0, 1, 1))
        hv.Store.renderers["matplotlib"].get_plot(view, fig=figure, axis=axes)
    return figure, figure.get_tightbbox().padded(PADDING_PIXELS / PIXELS_PER_INCH)


def _encoded(figure: Figure, box: Bbox, format: str, dpi: int) -> bytes:
    file = BytesIO()
    # The usual level of compression takes twice as long, for files that are a tenth smaller.
    options: Any = {"pil_kwargs": {"compress_level": 3}} if format == "png" else {}
    figure.savefig(file, format=format, dpi=dpi, bbox_inches=box, **options)
    return file.getvalue()
