"""The Bokeh figure of a plot: its tools, and the mouse events that it passes to its canvas."""

import asyncio
import math
from functools import partial
from typing import Any

import numpy as np
import panel as pn
from bokeh import events, models
from bokeh.core.property.descriptors import UnsetValueError

from armillary.views.data.spaces import Window
from armillary.views.render import elements, palettes
from armillary.views.render.picture import Picture
from armillary.views.render.view import View

MIN_HEIGHT = 80
STILL_PIXELS = 5  # a mouse that moves no further has stayed in place
ASKING_SECONDS = 0.4

# Only a mouse that has come to rest is reported, through the tags of a model.
_HOVER = """
clearTimeout(carrier.timer)
if (carrier.tags.length) carrier.tags = []
const { event_name, x, y, sx, sy } = cb_obj
if (event_name == "mousemove") carrier.timer = setTimeout(() => carrier.tags = [x, y, sx, sy], 250)
"""


def figure_kind(view: View) -> tuple[bool, ...]:
    """The properties in which two views must agree to share a Bokeh figure."""
    return view.has_axes, view.zooms, _turns(view)


class Figure:
    """A pane that holds a blank plot. A notebook may show it more than once."""

    def __init__(self, canvas: Any) -> None:
        self._canvas = canvas
        self._models: list[Any] = []
        self._tool = ""
        self._pressed = (-np.inf, -np.inf)  # where on the screen the button last went down
        self.has_browser = False
        self.pane = pn.pane.HoloViews(
            backend="bokeh", sizing_mode="stretch_both", margin=0, linked_axes=False
        )

    def replace(self, view: View | None) -> None:
        self._models, self.has_browser = [], False
        self.pane.object = view and elements.blank(partial(self._connect, view)).opts(
            backend="bokeh",
            **({} if view.has_axes else {"xaxis": None, "yaxis": None}),
            xlabel=" ",
            ylabel=" ",
            show_frame=view.has_axes,
            show_legend=False,
            responsive=True,
            min_height=MIN_HEIGHT,
            shared_axes=False,
            toolbar="disable",
            border=1,  # Bokeh clears only half of the top and left pixels, so none may be painted
        )
        if any(one.document and not one.document.session_context for one in self._models):
            pn.state.execute(self._ask_size)

    def paint(self, picture: Picture, window: Window | None) -> None:
        """Show a picture, and move the axes to a window if one is given."""
        for figure in self._models:
            if window:
                figure.x_range.update(start=window.x[0], end=window.x[1])
                figure.y_range.update(start=window.y[0], end=window.y[1])
            elements.repaint(figure, picture)
        pn.io.push_notebook(self.pane)

    def use_tool(self, name: str) -> None:
        if name != self._tool:
            self._tool = name
            for figure in self._models:
                self._activate(figure)
            pn.io.push_notebook(self.pane)

    def _activate(self, figure: Any) -> None:
        tools = {tool.name: tool for tool in figure.toolbar.tools}
        figure.toolbar.active_drag = tools.get(self._canvas.session.state.tool)

    async def _ask_size(self) -> None:
        """Nudge the borders until the browser reports the size, which a notebook loses at first."""
        figures = self._models
        for step in (1, -1) * 20:
            await asyncio.sleep(ASKING_SECONDS)
            if self.has_browser or figures is not self._models:
                return
            for figure in figures:
                for side in "min_border_top", "min_border_right":
                    setattr(figure, side, (getattr(figure, side) or 1) + step)
            pn.io.push_notebook(self.pane)

    def _connect(self, view: View, figure: Any) -> None:
        canvas = self._canvas
        self._models.append(figure)
        if view.has_axes:  # fixed, so that longer tick labels do not resize the plot
            figure.update(
                min_border_left=62, min_border_bottom=42, min_border_right=8, min_border_top=4
            )
        figure.update(x_range=models.Range1d(), y_range=models.Range1d(), toolbar_location=None)
        lasso = models.LassoSelectTool(name="lasso", renderers=[], continuous=False)
        box = models.BoxSelectTool(name="box", renderers=[])
        for tool in lasso, box:
            tool.overlay.update(
                fill_color=palettes.RULE, fill_alpha=0.25, line_color=palettes.INK, line_width=1
            )
        wheel, pan = models.WheelZoomTool(zoom_on_axis=view.has_axes), models.PanTool(name="move")
        figure.toolbar.update(
            active_drag=None, active_scroll=None, active_tap=None, active_inspect=None
        )
        figure.toolbar.tools = [
            lasso,
            box,
            *[wheel] * view.zooms,
            *[pan] * (view.zooms and not _turns(view)),
        ]
        figure.toolbar.active_scroll = wheel if view.zooms else None
        self._activate(figure)
        self.paint(canvas.picture, canvas.picture.window)
        for side in "inner_width", "inner_height":
            figure.on_change(side, lambda attr, old, new: self._resized(figure))
        figure.on_event(events.RangesUpdate, lambda e: canvas.pan((e.x0, e.x1), (e.y0, e.y1)))
        figure.on_event(events.SelectionGeometry, self._outlined)
        for kind in events.Tap, events.DoubleTap, events.Press, events.PressUp:
            figure.on_event(kind, self._tapped)
        hover = models.CustomJS(args={"carrier": lasso}, code=_HOVER)
        for movement in events.MouseMove, events.MouseLeave:
            figure.js_on_event(movement, hover)
        lasso.on_change("tags", lambda attr, old, new: canvas.hover(tuple(new) or None))
        if _turns(view):
            figure.on_event(events.PanStart, lambda _: canvas.grab())
            figure.on_event(events.Pan, lambda event: canvas.turn(event.delta_x, event.delta_y))
            figure.on_event(events.PanEnd, lambda _: canvas.release())

    def _resized(self, figure: Any) -> None:
        try:
            width, height = figure.inner_width, figure.inner_height
        except UnsetValueError:  # the browser reports one side at a time
            return
        if figure in self._models:
            self.has_browser = True
            self._canvas.resize(width, height)

    def _outlined(self, event: Any) -> None:
        shape = event.geometry
        if shape["type"] == "rect":
            xs = [shape[side] for side in ("x0", "x1", "x1", "x0")]
            shape = {"x": xs, "y": [shape[side] for side in ("y0", "y0", "y1", "y1")]}
        if event.final:
            self._canvas.outline(np.column_stack([shape["x"], shape["y"]]).astype(np.float64))

    def _tapped(self, event: Any) -> None:
        """Recognise clicks, which Bokeh may report as double taps or, if slow, as presses."""
        before, self._pressed = self._pressed, (event.sx, event.sy)
        stayed = math.dist(before, self._pressed) <= STILL_PIXELS
        if {"tap": True, "doubletap": not stayed, "pressup": stayed}.get(event.event_name):
            self._canvas.click(event.x, event.y)


def _turns(view: View) -> bool:
    return getattr(view, "rotation", None) is not None
