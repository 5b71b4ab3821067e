"""The widgets for each entry in a card's menu, made from what the topics in `plots` declare."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import panel as pn

from armillary.analysis.clusters import tree_in
from armillary.models.nec.tree import MAX_SEEDS, ClusterTree
from armillary.views.data.atlas import Atlas
from armillary.views.explorer.session import Session
from armillary.views.explorer.widgets import control, expression, when_changed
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
    rows,
    scatters,
    tours,
)
from armillary.views.plots.menu import (
    Column,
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
    scatters,
    curves,
    tours,
    layouts,
    node_statistics,
    rows,
    calibration,
    crosstab,
    prototypes,
    portraits,
    components,
    clusters,
    markers,
)
TABLE = "Rows"
SLIDER_CLUSTERS = 40  # the slider reaches at least this many, if the tree has them

Input = tuple[list[Any], Callable[[], Any]]  # a control's widgets, and a function for its value


class Choice(NamedTuple):
    """An entry of the menu with its live widgets."""

    controls: list[Any]
    view: Callable[[], View]
    tour: Callable[[], tuple[TourKind, int]] | None = None  # its kind and dimensions
    follow: Callable[[Any], None] | None = None  # takes the view that a click leads to


def choices(session: Session) -> dict[str, Callable[[], Choice]]:
    """For each name in the menu, a function that makes its widgets."""
    entries = (entry for topic in TOPICS for entry in topic.menu(session.scene.atlas))
    return {entry.name: partial(_choice, session, entry) for entry in entries}


def _choice(session: Session, entry: MenuEntry) -> Choice:
    atlas = session.scene.atlas
    inputs = {name: _input(atlas, name, kind) for name, kind in entry.controls.items()}
    widgets = [_slider(session)] if entry.cuts_tree else []
    widgets += [widget for some, _ in inputs.values() for widget in some]

    def view() -> View:
        return entry.view(**{name: value() for name, (_, value) in inputs.items()})

    if isinstance(tour := entry.tour, Select):
        menus, chosen = _input(atlas, "tour", tour)
        return Choice(widgets + menus, view, chosen)
    return Choice(widgets, view, None if tour is None else lambda: tour)


def _input(atlas: Atlas, name: str, kind: Control) -> Input:
    match kind:
        case Select(options):
            values = options if isinstance(options, Mapping) else {str(one): one for one in options}
            menu = control(pn.widgets.Select, name, options=list(values), width=None)
            return [menu], lambda: values[menu.value]
        case Toggle():
            toggle = control(pn.widgets.Toggle, label=name.replace("_", " "))
            return [toggle], lambda: toggle.value
        case Column(axis):
            usual = atlas.measurements or list(atlas.columns)
            first = usual["xyz".index(axis) % len(usual)] if usual else ""
            box = expression(atlas.columns, axis, value=first, placeholder=axis, width=118)
            return [box], lambda: box.value
        case NameList(hint, default, width):
            settings = {"value": "; ".join(default), "placeholder": hint, "width": width}
            text = control(pn.widgets.TextInput, "names", **settings)
            return [text], lambda: tuple(filter(None, map(str.strip, text.value.split(";"))))
        case MapParts():
            return _map_parts(atlas)


def _map_parts(atlas: Atlas) -> Input:
    parts = ["rows", "nodes", "mesh"]
    shown = control(pn.widgets.CheckButtonGroup, "shown", options=parts, value=["rows"])
    layers = {"no layer": None} | {name: name for name in atlas.layers}
    (menu,), layer = _input(atlas, "layer", Select(layers))

    def swap_rows(_: str) -> None:
        """Choosing a layer hides the rows, and choosing none shows them again."""
        others = [part for part in shown.value if part != "rows"]
        shown.value = others if layer() else ["rows", *others]

    when_changed(menu, swap_rows)
    return [menu, shown], lambda: {"layer": layer(), **{p: p in shown.value for p in parts}}


def _slider(session: Session) -> Any:
    """The slider for the number of clusters. It is disabled until the tree has been built."""
    slider = control(
        pn.widgets.IntSlider, "cut", start=1, end=2, show_value=False, width=170, disabled=True
    )

    def follow(tree: ClusterTree, *_: Any) -> None:
        slider.value = tree.count(session.scene.n_clusters)

    def connect(tree: ClusterTree) -> None:
        def move(count: int) -> None:
            if count != tree.count(session.scene.n_clusters):
                session.scene = replace(session.scene, n_clusters=count)

        most = min(
            tree.most_clusters,
            max(SLIDER_CLUSTERS, min(4 * tree.n_clusters, MAX_SEEDS), tree.n_clusters),
        )
        slider.param.update(end=max(most, 2), disabled=most < 2)
        follow(tree)
        when_changed(slider, move)
        session.param.watch(partial(follow, tree), "scene")

    session.attempt(partial(tree_in, session.scene.atlas), connect)
    return slider
