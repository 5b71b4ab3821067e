"""What a user makes in the explorer, as columns: a cut of the tree, splits and named selections."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import dask.array as da
import xarray as xr

from armillary.analysis.clusters import tree_in
from armillary.analysis.projection import names_column
from armillary.errors import ArmillaryError
from armillary.features.projected import reading_of
from armillary.io.projections import attach, catalogue_of
from armillary.models.nec.tree import CLUSTER, tree_of, with_clusters
from armillary.views.data.atlas import Atlas
from armillary.views.data.branches import Branches
from armillary.views.data.selection import Mode, Predicate, Selection
from armillary.views.data.spaces import MAP_AXES

LEAF_RESULTS = ("leaf", "leaf_responsibility", "leaf_coordinates", "log_density")


class Split(NamedTuple):
    """New children for one map of a hierarchy, which start at these places on it."""

    name: str
    centres: tuple[tuple[float, ...], ...]


@dataclass(frozen=True)
class Additions:
    """A recipe for columns that the projection does not store."""

    n_clusters: int | None = None
    splits: tuple[Split, ...] = ()
    kept: tuple[tuple[str, "Kept"], ...] = ()

    def keep(self, selection: Selection) -> "Kept":
        """Bind a selection to the additions that it names, so that its rows never change."""
        n_clusters = self.n_clusters if names_column(selection, CLUSTER) else None
        kept = tuple(pair for pair in self.kept if names_column(selection, pair[0]))
        return Kept(selection.steps, Additions(n_clusters, self.splits, kept))

    def applied_to(self, atlas: Atlas) -> Atlas:
        """The atlas with these columns. It shares all that it has cached about the others."""

        def apply() -> Atlas:
            revised = self._apply(atlas)
            if Branches.exist(revised):
                Branches.of(revised)  # declares the columns that outlines on its maps refer to
            return revised

        return atlas.table.fact(self, apply)

    def _apply(self, atlas: Atlas) -> Atlas:
        if self.kept:
            before = replace(self, kept=()).applied_to(atlas)
            masks = {name: kept.column(atlas) for name, kept in self.kept}
            return before.revised(_with_results(before, masks), dict(self.kept))
        if self.n_clusters is not None:
            before = replace(self, n_clusters=None).applied_to(atlas)
            tree = tree_in(atlas).choosing(self.n_clusters)
            clustered = with_clusters(before.projection.dataset, tree)
            return before.revised(clustered, {CLUSTER: self.n_clusters})
        if self.splits:
            before = replace(self, splits=self.splits[:-1]).applied_to(atlas)
            model = Branches.of(before).split(*self.splits[-1]).model
            versions = dict.fromkeys(LEAF_RESULTS, self.splits)
            return before.revised(_with_leaves(before.projection.dataset, model), versions, model)
        return atlas


@dataclass(frozen=True)
class Kept:
    """The steps of a named selection, with the additions that they refer to."""

    steps: tuple[tuple[Mode, Predicate], ...] = ()
    made_with: Additions = Additions()

    def count(self, atlas: Atlas) -> int:
        return Selection(self.steps).count(self.made_with.applied_to(atlas).table)

    def column(self, atlas: Atlas) -> xr.Variable:
        selection, table = Selection(self.steps), self.made_with.applied_to(atlas).table
        mask = selection.mask(table) if selection else da.ones(table.n_rows, dtype=bool)
        assert mask is not None
        mask = mask.rechunk((table.stored,), method="tasks")
        about = {"description": f"Selected in the explorer: {selection or 'all rows'}"}
        is_lazy = atlas.projection.dataset.chunksizes
        return xr.Variable("row", mask if is_lazy else mask.compute(), about)


def as_projection(atlas: Atlas) -> xr.Dataset:
    """All the columns of an atlas. A catalogue's embedding becomes the coordinates."""
    dataset, table = atlas.projection.dataset, atlas.table
    if "results" in dataset.attrs:
        return dataset
    if "coordinates" in dataset.variables:
        raise ArmillaryError(f"{atlas.name} has a column named coordinates. Rename it first.")
    axes = [table.numbers(name) for name in MAP_AXES[: len(atlas.axis_names)]]
    places = da.stack(axes, axis=1).rechunk((table.stored, -1), method="tasks")
    placed = table.dataset.assign(coordinates=(("row", "axis"), places))
    return placed.assign_attrs(results=["coordinates", *atlas.projection.versions])


def _with_results(atlas: Atlas, columns: dict[str, Any]) -> xr.Dataset:
    dataset = atlas.projection.dataset.assign(columns)
    if "results" not in dataset.attrs:
        return dataset
    return dataset.assign_attrs(results=list(dict.fromkeys([*dataset.attrs["results"], *columns])))


def _with_leaves(dataset: xr.Dataset, model: Any) -> xr.Dataset:
    """The projection with the results that a regrown hierarchy changes."""
    catalogue, stored, tree = catalogue_of(dataset), model.to_dataset(), tree_of(dataset)
    projected = model.project(catalogue, force=True, **reading_of(dataset))
    results = dataset[dataset.attrs["results"]].assign(
        {name: projected.variables[name] for name in LEAF_RESULTS}
    )
    return attach(results, catalogue, tree.stored_in(stored) if tree else stored)
