"""One way in for stores, table files and Python objects."""

import os
from typing import Any

import xarray as xr

from armillary.catalogue.groups import address_of, has_store
from armillary.catalogue.links import Link, mark
from armillary.catalogue.output import recover
from armillary.catalogue.projection import read_projection
from armillary.catalogue.readers.source import without_secrets
from armillary.catalogue.store import read_store, store_attrs


def open(source: Any, **options: Any) -> xr.Dataset:
    """Open a store of any kind, a table file or a Python table as a lazy Dataset.

    A store or a file may lie at a URL.
    `options` say how to read a table file, as for `ingest`: `format`, `hdu` and so on.
    """
    if isinstance(source, xr.Dataset):
        return source
    if isinstance(source, str | os.PathLike) and is_store(source):
        dataset = _open_store(os.fspath(source))
        dataset.encoding["source"] = without_secrets(str(source))
        return dataset
    from armillary.catalogue.direct import open_table

    return open_table(source, **options)


def is_store(path: str | os.PathLike[str]) -> bool:
    """Whether an Armillary store lies there, once what a killed run had moved aside is back."""
    recover(path)
    return has_store(path)


def _open_store(path: str) -> xr.Dataset:
    kind = store_attrs(path)["kind"]
    if kind == "projection":
        return read_projection(path, open)
    dataset = read_store(path)
    if kind == "catalogue":
        address = without_secrets(address_of(path))
        mark(dataset, Link(address, dataset.attrs["id"], dataset.sizes["row"], {}))
    return dataset
