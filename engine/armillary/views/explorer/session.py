"""One visitor's state, and the way that slow work changes it without holding up the page."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import panel as pn
import param

from armillary.errors import ArmillaryError
from armillary.views.data.selection import Node, Predicate, Selection
from armillary.views.render.scene import Scene
from armillary.views.render.view import Row

Result = TypeVar("Result")

NOTICED_SECONDS = 0.15

log = logging.getLogger(__name__)


class Session(param.Parameterized):
    scene: Any = param.Parameter()
    focus: Any = param.Parameter(doc="The Row or Node that was clicked last")
    tool: Any = param.Selector(objects=["move", "lasso", "box"])
    mode: Any = param.Selector(objects=["new", "add", "subtract", "intersect"])
    slow: Any = param.Integer(0, doc="Pieces of work that have gone on long enough to be noticed")
    message: Any = param.Parameter(None, doc="Its text, and whether it reports a problem")

    def __init__(self, scene: Scene) -> None:
        super().__init__(scene=scene)
        self.busy = 0  # pieces of work under way
        self.named: dict[str, Selection] = {}
        self._earlier: list[Selection] = []
        self._in_order = asyncio.Lock()

    async def work(self, function: Callable[[], Result]) -> Result:
        """Run in a thread, while the busy sign shows. Every fault comes back as a message."""
        task = asyncio.ensure_future(asyncio.to_thread(function))
        self.busy += 1
        _, late = await asyncio.wait([task], timeout=NOTICED_SECONDS)
        self.slow += len(late)
        try:
            return await task
        except ArmillaryError:
            raise
        except Exception as error:
            log.exception("The explorer failed")
            raise ArmillaryError(f"{type(error).__name__}: {error}") from error
        finally:
            self.busy -= 1
            self.slow -= len(late)

    def attempt(
        self,
        function: Callable[[], Result],
        then: Callable[[Result], Any],
        queue: asyncio.Lock | None = None,
    ) -> None:
        """Pass on the result of slow work, or else show its problem.

        It waits for earlier work: the session's, or that of another `queue`.
        """

        async def run() -> None:
            async with queue or self._in_order:
                try:
                    then(await self.work(function))
                except ArmillaryError as error:
                    self.message = str(error), True

        pn.state.execute(run)

    def change(self, edit: Callable[[Scene], Scene]) -> None:
        """A scene that cannot be drawn never replaces one that can."""
        self.attempt(lambda: prepared(edit(self.scene)), self.adopt)

    def adopt(self, scene: Scene) -> None:
        if scene.selection != self.scene.selection:
            self._earlier.append(self.scene.selection)
        self.param.update(scene=scene, message=None)

    def select(self, find: Callable[[Scene], Predicate | None]) -> None:
        mode = self.mode

        def edit(scene: Scene) -> Scene:
            predicate = find(scene)
            if predicate is None:
                return scene
            return replace(scene, selection=scene.selection.then(mode, predicate))

        self.change(edit)

    def restore(self, selection: Selection) -> None:
        self.change(lambda scene: replace(scene, selection=selection))

    def undo(self) -> None:
        def earlier() -> Scene:
            selection = self._earlier.pop() if self._earlier else self.scene.selection
            return prepared(replace(self.scene, selection=selection))

        self.attempt(earlier, lambda scene: self.param.update(scene=scene))

    def ring(self, rows: tuple[int, ...]) -> None:
        def show(_: None) -> None:
            if rows != self.scene.ringed:
                self.scene = replace(self.scene, ringed=rows)

        self.attempt(lambda: None, show)  # in its turn, or a change under way would undo it

    def look_at(self, subject: Row | Node) -> None:
        if isinstance(subject, Node):
            self.select(lambda _: subject)
        self.focus = subject


def prepared(scene: Scene) -> Scene:
    """Read the colours and the selection, which raises whatever is wrong with them."""
    _ = scene.coloring.color_column, scene.n_selected, scene.selected_by_class
    return scene
