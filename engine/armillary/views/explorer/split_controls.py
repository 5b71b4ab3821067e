"""The controls with which a visitor drills into a hierarchy, and splits its maps."""

from typing import Any

import panel as pn

from armillary.models.hierarchy.tree import lineage_of, parent_of
from armillary.views.data.branches import Branches
from armillary.views.explorer.choices import Choice
from armillary.views.explorer.session import Session
from armillary.views.explorer.widgets import button, control
from armillary.views.plots.hierarchy import Branch, Place, TreeView
from armillary.views.render.view import View

HIERARCHY = "Hierarchy"


class SplitControls:
    """Splits made here belong to this card only. A message says how to repeat them in a fit."""

    def __init__(self, session: Session) -> None:
        self.session, self.branches = session, Branches.of(session.scene.atlas)
        self._centres: tuple[Place, ...] = ()
        self._splits: dict[str, str] = {}
        self._name = control(pn.widgets.Select, "branch", options=self._names(), width=None)
        self._below = control(pn.widgets.Toggle, label="tree", value=True)
        self._picking = control(pn.widgets.Toggle, label="pick centres")
        self._split = button("split", self._grow, visible=False)
        self._name.param.watch(lambda _: self._picking.param.update(value=False), "value")
        self._picking.param.watch(self._begin_picking, "value")

    def choice(self) -> Choice:
        up = button("up", self._climb)
        controls = [self._name, up, self._below, self._picking, self._split]
        return Choice(controls, self._view, follow=self._follow)

    def _names(self) -> list[str]:
        return self.branches.tree.names

    def _view(self) -> View:
        name = self._name.value
        if self._picking.value:
            return Branch(self.branches, name, self._centres)
        has_children = name in self.branches.tree.families
        return (TreeView if self._below.value and has_children else Branch)(self.branches, name)

    def _follow(self, clicked: Any) -> None:
        if clicked.centres is not None:
            self._centres += clicked.centres[-1:]  # it may not show those picked just before
            self._picking.param.trigger("value")
        elif clicked.name == self._name.value:
            self._below.value = False
        else:
            self._name.value = clicked.name

    def _climb(self) -> None:
        self._below.value = True
        self._name.value = parent_of(self._name.value)

    def _begin_picking(self, event: Any) -> None:
        self._split.visible = event.new
        if not event.new:
            self._centres = ()

    def _grow(self) -> None:
        name, centres = self._name.value, self._centres

        def adopt(branches: Branches) -> None:
            self.branches = branches
            self._splits = {k: v for k, v in self._splits.items() if name not in lineage_of(k)}
            self._splits[name] = "; ".join(",".join(map("{:g}".format, one)) for one in centres)
            self._name.param.update(options=self._names(), value=name)
            self._below.value, self._picking.value = True, False
            options = " ".join(f"--centres '{k}={v}'" for k, v in self._splits.items())
            advice = f"To keep this, repeat `armillary fit hierarchy` with {options}"
            self.session.message = advice, False

        self.session.attempt(lambda: self.branches.split(name, centres), adopt)
