"""The report's views of clusters. It is to import them from their topics."""

from armillary.views.plots.clusters import cluster_map, cluster_prototypes, dendrogram, plateaus
from armillary.views.plots.scatters import noise_against_signal

__all__ = ["cluster_map", "cluster_prototypes", "dendrogram", "noise_against_signal", "plateaus"]
