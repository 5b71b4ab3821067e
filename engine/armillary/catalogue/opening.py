"""One way in for stores, table files and Python objects."""

import os
from pathlib import Path
from typing import Any

import xarray as xr

from armillary.catalogue import output
from armillary.catalogue.links import Link, mark
from armillary.catalogue.projection import read_projection
from armillary.catalogue.store import read_store, store_attrs


def open(source: Any, **options: Any) -> xr.Dataset:
    """Open a store of any kind, a table file or a Python table as a lazy Dataset.

    `options` say how to read a table file, as for `ingest`: `format`, `hdu` and so on.
    """
    if isinstance(source, xr.Dataset):
        return source
    if isinstance(source, str | os.PathLike) and is_store(source):
        dataset = _open_store(Path(source).expanduser())
        dataset.encoding["source"] = str(source)
        return dataset
    from armillary.catalogue.direct import open_table

    return open_table(source, **options)


def is_store(path: str | os.PathLike[str]) -> bool:
    """Whether an Armillary store lies there, once what a killed run had moved aside is back."""
    output.recover(path)
    return output.is_store(Path(path).expanduser())


def _open_store(path: Path) -> xr.Dataset:
    kind = store_attrs(path)["kind"]
    if kind == "projection":
        return read_projection(path, open)
    dataset = read_store(path)
    if kind == "catalogue":
        mark(dataset, Link(str(path.resolve()), dataset.attrs["id"], dataset.sizes["row"], {}))
    return dataset
