"""Pictures of maps. Each function returns a HoloViews object; `explorer` links them all."""

from armillary.analysis.atlas import Atlas
from armillary.views.answering import coarseness, coverage, distribution, node_statistic, strangest
from armillary.views.clustering import (
    cluster_map,
    cluster_prototypes,
    dendrogram,
    noise_against_signal,
    plateaus,
)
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
    "cluster_map",
    "cluster_prototypes",
    "coarseness",
    "component_planes",
    "coverage",
    "dendrogram",
    "distribution",
    "glyphs",
    "hierarchy",
    "histogram",
    "history",
    "layout_errors",
    "layout_mesh",
    "lifted_tour",
    "loadings",
    "map",
    "node_statistic",
    "noise_against_signal",
    "parallel_coordinates",
    "plateaus",
    "profile",
    "residual_variance",
    "save",
    "scatter",
    "scatter_3d",
    "scatter_matrix",
    "scree",
    "selected",
    "strangest",
    "table",
    "tour",
]
