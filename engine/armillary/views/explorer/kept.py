"""The list of kept selections: keeping, combining, renaming and deleting them."""

import re
from functools import partial
from typing import Any

from armillary.analysis.projection import names_column
from armillary.errors import ArmillaryError
from armillary.models.nec.tree import CLUSTER
from armillary.views.data.selection import Selection, Where
from armillary.views.data.subsets import ROW_NUMBER
from armillary.views.explorer.session import Session
from armillary.views.explorer.state import NOT_IN_NAMES, Changes, free_name
from armillary.views.explorer.widgets import Markup, html


class KeptList:
    def __init__(self, session: Session) -> None:
        self.session = session
        self._replacing = self._renaming = ""  # the names that the page is asking about
        actions = {
            "keep": self._keep_or_ask,
            "replace": lambda click: self._edit(self._keep, click["label"]),
            "use": lambda click: session.select(lambda _: Where(click["label"]), click["mode"]),
            "ask": lambda click: self._ask(renaming=click["label"]),
            "rename": lambda typed: self._edit(
                self._rename, typed["label"], typed["value"].strip()
            ),
            "delete": lambda click: self._edit(self._delete, click["label"]),
            "cancel": lambda _: self._ask(),
        }
        self.panel = Markup(session, self._render, actions, when=self._key)

    def _key(self) -> Any:
        return self.session.scene.atlas, self._replacing, self._renaming

    def _render(self) -> str:
        counts = self.session.state.kept_counts(self.session.atlas)
        return html.kept(counts, self._replacing, self._renaming)

    def _ask(self, replacing: str = "", renaming: str = "") -> None:
        self._replacing, self._renaming = replacing, renaming
        self.session.update_page()

    def _edit(self, changes: Any, *names: str) -> None:
        self.session.edit(partial(changes, *names))
        self._ask()

    def _keep_or_ask(self, click: dict[str, Any]) -> None:
        name = click["fields"]["name"].strip()

        def decide(_: None) -> None:
            if name in self.session.state.selections:
                self._ask(replacing=name)
            else:
                self._edit(self._keep, name)

        self.session.attempt(lambda: None, decide)  # after any earlier Keep

    def _keep(self, name: str) -> Changes:
        state = self.session.state
        name = name or free_name("selection", {*self.session.scene.atlas.columns})
        if name not in state.selections:
            self._check(name)
        changes: Changes = {
            "selections": {**state.selections, name: state.additions.keep(state.selection)}
        }
        if name in state.selections and names_column(state.selection, name):
            changes["selection"] = Selection().then("new", Where(name))  # the same rows as before
        return changes

    def _rename(self, old: str, new: str) -> Changes:
        state = self.session.state
        if new == old:
            return {}
        self._check(new)
        kept = {new if name == old else name: one for name, one in state.selections.items()}
        return state.renaming(old, new) | {"selections": kept}

    def _delete(self, name: str) -> Changes:
        state = self.session.state
        changes: Changes = {
            "selections": {n: one for n, one in state.selections.items() if n != name}
        }
        if state.renaming(name, "")["selection"] != state.selection:
            changes["selection"] = Selection()
        return changes | ({"color": None, "class_colors": ()} if state.color == name else {})

    def _check(self, name: str) -> None:
        if not name or re.search(NOT_IN_NAMES, name):
            raise ArmillaryError("Name a selection with letters, digits, spaces and _ . + - only.")
        atlas = self.session.scene.atlas
        if name in (*atlas.columns, *atlas.projection.dataset.variables, CLUSTER, ROW_NUMBER):
            raise ArmillaryError(f"{name} is taken by a column. Choose another name.")
