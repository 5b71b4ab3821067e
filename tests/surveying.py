"""Tables through `prepare_data` and `read`, with the results as single blocks."""

from dataclasses import fields

import numpy as np
import xarray as xr

from armillary.estimators.inputs import accept
from armillary.estimators.new_data import read
from armillary.estimators.training_data import prepare_data
from armillary.features import FeatureOptions
from armillary.features.reader import ColumnReader
from armillary.parallel.block import Block


def catalogue(**columns):
    values = {name: np.asarray(column) for name, column in columns.items()}
    return xr.Dataset({k: (("row", f"{k}_element")[: v.ndim], v) for k, v in values.items()})


def joined(blocks):
    return Block.concatenate(blocks.reduce(lambda block: [block]))


def surveyed(X, beside=None, **keywords):
    options = _feature_options(keywords)
    return prepare_data(accept(X, **beside or {}), options, **keywords)


def reread(X, fitted, beside=None, **keywords):
    overrides = _feature_options(keywords)
    table = accept(X, **beside or {})
    return joined(read(table, fitted.features, overrides=overrides, **keywords))


def extracted(X, beside=None, **options):
    """Every row's features, in their own units."""
    return reread(X, surveyed(X, beside, **options), beside)


def _feature_options(keywords):
    names = [field.name for field in fields(FeatureOptions) if field.name in keywords]
    return FeatureOptions(**{name: keywords.pop(name) for name in names})


def evaluate(dataset, expression, missing=None):
    reader = ColumnReader(dataset, missing)
    units = {"units": reader.units(expression)}
    return xr.DataArray(reader.evaluate(expression), dims="row", attrs=units)


def select(dataset, where, missing=None):
    return xr.DataArray(ColumnReader(dataset, missing).select(where), dims="row")


def check_sentinels(dataset, expression, missing=None):
    ColumnReader(dataset, missing).read([expression]).check()
