"""Which surfaces each class gets, how they are weighted, and their cross-validation."""

import logging
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from armillary.errors import ArmillaryError, preview
from armillary.estimators.checks import check_count, check_number
from armillary.estimators.iterative import Composite
from armillary.estimators.labels import LabeledBlock, LabeledData
from armillary.estimators.training_data import TrainingData
from armillary.kernels.dispatch import sum_rows
from armillary.models.classifiers.ensemble import (
    Ensemble,
    EnsembleLearner,
    Member,
    RowChoice,
    Surface,
    Surfaces,
    opinion,
    rows_of,
)
from armillary.models.classifiers.folds import CrossValidation, folded_blocks, folds_of
from armillary.models.geometry import Floats, Geometry
from armillary.models.gtm import MAX_BASIS
from armillary.models.manifold import Basis, ExpectationMaximization
from armillary.models.pps import PPS
from armillary.parallel.block import Block
from armillary.stats.moments import Moments


def as_text(confusion: pd.DataFrame) -> str:
    """With each class's completeness (recall) and purity (precision), and the accuracy."""
    right = pd.Series(np.diag(confusion), confusion.index)
    table = confusion.map("{:,.0f}".format)
    shares = "{:.3f}".format
    table.insert(len(table), "complete", (right / confusion.sum(axis=1)).map(shares), True)
    pure = [*(right / confusion.sum(axis=0)).map(shares, na_action="ignore").fillna("-"), ""]
    table = pd.concat([table, pd.DataFrame([pure], ["pure"], table.columns)])
    # A file's text must not steer the terminal.
    table = table.rename(index=_printable, columns=_printable)
    table = table.rename_axis(index=None, columns="true \\ predicted")
    return f"{table.to_string()}\nAccuracy {right.sum() / confusion.to_numpy().sum():.4f}"


def _printable(label: object) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in str(label))


ROWS_PER_NODE, ROWS_PER_FUNCTION = 3, 10
MIN_NODES, MIN_FUNCTIONS = 8, 4
MIN_ROWS_TO_SPARE = 30  # a smaller class shows all its rows to every member
OVERVIEW_NODES, OVERVIEW_FUNCTIONS = 1024, 64
FALSE_ALARMS, MIN_REACH = 0.005, 2.0

log = logging.getLogger(__name__)


@dataclass(kw_only=True, eq=False, repr=False)
class Trainer(Composite):
    """A classifier's settings, which `Classifier` describes, and its training."""

    scale: str = "robust"
    n_nodes: int = 1024
    basis: int = 128
    basis_width: float = 0.7
    regularization: float = 1.0
    priors: Any = None
    folds: int = 0

    _default_max_iter = 40

    def check_settings(self) -> None:
        super().check_settings()
        check_count("n_nodes", self.n_nodes, MIN_NODES)
        check_count("basis", self.basis, MIN_FUNCTIONS)
        check_number("basis_width", self.basis_width)
        check_number("regularization", self.regularization, positive=False)
        check_count("folds", self.folds, 2 if self.folds else 0)
        if self.basis > MAX_BASIS:
            raise ArmillaryError(f"basis is {self.basis}. The most is {MAX_BASIS:,} functions.")
        if isinstance(self.priors, str) and self.priors != "equal":
            raise ArmillaryError(f"priors is {self.priors!r}. Give 'equal', or the shares.")

    @abstractmethod
    def _alphas(self, n_features: int) -> Sequence[float]:
        """One for each member."""

    def _diets(self, number: int, n_members: int) -> list[RowChoice]:
        """Of the members of a class that has rows to spare."""
        return [RowChoice(number)] * n_members

    def _held_out_folds(self, n_rows: int) -> int:
        """How many folds stand-ins for the members do without, to be tested on them."""
        return 1

    def _shares(self, log_densities: Floats, weights: Floats) -> Floats:
        """Of a class's members, given (member, row) densities of rows that they did not see."""
        return np.full(len(log_densities), 1 / len(log_densities))

    def _probabilities(self, jury: Ensemble, block: Block, heard: Any) -> Floats:
        return jury.by_posterior(heard)

    def _n_nodes(self, n_rows: int) -> int:
        return self.n_nodes

    def _learner(self, data: TrainingData, previous: Any) -> EnsembleLearner:
        sample: Any = data.sample
        overview = PPS(n_nodes=min(self.n_nodes, OVERVIEW_NODES))
        size = overview._n_nodes(0), min(overview._n_basis(len(sample)), OVERVIEW_FUNCTIONS)
        alpha = overview.alpha if len(data.features) > 2 else 1.0
        learner = ExpectationMaximization(
            sphere(*size, 1.0), alpha, overview.regularization, sample.errors is not None
        )
        return EnsembleLearner.on(
            sample, [*self._members(sample), Member(RowChoice(None), learner)]
        )

    @staticmethod
    def _scorer(parameters: Surfaces) -> Any:
        return partial(sum_rows, mixture=parameters.each[-1].mixture)

    def _members(self, sample: LabeledBlock) -> list[Member]:
        """Class by class."""
        alphas = self._alphas(sample.values.shape[1])
        members: list[Member] = []
        for number, count in enumerate(np.bincount(sample.classes).tolist()):
            n_nodes = min(max(count // ROWS_PER_NODE, MIN_NODES), self.n_nodes)
            n_functions = min(max(count // ROWS_PER_FUNCTION, MIN_FUNCTIONS), self.basis)
            basis = sphere(n_nodes, min(n_functions, n_nodes), self.basis_width)
            diets = [RowChoice(number)] * len(alphas)
            if count >= MIN_ROWS_TO_SPARE:
                diets = self._diets(number, len(alphas))
            # A class with far-flung rows needs large weights to reach them.
            breadth = np.mean(Moments.of(sample.values[sample.classes == number]).deviation ** 2)
            options = self.regularization / max(1, float(breadth)), sample.errors is not None
            learners = (ExpectationMaximization(basis, alpha, *options) for alpha in alphas)
            members += map(Member, diets, learners)
        return members

    def _jury(
        self, surfaces: Sequence[Surface], sample: Any, priors: Floats, seed: int
    ) -> Ensemble:
        """Weigh the members, and find each class's reach, on rows that they did not learn from."""
        jury = _even_jury(surfaces, priors)
        members, n_members = self._members(sample), jury.shares.shape[1]
        large = np.bincount(sample.classes) >= MIN_ROWS_TO_SPARE
        tested = [(at, one) for at, one in enumerate(members) if large[one.diet.of_class]]
        judged = [surfaces[at] for at, _ in tested]
        if tested and (folds := range(self._held_out_folds(len(sample)))):
            tested = [
                (at, one._replace(diet=one.diet._replace(fold=fold)))
                for at, one in tested
                for fold in folds
            ]
            team = EnsembleLearner.on(sample, [one for _, one in tested])
            judged = self._converged_on(sample, team, seed).weighted()
        for number in np.flatnonzero(large).tolist():
            rows = rows_of(sample, number)
            opinions = np.full((2, n_members, len(rows)), np.nan)
            for (at, one), surface in zip(tested, judged, strict=True):
                if one.diet.of_class == number:
                    unseen = np.flatnonzero(one.diet.repeats(rows.keys) == 0)
                    opinions[:, at % n_members, unseen] = opinion(surface, rows[unseen])
            if (known := ~np.isnan(opinions[0]).all(0)).any():
                log_densities, misfits = opinions[:, :, known]
                jury.shares[number] = shares = self._shares(log_densities, rows.weights[known])
                means = shares @ np.nan_to_num(misfits) / (shares @ ~np.isnan(misfits))
                jury.reach[number] = max(np.quantile(means, 1 - FALSE_ALARMS), MIN_REACH)
        return jury

    def _rehearsed(self, sample: Any, priors: Floats, seed: int) -> Ensemble:
        """A jury from these rows alone. It need not know what is novel."""
        team = EnsembleLearner.on(sample, self._members(sample))
        return _even_jury(self._converged_on(sample, team, seed).weighted(), priors)

    def _cross_validated(
        self, classes: LabeledData, priors: Floats, seed: int
    ) -> tuple[Floats, CrossValidation]:
        """The confusion matrix, and what is needed to label the training rows likewise."""
        if (lone := classes.counts < 2).any():
            raise ArmillaryError(
                f"Cross-validation needs 2 rows of a class, but {preview(classes.names[lone])} "
                "has one. Leave it out with --where, or pass --folds 0."
            )
        sample: Any = classes.data.sample
        folds = folds_of(sample.classes, self.folds)
        confusion, juries = np.zeros((len(priors), len(priors))), []
        for fold in np.unique(folds):
            log.info("Cross-validating: fold %d of %d", fold + 1, self.folds)
            jury, rows = self._rehearsed(sample[folds != fold], priors, seed), sample[folds == fold]
            predicted = self._probabilities(jury, rows, jury.hear(rows)).argmax(1)
            np.add.at(confusion, (rows.classes, predicted), rows.weights)
            juries.append(jury)
        confusion *= (classes.totals / classes.counts)[:, None]
        return confusion, CrossValidation(juries, folded_blocks(classes, folds))


def sphere(n_nodes: int, n_centres: int, width: float) -> Basis:
    centres = Geometry("sphere", n_centres)
    return Basis(Geometry("sphere", n_nodes), centres.points, width * centres.spacing)


def _even_jury(surfaces: Sequence[Surface], priors: Floats) -> Ensemble:
    n_members = len(surfaces) // len(priors)
    starts = range(0, len(surfaces), n_members)
    by_class = tuple(tuple(surfaces[start : start + n_members]) for start in starts)
    shares = np.full((len(priors), n_members), 1 / n_members)
    return Ensemble(by_class, shares, priors, np.full(len(priors), MIN_REACH))
