"""Negentropy clustering of a map's nodes."""

import math
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from sklearn.base import ClusterMixin, clone
from sklearn.utils.validation import check_is_fitted

from armillary.checks import check_options, takes
from armillary.errors import ArmillaryError
from armillary.estimators.checks import check_choice
from armillary.estimators.inputs import Input, accept
from armillary.estimators.new_data import reader, row_weights
from armillary.estimators.wrapper import Wrapper
from armillary.features.projected import Adaptation, reading_of
from armillary.io.projections import catalogue_of
from armillary.models.linear.reduced import Reduced
from armillary.models.linear.spectrum import Spectrum
from armillary.models.maps import Map
from armillary.models.nec.cut import build_tree
from armillary.models.nec.linkage import CONNECTABLE
from armillary.models.nec.modularity import MIN_GRAPH_ROWS, MODULARITY, modularity_tree
from armillary.models.nec.node_moments import (
    MAX_AXES,
    Groups,
    NodeMoments,
    axes_of,
    n_axes_for,
    node_moments,
    row_spectrum,
    score_moments,
)
from armillary.models.nec.tree import (
    ClusterTree,
    check_cut,
    is_projected_by,
    row_labels,
    with_clusters,
)
from armillary.models.som import SOM
from armillary.options.models import NECOptions
from armillary.parallel.block import Block
from armillary.parallel.blocks import Blocks, Part
from armillary.parallel.gpu import on_device
from armillary.parallel.threads import one_blas_thread
from armillary.stats.moments import Floats
from armillary.store.atomic import PathLike

NODE = "<node>"  # the key of the rows' stored nodes. No column has such a name


@takes(NECOptions)
@dataclass(eq=False, repr=False)
class NEC(ClusterMixin, Wrapper):
    """Negentropy clustering: merges a map's nodes into roughly Gaussian clusters.

    Two groups merge early if their union looks Gaussian along Fisher's direction. The result is a
    tree that can be cut at any level without reading the rows again.
    `fit` also accepts a projection. `method="modularity"`, which is the default of `cluster`,
    finds only separate groups, and keeps rare ones better.

    Parameters
    ----------
    model : SOM, GTM, PPS or Reduced, optional
        The map whose nodes are clustered; by default a SOM. A fitted one is used as it is, and an
        unfitted one is cloned and fitted.

    Attributes
    ----------
    model_ : SOM, GTM, PPS or Reduced
        The fitted model.
    tree_ : ClusterTree
        All merges. `tree_.cut` gives the nodes' clusters at any level.
    node_labels_ : array of shape (n_nodes,)
        Each node's cluster.
    n_clusters_ : int
        The number of clusters.
    labels_ : array of shape (n_rows,)
        Each row's cluster. It is set only by a fit to an array or a frame in memory.

    References
    ----------
    Ciaramella et al. (2005). NEC: a hierarchical agglomerative clustering based on Fisher and
    negentropy information.

    Examples
    --------
    >>> import armillary as arm
    >>> from sklearn.datasets import make_blobs
    >>> X, y = make_blobs(300, n_features=5, centers=3, random_state=0)
    >>> nec = arm.NEC(arm.SOM(grid=(6, 6))).fit(X)
    >>> nec.n_clusters_
    3
    >>> nec.cut(2).n_clusters_
    2
    """

    model: Map | Reduced | None = None
    n_clusters: int | None = NECOptions.n_clusters
    threshold: float | None = NECOptions.threshold
    method: str = NECOptions.method
    connected: bool = NECOptions.connected
    resolution: float | None = NECOptions.resolution

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None, **arrays: Any) -> Any:
        """Fit, and return the same rows' clusters. The arguments are those of `fit`."""
        self.fit(X, y, sample_weight, **arrays)
        return self.labels_ if hasattr(self, "labels_") else self.predict(X, **arrays)

    @property
    def map_(self) -> Map:
        return _map_in(self.model_)

    @property
    def node_labels_(self) -> NDArray[np.int32]:
        return self.tree_.cut()

    @property
    def n_clusters_(self) -> int:
        return self.tree_.n_clusters

    def predict(self, X: Any, **arrays: Any) -> Any:
        """Return each row's cluster.

        Parameters
        ----------
        X, **arrays
            The rows, and their `errors` and `limits`, as for `SOM.predict`.

        Returns
        -------
        array of shape (n_rows,)
            −1 for a row that has no values.
        """
        check_is_fitted(self)
        return row_labels(self.model_.predict(X, **arrays), self.node_labels_)

    def project(self, X: Any, **reading: Any) -> xr.Dataset:
        """Return the model's projection, with each row's cluster.

        Parameters
        ----------
        X, **reading
            The rows and how to read them, as for `SOM.project`.

        Returns
        -------
        xarray.Dataset
            A projection that also has the column `cluster`, and holds the tree.
        """
        check_is_fitted(self)
        return with_clusters(self.model_.project(X, **reading), self.tree_)

    def cut(self, n_clusters: int | None = None, threshold: float | None = None) -> Self:
        """Cut the tree at another level. This needs no data.

        Parameters
        ----------
        n_clusters : int, optional
            The number of clusters.
        threshold : float, optional
            The greatest height of a merge to keep. Give at most one of the two.

        Returns
        -------
        NEC
            A fitted copy.
        """
        check_is_fitted(self)
        other = replace(self, n_clusters=n_clusters, threshold=threshold)
        other.model_, other.tree_ = self.model_, self.tree_.choosing(n_clusters, threshold)
        other._input_paths = self._input_paths
        return other

    def to_dataset(self) -> xr.Dataset:
        """Return what `save` writes: the model's Dataset, with the tree nested in it."""
        check_is_fitted(self)
        return self.tree_.stored_in(self.model_.to_dataset())

    @classmethod
    def around(cls, inner: Map | Reduced, dataset: xr.Dataset) -> Self:
        tree = ClusterTree.from_dataset(dataset)
        nec = cls(inner, tree.n_clusters, None, tree.method, tree.connected, tree.resolution)
        nec.model_, nec.tree_ = inner, tree
        return nec

    def check_settings(self) -> None:
        """Raise an error for settings that cannot work with any data."""
        check_options(NECOptions, vars(self))
        check_cut(self.n_clusters, self.threshold)
        if self.connected:
            check_choice("With --connected, --method", self.method, CONNECTABLE)
        if self.resolution is not None and self.method != MODULARITY:
            raise ArmillaryError("--resolution needs --method modularity.")
        if not isinstance(self.model, Map | Reduced | None):
            raise ArmillaryError(
                f"Clustering merges the nodes of a SOM, GTM, PPS or embedding, and a "
                f"{type(self.model).__name__} is none of these."
            )

    def _fit(self, table: Input, checkpoint: PathLike | None) -> None:
        model = SOM() if self.model is None else self.model
        model = copy(model) if _is_fitted(model) else clone(model).fit(table, checkpoint=checkpoint)
        fitted, is_graph = _map_in(model), self.method == MODULARITY
        parts = moments(model, table, is_graph), fitted.scaled_nodes_, fitted.geometry_.edges
        with one_blas_thread():
            if is_graph:
                tree = modularity_tree(*parts, self.resolution and float(self.resolution))
            else:
                tree = build_tree(*parts, self.method, bool(self.connected))
        self.model_, self.tree_ = model, tree.choosing(self.n_clusters, self.threshold)
        self.__dict__.pop("labels_", None)
        if not (table.lazy or table.is_catalogue):
            self.labels_ = self.predict(table)

    @property
    def _first_step(self) -> Map | Reduced:
        return self.model_


def moments(model: Map | Reduced, table: Input, keeps_distances: bool = False) -> Groups:
    """Return the moments of each node's rows, selected and weighted as in the fit.

    With `keeps_distances`, a short and wide table is seen along more axes than show its shapes.
    """
    fitted = copy(_map_in(model))
    if fitted.projection == "triangle":  # this finds the same node, and is faster
        fitted.projection = "node"
    with one_blas_thread():
        axes = axes_of(fitted.scaled_nodes_, fitted.hits_)
    arrays, extract = _reader(model, table)
    located = Blocks.of(arrays).map(partial(_located, fitted, extract))
    found = located.reduce(_moments_of, fitted, axes, description="Moments")
    if not found.squared_weights:
        raise ArmillaryError(
            f"{table.name} has no row to cluster: each is empty, weighs 0 or is not selected."
        )
    if not found.has_rows_for(n_features := fitted.scaled_nodes_.shape[1]):
        n_axes = n_axes_for(n_rows := found.in_rows.weight.sum())
        if keeps_distances and n_rows < min(MIN_GRAPH_ROWS, n_features):
            n_axes = max(n_axes, min(round(n_rows) - 1, MAX_AXES))
        scaled = Blocks.of(arrays).map(extract).map(fitted.scaling_.apply)
        spectrum = row_spectrum(scaled, n_features, n_axes)
        found = located.reduce(_score_moments_of, fitted, spectrum, description="Moments")
    return found.in_rows


def _located(fitted: Map, extract: Callable[[Part], Block], part: Part) -> tuple[Block, Any]:
    """Return the scaled rows and their nodes, which a projection by this map already holds."""
    block = fitted.scaling_.apply(extract(part))
    return block, part.columns[NODE] if NODE in part.columns else _nodes_of(fitted, block)


def _moments_of(fitted: Map, axes: Floats | None, rows: tuple[Block, Any]) -> NodeMoments:
    return node_moments(*rows, partial(_nodes_of, fitted), fitted.scaled_nodes_, axes)


def _score_moments_of(fitted: Map, spectrum: Spectrum, rows: tuple[Block, Any]) -> NodeMoments:
    return score_moments(*rows, partial(_nodes_of, fitted), fitted.scaled_nodes_, spectrum)


def _nodes_of(fitted: Map, block: Block) -> Any:
    rows = on_device(block) if fitted.gpu and len(block) else block
    return fitted._project_block(rows, ["node"])["node"]


def _reader(model: Map | Reduced, table: Input) -> tuple[dict[str, Any], Callable[[Part], Block]]:
    projection = table.catalogue if table.catalogue and "results" in table.catalogue.attrs else None
    is_own = projection is not None and is_projected_by(projection, model.to_dataset())
    stored = projection.get("node") if projection is not None and is_own else None
    if projection is not None:
        if "row" not in (catalogue := catalogue_of(projection)).dims:
            raise ArmillaryError(f"Clustering reads the catalogue of {table.name}, which is gone.")
        table = accept(catalogue, **table.beside)
    reading = reading_of(projection) if projection is not None and is_own else {}
    factors = row_weights(model.features_, table, reading.get("where"))
    if isinstance(model, Reduced):
        projection = projection if projection is not None and is_own else model.project(table)
        factors += (
            [projection["selected"].data] if "selected" in projection.attrs["results"] else []
        )
        table, is_own, reading = accept(projection[projection.attrs["results"]]), False, {}
    if factors:
        table = replace(table, beside=table.beside | {"sample_weight": math.prod(factors)})
    features, adaptation = _map_in(model).features_, Adaptation.of(reading)._asdict()
    arrays, extract = reader(table, features, force=is_own, is_validated=is_own, **adaptation)
    return arrays | ({} if stored is None else {NODE: stored.data}), extract


def _map_in(model: Map | Reduced) -> Map:
    return model.map_ if isinstance(model, Reduced) else model


def _is_fitted(model: Map | Reduced) -> bool:
    return hasattr(model, "map_" if isinstance(model, Reduced) else "parameters_")
