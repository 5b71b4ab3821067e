"""Models that lead back from places to features."""

from abc import abstractmethod
from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any

import dask
import numpy as np
import xarray as xr
from sklearn.utils.validation import check_is_fitted

from armillary.errors import ArmillaryError
from armillary.estimators.inputs import accept
from armillary.estimators.projector import Projector
from armillary.parallel.blocks import Blocks, Part
from armillary.stats.moments import Floats

TILE_VALUES, MIN_TILE_ROWS = 2**16, 32  # so that the temporaries stay in the cache


class Imputer(Projector):
    """Its `_place` also gives "imputed"."""

    def impute(self, X: Any, *, errors: Any = None, limits: Any = None) -> Any:
        """(row, feature) values, with each gap and each limit replaced by its posterior mean."""
        return self._column("imputed", accept(X, errors=errors, limits=limits))

    def _in_input_units(self, scaled: Floats) -> Floats:
        return self.features_.untransform(self.scaling_.restore(scaled))


class Decoder(Imputer):
    def inverse_transform(self, X: Any) -> Any:
        """The (row, feature) values at (row, axis) places."""
        check_is_fitted(self)
        places = X.data if isinstance(X, xr.DataArray) else X
        if np.ndim(places) != 2 or np.shape(places)[1] != self._n_features_out:
            raise ArmillaryError(
                f"This model's places have {self._n_features_out} coordinates each, "
                f"but the array has the shape {np.shape(places)}."
            )
        return self._map_rows(type(self)._values_at, places)

    @abstractmethod
    def _decoded(self, places: Floats) -> Floats:
        """(row, feature) values in the input's units."""

    def _settled(self, places: Floats) -> Floats:
        return places

    def _values_at(self, places: Any) -> Floats:
        places = np.asarray(places, np.float64)
        values = np.empty((len(places), len(self.features_)))
        step = max(TILE_VALUES // values.shape[1], MIN_TILE_ROWS)
        for start in range(0, len(places), step):
            some, tile = places[start : start + step], values[start : start + step]
            placed: Any = slice(None)
            if not np.isfinite(some).all():
                tile[:], placed = np.nan, np.isfinite(some).all(1)
            tile[placed] = self._decoded(self._settled(some[placed]))
        return values

    def _map_rows(self, function: Callable[..., Any], array: Any) -> Any:
        """`function(self, rows)` for the blocks of an array."""
        work, model = partial(_named, function), copy(self)
        blocks = Blocks.of({"rows": array if dask.is_dask_collection(array) else np.asarray(array)})
        like = {"result": function(model, np.empty((0, *np.shape(array)[1:])))}
        return blocks.per_row(work, model, like=like)["result"]


def _named(function: Callable[..., Any], model: Decoder, part: Part) -> dict[str, Any]:
    return {"result": function(model, part.columns["rows"])}
