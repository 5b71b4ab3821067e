"""The selected rows as a table, a page at a time, in the order of any column."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

from armillary.errors import ArmillaryError
from armillary.views.data.records import MAX_COLUMNS, records
from armillary.views.data.subsets import ROW_NUMBER
from armillary.views.explorer.controls import names_in
from armillary.views.explorer.search import sorted_rows
from armillary.views.explorer.session import Session
from armillary.views.explorer.state import Settings
from armillary.views.explorer.widgets import Markup, html
from armillary.views.render.scene import Scene
from armillary.views.render.view import Row

PAGE_ROWS, SORTED_ROWS = 40, 2000  # one pass sorts enough rows for many pages


class RowTable:
    """`settings` gives its card's controls, or None while the card shows something else."""

    def __init__(
        self, session: Session, settings: Callable[[], Settings | None], set: Callable[..., None]
    ) -> None:
        self.session, self._settings, self._set = session, settings, set
        self._html, self._queue = "", asyncio.Lock()
        self._shown: Any = None
        actions = {
            "row": lambda click: session.look_at(Row(int(click["value"]))),
            "page": lambda click: self._turn(int(click["value"])),
            "sort": lambda click: self._sort(click["value"]),
        }
        session.follow(self._follow)
        self.panel = Markup(
            session, lambda: self._html, actions, sizing_mode="stretch_both", visible=False
        )

    def _follow(self) -> None:
        scene, settings = self.session.scene, self._settings()
        self.panel.visible = settings is not None
        if (shown := (settings, scene.selection, scene.atlas)) != self._shown:
            self._shown = shown
            if settings is not None:
                self._turn(0)

    def _sort(self, column: str) -> None:
        settings = self._settings() or {}
        self._set(
            sort=column, descending=settings.get("sort") == column and not settings["descending"]
        )

    def _turn(self, first: int) -> None:
        def show(text: str) -> None:
            self._html = text
            self.session.update_page()

        page = partial(_page, self.session.scene, self._settings() or {}, first)
        self.session.attempt(page, show, self._queue)


def _page(scene: Scene, settings: Settings, first: int) -> str:
    atlas, stop = scene.atlas, first + PAGE_ROWS
    column, descending = str(settings.get("sort", "")), bool(settings.get("descending"))
    try:
        chosen = scene.table.reader.expand(list(names_in(settings.get("columns", ""))))
        names = list(dict.fromkeys([atlas.id_column or ROW_NUMBER, *chosen]))[:MAX_COLUMNS]
        if column in atlas.columns or column in chosen:
            rows = sorted_rows(scene, column, descending, stop + -stop % SORTED_ROWS)
        else:
            column, rows = "", scene.selection.first_rows(scene.table, stop)
        page = records(atlas, rows[first:stop], names if chosen else None)
    except ArmillaryError as error:
        return html.problem(str(error))
    return html.rows(page, first, PAGE_ROWS, scene.n_selected, column, descending)
