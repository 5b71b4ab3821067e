"""The commands, each defined once for the command line and for recipes.

A new command is a subclass of `Command` or `Writer`, and an entry in `STEPS`. Options that it
shares with an estimator or a function are declared in `armillary.options`.
"""

from armillary.commands import analyze, cluster, fit, io, learn, project, view
from armillary.commands.base import Command
from armillary.commands.map import MakeMap

# In the order of `armillary --help`. Those that write an output can be the steps of a recipe.
STEPS: tuple[type[Command], ...] = (
    MakeMap,
    io.Simulate,
    io.Ingest,
    io.Info,
    cluster.FilterSeries,
    cluster.SeriesFeatures,
    fit.FitSOM,
    fit.FitGTM,
    fit.FitPPS,
    fit.FitEmbedding,
    fit.FitPCA,
    fit.FitPPCA,
    fit.FitMixture,
    fit.FitIsomap,
    fit.FitAutoencoder,
    fit.FitHierarchy,
    project.Project,
    cluster.ClusterNodes,
    cluster.Markers,
    cluster.Proportions,
    cluster.Enrich,
    analyze.Summarize,
    analyze.Compare,
    analyze.Crosstab,
    analyze.ListOutliers,
    analyze.Alike,
    learn.Classify,
    learn.Regress,
    analyze.Diagnose,
    analyze.Drift,
    view.Explore,
    view.Report,
    io.Export,
)
