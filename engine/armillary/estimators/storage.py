"""The layout of a model's store: what every model saves, and how one part nests in another."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from armillary.estimators.learner import Iteration
from armillary.estimators.scaling import Scaling
from armillary.features import Features

# The attributes that identify a store. A loaded model keeps them when it is saved again.
STAMP = ("kind", "format_version", "id", "provenance")
HISTORY_DTYPES = {"stage": object, "rows": np.int64, "objective": float, "movement": float}


def model_dataset(
    parameters: xr.Dataset,
    features: Features,
    scaling: Scaling,
    history: Sequence[Iteration],
    attrs: dict[str, Any],
) -> xr.Dataset:
    """Add to a model's own parameters the variables that every model saves."""
    variables: dict[Any, Any] = {name: parameters.variables[name] for name in parameters.data_vars}
    variables |= {"center": ("feature", scaling.center), "scale": ("feature", scaling.scale)}
    if scaling.tail_spreads is not None:
        variables["tail_spread"] = "feature", scaling.tail_spreads
    for name, dtype in HISTORY_DTYPES.items():
        variables[name] = "step", np.array([getattr(step, name) for step in history], dtype)
    coords = {name: parameters.variables[name] for name in parameters.coords} | {
        "feature": np.array(features.names, object),
        "units": ("feature", np.array(features.units, object)),
    }
    # One constructor call is much faster than a merge for each variable.
    return xr.Dataset(variables, coords, parameters.attrs | attrs)


def load_scaling(dataset: xr.Dataset) -> Scaling:
    names = "center", "scale", "tail_spread"
    return Scaling(*(dataset[name].values for name in names if name in dataset))


def load_history(dataset: xr.Dataset) -> list[Iteration]:
    columns = (dataset[name].values.tolist() for name in Iteration._fields)
    return [Iteration(*line) for line in zip(*columns, strict=True)]


class Nested(NamedTuple):
    """A part of a model that is saved in the same Dataset, such as the PCA under a map.

    The part's variables and dimensions get the prefix `name_`, except those in `unprefixed`. Its
    attributes become one attribute, called `name`.
    """

    name: str
    unprefixed: tuple[str, ...] = ()

    def store(self, part: xr.Dataset, whole: xr.Dataset) -> xr.Dataset:
        """Return `whole` with the part added."""
        names = {*part.variables, *part.dims} - {*self.unprefixed}
        renamed = part.rename({name: f"{self.name}_{name}" for name in names})
        attrs = {self.name: part.attrs} if part.attrs else {}
        return whole.assign(renamed.data_vars).assign_attrs(attrs)

    def load(self, whole: xr.Dataset) -> xr.Dataset:
        """Return the part under its own names."""
        prefix = f"{self.name}_"
        variables = map(str, whole.data_vars)
        part = whole[[v for v in variables if v.startswith(prefix) or v in self.unprefixed]]
        names = map(str, {*part.variables, *part.dims})
        part = part.rename({n: n.removeprefix(prefix) for n in names if n.startswith(prefix)})
        part.attrs = whole.attrs.get(self.name, {})
        return part


def as_json(value: Any) -> Any:
    """Convert a setting that JSON does not know, such as an array, to a list or a number."""
    return value.tolist() if hasattr(value, "tolist") else list(value)
