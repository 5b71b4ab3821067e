"""What SOM, GTM and PPS share: nodes that lie both on a latent surface and in the data space."""

import math
from abc import abstractmethod
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

import numpy as np
import xarray as xr
from sklearn.utils.validation import check_is_fitted

from armillary.errors import ArmillaryError
from armillary.estimators.checks import check_count, check_shape
from armillary.estimators.inputs import accept
from armillary.estimators.iterative import IterativeEstimator
from armillary.estimators.mixins import DecoderMixin, ScoreMixin
from armillary.estimators.new_data import read
from armillary.estimators.training_data import TrainingData
from armillary.features.adapt import as_values
from armillary.kernels.dispatch import posterior
from armillary.kernels.portable import closest_in_fans
from armillary.models.geometry import Geometry
from armillary.options.models import MapOptions
from armillary.parallel.block import Block
from armillary.stats.moments import Floats


@dataclass(kw_only=True, eq=False, repr=False)
class Map(DecoderMixin, ScoreMixin, IterativeEstimator):
    grid: tuple[int, int] | None = MapOptions.grid
    n_nodes: int | None = MapOptions.n_nodes

    _scores: ClassVar[tuple[str, ...]]  # fitted attributes, without their last underscore
    _shortest_side: ClassVar[int]

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None, **arrays: Any) -> Any:
        """Fit the map and return the same rows' nodes. The arguments are those of `fit`."""
        table = accept(X, sample_weight=sample_weight, **arrays)
        return self.fit(table).predict(table)

    @property
    def geometry_(self) -> Geometry:
        """The layout of the nodes on the map, with their neighbours."""
        return self.parameters_.geometry

    @property
    def latent_(self) -> Floats:
        """The nodes' coordinates on the map, with shape (n_nodes, n_axes)."""
        return self.geometry_.points

    @property
    def nodes_(self) -> Floats:
        """The nodes' feature values in the input's units, with shape (n_nodes, n_features)."""
        return self._in_input_units(self.parameters_.nodes)

    @property
    def scaled_nodes_(self) -> Floats:
        """The nodes' feature values after transforming, centring and scaling."""
        return self.parameters_.nodes

    def predict(self, X: Any, *, errors: Any = None, limits: Any = None) -> Any:
        """Return each row's node: the nearest for a SOM, and the most probable for a GTM or PPS.

        Parameters
        ----------
        X, errors, limits
            The rows, as for `transform`.

        Returns
        -------
        array of shape (n_rows,)
            An index into `nodes_`; −1 for a row that has no values.
        """
        return self._column("node", accept(X, errors=errors, limits=limits))

    def u_matrix(self) -> Floats:
        """Return each node's mean distance from its neighbours, in scaled units.

        Returns
        -------
        array of shape (n_nodes,)
            Ridges of large values are the borders between clusters.
        """
        check_is_fitted(self)
        edges, nodes = self.geometry_.edges, self.parameters_.nodes
        lengths = np.linalg.norm(nodes[edges[:, 0]] - nodes[edges[:, 1]], axis=1)
        return (
            self._unit * np.bincount(edges.ravel(), lengths.repeat(2)) / np.bincount(edges.ravel())
        )

    @abstractmethod
    def magnification(self) -> Floats:
        """Return the area in the data space that a unit of the map's area covers.

        Returns
        -------
        array of shape (n_nodes,)
        """

    def node_density(self) -> Floats:
        """Return the share of the training rows per unit of the map's area, at each node.

        Returns
        -------
        array of shape (n_nodes,)
            On a sphere, the unit of area is the steradian.
        """
        return self.hits_ / (self.hits_.sum() * self.geometry_.cell_area)

    def _imputed(self, block: Block) -> dict[str, Any]:
        nothing = np.empty((self.geometry_.n_nodes, 0))
        expected = posterior(block, self.parameters_.mixture, nothing, fill=True).expected
        # A row that has no values gets the mean of all nodes.
        return {"imputed": np.where(np.isnan(expected), self.parameters_.nodes.mean(0), expected)}

    def _at_nodes(self, node: Any) -> Floats:
        return np.vstack([self.latent_, np.full(self._n_features_out, np.nan)])[node]

    def _in_triangles(self, block: Block, node: Any) -> Floats:
        """Return the map position of the point nearest to each row on the faces at its node."""
        geometry, home = self.geometry_, np.maximum(node, 0)
        corners, shares = closest_in_fans(block, self.parameters_.mixture, home, geometry.fans)
        steps = np.einsum("nc,nca->na", shares, geometry.offsets(home[:, None], corners))
        return geometry.settle(self._at_nodes(node) + steps)

    @property
    def _n_features_out(self) -> int:
        return self.latent_.shape[1]

    def _surface_attrs(self) -> dict[str, Any]:
        extent = self.geometry_.extent
        return {"surface": self.geometry_.surface} | (
            {} if extent is None else {"extent": extent.tolist()}
        )

    def check_settings(self) -> None:
        super().check_settings()
        check_shape("--grid", self.grid, self._shortest_side)
        check_count("--nodes", self.n_nodes, max(self._shortest_side**2, 2))
        if self.grid is not None and self.n_nodes is not None:
            raise ArmillaryError("Give --grid or --nodes, not both.")
        if self.grid is not None and math.prod(self.grid) < 2:
            raise ArmillaryError("A map needs at least two nodes. Give a larger grid.")

    def _n_nodes(self, n_rows: int) -> int:
        if self.grid is not None:
            return math.prod(map(int, self.grid))
        return int(self.n_nodes or self._default_n_nodes(n_rows))

    @abstractmethod
    def _default_n_nodes(self, n_rows: int) -> int: ...

    def _inherited_settings(self, previous: Any) -> dict[str, Any]:
        inherited = super()._inherited_settings(previous)
        geometry = previous.geometry_
        if self.grid is None and self.n_nodes is None:
            return inherited | {
                "grid": geometry.shape,
                "n_nodes": None if geometry.shape else geometry.n_nodes,
            }
        return inherited | {"grid": self.grid, "n_nodes": self.n_nodes}

    def _nodes_from(self, previous: "Map", geometry: Geometry, data: TrainingData) -> Floats:
        """Return the scaled nodes from which a refit starts."""
        if previous.geometry_.surface != geometry.surface:
            raise ArmillaryError(
                f"A {geometry.surface} cannot start from a map on a {previous.geometry_.surface}."
            )
        return scaled(previous._values_at(geometry.points_on(previous.geometry_)), data)

    def _parameters_dataset(self) -> xr.Dataset:
        variables = {
            "nodes": (("node", "feature"), self.nodes_),
            "latent": (("node", "axis"), self.latent_),
            "hits": ("node", self.hits_),
        }
        geometry = asdict(self.geometry_)
        scores = {name: getattr(self, f"{name}_") for name in self._scores}
        attrs = {
            "geometry": geometry | {"shape": list(geometry["shape"] or ())},
            "scores": {
                name: None if math.isnan(score) else score for name, score in scores.items()
            },
        }
        return xr.Dataset(variables, attrs=attrs | self._surface_attrs())

    def _load_scores(self, dataset: xr.Dataset) -> None:
        self.hits_ = dataset["hits"].values
        for name in self._scores:
            score = dataset.attrs["scores"][name]
            setattr(self, f"{name}_", math.nan if score is None else score)


def geometry_in(dataset: xr.Dataset) -> Geometry:
    stored = dataset.attrs["geometry"]
    return Geometry(**stored | {"shape": tuple(stored["shape"]) or None})


def scaled(values: Floats, data: TrainingData) -> Floats:
    """Transform and scale values in the input's units, as a fit to `data` does."""
    blocks = list(read(accept(values), as_values(data.features)))
    return data.scaling.apply(Block.concatenate(blocks), np.float64).values


def shape_for(n_nodes: int, ratio: float, multiple: int = 1) -> tuple[int, int]:
    """Return rows and columns in about that ratio, with exactly `n_nodes` nodes if possible."""
    ideal = math.sqrt(n_nodes / ratio)
    nearby = range(multiple, math.isqrt(n_nodes) + 1, multiple)
    exact = [rows for rows in nearby if n_nodes % rows == 0 and 1 / 1.5 < rows / ideal < 1.5]
    rounded = multiple * max(round(ideal / multiple), 1)
    rows = min(exact, key=lambda rows: abs(rows - ideal), default=rounded)
    return rows, max(round(n_nodes / rows), 1)
