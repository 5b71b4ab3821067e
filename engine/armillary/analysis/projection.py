"""A projection as the answers read it: checked columns, cells, and results added to its own."""

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, partial
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from scipy.cluster.hierarchy import linkage

from armillary.analysis.columns import Columns
from armillary.errors import ArmillaryError
from armillary.estimators.checks import check_choice
from armillary.estimators.scaling import Scaling
from armillary.features import Features
from armillary.features.options import Rules
from armillary.features.reader import check_sentinels, evaluate, select
from armillary.features.schema import Schema
from armillary.io import opener
from armillary.io.projections import attach, catalogue_of, model_of
from armillary.models.nec.tree import ClusterTree, is_placed_by, tree_of
from armillary.models.registry import maker_of
from armillary.parallel.block import Block
from armillary.parallel.blocks import Part
from armillary.store.columns import source_name
from armillary.views.data.atlas import with_facts

Floats = NDArray[np.float64]
Integers = NDArray[np.integer[Any]]

MAX_WARD_NODES = 12_000  # the distances between them take 1 GB


class Placed:
    """`missing` adds to the codes for gaps that the model knows."""

    def __init__(self, source: Any, missing: Rules = None) -> None:
        self.dataset = opener.open(source)
        self.name, self.missing = source_name(self.dataset), missing
        if (stored := model_of(self.dataset)) is None:
            raise ArmillaryError(f"{self.name} is not a projection. Run `project` first.")
        self.stored = stored

    @cached_property
    def model(self) -> Any:
        """The estimator that placed the rows, or the map inside it."""
        estimator = maker_of(self.dataset)
        return getattr(estimator, "map_", estimator)

    @property
    def n_nodes(self) -> int:
        if "nodes" not in self.stored or "node" not in self.dataset.attrs["results"]:
            raise ArmillaryError(f"{self.name} has no nodes. Project with a SOM, GTM or PPS.")
        return self.stored.sizes["node"]

    @property
    def can_cut(self) -> bool:
        return tree_of(self.dataset) is not None or self.n_nodes <= MAX_WARD_NODES

    @cached_property
    def tree(self) -> ClusterTree:
        """That of `cluster`, or else Ward's tree of the prototypes."""
        if not self.can_cut:
            raise ArmillaryError(
                f"{self.name} has over {MAX_WARD_NODES:,} nodes. Run `armillary cluster` first."
            )
        return tree_of(self.dataset) or ClusterTree(
            linkage(self.model.scaled_nodes_, "ward"), np.ones(self.n_nodes), "ward", False
        )

    def cells(self, per: str, n_clusters: int | None = None) -> Integers:
        """Each node's cell: itself, or its cluster."""
        check_choice("per", per, ("node", "cluster"))
        nodes = np.arange(self.n_nodes)
        if per == "node" and n_clusters is None:
            return nodes
        if n_clusters is None and tree_of(self.dataset) is None:
            raise ArmillaryError(
                f"{self.name} has no clusters. Run `armillary cluster`, or say how many to cut."
            )
        return self.tree.cut(n_clusters)

    def share_map(self, other: "Placed") -> None:
        """Clusters, or another way to place rows between the nodes, leave a map the same."""
        if other.n_nodes != self.n_nodes or not is_placed_by(other.dataset, self.stored):
            raise ArmillaryError(
                f"{self.name} and {other.name} lie on different maps, so their nodes "
                "cannot be compared. Project both catalogues with one model."
            )

    @cached_property
    def schema(self) -> Schema:
        return Schema.of(self.readable)

    def columns(self, texts: Iterable[str]) -> Columns:
        return Columns(self.readable, self.schema, texts, self.missing)

    def numbers(self, expression: str) -> Any:
        values = evaluate(self.readable, expression, missing=self.missing).data
        if values.dtype.kind not in "fiub":
            raise ArmillaryError(f"{expression!r} of {self.name} holds no numbers.")
        check_sentinels(self.readable, expression, missing=self.missing)
        return values

    def rows(self, weights: str | None, where: str | None) -> dict[str, Any]:
        """The columns that `weights_in` needs."""
        columns = {"node": self.dataset["node"].data}
        if weights:
            columns["weights"] = self.numbers(weights)
        return columns | self.chosen(where)

    def chosen(self, where: str | None) -> dict[str, Any]:
        if not where:
            return {}
        check_sentinels(self.readable, where, missing=self.missing)
        return {"chosen": select(self.readable, where, missing=self.missing).data}

    def measurements(self) -> dict[str, Any]:
        """The scaled features as columns, which `block_in` makes a block again."""
        return self._per_row(partial(_scaled, self.model.scaling_))

    def values(self, features: Integers | slice) -> Any:
        """Scaled features, without their errors."""
        return self._per_row(partial(_picked, self.model.scaling_, features))["values"]

    def adding(self, columns: Mapping[str, tuple[Any, str]], **attrs: Any) -> xr.Dataset:
        """The projection with more results, each given with its description."""
        own = self.dataset.attrs["results"]
        results = self.dataset[own].assign(
            {name: ("row", data, {"description": text}) for name, (data, text) in columns.items()}
        )
        catalogue = catalogue_of(self.dataset)
        has_columns = "row" in catalogue.dims
        return attach(results.assign_attrs(attrs), catalogue if has_columns else None, self.stored)

    def _per_row(self, function: Callable[[Block], dict[str, Any]]) -> dict[str, Any]:
        # The features of a map of components are among the results.
        catalogue = self.dataset if "reduction" in self.stored.attrs else catalogue_of(self.dataset)
        reading = self.dataset.attrs.get("reading", {})
        blocks = self.model.blocks_of(catalogue, is_screened=True, **reading)
        nothing = Block(np.empty((0, len(self.model.features_))))
        return blocks.per_row(function, like=function(nothing))

    @cached_property
    def readable(self) -> xr.Dataset:
        """With the codes and limits that the model knows."""
        return with_facts(self.dataset, Features.from_dict(self.stored.attrs["features"]))


def weights_in(part: Part) -> Floats:
    """0 for a row that is unplaced, not chosen, or has no weight."""
    columns = part.columns
    counted = (columns["node"] >= 0) & columns.get("chosen", True)
    if "weights" not in columns:
        return counted.astype(np.float64)
    weights = np.where(counted & ~np.isnan(columns["weights"]), columns["weights"], 0.0)
    if len(wrong := np.flatnonzero((weights < 0) | np.isinf(weights))):
        raise ArmillaryError(
            f"Row {part.first_row + wrong[0]:,} has the weight {weights[wrong[0]]:g}. "
            "Weights must be finite, and 0 or more."
        )
    return weights.astype(np.float64)


def block_in(part: Part) -> Block:
    values, errors, limits = (part.columns[name] for name in ("values", "errors", "limits"))
    return Block(values, errors if errors.any() else None, limits if limits.any() else None)


def totals(cells: Integers, weights: Any, size: int = 0) -> Floats:
    """`bincount`, which gives integers if there are no rows."""
    return np.bincount(cells, weights, size).astype(np.float64, copy=False)


def ratio(above: Any, below: Any, otherwise: float = np.nan) -> Floats:
    shape = np.broadcast_shapes(np.shape(above), np.shape(below))
    return np.divide(above, below, out=np.full(shape, float(otherwise)), where=np.greater(below, 0))


def _scaled(scaling: Scaling, raw: Block) -> dict[str, Any]:
    block = scaling.apply(raw.dense())
    shape = block.values.shape
    return {
        "values": block.values,
        "errors": np.zeros(shape, block.values.dtype) if block.errors is None else block.errors,
        "limits": np.zeros(shape, np.int8) if block.limits is None else block.limits,
    }


def _picked(scaling: Scaling, features: Integers | slice, raw: Block) -> dict[str, Any]:
    return {"values": scaling.apply(Block(raw.values).dense()).values[:, features]}
