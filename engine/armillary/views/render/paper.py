"""Pictures on Matplotlib's axes, for files. This needs neither HoloViews' backends nor Bokeh."""

from itertools import groupby
from textwrap import fill
from typing import Any

from matplotlib.cm import ScalarMappable
from matplotlib.collections import LineCollection
from matplotlib.colors import ListedColormap, LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from armillary.views.render import palettes
from armillary.views.render.picture import Entry, Legend, Picture, Scale

MAX_LEGEND_ENTRIES = 24
PIXELS_PER_INCH = 100
POINT = 72 / PIXELS_PER_INCH  # printer's points in a pixel
FONT_PIXELS = 11
ENTRY_PIXELS, BAR_PIXELS = 17, 88  # the height of a legend's line, and the width of a colour bar
PATCH = "#ffffffcc"  # behind boxed text

MARKERS = {"": ("square", "s"), "→": ("triangle", ">"), "—": ("dash", "_")}  # Bokeh, Matplotlib
STYLE = {
    "text.parse_math": False,  # a name with dollar signs stays text
    "font.size": FONT_PIXELS * POINT,
    "axes.titlesize": "medium",
    "axes.titlecolor": palettes.INK,
    "axes.titlelocation": "left",
    "axes.labelsize": "large",
    "axes.edgecolor": palettes.MUTED,
    "axes.linewidth": 0.6,
    "pdf.fonttype": 42,  # journals refuse the default, Type 3
    "svg.fonttype": "none",  # text stays editable
}


def figure_of(picture: Picture) -> Figure:
    """A figure whose axes fill it, with the labels and keys around them."""
    window = picture.window
    figure = Figure((window.width / PIXELS_PER_INCH, window.height / PIXELS_PER_INCH))
    axes = figure.add_axes((0, 0, 1, 1), xlim=window.x, ylim=window.y, autoscale_on=False)
    if picture.image is not None:
        axes.imshow(picture.image, origin="lower", extent=(*window.x, *window.y), aspect="auto")
    for (color, width, alpha), alike in groupby(picture.lines, lambda line: line[1:]):
        style = {"colors": color, "linewidths": width * POINT, "alpha": alpha, "zorder": 1}
        axes.add_collection(LineCollection([line.points for line in alike], **style), False)
    for points, color, size, hollow in picture.marks:
        style = {"mfc": "none" if hollow else color, "mew": 1.5 * POINT * hollow}
        axes.plot(*points.T, "o", color=color, ms=size * POINT, **style)
    for x, y, text, align, color, angle, _ in picture.texts:
        axes.text(x, y, text, ha=align, va="center", color=color, rotation=angle)
    axes.set_title(heading_of(picture), size=heading_size(picture))
    if picture.axes:
        axes.set(xlabel=picture.axes[0], ylabel=picture.axes[1])
    else:
        axes.set_axis_off()
    finish_axes(axes, picture)
    return figure


def heading_of(picture: Picture) -> str:
    letters = max(picture.window.width // (8 if picture.title else 6), 40)
    return fill(picture.title or picture.note, letters)


def heading_size(picture: Picture) -> float:
    return (FONT_PIXELS + 3 * bool(picture.title)) * POINT


def finish_axes(axes: Any, picture: Picture) -> None:
    """Add the ticks and the keys. HoloViews would place keys too early, and lose entries."""
    window = picture.window
    for axis, ticks in zip((axes.xaxis, axes.yaxis), picture.ticks or (), strict=False):
        axis.set_ticks(list(ticks), list(ticks.values()))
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
    title, entries = joint_legend(picture)
    if entries:
        markers = (MARKERS[entry.marker][1] for entry in entries)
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


def joint_legend(picture: Picture) -> Legend:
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
