"""The views of `answers` as functions that return HoloViews objects. Keywords are as in `plain`."""

from typing import Any, Unpack, get_args

import holoviews as hv

from armillary.analysis.calibration.comparison import Comparison
from armillary.estimators.checks import check_choice
from armillary.views.data.atlas import Atlas
from armillary.views.plots import answers, crosstab, plain
from armillary.views.plots.judging import charted
from armillary.views.plots.maps import MapView
from armillary.views.plots.plain import Look


def node_statistic(
    placed: Any, column: str, statistic: answers.Statistic = "mean", **look: Unpack[Look]
) -> hv.Overlay:
    """A statistic of a column in each node. Only the rows that meet `where` count."""
    check_choice("statistic", statistic, get_args(answers.Statistic))
    return _mapped(answers.NodeStatistic(column=column, statistic=statistic), placed, look)


def coverage(
    comparison: Any, quantity: answers.Quantity = "coverage", **look: Unpack[Look]
) -> hv.Overlay:
    """The cells of a `Comparison`, or of its stored gold projection."""
    check_choice("quantity", quantity, get_args(answers.Quantity))
    return _mapped(answers.Coverage(quantity=quantity), _gold(comparison), look)


def distribution(comparison: Any, *, width: int = 640, height: int = 360) -> hv.Overlay:
    """n(z) in each tomographic bin, with its bootstrap errors."""
    return charted(
        answers.Calibration.of_distribution(_gold(comparison).table.dataset.attrs), width, height
    )


def coarseness(comparison: Any, *, width: int = 520, height: int = 320) -> hv.Overlay:
    """Coverage against the count of clusters."""
    return charted(
        answers.Calibration.of_coarseness(_gold(comparison).table.dataset.attrs), width, height
    )


def cross_table(
    crossed: Any, measure: crosstab.Measure = "rows", **look: Unpack[Look]
) -> hv.Overlay:
    """The cells of two maps against each other, from what `armillary.crossed` gives."""
    check_choice("measure", measure, get_args(crosstab.Measure))
    return plain.drawn(
        crosstab.CrossTable(measure), plain.scene_of(crossed, look), look, (560, 520)
    )


def strangest(placed: Any, count: int = 20, **look: Unpack[Look]) -> hv.Overlay:
    """The map, with rings about its strangest rows."""
    return _mapped(answers.Strangest(count=count), placed, look)


def _gold(comparison: Any) -> Atlas:
    return Atlas.of(comparison.gold if isinstance(comparison, Comparison) else comparison)


def _mapped(view: MapView, placed: Any, look: Look) -> hv.Overlay:
    scene = plain.scene_of(placed, look)
    return plain.drawn(view, scene, look, (round(480 * scene.atlas.aspect), 480))
