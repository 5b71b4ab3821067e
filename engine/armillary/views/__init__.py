"""Pictures of maps. Each function returns a HoloViews object; `explorer` links them all."""

from armillary.analysis.atlas import Atlas
from armillary.views.judging import layout_errors, layout_mesh, lifted_tour, residual_variance
from armillary.views.plain import (
    andrews_curves,
    component_planes,
    glyphs,
    hierarchy,
    histogram,
    history,
    loadings,
    map,
    parallel_coordinates,
    profile,
    scatter,
    scatter_3d,
    scatter_matrix,
    scree,
    selected,
    table,
    tour,
)
from armillary.views.saving import save

__all__ = [
    "Atlas",
    "andrews_curves",
    "component_planes",
    "glyphs",
    "hierarchy",
    "histogram",
    "history",
    "layout_errors",
    "layout_mesh",
    "lifted_tour",
    "loadings",
    "map",
    "parallel_coordinates",
    "profile",
    "residual_variance",
    "save",
    "scatter",
    "scatter_3d",
    "scatter_matrix",
    "scree",
    "selected",
    "table",
    "tour",
]
