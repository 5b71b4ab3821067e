"""Isomap: coordinates that preserve the distances between rows along the data."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from sklearn.utils import Tags

from armillary.checks import takes
from armillary.errors import ArmillaryError, preview
from armillary.estimators.base import Estimator, Job, Trained
from armillary.estimators.checks import check_count, check_number
from armillary.estimators.inputs import Input, accept
from armillary.estimators.storage import Nested
from armillary.estimators.training_data import TrainingData
from armillary.models.isomap import geodesics, inputs
from armillary.models.isomap.geodesics import Euclidean, Near, Space, Tabulated, Triangulation
from armillary.models.isomap.inputs import Completion
from armillary.models.linear.em import distinct_rows
from armillary.options.models import IsomapOptions
from armillary.options.spelling import spell
from armillary.parallel.block import Block, weights_of
from armillary.parallel.blocks import Blocks
from armillary.parallel.threads import one_blas_thread
from armillary.stats.moments import Floats

MAX_EXACT_ROWS, DEFAULT_LANDMARKS = 2000, 400
DEFAULT_NEIGHBOURS = 10
MAX_PATHS = 10**8
RESIDUAL_AXES = 10
MAX_NEIGHBOURS_IN_RADIUS = 64  # through which a new row's paths may lead
TILE_ROWS = 4096
COMPLETION = Nested("ppca", unprefixed=("subspace", "feature", "factor"))

log = logging.getLogger(__name__)


class _Embedding(NamedTuple):
    """The result for one size of neighbourhood."""

    triangulation: Triangulation
    residual_variance: Floats  # (axis,)
    sizes: Any  # of the graph's components, before any bridging


@dataclass(frozen=True)
class IsomapParameters:
    space: Space
    triangulation: Triangulation
    completion: Completion | None  # None if rows are distances


@takes(IsomapOptions)
@dataclass(kw_only=True, eq=False, repr=False)
class Isomap(Estimator):
    """Isomap: classical scaling of the shortest paths through a graph of neighbouring rows.

    The graph joins a sample of the rows, the anchors. Any other row is projected by way of its
    nearest anchors, so the table may have any length.

    Attributes
    ----------
    residual_variance_ : DataFrame
        For each neighbourhood and number of dimensions, the share of the variance of the path
        lengths that the coordinates do not explain. Its elbow suggests the data's dimension.
    component_sizes_ : array
        The number of anchors in each connected component of the graph, largest first.

    References
    ----------
    Tenenbaum, de Silva & Langford (2000). A global geometric framework for nonlinear dimensionality
    reduction. Science 290, 2319.

    de Silva & Tenenbaum (2003). Global versus local methods in nonlinear dimensionality reduction.
    Advances in Neural Information Processing Systems 15.

    Examples
    --------
    >>> import armillary as arm
    >>> import numpy as np
    >>> X = np.random.default_rng(0).normal(size=(200, 5))
    >>> arm.Isomap(n_neighbors=10).fit_transform(X).shape
    (200, 2)
    """

    n_components: int = IsomapOptions.n_components
    n_neighbors: int | None = IsomapOptions.n_neighbors
    radius: float | None = IsomapOptions.radius
    compare: Sequence[float] = IsomapOptions.compare
    metric: str = IsomapOptions.metric
    n_anchors: int = IsomapOptions.n_anchors
    n_landmarks: int | None = IsomapOptions.n_landmarks
    bridge: bool = IsomapOptions.bridge
    scale: str = IsomapOptions.scale

    _uses: ClassVar = frozenset({"errors", "limits"})
    _tempers_errors = True

    def check_settings(self) -> None:
        super().check_settings()
        check_count("--landmarks", self.n_landmarks, self.n_components + 1)
        if self.n_neighbors and self.radius:
            raise ArmillaryError("Give the number of neighbours or their radius, not both.")
        if np.ndim(self.compare) != 1:
            raise ArmillaryError(f"compare is {self.compare!r}. Give a list, such as [5, 30].")
        for size in self.compare:
            check_number("compare", size)
            if not self.radius and size % 1:
                raise ArmillaryError(f"compare holds {size}. Give whole numbers of neighbours.")
        if self.metric == "precomputed" and (self.scale != "none" or self.transforms):
            raise ArmillaryError("Distances are taken as they are. Give no scale or transform.")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self.metric == "precomputed"
        return tags

    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None, **given: Any) -> Any:
        """Fit, and return the same rows' coordinates. The arguments are those of `fit`."""
        if self.metric == "precomputed":
            X = inputs.with_gaps(accept(X), own=True)
        return super().fit_transform(X, y, sample_weight, **given)

    def _scan(self, table: Input, seed: int) -> TrainingData:
        if self.metric == "precomputed":
            inputs.check_size(table.n_rows)
            table = inputs.with_gaps(table, own=True)
        return super()._scan(table, seed)

    def _read(self, table: Input, **reading: Any) -> Blocks[Block]:
        are_distances = self.parameters_.completion is None
        return super()._read(inputs.with_gaps(table) if are_distances else table, **reading)

    def _train(self, job: Job) -> Trained:
        unit = job.data.scaling.scale[0] if self.scale == "none" else 1.0
        own = self.radius or self.n_neighbors or DEFAULT_NEIGHBOURS
        lines = []
        with one_blas_thread():
            space, weights, completion = self._anchors(job)
            for size in [*sorted({*self.compare} - {own}), own]:
                found = self._embed(space, weights, size, unit, job.seed)
                share = 1.0 if self.bridge else found.sizes[0] / found.sizes.sum()
                lines += [(size, d, v, share) for d, v in enumerate(found.residual_variance, 1)]
        if len(found.sizes) > 1:
            remedy = "The largest is embedded, and other rows get no coordinates. Choose a "
            remedy += "larger neighbourhood, or join them with --bridge."
            log.warning(
                spell(
                    f"The graph of neighbours has {len(found.sizes):,} components, of "
                    f"{preview((f'{size:,}' for size in found.sizes), 6)} distinct rows. "
                    + ("They were joined by their shortest links." if self.bridge else remedy)
                )
            )
        whole = found.triangulation
        wanted = replace(whole, projector=whole.projector[:, : self.n_components].copy())
        space = Tabulated(np.empty((0, 0))) if completion is None else space
        return Trained(
            IsomapParameters(space, wanted, completion), (), (sorted(lines), found.sizes)
        )

    def _anchors(self, job: Job) -> tuple[Space, Floats, Completion | None]:
        """Return the anchors. Identical rows become one anchor, with their total weight."""
        if self.metric == "precomputed":
            matrix = inputs.distance_matrix(job.data, job.table.name)
            weights = weights_of(matrix)
            return Tabulated(matrix.values), weights, None
        sample = job.data.sample[: self.n_anchors]
        completion = Completion.of(sample, np.random.default_rng(job.seed))
        points, which = distinct_rows(completion.rows(sample))
        return Euclidean(points), np.bincount(which, sample.weights).astype(float), completion

    def _embed(self, space: Space, weights: Any, size: float, unit: float, seed: int) -> _Embedding:
        graph = geodesics.neighbour_graph(space, int(size), self.radius and size / unit)
        labels, sizes = geodesics.components(graph)
        if self.bridge:
            graph, labels = geodesics.bridged(graph, space), 0 * labels
        members = np.random.default_rng(seed).permutation(np.flatnonzero(labels == 0))
        if len(members) < 2:
            raise ArmillaryError(f"No two distinct rows lie within {size:g}. Give a larger radius.")
        usual = len(members) if len(members) <= MAX_EXACT_ROWS else DEFAULT_LANDMARKS
        landmarks = members[: self.n_landmarks or max(usual, 4 * self.n_components)]
        if len(landmarks) * len(labels) > MAX_PATHS:
            raise ArmillaryError(
                f"{len(landmarks):,} landmarks among {len(labels):,} anchors need more than "
                f"{MAX_PATHS:,} paths. Choose fewer of either."
            )
        paths = geodesics.shortest_paths(graph, landmarks)
        found = Triangulation.of(paths, landmarks, weights, max(self.n_components, RESIDUAL_AXES))
        return _Embedding(found, found.residual_variance(members, landmarks, weights), sizes)

    def _set_scores(self, scores: Any) -> None:
        lines, self.component_sizes_ = scores
        names = ["radius" if self.radius else "neighbors", "dimensions", "residual_variance"]
        self.residual_variance_ = pd.DataFrame(lines, columns=[*names, "embedded_share"])

    def _load_scores(self, dataset: xr.Dataset) -> None:
        self.residual_variance_ = pd.DataFrame(dataset.attrs["residual_variance"])
        self.component_sizes_ = dataset["component_sizes"].values

    @property
    def _n_features_out(self) -> int:
        return self.parameters_.triangulation.projector.shape[1]

    def _result_names(self) -> list[str]:
        return ["coordinates", "distance"]

    def _project_block(self, block: Block, wanted: list[str]) -> dict[str, Any]:
        triangulation, completion = self.parameters_.triangulation, self.parameters_.completion
        if completion is None and (block.errors is not None or block.limits is not None):
            raise ArmillaryError(inputs.NO_ERRORS)
        places = np.full((len(block), self._n_features_out), np.nan)
        nearest = np.full(len(block), np.nan)
        rows = np.flatnonzero(~np.isnan(block.values).all(axis=1))
        for some in (rows[start : start + TILE_ROWS] for start in range(0, len(rows), TILE_ROWS)):
            near = self._near(block[some])
            places[some], nearest[some] = triangulation.place(near), near.distances[:, 0]
        return {"coordinates": self._unit * places, "distance": nearest}

    def _near(self, block: Block) -> Near:
        space, completion = self.parameters_.space, self.parameters_.completion
        if completion is None:
            rows = block.values + self.scaling_.center / self._unit
        else:
            rows = completion.rows(block)
        if not (radius := self.settings_["radius"]):
            return space.near(rows, self.settings_["n_neighbors"] or DEFAULT_NEIGHBOURS)
        near = space.near(rows, MAX_NEIGHBOURS_IN_RADIUS)
        further = near.distances[:, 1:]  # the nearest leads into the graph, however far it lies
        further[further > radius / self._unit] = np.inf
        return near

    def _parameters_dataset(self) -> xr.Dataset:
        parameters = self.parameters_
        variables = {
            name: (dims, getattr(parameters.triangulation, name))
            for name, dims in _TRIANGULATION.items()
        }
        variables["component_sizes"] = ("component",), self.component_sizes_
        table = self.residual_variance_.to_dict("records")
        dataset = xr.Dataset(variables, attrs={"residual_variance": table})
        if parameters.completion is None:
            return dataset
        dataset["anchors"] = ("anchor", "feature"), parameters.space.points
        return COMPLETION.store(parameters.completion.to_dataset(), dataset)

    @classmethod
    def _load_parameters(cls, dataset: xr.Dataset) -> IsomapParameters:
        found = Triangulation(**{name: dataset[name].values for name in _TRIANGULATION})
        if "anchors" not in dataset:
            return IsomapParameters(Tabulated(np.empty((0, 0))), found, None)
        completion = Completion.from_dataset(COMPLETION.load(dataset))
        return IsomapParameters(Euclidean(dataset["anchors"].values), found, completion)


_TRIANGULATION = {
    "geodesics": ("anchor", "landmark"),
    "squares": ("landmark",),
    "projector": ("landmark", "axis"),
}
