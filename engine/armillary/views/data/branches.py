"""The maps of a hierarchy as columns: each row's coordinates and responsibility on each map."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self
from zlib import crc32

import dask.array as da
import numpy as np
from numpy.typing import NDArray

from armillary.errors import ArmillaryError, preview
from armillary.estimators.scaling import Scaling
from armillary.estimators.scan import usable_rows
from armillary.features.projected import reading_of
from armillary.models.hierarchy.hierarchy import Hierarchy
from armillary.models.hierarchy.tree import (
    ROOT,
    Family,
    MapTree,
    parent_of,
    project_onto,
    rank_of,
    values_at,
)
from armillary.models.manifold import Manifold
from armillary.parallel.block import Block
from armillary.views.data.atlas import Atlas
from armillary.views.data.spaces import FEATURE, MAP_AXES, AllSky, Bounds, Plane
from armillary.views.data.vectors import sample_rows

MIN_RESPONSIBILITY = 0.02  # a row for which a map is less responsible is not drawn on it
SPLIT_ROWS = 20_000
PLANE_SIGMAS = 3.5
COLUMNS = ("x", "y", "responsibility")


@dataclass(frozen=True, eq=False)
class Branches:
    """A projection's hierarchy, perhaps with splits that a visitor has made since."""

    atlas: Atlas
    model: Hierarchy
    tree: MapTree

    @staticmethod
    def exist(atlas: Atlas) -> bool:
        return isinstance(atlas.estimator, Hierarchy)

    @classmethod
    def of(cls, atlas: Atlas) -> Self:
        if not cls.exist(atlas):
            raise ArmillaryError(f"{atlas.name} holds no hierarchy. See `armillary fit hierarchy`.")
        model: Any = atlas.estimator
        branches = cls(atlas, model, model.parameters_)
        for name in branches.tree.names:  # a saved outline may lie on any of the maps
            branches.columns(name)
        return branches

    @property
    def on_spheres(self) -> bool:
        return self.atlas.surface == "sphere"

    def check(self, name: str) -> None:
        if name not in (names := self.tree.names):
            raise ArmillaryError(f"There is no map {name!r}. Choose from {preview(names)}.")

    def extent(self, name: str) -> tuple[Bounds, Bounds]:
        sheet = self.tree.sheet(name)
        across, up = AllSky.reach if self.on_spheres else (PLANE_SIGMAS, PLANE_SIGMAS)
        if isinstance(sheet, Manifold) and sheet.geometry.extent is not None:
            across, up = sheet.geometry.extent[:, 1].tolist()
        return (-across, across), (-up, up)

    def space(self, name: str) -> Plane:
        x, y, _ = self.columns(name)
        return Plane((x, y))

    def columns(self, name: str) -> list[str]:
        """The table's names for a map's x, y and responsibility. Siblings are computed together."""
        names = [f"{column} on map {name} ({self._digest(name)})" for column in COLUMNS]
        for at, column in enumerate(names):
            self.atlas.derived.setdefault(column, partial(self._column, name, at))
        return [FEATURE + column for column in names]

    def marks(self, name: str) -> NDArray[Any]:
        """(child, 2): where the mean of each child lies on a map."""
        sheets = self.tree.families[name].sheets
        means = [s.nodes.mean(0) if isinstance(s, Manifold) else s.means[0] for s in sheets]
        return self.drawn(project_onto(self.tree.sheet(name), Block(np.array(means))).places)

    def drawn(self, places: Any) -> NDArray[Any]:
        return _drawn(np.asarray(places, np.float64).reshape(-1, 2 + self.on_spheres))

    def place_at(self, x: float, y: float) -> NDArray[Any]:
        """The map coordinates of a point on the screen, or NaN outside a sphere."""
        space = AllSky() if self.on_spheres else Plane()
        return space.unproject(np.array([x]), np.array([y]))[0]

    def split(self, name: str, places: Any) -> Self:
        """With new children for a map, fitted to a uniform sample of the rows."""
        model = self.model.regrown(name, places, self._sample())
        return replace(self, model=model, tree=model.parameters_)

    def _sample(self) -> Block:
        table = self.atlas.table
        drawn = sample_rows(table, da.isfinite(table.numbers(MAP_AXES[0])), SPLIT_ROWS)
        rising, shuffle = np.unique(drawn, return_inverse=True)
        rows = self.model.measurements(table.dataset.isel(row=rising), **self._reading)[shuffle]
        return self.model.scaling_.tempered(rows[usable_rows(rows)])

    @cached_property
    def _reading(self) -> dict[str, Any]:
        return reading_of(self.atlas.table.dataset)

    def _family(self, name: str) -> Family:
        root = Family(np.ones(1), (self.tree.root,))
        return root if name == ROOT else self.tree.families[parent_of(name)]

    def _digest(self, name: str) -> str:
        """A checksum that tells this map's family from another user's split of the same parent."""
        family, place = self._family(name), np.ones((1, 2 + self.on_spheres))
        numbers = np.r_[family.shares, values_at(family.sheets[0], place)[0]]
        return f"{crc32(numbers.astype(np.float32)):08x}"

    def _column(self, name: str, at: int) -> da.Array:
        table, family = self.atlas.table, self._family(name)

        def of_family() -> da.Array:
            blocks = self.model.blocks_of(table.dataset, **self._reading)
            work = partial(_on_each, self.tree, parent_of(name), family, self.model.scaling_)
            like = np.empty((0, len(family.sheets) * len(COLUMNS)), np.float32)
            return table.aligned(blocks.per_row(work, like={"": like})[""])

        rank = 0 if name == ROOT else rank_of(name)
        return table.hold(("family", self._digest(name)), of_family)[:, rank * len(COLUMNS) + at]


def _drawn(places: NDArray[Any]) -> NDArray[Any]:
    """Screen positions. A sphere is drawn whole, in Hammer's projection."""
    return np.column_stack(AllSky().project(*places.T)) if places.shape[1] == 3 else places


def _on_each(tree: MapTree, parent: str, family: Family, scaling: Scaling, raw: Block) -> Any:
    block = scaling.tempered(scaling.apply(replace(raw, weights=None)))
    parts, seen = family.share_out(block)
    parts = parts * tree.responsibility(parent, block)
    columns = [
        np.where(part[:, None] >= MIN_RESPONSIBILITY, np.c_[_drawn(one.places), part], np.nan)
        for part, one in zip(parts, seen, strict=True)
    ]
    return {"": np.hstack(columns).astype(np.float32)}
