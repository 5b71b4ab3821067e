"""Pictures as HoloViews objects, styled for Bokeh (screens) and for Matplotlib (paper)."""

from collections.abc import Iterator, Sequence
from functools import partial
from importlib import import_module
from typing import Any

import holoviews as hv
import holoviews.plotting.bokeh
import numpy as np

from armillary.views import palettes
from armillary.views.picture import Entry, Legend, Line, Marks, Picture, Scale, Text

MOST_LEGEND_ENTRIES = 24
PIXELS_PER_INCH = 100
POINT = 72 / PIXELS_PER_INCH  # printer's points in a pixel
FONT_PIXELS = 11

_NOWHERE = np.full((1, 2), np.nan)

_ON_SCREEN = {
    "Contours": {"color": "color", "line_width": "width", "alpha": "alpha", "show_legend": False},
    "Points": {
        "line_color": "color",
        "fill_color": "fill",
        "size": "size",
        "line_width": "edge",
        "show_legend": False,
    },
    "Labels": {
        "text_color": "color",
        "text_align": "align",
        "angle": "angle",
        "text_font_size": f"{FONT_PIXELS}px",
    },
    "RGB": {"tools": []},
}
_ON_PAPER = {
    "Contours": {
        "color": "color",
        "linewidth": hv.dim("width") * POINT,
        "alpha": "alpha",
        "show_legend": False,
    },
    "Points": {
        "edgecolors": "color",
        "facecolors": "fill",
        "s": (hv.dim("size") * POINT) ** 2,
        "linewidth": hv.dim("edge") * POINT,
        "show_legend": False,
    },
    "Labels": {
        "color": "color",
        "horizontalalignment": "align",
        "rotation": "angle",
        "size": FONT_PIXELS * POINT,
    },
    "RGB": {"interpolation": "antialiased"},
}


def live(picture: Picture) -> hv.Overlay:
    """Always the same four layers, so that one plot can show picture after picture."""
    return hv.Overlay([_styled(layer, "bokeh") for layer in _layers(picture)])


def finished(picture: Picture) -> hv.Overlay:
    """With its size, axes, keys and note, for either backend."""
    import_module("holoviews.plotting.mpl")  # slow to load, and screens do without it

    layers = [_styled(_styled(layer, "bokeh"), "matplotlib") for layer in _layers(picture)]
    for key in picture.keys:
        layers += _legend(key) if isinstance(key, Legend) else [_color_bar(key)]
    window, (xlabel, ylabel) = picture.window, picture.axes or ("", "")
    legend = next((key.title for key in picture.keys if isinstance(key, Legend)), None)
    both = {"xlim": window.x, "ylim": window.y, "xlabel": xlabel, "ylabel": ylabel}
    both |= {"title": picture.note.replace("{", "{{").replace("}", "}}")}
    both |= {"show_legend": legend is not None, "show_frame": picture.axes is not None}
    bare = {} if picture.axes else {"xaxis": None, "yaxis": None}
    overlay = hv.Overlay(layers).opts(
        **both | bare,
        backend="bokeh",
        frame_width=window.width,
        frame_height=window.height,
        shared_axes=False,
        legend_position="right",
        legend_opts={"title": legend, "border_line_color": None},
        hooks=[calm],
    )
    return overlay.opts(
        **both | bare,
        backend="matplotlib",
        aspect=window.width / window.height,
        fig_inches=(window.width / PIXELS_PER_INCH, window.height / PIXELS_PER_INCH),
        hooks=[partial(_place_legend, legend, len(picture.keys) > 1)],
    )


def calm(plot: Any, element: Any) -> None:
    """Quiet axes and plain labels."""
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
        )
    if figure.title:
        figure.title.update(text_font_style="normal", text_font_size="11px")
        figure.title.text_color = palettes.MUTED


def _place_legend(title: str | None, beside_bar: bool, plot: Any, element: Any) -> None:
    if title is not None:
        place = {"loc": "upper left", "bbox_to_anchor": (1.01 + 0.18 * beside_bar, 1)}
        plot.handles["axis"].legend(title=title, frameon=False, alignment="left", **place)


def _styled(layer: Any, backend: str) -> Any:
    styles = _ON_SCREEN if backend == "bokeh" else _ON_PAPER
    return layer.opts(backend=backend, **styles[type(layer).__name__])


def _layers(picture: Picture) -> list[Any]:
    return [
        _image(picture),
        _lines([line for line in picture.lines if len(line.points)] or [Line(_NOWHERE)]),
        _marks(picture.marks or [Marks(_NOWHERE)]),
        _texts(picture.texts or [Text(picture.window.x[0], picture.window.y[0], "")]),
    ]


def _image(picture: Picture) -> hv.RGB:
    (left, right), (low, high) = picture.window.x, picture.window.y
    image = np.zeros((2, 2, 4), np.uint8) if picture.image is None else picture.image
    # Stated ranges spare HoloViews a pass over each channel.
    channels = [hv.Dimension(name, range=(0, 255)) for name in "RGBA"]
    return hv.RGB(image[::-1], bounds=(left, low, right, high), vdims=channels, rtol=1)


def _lines(lines: Sequence[Line]) -> hv.Contours:
    paths = [
        {"x": points[:, 0], "y": points[:, 1], "color": color, "width": width, "alpha": alpha}
        for points, color, width, alpha in lines
    ]
    return hv.Contours(paths, vdims=["color", "width", "alpha"])


def _marks(marks: Sequence[Marks]) -> hv.Points:
    counts = [len(some.points) for some in marks]
    styles = {
        "color": [some.color for some in marks],
        "fill": ["#00000000" if some.hollow else some.color for some in marks],
        "size": [float(some.size) for some in marks],
        "edge": [1.5 * some.hollow for some in marks],
    }
    x, y = np.concatenate([some.points for some in marks]).T
    columns = {name: np.repeat(values, counts) for name, values in styles.items()}
    return hv.Points({"x": x, "y": y, **columns}, vdims=list(styles))


def _texts(texts: Sequence[Text]) -> hv.Labels:
    columns = dict(zip(Text._fields, map(np.array, zip(*texts, strict=True)), strict=True))
    return hv.Labels(columns, ["x", "y"], list(Text._fields[2:]))


def _legend(legend: Legend) -> Iterator[hv.Points]:
    entries = list(legend.entries)
    if len(entries) > MOST_LEGEND_ENTRIES:
        entries.sort(key=lambda entry: -(entry.rows or 0))
        rest = Entry(f"and {len(entries) - MOST_LEGEND_ENTRIES + 1:,} more", "#ffffff")
        entries = [*entries[: MOST_LEGEND_ENTRIES - 1], rest]
    for label, color, _ in entries:
        # The space keeps Matplotlib from hiding a label that starts with an underscore.
        swatch = hv.Points(_NOWHERE, label=f" {label}")
        swatch.opts(backend="bokeh", color=color, size=9, marker="square")
        yield swatch.opts(backend="matplotlib", color=color, s=30, marker="s")


def _color_bar(scale: Scale) -> hv.Points:
    ends = {
        "x": [np.nan] * 2,
        "y": [np.nan] * 2,
        f"value of {scale.title}": [scale.low, scale.high],
    }
    carrier = hv.Points(ends, vdims=list(ends)[2:])
    both = {"color": list(ends)[2], "cmap": list(scale.palette), "clim": (scale.low, scale.high)}
    both |= {"colorbar": True, "clabel": scale.title, "cnorm": "log" if scale.log else "linear"}
    bar = {"width": 10, "title_text_font_style": "normal"}
    carrier.opts(backend="bokeh", **both, colorbar_opts=bar, show_legend=False)
    return carrier.opts(backend="matplotlib", **both, show_legend=False, cbar_width=0.025)
