"""The layout of the explorer's page: a header, the sidebar, the cards and the details."""

from dataclasses import replace
from typing import Any

import panel as pn
import xarray as xr
from bokeh.models.ui.ui_element import UIElement
from panel.io.notebook import patch_inline_stylesheets

from armillary.views.data.selection import Mode, Selection, Where
from armillary.views.data.subsets import subset
from armillary.views.explorer.card import Card
from armillary.views.explorer.details import Details
from armillary.views.explorer.session import Session, prepared
from armillary.views.explorer.sidebar import sidebar
from armillary.views.explorer.widgets import Markup, control
from armillary.views.render import markup
from armillary.views.render.scene import Scene

NOTEBOOK_HEIGHT = 780


class Explorer(pn.viewable.Viewer):
    """The explorer of one visitor. In a notebook, `selected` follows what is done on screen."""

    def __init__(self, scene: Scene, height: int | None = NOTEBOOK_HEIGHT) -> None:
        super().__init__()
        self.session = session = Session(scene)
        on_sphere = scene.atlas.surface == "sphere"
        names = (
            [["Globe", "All sky"], ["Scatter", "Histogram"]]
            if on_sphere
            else [["Map"], ["Scatter", "Histogram"]]
        )
        if "diagnosis" in scene.atlas.layout_attrs:
            names = [["Hexagon mesh"], ["Lifted tour", "Scatter"]]
        self._groups = [[Card(session, name, self._resize) for name in group] for group in names]
        self.cards = [card for group in self._groups for card in group]
        outer, inner = (pn.Column, pn.Row) if on_sphere else (pn.Row, pn.Column)
        self._bands = [
            inner(*(card.panel for card in group), **_share(1)) for group in self._groups
        ]
        self._bands[0].styles = _share(1.3)["styles"]
        for card, share in zip(
            self.cards, (1, 1.6, 1, 1) if on_sphere else (1, 1.2, 1), strict=True
        ):
            card.panel.styles = card.panel.styles | _share(share)["styles"]
        body = pn.Row(
            sidebar(session),
            outer(*self._bands, margin=4, **_share(1)),
            Details(session).panel,
            **_share(1),
        )
        self._layout = pn.Column(
            _header(session),
            _messages(session),
            body,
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

    def select(self, where: str | Selection, mode: Mode = "new") -> None:
        """Select by a condition, in the mode `new`, `add`, `subtract` or `intersect`."""
        self.session.param.mode._validate(mode)
        selection = self.selection.then(mode, Where(where)) if isinstance(where, str) else where
        self.session.adopt(prepared(replace(self.session.scene, selection=selection)))

    def close(self) -> None:
        """Stop any tour that is playing."""
        for card in self.cards:
            card.pause()

    def _resize(self, chosen: Card, large: bool) -> None:
        chosen.large.label = "shrink" if large else "enlarge"
        for band, group in zip(self._bands, self._groups, strict=True):
            band.visible = chosen in group or not large
        for card in self.cards:
            card.panel.visible = card is chosen or not large


def _inline_stylesheets(layout: Any, root: Any) -> None:
    for model in root.select({"type": UIElement}):
        patch_inline_stylesheets(model)


def _share(weight: float) -> dict[str, Any]:
    styles = {"flex": f"{weight} 1 0", "min-width": "0", "min-height": "0"}
    return {"sizing_mode": "stretch_both", "styles": styles}


def _header(session: Session) -> pn.Row:
    atlas = session.scene.atlas
    name = markup.part("heading", atlas.title, atlas.table.n_rows, atlas.description)
    activity = Markup(
        html=markup.part("activity", False),
        sizing_mode="fixed",
        width=18,
        height=18,
        margin=(6, 14),
    )
    session.param.watch(
        lambda e: activity.param.update(html=markup.part("activity", e.new > 0)), "slow"
    )
    switches = []
    for setting in "tool", "mode":
        options = {value.capitalize(): value for value in session.param[setting].objects}
        switch = control(pn.widgets.RadioButtonGroup, setting, options=options, margin=(2, 8))
        switch.link(session, value=setting)
        switches.append(switch)
    return pn.Row(
        Markup(html=name, margin=(4, 12), styles={"min-width": "0"}),
        *switches,
        activity,
        sizing_mode="stretch_width",
        styles={"background": "white", "padding": "5px 0", "border-bottom": "1px solid #e1e4e8"},
    )


def _messages(session: Session) -> Markup:
    # It floats over the page, so that plots keep their size.
    styles = {
        "position": "absolute",
        "top": "41px",
        "left": "250px",
        "width": "calc(100% - 250px)",
        "z-index": "50",
    }
    banner = Markup({"dismiss": lambda _: session.param.update(message=None)}, styles=styles)

    def show(event: Any) -> None:
        banner.html = markup.part("message", *event.new) if event.new else ""

    session.param.watch(show, "message")
    return banner
