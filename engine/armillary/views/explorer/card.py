"""A card: a menu of views, the chosen one's controls, and its plot."""

import asyncio
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import panel as pn

from armillary.analysis.clusters import tree_in
from armillary.errors import ArmillaryError
from armillary.models.nec.tree import CLUSTER, MAX_SEEDS, ClusterTree, tree_of
from armillary.views.data.additions import Split
from armillary.views.data.spaces import Rotation, Window
from armillary.views.explorer import controls
from armillary.views.explorer.canvas import Canvas
from armillary.views.explorer.controls import TABLE
from armillary.views.explorer.row_table import RowTable
from armillary.views.explorer.session import Session
from armillary.views.explorer.state import CardState, Settings
from armillary.views.explorer.widgets import CARD_STYLE, Markup, html
from armillary.views.plots.hierarchy import Branch
from armillary.views.plots.maps import MapView
from armillary.views.plots.scatters import Scatter
from armillary.views.plots.tours import touring
from armillary.views.render import files
from armillary.views.render.view import View

FRAME_SECONDS, ORDER_SECONDS = 0.08, 1.2
SLIDER_CLUSTERS = 40  # the slider reaches at least this many, if the tree has them


class Card:
    def __init__(self, session: Session, number: int) -> None:
        self.session, self.number = session, number
        self._tree = tree_of(session.atlas.projection.dataset)  # or grown by a view of clusters
        self._run: object | None = None  # stands for the tour that is playing
        self._shown: Any = None
        self._steps: Iterator[View] | None = None
        session.follow(self._follow)
        self.canvas = Canvas(session, self._open, self._moved, self._drawn)
        self._table = RowTable(session, self._table_settings, self.set)
        self._follow()
        actions = {
            "view": lambda choice: self.choose(choice["value"]),
            "set": lambda field: self.set(**{field["name"]: field["value"]}),
            "toggle": lambda field: self.set(**{field["name"]: field["value"] == "on"}),
            "up": lambda click: self.set(branch=click["value"]),
            "split": lambda click: self._split(click["value"]),
            "cut": lambda slider: session.cut(int(slider["value"])),
            "play": lambda _: self.play(),
            "pause": lambda _: self.pause(),
            "step": lambda _: self.step(),
            "enlarge": lambda _: session.change(enlarged=None if self._is_large else number),
            "figure": lambda click: bar.download(partial(self.figure, **click["fields"])),
        }
        bar: Markup = Markup(session, self._bar, actions)
        self.panel = pn.Column(
            bar,
            self.canvas.panel,
            self._table.panel,
            sizing_mode="stretch_both",
            margin=4,
            styles=CARD_STYLE,
            css_classes=["card"],
        )

    @property
    def state(self) -> CardState:
        return self.session.state.cards[self.number]

    def choose(self, name: str) -> None:
        self._change(view=name, zoom=None, rotation=None)

    def set(self, **values: str | bool) -> None:
        """Change some of the view's controls. A map keeps its zoom."""
        reset = {other for name in values for other in controls.RESETS.get(name, ())}
        kept = {name: value for name, value in self._settings.items() if name not in reset}
        stays = isinstance(self.canvas.view, MapView) or "centres" in values
        settings = {**self.state.settings, self.state.view: kept | values}
        self._change(settings=settings, zoom=self.state.zoom if stays else None)

    def play(self) -> None:
        self._run = object()
        self.session.update_page()
        pn.state.execute(partial(self._play, self._run))

    def pause(self) -> None:
        if self._run:
            self._run = None
            self.session.update_page()

    def step(self) -> None:
        self.pause()
        pn.state.execute(partial(self._advance, None))

    def figure(
        self, format: str, width: str, height: str, title: str, **_: Any
    ) -> tuple[str, bytes]:
        """The name and content of a file that shows the view for a paper."""
        view, scene = self.canvas.view, self.session.scene
        if view is None or not (width.isdecimal() and height.isdecimal()):
            raise ArmillaryError("A figure needs a view, and its width and height in whole pixels.")
        size = int(width), int(height)
        content = files.paper_figure(view, scene, self.state.zoom, format, *size, title=title)
        return f"{self.state.view.lower().replace(' ', '-')}.{format}", content

    @property
    def _settings(self) -> Settings:
        return self.state.settings.get(self.state.view, {})

    @property
    def _is_large(self) -> bool:
        return self.session.state.enlarged == self.number

    def _table_settings(self) -> Settings | None:
        return self._settings if self.state.view == TABLE else None

    def _change(self, **changes: Any) -> None:
        cards = list(self.session.state.cards)
        cards[self.number] = replace(self.state, **changes)
        self.session.change(cards=tuple(cards))

    def _follow(self) -> None:
        state, session = self.state, self.session
        if (state, session.state.splits) == self._shown:
            return
        if self._shown and self._shown[0].view != state.view:
            self._run = None
        self._shown, self._steps = (state, session.state.splits), None
        self.menu = controls.menu_of(session.scene.atlas)
        self._form = self.menu.get(state.view, self.menu[TABLE])(self._settings)
        self.canvas.panel.visible = state.view != TABLE
        try:
            view = self._form.view()
        except ArmillaryError as error:
            self.canvas.show(None, problem=str(error))
            return
        if state.rotation and getattr(view, "rotation", None):
            view = replace(view, rotation=state.rotation)  # type: ignore[type-var]
        self.canvas.show(view, state.zoom)

    def _moved(self, zoom: Window | None, rotation: Rotation | None) -> None:
        """Record what the plot already shows, without starting its tour again."""
        if self._shown[0] == self.state:
            self._shown = replace(self.state, zoom=zoom, rotation=rotation), self._shown[1]
            self._change(zoom=zoom, rotation=rotation)

    def _drawn(self) -> None:
        """The first view of clusters has grown the tree, whose cut now becomes a column."""
        session = self.session

        def connect(tree: ClusterTree) -> None:
            self._tree = tree
            if session.state.n_clusters is None:
                session.cut(tree.n_clusters)
                if CLUSTER in session.atlas.columns:
                    session.say("The catalogue's own column cluster is now catalogue_cluster.")
            session.update_page()

        if self._form.cuts_tree and self._tree is None:
            session.attempt(partial(tree_in, session.scene.atlas), connect, asyncio.Lock())

    def _bar(self) -> str:
        form, tree, cut = self._form, self._tree, None
        if form.cuts_tree and tree:
            count = self.session.state.n_clusters or tree.n_clusters
            reach = max(
                SLIDER_CLUSTERS, min(4 * tree.n_clusters, MAX_SEEDS), tree.n_clusters, count
            )
            cut = count, min(reach, tree.most_clusters)
        is_playing = bool(self._run) if form.tour else None
        formats = files.FORMATS if self.canvas.view else ()
        view = self.state.view
        return html.bar(view, self.menu, form.fields, cut, is_playing, self._is_large, formats)

    def _open(self, view: Any) -> None:
        """Show the view that a click has led to."""
        if not isinstance(view, Branch):
            name, axes = ("Scatter", "xy") if isinstance(view, Scatter) else ("Histogram", "x")
            self.choose(name)
            self.set(**{axis: getattr(view, axis) for axis in axes})
        elif view.centres is not None:  # it may not show those picked just before
            self.set(centres=controls.with_centre(self._settings, view.centres[-1]))
        elif view.name == self._form.fields[0].value:
            self.set(tree=False)
        else:
            self.set(branch=view.name)

    def _split(self, name: str) -> None:
        session, split = self.session, Split(name, controls.centres_in(self._settings))

        def report(_: None) -> None:
            if split in session.state.splits:
                self.set(branch=name)
                session.say("The column leaf now has the new maps. Write projection stores them.")

        session.edit(lambda: {"splits": (*session.state.splits, split)})
        session.attempt(lambda: None, report)

    async def _play(self, run: object) -> None:
        while self._run is run and self._form.tour:
            seconds = FRAME_SECONDS if self._form.tour[0] == "grand" else ORDER_SECONDS
            await asyncio.gather(self._advance(run), asyncio.sleep(seconds))

    async def _advance(self, run: object) -> None:
        form = self._form
        try:
            self._steps, view = await self.session.work(partial(self._next, form, self._steps))
        except ArmillaryError as error:
            self.pause()
            self.session.say(str(error), is_problem=True)
            return
        if form is not self._form:
            self._steps = None
        elif self._run is run:
            self.canvas.show(view, self.state.zoom)
            await self.canvas.settle()

    def _next(self, form: Any, steps: Iterator[View] | None) -> tuple[Iterator[View], View]:
        if steps is None:
            steps = touring(form.view(), self.session.scene, *form.tour)
            if (first := next(steps)) and form.tour[1] != 2:
                return steps, first  # in 2-D, the first frame is the one that is already shown
        return steps, next(steps)
