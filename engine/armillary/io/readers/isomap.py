"""What Tenenbaum's MATLAB Isomap returns: a struct of `coords` and `index`, beside `R`."""

from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from armillary.errors import ArmillaryError, preview


def result(cells: list[NDArray[Any]], index: Any, variances: Any, source: object) -> xr.Dataset:
    """A row for each that was embedded. `cells` holds a (dimension, row) matrix for each run."""
    numbers = np.ravel(index)
    # A dimension that exceeds the number of rows leaves its cell empty.
    runs = {at: cell for at, cell in enumerate(cells) if cell.size}
    if not runs or any(cell.shape[1:] != numbers.shape for cell in runs.values()):
        shapes = preview(" × ".join(map(str, cell.shape)) for cell in cells)
        raise ArmillaryError(
            f"In {source}, index lists {len(numbers):,} rows, so each of coords should be "
            f"d × {len(numbers):,}. They are {shapes or 'absent'}."
        )
    if not (np.all((numbers >= 1) & (numbers % 1 == 0)) and len({*numbers}) == len(numbers)):
        raise ArmillaryError(f"In {source}, index should hold distinct row numbers, from 1.")
    # Eigenvectors of negative eigenvalues give imaginary axes, which hold no distance.
    by_size = {len(cell): np.real(cell).T.astype(np.float64) for cell in runs.values()}
    shown = min((size for size in by_size if size > 1), default=1)
    columns = {f"isomap_{at}": ("row", axis) for at, axis in enumerate(by_size[max(by_size)].T, 1)}
    dataset = xr.Dataset({"index": ("row", numbers.astype(np.int64)), **columns})
    dataset["coordinates"] = ("row", "axis"), by_size[shown][:, :3]
    known = np.real(np.ravel(variances)) if np.size(variances) == len(cells) else None
    lines = [
        {"dimensions": len(cell), "residual_variance": float(known[at])}
        for at, cell in runs.items()
        if known is not None and np.isfinite(known[at])
    ]
    return dataset.assign_attrs(isomap=lines, results=["coordinates"])
