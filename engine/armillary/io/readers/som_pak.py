"""SOM_PAK's data and codebook files, with the names that the SOM Toolbox adds on a `#n` line."""

import math
import os
from array import array
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from armillary.errors import ArmillaryError
from armillary.io.options import ReadOptions
from armillary.io.readers.arrays import matrix_catalogue
from armillary.io.readers.matrix import lines_of
from armillary.store.files import SourceFile, read_errors

MISSING = "x"


class SomPakCodebook(NamedTuple):
    """A map that was trained elsewhere."""

    nodes: NDArray[np.float64]  # (node, feature), row by row
    grid: tuple[int, int]  # rows, columns
    hexagonal: bool  # the odd rows, counting from 0, lie half a step to the right
    names: list[str] | None


class _Contents(NamedTuple):
    header: list[str]
    names: list[str] | None
    values: NDArray[np.float64]
    labels: list[str]


def read(source: SourceFile, options: ReadOptions) -> xr.Dataset:
    """Read the vectors as a matrix, and the words after each as the column `label`."""
    _, names, values, labels = _contents(source, options)
    rows = pd.DataFrame({"label": labels}) if any(labels) else None
    columns = pd.DataFrame({"component": names}) if names else None
    if options.transpose:
        return matrix_catalogue(values.T, columns, rows)
    return matrix_catalogue(values, rows, columns)


def read_codebook(path: str | os.PathLike[str]) -> SomPakCodebook:
    """Read a .cod file, whose first line is like `13 hexa 4 3 gaussian`."""
    source = SourceFile(os.fspath(path))
    with read_errors(source):
        header, names, nodes, _ = _contents(source, ReadOptions())
    if len(header) < 4 or header[1] not in ("rect", "hexa") or not "".join(header[2:4]).isdecimal():
        raise ArmillaryError(
            f"{source} is not a codebook: its first line should give the dimension, rect or hexa, "
            f"and the map's width and height, but is {' '.join(header)!r}."
        )
    columns, rows = map(int, header[2:4])
    if len(nodes) != rows * columns:
        raise ArmillaryError(
            f"{source} has {len(nodes):,} nodes, but its first line promises {columns} × {rows}."
        )
    if not (is_whole := np.isfinite(nodes).all(axis=1)).all():
        raise ArmillaryError(f"Node {is_whole.argmin() + 1:,} of {source} lacks a value.")
    return SomPakCodebook(nodes, (rows, columns), header[1] == "hexa", names)


def _contents(source: SourceFile, options: ReadOptions) -> _Contents:
    header: list[str] = []
    names, values, labels = None, array("d"), []
    for number, line in enumerate(lines_of(source, options), 1):
        words = line.split()
        if words[:1] == ["#n"]:
            names = words[1:]
        elif not words or words[0].startswith("#"):
            continue
        elif header:
            values.extend(_vector(words, int(header[0]), f"Line {number:,} of {source}"))
            labels.append(" ".join(words[int(header[0]) :]))
        elif words[0].isdecimal() and int(words[0]):
            header = words
        else:
            raise ArmillaryError(
                f"Line {number:,} of {source} should give the dimension, as in any SOM_PAK file."
            )
    if not labels:
        raise ArmillaryError(f"{source} holds no vectors.")
    if names and len(names) != int(header[0]):
        raise ArmillaryError(f"The #n line of {source} has {len(names)} names, not {header[0]}.")
    return _Contents(header, names, np.array(values).reshape(len(labels), -1), labels)


def _vector(words: list[str], dimension: int, place: str) -> list[float]:
    if len(words) < dimension:
        raise ArmillaryError(f"{place} has {len(words)} of its {dimension} values.")
    try:
        return [math.nan if word == MISSING else float(word) for word in words[:dimension]]
    except ValueError as error:
        raise ArmillaryError(
            f"{place} should start with {dimension} numbers, or x for a missing one: {error}."
        ) from error
