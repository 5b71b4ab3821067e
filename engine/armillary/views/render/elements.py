"""Pictures as HoloViews objects, styled for Bokeh (screens) and for Matplotlib (paper)."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib import import_module
from textwrap import fill
from typing import Any

import holoviews as hv
import holoviews.plotting.bokeh
import numpy as np
from bokeh.core.properties import field
from bokeh.models import BasicTickFormatter, PlainText
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, LogNorm, Normalize, to_hex
from matplotlib.lines import Line2D
from toolz import groupby

from armillary.views.data.spaces import Window
from armillary.views.render import palettes
from armillary.views.render.picture import Entry, Legend, Line, Marks, Picture, Scale, Text

MAX_LEGEND_ENTRIES = 24
PIXELS_PER_INCH = 100
POINT = 72 / PIXELS_PER_INCH  # printer's points in a pixel
FONT_PIXELS = 11
ENTRY_PIXELS, BAR_PIXELS = 17, 88  # the height of a legend's line, and the width of a colour bar
PATCH = "#ffffffcc"  # behind boxed text

_MARKERS = {"": ("square", "s"), "→": ("triangle", ">"), "—": ("dash", "_")}  # Bokeh, Matplotlib
_NOWHERE = np.full((1, 2), np.nan)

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


def finished(picture: Picture) -> hv.Overlay:
    """A complete overlay, with its size, axes, legends and caption, for either backend."""
    import_module("holoviews.plotting.mpl")  # slow to load, and the explorer does not need it

    image, *rest = (
        _styled(_styled(layer, "bokeh"), "matplotlib")
        for layer in (_image(picture), *_points_and_labels(picture))
    )
    layers = [image, *_paths(picture.lines), *rest]
    layers += [_color_bar(key) for key in picture.keys if isinstance(key, Scale)]
    legend = _joint_legend(picture)
    layers += map(_swatch, legend.entries)
    window, (xlabel, ylabel) = picture.window, picture.axes or ("", "")
    heading = (picture.title or picture.note).replace("{", "{{").replace("}", "}}")
    both: dict[str, Any] = {"xlim": window.x, "ylim": window.y, "xlabel": xlabel, "ylabel": ylabel}
    both |= {"show_frame": picture.axes is not None}
    bare = {} if picture.axes else {"xaxis": None, "yaxis": None}
    overlay = hv.Overlay(layers).opts(
        **both | bare,
        backend="bokeh",
        frame_width=window.width,
        frame_height=window.height,
        shared_axes=False,
        title=heading,
        show_legend=bool(legend.entries),
        legend_position="right",
        legend_opts={"title": legend.title or None, "border_line_color": None},
        hooks=[_style_figure],
    )
    return overlay.opts(
        **both | bare,
        backend="matplotlib",
        aspect=window.width / window.height,
        fig_inches=(window.width / PIXELS_PER_INCH, window.height / PIXELS_PER_INCH),
        fontsize={"title": (FONT_PIXELS + 3 * bool(picture.title)) * POINT},
        title=fill(heading, max(window.width // (8 if picture.title else 6), 40)),
        show_legend=False,
        hooks=[partial(_finish_axes, picture)],
    )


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


def _finish_axes(picture: Picture, plot: Any, element: Any) -> None:
    """Draw the keys with Matplotlib itself. HoloViews places them too early, and loses entries."""
    axes, window = plot.handles["axis"], picture.window
    for earlier in list(axes.child_axes):  # left by the previous frame of a tour
        earlier.remove()
    for drawn, text in zip(axes.texts, picture.texts, strict=False):
        patch = {"boxstyle": "round,pad=0.2", "facecolor": PATCH, "linewidth": 0}
        drawn.set(rotation_mode="anchor", bbox=patch if text.boxed else None)
    left = 1 + 8 / window.width
    for scale in (key for key in picture.keys if isinstance(key, Scale)):
        norm = (LogNorm if scale.log else Normalize)(scale.low, scale.high)
        bar = axes.figure.colorbar(
            ScalarMappable(norm, ListedColormap(scale.palette)),
            axes.inset_axes((left, 0, 12 / window.width, 1)),
            label=scale.title,
            extend=("neither", "min", "max", "both")[scale.clipped[0] + 2 * scale.clipped[1]],
            extendfrac=12 / window.height,
        )
        bar.set_ticks(list(scale.round_values), labels=list(scale.round_values.values()))
        bar.minorticks_off()
        left += BAR_PIXELS / window.width
    title, entries = _joint_legend(picture)
    if entries:
        markers = (_MARKERS[entry.marker][1] for entry in entries)
        axes.legend(
            [
                Line2D([], [], ls="", marker=m, ms=6, c=e.color)
                for m, e in zip(markers, entries, strict=True)
            ],
            [f" {entry.label}" for entry in entries],  # or a leading underscore would hide it
            title=title or None,
            ncols=-(-len(entries) // max(window.height // ENTRY_PIXELS - 1, 1)),
            loc="upper left",
            bbox_to_anchor=(left, 1),
            frameon=False,
            handletextpad=0,
            columnspacing=0.5,
            borderaxespad=0,
            alignment="left",
        )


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


def _joint_legend(picture: Picture) -> Legend:
    """All of a picture's legends as one. Of too many classes, it lists the largest."""
    legends = [key for key in picture.keys if isinstance(key, Legend)]
    joint: list[Entry] = []
    for _, entries in legends:
        if (excess := len(entries) - MAX_LEGEND_ENTRIES) > 0:
            largest = sorted(entries, key=lambda entry: -(entry.rows or 0))
            rest = Entry(f"and {excess + 1:,} more", "#ffffff")
            entries = (*largest[: MAX_LEGEND_ENTRIES - 1], rest)
        joint += entries
    return Legend(legends[0].title if legends else "", tuple(joint))


def _swatch(entry: Entry) -> hv.Points:
    """An invisible point, whose only purpose is to carry a line of Bokeh's legend."""
    swatch = hv.Points(_NOWHERE, label=f" {entry.label}")
    shape = {"marker": _MARKERS[entry.marker][0], "angle": -90 * (entry.marker == "→")}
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
