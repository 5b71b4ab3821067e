"""The whole state of the page as one immutable value, which can be saved as JSON."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import count
from re import sub
from typing import Any, Literal, Self

from armillary.views.data.atlas import Atlas
from armillary.views.data.saved import Saved
from armillary.views.data.selection import Classes, Cluster, Mode, Node, Selection, Where
from armillary.views.data.spaces import Rotation, Window
from armillary.views.render.scene import Scene
from armillary.views.render.view import Row

Tool = Literal["move", "lasso", "box"]
Settings = Mapping[str, str | bool]  # of a view's controls, by name; the others have their defaults
Changes = dict[str, Any]  # new values for some fields of the state

# Changes to these fields read no data, and so cannot fail.
IMMEDIATE = frozenset({"cards", "enlarged", "tool", "mode", "focus", "ringed"})
# A kept selection is also a column, whose name users type in expressions.
NOT_IN_NAMES = r"[^\w .+-]"


@dataclass(frozen=True)
class CardState:
    view: str
    settings: Mapping[str, Settings] = field(default_factory=dict)  # of each view that was used
    zoom: Window | None = None
    rotation: Rotation | None = None


@dataclass(frozen=True)
class SearchText:
    """Text to look for among the rows and columns. An empty one lists the columns."""

    text: str


@dataclass(frozen=True)
class State(Saved):
    color: str | None = None
    categorical: bool | None = None
    class_colors: tuple[tuple[str, str], ...] = ()
    ringed: tuple[int, ...] = ()
    focus: Row | Cluster | Node | SearchText | None = None  # what the details are about
    cards: tuple[CardState, ...] = ()
    enlarged: int | None = None
    tool: Tool = "move"
    mode: Mode = "new"

    @classmethod
    def first(cls, scene: Scene, cards: tuple[CardState, ...]) -> Self:
        return cls(
            made_on=scene.atlas.identity,
            fingerprint=scene.atlas.fingerprint,
            missing=scene.table.missing,
            color=scene.color,
            cards=cards,
        )

    def scene(self, atlas: Atlas) -> Scene:
        """What the views draw, given the atlas as it was opened."""
        atlas = self.additions.applied_to(atlas.declaring(self.missing))
        return Scene(
            atlas,
            atlas.table,
            self.color,
            self.categorical,
            self.class_colors,
            self.selection,
            ringed=self.ringed,
            n_clusters=self.n_clusters,
        )

    def kept_counts(self, atlas: Atlas) -> dict[str, int]:
        atlas = atlas.declaring(self.missing)
        return {name: kept.count(atlas) for name, kept in self.selections.items()}

    def renaming(self, old: str, new: str) -> Changes:
        """The changes that make the colour and the selection follow a column to its new name."""

        def renamed(predicate: Any) -> Any:
            if isinstance(predicate, Classes) and predicate.column == old:
                return replace(predicate, column=new)
            return Where(new) if predicate == Where(old) else predicate

        steps = tuple((mode, renamed(predicate)) for mode, predicate in self.selection.steps)
        return {"selection": Selection(steps), "color": new if self.color == old else self.color}

    def opening(self, saved: Self, atlas: Atlas) -> Changes:
        """The changes that restore a saved page. Selections that are kept here stay too."""
        if saved.fingerprint:
            changes, kept = dict(vars(saved)), dict(saved.selections)
        else:  # up to 0.2, a file held only selections, and their names were not columns
            kept = {}
            for name, one in saved.selections.items():
                kept[free_name(name, {*kept, *atlas.columns})] = one
            changes = {"selection": Selection(next(iter(kept.values()), self.selection).steps)}
        for name, one in self.selections.items():
            if kept.get(name) != one:
                kept[free_name(name, set(kept))] = one
        return changes | {
            "selections": kept,
            "missing": tuple(dict.fromkeys([*self.missing, *saved.missing])),
            "cards": saved.cards if len(saved.cards) == len(self.cards) else self.cards,
        }


def free_name(wanted: str, taken: set[str]) -> str:
    """A valid name for a kept selection, with a number added if it is taken."""
    name = sub(NOT_IN_NAMES, "_", wanted) or "selection"
    names = (name if number == 1 else f"{name}_{number}" for number in count(1))
    return next(one for one in names if one not in taken)
