"""The options of the classifiers, which are also those of `classify`."""

from collections.abc import Mapping, Sequence
from typing import Any

from armillary.options import parsers
from armillary.options.base import MODEL, changed, group, option
from armillary.options.models import (
    MAX_BASIS,
    CompositeOptions,
    FitOptions,
    GTMOptions,
    IterativeOptions,
    PPSOptions,
)


@group(MODEL)
class ClassifierOptions(CompositeOptions):
    priors: str | Mapping[Any, float] | Sequence[float] | None = option(
        "The expected share of each class among the rows to label, or 'equal'. In a command, "
        "write 'QSO=0.01' for each class.",
        automatic="the shares among the training rows",
        key="prior",
        metavar="CLASS=SHARE",
        parse=parsers.priors,
        text_type=list[str],
    )
    folds: int | str = option(
        "The number of cross-validation folds, which give training rows their out-of-fold "
        "results. 0 skips cross-validation. In Python, 'auto' gives 5, or 2 if every class has "
        "20,000 rows.",
        0,
        least=0,
    )
    n_nodes: int = option(
        "The maximum number of nodes of a surface. A class gets one for every 3 of its rows.",
        1024,
        key="nodes",
        least=8,
    )
    basis: int = option(
        "The maximum number of basis functions of a surface. A class gets one for every 10 rows.",
        128,
        least=4,
        most=MAX_BASIS,
    )
    # Narrower functions than a map's follow a class more closely; a stronger prior steadies them.
    basis_width: float = changed(GTMOptions, "basis_width", default=0.7)
    regularization: float = changed(GTMOptions, "regularization", default=1.0)
    # A few outliers would otherwise shrink the distances between classes.
    scale: str = changed(FitOptions, "scale", default="robust")
    max_iter: int | None = changed(
        IterativeOptions, "max_iter", automatic="40, or 20 for large classes with few features"
    )
    n_passes: int | None = changed(  # type: ignore[assignment]
        IterativeOptions,
        "n_passes",
        default=None,
        automatic="one step on up to 40,000 rows of each class",
    )


@group(MODEL)
class PPSClassifierOptions(ClassifierOptions):
    rule: str = option(
        "How to choose a class: posterior takes the most probable one, and manifold the one with "
        "the nearest node, whatever the priors.",
        "posterior",
        choices=("posterior", "manifold"),
    )
    alpha: float | None = changed(
        PPSOptions, "alpha", default=None, automatic="1.5, or less if there are few features"
    )


@group(MODEL)
class CommitteeOptions(ClassifierOptions):
    method: str = option(
        "How to combine the members: with bagging each learns from a bootstrap sample and all "
        "count equally; with stacking each learns from all rows and is weighted on held-out ones.",
        "bagging",
        choices=("bagging", "stacking"),
    )
    n_members: int | None = option(
        "The number of surfaces for each class in a committee.",
        automatic="10, or 5 for large classes with few features",
        key="members",
        least=1,
        most=100,
    )
    alphas: tuple[float, float] | None = option(
        "The `alpha` of the first member and of the last. The others lie between them.",
        automatic="1 and 2; less for very few features, and up to 3 for large classes",
        python_only=True,
    )
