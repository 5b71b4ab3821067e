"""Plots of maps and their rows.

Each function returns a HoloViews object. `armillary.explore` shows the same views, linked by one
selection.
"""

from armillary.views.data.atlas import Atlas
from armillary.views.plots.calibration import coarseness, coverage, distribution
from armillary.views.plots.clusters import (
    cluster_map,
    cluster_prototypes,
    contingency,
    dendrogram,
    plateaus,
)
from armillary.views.plots.completeness import class_curves
from armillary.views.plots.components import loadings, scree
from armillary.views.plots.crosstab import cross_table
from armillary.views.plots.curves import andrews_curves, parallel_coordinates
from armillary.views.plots.hierarchy import hierarchy
from armillary.views.plots.layouts import layout_errors, layout_mesh, lifted_tour, residual_variance
from armillary.views.plots.maps import map
from armillary.views.plots.markers import markers
from armillary.views.plots.node_statistics import node_statistic
from armillary.views.plots.portraits import portraits
from armillary.views.plots.prototypes import component_planes, glyphs, history
from armillary.views.plots.regression import pit, predicted_against_true
from armillary.views.plots.rows import profile, selected, strangest, table
from armillary.views.plots.scatters import (
    histogram,
    noise_against_signal,
    scatter,
    scatter_3d,
    scatter_matrix,
)
from armillary.views.plots.sky import sky
from armillary.views.plots.tours import tour
from armillary.views.render.files import save

__all__ = [
    "Atlas",
    "andrews_curves",
    "class_curves",
    "cluster_map",
    "cluster_prototypes",
    "coarseness",
    "component_planes",
    "contingency",
    "coverage",
    "cross_table",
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
    "markers",
    "node_statistic",
    "noise_against_signal",
    "parallel_coordinates",
    "pit",
    "plateaus",
    "portraits",
    "predicted_against_true",
    "profile",
    "residual_variance",
    "save",
    "scatter",
    "scatter_3d",
    "scatter_matrix",
    "scree",
    "selected",
    "sky",
    "strangest",
    "table",
    "tour",
]
