"""The panel that opens beside the cards, for a row, a node, a cluster or a search."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import Any

import panel as pn

from armillary.errors import ArmillaryError
from armillary.views.data.selection import Cluster, Node, Rows
from armillary.views.explorer import descriptions as about
from armillary.views.explorer.canvas import Canvas
from armillary.views.explorer.session import Session
from armillary.views.explorer.state import SearchText
from armillary.views.explorer.widgets import CARD_STYLE, Markup, html
from armillary.views.plots.rows import Profile
from armillary.views.render.view import Row


class Details:
    def __init__(self, session: Session) -> None:
        self.session = session
        self._shown: tuple[Any, ...] = (None,)
        self._parts: dict[int, str] = {}  # the HTML of each, of which the first is the heading
        self._n_parts = 0
        # A search may first build an index, or read all ids, and must not hold up the next click.
        self._reading, self._searching = asyncio.Lock(), asyncio.Lock()
        actions = {
            "close": lambda _: session.change(focus=None, ringed=()),
            "row": lambda click: session.look_at(Row(int(click["value"]))),
            "node": lambda click: session.select(lambda _: Node(int(click["value"]))),
            "alike": lambda _: session.select(lambda scene: Rows(scene.ringed)),
            "column": lambda click: session.change(
                color=click["value"], categorical=None, class_colors=()
            ),
        }
        session.follow(self._follow)
        self._canvas = Canvas(session)
        self._canvas.panel.param.update(sizing_mode="stretch_width", height=260)
        self.panel = pn.Column(
            Markup(session, lambda: self._parts.get(0, ""), actions, margin=(0, 6)),
            self._canvas.panel,
            Markup(session, self._body, actions, margin=(0, 6)),
            width=330,
            sizing_mode="stretch_height",
            margin=(8, 8, 8, 0),
            styles=CARD_STYLE | {"overflow": "hidden auto"},
            css_classes=["details"],
            visible=False,
        )

    def _body(self) -> str:
        """The parts up to the first that is not ready, so that none moves under the mouse."""
        ready = list(takewhile(self._parts.__contains__, range(self._n_parts)))
        waiting = html.waiting() if len(ready) < self._n_parts else ""
        return "".join([*(self._parts[at] for at in ready[1:]), waiting])

    def _follow(self) -> None:
        scene, focus = self.session.scene, self.session.state.focus
        if (shown := (focus, scene.atlas, scene.color)) == self._shown:
            return
        if focus != self._shown[0]:
            self._parts = {}
            self.panel.visible = focus is not None
            self._canvas.panel.visible = isinstance(focus, Row)
            profile = self.session.details.spectrum or Profile(0)
            self._canvas.show(
                replace(profile, row=focus.number) if isinstance(focus, Row) else None
            )
        self._shown = shown
        parts: list[Any] = []
        if isinstance(focus, Row):
            image = partial(about.image, template=self.session.details.image_url)
            parts += [about.row_heading, image, about.measurements, about.row_node]
            parts += [about.alike, about.all_columns]
        elif isinstance(focus, Cluster):
            enrichment = partial(about.enrichment, **self.session.details.enrichment)
            parts = [about.heading, enrichment, about.cluster_members, about.cluster_prototype]
        elif isinstance(focus, SearchText):
            parts = [about.heading, about.found_rows, about.found_columns]
        elif focus is not None:
            parts = [about.heading, about.calibration, about.node_members, about.node_prototype]
        self._n_parts = len(parts)
        for at, part in enumerate(parts):
            is_slow = part in (about.alike, about.found_rows)
            describe = partial(self._describe, shown, partial(part, scene, focus))
            queue = self._searching if is_slow else self._reading
            self.session.attempt(describe, partial(self._put, shown, at), queue)

    def _describe(self, shown: Any, describe: Callable[[], Any]) -> Any:
        try:
            return describe() if shown is self._shown else ""
        except ArmillaryError as error:
            return html.problem(str(error))

    def _put(self, shown: Any, at: int, found: Any) -> None:
        if shown is self._shown:
            text, ringed = found if isinstance(found, tuple) else (found, self.session.state.ringed)
            self._parts[at] = str(text)
            self.session.change(ringed=ringed)
