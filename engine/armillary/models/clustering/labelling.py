"""A tree's clusters as one more result of a projection."""

from typing import Any

import numpy as np
import xarray as xr

from armillary.catalogue.projection import attach, catalogue_of, model_of
from armillary.models.clustering.tree import Tree

CLUSTER = "cluster"


def labelled(placed: xr.Dataset, tree: Tree) -> xr.Dataset:
    """With each row's `cluster` under the tree's chosen cut, and the tree in its model."""
    model = model_of(placed)
    assert model is not None
    description = {"description": "The row's cluster; -1 if unplaced"}
    column = xr.Variable("row", row_labels(placed["node"].data, tree.cut()), description)
    results = placed[placed.attrs["results"]].assign({CLUSTER: column})
    catalogue = catalogue_of(placed)
    return attach(results, catalogue if "row" in catalogue.dims else None, tree.stored_in(model))


def row_labels(nodes: Any, node_labels: Any) -> Any:
    """Lazy if the rows' `nodes` are."""
    lookup = np.append(node_labels, -1).astype(np.int32).take
    return nodes.map_blocks(lookup, dtype=np.int32) if hasattr(nodes, "dask") else lookup(nodes)


def is_placed_by(placed: xr.Dataset, model: xr.Dataset) -> bool:
    """Whether the projection's nodes are this model's."""
    own = model_of(placed)
    return own is not None and "nodes" in own and np.array_equal(own["nodes"], model["nodes"])
