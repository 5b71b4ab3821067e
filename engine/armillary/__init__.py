"""Maps of huge catalogues. Each public name is imported on first use, so importing is instant."""

from importlib import import_module
from typing import Any

__version__ = "0.2.0"

_HOMES = {
    "Autoencoder": "models.autoencoder.autoencoder",
    "GTM": "models.gtm",
    "Hierarchy": "models.hierarchies.hierarchy",
    "Isomap": "models.isomap.isomap",
    "LiftedMesh": "models.lifted.mesh",
    "MixturePPCA": "models.linear.mixture",
    "Model": "models.custom",
    "NEC": "models.clustering.nec",
    "PCA": "models.linear.pca",
    "PPCA": "models.linear.pca",
    "PPS": "models.pps",
    "PPSClassifier": "models.classifiers.committee",
    "PPSCommittee": "models.classifiers.committee",
    "Reduced": "models.linear.reduced",
    "SOM": "models.som",
    "ArmillaryError": "errors",
    "agreement": "analysis.clusters.agreement",
    "carry": "analysis.answers.carrying",
    "cluster": "analysis.clusters.cutting",
    "compare": "analysis.answers.calibration",
    "connect": "fitting.clusters",
    "crossed": "analysis.answers.crossing",
    "crosstab": "analysis.answers.crossing",
    "diagnose": "analysis.diagnosis.judging",
    "enrich": "analysis.clusters.enrichment",
    "explore": "views.explorer",
    "export": "catalogue.export",
    "ingest": "catalogue.ingest",
    "load": "models.loading",
    "look_alikes": "analysis.answers.likeness",
    "open": "catalogue.opening",
    "outliers": "analysis.answers.outliers",
    "periodicity": "analysis.series.periodicity",
    "prototypes": "analysis.clusters.prototypes",
    "series_features": "analysis.series.shapes",
    "simulate": "catalogue.simulate",
    "write_projection": "catalogue.projection",
    "summarize": "analysis.answers.summaries",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'armillary' has no attribute {name!r}")
    return getattr(import_module(f"armillary.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
