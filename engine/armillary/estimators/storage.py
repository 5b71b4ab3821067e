"""A fitted model as a Dataset of plain arrays and JSON, and back."""

import json
from abc import abstractmethod
from typing import Any, Self

import numpy as np
import xarray as xr
from sklearn.utils.validation import check_is_fitted

from armillary.estimators.base import Estimator
from armillary.estimators.learner import Iteration
from armillary.estimators.scaling import Scaling
from armillary.features import Features
from armillary.store.atomic import PathLike
from armillary.store.stores import write_store

STAMP = ("kind", "format_version", "id", "provenance")


class Stored(Estimator):
    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write a Zarr store that `armillary.load` and `xarray.open_zarr` read."""
        write_store(self.to_dataset(), path, kind="model", overwrite=overwrite)

    def to_dataset(self) -> xr.Dataset:
        """The parameters, the features with their scaling, the settings and the history."""
        check_is_fitted(self)
        own = self._own_dataset()
        variables: dict[Any, Any] = {name: own.variables[name] for name in own.data_vars}
        for name in ("center", "scale"):
            variables[name] = "feature", getattr(self.scaling_, name)
        for name, kind in _STEP_KINDS.items():
            variables[name] = "step", np.array([getattr(s, name) for s in self._history], kind)
        coords = {name: own.variables[name] for name in own.coords} | {
            "feature": np.array(self.features_.names, object),
            "units": ("feature", np.array(self.features_.units, object)),
        }
        # Only the projection can be changed without a new fit.
        settings = self.settings_ | {k: v for k, v in self._settings().items() if k == "projection"}
        module = type(self).__module__
        attrs = {
            **own.attrs,
            **self._stamp,
            **({} if module.startswith("armillary.") else {"defined_in": module}),
            "kind": "model",
            "model": type(self).__name__,
            "settings": json.loads(json.dumps(settings, default=plain)),
            "features": self.features_.to_dict(),
            "recorded": self._recorded or {},
        }
        return xr.Dataset(variables, coords, attrs)  # at once, since each merge is slow

    @classmethod
    def from_dataset(cls, dataset: xr.Dataset) -> Self:
        dataset = dataset.compute(scheduler="synchronous")
        settings = dataset.attrs["settings"]
        shapes = {
            key: tuple(settings[key])
            for key in ("grid", "basis")
            if isinstance(settings.get(key), list)
        }
        # Where to compute is no part of a map.
        model = cls(**settings | shapes | {"gpu": False})
        lines = zip(*(dataset[name].values.tolist() for name in Iteration._fields), strict=True)
        model._adopt(
            Features.from_dict(dataset.attrs["features"]),
            Scaling(dataset["center"].values, dataset["scale"].values),
            cls._parameters_in(dataset),
            [Iteration(*line) for line in lines],
            model._settings(),
        )
        model._scores_from(dataset)
        model._recorded = dataset.attrs["recorded"]
        model._stamp = {key: dataset.attrs[key] for key in STAMP if key in dataset.attrs}
        return model

    @abstractmethod
    def _own_dataset(self) -> xr.Dataset: ...

    @classmethod
    @abstractmethod
    def _parameters_in(cls, dataset: xr.Dataset) -> Any: ...

    def _scores_from(self, dataset: xr.Dataset) -> None:
        """Restore what `_keep_scores` set."""


_STEP_KINDS = {"stage": object, "rows": np.int64, "objective": float, "movement": float}


def plain(value: Any) -> Any:
    """A setting that JSON does not know, as a list or a number."""
    return value.tolist() if hasattr(value, "tolist") else list(value)
