"""Each command's options and action, defined once for the command line and for recipes.

A new command is one subclass of `Step` or `Writer`, and one entry here.
"""

from armillary.steps.classify import Classify
from armillary.steps.cluster import Cluster, Enrich
from armillary.steps.compare import Compare, Crosstab
from armillary.steps.diagnose import Diagnose
from armillary.steps.drift import Drift
from armillary.steps.export import Export
from armillary.steps.fit import FitGTM, FitPPS, FitSOM
from armillary.steps.fit_hierarchy import FitHierarchy
from armillary.steps.fit_layouts import FitAutoencoder, FitIsomap
from armillary.steps.fit_linear import FitMixture, FitPCA, FitPPCA
from armillary.steps.info import Info
from armillary.steps.ingest import Ingest
from armillary.steps.outliers import Alike, Outliers
from armillary.steps.project import Project
from armillary.steps.series import FilterSeries, SeriesFeatures
from armillary.steps.simulate import Simulate
from armillary.steps.step import Step
from armillary.steps.summarize import Summarize
from armillary.steps.view import Explore, Report

STEPS: tuple[type[Step], ...] = (
    Simulate,
    Ingest,
    Info,
    FilterSeries,
    SeriesFeatures,
    FitSOM,
    FitGTM,
    FitPPS,
    FitPCA,
    FitPPCA,
    FitMixture,
    FitIsomap,
    FitAutoencoder,
    FitHierarchy,
    Project,
    Cluster,
    Enrich,
    Summarize,
    Compare,
    Crosstab,
    Outliers,
    Alike,
    Classify,
    Diagnose,
    Drift,
    Explore,
    Report,
    Export,
)
