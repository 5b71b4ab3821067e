"""The views that a card can show, each with its few controls."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, get_args

import panel as pn

from armillary.views.data import meshes, spaces
from armillary.views.data.atlas import Atlas
from armillary.views.data.spaces import MAP_AXES
from armillary.views.explorer.widgets import control, expression, when_changed
from armillary.views.plots import (
    answers,
    components,
    crosstab,
    curves,
    layouts,
    prototypes,
    scatters,
)
from armillary.views.plots.maps import MapView
from armillary.views.render.view import View

TABLE = "Rows"
FRONT = spaces.facing(0, 20)

_BINS = {"usual bins": None, **{f"{count} across": count for count in (5, 10, 15, 20, 30, 45, 70)}}
_TOURS = {
    "Wegman's orders": ("wegman", 0),
    "all orders": ("all", 0),
    **{f"grand tour, {count}-D": ("grand", count) for count in (3, 4, 5, 6, 8, 12)},
}


class Choice(NamedTuple):
    controls: list[Any]
    view: Callable[[], View]
    tour: Callable[[], tuple[curves.Tour, int]] | None = None  # its kind and dimensions
    follow: Callable[[Any], None] | None = None  # takes the view that a click leads to


def choices(atlas: Atlas) -> dict[str, Callable[[], Choice]]:
    """By their names in the menu, maps first."""
    maps: dict[str, Callable[..., Choice]] = {"Map": _map}
    if atlas.surface == "sphere":
        maps = {"Globe": partial(_map, rotation=FRONT), "All sky": _map}
    elif atlas.surface == "cloud":
        maps = {"Map": lambda _: Choice([], lambda: scatters.Scatter3D(*MAP_AXES))}
    of_model = {"Component planes": _planes, "Glyphs": _glyphs, "Fit history": _history}
    makers: dict[str, Callable[..., Choice]] = {
        **maps,
        "Scatter": partial(_columns, scatters.Scatter, "xy"),
        "3-D scatter": partial(_columns, scatters.Scatter3D, "xyz"),
        "Histogram": _histogram,
        "Scatter matrix": _matrix,
        "Parallel coordinates": partial(_curves, curves.Parallel),
        "Andrews curves": partial(_curves, curves.Andrews),
        "Grand tour": _grand_tour,
        "Hexagon mesh": _flat_mesh,
        "Lifted tour": _lifted_tour,
        **({"Layout error": _layout_error} if len(meshes.errors_in(atlas.layout_attrs)) else {}),
        **({} if meshes.residual_variances(atlas) is None else {"Residual variance": _residuals}),
        **({"Node statistics": _statistics} if atlas.model is not None else {}),
        **({"Outliers": _outliers} if atlas.estimator and atlas.surface != "cloud" else {}),
        **(_calibrations(atlas.table.dataset.attrs.get("comparison", {}))),
        **({"Cross-table": _cross_table} if "crosstab" in atlas.table.dataset.attrs else {}),
        **(of_model if atlas.model is not None else {}),
        **({"Scree": _scree, "Loadings": _loadings} if components.linear_part(atlas) else {}),
    }
    return {name: partial(make, atlas) for name, make in makers.items()}


def _map(atlas: Atlas, rotation: spaces.Rotation | None = None) -> Choice:
    if atlas.model is None:
        return Choice([], lambda: MapView(rotation))
    shown = control(
        pn.widgets.CheckButtonGroup, "shown", options=["rows", "nodes", "mesh"], value=["rows"]
    )

    def swap_rows(name: str) -> None:
        others = [part for part in shown.value if part != "rows"]
        shown.value = others if name in atlas.layers else ["rows", *others]

    layer = when_changed(_menu("layer", ["no layer", *atlas.layers]), swap_rows)

    def view() -> View:
        parts = {part: part in shown.value for part in shown.options}
        return MapView(rotation, layer.value if layer.value in atlas.layers else None, **parts)

    return Choice([layer, shown], view)


def _columns(kind: Callable[..., View], axes: str, atlas: Atlas) -> Choice:
    boxes = [_column(atlas, axis, at) for at, axis in enumerate(axes)]
    return Choice(boxes, lambda: kind(*(box.value for box in boxes)))


def _histogram(atlas: Atlas) -> Choice:
    x, log = _column(atlas, "x", 0), control(pn.widgets.Toggle, label="log")
    return Choice([x, log], lambda: scatters.Histogram(x.value, log.value))


def _matrix(atlas: Atlas) -> Choice:
    names = _names("columns, split by ;", "; ".join(atlas.measurements[:4]), 260)
    return Choice([names], lambda: scatters.Matrix(_split(names.value)))


def _curves(kind: Callable[..., curves.Curves], atlas: Atlas) -> Choice:
    names, apart = _names(), control(pn.widgets.Toggle, label="per class")
    tour = _menu("tour", list(_TOURS))

    def view() -> View:
        together = kind(_split(names.value))
        return curves.Panels(together) if apart.value else together

    return Choice([names, apart, tour], view, lambda: _TOURS[tour.value])  # type: ignore[arg-type, return-value]


def _grand_tour(atlas: Atlas) -> Choice:
    names = _names()
    mesh = control(pn.widgets.Toggle, label="mesh", visible=atlas.model is not None)
    return Choice(
        [names, mesh],
        lambda: curves.TourFrame(_split(names.value), mesh=mesh.value),
        lambda: ("grand", 2),
    )


def _flat_mesh(atlas: Atlas) -> Choice:
    bins, hexagons = _menu("bins", list(_BINS)), control(pn.widgets.Toggle, label="hexagons")
    return Choice(
        [bins, hexagons], lambda: layouts.FlatMesh(bins=_BINS[bins.value], hexagons=hexagons.value)
    )


def _lifted_tour(atlas: Atlas) -> Choice:
    bins, names = _menu("bins", list(_BINS)), _names()
    return Choice(
        [bins, names],
        lambda: layouts.LiftedFrame(_split(names.value), bins=_BINS[bins.value]),
        lambda: ("grand", 2),
    )


def _layout_error(atlas: Atlas) -> Choice:
    measure, table = _menu("measure", list(layouts.MEASURES)), meshes.errors_in(atlas.layout_attrs)
    return Choice([measure], lambda: layouts.Chart.of_errors(table, measure.value))


def _residuals(atlas: Atlas) -> Choice:
    return Choice([], lambda: layouts.Chart.of_residual_variances(meshes.residual_variances(atlas)))


def _statistics(atlas: Atlas) -> Choice:
    column, menu = _column(atlas, "x", 0), _menu("statistic", [*get_args(answers.Statistic)])
    return Choice(
        [column, menu], lambda: answers.NodeStatistic(column=column.value, statistic=menu.value)
    )


def _outliers(atlas: Atlas) -> Choice:
    menu = _menu("count", ["10", "30", "100", "300"])
    return Choice([menu], lambda: answers.Strangest(count=int(menu.value)))


def _cross_table(atlas: Atlas) -> Choice:
    menu = _menu("measure", [*get_args(crosstab.Measure)])
    return Choice([menu], lambda: crosstab.CrossTable(menu.value))


def _calibrations(tables: dict[str, Any]) -> dict[str, Callable[..., Choice]]:
    def coverage(_: Atlas) -> Choice:
        menu = _menu("quantity", [*get_args(answers.Quantity)])
        return Choice([menu], lambda: answers.Coverage(quantity=menu.value))

    def chart(make: Callable[[Any], View], atlas: Atlas) -> Choice:
        return Choice([], partial(make, atlas.table.dataset.attrs))

    makers: dict[tuple[str, str], Callable[..., Choice]] = {
        ("Coverage", "nodes"): coverage,
        ("Coarseness", "coarseness"): partial(chart, answers.Calibration.of_coarseness),
        ("Distributions", "distribution"): partial(chart, answers.Calibration.of_distribution),
    }
    return {name: make for (name, table), make in makers.items() if table in tables}


def _planes(atlas: Atlas) -> Choice:
    names = _names()
    return Choice([names], lambda: prototypes.ComponentPlanes(_split(names.value)))


def _glyphs(atlas: Atlas) -> Choice:
    glyph, names = _menu("glyph", ["spectrum", "bars", "pie"]), _names()
    plain = prototypes.Glyphs()
    return Choice(
        [glyph, names], lambda: replace(plain, glyph=glyph.value, features=_split(names.value))
    )


def _history(atlas: Atlas) -> Choice:
    quantity = _menu("quantity", ["objective", "movement"])
    return Choice([quantity], lambda: prototypes.History(quantity.value))


def _scree(atlas: Atlas) -> Choice:
    return Choice([], components.Scree)


def _loadings(atlas: Atlas) -> Choice:
    count = components.linear_part(atlas).components_.shape[-2]
    menu = _menu("component", [str(number + 1) for number in range(count)])
    return Choice([menu], lambda: components.Loadings(int(menu.value)))


def _column(atlas: Atlas, axis: str, position: int) -> Any:
    usual = atlas.measurements or list(atlas.columns)
    value = usual[position % len(usual)] if usual else ""
    return expression(atlas.columns, axis, value=value, placeholder=axis, width=118)


def _menu(name: str, options: list[str]) -> Any:
    return control(pn.widgets.Select, name, options=options, width=None)


def _names(hint: str = "all features", value: str = "", width: int = 104) -> Any:
    return control(pn.widgets.TextInput, "names", value=value, placeholder=hint, width=width)


def _split(text: str) -> tuple[str, ...]:
    return tuple(filter(None, map(str.strip, text.split(";"))))
