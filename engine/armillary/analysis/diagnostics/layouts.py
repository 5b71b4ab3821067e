"""The layouts to diagnose, and blocks that pair the rows' features with their positions."""

import logging
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from armillary.analysis import embeddings
from armillary.errors import ArmillaryError, preview
from armillary.estimators.inputs import Input
from armillary.estimators.scaling import Scaling
from armillary.estimators.scan import usable_rows
from armillary.estimators.training_data import TrainingData
from armillary.features.extractor import Extractor, on_host, pair_arrays
from armillary.io import opener
from armillary.io.pairing import check_rows
from armillary.models.geometry import Floats
from armillary.parallel.block import Block
from armillary.parallel.blocks import Blocks, Part
from armillary.stats.moments import Moments
from armillary.stats.sampling import Keys, keys_of
from armillary.store.columns import source_name
from armillary.store.files import SourceFile
from armillary.store.links import source_paths

MAX_FEATURES = 1000

log = logging.getLogger(__name__)


class Layout(NamedTuple):
    name: str
    axes: list[Any]  # arrays on `row`: two, or three on a sphere
    period: Floats | None = None  # of a torus
    columns: tuple[str, ...] = ()  # the axes' names


def flat(points: Floats) -> Floats:
    """(row, axis) positions on a plane. A sphere is flattened by Hammer's equal-area map."""
    if points.shape[1] == 2:
        return points
    singles = np.ascontiguousarray(points.T, np.float32)
    return np.column_stack(embeddings.hammer(*singles)).astype(np.float64)


def is_projection(dataset: Any) -> bool:
    return isinstance(dataset, xr.Dataset) and "coordinates" in dataset.attrs.get("results", ())


def layouts_of(catalogue: xr.Dataset, given: Any) -> list[Layout]:
    """A projection's own layout, followed by the one given, or by several given by name."""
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


def paths_of(given: Any) -> list[str]:
    """The files behind a table or a layout, or behind several given by name."""
    if isinstance(given, xr.Dataset):
        return [*source_paths(given)]
    if isinstance(given, Mapping):
        return [path for one in given.values() for path in paths_of(one)]
    return [SourceFile(str(given)).absolute] if isinstance(given, str | Path) else []


def name_of(layout: Any) -> str:
    return Path(layout).stem if isinstance(layout, str | Path) else "layout"


def _layout(catalogue: xr.Dataset, name: str, given: Any) -> Layout:
    if isinstance(given, str | Path) and opener.is_store(given):
        given = opener.open(given)
    if not is_projection(given) or "isomap" in given.attrs:
        axes = embeddings.axes_of(catalogue, given)
        if len(axes) != 2:
            raise ArmillaryError(f"The layout {name} has the axes {preview(axes)}. Give two.")
        return Layout(name, list(axes.values()), columns=tuple(axes))
    check_rows(given, catalogue, given.attrs["results"])
    return _own(given, name)


def _own(projection: xr.Dataset, name: str) -> Layout:
    points, surface = projection["coordinates"].data, projection.attrs.get("surface")
    if points.shape[1] < 2:
        raise ArmillaryError(f"The layout {name} has one axis. Fit it with two components.")
    axes = [points[:, axis] for axis in range(3 if surface == "sphere" else 2)]
    return Layout(name, axes, np.ptp(projection.attrs["extent"], 1) if surface == "torus" else None)


class LayoutRows(NamedTuple):
    """The usable rows of a block, scaled, with their (row, axis) positions on each layout."""

    keys: Keys  # for sampling
    block: Block
    places: list[Floats]


def layout_blocks(
    table: Input, data: TrainingData, layouts: list[Layout], seed: int
) -> Blocks[LayoutRows]:
    if len(data.features) > MAX_FEATURES:
        raise ArmillaryError(
            f"A diagnosis takes at most {MAX_FEATURES:,} features, not {len(data.features):,}. "
            "Diagnose the layout against the principal components that it was made from."
        )
    features, schema = pair_arrays(data.features, table.schema, table.beside)
    extractor = Extractor(features, schema)
    keys = [[f"<layout {at}.{i}>" for i in range(len(one.axes))] for at, one in enumerate(layouts)]
    arrays = extractor.arrays(schema)
    for names, layout in zip(keys, layouts, strict=True):
        arrays |= zip(names, layout.axes, strict=True)
    return Blocks.of(arrays).map(partial(_rows, extractor, data.scaling, keys, seed))


def _rows(
    extractor: Extractor, scaling: Scaling, keys: list[list[str]], seed: int, part: Part
) -> LayoutRows:
    """Layouts are compared on the rows that have a position on all of them."""
    columns = on_host(part.columns)
    block = extractor.features(columns)
    places = [np.stack([columns[key] for key in axes], 1, dtype=np.float64) for axes in keys]
    kept = usable_rows(block)
    kept = kept[np.isfinite(sum(points.sum(axis=1) for points in places)[kept])]  # type: ignore[index]
    sample_keys = keys_of(part.first_row, len(block), seed)[kept]
    block = block if len(kept) == len(block) else block[kept]
    return LayoutRows(sample_keys, scaling.apply(block, np.float64), [p[kept] for p in places])


def extents_of(
    blocks: Blocks[LayoutRows], layouts: list[Layout], data: TrainingData
) -> tuple[list[Floats], int]:
    """Each layout's lower and upper corner, and the number of rows."""
    found = blocks.reduce(_position_moments, description="Measuring")
    n_rows = int(found.count[0])
    if n_rows < 3:
        raise ArmillaryError(f"Only {n_rows} rows have values and a place on every layout.")
    if n_rows < data.n_usable:
        log.warning(f"{data.n_usable - n_rows:,} rows lack a place on a layout, and are left out.")
    extents = np.hsplit(np.array([found.low, found.high]), len(layouts))
    for layout, (low, high) in zip(layouts, extents, strict=True):
        if low[0] == high[0]:
            raise ArmillaryError(f"The first axis of {layout.name} is {low[0]:g} in every row.")
    return extents, n_rows


def _position_moments(rows: LayoutRows) -> Moments:
    return Moments.of(np.hstack([flat(points) for points in rows.places]))
