"""A live plot. It redraws its view when the scene, the zoom or its own size changes."""

import asyncio
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import holoviews as hv
import numpy as np
import panel as pn
from bokeh import events, models
from bokeh.core.property.descriptors import UnsetValueError

from armillary.errors import ArmillaryError
from armillary.views.data.spaces import Window
from armillary.views.explorer.session import Session
from armillary.views.explorer.widgets import Markup, button
from armillary.views.render import color_mapping, elements, markup, palettes
from armillary.views.render.picture import Legend, Picture, Scale
from armillary.views.render.scene import Scene
from armillary.views.render.view import Clicked, View

MIN_PIXELS, MAX_PIXELS = 80, 4000
STILL_PIXELS = 5  # a mouse that moves no further has stayed in place
PATIENT_SECONDS = 0.5  # after which a plot says that it is being drawn
ASKING_SECONDS = 0.4
_CENTRED = {
    "position": "absolute",
    "top": "50%",
    "left": "50%",
    "translate": "-50% -50%",
    "z-index": "20",
    "pointer-events": "none",
}
_BLANK = Picture(Window((0, 1), (0, 1), 1, 1))


class Canvas:
    """One plot on the page. Requests made during a redraw are merged, so dragging never lags."""

    def __init__(self, session: Session, enlarge: Callable[[View], Any] | None = None) -> None:
        self.session, self._enlarge = session, enlarge
        self.view: View | None = None
        self.picture = _BLANK
        self._zoom: Window | None = None  # None for the view's home window
        self._reframed = False  # the zoom has changed here, and the browser must follow
        self._size: tuple[int, int] | None = None  # None until the browser reports it
        self._stale, self._drawing = False, asyncio.Lock()
        self._figures: list[Any] = []
        self._grabbed: Any = None
        self._pressed = (-np.inf, -np.inf)  # where on the screen the button last went down

        self._plot = pn.pane.HoloViews(
            backend="bokeh", sizing_mode="stretch_both", margin=0, linked_axes=False
        )
        self._caption = Markup(margin=(2, 4), min_height=18)
        self.home = button("reset zoom", lambda: self.show(self.view), visible=False)
        self.home.styles = {"position": "absolute", "top": "0", "right": "0", "z-index": "20"}
        self._sign = Markup(sizing_mode="fixed", width=110, height=36, styles=_CENTRED)
        self.panel = pn.Column(
            self._plot, self._caption, self.home, self._sign, sizing_mode="stretch_both"
        )
        session.param.watch(lambda _: self.refresh(), "scene")
        session.param.watch(lambda _: _with_lock(self._use_tool), "tool")

    def show(self, view: View | None, keep_zoom: bool = False) -> None:
        before, self.view = self.view, view
        self._zoom = self._zoom if keep_zoom else None
        if view is None:
            self._plot.object = None
        elif before is None or _figure_kind(view) != _figure_kind(before):
            self._size, self._figures, self.picture = None, [], _BLANK
            self._plot.object = self._empty_plot(view)
            self._show_sign()
            if any(f.document and not f.document.session_context for f in self._figures):
                pn.state.execute(self._ask_size)
        self.refresh()

    def resize(self, width: int, height: int) -> None:
        hidden = min(width, height) < MIN_PIXELS
        self._size = None if hidden else (min(width, MAX_PIXELS), min(height, MAX_PIXELS))
        if self._size and self._zoom:
            self._zoom, self._reframed = self._zoom.resized(*self._size), True
        self.refresh()

    def zoom(self, window: Window) -> None:
        self._zoom = window
        self.refresh()

    def refresh(self) -> None:
        self._stale, self.home.visible = True, self._zoom is not None
        # Panel drops what a caption is told before the page has loaded.
        pn.state.onload(self.settle)

    async def settle(self) -> None:
        """Return once the picture is up to date."""
        async with self._drawing:
            while self._stale and self.view is not None and self._size is not None:
                self._stale, problem = False, ""
                view, scene, figures = self.view, self.session.scene, self._figures
                sign = asyncio.get_running_loop().call_later(PATIENT_SECONDS, self._show_sign)
                try:
                    picture = await self.session.work(
                        partial(_draw, view, scene, self._zoom, self._size)
                    )
                except ArmillaryError as error:
                    picture, problem = _BLANK, str(error)
                sign.cancel()
                _with_lock(
                    partial(self._present, figures, picture, _caption(picture, scene, problem))
                )

    def for_paper(self) -> hv.Overlay:
        """What is on screen, at twice the resolution and with its legends, for saving."""
        if self.view is None or self.picture is _BLANK:
            raise ArmillaryError("There is no picture to save.")
        scene = replace(self.session.scene, detail=2)
        return elements.finished(self.view.draw(scene, self.picture.window))

    async def _ask_size(self) -> None:
        """Nudge the borders until the browser reports the size, which a notebook loses at first."""
        figures = self._figures
        for step in (1, -1) * 20:
            await asyncio.sleep(ASKING_SECONDS)
            if self._size is not None or figures is not self._figures:
                return
            for figure in figures:
                for side in "min_border_top", "min_border_right":
                    setattr(figure, side, (getattr(figure, side) or 1) + step)
            pn.io.push_notebook(self._plot)

    def _show_sign(self) -> None:
        self._sign.html = markup.part("drawing")

    def _present(self, figures: list[Any], picture: Picture, caption: str) -> None:
        if figures is not self._figures:  # it was drawn for a plot that has since been replaced
            return
        self.picture, self._caption.html, self._sign.html = picture, caption, ""
        for figure in self._figures:
            self._paint(figure)
        self._reframed = False
        pn.io.push_notebook(self._plot)

    def _paint(self, figure: Any) -> None:
        if self._zoom is None or self._reframed:
            window = self._zoom or self.picture.window
            figure.x_range.update(start=window.x[0], end=window.x[1])
            figure.y_range.update(start=window.y[0], end=window.y[1])
        elements.repaint(figure, self.picture)

    def _empty_plot(self, view: View) -> hv.Overlay:
        return elements.blank(partial(self._connect, view)).opts(
            backend="bokeh",
            **({} if view.has_axes else {"xaxis": None, "yaxis": None}),
            xlabel=" ",
            ylabel=" ",
            show_frame=view.has_axes,
            show_legend=False,
            responsive=True,
            min_height=MIN_PIXELS,
            shared_axes=False,
            toolbar="disable",
            border=1,  # Bokeh clears only half of the top and left pixels, so none may be painted
        )

    def _connect(self, view: View, figure: Any) -> None:
        self._figures.append(figure)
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
        self._use_tool()
        self._paint(figure)
        for side in "inner_width", "inner_height":
            figure.on_change(side, lambda attr, old, new: self._resized(figure))
        figure.on_event(events.RangesUpdate, self._moved)
        figure.on_event(events.SelectionGeometry, self._outlined)
        for kind in events.Tap, events.DoubleTap, events.Press, events.PressUp:
            figure.on_event(kind, self._tapped)
        if _turns(view):
            figure.on_event(events.PanStart, self._grab)
            figure.on_event(events.Pan, self._turn)

    def _use_tool(self) -> None:
        for figure in self._figures:
            tools = {tool.name: tool for tool in figure.toolbar.tools}
            figure.toolbar.active_drag = tools.get(self.session.tool)
        pn.io.push_notebook(self._plot)

    def _resized(self, figure: Any) -> None:
        try:
            width, height = figure.inner_width, figure.inner_height
        except UnsetValueError:  # the browser reports one side at a time
            return
        if figure in self._figures:
            self.resize(width, height)

    def _moved(self, event: Any) -> None:
        x, y = (event.x0, event.x1), (event.y0, event.y1)
        moved = self.picture is not _BLANK and (x, y) != (
            self.picture.window.x,
            self.picture.window.y,
        )
        if moved and self._size and x[0] < x[1] and y[0] < y[1]:
            self.zoom(Window(x, y, *self._size))

    def _outlined(self, event: Any) -> None:
        shape, view, window = event.geometry, self.view, self.picture.window
        if not event.final or view is None or self.picture is _BLANK:
            return
        if shape["type"] == "rect":
            xs = [shape[side] for side in ("x0", "x1", "x1", "x0")]
            shape = {"x": xs, "y": [shape[side] for side in ("y0", "y0", "y1", "y1")]}
        corners = np.column_stack([shape["x"], shape["y"]]).astype(np.float64)
        if len(corners) >= 3:
            self.session.select(lambda scene: view.select(scene, window, corners))

    def _tapped(self, event: Any) -> None:
        """Recognise clicks, which Bokeh may report as double taps or, if slow, as presses."""
        before, self._pressed = self._pressed, (event.sx, event.sy)
        stayed = math.dist(before, self._pressed) <= STILL_PIXELS
        is_click = {"tap": True, "doubletap": not stayed, "pressup": stayed}.get(event.event_name)
        view, window = self.view, self.picture.window
        if is_click and view is not None and self.picture is not _BLANK:
            find = partial(view.click, self.session.scene, window, event.x, event.y)
            self.session.attempt(find, self._clicked)

    def _clicked(self, found: Clicked) -> None:
        if isinstance(found, View):
            if self._enlarge:
                self._enlarge(found)
        elif found is not None:
            self.session.look_at(found)

    def _grab(self, event: Any) -> None:
        self._grabbed = self.view if self.session.tool == "move" else None

    def _turn(self, event: Any) -> None:
        if self._grabbed is not None:
            across, up = self.picture.window.pixel
            self.show(self._grabbed.turned(event.delta_x * across, -event.delta_y * up), True)


def _with_lock(change: Callable[[], None]) -> None:
    """On a server, Bokeh's own models may change only under their document's lock."""
    pn.state.execute(change, schedule=True)


def _draw(view: View, scene: Scene, zoom: Window | None, size: tuple[int, int]) -> Picture:
    return view.draw(scene, zoom or view.home(scene, *size))


def _turns(view: View) -> bool:
    return getattr(view, "rotation", None) is not None


def _figure_kind(view: View) -> tuple[bool, ...]:
    """The properties in which two views must agree to share a Bokeh figure."""
    return view.has_axes, view.zooms, _turns(view)


def _caption(picture: Picture, scene: Scene, problem: str) -> str:
    in_sidebar = (
        scene.coloring.legend if isinstance(scene.coloring, color_mapping.ByClass) else None
    )
    scales = [key for key in picture.keys if isinstance(key, Scale)]
    legends = [key for key in picture.keys if isinstance(key, Legend) and key != in_sidebar]
    return markup.part("caption", picture.note, scales, legends, problem)
