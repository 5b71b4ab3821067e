"""Views of a hierarchy of maps: its whole tree, and each map on its own."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Unpack

import holoviews as hv
import numpy as np

from armillary.models.hierarchy.tree import ROOT, lineage_of
from armillary.views.data.atlas import Atlas
from armillary.views.data.branches import Branches
from armillary.views.data.selection import Selection
from armillary.views.data.spaces import Space, Window
from armillary.views.plots.base import ViewOptions, documented, plot, size_for
from armillary.views.render import aggregate, palettes
from armillary.views.render.aggregate import Aggregate, ColorColumn
from armillary.views.render.picture import Line, Marks, Picture, Text, ellipse, rectangle
from armillary.views.render.scene import Scene
from armillary.views.render.view import Cell, Clicked, Montage, PointView, View

LABEL_PIXELS, GAP_PIXELS, MIN_PIXELS = 34, 6, 24
Place = tuple[float, ...]


@documented
def hierarchy(
    placed: Any, name: str = "root", *, tree: bool = True, **options: Unpack[ViewOptions]
) -> hv.Overlay:
    """Draw the maps of a hierarchy. Each row is shaded by the map's responsibility for it.

    Parameters
    ----------
    name : str, default "root"
        The map to draw, such as "1" or "1.2".
    tree : bool, default True
        Also draw all the maps below it.

    Examples
    --------
    {sky}
    >>> model = arm.Hierarchy(depth=2, max_iter=3, features="true_mag_*").fit(sky)
    >>> plot = views.hierarchy(model.project(sky))
    """
    branches = Branches.of(Atlas.of(placed))
    branches.check(name)
    view = (TreeView if tree else Branch)(branches, name)
    size = (900, 600) if tree else size_for(580, 1 + branches.on_spheres)
    return plot(view, branches.atlas, options, size)


@dataclass(frozen=True)
class Branch(PointView):
    """One map of the hierarchy. While `centres` are being picked, a click adds one."""

    branches: Branches
    name: str = ROOT
    centres: tuple[Place, ...] | None = None

    def home(self, scene: Scene, width: int, height: int) -> Window:
        return Window.around(*self.branches.extent(self.name), width, height, 0.01)

    def space(self, scene: Scene, window: Window) -> Space:
        return self.branches.space(self.name)

    def aggregated(
        self, scene: Scene, window: Window, color: ColorColumn | None, selection: Selection
    ) -> Aggregate:
        """Aggregate the selected rows, each weighted by this map's responsibility for it."""
        table, space = scene.table, self.space(scene, window)
        weights = table.numbers(self.branches.columns(self.name)[2])
        return aggregate.by_pixel(table, space, window, color, selection.mask(table), weights)

    def draw(self, scene: Scene, window: Window) -> Picture:
        aggregator = partial(self.aggregated, scene, window.finer(scene.detail))
        space = self.space(scene, window)
        picture, count = scene.shaded(aggregator, window, space, as_dots=True)
        note = f"Map {self.name}: {count:,} rows in view, each counted by its responsibility"
        return replace(picture, note=note).adding(self._rim(), *self._marks(), *scene.rings(space))

    def click(self, scene: Scene, window: Window, x: float, y: float) -> Clicked:
        if self.centres is None:
            return super().click(scene, window, x, y)
        place = self.branches.place_at(x, y).round(3)
        return None if np.isnan(place).any() else replace(self, centres=(*self.centres, (*place,)))

    def _rim(self) -> Line:
        x, y = self.branches.extent(self.name)
        points = ellipse((x[1], y[1])) if self.branches.on_spheres else rectangle(x, y)
        return Line(points, palettes.MUTED, 0.8)

    def _marks(self) -> list[Marks | Text]:
        """Numbered markers for the centres that have been picked, or else for the children."""
        if self.centres is not None:
            points = self.branches.drawn(self.centres)
        elif self.name in self.branches.tree.families:
            points = self.branches.marks(self.name)
        else:
            return []
        numbers = [Text(x, y, str(at + 1)) for at, (x, y) in enumerate(points)]
        return [Marks(points, "white", 16), Marks(points, palettes.INK, 16, hollow=True), *numbers]


@dataclass(frozen=True)
class TreeView(Montage):
    """A map and those below it, level by level. A click opens one."""

    branches: Branches
    top: str = ROOT

    def cells(self, scene: Scene, window: Window) -> list[Cell]:
        """Lay out the tree so that each map is centred above its own leaves."""
        tree, first = self.branches.tree, len(lineage_of(self.top))
        names = [name for name in tree.names if self.top in lineage_of(name)]
        leaves = sorted(
            set(names) & {*tree.leaves}, key=lambda n: [*map(tree.names.index, lineage_of(n))]
        )
        pitch = window.height / (len(lineage_of(names[-1])) - first + 1)
        aspect, cells = 2 if self.branches.on_spheres else 1, []
        for name in names:
            own = [at for at, leaf in enumerate(leaves) if name in lineage_of(leaf)]
            room = window.width / len(leaves) * len(own) - GAP_PIXELS
            height = int(max(min(pitch - LABEL_PIXELS, room / aspect), 2))
            left = window.width / len(leaves) * (np.mean(own) + 0.5) - aspect * height / 2
            top = window.height - pitch * (len(lineage_of(name)) - first) - LABEL_PIXELS
            view = Branch(self.branches, name)
            cells.append(
                Cell(view, max(int(left), 0), max(int(top) - height, 0), aspect * height, height)
            )
        return cells

    def draw(self, scene: Scene, window: Window) -> Picture:
        tree = self.branches.tree
        cells: dict[str, Cell] = {}
        parts: list[Line | Text] = []
        for cell in self.cells(scene, window):
            assert isinstance(cell.view, Branch)
            name = cell.view.name
            middle, top = cell.left + cell.width / 2, cell.bottom + cell.height
            cells[name] = cell
            if cell.width >= MIN_PIXELS:
                share = f" · {tree.share(name):.0%}" * (cell.width >= 3 * MIN_PIXELS)
                parts.append(Text(middle, top + 9, name + share))
            if name != self.top:
                above = cells[lineage_of(name)[-2]]
                stem, bar = above.left + above.width / 2, top + LABEL_PIXELS - 8
                elbow = [(stem, above.bottom), (stem, bar), (middle, bar), (middle, top + 18)]
                parts.append(Line(np.array(elbow), palettes.MUTED))
        note = "Rows are shaded by each map's responsibility."
        return replace(super().draw(scene, window), note=note).adding(*parts)

    def click(self, scene: Scene, window: Window, x: float, y: float) -> View | None:
        cell = self.cell_at(scene, window, x, y)
        return cell.view if cell else None
