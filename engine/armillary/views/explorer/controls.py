"""The controls of each view in a card's menu, from what the topics in `plots` declare."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal, NamedTuple

from armillary.errors import ArmillaryError
from armillary.models.hierarchy.growth import listed_places
from armillary.models.hierarchy.tree import ROOT, parent_of
from armillary.views.data.atlas import Atlas
from armillary.views.data.branches import Branches
from armillary.views.explorer.state import CardState, Settings
from armillary.views.plots import (
    calibration,
    clusters,
    components,
    crosstab,
    curves,
    layouts,
    maps,
    markers,
    node_statistics,
    portraits,
    prototypes,
    regression,
    rows,
    scatters,
    sky,
    tours,
)
from armillary.views.plots.hierarchy import Branch, TreeView
from armillary.views.plots.menu import (
    ColumnChoice,
    Control,
    MapParts,
    MenuEntry,
    NameList,
    Select,
    Toggle,
    TourKind,
)
from armillary.views.render.view import View

# In the order of the menu.
TOPICS = (
    maps,
    sky,
    scatters,
    curves,
    tours,
    layouts,
    node_statistics,
    rows,
    regression,
    calibration,
    crosstab,
    prototypes,
    portraits,
    components,
    clusters,
    markers,
)
HIERARCHY, TABLE = "Hierarchy", "Rows"

# The tooltip of each control, by its keyword.
HELP = {
    "x": "The column or expression on the x axis",
    "y": "The column or expression on the y axis",
    "z": "The column or expression on the third axis",
    "column": "The column or expression to summarise in each node",
    "columns": "The columns to show, separated by semicolons",
    "features": "The features to show: names or patterns such as mag_*, separated by semicolons",
    "layer": "A quantity of the model to draw at each node",
    "rows": "Draw the rows",
    "nodes": "Mark the nodes, so that a click can select one",
    "mesh": "Join neighbouring nodes with lines",
    "center": "Draw the field around this right ascension and declination, in degrees",
    "whole_sky": "Draw the whole sky, however small the field is",
    "log": "Use a logarithmic scale for the counts",
    "per_class": "Draw a panel for each class of the colour column",
    "tour": "What the button play steps through",
    "statistic": "The statistic of the selected rows in each node",
    "count": "How many of the most unusual rows to mark",
    "bars": "Whether the bars show the standard deviation, or the standard error of the mean",
    "bins": "The number of hexagons across the layout",
    "hexagons": "Draw the hexagons' outlines instead of the mesh",
    "measure": "The quantity to draw",
    "quantity": "The quantity to draw in each cell",
    "component": "The component to draw",
    "by": "The annotation of the samples to group them by",
    "reference": "The group to subtract from the others. By default, that of the first sample",
    "means": "Draw each group's mean instead of its samples",
    "glyph": "How each node's prototype is drawn",
    "branch": "The map of the hierarchy to draw",
    "tree": "Also draw the maps below this one",
    "pick_centres": "Click on the map where each new child map should start",
    "up": "Go to the map above this one",
    "split": "Fit new child maps at the centres that you picked",
}
# Changing one of these controls returns the others to their defaults.
RESETS = {
    "layer": ("rows",),
    "by": ("reference",),
    "branch": ("tree", "pick_centres", "centres"),
    "pick_centres": ("centres",),
}


class ControlField(NamedTuple):
    """One control, as the template draws it."""

    name: str
    kind: Literal["select", "toggle", "column", "text", "button"]
    value: str | bool = ""
    options: tuple[str, ...] = ()
    hint: str = ""

    @property
    def label(self) -> str:
        return self.name.replace("_", " ")

    @property
    def help(self) -> str:
        return HELP.get(self.name, self.label.capitalize())


class ControlForm(NamedTuple):
    """The controls of a view, and the view that their values describe."""

    fields: list[ControlField]
    view: Callable[[], View | None]
    tour: tuple[TourKind, int] | None = None  # its kind and dimensions
    cuts_tree: bool = False


def menu_of(atlas: Atlas) -> dict[str, Callable[[Settings], ControlForm]]:
    """For each name in the menu, a function that makes its form."""
    entries = (entry for topic in TOPICS for entry in topic.menu(atlas))
    first = {HIERARCHY: partial(_hierarchy, atlas)} if Branches.exist(atlas) else {}
    return first | {one.name: partial(_form, atlas, one) for one in entries} | {TABLE: _table}


def first_cards(atlas: Atlas) -> list[list[CardState]]:
    """The cards that a page opens with, in two bands."""
    if "diagnosis" in atlas.layout_attrs:
        return [[CardState("Hexagon mesh")], [CardState("Lifted tour"), CardState("Scatter")]]
    names = [entry.name for entry in maps.menu(atlas)]
    if Branches.exist(atlas):  # its tree shows the root too
        names[-1] = HIERARCHY
    settings, schema = {}, atlas.table.schema
    # The single genes of an AnnData file say little.
    if "obs_names" in schema.addresses and atlas.estimator is None:
        per_cell = [name for name in atlas.measurements if schema.members.get(name) == [name]]
        settings["Scatter"] = dict(zip("xy", schema.members.get("X_pca", per_cell), strict=False))
        settings["Histogram"] = dict(zip("x", per_cell, strict=False))
    scatter = regression.AGAINST_TRUE if regression.has_true_values(atlas) else "Scatter"
    others = scatter, sky.SKY if atlas.position else "Histogram"
    return [[*map(CardState, names)], [CardState(name, settings) for name in others]]


def with_centre(settings: Settings, centre: tuple[float, ...]) -> str:
    return f"{settings.get('centres', '')};{','.join(map('{:g}'.format, centre))}"


def centres_in(settings: Settings) -> tuple[tuple[float, ...], ...]:
    return tuple(map(tuple, listed_places(settings.get("centres", ""))))


def names_in(text: str | bool) -> tuple[str, ...]:
    return tuple(filter(None, map(str.strip, str(text).split(";"))))


def _form(atlas: Atlas, entry: MenuEntry, settings: Settings) -> ControlForm:
    inputs = {name: _input(atlas, name, kind, settings) for name, kind in entry.controls.items()}
    fields = [field for some, _ in inputs.values() for field in some]
    tour = entry.tour
    if isinstance(tour, Select):
        more, tour = _input(atlas, "tour", tour, settings)
        fields += more

    def view() -> View:
        if empty := [one.label for one in fields if one.kind == "column" and not one.value]:
            raise ArmillaryError(f"Type a column or an expression in the box {empty[0]}.")
        return entry.view(**{name: value for name, (_, value) in inputs.items()})

    return ControlForm(fields, view, tour, entry.cuts_tree)


def _input(
    atlas: Atlas, name: str, kind: Control, settings: Settings
) -> tuple[list[ControlField], Any]:
    """The fields of a control, and the value that the view is given."""
    match kind:
        case Select(options):
            named = {str(one).replace("_", " "): one for one in options}
            values = options if isinstance(options, Mapping) else named
            label = str(settings[name]) if settings.get(name) in values else next(iter(values))
            return [ControlField(name, "select", label, tuple(values))], values[label]
        case Toggle():
            is_on = bool(settings.get(name))
            return [ControlField(name, "toggle", is_on)], is_on
        case ColumnChoice(axis):
            usual = atlas.measurements or atlas.columns
            text = str(settings.get(name, usual["xyz".index(axis) % len(usual)])).strip()
            return [ControlField(name, "column", text)], text
        case NameList(hint, default):
            text = str(settings.get(name, "; ".join(default)))
            return [ControlField(name, "text", text, hint=hint)], names_in(text)
        case MapParts():
            layers = Select({"no layer": None} | {layer: layer for layer in atlas.layers})
            fields, layer = _input(atlas, "layer", layers, settings)
            usual_parts = {"rows": layer is None, "nodes": False, "mesh": False}
            parts = {part: bool(settings.get(part, on)) for part, on in usual_parts.items()}
            fields += [ControlField(part, "toggle", is_on) for part, is_on in parts.items()]
            return fields, {"layer": layer, **parts}


def _table(settings: Settings) -> ControlForm:
    columns = ControlField(
        "columns", "text", settings.get("columns", ""), hint="all columns, or a; b; mag_*"
    )
    return ControlForm([columns], lambda: None)


def _hierarchy(atlas: Atlas, settings: Settings) -> ControlForm:
    branches = Branches.of(atlas)
    fields, name = _input(atlas, "branch", Select(branches.tree.names), settings)
    below, is_picking = bool(settings.get("tree", True)), bool(settings.get("pick_centres"))
    fields += [
        ControlField("up", "button", ROOT if name == ROOT else parent_of(name)),
        ControlField("tree", "toggle", below),
        ControlField("pick_centres", "toggle", is_picking),
        *[ControlField("split", "button", name)] * is_picking,
    ]
    if is_picking:
        return ControlForm(fields, partial(Branch, branches, name, centres_in(settings)))
    kind = TreeView if below and name in branches.tree.families else Branch
    return ControlForm(fields, partial(kind, branches, name))
