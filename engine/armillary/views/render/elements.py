"""Pictures as HoloViews objects, styled for Bokeh (screens) and for Matplotlib (paper)."""

from collections.abc import Callable, Iterator, Sequence
from importlib import import_module
from typing import Any

import holoviews as hv
import holoviews.plotting.bokeh
import numpy as np
from bokeh.core.properties import field
from bokeh.models import BasicTicker, BasicTickFormatter, FixedTicker, PlainText
from matplotlib.colors import to_hex
from toolz import groupby

from armillary.views.data.spaces import Window
from armillary.views.render import palettes, paper
from armillary.views.render.paper import FONT_PIXELS, MARKERS, PATCH, PIXELS_PER_INCH, POINT
from armillary.views.render.picture import Entry, Line, Marks, Picture, Scale, Text

_NOWHERE = np.full((1, 2), np.nan)
_BRACES = str.maketrans({"{": "{{", "}": "}}"})  # HoloViews formats its titles

# Bokeh's columns take the names of the styles that they set.
_BOKEH_STYLES: dict[str, dict[str, Any]] = {
    "RGB": {"tools": []},
    "Points": {
        **{name: name for name in ("line_color", "fill_color", "size", "line_width")},
        "show_legend": False,
    },
    "Labels": {
        **{name: name for name in ("text_color", "text_align", "angle")},
        "background_fill_color": "background_fill_color",
        "padding": 2,
        "border_radius": 3,
        "text_font_size": f"{FONT_PIXELS}px",
    },
}
_MATPLOTLIB_STYLES: dict[str, dict[str, Any]] = {
    "RGB": {"interpolation": "antialiased"},
    "Points": {
        "edgecolors": "line_color",
        "facecolors": "fill_color",
        "s": (hv.dim("size") * POINT) ** 2,
        "linewidth": hv.dim("line_width") * POINT,
        "show_legend": False,
    },
    "Labels": {
        "color": "text_color",
        "horizontalalignment": "text_align",
        "rotation": "angle",
        "size": FONT_PIXELS * POINT,
    },
}


def blank(connect: Callable[[Any], None]) -> hv.Overlay:
    """An empty overlay with a layer for each part of a picture, for `repaint` to fill.

    `connect` is called with the Bokeh figure once that exists.
    """

    def bind(plot: Any, element: Any) -> None:
        _style_figure(plot, element)
        _, lines, marks, texts = plot.state.renderers
        repaint(plot.state, nothing)
        for renderer in lines, marks, texts:
            renderer.glyph.update(**{name: field(name) for name in renderer.data_source.data})
        connect(plot.state)

    nothing = Picture(Window((0, 1), (0, 1), 1, 1))
    image, *rest = (
        _styled(layer, "bokeh") for layer in (_image(nothing), *_points_and_labels(nothing))
    )
    return hv.Overlay([image, hv.Path([_NOWHERE]), *rest]).opts(backend="bokeh", hooks=[bind])


def repaint(figure: Any, picture: Picture) -> None:
    """Put a picture into the Bokeh figure of a `blank` overlay.

    This takes a millisecond. Sending HoloViews a new overlay takes too long for a globe that is
    being dragged.
    """
    image, lines, marks, texts = (renderer.data_source for renderer in figure.renderers)
    (left, right), (low, high) = picture.window.x, picture.window.y
    pixels = np.ascontiguousarray(_pixels(picture)).view(np.uint32)[..., 0]
    image.data = {
        "image": [pixels],
        "x": [left],
        "y": [low],
        "dw": [right - left],
        "dh": [high - low],
    }
    lines.data = {
        "xs": [line.points[:, 0].copy() for line in picture.lines],
        "ys": [line.points[:, 1].copy() for line in picture.lines],
        "line_color": [to_hex((line.color, line.alpha), True) for line in picture.lines],
        "line_width": [line.width for line in picture.lines],
    }
    marks.data = _mark_columns(picture)
    words = _text_columns(picture)
    texts.data = words | {"angle": np.radians(words["angle"])}
    if picture.axes:
        figure.xaxis.axis_label, figure.yaxis.axis_label = (PlainText(text=x) for x in picture.axes)
        _set_ticks(figure, picture)


def finished(picture: Picture) -> hv.Overlay:
    """A complete overlay, with its size, axes, legends and caption, for either backend."""
    import_module("holoviews.plotting.mpl")  # slow to load, and the explorer does not need it

    image, *rest = (
        _styled(_styled(layer, "bokeh"), "matplotlib")
        for layer in (_image(picture), *_points_and_labels(picture))
    )
    layers = [image, *_paths(picture.lines), *rest]
    layers += [_color_bar(key) for key in picture.keys if isinstance(key, Scale)]
    legend = paper.joint_legend(picture)
    layers += map(_swatch, legend.entries)
    window, (xlabel, ylabel) = picture.window, picture.axes or ("", "")
    both: dict[str, Any] = {"xlim": window.x, "ylim": window.y, "xlabel": xlabel, "ylabel": ylabel}
    both |= {"show_frame": picture.axes is not None}
    bare = {} if picture.axes else {"xaxis": None, "yaxis": None}
    overlay = hv.Overlay(layers).opts(
        **both | bare,
        backend="bokeh",
        frame_width=window.width,
        frame_height=window.height,
        shared_axes=False,
        title=(picture.title or picture.note).translate(_BRACES),
        show_legend=bool(legend.entries),
        legend_position="right",
        legend_opts={"title": legend.title or None, "border_line_color": None},
        hooks=[_style_figure, lambda plot, _: _set_ticks(plot.state, picture)],
    )
    return overlay.opts(
        **both | bare,
        backend="matplotlib",
        aspect=window.width / window.height,
        fig_inches=(window.width / PIXELS_PER_INCH, window.height / PIXELS_PER_INCH),
        fontsize={"title": paper.heading_size(picture)},
        title=paper.heading_of(picture).translate(_BRACES),
        show_legend=False,
        hooks=[lambda plot, _: paper.finish_axes(plot.handles["axis"], picture)],
    )


def _set_ticks(figure: Any, picture: Picture) -> None:
    for axis, ticks in zip(figure.axis, picture.ticks or (None, None), strict=False):
        if ticks is not None or isinstance(axis.ticker, FixedTicker):
            axis.ticker = BasicTicker() if ticks is None else FixedTicker(ticks=list(ticks))
            axis.major_label_overrides = {at: PlainText(text=t) for at, t in (ticks or {}).items()}


def _style_figure(plot: Any, element: Any) -> None:
    """Give a Bokeh figure light axes and upright labels."""
    figure = plot.state
    figure.output_backend = "canvas"  # WebGL gains nothing on one image
    figure.toolbar.logo, figure.toolbar.autohide = None, True
    for axis in figure.axis:
        axis.update(
            axis_label_text_font_style="normal",
            axis_label_text_font_size="12px",
            axis_label_text_color=palettes.INK,
            major_label_text_color=palettes.MUTED,
            axis_line_color=palettes.RULE,
            major_tick_line_color=palettes.RULE,
            major_tick_in=0,
            minor_tick_line_color=None,
            formatter=BasicTickFormatter(power_limit_high=7),
        )
    if figure.title:
        figure.title.update(text_font_style="normal", text_font_size="11px")
        figure.title.text_color = palettes.MUTED


def _styled(layer: Any, backend: str) -> Any:
    styles = _BOKEH_STYLES if backend == "bokeh" else _MATPLOTLIB_STYLES
    return layer.opts(backend=backend, **styles[type(layer).__name__])


def _points_and_labels(picture: Picture) -> list[Any]:
    marks, texts = _mark_columns(picture), _text_columns(picture)
    return [hv.Points(marks, vdims=list(marks)[2:]), hv.Labels(texts, ["x", "y"], list(texts)[2:])]


def _pixels(picture: Picture) -> Any:
    return np.zeros((2, 2, 4), np.uint8) if picture.image is None else picture.image


def _image(picture: Picture) -> hv.RGB:
    (left, right), (low, high) = picture.window.x, picture.window.y
    # Stated ranges spare HoloViews a pass over each channel.
    channels = [hv.Dimension(name, range=(0, 255)) for name in "RGBA"]
    return hv.RGB(_pixels(picture)[::-1], bounds=(left, low, right, high), vdims=channels, rtol=1)


def _paths(lines: Sequence[Line]) -> Iterator[hv.Path]:
    """Group the lines into one path for each style."""
    for (color, width, alpha), alike in groupby(lambda line: line[1:], lines).items():
        path = hv.Path([line.points for line in alike if len(line.points)])
        both = {"color": color, "alpha": alpha, "show_legend": False}
        path.opts(backend="bokeh", **both, line_width=width)
        yield path.opts(backend="matplotlib", **both, linewidth=width * POINT)


def _mark_columns(picture: Picture) -> dict[str, Any]:
    marks = picture.marks or [Marks(_NOWHERE)]
    styles: dict[str, Any] = {
        "line_color": [some.color for some in marks],
        "fill_color": ["#00000000" if some.hollow else some.color for some in marks],
        "size": [float(some.size) for some in marks],
        "line_width": [1.5 * some.hollow for some in marks],
    }
    counts = [len(some.points) for some in marks]
    x, y = np.concatenate([some.points for some in marks]).T.copy()
    return {"x": x, "y": y} | {name: np.repeat(values, counts) for name, values in styles.items()}


def _text_columns(picture: Picture) -> dict[str, Any]:
    texts = picture.texts or [Text(picture.window.x[0], picture.window.y[0], "")]
    names = ("x", "y", "text", "text_align", "text_color", "angle")
    *columns, boxed = map(np.array, zip(*texts, strict=True))
    patches = np.where(boxed, PATCH, "#00000000")
    return dict(zip(names, columns, strict=True)) | {"background_fill_color": patches}


def _swatch(entry: Entry) -> hv.Points:
    """An invisible point, whose only purpose is to carry a line of Bokeh's legend."""
    swatch = hv.Points(_NOWHERE, label=f" {entry.label}")
    shape = {"marker": MARKERS[entry.marker][0], "angle": -90 * (entry.marker == "→")}
    return swatch.opts(backend="bokeh", color=entry.color, size=9, **shape)


def _color_bar(scale: Scale) -> hv.Points:
    """Invisible points, whose only purpose is to carry a colour bar."""
    ends = {
        "x": [np.nan] * 2,
        "y": [np.nan] * 2,
        f"value of {scale.title}": [scale.low, scale.high],
    }
    carrier = hv.Points(ends, vdims=list(ends)[2:])
    carrier.opts(backend="matplotlib", show_legend=False)
    return carrier.opts(
        backend="bokeh",
        color=list(ends)[2],
        cmap=list(scale.palette),
        clim=(scale.low, scale.high),
        cnorm="log" if scale.log else "linear",
        colorbar=True,
        clabel=scale.title + ", clipped" * any(scale.clipped),
        colorbar_opts={"width": 10, "title_text_font_style": "normal"},
        show_legend=False,
    )
