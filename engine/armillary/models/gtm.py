"""The generative topographic map."""

import logging
import math
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import xarray as xr
from scipy.sparse import csr_array, vstack
from sklearn.utils.validation import check_is_fitted

from armillary import progress
from armillary.checks import takes
from armillary.errors import ArmillaryError
from armillary.estimators.base import Job, Trained
from armillary.estimators.checks import check_count, check_shape
from armillary.estimators.inputs import Input, accept
from armillary.estimators.training_data import TrainingData
from armillary.io.projections import attach
from armillary.kernels.dispatch import nearest, posterior, sum_rows
from armillary.kernels.mixture import Sums
from armillary.kernels.responsibilities import responsibilities
from armillary.models.geometry import Geometry
from armillary.models.manifold import Basis, ExpectationMaximization, Manifold
from armillary.models.maps import Map, geometry_in, shape_for
from armillary.models.unfolding import Unfolding
from armillary.options.models import MAX_BASIS, GTMOptions
from armillary.parallel.block import Block
from armillary.parallel.blocks import Blocks
from armillary.parallel.gpu import on_device
from armillary.stats.moments import Floats
from armillary.store import sparse
from armillary.store.columns import row_chunks

MIN_DEFAULT_BASIS, MAX_DEFAULT_BASIS = 64, 100  # of EM
UNFOLDED_BASIS, UNFOLDING_STEPS = 256, 30
MIN_ROWS = 5
STRIDE = 1.8  # when EM moves slowly, each step is lengthened by this factor
TILE_VALUES = 2**16  # of a temporary array that should stay in the processor's cache
SHORTEST_MEAN = 1e-6  # on a sphere, a shorter posterior mean has no direction
MIN_NODE_SPREAD = 0.25  # in scaled units; nodes that follow the data spread by about 1 or more
# Hierarchies and classifiers weigh maps by their densities, so they use the published methods.
PUBLISHED: dict[str, Any] = {"training": "em", "projection": "mean"}

log = logging.getLogger(__name__)


@takes(GTMOptions)
@dataclass(kw_only=True, eq=False, repr=False)
class GTM(Map):
    """A generative topographic map: a mixture of Gaussians whose centres lie on a smooth sheet.

    It is the probabilistic counterpart of a SOM. Each row gets a position on [−1, 1]² and a
    probability density. Missing values, measurement errors and limits are all used.

    Attributes
    ----------
    nodes_ : array of shape (n_nodes, n_features)
        Each node's feature values, in the input's units.
    latent_ : array of shape (n_nodes, n_axes)
        Each node's coordinates on the map.
    hits_ : array of shape (n_nodes,)
        The weight of the training rows at each node. Beyond a million rows, this and the scores
        are estimated from a sample, unless `n_passes` is given.
    variance_ : float
        The variance of the noise about a node, in scaled units.
    log_likelihood_ : float
        The mean log-likelihood of the training rows, in scaled units.

    References
    ----------
    Bishop, Svensén & Williams (1998). GTM: the generative topographic mapping. Neural Computation
    10, 215.

    Examples
    --------
    >>> import armillary as arm
    >>> import numpy as np
    >>> X = np.random.default_rng(0).normal(size=(200, 5))
    >>> gtm = arm.GTM(grid=(6, 6), max_iter=5).fit(X)
    >>> gtm.transform(X).shape
    (200, 2)
    >>> gtm.score_samples(X).shape
    (200,)
    """

    basis: tuple[int, int] | int | None = GTMOptions.basis
    basis_width: float = GTMOptions.basis_width
    regularization: float = GTMOptions.regularization
    training: str = GTMOptions.training
    projection: str = GTMOptions.projection

    _default_max_iter = 140
    _scores = ("log_likelihood",)
    _shortest_side = 2
    _adds_responsibilities = False  # true only of the copy that `project` makes

    @property
    def variance_(self) -> float:
        return self._unit**2 * float(self.parameters_.variance)

    def magnification(self) -> Floats:
        """Return the area in the data space that a unit of the map's area covers.

        Returns
        -------
        array of shape (n_nodes,)
            √det(JᵀJ) at each node. Large values mark gaps between clusters.
        """
        jacobians = self.parameters_.jacobians
        metric = jacobians @ jacobians.transpose(0, 2, 1)
        return self._unit**2 * np.sqrt(np.linalg.det(metric).clip(0))

    def responsibilities(self, X: Any, *, errors: Any = None, limits: Any = None) -> csr_array:
        """Return the posterior probability of each node for each row.

        Parameters
        ----------
        X, errors, limits
            The rows, as for `transform`. The result is in memory even if they are lazy.

        Returns
        -------
        scipy.sparse.csr_array of shape (n_rows, n_nodes)
            Probabilities below 10⁻⁶ of their row's largest are left out. A row that has no values
            is empty.

        Examples
        --------
        >>> import armillary as arm
        >>> sky = arm.simulate(rows=500)
        >>> arm.GTM(grid=(6, 6), max_iter=5).fit(sky).responsibilities(sky).shape
        (500, 36)
        """
        check_is_fitted(self)
        blocks = self._responsible(self._read(accept(X, errors=errors, limits=limits)))
        return vstack(list(blocks.in_order("Projecting")), "csr")

    def project(self, X: Any, *, responsibilities: bool = False, **reading: Any) -> xr.Dataset:
        """Return all of the model's results for each row, beside the table's own columns.

        Parameters
        ----------
        X, **reading
            The rows and how to read them, as for `SOM.project`.
        responsibilities : bool, default=False
            Add the matrix `responsibilities`, which is stored sparsely.

        Returns
        -------
        xarray.Dataset
            A projection, which is lazy if the table is. `armillary.write_projection` saves it.
        """
        model = copy(self)
        model._adds_responsibilities = responsibilities
        return super(GTM, model).project(X, **reading)

    def _projection(self, table: Input, blocks: Blocks[Any], reading: dict[str, Any]) -> xr.Dataset:
        placed = super()._projection(table, blocks, reading)
        if not self._adds_responsibilities:
            return placed
        like, dims = np.empty((0, len(self.latent_)), np.float32), ("row", "map_node")
        matrix = sparse.of_rows(self._responsible(blocks), like, row_chunks(placed), dims)
        matrix.attrs["description"] = "The posterior probability of each node"
        results = placed[placed.attrs["results"]].assign(responsibilities=matrix)
        return attach(results, table.dataset, self.to_dataset())

    def _responsible(self, blocks: Blocks[Block]) -> Blocks[csr_array]:
        scaled = blocks.map(partial(self.scaling_.apply, dtype=np.float64))
        return scaled.map(partial(responsibilities, mixture=self.parameters_.mixture))

    def sample(self, n_samples: int = 1, random_state: Any = None) -> tuple[Floats, Any]:
        """Draw random rows from the fitted density.

        Parameters
        ----------
        n_samples : int, default=1
            The number of rows.
        random_state : int or Generator, optional
            The random seed. By default, that of the model.

        Returns
        -------
        values : array of shape (n_samples, n_features)
            The rows, in the input's units.
        node : array of shape (n_samples,)
            The node that each row was drawn from.
        """
        check_is_fitted(self)
        check_count("n_samples", n_samples, 0)
        rng = np.random.default_rng(self._seed() if random_state is None else random_state)
        mixture = self.parameters_.mixture
        node = rng.integers(len(mixture.nodes), size=n_samples)
        values = rng.standard_normal((n_samples, len(self.features_)))
        n_tiles = 1 + values.size // TILE_VALUES
        for tile, homes in zip(*(np.array_split(a, n_tiles) for a in (values, node)), strict=True):
            if mixture.tangents is not None:
                frames, gain = mixture.tangents[homes], math.sqrt(mixture.alpha / mixture.across)
                along = (gain - 1) * np.einsum("nad,nd->na", frames, tile)
                tile += np.einsum("na,nad->nd", along, frames)
            tile *= math.sqrt(mixture.across * mixture.variance[0])
            tile += mixture.nodes.take(homes, 0)
            tile[:] = self._in_input_units(tile)
        return values, node

    @classmethod
    def from_dataset(cls, dataset: xr.Dataset) -> Self:
        """Return the fitted model that `to_dataset` described."""
        settings = {"training": "em"} | dataset.attrs["settings"]  # 0.2.0 had no other
        return super().from_dataset(dataset.assign_attrs(settings=settings))

    def check_settings(self) -> None:
        super().check_settings()
        if self._basis_is_grid:
            check_shape("--basis", self.basis, 2)
        else:
            check_count("--basis", self.basis, 4)
        if self.basis is not None and np.prod(self.basis, dtype=float) > MAX_BASIS:
            raise ArmillaryError(f"--basis is {self.basis}. The most is {MAX_BASIS:,} functions.")

    @property
    def _basis_is_grid(self) -> bool:
        return hasattr(self.basis, "__len__")

    def _default_steps(self, n_rows: int) -> int:
        return self._default_max_iter if self.training == "em" else UNFOLDING_STEPS

    def _n_basis(self, n_rows: int) -> int:
        if self.basis is not None:
            return int(np.prod(self.basis))
        if self.training == "unfolded":  # the blur keeps the sheet smooth
            return min(max(self._n_nodes(n_rows) // 3, 4), UNFOLDED_BASIS)
        supported = min(max(math.isqrt(n_rows), MIN_DEFAULT_BASIS), MAX_DEFAULT_BASIS)
        # With more, the sheet could pass through every row or node.
        return min(supported, max(self._n_nodes(n_rows) // 4, 4), max(n_rows // 6, 4))

    def _bytes_per_node(self, n_features: int) -> int:
        return 2 * super()._bytes_per_node(n_features) + 100 * self._n_basis(MAX_DEFAULT_BASIS**2)

    def _layouts(self, n_rows: int) -> tuple[Geometry, Geometry]:
        """Return the geometries of the nodes and of the basis functions' centres."""
        shape = shape_for(self._n_nodes(n_rows), 1) if self.grid is None else self.grid
        if self._basis_is_grid:
            centres: Any = self.basis
        else:
            rows = math.sqrt(self._n_basis(n_rows) * shape[0] / shape[1])
            centres = [max(round(rows * side / shape[0]), 2) for side in shape]
        return Geometry.grid(shape, normalized=True), Geometry.grid(centres, normalized=True)

    def _alpha(self, n_features: int) -> float:
        return 1.0

    def _learner(self, data: TrainingData, previous: Any) -> ExpectationMaximization:
        if data.n_usable < MIN_ROWS:
            raise ArmillaryError(
                f"A {type(self).__name__} needs at least {MIN_ROWS} rows, "
                f"and only {data.n_usable} can be used."
            )
        geometry, centres = self._layouts(data.n_usable)
        if previous is not None:  # a sphere stays turned as it was
            rotation = previous.geometry_.rotation
            geometry, centres = (replace(one, rotation=rotation) for one in (geometry, centres))
        basis = Basis.on(geometry, centres, self.basis_width)
        first = None
        if previous is not None:
            rescaling = np.mean((previous.scaling_.scale / data.scaling.scale) ** 2)
            variance = float(previous.parameters_.variance * rescaling)
            first = self._nodes_from(previous, geometry, data), variance
        alpha, has_errors = self._alpha(len(data.features)), data.sample.errors is not None
        values, prior = data.sample.values, self.regularization * data.prior_weight
        constant = np.flatnonzero(np.fmin.reduce(values) == np.fmax.reduce(values))
        idle = tuple(constant.tolist()) if len(constant) < len(data.features) else ()
        # Long steps would magnify a minibatch's noise. Unfolding takes them only when a SOM does.
        is_long = self.algorithm == "auto" or (self.algorithm, self.training) == ("batch", "em")
        stride = STRIDE if is_long else 1.0
        learner = ExpectationMaximization if self.training == "em" else Unfolding
        return learner(basis, alpha, prior, has_errors, first, idle, stride)

    def _train(self, job: Job) -> Trained:
        learner, finished = self._learner(job.data, job.previous), []
        if not isinstance(learner, Unfolding):
            return self._loop(learner, job)

        def scorer(manifold: Manifold) -> Any:
            sample = job.data.sample
            if self._takes_gpu(job.table) and not progress.current_client():
                sample = on_device(sample)  # the machine that drives a cluster may have no GPU
            finished.append(learner.finish(manifold, sample))
            return partial(sum_rows, mixture=finished[0].mixture)

        return self._loop(learner, job, scorer)._replace(parameters=finished[0])

    def _set_scores(self, scores: Sums) -> None:
        self.hits_, self.log_likelihood_ = scores.hits, float(scores.objective / scores.hits.sum())
        if np.linalg.norm(self.parameters_.nodes.std(0)) < MIN_NODE_SPREAD:
            log.warning(
                "The map has shrunk almost to a point, so its coordinates mean little. Check "
                "whether the errors are overstated or the regularization is too strong."
            )

    def _result_names(self) -> list[str]:
        on_sphere = ["confidence"] if self.geometry_.surface == "sphere" else []
        return ["coordinates", "node", "distance", "log_density", "entropy", *on_sphere]

    def _project_block(self, block: Block, wanted: list[str]) -> dict[str, Any]:
        if wanted == ["imputed"]:
            return self._imputed(block)
        mixture = self.parameters_.mixture
        results = posterior(block, mixture, self.latent_)._asdict()
        if self.projection in ("node", "triangle"):
            results |= nearest(block, mixture.unstretched)._asdict()
        node, mean = results["node"], results["mean"].astype(np.float64)
        if self.geometry_.surface == "sphere":
            results["confidence"] = length = np.sqrt(np.vecdot(mean, mean))
            mean /= np.maximum(length, SHORTEST_MEAN)[:, None]
            mean[length < SHORTEST_MEAN] = self.latent_[node[length < SHORTEST_MEAN]]
        if "coordinates" not in wanted:
            return results
        places = mean if self.projection == "mean" else self._coordinates(block, node)
        return results | {"coordinates": places}

    def _decode(self, places: Floats) -> Floats:
        places = self.geometry_.settle(places)
        basis, weights = self.parameters_.basis, self.parameters_.weights
        tiles = np.array_split(places, 1 + len(places) * len(weights) // TILE_VALUES)
        return self._in_input_units(np.concatenate([basis.at(tile) @ weights for tile in tiles]))

    def _parameters_dataset(self) -> xr.Dataset:
        manifold = self.parameters_
        dataset = (
            super()
            ._parameters_dataset()
            .assign(
                weights=(("function", "feature"), manifold.weights),
                centres=(("centre", "axis"), manifold.basis.centres),
                widths=("axis", manifold.basis.widths),
            )
        )
        return dataset.assign_attrs(variance=float(manifold.variance), alpha=float(manifold.alpha))

    @classmethod
    def _load_parameters(cls, dataset: xr.Dataset) -> Manifold:
        basis = Basis(geometry_in(dataset), dataset["centres"].values, dataset["widths"].values)
        variance, alpha = dataset.attrs["variance"], dataset.attrs["alpha"]
        return Manifold(basis, dataset["weights"].values, variance, alpha)
