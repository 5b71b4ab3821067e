"""A card: a menu of views, the chosen one's controls, and its plot."""

import asyncio
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import panel as pn

from armillary.errors import ArmillaryError
from armillary.views.data.branches import Branches
from armillary.views.explorer.canvas import Canvas
from armillary.views.explorer.choices import TABLE, Choice, choices
from armillary.views.explorer.row_table import RowTable
from armillary.views.explorer.session import Session
from armillary.views.explorer.split_controls import HIERARCHY, SplitControls
from armillary.views.explorer.widgets import Download, button, control, when_changed
from armillary.views.plots.maps import MapView
from armillary.views.plots.scatters import Scatter
from armillary.views.plots.tours import touring
from armillary.views.render import files
from armillary.views.render.view import View

FRAME_SECONDS, ORDER_SECONDS = 0.08, 1.2
STYLE = {
    "background": "white",
    "border": "1px solid #e1e4e8",
    "border-radius": "6px",
    "padding": "4px 6px",
    "min-width": "0",
    "min-height": "0",
}


class Card:
    def __init__(self, session: Session, name: str, resize: Callable[["Card", bool], Any]) -> None:
        self.session, self._makers = session, choices(session)
        if Branches.exist(session.scene.atlas):
            self._makers = {HIERARCHY: lambda: SplitControls(session).choice()} | self._makers
            name = HIERARCHY if name in ("Map", "All sky") else name  # its tree shows the root too
        self._made: dict[str, Choice] = {}
        self._steps: Iterator[View] | None = None
        self.canvas, self._row_table = Canvas(session, self._enlarge), RowTable(session)
        self.menu = control(
            pn.widgets.Select, "picker", options=[*self._makers, TABLE], value=name, width=None
        )
        self.large = control(pn.widgets.Toggle, "quiet", "enlarge", label="enlarge")
        self._playing = control(pn.widgets.Toggle, "play", label="play", width=52)
        self._player = [self._playing, button("step", self._step_once, "step")]
        wrapping = {"flex": "1 1 0", "flex-wrap": "wrap", "min-width": "0"}
        self._controls = pn.Row(sizing_mode="stretch_width", styles=wrapping)
        self._png = Download("PNG", session, self._figure, "quiet")
        bar = pn.Row(self._controls, self._png, self.large, sizing_mode="stretch_width")
        self.panel = pn.Column(
            bar,
            self.canvas.panel,
            self._row_table.panel,
            sizing_mode="stretch_both",
            margin=4,
            styles=STYLE,
            css_classes=["card"],
        )
        when_changed(self.menu, lambda _: self._choose())
        when_changed(self.large, lambda large: resize(self, large))
        when_changed(self._playing, self._toggle_play)
        self._choose()

    def pause(self) -> None:
        self._playing.value = False

    @property
    def _choice(self) -> Choice:
        """The chosen entry. Its widgets are made on first use and kept, with their values."""
        name = self.menu.value
        if name not in self._made:
            self._made[name] = self._makers[name]()
            for widget in self._made[name].controls:
                when_changed(widget, lambda _: self._adjust())
        return self._made[name]

    def _choose(self) -> None:
        self.pause()
        is_table, self._steps = self.menu.value == TABLE, None
        self.canvas.panel.visible = self._png.visible = not is_table
        self._row_table.show(is_table)
        controls = [] if is_table else self._choice.controls
        plays = not is_table and self._choice.tour is not None
        self._controls.objects = [self.menu, *controls, *self._player * plays]
        self.canvas.show(None if is_table else self._choice.view())

    def _adjust(self) -> None:
        """Redraw after a control has changed, keeping a map's zoom and any rotation."""
        view, self._steps = self._choice.view(), None
        if rotation := getattr(self.canvas.view, "rotation", None):
            view = replace(view, rotation=rotation)  # type: ignore[type-var]
        self.canvas.show(view, keep_zoom=isinstance(view, MapView))

    def _enlarge(self, view: Any) -> None:
        if follow := self._choice.follow:
            follow(view)
            return
        self.menu.value = "Scatter" if isinstance(view, Scatter) else "Histogram"
        for box, axis in zip(
            self._choice.controls, "xy" if isinstance(view, Scatter) else "x", strict=False
        ):
            box.value = getattr(view, axis)

    def _next(self) -> View:
        steps = self._steps
        if steps is None:
            assert self._choice.tour is not None
            steps = self._steps = touring(
                self._choice.view(), self.session.scene, *self._choice.tour()
            )
            if (first := next(steps)) and self._choice.tour()[1] != 2:
                return first  # in 2-D, the first frame is the one that is already shown
        return next(steps)

    async def _advance(self) -> None:
        choice = self._choice
        try:
            view = await self.session.work(self._next)
        except ArmillaryError as error:
            self.pause()
            self.session.message = str(error), True
            return
        if self._made.get(self.menu.value) is choice:
            self.canvas.show(view, keep_zoom=True)
            await self.canvas.settle()

    def _step_once(self) -> None:
        self.pause()
        pn.state.execute(self._advance)

    def _toggle_play(self, playing: bool) -> None:
        self._playing.label = "pause" if playing else "play"
        if playing:
            pn.state.execute(self._play)

    async def _play(self) -> None:
        self._run = run = object()
        while self._playing.value and self._run is run and self._choice.tour:
            smooth = self._choice.tour()[0] == "grand"
            await asyncio.gather(
                self._advance(), asyncio.sleep(FRAME_SECONDS if smooth else ORDER_SECONDS)
            )

    def _figure(self) -> tuple[str, bytes]:
        name = self.menu.value.lower().replace(" ", "-")
        return f"{name}.png", files.rendered(self.canvas.for_paper())
