"""The base class of the classifiers, which give each class probabilistic principal surfaces."""

import logging
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray
from sklearn.base import ClassifierMixin

from armillary.errors import ArmillaryError, OptionError, preview
from armillary.estimators.base import Job, Trained
from armillary.estimators.inputs import accept, check_paired
from armillary.estimators.iterative import IterativeEstimator
from armillary.estimators.labels import LabeledData, find_classes, labels_for
from armillary.estimators.results import Result
from armillary.estimators.supervised import (
    CrossValidation,
    FoldedBlock,
    Supervised,
    folded_blocks,
    refuse_as_feature,
)
from armillary.estimators.training_data import TrainingData
from armillary.kernels.dispatch import sum_rows
from armillary.models.classifiers.ensemble import Ensemble, EnsembleLearner
from armillary.models.classifiers.trainer import ROWS_PER_FUNCTION, Trainer
from armillary.models.gtm import PUBLISHED, STRIDE
from armillary.models.manifold import Manifold
from armillary.models.pps import PPS
from armillary.options.classifiers import ClassifierOptions
from armillary.parallel.block import Block
from armillary.stats.moments import Floats

CLASS_RESULTS = ["predicted", "probability", "probabilities", "novelty", "unlike_any"]
MAX_DENSE_FEATURES = 10
LABEL_INDEX = Result(np.int8, "Position of the known class among the probabilities; -1 if none")

log = logging.getLogger(__name__)


class ClassifierParameters(NamedTuple):
    classes: NDArray[Any]
    ensemble: Ensemble
    overview: Manifold
    confusion: Floats | None


@dataclass(kw_only=True, eq=False, repr=False)
class Classifier(ClassifierMixin, Supervised, IterativeEstimator):
    """What `PPSClassifier` and `PPSCommittee` share."""

    scale: str = ClassifierOptions.scale
    n_passes: int | None = ClassifierOptions.n_passes
    n_nodes: int = ClassifierOptions.n_nodes
    basis: int = ClassifierOptions.basis
    basis_width: float = ClassifierOptions.basis_width
    regularization: float = ClassifierOptions.regularization
    priors: Any = ClassifierOptions.priors
    folds: int | str = ClassifierOptions.folds

    _default_max_iter = 40
    # Where large classes fill a space of few features, a fit has little noise to average
    # out. Half the members and half the steps then do about as well, given a wider range of alpha.
    _is_dense = False  # true only of the copy that fits such classes

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, **options: Any) -> Self:
        """Fit the surfaces of each class to its labelled rows.

        Parameters
        ----------
        X, sample_weight, **options
            As for `PPS.fit`, except that there is no `start_from`.
        y : array of shape (n_rows,) or str
            The labels, or a column or condition of `X` that gives them, such as "redshift > 2".
            Rows with a blank label are left out.

        Returns
        -------
        self
        """
        self._fit(X, y, sample_weight, **options)
        return self

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy: the share of rows whose predicted class is `y`.

        Parameters
        ----------
        X, sample_weight
            The rows and their weights, as for `fit`.
        y : array of shape (n_rows,)
            The true classes.

        Returns
        -------
        float
        """
        check_paired(X, y, "y")
        check_paired(X, sample_weight, "sample_weight")
        return super().score(X, y, sample_weight)

    def predict(self, X: Any, *, errors: Any = None, limits: Any = None) -> Any:
        """Return each row's most probable class.

        Parameters
        ----------
        X, errors, limits
            The rows, as for `transform`.

        Returns
        -------
        array of shape (n_rows,)
            Labels from `classes_`.
        """
        return self._column("predicted", accept(X, errors=errors, limits=limits))

    def predict_proba(self, X: Any, *, errors: Any = None, limits: Any = None) -> Any:
        """Return the probability of each class for each row.

        Parameters
        ----------
        X, errors, limits
            The rows, as for `transform`.

        Returns
        -------
        array of shape (n_rows, n_classes)
            In the order of `classes_`. A row that has no values gets the priors.
        """
        return self._column("probabilities", accept(X, errors=errors, limits=limits))

    def novelty(self, X: Any, *, errors: Any = None, limits: Any = None) -> Any:
        """Return each row's misfit to the class that it fits best.

        Parameters
        ----------
        X, errors, limits
            The rows, as for `transform`.

        Returns
        -------
        array of shape (n_rows,)
            A row above 1 is unlike any class.
        """
        return self._column("novelty", accept(X, errors=errors, limits=limits))

    @property
    def classes_(self) -> NDArray[Any]:
        return self.parameters_.classes

    @property
    def priors_(self) -> Floats:
        return self.parameters_.ensemble.priors

    @property
    def confusion_(self) -> pd.DataFrame | None:
        if (counts := self.parameters_.confusion) is None:
            return None
        labels = pd.Index(self.classes_)
        return pd.DataFrame(counts, labels.rename("true"), labels.rename("predicted"))

    def check_settings(self) -> None:
        super().check_settings()
        if self.folds != "auto" and (self.folds == 1 or not isinstance(self.folds, Integral)):
            fault = f"is {self.folds!r}. Give at least 2, or 0 to skip cross-validation."
            raise OptionError("folds", fault)
        if isinstance(self.priors, str) and self.priors != "equal":
            raise ArmillaryError(f"--prior is {self.priors!r}. Give 'equal', or the shares.")

    @abstractmethod
    def _committee(self, n_features: int) -> tuple[Sequence[float], str]:
        """Return the alpha of each member of a class, and the method that combines the members."""

    @property
    def _rule(self) -> str:
        return "posterior"

    def _trainer(self, n_features: int) -> Trainer:
        surface = self.n_nodes, self.basis, self.basis_width, self.regularization
        stride = STRIDE if self._is_dense else 1.0
        return Trainer(*surface, *self._committee(n_features), self._fit_in_memory, stride)

    def _learner(self, data: TrainingData, previous: Any) -> EnsembleLearner:
        return self._trainer(len(data.features)).learner(data.sample)

    def _n_nodes(self, n_rows: int) -> int:
        return self.n_nodes

    def _default_steps(self, n_rows: int) -> int:
        return self._default_max_iter // 2 if self._is_dense else self._default_max_iter

    def _draws_pool(self) -> bool:
        return False  # `find_classes` draws it, class by class

    def _unfitted_map(self) -> PPS:
        return PPS(**PUBLISHED)

    def _train(self, job: Job) -> Trained:
        refuse_as_feature(job, "label")
        labels = labels_for(job.table, job.y, self.missing)
        classes = find_classes(job.data, labels, job.seed, pooled=super()._draws_pool())
        job, priors = job._replace(data=classes.data), self._priors(classes)
        for name, count in zip(classes.names, classes.counts, strict=True):
            if count < ROWS_PER_FUNCTION:
                log.warning(
                    "The class %r has only %d rows, so its model is unreliable", name, count
                )
        fitter, n_features = copy(self), len(job.data.features)
        fitter._is_dense = classes.has_second_sample and n_features <= MAX_DENSE_FEATURES
        trainer = fitter._trainer(n_features)
        folds = trainer.fit_folds(classes, priors, self.folds, job.seed) if self.folds else None
        trained = fitter._loop(fitter._learner(job.data, None), job, _overview_scorer)
        *surfaces, overview = trained.parameters.weighted()
        ensemble = trainer.weighed(surfaces, job.data.sample, priors, job.seed)
        parameters = ClassifierParameters(classes.names, ensemble, overview.manifold, None)
        if folds:
            folds = folds.like(ensemble)
            parameters = parameters._replace(confusion=folds.confusion(classes, self._rule))
            each = [parameters._replace(ensemble=one) for one in folds.ensembles]
            blocks = folded_blocks(classes.rows, folds.sample.keys, folds.of_rows)
            self._validation = CrossValidation(each, blocks)
        return trained._replace(parameters=parameters)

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
                f"--prior is {self.priors!r}. Give a share of at least 0 for each of the classes, "
                f"and for no other: {preview(names)}."
            )
        return shares / shares.sum()

    def _settings(self) -> dict[str, Any]:
        settings = super()._settings()
        if isinstance(self.priors, Mapping):  # JSON has only text for keys
            settings["priors"] = {str(name): share for name, share in self.priors.items()}
        return settings

    def _result_names(self) -> list[str]:
        held_out: list[str] = ["held_out", "label_index"] if self._fold_parameters else []
        return [*CLASS_RESULTS, *held_out, "log_density", "coordinates", "node"]

    def _projection(self, *arguments: Any) -> xr.Dataset:
        return super()._projection(*arguments).assign_coords(candidate=_texts(self.classes_))

    def _result_info(self, result: str) -> Result:
        return LABEL_INDEX if result == "label_index" else super()._result_info(result)

    def _results_for(self, names: list[str], raw: Block) -> dict[str, Any]:
        results = super()._results_for(names, raw)
        if isinstance(raw, FoldedBlock):
            results["label_index"] = np.nan_to_num(raw.targets, nan=-1).astype(np.int8)
        return results

    def _project_block(self, block: Block, wanted: list[str]) -> dict[str, Any]:
        results = self.map_._project_block(block, wanted) if "coordinates" in wanted else {}
        if wanted == ["coordinates"]:
            return results
        ensemble = self.parameters_.ensemble
        evaluated = ensemble.evaluate(block)
        probabilities = ensemble.probabilities(block, evaluated, self._rule)
        novelty = (evaluated.misfit / ensemble.reach).min(1)
        return results | {
            "predicted": self.classes_[probabilities.argmax(1)],
            "probability": probabilities.max(1),
            "probabilities": probabilities,
            "novelty": novelty,
            "unlike_any": novelty > 1,
            "held_out": np.zeros(len(block), bool),
            "log_density": np.where(np.isnan(novelty), np.nan, ensemble.log_density(evaluated)),
            "label_index": np.full(len(block), -1, np.int8),
        }

    def _parameters_dataset(self) -> xr.Dataset:
        classes, ensemble, _, confusion = self.parameters_
        variables = ensemble.variables()
        if confusion is not None:
            variables["confusion"] = ("class", "predicted"), confusion
        return (
            self.map_._parameters_dataset().assign(variables).assign_attrs(classes=classes.tolist())
        )

    @classmethod
    def _load_parameters(cls, dataset: xr.Dataset) -> ClassifierParameters:
        names = dataset.attrs["classes"]
        return ClassifierParameters(
            np.array(names, object if isinstance(names[0], str) else None),
            Ensemble.from_dataset(dataset),
            PPS._load_parameters(dataset),
            dataset["confusion"].values if "confusion" in dataset else None,
        )


def _overview_scorer(parameters: Any) -> Any:
    return partial(sum_rows, mixture=parameters.each[-1].mixture)


def _texts(classes: NDArray[Any]) -> NDArray[Any]:
    return np.array([str(name) for name in classes], object)
