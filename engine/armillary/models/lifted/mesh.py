"""A lifted layout as a model, which places new rows on that layout."""

from dataclasses import asdict, dataclass
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import xarray as xr

from armillary.catalogue.block import Block
from armillary.errors import ArmillaryError
from armillary.estimators.base import Job, Trained
from armillary.estimators.inputs import Table, accept
from armillary.estimators.placing import Placer
from armillary.estimators.survey import Survey
from armillary.models.geometry import Floats
from armillary.models.lifted.honeycomb import Honeycomb
from armillary.models.lifted.lifting import Lifted, Values

_DIMENSIONS = {
    "bins": ("vertex",),
    "counts": ("vertex",),
    "places": ("vertex", "axis"),
    "vertices": ("vertex", "feature"),
    "edges": ("edge", "end"),
}


@dataclass(kw_only=True, eq=False, repr=False)
class LiftedMesh(Placer):
    """What `armillary.diagnose` makes of a layout. A row goes to its nearest vertex."""

    _uses: ClassVar = frozenset({"errors", "limits"})
    _n_features_out: ClassVar = 2

    def surveyed(self, table: Table) -> Survey:
        self.check_settings()
        return self._survey(table, self._seed())

    def holding(self, data: Survey, lifted: Lifted) -> Self:
        self._adopt(data.features, data.scaling, lifted, [], self._settings())
        return self

    @property
    def vertices_(self) -> Floats:
        """(vertex, feature), in the input's units."""
        return self.features_.untransform(self.scaling_.restore(self.parameters_.vertices))

    @property
    def bins_(self) -> pd.DataFrame:
        """A line for each vertex: its bin, its count of rows, and its place on the layout."""
        lifted = self.parameters_
        x, y = lifted.places.T
        return pd.DataFrame({"bin": lifted.bins, "rows": lifted.counts, "x": x, "y": y})

    @property
    def edges_(self) -> pd.DataFrame:
        """A line for each edge: its two bins, and its length among the data."""
        start, end = self.parameters_.bins[self.parameters_.edges].T
        lengths = self._unit * self.parameters_.lengths
        return pd.DataFrame({"start": start, "end": end, "length": lengths})

    def predict(self, X: Any, *, errors: Any = None, limits: Any = None) -> Any:
        """The bin of each row's nearest vertex; −1 for a row that holds nothing."""
        return self._column("bin", accept(X, errors=errors, limits=limits))

    def residuals(self, X: Any, *, errors: Any = None, limits: Any = None) -> Any:
        """(row, feature): each value less its nearest vertex's, unscaled."""
        return self._column("residuals", accept(X, errors=errors, limits=limits))

    def _train(self, job: Job) -> Trained:
        raise ArmillaryError("A mesh is lifted from a layout. Call armillary.diagnose(X, layout).")

    def _results(self) -> list[str]:
        return ["coordinates", "bin", "distance"]

    def _place(self, block: Block, wanted: list[str]) -> dict[str, Any]:
        lifted = self.parameters_
        vertex = lifted.nearest(block)
        results = {
            "coordinates": np.vstack([lifted.places, (np.nan, np.nan)])[vertex],
            "bin": np.append(lifted.bins, -1)[vertex],
            "distance": np.sqrt(lifted.misfit(Values.of(block), vertex)[:, 1]),
        }
        if "residuals" in wanted:
            gaps = (block.values - lifted.vertices[vertex]) * self.scaling_.scale
            beyond = False if block.limits is None else gaps * block.limits < 0
            results["residuals"] = np.where(beyond, 0, gaps)
        return results

    def _own_dataset(self) -> xr.Dataset:
        lifted = self.parameters_
        variables = {name: (dims, getattr(lifted, name)) for name, dims in _DIMENSIONS.items()}
        return xr.Dataset(variables, attrs={"grid": asdict(lifted.grid)})

    @classmethod
    def _parameters_in(cls, dataset: xr.Dataset) -> Lifted:
        grid = dataset.attrs["grid"]
        arrays = {name: dataset[name].values for name in _DIMENSIONS}
        return Lifted(Honeycomb(**grid | {"origin": tuple(grid["origin"])}), **arrays)
