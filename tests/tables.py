"""Catalogues as plain Python values, for comparing with what a test wrote."""

import numpy as np

from armillary.store.columns import visible


def contents(dataset):
    """Each column as a list, with None for a null."""
    dataset = dataset.compute()
    columns = {}
    for name in visible(dataset):
        values, mask = dataset[name].values, dataset[name].attrs.get("mask")
        nulls = dataset[mask].values if mask else values != values
        columns[name] = np.ma.array(values, mask=nulls).tolist()
    return columns
