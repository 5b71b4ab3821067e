"""The selected rows as a table, a page at a time."""

from typing import Any

from armillary.views.data.records import records
from armillary.views.explorer.session import Session
from armillary.views.explorer.widgets import Markup
from armillary.views.render import markup
from armillary.views.render.view import Row

PAGE_ROWS = 40


class RowTable:
    def __init__(self, session: Session) -> None:
        self.session, self._first = session, 0
        actions = {
            "row": lambda click: session.look_at(Row(int(click["value"]))),
            "page": lambda click: self._turn(int(click["value"])),
        }
        self.panel = Markup(actions, sizing_mode="stretch_both", margin=4, visible=False)
        session.param.watch(self._follow, "scene")

    def show(self, visible: bool) -> None:
        self.panel.visible, self._first = visible, 0
        if visible:
            self._turn(0)

    def _follow(self, event: Any) -> None:
        if event.new.selection != event.old.selection:
            self.show(self.panel.visible)

    def _turn(self, pages: int) -> None:
        self.session.attempt(
            lambda: self._page(pages), lambda html: self.panel.param.update(html=html)
        )

    def _page(self, pages: int) -> str:
        scene, first = self.session.scene, self._first + pages * PAGE_ROWS
        self._first = first = first if 0 <= first < scene.n_selected else self._first
        rows = scene.selection.first_rows(scene.table, first + PAGE_ROWS)
        page = records(scene.atlas, rows[first:])
        return markup.part("rows", page, first, scene.n_selected)
