"""The layouts to be judged, each with a place for every row of a catalogue."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from armillary.analysis import embeddings
from armillary.analysis.places import sphere
from armillary.catalogue import opening
from armillary.catalogue.columns import source_name
from armillary.catalogue.pairing import check_rows
from armillary.errors import ArmillaryError, preview
from armillary.models.geometry import Floats


class Layout(NamedTuple):
    name: str
    axes: list[Any]  # arrays on `row`: two, or three on a sphere
    period: Floats | None = None  # of a torus
    columns: tuple[str, ...] = ()  # the axes' names


def flat(points: Floats) -> Floats:
    """(row, axis) places on a plane. A sphere is opened out with its areas kept."""
    if points.shape[1] == 2:
        return points
    singles = np.ascontiguousarray(points.T, np.float32)
    return np.column_stack(sphere.hammer(*singles)).astype(np.float64)


def is_projection(dataset: Any) -> bool:
    return isinstance(dataset, xr.Dataset) and "coordinates" in dataset.attrs.get("results", ())


def layouts_of(catalogue: xr.Dataset, given: Any) -> list[Layout]:
    """A projection's own, and then one layout or a mapping of them by name."""
    named = given if isinstance(given, Mapping) and not isinstance(given, xr.Dataset) else None
    if named is None:
        named = {} if given is None else {name_of(given): given}
    layouts = [_layout(catalogue, str(name), layout) for name, layout in named.items()]
    if is_projection(catalogue):
        own = _own(catalogue, name_of(source_name(catalogue)))
        layouts.insert(0, own._replace(name=own.name + " (own)" * (own.name in named)))
    if not layouts:
        raise ArmillaryError(
            f"{source_name(catalogue)} is not a projection, so it has no layout of its own. Give "
            "a file with --layout, or columns with --embedding."
        )
    return layouts


def name_of(layout: Any) -> str:
    return Path(layout).stem if isinstance(layout, str | Path) else "layout"


def _layout(catalogue: xr.Dataset, name: str, given: Any) -> Layout:
    if isinstance(given, str | Path) and opening.is_store(given):
        given = opening.open(given)
    if not is_projection(given) or "isomap" in given.attrs:
        axes = embeddings.axes_of(catalogue, given)
        if len(axes) != 2:
            raise ArmillaryError(f"The layout {name} has the axes {preview(axes)}. Give two.")
        return Layout(name, list(axes.values()), columns=tuple(axes))
    check_rows(given, catalogue, given.attrs["results"])
    return _own(given, name)


def _own(placed: xr.Dataset, name: str) -> Layout:
    points, surface = placed["coordinates"].data, placed.attrs.get("surface")
    if points.shape[1] < 2:
        raise ArmillaryError(f"The layout {name} has one axis. Fit it with two components.")
    axes = [points[:, axis] for axis in range(3 if surface == "sphere" else 2)]
    return Layout(name, axes, np.ptp(placed.attrs["extent"], 1) if surface == "torus" else None)
