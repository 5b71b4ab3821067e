"""Expression portraits: each sample's values over a map of genes, on one diverging scale."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Unpack

import colorcet
import holoviews as hv
import numpy as np
import pandas as pd
from numpy.typing import NDArray

from armillary.errors import ArmillaryError, preview
from armillary.features.options import Names, listed
from armillary.views.data.atlas import Atlas
from armillary.views.data.spaces import Window
from armillary.views.plots.base import ViewOptions, documented, plot, shortened
from armillary.views.plots.maps import MapView, SmallMap
from armillary.views.plots.menu import MenuEntry, NameList, Select, Toggle
from armillary.views.render import palettes
from armillary.views.render.picture import Picture, Scale, Text
from armillary.views.render.scene import Scene
from armillary.views.render.view import Cell, Margins, Montage

MAX_SAMPLES, MAX_GROUPS = 96, 12
HEADING, MARGIN, LETTER = 18, 4, 6.4  # in pixels
SATURATED = 0.005  # the share of the values that lie beyond the ends of the scale
DIVERGING = tuple(colorcet.CET_D1)


@documented
def portraits(
    placed: Any,
    by: Names = None,
    *,
    reference: str | None = None,
    samples: bool = True,
    **options: Unpack[ViewOptions],
) -> hv.Overlay:
    """Draw an expression portrait of each sample, on a map whose rows are genes.

    A portrait colours each node by its value in one sample, less its mean over all samples: red
    where its genes are over-expressed and blue where they are under-expressed. All portraits share
    one scale, in the units of the features after any transform.

    Parameters
    ----------
    by : str or list of str, optional
        Annotations of the matrix's columns that group the samples. Each group then gets a line,
        which starts with its mean portrait and the difference from the reference's.
    reference : str, optional
        The group to subtract from the others, with ", " between the values of several
        annotations. By default it is the group of the first sample.
    samples : bool, default True
        If False, draw only the groups' means and differences.

    References
    ----------
    Wirth, Löffler, von Bergen & Binder (2011). Expression cartography of human tissues using self
    organizing maps. BMC Bioinformatics 12, 306.

    Examples
    --------
    >>> import armillary as arm
    >>> import numpy as np
    >>> from armillary import views
    >>> genes = arm.open(np.random.default_rng(0).normal(size=(200, 4)))
    >>> genes = genes.assign_coords(tissue=("column", ["liver", "liver", "lung", "lung"]))
    >>> som = arm.SOM(grid=(4, 4), features="X - mean(X)", scale="none", max_iter=3).fit(genes)
    >>> plot = views.portraits(som.project(genes), by="tissue")
    """
    view = Portraits(tuple(listed(by)), reference, not samples)
    return plot(view, placed, options, (900, 600))


def menu(atlas: Atlas) -> Iterator[MenuEntry]:
    if atlas.model is None or (notes := _annotations(atlas)) is None or len(notes) < 2:
        return
    most = min(MAX_GROUPS, len(notes) - 1)
    groupings = {f"by {name}": (name,) for name in notes if 1 < notes[name].nunique() <= most}
    choices = Select(groupings | {"ungrouped": ()})

    def view(by: tuple[str, ...], reference: tuple[str, ...], means: bool) -> Portraits:
        return Portraits(by, ", ".join(reference) or None, means)

    yield MenuEntry(
        "Portraits", view, by=choices, reference=NameList("reference group"), means=Toggle()
    )


@dataclass(frozen=True, eq=False)
class Portrait(SmallMap):
    """One value for each node, under a title."""

    title: str
    values: NDArray[np.float64]
    is_sample: bool = False
    scale: Scale = Scale("", -1, 1, DIVERGING)  # noqa: RUF009 - a tuple
    margins = Margins(MARGIN, MARGIN, MARGIN, HEADING)

    def draw(self, scene: Scene, window: Window) -> Picture:
        plain, title = MapView(), shortened(self.title, int(window.width / LETTER))
        image = plain.field(scene, window, self.values, self.scale)
        image[-HEADING * scene.detail :] = image[: MARGIN * scene.detail] = 0  # a torus repeats
        image[:, : MARGIN * scene.detail] = image[:, -MARGIN * scene.detail :] = 0
        top = window.y[1] - HEADING / 2 * window.pixel[1]
        color = palettes.MUTED if self.is_sample else palettes.INK
        picture = plain.faded(scene, Picture(window, image, keys=(self.scale,)))
        return picture.adding(Text(sum(window.x) / 2, top, title, color=color))

    def readings(self, scene: Scene, window: Window, x: float, y: float) -> dict[str, float]:
        found = self.click(scene, window, x, y)
        return {self.title: self.values[found.node]} if found else {}


@dataclass(frozen=True)
class Portraits(Montage):
    """A line of portraits for each group of samples. With `means`, the samples' are left out."""

    by: tuple[str, ...] = ()
    reference: str | None = None
    means: bool = False

    def lines(self, atlas: Atlas) -> list[list[Portrait | None]]:
        """The portraits of each group. None keeps the place of the reference's difference."""
        model, notes = atlas.fitted, _annotations(atlas)
        if notes is None:
            raise ArmillaryError(
                "Portraits need a map of genes whose features are the samples of one matrix, "
                f"which {atlas.name} is not. Draw its component planes instead."
            )
        values = model.scaling_.restore(model.scaled_nodes_).T
        values = values - values.mean(axis=0)
        titles = notes["title"] if "title" in notes and notes["title"].is_unique else notes.index
        samples = [Portrait(str(t), one, True) for t, one in zip(titles, values, strict=True)]
        if not self.by:
            return [[*samples[:MAX_SAMPLES]]]

        groups = self._groups(notes)
        means = {name: values[members].mean(axis=0) for name, members in groups.items()}
        reference = next(iter(groups)) if self.reference is None else str(self.reference)
        if reference not in groups:
            raise ArmillaryError(
                f"There is no group {reference!r} among {preview(map(repr, groups))}."
            )
        shows_samples = not self.means and len(samples) <= MAX_SAMPLES
        return [
            [
                Portrait(name, means[name]),
                None
                if name == reference
                else Portrait("difference", means[name] - means[reference]),
                *(samples[member] for member in members if shows_samples),
            ]
            for name, members in sorted(groups.items(), key=lambda group: group[0] != reference)
        ]

    def cells(self, scene: Scene, window: Window) -> list[Cell]:
        lines, aspect = self.lines(scene.atlas), scene.atlas.aspect
        values = [one.values for line in lines for one in line if one]
        reach = float(np.quantile(np.abs(values), 1 - SATURATED)) or 1.0
        scale = Scale("relative expression", -reach, reach, DIVERGING).over(values)
        lead = 2 if self.by else 0  # a group's further samples wrap beneath its first
        if len(lines[0]) == lead:  # the means above the differences
            lines, lead = [list(line) for line in zip(*lines, strict=True)], 0

        def wrapped(columns: int) -> list[list[Portrait | None]]:
            step = columns - lead
            return [
                [*(line[:lead] if start == lead else [None] * lead), *line[start : start + step]]
                for line in lines
                for start in range(lead, len(line), step)
            ]

        def side(rows: list[list[Portrait | None]]) -> float:
            across = window.width / max(map(len, rows)) - 2 * MARGIN
            return min(across / aspect, window.height / len(rows) - HEADING - MARGIN)

        rows = max(map(wrapped, range(max(map(len, lines)), lead, -1)), key=side)
        width = window.width // max(map(len, rows))
        height = min(int(side(rows)) + HEADING + MARGIN, window.height // len(rows))
        top = (window.height + len(rows) * height) // 2
        return [
            Cell(replace(one, scale=scale), x * width, top - (y + 1) * height, width, height)
            for y, row in enumerate(rows)
            for x, one in enumerate(row)
            if one
        ]

    def draw(self, scene: Scene, window: Window) -> Picture:
        total, lines = len(scene.atlas.fitted.features_), self.lines(scene.atlas)
        note = f"{MAX_SAMPLES} of {total:,} samples" if total > MAX_SAMPLES else ""
        if self.by and (reference := lines[0][0]):
            note = f"Means by {', '.join(self.by)}, and their differences from {reference.title}"
        return replace(super().draw(scene, window), note=note)

    def _groups(self, notes: pd.DataFrame) -> dict[str, NDArray[np.intp]]:
        if lacking := [name for name in self.by if name not in notes]:
            varied = [name for name in notes if notes[name].nunique() > 1]
            raise ArmillaryError(
                f"The samples have no annotation {lacking[0]!r}. Those that differ between them: "
                f"{preview(varied) or 'none'}. `armillary ingest --join` adds a sample sheet."
            )
        labels = notes[list(self.by)].map(str).agg(", ".join, axis=1)
        if labels.nunique() > MAX_GROUPS:
            raise ArmillaryError(
                f"{preview(self.by)} makes {labels.nunique():,} groups of samples, and at most "
                f"{MAX_GROUPS} can be drawn. Choose a coarser annotation."
            )
        return {label or "none": np.flatnonzero(labels == label) for label in labels.unique()}


def _annotations(atlas: Atlas) -> pd.DataFrame | None:
    """A line for each feature's sample, or None unless all are columns of one labelled matrix."""
    schema, dataset = atlas.projection.schema, atlas.projection.dataset
    columns = [item.columns[0] for item in atlas.fitted.features_.items if item.columns]
    places = [schema.addresses[name] for name in columns if name in schema.addresses]
    homes = {place.variable for place in places}
    if len(places) < len(atlas.fitted.features_) or len(homes) > 1:
        return None
    matrix = dataset[homes.pop()]
    if matrix.ndim != 2 or matrix.dims[1] not in matrix.indexes or matrix.attrs.get("sparse"):
        return None
    axis = matrix.dims[1]
    notes = {name: one.values for name, one in matrix.coords.items() if one.dims == (axis,)}
    return pd.DataFrame(notes).set_index(axis).iloc[[place.position for place in places]]
