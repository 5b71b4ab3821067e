"""Two abilities that only some estimators have: scoring rows, and reconstructing their values."""

from copy import copy
from typing import Any

import dask
import numpy as np
import xarray as xr
from sklearn.utils.validation import check_is_fitted

from armillary.errors import ArmillaryError
from armillary.estimators.inputs import Input, accept
from armillary.estimators.new_data import weighted_rows
from armillary.features.reader import ColumnBlock
from armillary.parallel.blocks import Blocks, Part
from armillary.stats.moments import Floats

TILE_VALUES, MIN_TILE_ROWS = 2**16, 32  # so that the temporaries stay in the cache


class ScoreMixin:
    """For an estimator whose results include "log_density", or else "distance"."""

    def score_samples(self: Any, X: Any, *, errors: Any = None, limits: Any = None) -> Any:
        """Return how well the model explains each row. Higher is better.

        Parameters
        ----------
        X, errors, limits
            The rows, as for `transform`.

        Returns
        -------
        array of shape (n_rows,)
            For a probabilistic model, the log density of the row's observed features, in their own
            units. For a SOM or an autoencoder, minus the row's distance from its nearest node or
            its reconstruction. NaN for a row that has no values.
        """
        check_is_fitted(self)
        table = accept(X, errors=errors, limits=limits)
        if "log_density" in self._result_names():
            return self._column("log_density", table)
        return -self._column("distance", table)

    def score(
        self: Any,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        errors: Any = None,
        limits: Any = None,
    ) -> float:
        """Return the mean of `score_samples` over the rows that have values.

        If the model was fitted with `weights`, each row has the weight it would have in the fit.

        Parameters
        ----------
        X, sample_weight, errors, limits
            The rows and their weights, as for `fit`.
        y
            Ignored.

        Returns
        -------
        float
        """
        table = accept(X, errors=errors, limits=limits)
        return mean_score(self, self.score_samples(table), table, sample_weight)


def mean_score(model: Any, scores: Any, table: Input, sample_weight: Any) -> float:
    """Return the mean of the scores that are not NaN, with the rows weighted as in the fit."""
    rows = weighted_rows(model.features_, accept(table, sample_weight=sample_weight))
    total, weight = rows.beside({"scores": scores}).reduce(_weighted_sum)
    return float(total / weight)


def _weighted_sum(block: ColumnBlock) -> Floats:
    scores = block.columns["scores"]
    weights = ~np.isnan(scores) * (1.0 if block.weights is None else block.weights)
    return np.array([(np.nan_to_num(scores) * weights).sum(), weights.sum()])


class DecoderMixin:
    """For an estimator that can return the result "imputed", and has a method `_decode`.

    `_decode` takes finite coordinates (row, axis), and returns values in the input's units.
    """

    def impute(self: Any, X: Any, *, errors: Any = None, limits: Any = None) -> Any:
        """Replace each missing value and each limit with the value that the model expects.

        Parameters
        ----------
        X, errors, limits
            The rows, as for `transform`.

        Returns
        -------
        array of shape (n_rows, n_features)
            The features in their own units. Measured values are unchanged.
        """
        return self._column("imputed", accept(X, errors=errors, limits=limits))

    def inverse_transform(self: Any, X: Any) -> Any:
        """Return the feature values that belong to positions on the map.

        Parameters
        ----------
        X : array of shape (n_rows, n_axes)
            Coordinates, such as `transform` returns. A Dask array gives a lazy result.

        Returns
        -------
        array of shape (n_rows, n_features)
            The features in their own units; NaN where a coordinate is NaN.
        """
        check_is_fitted(self)
        coordinates = X.data if isinstance(X, xr.DataArray) else X
        if np.ndim(coordinates) != 2 or np.shape(coordinates)[1] != self._n_features_out:
            raise ArmillaryError(
                f"A position on this model has {self._n_features_out} coordinates, "
                f"but the array has the shape {np.shape(coordinates)}."
            )
        if not dask.is_dask_collection(coordinates):
            coordinates = np.asarray(coordinates)
        like = {"values": np.empty((0, len(self.features_)))}
        blocks = Blocks.of({"coordinates": coordinates})
        return blocks.per_row(_decode_block, copy(self), like=like)["values"]

    def _values_at(self: Any, coordinates: Any) -> Floats:
        coordinates = np.asarray(coordinates, np.float64)
        values = np.empty((len(coordinates), len(self.features_)))
        step = max(TILE_VALUES // values.shape[1], MIN_TILE_ROWS)
        for start in range(0, len(coordinates), step):
            some, tile = coordinates[start : start + step], values[start : start + step]
            finite: Any = slice(None)
            if not np.isfinite(some).all():
                tile[:], finite = np.nan, np.isfinite(some).all(1)
            tile[finite] = self._decode(some[finite])
        return values


def _decode_block(model: DecoderMixin, part: Part) -> dict[str, Floats]:
    return {"values": model._values_at(part.columns["coordinates"])}
