"""Two abilities that only some estimators have: scoring rows, and reconstructing their values."""

from copy import copy
from typing import Any

import dask
import numpy as np
import xarray as xr
from sklearn.utils.validation import check_is_fitted

from armillary.errors import ArmillaryError
from armillary.estimators.inputs import accept, check_paired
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
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        errors: Any = None,
        limits: Any = None,
    ) -> float:
        """Return the mean of `score_samples` over the rows that have values.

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
        check_paired(X, sample_weight, "sample_weight")
        return mean_score(self.score_samples(X, errors=errors, limits=limits), sample_weight)


def mean_score(scores: Any, weights: Any) -> float:
    """Return the weighted mean of the scores that are not NaN."""
    counts = ~np.isnan(scores) * (1.0 if weights is None else np.asarray(weights))
    total, count = dask.compute((np.nan_to_num(scores) * counts).sum(), counts.sum())
    return float(total / count)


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
