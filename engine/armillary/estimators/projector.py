"""What a fitted model says about each row of an array or a catalogue."""

import json
from abc import abstractmethod
from collections.abc import Mapping
from copy import copy
from dataclasses import fields, replace
from typing import Any, ClassVar, NamedTuple

import dask
import numpy as np
import xarray as xr
from sklearn.utils.validation import check_is_fitted

from armillary.errors import ArmillaryError
from armillary.estimators.inputs import Input, accept, check_paired
from armillary.estimators.new_data import read
from armillary.estimators.storage import Stored
from armillary.features import FeatureOptions
from armillary.features.options import Names, Rules
from armillary.io.projections import attach
from armillary.parallel.block import Block
from armillary.parallel.blocks import MAX_BLOCK_VALUES, Blocks, MemoryBlocks
from armillary.parallel.gpu import on_device, require_gpu


class Result(NamedTuple):
    kind: type | None  # None: as the model gives it
    description: str
    across: str = "axis"  # the second dimension, if it has one


RESULTS = {
    "coordinates": Result(np.float32, "Place on the map; NaN if unplaced"),
    "node": Result(np.int32, "The row's node; -1 if unplaced"),
    "bin": Result(np.int32, "The row's hexagon; -1 if unplaced"),
    "distance": Result(np.float32, "Distance from that node, in scaled units"),
    "subspace": Result(np.int32, "The row's likeliest subspace; -1 if unplaced"),
    "responsibility": Result(np.float32, "The probability of that subspace"),
    "residual": Result(np.float32, "Distance from the span of the components, in scaled units"),
    "log_density": Result(np.float32, "Log probability density under the model"),
    "entropy": Result(np.float32, "Entropy of the posterior over nodes, in nats"),
    "confidence": Result(np.float32, "Length of the posterior mean: 1 if the place is certain"),
    "predicted": Result(None, "The most probable class"),
    "probability": Result(np.float32, "Probability of the predicted class"),
    "probabilities": Result(np.float32, "Probability of each class", "candidate"),
    "novelty": Result(np.float32, "Misfit to the closest class; above 1 it is unlike any"),
    "unlike_any": Result(np.bool_, "Whether the row lies beyond the reach of every class"),
    "held_out": Result(np.bool_, "Whether it is a training row, with out-of-fold results"),
    "leaf": Result(object, "The last map on the row's most probable path; blank if unplaced"),
    "leaf_responsibility": Result(np.float32, "Probability that the row belongs to that map"),
    "leaf_coordinates": Result(np.float32, "Place on that map"),
    "n_observed": Result(np.int32, "Number of features measured"),
    "n_limits": Result(np.int32, "Number of features known only as limits"),
    "selected": Result(np.bool_, "Whether the row meets the condition that the fit used"),
}


class Projector(Stored):
    """Lazy data gives lazy results. `errors` and `limits` go with arrays, as in `fit`."""

    _slice_values: ClassVar[int] = MAX_BLOCK_VALUES  # the most that `_place` gets at a time

    def transform(self, X: Any, *, errors: Any = None, limits: Any = None) -> Any:
        """(row, axis) places on the map; NaN for a row that holds nothing."""
        return self._column("coordinates", accept(X, errors=errors, limits=limits))

    def fit_transform(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        errors: Any = None,
        limits: Any = None,
        **options: Any,
    ) -> Any:
        table = accept(X, sample_weight=sample_weight, errors=errors, limits=limits)
        return self.fit(table, y, **options)._column("coordinates", table)

    def project(
        self,
        X: Any,
        *,
        columns: Rules = None,
        absent: Names = None,
        force: bool = False,
        limits: Any = None,
        **overrides: Any,
    ) -> xr.Dataset:
        """All results for every row, beside the catalogue's own columns.

        For another survey, `columns` maps the model's names to the catalogue's, `absent` names
        what it lacks, and feature options such as `missing` or `errors` replace the model's.
        `force` goes on although units or ranges differ.
        """
        check_is_fitted(self)
        if unknown := overrides.keys() - {field.name for field in fields(FeatureOptions)}:
            raise ArmillaryError(
                f"project takes no {min(unknown)}. Use set_params for a setting like projection."
            )
        is_array = hasattr(overrides.get("errors"), "shape")
        table = accept(X, errors=overrides.pop("errors") if is_array else None, limits=limits)
        options = FeatureOptions(**overrides) if overrides else None
        blocks = self._read(table, columns=columns, absent=absent, force=force, overrides=options)
        return self._projection(table, blocks, {"columns": columns, "absent": absent, **overrides})

    def _projection(self, table: Input, blocks: Blocks[Any], reading: dict[str, Any]) -> xr.Dataset:
        """The results for the table's `blocks`, which were read with the options in `reading`."""
        names = [*self._results(), "n_observed"]
        if self.features_.has_limits or "limits" in table.beside or reading.get("limit"):
            names.append("n_limits")
        if self.features_.where or reading.get("where"):
            names.append("selected")
        variables = {
            name: xr.Variable(
                ("row", self._about(name).across)[: column.ndim],
                column.astype(self._kind_of(name) or column.dtype, copy=False),
                {"description": self._about(name).description},
            )
            for name, column in self._columns(names, table, blocks).items()
        }
        attrs = self._surface_attrs() | {"reading": json.loads(json.dumps(reading, default=list))}
        return attach(xr.Dataset(variables, attrs=attrs), table.dataset, self.to_dataset())

    def measurements(self, X: Any, **reading: Any) -> Block:
        """A few rows in memory as the model sees them: scaled, with their errors and limits.

        `reading` is the attribute of that name of their projection.
        """
        blocks = self.blocks_of(X, **reading)
        return self.scaling_.apply(Block.concatenate(blocks.reduce(_listed)), np.float64)

    def blocks_of(self, X: Any, **reading: Any) -> Blocks[Block]:
        """Any number of rows, read as `measurements` reads them but not yet scaled."""
        given = {f.name: reading.pop(f.name) for f in fields(FeatureOptions) if f.name in reading}
        options = FeatureOptions(**given) if given else None
        return self._read(accept(X), force=True, overrides=options, **reading)

    @abstractmethod
    def _results(self) -> list[str]:
        """The names in `RESULTS` that `_place` gives."""

    @abstractmethod
    def _place(self, block: Block, wanted: list[str]) -> dict[str, Any]:
        """At least the `wanted` results for a scaled block, on the host and in scaled units."""

    def _about(self, result: str) -> Result:
        return RESULTS[result]

    def _kind_of(self, result: str) -> type | None:
        """Unscaled luminosities lie beyond float32."""
        is_extreme = result == "distance" and not 1e-25 < self._unit < 1e25
        return np.float64 if is_extreme else self._about(result).kind

    def _surface_attrs(self) -> dict[str, Any]:
        return {"surface": "plane"}

    def _read(self, table: Input, **reading: Any) -> Blocks[Block]:
        return read(table, self.features_, settled=self._recorded, **reading)

    def _column(self, name: str, table: Input) -> Any:
        check_is_fitted(self)
        return self._columns([name], table, self._read(table))[name]

    def _columns(self, names: list[str], table: Input, blocks: Blocks[Block]) -> Mapping[str, Any]:
        # A copy, so that lazy results do not follow a later fit.
        work, model = type(self)._results_for, copy(self)
        model.gpu = self._takes_gpu(table)
        if model.gpu:
            require_gpu()
        like, is_eager = dict.fromkeys(names), isinstance(blocks, MemoryBlocks)
        if not is_eager:  # Dask must know the types beforehand
            like = work(model, names, Block(np.empty((0, len(self.features_)))))
        columns = blocks.per_row(work, model, names, like=like, description="Placing")
        return columns if table.lazy or is_eager else dask.compute(columns)[0]

    def _results_for(self, names: list[str], raw: Block) -> dict[str, Any]:
        """In slices, since the float64 copies of a wide block would be large."""
        step = max(self._slice_values // raw.values.shape[1], 1)
        starts = range(0, max(len(raw), 1), step)
        parts = [self._results_of_slice(names, raw[s : min(s + step, len(raw))]) for s in starts]
        return {name: np.concatenate([part[name] for part in parts]) for name in names}

    def _results_of_slice(self, names: list[str], raw: Block) -> dict[str, Any]:
        self._check_usable(raw)
        block = self.scaling_.apply(replace(raw, weights=None), np.float64)
        results = self._place(on_device(block) if self.gpu and len(block) else block, names)
        if "distance" in results:
            results["distance"] = results["distance"].astype(np.float64) * self._unit
        if {"n_observed", "log_density"} & {*names}:
            present = ~np.isnan(raw.values)
            measured = present if raw.limits is None else present & (raw.limits == 0)
            results["n_observed"] = np.count_nonzero(measured, axis=1)
            results["n_limits"] = np.count_nonzero(present, axis=1) - results["n_observed"]
            if "log_density" in names:
                stretch = np.einsum("nd,d->n", measured, np.log(self.scaling_.scale))
                results["log_density"] = results["log_density"] - stretch
        if "selected" in names:
            results["selected"] = (
                np.ones(len(raw), bool) if raw.weights is None else raw.weights > 0
            )
        if "imputed" in names:
            unknown = np.isnan(raw.values) | (False if raw.limits is None else raw.limits != 0)
            filled = np.where(unknown, self.scaling_.restore(results["imputed"]), raw.values)
            results["imputed"] = self.features_.untransform(filled)
        return {name: results[name] for name in names}


class Scorer(Projector):
    def score(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        errors: Any = None,
        limits: Any = None,
    ) -> float:
        """The mean of `score_samples` over the rows that can be placed."""
        check_paired(X, sample_weight, "sample_weight")
        return self._mean(self.score_samples(X, errors=errors, limits=limits), sample_weight)

    @abstractmethod
    def score_samples(self, X: Any, *, errors: Any = None, limits: Any = None) -> Any:
        """How well the model explains each row: higher is better."""

    @staticmethod
    def _mean(scores: Any, weights: Any) -> float:
        counts = ~np.isnan(scores) * (1.0 if weights is None else np.asarray(weights))
        total, count = dask.compute((np.nan_to_num(scores) * counts).sum(), counts.sum())
        return float(total / count)


def _listed(block: Block) -> list[Block]:
    return [block.dense()]
