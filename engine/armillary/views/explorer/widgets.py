"""The two components that the page is made of, besides its plots."""

import asyncio
from base64 import b64encode
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

import panel as pn
import param
from panel.custom import JSComponent

from armillary.views.explorer.search import columns_like
from armillary.views.explorer.session import Session
from armillary.views.render import markup

Action = Callable[[dict[str, Any]], Any]

MAX_SUGGESTIONS = 50
CARD_STYLE = {
    "background": "white",
    "border": "1px solid #e1e4e8",
    "border-radius": "6px",
    "padding": "4px 6px",
    "min-width": "0",
    "min-height": "0",
}

html = markup.macros("explorer.html")
_stylesheet = cache(markup.page)


class Markup(JSComponent):
    """A part of the page, whose HTML `render` makes from the session at each update.

    Using an element with `data-act` calls that action, with the element's `data-` attributes, its
    `value`, and the values of all named controls as `fields`. With `when`, a part that is slow to
    render is rendered only if that function's result has changed.
    """

    text = param.String()

    _esm = markup.page("markup.js")
    _linked_properties = ()  # the browser sends only messages

    def __init__(
        self,
        session: Session,
        render: Callable[[], str],
        actions: Mapping[str, Action] | None = None,
        when: Callable[[], Any] = object,
        **params: Any,
    ) -> None:
        usual = {"margin": 0, "sizing_mode": "stretch_width", "text": str(render())}
        super().__init__(stylesheets=[_stylesheet("explorer.css")], **usual | params)
        self._session, self._make, self._when, self._key = session, render, when, when()
        self._actions = {"suggest": self._suggest, **(actions or {})}
        self._body, self._suggestions = self.text, ""
        session.follow(self._follow)

    def download(self, make: Callable[[], tuple[str, bytes]]) -> None:
        """Make a file's name and content in a thread, and have the browser download it."""

        def send(file: tuple[str, bytes]) -> None:
            message = {"name": file[0], "content": b64encode(file[1]).decode()}
            self._session.update_page(partial(self._send_msg, message))

        self._session.attempt(make, send, asyncio.Lock())

    def _follow(self) -> None:
        if (key := self._when()) != self._key:
            self._key, self._body = key, str(self._make())
        self.text = self._body + self._suggestions

    def _suggest(self, typed: dict[str, Any]) -> None:
        names = columns_like(self._session.scene.atlas, typed["value"])[:MAX_SUGGESTIONS]
        self._suggestions = str(html.suggestions(names))
        self._session.update_page()

    def _handle_msg(self, message: dict[str, Any]) -> None:
        self._actions[message["act"]](message)


class Connection(JSComponent):
    """Keeps a copy of the state in the browser's tab, and reloads after a lost connection."""

    saved = param.String()

    _esm = markup.page("connection.js")
    _linked_properties = ()

    def __init__(self, session: Session) -> None:
        super().__init__(stylesheets=[_stylesheet("explorer.css")], height=0, margin=0)
        self._session, self._state = session, session.state
        session.follow(self._follow)

    def _follow(self) -> None:
        if self._state is not self._session.state:
            self._state = self._session.state
            self.saved = self._state.to_json().decode()

    def _handle_msg(self, message: dict[str, Any]) -> None:
        if not self._session.is_live:
            pn.state.onload(partial(self._session.resume, message["saved"]))
