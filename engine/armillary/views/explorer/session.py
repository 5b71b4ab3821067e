"""One visitor's state, which slow work changes from a thread so that the page stays live."""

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
    slow: Any = param.Integer(0, doc="The number of running tasks that are slow enough to notice")
    message: Any = param.Parameter(None, doc="Its text, and whether it reports a problem")

    def __init__(self, scene: Scene) -> None:
        super().__init__(scene=scene)
        self.busy = 0  # the number of running tasks
        self.named: dict[str, Selection] = {}
        self._earlier: list[Selection] = []
        self._in_order = asyncio.Lock()

    async def work(self, function: Callable[[], Result]) -> Result:
        """Run a function in a thread. Any exception is raised as an `ArmillaryError`."""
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
        """Run `function` in a thread and pass its result to `then`, or else show its error.

        It first waits for earlier work in the same `queue`, which by default is the session's.
        """

        async def run() -> None:
            async with queue or self._in_order:
                try:
                    then(await self.work(function))
                except ArmillaryError as error:
                    self.message = str(error), True

        pn.state.execute(run)

    def change(self, edit: Callable[[Scene], Scene]) -> None:
        """Replace the scene with an edited one, unless that cannot be drawn."""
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

        self.attempt(lambda: None, show)  # queued, or a change in progress would undo it

    def look_at(self, subject: Row | Node) -> None:
        if isinstance(subject, Node):
            self.select(lambda _: subject)
        self.focus = subject


def prepared(scene: Scene) -> Scene:
    """Read a scene's colours and selection now, so that any error in them is raised here."""
    _ = scene.coloring.color_column, scene.n_selected, scene.selected_by_class
    return scene
