"""One visitor's session: the only place where the state changes, and where the page is updated."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import panel as pn
from panel.io.state import set_curdoc

from armillary.analysis.clusters import tree_in
from armillary.errors import ArmillaryError
from armillary.features.projected import PREFIX
from armillary.models.nec.tree import CLUSTER, tree_of
from armillary.views.data.additions import Kept
from armillary.views.data.selection import Cluster, Mode, Node, Predicate, Selection
from armillary.views.explorer.state import IMMEDIATE, CardState, Changes, State
from armillary.views.plots.spectra import Spectrum
from armillary.views.render.scene import Scene
from armillary.views.render.view import Row

Result = TypeVar("Result")

NOTICED_SECONDS = 0.15

log = logging.getLogger(__name__)


class Message(NamedTuple):
    text: str
    is_problem: bool = False


class DetailSettings(NamedTuple):
    """What the user has given for the details of rows and clusters."""

    image_url: str | None = None
    spectrum: Spectrum | None = None
    enrichment: Mapping[str, Any] = {}  # keywords for `enrich`


class Session:
    """Holds the `state`, and the `scene` that follows from it.

    Slow work runs in threads. Each edit names only the fields that it changes, and is applied to
    the latest state, so that none undoes another.
    """

    def __init__(self, scene: Scene, cards: tuple[CardState, ...], details: DetailSettings) -> None:
        self.atlas, self.scene, self.state = scene.atlas, scene, State.first(scene, cards)
        self.details = details
        self.message: Message | None = None
        self.busy = self.slow = 0  # the number of tasks, and of those slow enough to notice
        document = pn.state.curdoc
        self.document = document if document and document.session_context else None
        self.is_live = self.document is None  # a served page first asks for the state it had
        self._listeners: list[Callable[[], None]] = []
        self._once: list[Callable[[], None]] = []
        self._is_stale = self._is_updating = False
        self._earlier: list[tuple[Selection, dict[str, Kept]]] = []  # with any kept ones that went
        self._wanted_clusters = 0
        self._in_order = asyncio.Lock()

    # Changing the state.

    def change(self, **changes: Any) -> None:
        if changes.keys() <= IMMEDIATE:
            self._commit(changes)
        else:
            self.edit(lambda: changes)

    def edit(self, find: Callable[[], Changes], is_undo: bool = False) -> None:
        """Work out some changes in a thread, and make them, unless the result cannot be drawn."""
        self.attempt(lambda: self._prepare(find()), lambda ready: self._commit(*ready, is_undo))

    def apply(self, **changes: Any) -> None:
        """Make changes before returning, and raise any error. This is for callers in Python."""
        self._commit(*self._prepare(changes))

    def select(self, find: Callable[[Scene], Predicate | None], mode: Mode | None = None) -> None:
        chosen = mode or self.state.mode

        def changes() -> Changes:
            predicate = find(self.scene)
            return {"selection": self.state.selection.then(chosen, predicate)} if predicate else {}

        self.edit(changes)

    def undo(self) -> None:
        def changes() -> Changes:
            selection, lost = self._earlier.pop() if self._earlier else (self.state.selection, {})
            return {"selection": selection, "selections": {**self.state.selections, **lost}}

        self.edit(changes, is_undo=True)

    def look_at(self, subject: Row | Node) -> None:
        if isinstance(subject, Cluster):
            subject = replace(subject, among=tree_in(self.scene.atlas).count(self.scene.n_clusters))
        if isinstance(subject, Node):
            self.select(lambda _: subject)
        self.change(focus=subject, ringed=(subject.number,) if isinstance(subject, Row) else ())

    def cut(self, n_clusters: int) -> None:
        """Cut the cluster tree. Of the moves of a slider that are waiting, the last one counts."""
        self._wanted_clusters, dataset = n_clusters, self.atlas.projection.dataset

        def changes() -> Changes:
            cut = {"n_clusters": self._wanted_clusters}
            is_first = self.state.n_clusters is None and tree_of(dataset) is None
            takes_name = is_first and CLUSTER in dataset.variables
            return cut | (self.state.renaming(CLUSTER, PREFIX + CLUSTER) if takes_name else {})

        self.edit(changes)

    def resume(self, text: str | None) -> None:
        """Start the page, in the state that its tab had before a reload, if that is of this map."""

        def changes() -> Changes:
            saved = State.from_json(text, "The state of this tab") if text else None
            is_ours = saved is not None and saved.belongs_to(self.atlas)
            return self.state.opening(saved, self.atlas) if saved and is_ours else {}

        def start(_: None) -> None:
            self.is_live, self._earlier = True, []
            self.update_page()

        self.edit(changes)
        self.attempt(lambda: None, start)

    def _prepare(self, changes: Changes) -> tuple[Changes, Scene]:
        state = replace(self.state, **changes)
        state.kept_counts(self.atlas)
        scene = state.scene(self.atlas)
        return changes, self.scene if scene == self.scene else prepared(scene)

    def _commit(self, changes: Changes, ready: Scene | None = None, is_undo: bool = False) -> None:
        before, self.state = self.state, replace(self.state, **changes)
        gone = Counter(before.selections.values()) - Counter(self.state.selections.values())
        lost = {n: one for n, one in before.selections.items() if one in gone}
        if not is_undo and (lost or before.selection != self.state.selection):
            self._earlier.append((before.selection, lost))
        # Immediate changes may have been made while this scene was being prepared.
        scene = self.state.scene(self.atlas) if ready else self.scene
        scene = replace(scene, ringed=self.state.ringed)
        self.scene = next(one for one in (self.scene, ready, scene) if one == scene)
        if ready and changes and self.message and self.message.is_problem:
            self.message = None
        self.update_page()

    # Slow work.

    async def work(self, function: Callable[[], Result]) -> Result:
        """Run a function in a thread. Any exception is raised as an `ArmillaryError`."""
        task = asyncio.ensure_future(asyncio.to_thread(function))
        _, late = await asyncio.wait([task], timeout=NOTICED_SECONDS)
        self._count_slow(len(late))
        try:
            return await task
        except ArmillaryError:
            raise
        except Exception as error:
            log.exception("The explorer failed")
            raise ArmillaryError(f"{type(error).__name__}: {error}") from error
        finally:
            self._count_slow(-len(late))

    def attempt(
        self,
        function: Callable[[], Result],
        then: Callable[[Result], Any],
        queue: asyncio.Lock | None = None,
    ) -> None:
        """Run `function` in a thread and pass its result to `then`, or else show its error.

        It first waits for earlier work in the same `queue`, which by default is that of the edits.
        """

        async def run() -> None:
            try:
                async with queue or self._in_order:
                    then(await self.work(function))
            except ArmillaryError as error:
                self.say(str(error), is_problem=True)
            finally:
                self.busy -= 1

        self.busy += 1
        pn.state.execute(run)

    def _count_slow(self, change: int) -> None:
        if change:
            self.slow += change
            self.update_page()

    # Updating the page.

    def say(self, text: str | None, is_problem: bool = False) -> None:
        self.message = Message(text, is_problem) if text else None
        self.update_page()

    def follow(self, listener: Callable[[], None]) -> None:
        """Call this at every update of the page. Only listeners may change what is on it."""
        self._listeners.append(listener)

    def update_page(self, *once: Callable[[], None]) -> None:
        """Have the listeners called soon, and then these functions."""
        self._once += once
        if not self.is_live or self._is_stale:
            return
        self._is_stale = True
        if self.document:
            self.busy += 1
            self.document.add_next_tick_callback(self._update_with_lock)
        elif not self._is_updating:
            self._update()

    def _update_with_lock(self) -> None:
        # While a document is held, Panel leaves the sending of changes to Bokeh. Panel's own queue
        # (up to 1.9.6) can strand its last message, and drops those made before the page loads.
        assert self.document
        with set_curdoc(self.document):
            self.document.hold("collect")
            try:
                self._update()
            finally:
                self.document.unhold()
                self.busy -= 1

    def _update(self) -> None:
        self._is_updating = True
        try:
            while self._is_stale and self.is_live:
                self._is_stale, once, self._once = False, self._once, []
                for listener in (*self._listeners, *once):
                    listener()
        finally:
            self._is_updating = False


def prepared(scene: Scene) -> Scene:
    """Read a scene's colours and selection now, so that any error in them is raised here."""
    _ = scene.coloring.color_column, scene.n_selected, scene.selected_by_class
    return scene
