"""The base class of the estimators that are built around other estimators."""

from abc import ABC, abstractmethod
from typing import Any, Self

import xarray as xr
from sklearn.base import BaseEstimator
from sklearn.utils import Tags

from armillary.estimators.inputs import Input, accept
from armillary.features import Features
from armillary.io.sources import linked_paths
from armillary.store.atomic import PathLike
from armillary.store.stores import write_store


class Wrapper(BaseEstimator, ABC):
    """An estimator that fits a map, with one more step before or after it.

    Its store is that of the map, with the other step nested in it (`storage.Nested`).
    """

    _input_paths: tuple[str, ...] = ()

    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        errors: Any = None,
        limits: Any = None,
        checkpoint: PathLike | None = None,
    ) -> Self:
        """Fit each step in turn.

        Parameters
        ----------
        X, y, sample_weight, errors, limits, checkpoint
            As for `SOM.fit`.

        Returns
        -------
        self
        """
        self.check_settings()
        table = accept(X, sample_weight=sample_weight, errors=errors, limits=limits)
        self._fit(table, checkpoint)
        self._input_paths = table.paths
        return self

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write all steps to one Zarr store, which `armillary.load` reads.

        Parameters
        ----------
        path : str or path
            Where to write the store.
        overwrite : bool, default=False
            Whether to replace an existing store. The table of the fit is never replaced.
        """
        inputs = linked_paths(*self._input_paths)
        write_store(self.to_dataset(), path, kind="model", overwrite=overwrite, inputs=inputs)

    @property
    def features_(self) -> Features:
        """The features that the first step reads from a table."""
        return self._first_step.features_

    @property
    def n_features_in_(self) -> int:
        return self._first_step.n_features_in_

    @property
    def feature_names_in_(self) -> Any:
        return self._first_step.feature_names_in_

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags

    @abstractmethod
    def check_settings(self) -> None: ...

    @abstractmethod
    def to_dataset(self) -> xr.Dataset: ...

    @classmethod
    @abstractmethod
    def around(cls, inner: Any, dataset: xr.Dataset) -> Self:
        """Return the fitted wrapper, given its saved Dataset and the model loaded from that."""

    @abstractmethod
    def _fit(self, table: Input, checkpoint: PathLike | None) -> None: ...

    @property
    @abstractmethod
    def _first_step(self) -> Any:
        """The fitted estimator that reads the user's table."""
