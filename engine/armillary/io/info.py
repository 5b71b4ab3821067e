"""`armillary info`: a summary of a store or a table, as values that JSON can hold."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from armillary.features.schema import Schema
from armillary.features.validation import likely_errors
from armillary.io.projections import model_of
from armillary.parallel.blocks import Blocks, Part
from armillary.stats.additive import SumDict
from armillary.stats.sentinels import Extremes, Suspect, as_text
from armillary.stats.summary import ColumnSummary
from armillary.store.columns import array_of, row_chunks, source_name, visible

MAX_LEVELS = 12  # a column of text with no more values than this has them counted


def overview(dataset: xr.Dataset) -> dict[str, Any]:
    """Facts about a catalogue, a projection or a model. Columns are read once, in parallel."""
    attrs = dataset.attrs
    summary = {"source": source_name(dataset), "kind": attrs.get("kind", "catalogue")}
    summary |= {"id": attrs.get("id"), "created": attrs.get("provenance", {}).get("created")}
    if summary["kind"] == "model":
        return summary | _model(dataset)
    names = visible(dataset)
    summary["rows"] = dataset.sizes.get("row", 0)
    if summary["kind"] == "projection":
        model = model_of(dataset)
        summary["model"] = None if model is None else model.attrs.get("model")
        summary["surface"] = attrs.get("surface")
        summary["catalogue"] = attrs.get("catalogue", {}).get("absolute_path")
    summary["files"] = [file["path"] for file in attrs.get("ingested", {}).get("files", ())]
    summary["features"] = attrs.get("features") if summary["kind"] == "catalogue" else None
    by_name = _column_stats(dataset, names)
    summary["columns"] = [_column(name, dataset.variables[name], by_name[name]) for name in names]
    return summary


@dataclass(frozen=True)
class _ColumnStats:
    """Statistics of one column's values, which add over blocks."""

    n_missing: int
    summary: ColumnSummary
    extremes: Extremes | None = None
    levels: Counter[str] | None = None
    blank_zeros: int = 0  # with no usable error beside them
    has_errors: bool = False

    @classmethod
    def of(cls, values: NDArray[Any], nulls: NDArray[np.bool_] | None) -> Self:
        if values.dtype.kind in "OUT":
            levels = Counter(values.ravel().tolist())
            return cls(levels.pop("", 0), ColumnSummary(0, (), None), levels=_few(levels))
        absent = values != values if nulls is None else nulls
        summary = ColumnSummary.of(values, ~absent)
        n_missing = values.size - summary.count
        if values.dtype.kind not in "fiu":
            return cls(n_missing, summary)
        numbers = values if values.dtype.kind == "f" else np.where(absent, np.nan, values)
        width = np.prod(values.shape[1:], dtype=int)
        return cls(n_missing, summary, Extremes.of(numbers.reshape(len(values), width)))

    def beside(self, values: NDArray[Any], nulls: Any, errors: NDArray[Any]) -> Self:
        usable = errors > 0
        zeros = (values == 0) & ~usable & (True if nulls is None else ~nulls)
        return replace(
            self, blank_zeros=int(np.count_nonzero(zeros)), has_errors=bool(usable.any())
        )

    def suspects(self) -> list[Suspect]:
        found = self.extremes.suspects() if self.extremes else []
        if self.blank_zeros > 1 and self.has_errors and all(s.value for s in found):
            found.append(Suspect(0, 0.0, self.blank_zeros, ""))
        return found

    def __add__(self, other: Self) -> Self:
        is_counted = self.levels is not None and other.levels is not None
        return type(self)(
            self.n_missing + other.n_missing,
            self.summary + other.summary,
            self.extremes and other.extremes and self.extremes + other.extremes,
            _few(self.levels + other.levels) if is_counted else None,  # type: ignore[operator]
            self.blank_zeros + other.blank_zeros,
            self.has_errors or other.has_errors,
        )


def _few(levels: Counter[str]) -> Counter[str] | None:
    return levels if len(levels) <= MAX_LEVELS else None


def _column_stats(dataset: xr.Dataset, names: list[str]) -> dict[str, _ColumnStats]:
    masks = {name: dataset.variables[name].attrs.get("mask") for name in names}
    needed = [*names, *filter(None, masks.values())]
    variables = {name: dataset.variables[name].transpose("row", ...) for name in needed}
    if not variables:
        return {}
    sizes = row_chunks(dataset)
    scalars = (n for n in names if variables[n].ndim == 1 and variables[n].dtype.kind in "fiu")
    errors = likely_errors(scalars, Schema.of(dataset))
    blocks = Blocks.of({name: array_of(variable) for name, variable in variables.items()}, sizes)
    return blocks.reduce(_block_stats, masks, errors, description="Reading")


def _block_stats(masks: Mapping[str, Any], errors: Mapping[str, str], part: Part) -> Any:
    block = part.columns
    by_name = {name: _ColumnStats.of(block[name], block.get(mask)) for name, mask in masks.items()}
    for name, error in errors.items():
        by_name[name] = by_name[name].beside(block[name], block.get(masks[name]), block[error])
    return SumDict(by_name)


def _column(name: str, variable: xr.Variable, stats: _ColumnStats) -> dict[str, Any]:
    suspects = stats.suspects()
    sentinels: Counter[str] = Counter()
    for suspect in suspects:
        sentinels[as_text(suspect.value)] += suspect.rows
    low, high = stats.summary.ends or (None, None)
    if sentinels and stats.extremes:  # the range is that of the measurements
        low, high = _range(stats.extremes, suspects)
    kind = "text" if variable.dtype.kind in "OUT" else str(variable.dtype)
    widths = [size for dim, size in variable.sizes.items() if dim != "row"]
    stray = variable.attrs.get("stray")
    return {
        "name": name,
        "type": kind + "".join(f"[{width}]" for width in widths),
        "unit": variable.attrs.get("units"),
        "gaps": stats.n_missing,
        "min": _plain(low),
        "max": _plain(high),
        "sentinels": dict(sentinels),
        "values": dict(stats.levels.most_common()) if stats.levels else {},
        "description": variable.attrs.get("description"),
        "note": stray and f"text because of {stray}",
    }


def _range(extremes: Extremes, suspects: list[Suspect]) -> tuple[Any, Any]:
    """Return the least and greatest value that is not a suspected sentinel."""
    codes = {(suspect.column, suspect.value) for suspect in suspects}
    real = [value for column, value in extremes.codes if (column, value) not in codes]
    values = np.concatenate([*extremes.inner_range()[0], real])
    return np.fmin.reduce(values), np.fmax.reduce(values)


def _plain(value: Any) -> Any:
    """A value that JSON can hold."""
    if value is None or value != value:
        return None
    if value.dtype.kind == "f":
        return float(str(value)) if np.isfinite(value) else str(value)
    return str(value) if value.dtype.kind in "Mm" else value.item()


def _model(model: xr.Dataset) -> dict[str, Any]:
    attrs = model.attrs
    columns = {"feature": "name", "units": "unit", "center": "center", "scale": "scale"}
    listed = {
        label: model[name].values.tolist() for name, label in columns.items() if name in model
    }
    scores = {
        key: value
        for key, value in attrs.items()
        if isinstance(value, str | int | float) and key not in ("kind", "id", "format_version")
    }
    return scores | {
        "nodes": model.sizes.get("node"),
        "steps": model.sizes.get("step"),
        "where": attrs.get("features", {}).get("where"),
        "features": [
            dict(zip(listed, row, strict=True)) for row in zip(*listed.values(), strict=True)
        ],
        "settings": [
            {"setting": name, "value": value}
            for name, value in attrs.get("settings", {}).items()
            if value is not None
        ],
    }
