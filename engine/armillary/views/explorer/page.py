"""The layout of the explorer's page: a header, the sidebar, the cards and the details."""

from itertools import chain, count
from typing import Any, get_args

import panel as pn
import xarray as xr
from bokeh.models.ui.ui_element import UIElement
from panel.io.notebook import patch_inline_stylesheets

from armillary.estimators.checks import check_choice
from armillary.views.data.additions import as_projection
from armillary.views.data.selection import Mode, Selection, Where
from armillary.views.data.subsets import subset
from armillary.views.explorer.card import Card
from armillary.views.explorer.controls import first_cards
from armillary.views.explorer.descriptions import introduction
from armillary.views.explorer.details import Details
from armillary.views.explorer.session import DetailSettings, Session
from armillary.views.explorer.sidebar import sidebar
from armillary.views.explorer.state import SearchText
from armillary.views.explorer.widgets import Connection, Markup, html
from armillary.views.render.scene import Scene

NOTEBOOK_HEIGHT = 780
# Messages float over the foot of the page, so that plots keep their size and menus stay free.
_FLOATING = {"position": "absolute", "bottom": "0", "left": "0", "z-index": "50"}


class Explorer(pn.viewable.Viewer):
    """The explorer of one visitor. In a notebook, `selected` follows what is done on screen."""

    def __init__(
        self,
        scene: Scene,
        height: int | None = NOTEBOOK_HEIGHT,
        details: DetailSettings | None = None,
    ):
        super().__init__()
        bands, numbers = first_cards(scene.atlas), count()
        self.session = session = Session(scene, tuple(chain(*bands)), details or DetailSettings())
        self._groups = [[Card(session, next(numbers)) for _ in band] for band in bands]
        self.cards = list(chain(*self._groups))
        is_wide = len(self.cards) == 4  # a globe and the whole sphere lie side by side
        outer, inner = (pn.Column, pn.Row) if is_wide else (pn.Row, pn.Column)
        self._bands = [
            inner(*(card.panel for card in group), **_share(share))
            for group, share in zip(self._groups, (1.3, 1), strict=True)
        ]
        for card, share in zip(self.cards, (1, 1.6, 1, 1) if is_wide else (1, 1.2, 1), strict=True):
            card.panel.styles = card.panel.styles | _share(share)["styles"]
        session.follow(self._enlarge)
        body = pn.Row(
            sidebar(session),
            outer(*self._bands, margin=4, **_share(1)),
            Details(session).panel,
            **_share(1),
        )
        dismiss = {"dismiss": lambda _: session.say(None)}
        self._layout = pn.Column(
            _header(session),
            body,
            Markup(session, lambda: html.message(session.message), dismiss, styles=_FLOATING),
            *([Connection(session)] if session.document else []),
            height=height,
            sizing_mode="stretch_width" if height else "stretch_both",
            styles={"background": "#f5f6f8"},
        )

    def __panel__(self) -> pn.Column:
        return self._layout

    def _repr_mimebundle_(self, include: Any = None, exclude: Any = None) -> Any:
        shown = super()._repr_mimebundle_(include, exclude)
        # Panel inlines the stylesheets of what it first shows, but themes later parts from its CDN.
        if _inline_stylesheets not in self._layout._hooks:
            self._layout._hooks.append(_inline_stylesheets)
        return shown

    @property
    def selection(self) -> Selection:
        """The current selection, which any function in `armillary.views` takes as `where`."""
        return self.session.scene.selection

    @property
    def selected(self) -> xr.Dataset:
        """The selected rows, lazily, with their positions in the catalogue as `row_number`."""
        return subset(self.session.scene.table, self.selection)

    @property
    def projection(self) -> xr.Dataset:
        """All rows, with the cut, the splits and the kept selections of the page as columns."""
        return as_projection(self.session.scene.atlas)

    def select(self, where: str | Selection, mode: Mode = "new") -> None:
        """Select by a condition, in the mode `new`, `add`, `subtract` or `intersect`."""
        check_choice("mode", mode, get_args(Mode))
        selection = self.selection.then(mode, Where(where)) if isinstance(where, str) else where
        self.session.apply(selection=selection)

    def close(self) -> None:
        """Stop any tour that is playing."""
        for card in self.cards:
            card.pause()

    def _enlarge(self) -> None:
        shown = [card for card in self.cards if card.number == self.session.state.enlarged]
        for band, group in zip(self._bands, self._groups, strict=True):
            band.visible = not shown or shown[0] in group
        for card in self.cards:
            card.panel.visible = not shown or card in shown


def _inline_stylesheets(layout: Any, root: Any) -> None:
    for model in root.select({"type": UIElement}):
        patch_inline_stylesheets(model)


def _share(weight: float) -> dict[str, Any]:
    styles = {"flex": f"{weight} 1 0", "min-width": "0", "min-height": "0"}
    return {"sizing_mode": "stretch_both", "styles": styles}


def _header(session: Session) -> Markup:
    atlas, about = session.atlas, introduction(session.atlas)

    def render() -> str:
        return html.header(atlas.title, atlas.table.n_rows, *about, session.state, session.slow > 0)

    actions = {
        "tool": lambda click: session.change(tool=click["value"]),
        "mode": lambda click: session.change(mode=click["value"]),
        "search": lambda typed: session.change(focus=SearchText(typed["value"].strip()), ringed=()),
    }
    return Markup(session, render, actions)
