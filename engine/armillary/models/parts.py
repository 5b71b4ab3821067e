"""Fitted maps as parts of a larger model, and of its store."""

from typing import Any

import xarray as xr

from armillary.estimators.storage import Stored

SHARED_DIMENSIONS = {"feature", "axis"}


def adopted(part: Any, whole: Stored, parameters: Any) -> Any:
    """Make `part` a fitted estimator with these parameters, and the whole's features."""
    part._adopt(whole.features_, whole.scaling_, parameters, whole._history, part._settings())
    part._unit = whole._unit
    return part


def packed(dataset: xr.Dataset, prefix: str) -> xr.Dataset:
    """With names that no other part has. Its attributes are one attribute, named `prefix`."""
    names = {*dataset.variables, *dataset.dims} - SHARED_DIMENSIONS
    renamed = dataset.rename({name: f"{prefix}_{name}" for name in names})
    renamed.attrs = {prefix: dataset.attrs}
    return renamed


def unpacked(dataset: xr.Dataset, prefix: str) -> xr.Dataset:
    own = dataset[[name for name in dataset.data_vars if str(name).startswith(f"{prefix}_")]]
    names = {str(name) for name in {*own.data_vars, *own.dims} - SHARED_DIMENSIONS}
    renamed = own.rename({name: name.removeprefix(f"{prefix}_") for name in names})
    renamed.attrs = dataset.attrs[prefix]
    return renamed
