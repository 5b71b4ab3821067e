"""Maps of huge catalogues and expression matrices.

Each public name, and the module `views`, is imported on first use, so importing is instant.
"""

from importlib import import_module
from typing import Any

from armillary.models import MODULES as _MODELS
from armillary.version import __version__ as __version__

_HOMES = {
    **{name: f"models.{module}" for name, module in _MODELS.items()},
    "ArmillaryError": "errors",
    "agreement": "analysis.clusters",
    "carry": "analysis.carry",
    "cluster": "analysis.clusters",
    "compare": "analysis.calibration.compare",
    "completeness_and_purity": "analysis.completeness",
    "connect": "parallel.clusters",
    "crossed": "analysis.crosstab",
    "crosstab": "analysis.crosstab",
    "diagnose": "analysis.diagnostics.diagnose",
    "enrich": "analysis.enrichment",
    "explore": "views.explorer",
    "export": "io.export",
    "ingest": "io.ingest",
    "load": "models.registry",
    "look_alikes": "analysis.similarity",
    "markers": "analysis.markers",
    "open": "io.opener",
    "outliers": "analysis.outliers",
    "periodicity": "analysis.series.periodicity",
    "proportions": "analysis.proportions",
    "prototypes": "analysis.clusters",
    "series_features": "analysis.series.shapes",
    "simulate": "datasets",
    "stability": "analysis.stability",
    "write_projection": "io.projections",
    "summarize": "analysis.summarize",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name == "views":
        return import_module("armillary.views")
    if name not in _HOMES:
        raise AttributeError(f"module 'armillary' has no attribute {name!r}")
    return getattr(import_module(f"armillary.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "views"]
