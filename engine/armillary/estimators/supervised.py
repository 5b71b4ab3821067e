"""What classifiers and regressors share: folds, out-of-fold results, and a map to show rows on."""

from abc import abstractmethod
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from armillary.errors import ArmillaryError
from armillary.estimators.base import Estimator, Job
from armillary.estimators.inputs import accept
from armillary.estimators.labels import LabeledRows
from armillary.estimators.new_data import read
from armillary.features.expression import names_of
from armillary.parallel.block import Block
from armillary.parallel.blocks import Blocks
from armillary.stats.sampling import Keys, taken

NO_FOLD = -1
MAX_COPIES = 10  # of a row, on average. Beyond that, equal rows are ties among discrete features


@dataclass(frozen=True, slots=True)
class FoldedBlock(Block):
    """Unscaled rows with their folds."""

    folds: Any = None  # (row,), NO_FOLD for a row that took no part in training
    targets: Any = None  # as in `LabeledRows`


class CrossValidation(NamedTuple):
    parameters: Sequence[Any]  # each was trained without its own fold
    blocks: Blocks[FoldedBlock]  # every row of the training table


class Supervised(Estimator):
    """An estimator that learns `y`. Its parameters include those of a map, as `overview`."""

    _uses = frozenset({"errors", "limits"})
    _validation: CrossValidation  # `_train` leaves it, if it cross-validates
    _fold_parameters: Sequence[Any] = ()  # only the copy that `fit_project` makes has any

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
        """Fit, and project the same table without overstating the accuracy of its training rows.

        With `folds`, each training row gets its results from the fold that was not trained on it,
        and is marked `held_out`. They are then as reliable as a new row's, and agree with the
        cross-validated figures. Other rows get theirs from the model of all training rows.

        Parameters
        ----------
        X, y, sample_weight, errors, limits, **options
            As for `fit`.

        Returns
        -------
        xarray.Dataset
            A projection, as from `project`.
        """
        table = accept(X, sample_weight=sample_weight, errors=errors, limits=limits)
        validation = self._fit(table, y, **options)
        if validation is None:
            return self.project(table)
        folded = copy(self)
        folded._fold_parameters = validation.parameters
        return folded._projection(table, validation.blocks, {"columns": None, "absent": None})

    def check_readable(self, other: Any, *, after: Any) -> None:
        """Refuse, before any training, a table that a fit to the table `after` could not read."""
        read(accept(other), self._scan(accept(after), self._seed()).features)

    @abstractmethod
    def _unfitted_map(self) -> Any:
        """Return the kind of map that `map_` is."""

    def _fit(self, X: Any, y: Any, *arguments: Any, **options: Any) -> CrossValidation | None:
        if isinstance(y, str):
            X = accept(X)
            X = replace(X, withheld=names_of(X.schema.tree(y)))
        try:
            super().fit(X, y, *arguments, **options)
            return getattr(self, "_validation", None)
        finally:  # it refers to the training table, which a fitted model must not hold on to
            self.__dict__.pop("_validation", None)

    def _set_scores(self, scores: Any) -> None:
        self.map_ = self._as_part(self._unfitted_map(), self.parameters_.overview)
        self.map_._set_scores(scores)

    def _load_scores(self, dataset: xr.Dataset) -> None:
        self.map_ = self._as_part(self._unfitted_map(), self.parameters_.overview)
        self.map_._load_scores(dataset)

    @property
    def _n_features_out(self) -> int:
        return self.map_._n_features_out

    def _surface_attrs(self) -> dict[str, Any]:
        return self.map_._surface_attrs()

    def _results_for(self, names: list[str], raw: Block) -> dict[str, Any]:
        if not isinstance(raw, FoldedBlock):
            return super()._results_for(names, raw)
        results, positions = [], []
        for fold, parameters in enumerate([self.parameters_, *self._fold_parameters], NO_FOLD):
            model = copy(self)
            model.parameters_ = parameters
            positions.append(np.flatnonzero(raw.folds == fold))
            results.append(super(Supervised, model)._results_for(names, taken(raw, positions[-1])))
        order = np.argsort(np.concatenate(positions), kind="stable")  # it merges sorted runs
        merged = {n: taken(np.concatenate([one[n] for one in results]), order) for n in names}
        return merged | {"held_out": raw.folds != NO_FOLD}


def refuse_as_feature(job: Job, noun: str) -> None:
    if isinstance(job.y, str) and job.y in job.data.features.names:
        raise ArmillaryError(f"The {noun} {job.y} is among the features. Drop it with --exclude.")


def folds_of(strata: NDArray[Any], n_folds: int) -> NDArray[np.intp]:
    """Assign shuffled rows to folds in turn, in the order of their classes or values."""
    folds = np.empty(len(strata), np.intp)
    folds[np.argsort(strata, kind="stable")] = np.arange(len(strata)) % n_folds
    return folds


def folds_keeping_copies(rows: Block, strata: NDArray[Any], n_folds: int) -> NDArray[np.intp]:
    """Put the copies of a row in one fold. Otherwise each would be predicted from itself."""
    hashes = pd.util.hash_pandas_object(pd.DataFrame(rows.values), index=False)
    originals, firsts = pd.factorize(hashes)[0], ~hashes.duplicated().to_numpy()
    if firsts.sum() <= max(len(strata) / MAX_COPIES, n_folds):
        return folds_of(strata, n_folds)
    return folds_of(strata[firsts], n_folds)[originals]


def folded_blocks(
    rows: Blocks[LabeledRows], sample_keys: Keys, sample_folds: NDArray[np.intp]
) -> Blocks[FoldedBlock]:
    """Return all rows with their folds, given the folds of the cross-validated sample."""
    order = np.argsort(sample_keys)
    return rows.map(partial(_with_folds, sample_keys[order], sample_folds[order]))


def _with_folds(
    sample_keys: Keys, sample_folds: NDArray[np.intp], rows: LabeledRows
) -> FoldedBlock:
    # No fold was trained on a labelled row outside the sample, so any fold may take it.
    drawn = (rows.keys % np.uint64(sample_folds.max() + 1)).astype(np.intp)
    low = np.flatnonzero(rows.keys <= sample_keys[-1])  # only these can be in the sample
    at = np.searchsorted(sample_keys, rows.keys[low])
    drawn[low] = np.where(sample_keys[at] == rows.keys[low], sample_folds[at], drawn[low])
    block, folds = rows.block, np.full(len(rows.block), NO_FOLD)
    folds[rows.positions] = drawn
    return FoldedBlock(block.values, block.errors, block.limits, block.weights, folds, rows.targets)
