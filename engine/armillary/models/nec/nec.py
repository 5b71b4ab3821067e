"""Negentropy clustering as an estimator."""

import math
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
from armillary.estimators.new_data import read, row_weights
from armillary.estimators.wrapper import Wrapper
from armillary.features.projected import Adaptation, reading_of
from armillary.io.projections import catalogue_of
from armillary.models.geometry import Floats
from armillary.models.linear.reduced import Reduced
from armillary.models.linear.spectrum import Spectrum
from armillary.models.maps import Map
from armillary.models.nec.cut import grown
from armillary.models.nec.linkage import CONNECTABLE
from armillary.models.nec.node_moments import (
    Groups,
    NodeMoments,
    axes_of,
    node_moments,
    row_spectrum,
    score_moments,
)
from armillary.models.nec.tree import ClusterTree, check_cut, is_placed_by, labelled, row_labels
from armillary.models.som import SOM
from armillary.options.models import NECOptions
from armillary.parallel.block import Block
from armillary.parallel.blocks import Blocks
from armillary.parallel.gpu import on_device
from armillary.parallel.threads import one_blas_thread
from armillary.store.atomic import PathLike


@takes(NECOptions)
@dataclass(eq=False, repr=False)
class NEC(ClusterMixin, Wrapper):
    """Clusters of a map's nodes, merged by negentropy along Fisher's direction.

    Parameters
    ----------
    model : a SOM (the default), GTM or PPS. One that is fitted is used as it is, and else cloned.

    Attributes
    ----------
    model_ : the fitted model.
    tree_ : all the merges; `tree_.cut` gives any other clustering at once.
    node_labels_, n_clusters_ : each node's cluster, and their count.
    labels_ : each row's cluster, after a fit to an array or a frame in memory.
    """

    model: Map | Reduced | None = None
    n_clusters: int | None = NECOptions.n_clusters
    threshold: float | None = NECOptions.threshold
    method: str = NECOptions.method
    connected: bool = NECOptions.connected

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None, **arrays: Any) -> Any:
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
        """Each row's cluster; −1 for a row that holds nothing."""
        check_is_fitted(self)
        return row_labels(self.model_.predict(X, **arrays), self.node_labels_)

    def project(self, X: Any, **reading: Any) -> xr.Dataset:
        """The model's projection, with each row's `cluster` and the tree."""
        check_is_fitted(self)
        return labelled(self.model_.project(X, **reading), self.tree_)

    def cut(self, n_clusters: int | None = None, threshold: float | None = None) -> Self:
        """A fitted copy that is cut elsewhere. It needs no data."""
        check_is_fitted(self)
        other = replace(self, n_clusters=n_clusters, threshold=threshold)
        other.model_, other.tree_ = self.model_, self.tree_.choosing(n_clusters, threshold)
        return other

    def to_dataset(self) -> xr.Dataset:
        check_is_fitted(self)
        return self.tree_.stored_in(self.model_.to_dataset())

    @classmethod
    def around(cls, inner: Map | Reduced, dataset: xr.Dataset) -> Self:
        tree = ClusterTree.from_dataset(dataset)
        nec = cls(inner, tree.n_clusters, method=tree.method, connected=tree.connected)
        nec.model_, nec.tree_ = inner, tree
        return nec

    def check_settings(self) -> None:
        check_options(NECOptions, vars(self))
        check_cut(self.n_clusters, self.threshold)
        if self.connected:
            check_choice("--method", self.method, CONNECTABLE)
        if not isinstance(self.model, Map | Reduced | None):
            raise ArmillaryError(
                f"Clustering merges the nodes of a SOM, GTM or PPS, and a "
                f"{type(self.model).__name__} is none of these."
            )

    def _fit(self, table: Input, checkpoint: PathLike | None) -> None:
        model = SOM() if self.model is None else self.model
        model = copy(model) if _is_fitted(model) else clone(model).fit(table, checkpoint=checkpoint)
        fitted, groups = _map_in(model), moments(model, table)
        edges = fitted.geometry_.edges
        with one_blas_thread():
            tree = grown(groups, fitted.scaled_nodes_, edges, self.method, bool(self.connected))
        self.model_, self.tree_ = model, tree.choosing(self.n_clusters, self.threshold)
        self.__dict__.pop("labels_", None)
        if not (table.lazy or table.is_catalogue):
            self.labels_ = self.predict(table)

    @property
    def _first_step(self) -> Map | Reduced:
        return self.model_


def moments(model: Map | Reduced, table: Input) -> Groups:
    """Of each node's rows, as the fit selected and weighted them."""
    fitted = copy(_map_in(model))
    if fitted.projection == "triangle":  # the same node, without the search between nodes
        fitted.projection = "node"
    with one_blas_thread():
        axes = axes_of(fitted.scaled_nodes_, fitted.hits_)
    blocks = _blocks(model, table).map(fitted.scaling_.apply)
    found = blocks.reduce(_moments_of, fitted, axes, description="Moments")
    if not found.squared_weights:
        raise ArmillaryError(
            f"{table.name} has no row to cluster: each is empty, weighs 0 or is not selected."
        )
    if not found.has_rows_for(n_features := fitted.scaled_nodes_.shape[1]):
        spectrum = row_spectrum(blocks, n_features, found.in_rows.weight.sum())
        found = blocks.reduce(_score_moments_of, fitted, spectrum, description="Moments")
    return found.in_rows


def _moments_of(fitted: Map, axes: Floats | None, block: Block) -> NodeMoments:
    return node_moments(block, partial(_nodes_of, fitted), fitted.scaled_nodes_, axes)


def _score_moments_of(fitted: Map, spectrum: Spectrum, block: Block) -> NodeMoments:
    return score_moments(block, partial(_nodes_of, fitted), fitted.scaled_nodes_, spectrum)


def _nodes_of(fitted: Map, block: Block) -> Any:
    rows = on_device(block) if fitted.gpu and len(block) else block
    return fitted._project_block(rows, ["node"])["node"]


def _blocks(model: Map | Reduced, table: Input) -> Blocks[Block]:
    placed = table.catalogue if table.catalogue and "results" in table.catalogue.attrs else None
    is_own = placed is not None and is_placed_by(placed, model.to_dataset())
    if placed is not None:
        if "row" not in (catalogue := catalogue_of(placed)).dims:
            raise ArmillaryError(f"Clustering reads the catalogue of {table.name}, which is gone.")
        table = accept(catalogue, **table.beside)
    reading = reading_of(placed) if placed is not None and is_own else {}
    factors = row_weights(model.features_, table, reading.get("where"))
    if isinstance(model, Reduced):
        placed = placed if placed is not None and is_own else model.project(table)
        factors += [placed["selected"].data] if "selected" in placed.attrs["results"] else []
        table, is_own, reading = accept(placed[placed.attrs["results"]]), False, {}
    if factors:
        table = replace(table, beside=table.beside | {"sample_weight": math.prod(factors)})
    features, adaptation = _map_in(model).features_, Adaptation.of(reading)._asdict()
    return read(table, features, force=is_own, is_screened=is_own, **adaptation)


def _map_in(model: Map | Reduced) -> Map:
    return model.map_ if isinstance(model, Reduced) else model


def _is_fitted(model: Map | Reduced) -> bool:
    return hasattr(model, "map_" if isinstance(model, Reduced) else "parameters_")
