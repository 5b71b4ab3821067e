"""The report's views. It is to import them from their topics."""

from armillary.views.plots.components import loadings, scree
from armillary.views.plots.curves import parallel_coordinates
from armillary.views.plots.maps import map
from armillary.views.plots.prototypes import component_planes, history
from armillary.views.plots.scatters import scatter_matrix

__all__ = [
    "component_planes",
    "history",
    "loadings",
    "map",
    "parallel_coordinates",
    "scatter_matrix",
    "scree",
]
