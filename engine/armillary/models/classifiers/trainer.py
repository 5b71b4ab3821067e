"""Training of the classifiers: each class's surfaces, their weights, and cross-validation."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from armillary.errors import ArmillaryError, preview
from armillary.estimators.labels import LabeledBlock, LabeledData
from armillary.estimators.learner import Learner
from armillary.estimators.supervised import FoldedBlock, folded_blocks, folds_of
from armillary.models.classifiers.ensemble import (
    N_FOLDS,
    Ensemble,
    EnsembleLearner,
    Member,
    RowChoice,
    Surface,
    evaluate_surface,
    rows_of,
    sphere,
    stacking_shares,
)
from armillary.models.gtm import PUBLISHED
from armillary.models.manifold import ExpectationMaximization
from armillary.models.pps import PPS
from armillary.parallel.block import Block
from armillary.parallel.blocks import Blocks
from armillary.stats.moments import Floats, Moments

ROWS_PER_NODE, ROWS_PER_FUNCTION = 3, 10
MIN_NODES, MIN_FUNCTIONS = 8, 4
MIN_ROWS_TO_SPARE = 30  # in a smaller class, every member is fitted to all rows
OVERVIEW_NODES, OVERVIEW_FUNCTIONS = 1024, 64
FALSE_ALARMS, MIN_REACH = 0.005, 2.0
MAX_ROWS_FOR_ALL_FOLDS = 15_000  # beyond these, one held-out fold is enough to weigh the members

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trainer:
    """Fits and weighs the surfaces of each class, with the settings that `Classifier` describes."""

    n_nodes: int
    basis: int
    basis_width: float
    regularization: float
    alphas: Sequence[float]  # one for each member
    method: str  # "single", "bagging" or "stacking"
    fit_in_memory: Callable[[Block, Learner[Any], int], Any]

    def learner(self, sample: Any) -> EnsembleLearner:
        """Return the learner of all members, and last of the overview map of all rows."""
        overview = PPS(n_nodes=min(self.n_nodes, OVERVIEW_NODES), **PUBLISHED)
        size = overview._n_nodes(0), min(overview._n_basis(len(sample)), OVERVIEW_FUNCTIONS)
        alpha = overview.alpha if sample.values.shape[1] > 2 else 1.0
        learner = ExpectationMaximization(
            sphere(*size, 1.0), alpha, overview.regularization, sample.errors is not None
        )
        return EnsembleLearner.on(
            sample, [*self._members(sample), Member(RowChoice(None), learner)]
        )

    def _members(self, sample: LabeledBlock) -> list[Member]:
        """Return the members of all classes, class by class."""
        members: list[Member] = []
        for number, count in enumerate(np.bincount(sample.classes).tolist()):
            n_nodes = min(max(count // ROWS_PER_NODE, MIN_NODES), self.n_nodes)
            n_functions = min(max(count // ROWS_PER_FUNCTION, MIN_FUNCTIONS), self.basis)
            basis = sphere(n_nodes, min(n_functions, n_nodes), self.basis_width)
            is_bagged = self.method == "bagging" and count >= MIN_ROWS_TO_SPARE
            choices = [
                RowChoice(number, bag if is_bagged else None) for bag in range(len(self.alphas))
            ]
            # A class with widely scattered rows needs large weights to reach them.
            breadth = np.mean(Moments.of(sample.values[sample.classes == number]).deviation ** 2)
            options = self.regularization / max(1, float(breadth)), sample.errors is not None
            learners = (ExpectationMaximization(basis, alpha, *options) for alpha in self.alphas)
            members += map(Member, choices, learners)
        return members

    def _held_out_folds(self, n_rows: int) -> int:
        """Return how many times to refit each member without a fold, to test it on that fold."""
        if self.method == "bagging":  # each member has already missed a third of the rows
            return 0
        return N_FOLDS if self.method == "stacking" and n_rows <= MAX_ROWS_FOR_ALL_FOLDS else 1

    def weighed(
        self, surfaces: Sequence[Surface], sample: Any, priors: Floats, seed: int
    ) -> Ensemble:
        """Weigh the members and set each class's novelty threshold, on held-out rows."""
        ensemble = _even_ensemble(surfaces, priors)
        members, n_members = self._members(sample), ensemble.shares.shape[1]
        large = np.bincount(sample.classes) >= MIN_ROWS_TO_SPARE
        tested = [(at, one) for at, one in enumerate(members) if large[one.choice.of_class]]
        tested_surfaces = [surfaces[at] for at, _ in tested]
        if tested and (folds := range(self._held_out_folds(len(sample)))):
            tested = [
                (at, one._replace(choice=one.choice._replace(fold=fold)))
                for at, one in tested
                for fold in folds
            ]
            learner = EnsembleLearner.on(sample, [one for _, one in tested])
            tested_surfaces = self.fit_in_memory(sample, learner, seed).weighted()
        for number in np.flatnonzero(large).tolist():
            rows = rows_of(sample, number)
            predictions = np.full((2, n_members, len(rows)), np.nan)
            for (at, one), surface in zip(tested, tested_surfaces, strict=True):
                if one.choice.of_class == number:
                    unseen = np.flatnonzero(one.choice.repeats(rows.keys) == 0)
                    predictions[:, at % n_members, unseen] = evaluate_surface(surface, rows[unseen])
            if (known := ~np.isnan(predictions[0]).all(0)).any():
                log_densities, misfits = predictions[:, :, known]
                if self.method == "stacking":
                    ensemble.shares[number] = stacking_shares(log_densities, rows.weights[known])
                shares = ensemble.shares[number]
                means = shares @ np.nan_to_num(misfits) / (shares @ ~np.isnan(misfits))
                ensemble.reach[number] = max(np.quantile(means, 1 - FALSE_ALARMS), MIN_REACH)
        return ensemble

    def _fit_fold(self, sample: Any, priors: Floats, seed: int) -> Ensemble:
        """Fit an ensemble to these rows alone. It is not used to judge novelty."""
        learner = EnsembleLearner.on(sample, self._members(sample))
        surfaces = self.fit_in_memory(sample, learner, seed).weighted()
        if self.method == "stacking":
            return self.weighed(surfaces, sample, priors, seed)
        return _even_ensemble(surfaces, priors)

    def cross_validate(
        self, classes: LabeledData, priors: Floats, n_folds: int, rule: str, seed: int
    ) -> tuple[Floats, list[Ensemble], Blocks[FoldedBlock]]:
        """Return the confusion matrix, each fold's ensemble, and all rows with their folds."""
        if (lone := classes.counts < 2).any():
            raise ArmillaryError(
                f"Cross-validation needs 2 rows of a class, but {preview(classes.names[lone])} "
                "has one. Leave it out with --where, or pass --folds 0."
            )
        sample: Any = classes.data.sample
        folds = folds_of(sample.classes, n_folds)
        confusion, ensembles = np.zeros((len(priors), len(priors))), []
        for fold in np.unique(folds):
            log.info("Cross-validating: fold %d of %d", fold + 1, n_folds)
            ensemble, rows = (
                self._fit_fold(sample[folds != fold], priors, seed),
                sample[folds == fold],
            )
            predicted = ensemble.probabilities(rows, ensemble.evaluate(rows), rule).argmax(1)
            np.add.at(confusion, (rows.classes, predicted), rows.weights)
            ensembles.append(ensemble)
        confusion *= (classes.totals / classes.counts)[:, None]
        return confusion, ensembles, folded_blocks(classes.rows, sample.keys, folds)


def _even_ensemble(surfaces: Sequence[Surface], priors: Floats) -> Ensemble:
    n_members = len(surfaces) // len(priors)
    starts = range(0, len(surfaces), n_members)
    by_class = tuple(tuple(surfaces[start : start + n_members]) for start in starts)
    shares = np.full((len(priors), n_members), 1 / n_members)
    return Ensemble(by_class, shares, priors, np.full(len(priors), MIN_REACH))


def as_text(confusion: pd.DataFrame) -> str:
    """Format a confusion matrix with completeness (recall), purity (precision) and accuracy."""
    right = pd.Series(np.diag(confusion), confusion.index)
    table = confusion.map("{:,.0f}".format)
    shares = "{:.3f}".format
    table.insert(len(table), "completeness", (right / confusion.sum(axis=1)).map(shares), True)
    purity = [*(right / confusion.sum(axis=0)).map(shares, na_action="ignore").fillna("-"), ""]
    table = pd.concat([table, pd.DataFrame([purity], ["purity"], table.columns)])
    # Labels come from the user's file, and must not send control characters to the terminal.
    table = table.rename(index=_printable, columns=_printable)
    table = table.rename_axis(index=None, columns="true \\ predicted")
    return f"{table.to_string()}\nAccuracy {right.sum() / confusion.to_numpy().sum():.4f}"


def _printable(label: object) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in str(label))
