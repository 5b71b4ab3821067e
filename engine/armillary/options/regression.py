"""The options of `MapRegressor`, which are also those of `regress`."""

from armillary.options.base import MODEL, TRAINING, changed, group, option
from armillary.options.models import FitOptions


@group(MODEL)
class RegressorOptions(FitOptions):
    n_nodes: int | None = option(
        "The number of nodes, each a local Gaussian model, in each member. More can follow finer "
        "structure, and take longer in proportion.",
        automatic="by the number of training rows for each feature, up to 64",
        key="nodes",
        least=1,
        most=512,
    )
    n_members: int | None = option(
        "The number of mixtures of nodes, from different random starts, that are averaged.",
        automatic="2 to 8, to make 128 nodes in all, or 64 from 12 features on",
        key="members",
        least=1,
        most=16,
    )
    folds: int = option(
        "The number of cross-validation folds, which calibrate the distributions and give training "
        "rows their out-of-fold results.",
        5,
        least=2,
        most=100,
    )
    residuals: str = option(
        "How to judge predictions: redshift uses Δz / (1 + z), with outliers beyond 0.15; plain "
        "uses the target's own units, with outliers beyond three times the scatter; auto goes by "
        "the target's name.",
        "auto",
        choices=("auto", "redshift", "plain"),
    )
    max_iter: int = option(
        "The number of training steps.", 200, least=1, most=10_000, heading=TRAINING
    )
    scale: str = changed(FitOptions, "scale", default="robust")
