"""Which grids of hexagons to lay over a layout, and which of their bins to keep."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from armillary.errors import ArmillaryError
from armillary.estimators.checks import check_choice, check_count, check_number
from armillary.models.geometry import Floats
from armillary.models.lifted.honeycomb import BUFFER, Honeycomb, Pair
from armillary.models.lifted.lifting import BinSums, Lifted, Pruning

COARSEST, USUAL, FINEST, N_GRIDS = 5, 30, 200, 12


@dataclass(frozen=True)
class Binning:
    bins: int | None = None
    sweep: Sequence[int] | None = None
    buffer: float = BUFFER
    shift: Pair = (0, 0)
    centroids: str = "center"
    min_rows: int | None = None
    min_density: float = 0
    max_edge: float | None = None

    def __post_init__(self) -> None:
        for count in self.bins, *([] if self.sweep is None else self.sweep):
            check_count("The number of bins across", count, 2)
        check_count("min_rows", self.min_rows, 1)
        check_choice("centroids", self.centroids, ("center", "mean"))
        check_number("buffer", self.buffer, positive=False)
        check_number("min_density", self.min_density, positive=False)
        check_number("max_edge", self.max_edge)
        if not 0.05 <= self.buffer <= 0.2:
            raise ArmillaryError(f"buffer is {self.buffer}. Give a share from 0.05 to 0.2.")
        if np.shape(self.shift) != (2,) or not all(0 <= share < 1 for share in self.shift):
            raise ArmillaryError(f"shift is {self.shift}. Give two shares of a bin, from 0 to 1.")

    def counts(self, extent: Floats, n_rows: int) -> tuple[int, list[int]]:
        """Bins across, for the mesh and for the sweep. The finest grid has about a bin a row."""
        width, height = extent[1] - extent[0]
        n_bins = min(n_rows, FINEST**2 * max(height / width, 1) ** 0.5)
        finest = np.clip(math.sqrt(n_bins * width / max(height, width / FINEST)), COARSEST, FINEST)
        sweep = np.geomspace(COARSEST, int(finest), N_GRIDS) if self.sweep is None else self.sweep
        usual = int(np.clip(round(finest / 2), COARSEST, USUAL))
        return self.bins or usual, sorted({round(count) for count in sweep})

    def grid(self, extent: Floats, columns: int) -> Honeycomb:
        low, high = extent.tolist()
        return Honeycomb.over(low, high, int(columns), self.buffer, self.shift)

    def lift(self, grid: Honeycomb, sums: BinSums, min_rows: int) -> Lifted:
        pruning = Pruning(self.min_rows or min_rows, self.min_density, self.max_edge)
        return Lifted.of(grid, sums, pruning, self.centroids == "mean")
