"""A live plot. It redraws its view when the scene, the zoom or its own size changes."""

import asyncio
import re
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from io import StringIO
from typing import Any, NamedTuple

import numpy as np
import panel as pn

from armillary import progress
from armillary.errors import ArmillaryError
from armillary.views.data.spaces import Rotation, Window
from armillary.views.explorer.descriptions import readout
from armillary.views.explorer.figure import Figure, figure_kind
from armillary.views.explorer.session import Session
from armillary.views.explorer.widgets import Markup, html
from armillary.views.render import color_mapping
from armillary.views.render.picture import Legend, Picture, Scale
from armillary.views.render.scene import Scene
from armillary.views.render.view import Clicked, View

MIN_PIXELS, MAX_PIXELS = 80, 4000
PATIENT_SECONDS = 0.5  # after which a plot says that it is being drawn
MAX_RECEIPT_SECONDS = 10  # to wait for the browser to show a frame, before sending the next
_OVER_PLOT = {
    "position": "absolute",
    "height": "100%",
    "top": "0",
    "z-index": "20",
    "pointer-events": "none",
}
_BLANK = Picture(Window((0, 1), (0, 1), 1, 1))


class Frame(NamedTuple):
    """A picture with the view that it shows, or else the reason why there is none."""

    view: View | None = None
    picture: Picture = _BLANK
    problem: str = ""
    number: int = 0


def _ignore(*_: Any) -> None:
    pass


class Canvas:
    """One plot on the page.

    Requests made during a redraw are merged, and a frame is sent only once the browser has shown
    the last, so that neither a slow view nor a slow connection builds up a backlog.
    """

    def __init__(
        self,
        session: Session,
        on_open: Callable[[View], None] = _ignore,
        on_move: Callable[[Window | None, Rotation | None], None] = _ignore,
        on_draw: Callable[[], None] = _ignore,
    ) -> None:
        self.session, self._scene = session, session.scene
        self._on_open, self._on_move, self._on_draw = on_open, on_move, on_draw
        self.view: View | None = None
        self._frame = self._painted = Frame()
        self._zoom: Window | None = None  # None for the view's home window
        self._reframed = False  # the zoom has changed here, and the browser must follow
        self._size: tuple[int, int] | None = None  # None until the browser reports it
        self._stale, self._drawing, self._received = False, asyncio.Lock(), asyncio.Event()
        self._received.set()
        self._sign = ""
        self._grabbed: Any = None  # the view that is being turned
        self._pointer: Any = None  # where the mouse rests: x, y, and the same in pixels
        self._readout: list[str] = []
        self._reading = asyncio.Lock()

        self._figure = Figure(self)
        session.follow(self._follow)
        actions = {"shown": self._confirm, "home": lambda _: self.zoom(None, True)}
        caption = Markup(session, self._caption, actions, margin=(2, 4, 0, 4))
        overlay = Markup(session, self._overlay, actions, styles=_OVER_PLOT)
        self.panel = pn.Column(self._figure.pane, caption, overlay, sizing_mode="stretch_both")

    @property
    def picture(self) -> Picture:
        """What is on screen."""
        return self._painted.picture

    def show(self, view: View | None, zoom: Window | None = None, problem: str = "") -> None:
        before, self.view = self.view, view
        if view is None or before is None or figure_kind(view) != figure_kind(before):
            self._figure.replace(view)
            self._size, self._frame = None, Frame(problem=problem)
            self._sign, self._drawing = "Drawing…" * (view is not None), asyncio.Lock()
            self._received.set()
        elif type(view) is not type(before):  # it need not wait for a slow view that was left
            self._drawing = asyncio.Lock()
        if zoom and self._size and self._size != (zoom.width, zoom.height):
            zoom = zoom.resized(*self._size)
        if zoom != self._zoom:
            self._zoom, self._reframed = zoom, True
        self.refresh()

    def resize(self, width: int, height: int) -> None:
        hidden = min(width, height) < MIN_PIXELS
        self._size = None if hidden else (min(width, MAX_PIXELS), min(height, MAX_PIXELS))
        if self._size and self._zoom:
            self._zoom, self._reframed = self._zoom.resized(*self._size), True
        self.refresh()

    def zoom(self, window: Window | None, reframed: bool = False) -> None:
        self._zoom, self._reframed = window, reframed
        self.refresh()
        self.release()

    def refresh(self) -> None:
        self._stale, self._scene, self._pointer = True, self.session.scene, None
        if self.session.is_live:
            pn.state.execute(self.settle)

    async def settle(self) -> None:
        """Return once the latest picture is on its way to the browser."""
        drawing = self._drawing
        self.session.busy += 1
        try:
            async with drawing:
                while self._stale and drawing is self._drawing and self.view and self._size:
                    self._stale = False
                    frame = await self._draw(self.view, self._size)
                    with suppress(TimeoutError):
                        await asyncio.wait_for(self._received.wait(), MAX_RECEIPT_SECONDS)
                    if drawing is self._drawing:
                        self._present(frame)
        finally:
            self.session.busy -= 1

    async def _draw(self, view: View, size: tuple[int, int]) -> Frame:
        drawing, report, start = self._drawing, StringIO(), time.monotonic()
        draw = partial(_draw, view, self._scene, self._zoom, size, report)
        task = asyncio.ensure_future(self.session.work(draw))
        while not (await asyncio.wait([task], timeout=PATIENT_SECONDS))[0]:
            if drawing is self._drawing:
                step = re.findall(r"\r(\w[^\r\n\x1b]*)", report.getvalue())[-1:]
                self._sign = " · ".join([f"Drawing… {time.monotonic() - start:.0f} s", *step])
                self.session.update_page()
        try:
            return Frame(view, task.result())
        except ArmillaryError as error:
            return Frame(problem=str(error))

    def _present(self, frame: Frame) -> None:
        self._frame, self._sign = frame._replace(number=self._frame.number + 1), ""
        if self._figure.has_browser:
            self._received.clear()
        self.session.update_page()
        self._on_draw()  # also after a refusal, which a control may be needed to mend

    def _confirm(self, receipt: dict[str, Any]) -> None:
        if int(receipt["value"]) == self._frame.number:
            self._received.set()

    def _follow(self) -> None:
        self._figure.use_tool(self.session.state.tool)
        if self._painted is not self._frame:
            self._painted = self._frame
            follows = self._zoom is None or self._reframed
            self._figure.paint(
                self.picture, (self._zoom or self.picture.window) if follows else None
            )
            self._reframed &= self._painted.view is None
        can_draw = self._stale and self.view and self._size and not self._drawing.locked()
        if self._scene is not self.session.scene or can_draw:
            self.refresh()

    def _caption(self) -> str:
        coloring, (_, picture, _, number) = self.session.scene.coloring, self._painted
        in_sidebar = coloring.legend if isinstance(coloring, color_mapping.ByClass) else None
        scales = [key for key in picture.keys if isinstance(key, Scale)]
        legends = [key for key in picture.keys if isinstance(key, Legend) and key != in_sidebar]
        layout = f"{type(self._painted.view).__name__} {picture.window.width}"
        return html.caption(picture.note, scales, legends, number, layout)

    def _overlay(self) -> str:
        pointer = self._pointer[2:] if self._pointer and self._readout else None
        is_zoomed, size = self._zoom is not None, self._size or (0, 0)
        return html.overlay(
            self._painted.problem, self._sign, is_zoomed, self._readout, pointer, size
        )

    # What the mouse does. It acts on the picture that is on screen, which may not be the latest.

    def pan(self, x: tuple[float, float], y: tuple[float, float]) -> None:
        window = self.picture.window
        moved = self._painted.view and (x, y) != (window.x, window.y)
        if moved and self._size and x[0] < x[1] and y[0] < y[1]:
            self.zoom(Window(x, y, *self._size))

    def outline(self, corners: Any) -> None:
        view, window = self._painted.view, self.picture.window
        if view and len(corners) >= 3:
            self.session.select(lambda scene: view.select(scene, window, np.asarray(corners)))

    def click(self, x: float, y: float) -> None:
        if view := self._painted.view:
            find = partial(view.click, self.session.scene, self.picture.window, x, y)
            self.session.attempt(find, self._clicked)

    def _clicked(self, found: Clicked) -> None:
        if isinstance(found, View):
            self._on_open(found)
        elif found is not None:
            self.session.look_at(found)

    def hover(self, pointer: Any) -> None:
        self._pointer, self._readout = pointer, []
        self.session.update_page()

        def show(lines: list[str]) -> None:
            self._readout = lines
            self.session.update_page()

        if pointer and (view := self._painted.view):
            read = partial(readout, view, self.session.scene, self.picture, *pointer[:2])
            self.session.attempt(
                lambda: read() if pointer is self._pointer else [], show, self._reading
            )

    def grab(self) -> None:
        self._grabbed = self.view if self.session.state.tool == "move" else None

    def turn(self, right: float, down: float) -> None:
        if self._grabbed is not None:
            across, up = self.picture.window.pixel
            self.show(self._grabbed.turned(right * across, -down * up), self._zoom)

    def release(self) -> None:
        self._on_move(self._zoom, getattr(self.view, "rotation", None))


def _draw(
    view: View, scene: Scene, zoom: Window | None, size: tuple[int, int], report: StringIO
) -> Picture:
    progress.listener.set(report)
    window = zoom or view.home(scene, *size)
    brushes = (
        line for _, step in scene.selection.steps for line in view.brush(scene, window, step)
    )
    return view.draw(scene, window).adding(*brushes)
