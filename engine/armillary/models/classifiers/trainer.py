"""Training of the classifiers: each class's surfaces, their weights, and cross-validation."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from armillary.errors import ArmillaryError, preview, printable
from armillary.estimators.labels import LabeledBlock, LabeledData
from armillary.estimators.learner import Learner
from armillary.estimators.supervised import folds_keeping_copies, folds_of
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
from armillary.parallel.blocks import MemoryBlocks
from armillary.stats.moments import Floats, Moments

ROWS_PER_NODE, ROWS_PER_FUNCTION = 3, 10
MIN_NODES, MIN_FUNCTIONS = 8, 4
MIN_ROWS_TO_SPARE = 30  # in a smaller class, every member is fitted to all rows
OVERVIEW_NODES, OVERVIEW_FUNCTIONS = 1024, 64
USUAL_FOLDS = 5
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
    stride: float  # the factor by which each step of EM is lengthened

    def learner(self, sample: Any) -> EnsembleLearner:
        """Return the learner of all members, and last of the overview map of all rows."""
        overview = PPS(n_nodes=min(self.n_nodes, OVERVIEW_NODES), **PUBLISHED)
        size = overview._n_nodes(0), min(overview._n_basis(len(sample)), OVERVIEW_FUNCTIONS)
        alpha = overview.alpha if sample.values.shape[1] > 2 else 1.0
        learner = ExpectationMaximization(
            sphere(*size, 1.0),
            alpha,
            overview.regularization,
            sample.errors is not None,
            stride=self.stride,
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
            # A folded surface still gives a good density, so even the first steps are lengthened.
            steps: dict[str, Any] = {"stride": self.stride, "max_movement_to_stride": np.inf}
            learners = (ExpectationMaximization(basis, a, *options, **steps) for a in self.alphas)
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
        """Weigh the members and set the thresholds of novelty and doubt, on held-out rows."""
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
        if self.method != "bagging":
            return ensemble
        # The first member may settle a row alone, so the margin is set on rows it has not seen.
        repeats = RowChoice(None, bag=0).repeats(sample.keys)
        return ensemble.with_margin(sample[repeats == 0])

    def _fit_fold(self, sample: Any, priors: Floats, seed: int) -> Ensemble:
        """Fit an ensemble to these rows alone. It is not used to judge novelty."""
        learner = EnsembleLearner.on(sample, self._members(sample))
        surfaces = self.fit_in_memory(sample, learner, seed).weighted()
        if self.method == "stacking":
            return self.weighed(surfaces, sample, priors, seed)
        return _even_ensemble(surfaces, priors)

    def fit_folds(
        self, classes: LabeledData, priors: Floats, wanted: int | str, seed: int
    ) -> "Folds":
        """Split the sample into folds, and fit an ensemble without each, side by side."""
        if (lone := classes.counts < 2).any():
            raise ArmillaryError(
                f"Cross-validation needs 2 rows of a class, but {preview(classes.names[lone])} "
                "has one. Leave it out with --where, or pass --folds 0."
            )
        is_large = classes.has_second_sample  # then even two folds each learn from a whole sample
        n_folds = (2 if is_large else USUAL_FOLDS) if wanted == "auto" else int(wanted)
        sample = classes.sample(n_folds / (n_folds - 1) if is_large else 1)
        folds = folds_keeping_copies(sample, sample.classes, n_folds)
        # Every fold must learn every class, even one that has only the copies of a single row.
        in_one = pd.Series(folds).groupby(sample.classes).transform("nunique") == 1
        folds = np.where(in_one, folds_of(sample.classes, n_folds), folds)
        folds = np.unique(folds, return_inverse=True)[1]  # numbered without gaps
        numbers = np.unique(folds)
        log.info("Cross-validating in %d folds", len(numbers))
        ensembles = MemoryBlocks(numbers, tuple(np.bincount(folds).tolist())).map(
            lambda fold: self._fit_fold(sample[folds != fold], priors, seed)
        )
        return Folds(sample, folds, list(ensembles.in_order("Cross-validating")))


class Folds(NamedTuple):
    sample: Any
    of_rows: NDArray[np.intp]
    ensembles: list[Ensemble]  # each was trained without its own fold

    def like(self, final: Ensemble) -> "Folds":
        """Give the folds the final ensemble's thresholds, so that they label rows as it does."""
        each = [replace(one, reach=final.reach, margin=final.margin) for one in self.ensembles]
        return self._replace(ensembles=each)

    def confusion(self, classes: LabeledData, rule: str) -> Floats:
        """Return the weight of each (true, predicted) pair of classes."""
        counts = np.zeros((len(classes.names),) * 2)
        for fold, ensemble in enumerate(self.ensembles):
            rows = self.sample[self.of_rows == fold]
            predicted = ensemble.probabilities(rows, ensemble.evaluate(rows), rule).argmax(1)
            np.add.at(counts, (rows.classes, predicted), rows.weights)
        return counts * (classes.totals / classes.counts)[:, None]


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
    table = table.rename(index=printable, columns=printable)
    table = table.rename_axis(index=None, columns="true \\ predicted")
    return f"{table.to_string()}\nAccuracy {right.sum() / confusion.to_numpy().sum():.4f}"
