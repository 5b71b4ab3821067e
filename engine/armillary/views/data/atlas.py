"""`Atlas`: a `Projection` with the caches that all its views share."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from copy import copy
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from armillary.analysis import embeddings
from armillary.analysis.projection import Projection
from armillary.errors import ArmillaryError, preview
from armillary.features.options import Names, Rules, listed
from armillary.features.reader import with_limits
from armillary.features.schema import Schema, glob_matcher
from armillary.features.sky import Position, find_position
from armillary.io import opener
from armillary.io.projections import model_of
from armillary.models.maps import Map
from armillary.stats.sampling import keys_of
from armillary.store.columns import NAMELESS, source_name
from armillary.views.data.nodes import Mesh
from armillary.views.data.spaces import MAP_AXES, NODE, Bounds
from armillary.views.data.table import Table
from armillary.views.data.vectors import Vectors

MAX_FEATURES = 80  # drawn at once; of wider data, the views choose those that vary most


class Atlas:
    """A projection, or a catalogue with an `embedding`, opened once for any number of views.

    Columns are read when a view first needs them, and are then kept in memory. Views never change
    an atlas, so several users can share one.

    Parameters
    ----------
    placed : Dataset or path
        A projection, or a catalogue if `embedding` is given.
    embedding : array, list of str, table or path, optional
        The coordinates of the rows in 2 or 3 dimensions, such as a UMAP: an array, the names of
        columns, or another table with the same rows. An AnnData file's own is the default.
    features : str or list of str, optional
        For a catalogue, the columns to draw as curves and to compare rows by.
    missing : str, list or dict, optional
        Codes for missing values, as `[COLUMNS=]VALUE`, in addition to those that the model knows.
    sky : str or (str, str), optional
        The columns of right ascension and declination, if they are not found by themselves.
    hold : bool, default True
        If False, no column is kept in memory, and each view reads its columns again.

    Examples
    --------
    >>> import armillary as arm
    >>> from armillary import views
    >>> atlas = views.Atlas(arm.simulate(rows=500), embedding=["mag_B", "mag_I"])
    >>> atlas.description
    '2-D embedding'
    """

    def __init__(
        self,
        placed: Any,
        *,
        embedding: Any = None,
        features: Names = None,
        missing: Rules = None,
        sky: str | tuple[str, str] | None = None,
        hold: bool = True,
        **limits: Any,
    ) -> None:
        dataset = with_limits(opener.open(placed), **limits)
        self.name = Path(source_name(dataset)).name
        self.title = "Untitled map" if self.name == NAMELESS else self.name
        if not dataset.sizes.get("row"):
            raise ArmillaryError(f"{source_name(dataset)} has no rows to show. Give a projection.")
        own = embedding is None or (isinstance(embedding, list | tuple) and not embedding)
        if own and "results" not in dataset.attrs:
            embedding = embeddings.embedding_in(dataset)
            own = not embedding
        self._maker = getattr(model_of(dataset), "attrs", {}).get("model")
        axes = _own_axes(dataset) if own else embeddings.axes_of(dataset, embedding)
        self.layout_attrs = dataset.attrs if own else embeddings.attrs_of(embedding)
        self.axis_names = tuple(axes)
        self.surface = dataset.attrs.get("surface", "plane") if own else "plane"
        if len(axes) == 3 and self.surface != "sphere":
            self.surface = "cloud"
        embedded = () if own else self.axis_names
        self.projection = Projection(dataset, missing, features=features, axes=embedded)
        self.estimator = self.projection.estimator if self.projection.has_model else None
        inner = self.projection.feature_model
        self.model = inner if isinstance(inner, Map) else None

        extras = {
            name: axis.astype(np.float32)
            for name, axis in zip(MAP_AXES, axes.values(), strict=False)
        }
        if self.model is not None:
            extras[NODE] = dataset["node"].data.astype(np.min_scalar_type(-len(self.model.hits_)))
        self.derived: dict[str, Callable[[], Any]] = {}  # more features, each made when asked for
        self.table = Table(self.projection.reader, extras, self._features, hold)
        self.table.scoped = self.projection.scoped
        self.position = position_in(self.table.schema, sky)
        self._plain = self  # without revised columns
        self._by_missing: dict[tuple[str, ...], Any] = {(): self}

    def declaring(self, missing: Sequence[str]) -> Self:
        """The same atlas, read with more codes for missing values."""
        new = tuple(rule for rule in missing if rule not in self.table.missing)
        if new not in self._by_missing:
            atlas = self._on(self.projection.with_missing(list(new)))
            atlas._plain, atlas._by_missing = atlas, {(): atlas}
            self._by_missing[new] = atlas
        return self._by_missing[new]

    def revised(
        self, dataset: xr.Dataset, versions: Mapping[str, Hashable], estimator: Any = None
    ) -> Self:
        """The same layout, with new versions of some columns, and perhaps a regrown model."""
        _ = self.measurements, self.id_column  # new columns are neither features nor ids
        atlas = self._on(self.projection.revised(dataset, versions))
        if estimator is not None:
            atlas.estimator = atlas.projection.estimator = estimator
        return atlas

    def _on(self, projection: Projection) -> Self:
        atlas = copy(self)
        atlas.projection, atlas.table = projection, self.table.reading(projection, atlas._features)
        for stale in "columns", "vectors":
            vars(atlas).pop(stale, None)
        return atlas

    def _features(self, names: Sequence[str]) -> list[Any]:
        if all(name in self.derived for name in names):
            return [self.derived[name]() for name in names]
        return self.vectors.columns(names)

    @classmethod
    def of(cls, placed: Any, **options: Any) -> "Atlas":
        return placed if isinstance(placed, cls) else cls(placed, **options)

    @property
    def description(self) -> str:
        if self.model is None:
            is_made = self.estimator is not None and "diagnosis" not in self.layout_attrs
            maker = f" by {self._maker}" * is_made
            return f"{len(self.axis_names)}-D embedding{maker}"
        return f"{type(self.model).__name__} of {len(self.mesh):,} nodes on a {self.surface}"

    @cached_property
    def identity(self) -> str:
        """The layout's size and extent, which must match for a saved selection to be restored."""
        ends = (self.table.summary(axis) for axis in MAP_AXES[: len(self.axis_names)])
        sums = ", ".join(f"{end.low:.6g} to {end.high:.6g}" for end in ends)
        return f"{self.table.n_rows} rows on a {self.surface}, {sums}"

    @cached_property
    def fingerprint(self) -> str:
        """A checksum of each row's node or position, which tells two fits of one grid apart."""
        names = MAP_AXES[:2] if self.model is None else [NODE]
        sums = (self.table.reduce(_checksum, [self.table.numbers(name)]) for name in names)
        return "".join(f"{total % 2**64:016x}" for total in sums)

    @cached_property
    def extent(self) -> tuple[Bounds, Bounds]:
        """The range of each axis of a flat map. On a torus, this is one period."""
        if self.model is None:
            across, up = (self.table.summary(axis).bounds(0) for axis in MAP_AXES[:2])
            return across, up
        (left, right), (low, high) = self.fitted.geometry_.extent.tolist()
        return (left, right), (low, high)

    @property
    def aspect(self) -> float:
        """The ratio of the map's width to its height, limited to what suits a screen."""
        if self.surface == "sphere":
            return 2.0
        width, height = np.ptp(self.extent, axis=1)
        return 1.0 if self.surface == "cloud" else float(np.clip(width / height, 0.5, 2.5))

    @cached_property
    def mesh(self) -> Mesh:
        return Mesh(self.fitted.geometry_)

    @property
    def fitted(self) -> Any:
        if self.model is None:
            raise ArmillaryError(
                f"{self.name} has no nodes. This view needs a SOM, GTM, PPS or embedding."
            )
        return self.model

    @property
    def on_nodes(self) -> bool:
        """Whether every row lies exactly on a node, so that points would hide one another."""
        projection = getattr(self.model, "projection", "node")
        return self.model is not None and projection in ("node", "mode")

    @property
    def layers(self) -> list[str]:
        """The quantities that the model has for each node."""
        if self.model is None:
            return []
        return ["hits", "U-matrix", "magnification", "density"]

    def layer(self, name: str) -> NDArray[np.float64]:
        model = self.fitted
        if name not in self.layers:
            raise ArmillaryError(f"There is no layer {name!r}. Choose from {preview(self.layers)}.")
        find = {
            "U-matrix": model.u_matrix,
            "magnification": model.magnification,
            "density": model.node_density,
        }
        return model.hits_ if name == "hits" else self.table.fact(("layer", name), find[name])

    @cached_property
    def prototypes(self) -> NDArray[np.float64]:
        """The nodes' prototypes (node, feature), in the scaled units of `vectors`."""
        return self.fitted.scaled_nodes_

    @cached_property
    def vectors(self) -> Vectors:
        return Vectors(self.table, self.projection) if self._plain is self else self._plain.vectors

    def feature_numbers(self, wanted: Names, most: int) -> NDArray[Any]:
        """The positions of the features that match names or globs, or else of the most varied."""
        names, labels = self.vectors.names, self.vectors.features.labels
        chosen: list[int] = []
        for pattern in listed(wanted):
            fits = glob_matcher(pattern)
            found = [at for at, name in enumerate(names) if fits(name) or fits(labels[at])]
            if not found:
                raise ArmillaryError(
                    f"The map has no feature {pattern!r}. It has {preview(names)}."
                )
            chosen += [names.index(pattern)] if pattern in names else found
        return (
            np.array(list(dict.fromkeys(chosen))[:most])
            if chosen
            else self.projection.most_varied(most)
        )

    @cached_property
    def columns(self) -> list[str]:
        schema, is_projected = self.table.schema, "results" in self.projection.dataset.attrs
        drawn = schema.members.get("coordinates", ()) if is_projected else ()
        hidden = drawn if len(drawn) <= len(self.axis_names) else ()
        return [name for name in schema.addresses if name not in hidden]

    @property
    def texts(self) -> dict[str, Any]:
        """The values of each column of text, by its name."""
        arrays = {name: variable.data for name, variable in self.table.schema.variables.items()}
        return {name: a for name, a in arrays.items() if a.ndim == 1 and a.dtype.kind in "OUT"}

    @cached_property
    def measurements(self) -> list[str]:
        """The numeric columns, best first. Wide data starts with the features that vary most."""
        names, first = self.projection.measurements, []
        with suppress(ArmillaryError):  # a view of the features will report it
            if len(names) > MAX_FEATURES and len(features := self.vectors.names) > MAX_FEATURES:
                known = set(names)
                ranked = (features[at] for at in self.projection.by_variation())
                first = [name for name in ranked if name in known]
        return list(dict.fromkeys([*first, *names]))

    @property
    def id_column(self) -> str | None:
        return self.projection.id_column


def position_in(schema: Schema, sky: str | tuple[str, str] | None) -> Position | None:
    """The rows' positions on the sky, or None unless they are named or can be told."""
    with suppress(*[ArmillaryError] * (not sky)):
        position = find_position(schema, sky)
        for expression in position:
            schema.tree(expression)  # refuses a mistyped name
        return position
    return None


def _checksum(first_row: int, values: NDArray[Any]) -> int:
    bits = np.nan_to_num(values.astype(np.float32)).view(np.uint32)
    return int((keys_of(first_row, len(values), 0) * bits).sum())


def _own_axes(dataset: xr.Dataset) -> dict[str, Any]:
    if "coordinates" not in dataset.attrs.get("results", ()):
        raise ArmillaryError(
            f"{source_name(dataset)} is not a projection. Make one with `armillary project`, or "
            "name a layout of your own with --embedding."
        )
    coordinates = dataset["coordinates"].data
    if coordinates.shape[1] < 2:
        raise ArmillaryError(f"{source_name(dataset)} has one axis, and a map needs 2 or 3.")
    return {
        f"axis {axis + 1}": coordinates[:, axis] for axis in range(min(coordinates.shape[1], 3))
    }
