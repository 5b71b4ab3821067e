"""Controls in the explorer's style."""

from base64 import b64encode
from collections.abc import Callable
from functools import cache
from typing import Any

import panel as pn
import param
from panel.custom import JSComponent

from armillary.views.explorer.session import Session
from armillary.views.render import markup

stylesheet = cache(markup.page)


class Markup(JSComponent):
    """HTML made by `markup`. Each click on an element with `data-act` calls that action."""

    html = param.String()

    _esm = """
    export function render({ model }) {
      const root = document.createElement("div")
      const show = () => { root.innerHTML = model.html }
      const report = (event) => {
        const element = event.target.closest("[data-act]")
        if (element && (element.type === "color") === (event.type === "change"))
          model.send_msg({ ...element.dataset, color: element.value ?? "" })
      }
      root.addEventListener("click", report)
      root.addEventListener("change", report)
      model.on("html", show)
      show()
      return root
    }
    """

    def __init__(
        self, actions: dict[str, Callable[[dict[str, str]], Any]] | None = None, **params: Any
    ):
        usual = {"margin": 0, "sizing_mode": "stretch_width"}
        super().__init__(stylesheets=[stylesheet("parts.css")], **usual | params)
        self._actions = actions or {}

    def _handle_msg(self, message: dict[str, str]) -> None:
        self._actions[message["act"]](message)


def control(kind: Any, *classes: str, **params: Any) -> Any:
    """A Panel widget in the explorer's style, with these CSS classes."""
    usual = {"margin": (2, 3), "stylesheets": [stylesheet("widgets.css")]}
    return kind(css_classes=list(classes), **usual | params)


def button(
    label: str, action: Callable[[], Any], *classes: str, **params: Any
) -> pn.widgets.Button:
    return control(pn.widgets.Button, *classes, label=label, on_click=lambda _: action(), **params)


def expression(columns: list[str], *classes: str, **params: Any) -> pn.widgets.AutocompleteInput:
    """A text box that suggests column names, and accepts any expression."""
    return control(
        pn.widgets.AutocompleteInput,
        *classes,
        options=columns,
        restrict=False,
        case_sensitive=False,
        search_strategy="includes",
        min_characters=0,
        **params,
    )


def when_changed(widget: Any, action: Callable[[Any], Any]) -> Any:
    widget.param.watch(lambda event: action(event.new), "value")
    return widget


class Download(JSComponent):
    """A button that makes a file in a thread, and then has the browser download it."""

    label = param.String()

    _esm = """
    export function render({ model }) {
      const button = document.createElement("button")
      button.className = "fetch"
      button.textContent = model.label
      button.onclick = () => model.send_msg("make")
      model.on("msg:custom", async ({ name, content }) => {
        const file = await (await fetch(`data:application/octet-stream;base64,${content}`)).blob()
        const link = document.createElement("a")
        Object.assign(link, { href: URL.createObjectURL(file), download: name }).click()
        URL.revokeObjectURL(link.href)
      })
      return button
    }
    """

    def __init__(
        self, label: str, session: Session, make: Callable[[], tuple[str, bytes]], *classes: str
    ) -> None:
        sheets = [stylesheet("widgets.css")]
        super().__init__(label=label, margin=(2, 3), css_classes=list(classes), stylesheets=sheets)
        self._session, self._make = session, make

    def _handle_msg(self, message: str) -> None:
        self._session.attempt(self._make, self._send)

    def _send(self, file: tuple[str, bytes]) -> None:
        self._send_msg({"name": file[0], "content": b64encode(file[1]).decode()})
