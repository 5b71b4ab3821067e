"""How a topic declares its entries in the explorer's menu, and their controls.

These are plain descriptions. `explorer.controls` makes the widgets.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from armillary.views.render.view import View

TourKind = Literal["wegman", "all", "grand"]


class Select(NamedTuple):
    """One of some values, or of a mapping from labels to values. The first is the default."""

    options: Sequence[Any] | Mapping[str, Any]


class Toggle:
    """On or off. It is labelled with its keyword."""


class ColumnChoice(NamedTuple):
    """A column or expression. The three axes start with different columns."""

    axis: Literal["x", "y", "z"] = "x"


class NameList(NamedTuple):
    """Names separated by semicolons, which the view receives as a tuple."""

    hint: str = "all features"
    default: Sequence[str] = ()


class MapParts:
    """A map's layer, and whether rows, nodes and mesh are shown, as keywords for `MapView`."""


Control = Select | Toggle | ColumnChoice | NameList | MapParts


class MenuEntry:
    """A view in the menu. `view` is called with the value of each control as a keyword.

    A `tour`, given as (kind, dimensions) or a choice of such, adds buttons that play it.
    `cuts_tree` adds the slider for the number of clusters, which all views share.
    """

    def __init__(
        self,
        name: str,
        view: Callable[..., View],
        *,
        tour: tuple[TourKind, int] | Select | None = None,
        cuts_tree: bool = False,
        **controls: Control,
    ) -> None:
        self.name, self.view, self.controls = name, view, controls
        self.tour, self.cuts_tree = tour, cuts_tree
