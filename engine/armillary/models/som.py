"""The self-organising map."""

import math
import os
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr
from scipy.spatial import KDTree

from armillary.checks import takes
from armillary.errors import ArmillaryError
from armillary.estimators.base import Job, Trained
from armillary.estimators.inputs import accept
from armillary.estimators.mixins import mean_score
from armillary.estimators.training_data import TrainingData
from armillary.kernels.dispatch import nearest, place
from armillary.kernels.portable import closest_on_faces
from armillary.models import draft
from armillary.models.geometry import ROW_HEIGHT, Geometry, shortest
from armillary.models.kohonen import (
    Codebook,
    FitStats,
    KohonenRule,
    fit_stats,
    is_topographic_error,
)
from armillary.models.maps import USUAL_NODES, Map, geometry_in, scaled, shape_for
from armillary.models.principal import Principal, principal
from armillary.options.models import SOMOptions
from armillary.parallel.block import Block
from armillary.parallel.threads import one_blas_thread
from armillary.stats.moments import Floats

MAX_DEFAULT_NODES = 4096
FEW_SAMPLES, NODES_PER_SAMPLE = 200, 10
LONGEST_DEFAULT_RATIO = 2.0
MIN_DEFAULT_SIGMA = 1.1
SIGMA_OF_REGRIDDING = 2.0
STRIDE = 1.7  # nodes lag behind a shrinking radius, and longer steps halve the iterations needed
MIN_STEPS, MAX_STEPS, STEPS_PER_DOUBLING = 14, 30, 3  # by the number of rows per node
MIN_DRAFTED_NODES = 256
MIN_STEPS_AT_A_SIZE, MAX_STEPS_AT_A_SIZE = 4, 18  # of a map with a draft, and of each draft


@takes(SOMOptions)
@dataclass(kw_only=True, eq=False, repr=False)
class SOM(Map):
    """A self-organising map, trained with the batch algorithm.

    A grid of nodes is fitted to the rows so that neighbouring nodes stand for similar rows. Missing
    values, measurement errors and limits are all used.

    Attributes
    ----------
    nodes_ : array of shape (n_nodes, n_features)
        Each node's feature values, in the input's units.
    latent_ : array of shape (n_nodes, n_axes)
        Each node's coordinates on the map.
    hits_ : array of shape (n_nodes,)
        The weight of the training rows at each node. Beyond a million rows, this and the scores
        are estimated from a sample, unless `n_passes` is given.
    quantization_error_ : float
        The mean distance from a training row to its nearest node.
    topographic_error_ : float
        The share of training rows whose two nearest nodes are not neighbours.

    References
    ----------
    Kohonen (1995). Self-Organizing Maps. Springer.

    Examples
    --------
    >>> import armillary as arm
    >>> catalogue = arm.simulate(rows=500)
    >>> som = arm.SOM(grid=(4, 5), max_iter=5).fit(catalogue)
    >>> som.latent_.shape
    (20, 2)
    >>> som.project(catalogue)["coordinates"].shape
    (500, 2)
    """

    lattice: str = SOMOptions.lattice
    toroidal: bool = SOMOptions.toroidal
    sigma_start: float | None = SOMOptions.sigma_start
    sigma_end: float | None = SOMOptions.sigma_end
    projection: str = SOMOptions.projection

    _default_max_iter = 40
    _rough_share = 0.6  # a wide neighbourhood pools many rows
    _scores = ("quantization_error", "topographic_error")
    _shortest_side = 1

    @classmethod
    def from_codebook(cls, codebook: Any, X: Any = None, **settings: Any) -> Self:
        """Make a fitted SOM from prototypes that were trained elsewhere, without changing them.

        Parameters
        ----------
        codebook : path, array or DataFrame
            A SOM_PAK file, an array of shape (rows, columns, n_features), or a table of shape
            (n_nodes, n_features) in row-major order. The last also needs the setting `grid`.
        X : array, DataFrame, Dataset or path, optional
            A table from which to read the features. Its rows give `hits_` and the errors.
        **settings
            Settings of the SOM. Distances are unscaled unless `scale` is given.

        Returns
        -------
        SOM
        """
        if isinstance(codebook, str | os.PathLike):
            from armillary.io.readers.som_pak import read_codebook

            found = read_codebook(codebook)
            lattice = "hexagonal" if found.hexagonal else "rectangular"
            settings = {"grid": found.grid, "lattice": lattice} | settings
            codebook = (
                pd.DataFrame(found.nodes, columns=found.names) if found.names else found.nodes
            )
        elif np.ndim(codebook) == 3:
            settings = {"grid": np.shape(codebook)[:2]} | settings
            codebook = np.reshape(codebook, (-1, np.shape(codebook)[2]))
        if X is not None and isinstance(codebook, pd.DataFrame):
            settings = {"features": list(codebook.columns)} | settings
        settings.setdefault("scale", "none")
        som = cls(**settings)
        som.check_settings()
        nodes = np.asarray(codebook, np.float64)
        if som.grid is None or nodes.ndim != 2 or len(nodes) != math.prod(som.grid):
            raise ArmillaryError(
                f"The codebook has the shape {nodes.shape}, and the grid is {som.grid}. "
                "Give grid=(rows, columns), and one line for each node."
            )
        if not np.isfinite(nodes).all():
            raise ArmillaryError(
                "The codebook has missing values. Every node needs all of its values."
            )

        table = accept(codebook if X is None else X)
        data = som._scan(table, som._seed())
        parameters = Codebook(som._geometry(som.grid), scaled(nodes, data), np.ones(nodes.shape[1]))
        som._set_fitted(data.features, data.scaling, parameters, [], som._settings())
        som._input_paths = table.paths
        unscored = FitStats(np.zeros(len(nodes)), math.nan, math.nan)
        som._set_scores(unscored if X is None else data.blocks.reduce(fit_stats, parameters))
        return som

    def quantization_error(self, X: Any, sample_weight: Any = None, **arrays: Any) -> float:
        """Return the mean distance from a row to its nearest node.

        Parameters
        ----------
        X, sample_weight, **arrays
            The rows, their weights, and their `errors` and `limits`, as for `score`.

        Returns
        -------
        float
        """
        return -self.score(X, sample_weight=sample_weight, **arrays)

    def topographic_error(self, X: Any, sample_weight: Any = None, **arrays: Any) -> float:
        """Return the share of rows whose two nearest nodes do not touch, even at a corner.

        Parameters
        ----------
        X, sample_weight, **arrays
            The rows, their weights, and their `errors` and `limits`, as for `score`.

        Returns
        -------
        float
        """
        table = accept(X, **arrays)
        return mean_score(self, self._column("torn", table), table, sample_weight)

    def magnification(self) -> Floats:
        """Return the area in the data space that a unit of the map's area covers.

        Returns
        -------
        array of shape (n_nodes,)
            The mean over the faces at each node. Large values mark gaps between clusters.
        """
        geometry, nodes = self.geometry_, self.parameters_.nodes
        corners = geometry.triangles
        a, b = (nodes[corners[:, i]] - nodes[corners[:, 0]] for i in (1, 2))
        areas = np.sqrt((np.vecdot(a, a) * np.vecdot(b, b) - np.vecdot(a, b) ** 2).clip(0))
        totals = np.bincount(corners.ravel(), areas.repeat(3), len(nodes))
        counts = np.maximum(np.bincount(corners.ravel(), minlength=len(nodes)), 1)
        return self._unit**2 * totals / counts / geometry.cell_area

    def check_settings(self) -> None:
        super().check_settings()
        if self._needs_even_rows and self.grid is not None and self.grid[0] % 2:
            raise ArmillaryError(
                f"A hexagonal torus closes only with an even number of rows, not {self.grid[0]}."
            )

    @property
    def _needs_even_rows(self) -> bool:
        return self.lattice == "hexagonal" and bool(self.toroidal)

    def _default_n_nodes(self, n_rows: int) -> int:
        usual = super()._default_n_nodes(n_rows)
        return min(max(round(5 * math.sqrt(n_rows)), usual), MAX_DEFAULT_NODES)

    def _shape_like(self, axes: Principal, n_rows: int) -> tuple[int, int]:
        first, second = np.sqrt(axes.variances[:2])
        ratio = first / max(second, first / LONGEST_DEFAULT_RATIO) if first else 1.0
        ratio = max(ratio * (ROW_HEIGHT if self.lattice == "hexagonal" else 1), 1)
        n_nodes = self._n_nodes(n_rows)
        if self.n_nodes is None and n_rows < min(len(axes.mean), FEW_SAMPLES):
            # Among so many features all rows are far apart, and unlike ones would share a node.
            n_nodes = min(NODES_PER_SAMPLE * n_rows, USUAL_NODES)
        return shape_for(n_nodes, ratio, 1 + self._needs_even_rows)

    def _geometry(self, shape: tuple[int, int]) -> Geometry:
        surface = "torus" if self.toroidal else "plane"
        return Geometry.grid(shape, surface, hexagonal=self.lattice == "hexagonal")

    def _inherited_settings(self, previous: Any) -> dict[str, Any]:
        # A wide neighbourhood would forget the map that it starts from.
        return super()._inherited_settings(previous) | {"sigma_start": self.sigma_start}

    def _learner(self, data: TrainingData, previous: Any, axes: Any = None) -> KohonenRule:
        axes = axes or principal(data.sample)
        shape = self._shape_like(axes, data.n_usable) if self.grid is None else self.grid
        geometry = self._geometry(shape)
        if previous is None:
            nodes = None if self.toroidal else axes.spanned(geometry.points)  # a plane cannot wrap
            widest = max(shape) / 4
        else:
            nodes = self._nodes_from(previous, geometry, data)
            widest = 0 if previous.geometry_ == geometry else SIGMA_OF_REGRIDDING
        last = self.sigma_end or max(MIN_DEFAULT_SIGMA, math.sqrt(geometry.n_nodes) / 32)
        first = self.sigma_start or max(widest, last)
        stride = STRIDE if self.algorithm == "auto" else 1.0
        return KohonenRule(geometry, first, last, nodes, stride)

    def _default_steps(self, n_rows: int) -> int:
        if self.algorithm != "auto":
            return super()._default_steps(n_rows)
        return min(MIN_STEPS + round(STEPS_PER_DOUBLING * self._doublings(n_rows)), MAX_STEPS)

    def _doublings(self, n_rows: int) -> float:
        return math.log2(max(n_rows / self._n_nodes(n_rows), 1))

    def _train(self, job: Job) -> Trained:
        chosen = job.previous, self.max_iter, self.sigma_start, self.sigma_end
        is_default = self.algorithm == "auto" and all(setting is None for setting in chosen)
        is_large = self._n_nodes(job.data.n_usable) >= MIN_DRAFTED_NODES
        if is_default and is_large and not self.toroidal:
            with one_blas_thread():
                learner, max_iter = self._after_draft(job.data)
        else:
            learner, max_iter = self._learner(job.data, job.previous), self.max_iter
        som = replace(self, max_iter=max_iter)
        return som._loop(learner, job, lambda codebook: partial(fit_stats, codebook))

    def _after_draft(self, data: TrainingData) -> tuple[KohonenRule, int | None]:
        """Return the rule that finishes a draft of the map, and the number of its steps."""
        rows, is_wide = data.sample, draft.is_wide(data.sample)
        axes = principal(rows, draft.N_COMPONENTS, n_iter=2) if is_wide else principal(rows)
        rule = self._learner(data, None, axes)
        # With up to three rows per node, the rows keep the places that a draft gives them.
        n_steps = round(STEPS_PER_DOUBLING * (self._doublings(data.n_usable) - 1.3))
        n_steps = min(n_steps, MAX_STEPS_AT_A_SIZE)
        enough = max(n_steps, MIN_STEPS_AT_A_SIZE)
        if is_wide:
            return draft.after_components(rule, rows, axes, enough), max(n_steps, 1)
        if draft.can_halve(rule):
            return draft.after_half_map(rule, rows, axes, enough), enough
        return rule, None

    def _set_scores(self, scores: FitStats) -> None:
        self.hits_, weight = scores.hits, float(scores.hits.sum()) or math.nan
        self.quantization_error_ = self._unit * scores.distance / weight
        self.topographic_error_ = scores.torn / weight

    def _result_names(self) -> list[str]:
        return ["coordinates", "node", "distance"]

    def _project_block(self, block: Block, wanted: list[str]) -> dict[str, Any]:
        if wanted == ["imputed"]:
            return self._imputed(block)
        if wanted == ["torn"]:
            found = nearest(block, self.parameters_.mixture)
            is_error = is_topographic_error(self.geometry_, found)
            return {"torn": np.where(found.node < 0, np.nan, is_error)}
        node, distance = place(block, self.parameters_.mixture)
        results = {"node": node, "distance": distance}
        if "coordinates" in wanted:
            results["coordinates"] = self._coordinates(block, node)
        return results

    def _decode(self, places: Floats) -> Floats:
        """Interpolate the prototypes over the faces of the grid."""
        geometry = self.geometry_
        places = geometry.settle(places)
        corner = np.asarray(geometry.extent)[:, 0]
        tree = KDTree(geometry.points - corner, boxsize=geometry.period)
        home, nodes = tree.query(places - corner)[1], self.parameters_.nodes
        fans, gaps = geometry.fans[home], shortest(places - geometry.points[home], geometry.period)
        sides = [geometry.offsets(home[:, None], fans[..., i]) for i in (0, 1)]
        face, *shares = closest_on_faces(np, gaps[:, None], 1.0, *sides)
        ends = zip(shares, fans[np.arange(len(home)), face].T, strict=True)
        shifts = sum(share[:, None] * (nodes[end] - nodes[home]) for share, end in ends)
        return self._in_input_units(nodes[home] + shifts)

    def _parameters_dataset(self) -> xr.Dataset:
        codebook = self.parameters_
        dataset = super()._parameters_dataset().assign_attrs(misfit=float(codebook.misfit))
        return dataset.assign(
            codebook=(("node", "feature"), codebook.nodes), floors=("feature", codebook.floors)
        )

    @classmethod
    def _load_parameters(cls, dataset: xr.Dataset) -> Codebook:
        nodes, floors = dataset["codebook"].values, dataset["floors"].values
        return Codebook(geometry_in(dataset), nodes, floors, dataset.attrs["misfit"])
