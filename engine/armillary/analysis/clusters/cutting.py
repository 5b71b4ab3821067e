"""A projection's tree, grown once and then cut at will."""

from typing import Any

import dask.array as da
import xarray as xr

from armillary.analysis.atlas import Atlas
from armillary.analysis.places.spaces import NODE
from armillary.catalogue import opening
from armillary.catalogue.columns import source_name
from armillary.catalogue.projection import PREFIX, model_of
from armillary.errors import ArmillaryError
from armillary.models.clustering.labelling import is_placed_by, labelled, row_labels
from armillary.models.clustering.nec import NEC
from armillary.models.clustering.tree import Tree, tree_of
from armillary.models.loading import load


def cluster(
    placed: Any,
    *,
    n_clusters: int | None = None,
    threshold: float | None = None,
    method: str | None = None,
    connected: bool | None = None,
    tree: Any = None,
) -> xr.Dataset:
    """The projection with each row's `cluster`. The settings are those of `NEC`.

    If it has been clustered in that manner before, its tree is cut again and no feature is read.
    `tree` is another clustered projection of the same map, or a saved `NEC`, whose tree to use.
    """
    placed = opening.open(placed)
    if "node" not in placed.attrs.get("results", ()):
        raise ArmillaryError(
            f"{source_name(placed)} is not a projection onto a SOM, GTM or PPS. "
            "Make one with `armillary project`."
        )
    found = tree_of(placed) if tree is None else _lent(opening.open(tree), placed)
    given: dict[str, Any] = {"method": method, "connected": connected}
    manner = {name: value for name, value in given.items() if value is not None}
    if found is None or any(getattr(found, name) != value for name, value in manner.items()):
        if tree is not None:
            raise ArmillaryError("--tree was grown in another manner. Leave out it, or the manner.")
        found = NEC(load(placed), n_clusters, threshold, **manner).fit(placed).tree_
    return labelled(placed, found.choosing(n_clusters, threshold))


def tree_in(atlas: Atlas) -> Tree:
    """The stored tree, or else one that is grown when first asked for."""

    def find() -> Tree:
        dataset = atlas.table.dataset
        return tree_of(dataset) or NEC(atlas.fitted and atlas.estimator).fit(dataset).tree_

    return atlas.table.fact("cluster tree", find)


def clusters_of_rows(atlas: Atlas, n_clusters: int | None = None) -> da.Array:
    return row_labels(atlas.table.numbers(NODE), tree_in(atlas).cut(n_clusters))


def own_column(atlas: Atlas, name: str) -> str:
    """A catalogue's column, also if a result has taken its name, as `cluster` often does."""
    return PREFIX + name if PREFIX + name in atlas.table.dataset.variables else name


def _lent(source: xr.Dataset, placed: xr.Dataset) -> Tree:
    if (tree := tree_of(source)) is None:
        raise ArmillaryError(f"{source_name(source)} holds no tree. Run `armillary cluster` on it.")
    if not is_placed_by(placed, model_of(source) or source):
        raise ArmillaryError(
            f"{source_name(source)} and {source_name(placed)} come from different maps, so their "
            "nodes do not match. Project both with one model."
        )
    return tree
