"""A distribution for each row, in the HDF5 layout that `qp.read` opens.

A variable is a parameter of the distributions if it has an attribute `qp`, such as
`{"pdf_name": "mixmod", "parameter": "means"}`. Further keys, such as a histogram's `bins`, go into
qp's metadata. All other columns are qp's ancillary data.
"""

from pathlib import Path
from typing import Any

import h5py
import numpy as np

from armillary.errors import ArmillaryError, preview
from armillary.io.writers import OutputColumn, OutputTable
from armillary.io.writers.hdf5 import key_of, write_columns

PARAMETERS = {"hist": {"pdfs"}, "mixmod": {"means", "stds", "weights"}}


def write(table: OutputTable, path: Path) -> int:
    meta, parameters = _distributions(table.columns)
    keys = {name: f"ancil/{key_of(name)}" for name in table.schema.names}
    keys |= {name: f"data/{parameter}" for parameter, name in parameters.items()}
    with h5py.File(path, "w") as file:
        for key, value in (meta | {"pdf_version": 0}).items():
            file[f"meta/{key}"] = np.array([value.encode() if isinstance(value, str) else value])
        return write_columns(table, file, keys)


def _distributions(columns: tuple[OutputColumn, ...]) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the first distribution's metadata, and the column of each of its parameters."""
    marked = [column for column in columns if column.qp and not column.parts]
    if not marked:
        raise ArmillaryError(
            "A .qp.hdf5 file holds distributions, and these rows have none. They come from "
            "`armillary regress`, or `armillary compare --write replicas`. For a table, end the "
            "name in .hdf5 alone."
        )
    meta = {key: value for key, value in marked[0].qp.items() if key != "parameter"}
    same = [column for column in marked if column.qp["pdf_name"] == meta["pdf_name"]]
    parameters = {column.qp["parameter"]: column.name for column in reversed(same)}
    if lacking := PARAMETERS[meta["pdf_name"]] - set(parameters):
        raise ArmillaryError(
            f"The distributions lack their {preview(sorted(lacking))}. Do not --exclude those."
        )
    return meta, parameters
