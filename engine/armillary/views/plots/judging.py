"""The views of `layouts` as functions that return HoloViews objects. Keywords are as in `plain`."""

from typing import Any, Unpack

import holoviews as hv

from armillary.estimators.checks import check_choice
from armillary.features.options import Names, listed
from armillary.io import opener
from armillary.views.data import meshes
from armillary.views.data.atlas import Atlas
from armillary.views.plots import plain
from armillary.views.plots.layouts import MEASURES, Chart, FlatMesh, LiftedFrame, Measure
from armillary.views.plots.plain import Look
from armillary.views.render import elements


def layout_mesh(
    placed: Any, *, bins: int | None = None, hexagons: bool = False, **look: Unpack[Look]
) -> hv.Overlay:
    """The layout under its mesh or its hexagons: a diagnosis's own, or so many `bins` across."""
    view = FlatMesh(bins=bins, hexagons=hexagons)
    return plain.drawn(view, plain.scene_of(placed, look), look, (560, 560))


def lifted_tour(
    placed: Any,
    *,
    bins: int | None = None,
    features: Names = None,
    frames: int = 20,
    **look: Unpack[Look],
) -> hv.HoloMap:
    """The first `frames` steps of the grand tour, with that mesh lifted among the rows."""
    view = LiftedFrame(tuple(listed(features)), bins=bins)
    return plain.filmed(view, placed, frames, look, "grand")


def layout_errors(
    diagnosis: Any, measure: Measure = "hbe", *, width: int = 560, height: int = 360
) -> hv.Overlay:
    """Each layout's error against its count of bins, from a `Diagnosis` or its store."""
    check_choice("measure", measure, list(MEASURES))
    attrs = opener.open(getattr(diagnosis, "placed", diagnosis)).attrs
    return charted(Chart.of_errors(meshes.errors_in(attrs), measure), width, height)


def residual_variance(isomap: Any, *, width: int = 520, height: int = 320) -> hv.Overlay:
    """Against dimension, from a fitted `Isomap`, its projection, or a result from MATLAB."""
    table = getattr(isomap, "residual_variance_", None)
    table = meshes.residual_variances(Atlas.of(isomap)) if table is None else table
    return charted(Chart.of_residual_variances(table), width, height)


def charted(chart: Chart, width: int, height: int) -> hv.Overlay:
    return elements.finished(chart.draw(None, chart.home(None, width, height)))
