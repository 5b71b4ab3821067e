"""Classifiers that give each class one or more probabilistic principal surfaces."""

import logging
from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray
from scipy.special import logsumexp
from sklearn.base import ClassifierMixin

from armillary.errors import ArmillaryError, preview
from armillary.estimators.base import Job, Trained
from armillary.estimators.inputs import accept, check_paired
from armillary.estimators.labels import LabeledData, find_classes, labels_for
from armillary.estimators.new_data import read
from armillary.estimators.projector import Projector
from armillary.features.expression import names_of
from armillary.models.classifiers.folds import NO_FOLD, CrossValidation, FoldedBlock
from armillary.models.classifiers.storage import Fitted, beside, fitted_in
from armillary.models.classifiers.trainer import ROWS_PER_FUNCTION, Trainer
from armillary.models.geometry import Floats
from armillary.models.parts import adopted
from armillary.models.pps import PPS
from armillary.parallel.block import Block

VERDICTS = ["predicted", "probability", "probabilities", "novelty", "unlike_any"]

log = logging.getLogger(__name__)


@dataclass(kw_only=True, eq=False, repr=False)
class Classifier(ClassifierMixin, Trainer, Projector):
    """What `PPSClassifier` and `PPSCommittee` share.

    Parameters
    ----------
    n_nodes, basis : the most nodes and basis functions of a surface. A class gets one node for
        3 of its rows, and one function for 10.
    basis_width, regularization : as for a PPS. Narrower functions than a map's follow a class
        more closely, and a stronger prior steadies them.
    priors : "equal", or a share for each class, as a mapping or in order. By default, the
        classes' shares of the weight of the training rows.
    folds : with 2 or more, `fit` also cross-validates, and `fit_project` gives the training rows
        their out-of-fold results.
    scale : "robust" by default, since a few outliers would flatten the gaps between classes.

    Attributes
    ----------
    classes_, priors_ : the labels in order, and their prior probabilities.
    confusion_ : cross-validated counts, with true classes as rows; None without `folds`.
    map_ : a PPS of all labelled rows, on which `transform` and `project` place rows.
    """

    _fold_juries = ()  # only the copy that `fit_project` makes has any

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, **options: Any) -> Self:
        """`y` is an array of labels, or a column's name or a condition. Blank labels are skipped.

        The other arguments are those of a map's `fit`.
        """
        self._fit(X, y, sample_weight, **options)
        return self

    def fit_project(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        errors: Any = None,
        limits: Any = None,
        **options: Any,
    ) -> xr.Dataset:
        """Fit, and label the same table. The arguments are those of `fit`.

        With `folds`, each training row is labelled by the fold that did not learn from it, and is
        marked `held_out`. Its results are then as good as a new row's, and agree with `confusion_`.
        `fit(X).project(X)` would flatter them. Other rows are labelled by the whole classifier.
        """
        table = accept(X, sample_weight=sample_weight, errors=errors, limits=limits)
        validation = self._fit(table, y, **options)
        if validation is None:
            return self.project(table)
        placer: Any = copy(self)
        reach = self.parameters_.jury.reach
        placer._fold_juries = [replace(jury, reach=reach) for jury in validation.juries]
        return placer._projection(table, validation.blocks, {"columns": None, "absent": None})

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The share of rows whose predicted class is `y`."""
        check_paired(X, y, "y")
        check_paired(X, sample_weight, "sample_weight")
        return super().score(X, y, sample_weight)

    def predict(self, X: Any, *, errors: Any = None, limits: Any = None) -> Any:
        """Each row's most probable class."""
        return self._column("predicted", accept(X, errors=errors, limits=limits))

    def predict_proba(self, X: Any, *, errors: Any = None, limits: Any = None) -> Any:
        """(row, class) probabilities. A row that holds nothing keeps the priors."""
        return self._column("probabilities", accept(X, errors=errors, limits=limits))

    def novelty(self, X: Any, *, errors: Any = None, limits: Any = None) -> Any:
        """Each row's misfit to the class that it fits best. Above 1, it is unlike any class."""
        return self._column("novelty", accept(X, errors=errors, limits=limits))

    def check_readable(self, other: Any, *, after: Any) -> None:
        """Before any training, refuse a table that could not be labelled `after` a fit to this."""
        read(accept(other), self._survey(accept(after), self._seed()).features)

    @property
    def classes_(self) -> NDArray[Any]:
        return self.parameters_.classes

    @property
    def priors_(self) -> Floats:
        return self.parameters_.jury.priors

    @property
    def confusion_(self) -> pd.DataFrame | None:
        if (counts := self.parameters_.confusion) is None:
            return None
        labels = pd.Index(self.classes_)
        return pd.DataFrame(counts, labels.rename("true"), labels.rename("predicted"))

    def _fit(self, X: Any, y: Any, *arguments: Any, **options: Any) -> CrossValidation | None:
        if isinstance(y, str):
            X = accept(X)
            X = replace(X, withheld=names_of(X.schema.tree(y)))
        try:
            super().fit(X, y, *arguments, **options)
            return getattr(self, "_validation", None)
        finally:  # it refers to the training table, which a fitted model must not hold on to
            self.__dict__.pop("_validation", None)

    def _train(self, job: Job) -> Trained:
        if isinstance(job.y, str) and job.y in job.data.features.names:
            raise ArmillaryError(
                f"The label {job.y} is among the features. Drop it with --exclude."
            )
        classes = find_classes(job.data, labels_for(job.table, job.y, self.missing), job.seed)
        job, priors = job._replace(data=classes.data), self._priors(classes)
        for name, count in zip(classes.names, classes.counts, strict=True):
            if count < ROWS_PER_FUNCTION:
                log.warning("The class %r has only %d rows, so it is a rough guess", name, count)
        confusion = None
        if self.folds:
            confusion, self._validation = self._cross_validated(classes, priors, job.seed)
        trained = super()._train(job)
        *surfaces, overview = trained.parameters.weighted()
        jury = self._jury(surfaces, job.data.sample, priors, job.seed)
        return trained._replace(
            parameters=Fitted(classes.names, jury, overview.manifold, confusion)
        )

    def _priors(self, classes: LabeledData) -> Floats:
        given, names = self.priors, _texts(classes.names).tolist()
        if given is None or isinstance(given, str):
            given = classes.totals if given is None else np.ones(len(names))
        elif isinstance(given, Mapping):
            given = {str(name): share for name, share in given.items()}
            given = [given[name] for name in names] if given.keys() == {*names} else []
        shares = pd.to_numeric(np.ravel(given), errors="coerce")
        if shares.shape != (len(names),) or not (shares.min() >= 0 and 0 < shares.sum() < np.inf):
            raise ArmillaryError(
                f"priors is {self.priors!r}. Give a share of at least 0 for each of the classes, "
                f"and for no other: {preview(names)}."
            )
        return shares / shares.sum()

    def _settings(self) -> dict[str, Any]:
        settings = super()._settings()
        if isinstance(self.priors, Mapping):  # JSON has only text for keys
            settings["priors"] = {str(name): share for name, share in self.priors.items()}
        return settings

    def _keep_scores(self, scores: Any) -> None:
        self.map_ = adopted(PPS(), self, self.parameters_.overview)
        self.map_._keep_scores(scores)

    def _scores_from(self, dataset: xr.Dataset) -> None:
        self.map_ = adopted(PPS(), self, self.parameters_.overview)
        self.map_._scores_from(dataset)

    @property
    def _n_features_out(self) -> int:
        return self.map_._n_features_out

    def _surface_attrs(self) -> dict[str, Any]:
        return self.map_._surface_attrs()

    def _results(self) -> list[str]:
        held_out: list[str] = ["held_out"] if self._fold_juries else []
        return [*VERDICTS, *held_out, "log_density", "coordinates", "node"]

    def _projection(self, *arguments: Any) -> xr.Dataset:
        return super()._projection(*arguments).assign_coords(candidate=_texts(self.classes_))

    def _results_for(self, names: list[str], raw: Block) -> dict[str, Any]:
        if not isinstance(raw, FoldedBlock):
            return super()._results_for(names, raw)
        results, positions = [], []
        for fold, jury in enumerate([self.parameters_.jury, *self._fold_juries], NO_FOLD):
            model = copy(self)
            model.parameters_ = self.parameters_._replace(jury=jury)
            positions.append(np.flatnonzero(raw.folds == fold))
            results.append(Projector._results_for(model, names, raw[positions[-1]]))
        order = np.argsort(np.concatenate(positions))
        merged = {name: np.concatenate([one[name] for one in results])[order] for name in names}
        return merged | {"held_out": raw.folds != NO_FOLD}

    def _place(self, block: Block, wanted: list[str]) -> dict[str, Any]:
        results = self.map_._place(block, wanted) if "coordinates" in wanted else {}
        if wanted == ["coordinates"]:
            return results
        jury = self.parameters_.jury
        heard = jury.hear(block)
        probabilities = self._probabilities(jury, block, heard)
        novelty = (heard.misfit / jury.reach).min(1)
        log_density = logsumexp(heard.log_density, axis=1, b=jury.priors) if len(block) else novelty
        return results | {
            "predicted": self.classes_[probabilities.argmax(1)],
            "probability": probabilities.max(1),
            "probabilities": probabilities,
            "novelty": novelty,
            "unlike_any": novelty > 1,
            "held_out": np.zeros(len(block), bool),
            "log_density": np.where(np.isnan(novelty), np.nan, log_density),
        }

    def _own_dataset(self) -> xr.Dataset:
        return beside(self.map_._own_dataset(), self.parameters_)

    @classmethod
    def _parameters_in(cls, dataset: xr.Dataset) -> Fitted:
        return fitted_in(dataset)


def _texts(classes: NDArray[Any]) -> NDArray[Any]:
    return np.array([str(name) for name in classes], object)
