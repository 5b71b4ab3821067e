"""What SOM, GTM and PPS share: nodes that lie both on a latent surface and in the data space."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from copy import copy
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar, cast

import numpy as np
import pandas as pd
import xarray as xr
from sklearn.utils.validation import check_is_fitted

from armillary.checks import check_options
from armillary.errors import ArmillaryError
from armillary.estimators.base import Job, Trained
from armillary.estimators.checks import check_count, check_shape
from armillary.estimators.inputs import Input, accept
from armillary.estimators.iterative import IterativeEstimator
from armillary.estimators.mixins import DecoderMixin, ScoreMixin
from armillary.estimators.new_data import read
from armillary.estimators.training_data import TrainingData
from armillary.features.adapt import as_values
from armillary.kernels.ahead import compile_ahead
from armillary.kernels.charts import local_places
from armillary.kernels.dispatch import nearest, posterior
from armillary.kernels.portable import closest_in_fans
from armillary.models import quality
from armillary.models.geometry import Geometry
from armillary.models.quality import Quality
from armillary.options.models import MapOptions
from armillary.parallel.block import Block, weights_of
from armillary.parallel.threads import one_blas_thread
from armillary.stats.moments import Floats

HELD_OUT_SHARE, MIN_ROWS_TO_COMPARE = 0.2, 50
REFIT_SAMPLES = 5  # the most rows for a second fit, in multiples of the quality's sample
USUAL_NODES, ROWS_PER_NODE = 1024, 2
LISTED = "shape", "rotation"  # the fields of a geometry that are stored as lists


@dataclass(kw_only=True, eq=False, repr=False)
class Map(DecoderMixin, ScoreMixin, IterativeEstimator):
    grid: tuple[int, int] | None = MapOptions.grid
    n_nodes: int | None = MapOptions.n_nodes
    n_passes: int | None = MapOptions.n_passes

    _scores: ClassVar[tuple[str, ...]]  # fitted attributes, without their last underscore
    _shortest_side: ClassVar[int]
    _quality = cast(Quality | None, None)
    _sample = cast(tuple[TrainingData, int] | None, None)  # the rows and seed for a second fit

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

    @property
    def quality_(self) -> Quality | None:
        """How well the map shows its rows. None for one that was saved by 0.2.0 or earlier.

        The first use fits a second map to at most 20,000 rows, to judge it on held-out ones.
        `save` and `project` never wait for that: until then they record the neighbours that the
        rows of the fit keep, and say so.
        """
        check_is_fitted(self)
        if self._sample and (found := self._quality_so_far()):
            with suppress(ArmillaryError):  # too few rows are left, so the figure is not held out
                self._quality = replace(found, **self._held_out(*self._sample))
            self._sample = None
        return self._quality_so_far()

    def _quality_so_far(self) -> Quality | None:
        if self._sample and not self._quality:
            self._quality = self._measure(self._sample[0].sample)
        found = self._quality
        if found and self._settings().get("projection") != self.settings_.get("projection"):
            return replace(found, neighbors_kept=None)  # rows now lie elsewhere
        return found

    def compare_sizes(
        self, X: Any, n_nodes: Sequence[int], sample_weight: Any = None, **arrays: Any
    ) -> pd.DataFrame:
        """Fit maps of several sizes to a sample, and judge each on rows that it has not seen.

        The table is read once, and this estimator is left as it is.

        Parameters
        ----------
        X, sample_weight, **arrays
            The rows, their weights, and their `errors` and `limits`, as for `fit`.
        n_nodes : sequence of int
            The numbers of nodes to try.

        Returns
        -------
        pandas.DataFrame
            A line for each size. `median_score` is the median of `score_samples` over the held-out
            rows, which an outlier cannot swing as it does the mean. `neighbors_kept` and `folded`
            are as in `quality_`, both for the held-out rows. `empty_nodes` is a count.
        """
        if not len(n_nodes):
            raise ArmillaryError("Give at least one number of nodes to compare.")
        unsized = replace(self, grid=None) if self.grid else self
        trials = [replace(unsized, n_nodes=size) for size in sorted(set(n_nodes))]
        for trial in trials:
            trial.check_settings()
        table, seed = accept(X, sample_weight=sample_weight, **arrays), self._seed()
        data = trials[-1]._scan(table, seed)
        job, n_held = _hold_out(table, data, seed)
        return pd.DataFrame(trial._trial(job, data.sample, n_held) for trial in trials)

    def _held_out(self, data: TrainingData, seed: int) -> dict[str, Any]:
        """Fit a map of this size and these settings to most of a sample, and judge the rest."""
        job, n_held = _hold_out(accept(data.sample.values), data, seed)
        twin = copy(self)
        twin.__dict__.update(self.settings_ | self._chosen_settings(data.n_usable))
        twin.gpu = False  # the fit's GPU may be out of reach by now
        twin.parameters_ = twin._train(job).parameters
        kept = twin._measure(data.sample, n_held).neighbors_kept
        return {"neighbors_kept": kept, "n_held_out": n_held, "n_refitted": job.data.n_usable}

    def _chosen_settings(self, n_rows: int) -> dict[str, Any]:
        """Return the settings that followed from the rows of the fit, for a second fit to fewer."""
        return _size_settings(self.geometry_)

    def _trial(self, job: Job, rows: Block, n_held: int) -> dict[str, Any]:
        """Fit the job, and judge the map on the first `n_held` of `rows`, which the job lacks."""
        self._set_trained(job, self._train(job), self._settings())
        self.gpu = False  # for the few held-out rows, since a cluster's driver may have no GPU
        found, held = self._measure(rows, n_held), rows[:n_held]
        errors = None if held.errors is None else held.errors * self.scaling_.scale
        unscaled = replace(held, values=self.scaling_.restore(held.values), errors=errors)
        has_density = "log_density" in self._result_names()
        name, sign = ("log_density", 1) if has_density else ("distance", -1)
        scores = sign * self._results_for([name], unscaled)[name]
        median = np.quantile(scores, 0.5, weights=weights_of(held), method="inverted_cdf")
        return {
            "nodes": found.n_nodes,
            "median_score": float(median),
            "neighbors_kept": found.neighbors_kept,
            "folded": found.folded,
            "empty_nodes": found.empty_nodes,
        }

    def _scan(self, table: Input, seed: int) -> TrainingData:
        compile_ahead()
        return super()._scan(table, seed)

    def _set_trained(self, job: Job, trained: Trained, settings: dict[str, Any]) -> None:
        super()._set_trained(job, trained, settings)
        rows = job.data.sample[: REFIT_SAMPLES * quality.sample_size(len(self.features_))]
        if job.previous is not None:  # that map may have seen any row, so none can be held out
            self._quality, self._sample = self._measure(rows), None
            return
        # Without these parts, the model holds no reference to the table.
        dropped: dict[str, Any] = dict.fromkeys(["blocks", "scanner", "parts", "schema", "pool"])
        data = replace(job.data, sample=rows.converted(np.copy), **dropped)
        self._quality, self._sample = None, (data, job.seed)

    def _measure(self, rows: Block, n_held: int | None = None) -> Quality:
        """Measure the map on scaled rows. With `n_held`, it is judged only on the first so many."""
        rows = rows[: max(quality.sample_size(len(self.features_)), n_held or 0)]
        model, names, weights = copy(self), self.features_.names, weights_of(rows)
        model.__dict__.update(self.settings_)  # whatever was set since the fit
        block = replace(rows, values=rows.values.astype(np.float64), weights=None)
        if block.errors is not None:
            block = replace(block, errors=block.errors.astype(np.float64))
        with one_blas_thread():
            found = model._project_block(block, ["coordinates", "node"])
            on_map = quality.map_neighbors(found["coordinates"], self.geometry_.period)
            kept = quality.neighbors_kept(rows, on_map[:n_held][: quality.TESTED_ROWS])
        if (folded := self._folded(block[: n_held or len(block)])) is not None:
            folded = round(float(np.average(folded, weights=weights[:n_held])), 4)
        predicted, by_feature = quality.explained(rows, on_map)
        explained = dict(zip(names, by_feature.tolist(), strict=True))
        shares, brightness = quality.variance_shares(predicted, rows.weights)
        # The hits of a GTM are sums of responsibilities, which are never quite 0.
        is_empty = self.hits_ < weights.min() / 2
        is_empty[found["node"]] = False
        return Quality(
            n_rows=len(rows),
            n_neighbors=on_map.shape[1],
            neighbors_kept=round(kept, 4),
            folded=folded,
            empty_nodes=int(is_empty.sum()),
            n_nodes=len(is_empty),
            explained={name: round(share, 4) for name, share in explained.items() if share >= 0},
            leading_feature=names[shares.argmax()],
            leading_share=round(float(shares.max()), 4),
            brightness_share=round(brightness, 4),
        )

    def _folded(self, block: Block) -> Any:
        """Return whether each row lies in a fold, or None for a map that cannot have any."""
        found = nearest(block, self.parameters_.mixture.unstretched)
        return quality.is_folded(self.geometry_, found.node, found.runner_up)

    def _imputed(self, block: Block) -> dict[str, Any]:
        nothing = np.empty((self.geometry_.n_nodes, 0))
        expected = posterior(block, self.parameters_.mixture, nothing, fill=True).expected
        # A row that has no values gets the mean of all nodes.
        return {"imputed": np.where(np.isnan(expected), self.parameters_.nodes.mean(0), expected)}

    def _at_nodes(self, node: Any) -> Floats:
        return np.vstack([self.latent_, np.full(self._n_features_out, np.nan)])[node]

    def _coordinates(self: Any, block: Block, node: Any) -> Floats:
        """Place rows at or around their nodes, by a `projection` that may be newer than the fit."""
        check_options(self.option_group, {"projection": self.projection})
        if self.projection == "triangle":
            return self._in_triangles(block, node)
        if self.projection != "local":
            return self._at_nodes(node)
        mixture, charts = self.parameters_.mixture, self.parameters_.charts
        return self.geometry_.confine(local_places(block, mixture, node, charts))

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

    def _default_n_nodes(self, n_rows: int) -> int:
        return min(max(n_rows // ROWS_PER_NODE, round(5 * math.sqrt(n_rows)), 4), USUAL_NODES)

    def _inherited_settings(self, previous: Any) -> dict[str, Any]:
        inherited = super()._inherited_settings(previous)
        if self.grid is None and self.n_nodes is None:
            return inherited | _size_settings(previous.geometry_)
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
            "geometry": geometry
            | {key: list(geometry[key] or ()) for key in LISTED if key in geometry},
            "scores": {
                name: None if math.isnan(score) else score for name, score in scores.items()
            },
        }
        if found := self._quality_so_far():
            attrs["quality"] = asdict(found)
        return xr.Dataset(variables, attrs=attrs | self._surface_attrs())

    def _load_scores(self, dataset: xr.Dataset) -> None:
        self.hits_ = dataset["hits"].values
        self._quality = Quality(**dataset.attrs["quality"]) if "quality" in dataset.attrs else None
        for name in self._scores:
            score = dataset.attrs["scores"][name]
            setattr(self, f"{name}_", math.nan if score is None else score)


def _size_settings(geometry: Geometry) -> dict[str, Any]:
    return {"grid": geometry.shape, "n_nodes": None if geometry.shape else geometry.n_nodes}


def _hold_out(table: Input, data: TrainingData, seed: int) -> tuple[Job, int]:
    """Return a job for the sample without its first rows, and the number of those."""
    if len(rows := data.sample) < MIN_ROWS_TO_COMPARE:
        raise ArmillaryError(
            f"Comparing sizes takes at least {MIN_ROWS_TO_COMPARE} rows, and {table.name} has "
            f"{len(rows)} that can be used."
        )
    # Rows of the fit would flatter the map even as neighbours, so a whole sample is best held out.
    most = max(quality.sample_size(len(data.features)), quality.TESTED_ROWS)
    n_held = min(int(HELD_OUT_SHARE * len(rows)), most)
    return Job(table, data.only(rows[n_held:]), seed, None, None), n_held


def geometry_in(dataset: xr.Dataset) -> Geometry:
    stored = dataset.attrs["geometry"]
    tuples: dict[str, Any] = {key: tuple(stored.get(key, ())) or None for key in LISTED}
    return Geometry(**stored | tuples)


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
