"""Each command's options and action, defined once for the command line and for recipes.

A new command is one subclass of `Command` or `Writer`, and one entry here.
"""

from armillary.commands.analyze import Alike, Compare, Crosstab, Drift, Outliers, Summarize
from armillary.commands.base import Command
from armillary.commands.cluster import Cluster, Enrich, FilterSeries, SeriesFeatures
from armillary.commands.diagnose import Diagnose
from armillary.commands.fit import FitGTM, FitPPS, FitSOM
from armillary.commands.fit_others import (
    Classify,
    FitAutoencoder,
    FitHierarchy,
    FitIsomap,
    FitMixture,
    FitPCA,
    FitPPCA,
)
from armillary.commands.io import Export, Info, Ingest, Simulate
from armillary.commands.project import Project
from armillary.commands.view import Explore, Report

STEPS: tuple[type[Command], ...] = (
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
